"""A dataset of tokenized prompts. Every row is checked before training, however many there are."""

import logging
from array import array
from collections import Counter
from collections.abc import Iterator

from verl_like.data.process_pool import fork_pool, get_inherited
from verl_like.data.prompts import Flaw, Prompt, PromptEncoder, RowLengths
from verl_like.data.row_table import RowTable
from verl_like.data.rows import Row
from verl_like.errors import DataError

logger = logging.getLogger(__name__)

_CHUNK_ROWS = 2048


class PromptDataset:
    """The prompts of a dataset that fit the length limit, by index.

    Without `safe_length`, every row is tokenized now and kept in memory. With it, a row is only measured now, and is
    tokenized when it is drawn. That changes only memory and time. The longest lengths may then be overestimates, but
    never exceed `safe_length` on that account.
    """

    def __init__(self, rows: RowTable[Row], encoder: PromptEncoder, safe_length: int | None = None) -> None:
        self._rows = rows
        self._encoder = encoder
        self._row_indices = array("q")  # Of the rows that are not dropped.
        self._cached_prompts: list[Prompt] = []
        self.longest_prompt = 0
        self.longest_sequence = 0

        all_lengths = self._encode_all() if safe_length is None else _measure_all(rows, encoder, safe_length)
        dropped, num_cut = Counter[Flaw](), 0
        for index, lengths in enumerate(all_lengths):
            if not lengths.prompt:
                dropped[lengths.flaw] += 1
            else:
                num_cut += lengths.flaw == Flaw.OVERLONG
                self._row_indices.append(index)
                self.longest_prompt = max(self.longest_prompt, lengths.prompt)
                self.longest_sequence = max(self.longest_sequence, lengths.sequence)
        self.num_identical = dropped[Flaw.IDENTICAL]
        limit = encoder.limit_description
        for action, count, cause in (
            ("Dropped", dropped[Flaw.OVERLONG], f"over {limit} tokens"),
            ("Dropped", self.num_identical, f"chosen and rejected are identical within {limit} tokens"),
            ("Cut", num_cut, f"over {limit} tokens"),
        ):
            if count:
                logger.warning("%s %d of %d rows: %s.", action, count, len(rows), cause)

    def _encode_all(self) -> Iterator[RowLengths]:
        """Tokenize and cache every row, yielding its lengths."""
        for start in range(0, len(self._rows), _CHUNK_ROWS):
            encoded = self._encoder.encode(_read_chunk(self._rows, start))
            self._cached_prompts += [prompt for prompt, _ in encoded if prompt]
            yield from map(RowLengths.from_encoded, encoded)

    def __len__(self) -> int:
        return len(self._row_indices)

    def __getitem__(self, index: int) -> Prompt:
        if self._cached_prompts:
            return self._cached_prompts[index]
        row = self._rows[self._row_indices[index]]
        [(prompt, _)] = self._encoder.encode([row])
        if prompt is None:  # A template may write today's date.
            limit = self._encoder.limit_description
            raise DataError(f"{row.location} fitted when the run began, and is now over {limit}. Raise that.")
        return prompt

    def __iter__(self) -> Iterator[Prompt]:
        return (self[index] for index in range(len(self)))

    def rows(self) -> Iterator[Row]:
        """Iterate over the prompts' rows, without tokenizing them."""
        return (self._rows[index] for index in self._row_indices)


def _read_chunk(rows: RowTable[Row], start: int) -> list[Row]:
    return [rows[index] for index in range(start, min(start + _CHUNK_ROWS, len(rows)))]


def _measure_all(rows: RowTable[Row], encoder: PromptEncoder, safe_length: int) -> Iterator[RowLengths]:
    """Measure the rows on every core, since templates are slow. The workers are forked, so no row is sent to them."""
    logger.info("Checking %d rows", len(rows))
    with fork_pool((rows, encoder, safe_length)) as pool:
        chunks = pool.map(_measure_chunk, range(0, len(rows), _CHUNK_ROWS))
        yield from (RowLengths(prompt, sequence, Flaw(flaw)) for chunk in chunks for prompt, sequence, flaw in chunk)


def _measure_chunk(start: int) -> list[tuple[int, int, int]]:
    """Measure a chunk in a worker. It returns plain tuples, which pickle several times as fast as RowLengths."""
    rows, encoder, safe_length = get_inherited()
    lengths = encoder.measure(_read_chunk(rows, start), safe_length)
    return [(prompt, sequence, int(flaw)) for prompt, sequence, flaw in lengths]
