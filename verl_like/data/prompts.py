"""Rows as the token ids that the engine will get."""

import logging
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from verl_like.config.schema import DataConfig
from verl_like.data.rows import Row
from verl_like.data.table import Table
from verl_like.data.template import ChatTemplate, Schemas
from verl_like.errors import DataError

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 2048


@dataclass(frozen=True, slots=True)
class Prompt:
    row: Row
    token_ids: Sequence[int]

    @property
    def longest_sequence(self) -> int:
        """With any answer that is given."""
        return len(self.token_ids)


Fitted = tuple[Prompt | None, bool]
"""A row's prompt, unless it is dropped, and whether it was too long."""


@dataclass(frozen=True)
class Encoder:
    template: ChatTemplate
    config: DataConfig
    tools_of: Callable[[Row], Schemas] = lambda row: row.tools

    def __call__(self, rows: Sequence[Row], limit: int) -> list[tuple[list[int], str]]:
        """Each one's ids, and their number in words. One that is far past the limit lacks its middle."""
        try:
            whole = [self.template.render(row.prompt, self.tools_of(row)) for row in rows]
            kept = [(text if pictures else self.template.abridged(text, limit), pictures) for text, pictures in whole]
            return [
                (ids, f"{len(ids)}" if len(part[0]) == len(full[0]) else f"over {len(ids)}")
                for ids, part, full in zip(self.template.prompts(kept), kept, whole, strict=True)
            ]
        except ValueError as error:
            if len(rows) > 1:  # To name the row.
                return [each for row in rows for each in self([row], limit)]
            raise DataError(f"{rows[0].place}: {error}") from None

    @property
    def limit(self) -> str:
        return f"data.max_prompt_length={self.config.max_prompt_length}"

    def fit(self, rows: Sequence[Row]) -> list[Fitted]:
        """Those past the limit are dropped, cut or refused, as the config says."""
        fitted: list[Fitted] = []
        for row, (ids, count) in zip(rows, self(rows, self.config.max_prompt_length), strict=True):
            if not ids:
                raise DataError(f"{row.place}: the prompt comes to no tokens.")
            is_long = len(ids) > self.config.max_prompt_length
            is_dropped = is_long and self.config.filter_overlong_prompts
            fitted.append((None if is_dropped else _prompt(row, ids, count, self.config), is_long))
        return fitted


class Prompts:
    """The rows that fit. Every one is tokenised at once, so a fault in any is found before training.

    Without `keeps_tokens` each is tokenised again when it is drawn, which changes only the memory that they take.
    """

    def __init__(self, rows: Table[Row], encode: Encoder, keeps_tokens: bool = True) -> None:
        self._rows, self._encode = rows, encode
        self._indices, self._kept = array("q"), list[Prompt]()
        self.longest_prompt = self.longest_sequence = overlong = 0
        unread = iter(rows)
        chunks = iter(lambda: list(islice(unread, _ROWS_AT_ONCE)), [])
        for index, (prompt, is_long) in enumerate(fitted for chunk in chunks for fitted in encode.fit(chunk)):
            overlong += is_long
            if prompt:
                self._indices.append(index)
                self._kept += [prompt] if keeps_tokens else []
                self.longest_prompt = max(self.longest_prompt, len(prompt.token_ids))
                self.longest_sequence = max(self.longest_sequence, prompt.longest_sequence)
        for fate, count in (("Dropped", len(rows) - len(self)), ("Cut", overlong - (len(rows) - len(self)))):
            if count:
                logger.warning("%s %d of %d rows: over %s tokens.", fate, count, len(rows), encode.limit)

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


def _prompt(row: Row, ids: list[int], count: str, config: DataConfig) -> Prompt:
    kept = ids if len(ids) <= config.max_prompt_length else _cut(row, ids, count, config)
    return Prompt(row, array("q" if row.pictures else "i", kept))


def _cut(row: Row, ids: list[int], count: str, config: DataConfig) -> list[int]:
    limit = config.max_prompt_length
    if config.truncation == "error":
        raise DataError(
            f"{row.place}: the prompt has {count} tokens, more than data.max_prompt_length={limit}. "
            "Raise that, or set data.filter_overlong_prompts=true or data.truncation=left."
        )
    if row.pictures:
        raise DataError(
            f"{row.place}: the prompt has {count} tokens, more than data.max_prompt_length={limit}, and one with "
            "images cannot be cut. Raise that, or set data.filter_overlong_prompts=true."
        )
    head = {"left": 0, "right": limit, "middle": limit // 2}[config.truncation]
    return ids[:head] + ids[len(ids) - (limit - head) :]
