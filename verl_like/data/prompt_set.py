"""The rows of a dataset that fit, as prompts. All are checked before training, however many there are."""

import logging
import multiprocessing
import os
import signal
import warnings
from array import array
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

from verl_like.data.prompts import Encoder, Prompt, Size
from verl_like.data.rows import Row
from verl_like.data.table import Table
from verl_like.errors import DataError
from verl_like.rpc.children import end_with

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE, _MOST_PROCESSES = 2048, 32


class Prompts:
    """A dataset's usable prompts, by index.

    With `short`, no tokens are kept: a row is tokenised when it is drawn. That changes only memory and time.
    Prompts of up to `short` tokens then count as somewhat longer than they are in `longest_prompt`, and never above it.
    """

    def __init__(self, rows: Table[Row], encode: Encoder, short: int | None = None) -> None:
        self._rows, self._encode = rows, encode
        self._indices, self._kept = array("q"), list[Prompt]()
        self.longest_prompt = self.longest_sequence = overlong = 0
        for index, size in enumerate(self._keep_all() if short is None else _measure_all(rows, encode, short)):
            overlong += size.is_long
            if size.prompt:
                self._indices.append(index)
                self.longest_prompt = max(self.longest_prompt, size.prompt)
                self.longest_sequence = max(self.longest_sequence, size.sequence)
        for fate, count in (("Dropped", len(rows) - len(self)), ("Cut", overlong - (len(rows) - len(self)))):
            if count:
                logger.warning("%s %d of %d rows: over %s tokens.", fate, count, len(rows), encode.limit)

    def _keep_all(self) -> Iterator[Size]:
        for start in range(0, len(self._rows), _ROWS_AT_ONCE):
            fitted = self._encode.fit(_chunk(self._rows, start))
            self._kept += [prompt for prompt, _ in fitted if prompt]
            yield from map(Size.of, fitted)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Prompt:
        if self._kept:
            return self._kept[index]
        [(prompt, _)] = self._encode.fit([row := self._rows[self._indices[index]]])
        if prompt is None:  # A template may write today's date.
            raise DataError(f"{row.place} fitted when the run began, and is now over {self._encode.limit}. Raise that.")
        return prompt

    def __iter__(self) -> Iterator[Prompt]:
        return (self[index] for index in range(len(self)))

    def rows(self) -> Iterator[Row]:
        return (self._rows[index] for index in self._indices)


def _chunk(rows: Table[Row], start: int) -> list[Row]:
    return [rows[index] for index in range(start, min(start + _ROWS_AT_ONCE, len(rows)))]


def _measure_all(rows: Table[Row], encode: Encoder, short: int) -> Iterator[Size]:
    """On every core, since templates are slow. The processes are forked, so that the rows need not travel."""
    logger.info("Checking %d rows", len(rows))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    work = rows, encode, short, os.getpid()
    pool = ProcessPoolExecutor(min(cores, _MOST_PROCESSES), multiprocessing.get_context("fork"), _adopt, work)
    try:
        # They use no thread and no lock of this process's, the tokenizer's among them.
        with mock.patch.dict(os.environ, TOKENIZERS_PARALLELISM="false"), warnings.catch_warnings(action="ignore"):
            chunks = pool.map(_measure, range(0, len(rows), _ROWS_AT_ONCE))
        yield from (Size(*size) for chunk in chunks for size in chunk)
    finally:
        pool.shutdown(cancel_futures=True)


_work: tuple[Table[Row], Encoder, int]  # In a forked process.


def _adopt(rows: Table[Row], encode: Encoder, short: int, parent: int) -> None:
    global _work
    _work = rows, encode, short
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    end_with(parent, lambda: os._exit(1))


def _measure(start: int) -> list[tuple[int, int, bool]]:
    """Plain tuples, which pickle several times as fast."""
    rows, encode, short = _work
    return [(prompt, sequence, is_long) for prompt, sequence, is_long in encode.sizes(_chunk(rows, start), short)]
