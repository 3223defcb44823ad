"""Rows as the token ids that the engine will get."""

import logging
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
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


def tokenize(rows: Iterable[Row], encode: Encoder) -> list[Prompt]:
    prompts, overlong, total, rows = [], 0, 0, iter(rows)
    while chunk := list(islice(rows, _ROWS_AT_ONCE)):
        for prompt, is_long in encode.fit(chunk):
            total, overlong = total + 1, overlong + is_long
            prompts += [prompt] if prompt else []
    for fate, count in (("Dropped", total - len(prompts)), ("Cut", overlong - (total - len(prompts)))):
        if count:
            logger.warning("%s %d of %d rows: over %s tokens.", fate, count, total, encode.limit)
    return prompts


class LazyPrompts:
    """Too many rows to tokenise up front. Each is when it is drawn, and is None if it is then found too long."""

    def __init__(self, rows: Table[Row], encode: Encoder) -> None:
        self.rows, self._encode = rows, encode
        self.skipped = 0

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Prompt | None:
        try:
            if prompt := self._encode.fit([self.rows[index]])[0][0]:
                return prompt
        except DataError as error:  # The checks at the start missed it, and hours of training may lie behind.
            logger.warning("%s It is skipped.", error)
        self.skipped += 1
        return None

    def __iter__(self) -> Iterator[Prompt | None]:
        return (self[index] for index in range(len(self)))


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
