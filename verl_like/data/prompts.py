"""Rows as the token ids that the engine will get."""

import unicodedata
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from verl_like.chat.template import ChatTemplate, Schemas
from verl_like.config.schema import DataConfig
from verl_like.data.rows import Row
from verl_like.errors import DataError

_ADDED_TOKENS = 8  # The most that a tokenizer puts around a text.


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


class Size(NamedTuple):
    """Of a row, in tokens. One that is dropped has none."""

    prompt: int
    sequence: int
    is_long: bool

    @classmethod
    def of(cls, fitted: Fitted) -> "Size":
        prompt, is_long = fitted
        return cls(len(prompt.token_ids), prompt.longest_sequence, is_long) if prompt else cls(0, 0, is_long)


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
        for row, (ids, count) in zip(rows, self(rows, self.config.max_prompt_length) if rows else (), strict=True):
            if not ids:
                raise DataError(f"{row.place}: the prompt comes to no tokens.")
            is_long = len(ids) > self.config.max_prompt_length
            is_dropped = is_long and self.config.filter_overlong_prompts
            fitted.append((None if is_dropped else _prompt(row, ids, count, self.config), is_long))
        return fitted

    def sizes(self, rows: Sequence[Row], short: int) -> list[Size]:
        """It raises what `fit` would. A prompt that cannot pass `short` tokens gets a bound, and is not tokenised."""
        bounds = [most for tools, same in groupby(rows, self.tools_of) for most in self._bounds(list(same), tools)]
        exact = iter(self.fit([row for row, most in zip(rows, bounds, strict=True) if not 0 < most <= short]))
        return [Size(most, most, False) if 0 < most <= short else Size.of(next(exact)) for most in bounds]

    def _bounds(self, rows: Sequence[Row], tools: Schemas) -> list[int]:
        """0 where only tokenising can tell."""
        try:
            texts = self.template.texts([row.prompt for row in rows], tools)
            return [0 if row.pictures else _most_tokens(text) for row, text in zip(rows, texts, strict=True)]
        except Exception:  # `fit` names the row and the cause.
            return [0] * len(rows)


def _most_tokens(text: str) -> int:
    """A token takes at least a byte, of the text as it is or as a tokenizer may normalise it."""
    forms = [text] if text.isascii() else [text, unicodedata.normalize("NFKD", text)]
    return max(len(form.encode()) for form in forms) + _ADDED_TOKENS if text.strip() else 0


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
