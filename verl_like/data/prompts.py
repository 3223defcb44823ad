"""Tokenizing the prompts of rows, and holding them to data.max_prompt_length."""

import unicodedata
from array import array
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import IntEnum
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from verl_like.chat.messages import ToolSchemas
from verl_like.chat.template import ChatTemplate
from verl_like.config.sections.data import DataConfig
from verl_like.data.rows import Row
from verl_like.errors import DataError

_MAX_SPECIAL_TOKENS = 8  # That a tokenizer puts around a text.


@dataclass(frozen=True, slots=True)
class Prompt:
    """A row with the token ids of its prompt."""

    row: Row
    token_ids: Sequence[int]

    @property
    def longest_sequence(self) -> int:
        """The length in tokens of the prompt plus its longest supervised response, if it has any."""
        return len(self.token_ids)


class Flaw(IntEnum):
    """Why a row was dropped or cut."""

    NONE = 0
    OVERLONG = 1
    IDENTICAL = 2  # A preference pair has the same tokens on both sides.


EncodedRow = tuple[Prompt | None, Flaw]
"""A row's prompt, or None if the row is dropped, and its flaw."""


class RowLengths(NamedTuple):
    """The lengths in tokens of a row's prompt and of its longest sequence. Both are 0 if the row is dropped."""

    prompt: int
    sequence: int
    flaw: Flaw

    @classmethod
    def from_encoded(cls, encoded: EncodedRow) -> "RowLengths":
        """Measure a row that has been tokenized."""
        prompt, flaw = encoded
        if prompt is None:
            return cls(0, 0, flaw)
        return cls(len(prompt.token_ids), prompt.longest_sequence, flaw)


@dataclass(frozen=True)
class PromptEncoder:
    """Turns rows into prompts: it applies the chat template, tokenizes, and enforces the length limit."""

    template: ChatTemplate
    config: DataConfig
    get_tool_schemas: Callable[[Row], ToolSchemas] = lambda row: row.tools
    _: KW_ONLY
    vocab_size: int | None = None  # The rows of the model's embedding.

    @property
    def limit_description(self) -> str:
        """The config key that limits a row's length, with its value, for messages."""
        return f"data.max_prompt_length={self.config.max_prompt_length}"

    def encode(self, rows: Sequence[Row]) -> list[EncodedRow]:
        """Tokenize rows. An overlong one is dropped, truncated or refused with a DataError, as the config says."""
        if not rows:
            return []
        max_length = self.config.max_prompt_length
        encoded: list[EncodedRow] = []
        for row, (token_ids, length_text) in zip(rows, self._tokenize(rows, max_length), strict=True):
            if not token_ids:
                raise DataError(f"{row.location}: the prompt comes to no tokens.")
            is_overlong = len(token_ids) > max_length
            if is_overlong and self.config.filter_overlong_prompts:
                encoded.append((None, Flaw.OVERLONG))
                continue
            kept = self._truncate(row, token_ids, length_text) if is_overlong else token_ids
            self._check_in_vocabulary(row, kept)
            encoded.append((Prompt(row, compact_token_ids(kept, row)), Flaw.OVERLONG if is_overlong else Flaw.NONE))
        return encoded

    def measure(self, rows: Sequence[Row], safe_length: int) -> list[RowLengths]:
        """Measure rows, raising whatever `encode` would.

        A prompt that cannot exceed `safe_length` tokens is not tokenized, and gets an upper bound as its length.
        """
        bounds: list[int] = []
        for (tools, options), alike in groupby(rows, lambda row: (self.get_tool_schemas(row), row.template_options)):
            bounds += self._bound_lengths(self.template.with_options(options), list(alike), tools)
        unsure = [row for row, bound in zip(rows, bounds, strict=True) if not 0 < bound <= safe_length]
        exact = map(RowLengths.from_encoded, self.encode(unsure))
        return [RowLengths(bound, bound, Flaw.NONE) if 0 < bound <= safe_length else next(exact) for bound in bounds]

    def _tokenize(self, rows: Sequence[Row], max_length: int) -> list[tuple[list[int], str]]:
        """Return each prompt's token ids, and its length as text for an error message.

        A prompt that is far longer than `max_length` loses its middle, and its length then reads "over N".
        """
        try:
            rendered = [
                self.template.with_options(row.template_options).render(row.prompt, self.get_tool_schemas(row))
                for row in rows
            ]
            kept = [(text if images else self.template.abridge(text, max_length), images) for text, images in rendered]
            encoded = self.template.encode_prompts(kept)
        except ValueError as error:
            if len(rows) > 1:  # Try them one by one, to name the row.
                return [result for row in rows for result in self._tokenize([row], max_length)]
            raise DataError(f"{rows[0].location}: {error}") from None
        return [
            (ids, f"{len(ids)}" if len(kept_text) == len(text) else f"over {len(ids)}")
            for ids, (kept_text, _), (text, _) in zip(encoded, kept, rendered, strict=True)
        ]

    def _bound_lengths(self, template: ChatTemplate, rows: Sequence[Row], tools: ToolSchemas) -> list[int]:
        """Compute an upper bound on each prompt's tokens, or 0 where only tokenizing can tell."""
        try:
            texts = template.render_batch([row.prompt for row in rows], tools)
            return [
                0 if row.images or self._may_leave_vocabulary(text) else _bound_tokens(text)
                for row, text in zip(rows, texts, strict=True)
            ]
        except Exception:  # `encode` names the row and the cause.
            return [0] * len(rows)

    def _may_leave_vocabulary(self, text: str) -> bool:
        """Tell without tokenizing whether a text may have a token that the model has no embedding for."""
        added, has_others = self._tokens_past_vocabulary
        return has_others or any(token in text for token in added)

    @cached_property
    def _tokens_past_vocabulary(self) -> tuple[list[str], bool]:
        """The added tokens that the model has no embedding for, and whether there are ordinary ones too."""
        tokenizer, vocab_size = self.template.tokenizer, self.vocab_size
        if vocab_size is None:
            return [], False
        added = [str(token) for token_id, token in tokenizer.added_tokens_decoder.items() if token_id >= vocab_size]
        return added, len(tokenizer) - len(added) > vocab_size

    def _check_in_vocabulary(self, row: Row, token_ids: Sequence[int]) -> None:
        if self.vocab_size is not None and (highest := max(token_ids)) >= self.vocab_size:
            token = self.template.decode([highest], special=True)
            raise DataError(
                f"{row.location}: it has the token {token!r}, whose id is {highest}, and the model has embeddings for "
                f"only {self.vocab_size} tokens. Call resize_token_embeddings on the model and save it, or use the "
                "tokenizer that it came with."
            )

    def _truncate(self, row: Row, token_ids: list[int], length_text: str) -> list[int]:
        """Truncate an overlong prompt on the side that data.truncation names, or raise DataError."""
        max_length = self.config.max_prompt_length
        problem = f"{row.location}: the prompt has {length_text} tokens, more than data.max_prompt_length={max_length}"
        if self.config.truncation == "error":
            raise DataError(f"{problem}. Raise that, or set data.filter_overlong_prompts=true or data.truncation=left.")
        if row.images:
            raise DataError(
                f"{problem}, and one with images cannot be cut. Raise that, or set data.filter_overlong_prompts=true."
            )
        head = {"left": 0, "right": max_length, "middle": max_length // 2}[self.config.truncation]
        tail = max_length - head
        return token_ids[:head] + token_ids[len(token_ids) - tail :]


def compact_token_ids(token_ids: Sequence[int], row: Row) -> Sequence[int]:
    """Store a row's token ids in an int32 array, or in int64 if the row has images, whose ids need that."""
    return array("q" if row.images else "i", token_ids)


def _bound_tokens(text: str) -> int:
    """Bound a text's tokens by its bytes, as it is or as a tokenizer may normalize it. A blank text gets 0."""
    forms = [text] if text.isascii() else [text, unicodedata.normalize("NFKD", text)]
    return max(len(form.encode()) for form in forms) + _MAX_SPECIAL_TOKENS if text.strip() else 0
