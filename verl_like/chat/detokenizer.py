"""Detokenization by table lookup. The driver decodes every response, and `tokenizer.decode` takes ten times as long."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from verl_like.chat.token_bytes import read_byte_fallback, read_byte_level

_SPACE = "\u2581"  # SentencePiece's.
_SENTENCEPIECE_STEPS = [
    {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]
_STRIP_FIRST_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
# Transformers' `clean_up_tokenization_spaces`, where it applies, changes this.
_PROBE_TEXT = " It is n't  so , é \U0001f600 .\n"


class Detokenizer:
    """Decodes as a tokenizer does, from a table of its tokens' bytes that is built at first use.

    With byte-level BPE and with SentencePiece's byte fallback, a text is its tokens' bytes end to end. Any other
    tokenizer decodes by itself.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def decode(
        self, token_ids: Sequence[int], hidden: frozenset[int] = frozenset(), skip_special_tokens: bool = False
    ) -> str:
        """Return the text of these ids, without those of `hidden` and the negative ones, which are an image's."""
        if self.table:
            with suppress(UnicodeDecodeError):  # Byte fallback has a rule of its own for broken characters.
                return self.table.decode(token_ids, hidden, skip_special_tokens)
        kept = [token for token in token_ids if token >= 0 and token not in hidden]
        return self._tokenizer.decode(kept, skip_special_tokens=skip_special_tokens)

    @cached_property
    def table(self) -> "TokenTable | None":
        """The table, if the tokenizer is of a known kind and agrees with it on a probe."""
        steps = _read_decoder_steps(self._tokenizer)
        is_byte_level = [step["type"] for step in steps] == ["ByteLevel"]
        strips_first_space = steps == [*_SENTENCEPIECE_STEPS, _STRIP_FIRST_SPACE]
        if not (is_byte_level or strips_first_space or steps == _SENTENCEPIECE_STEPS):
            return None
        table = TokenTable(self._tokenizer, is_byte_level=is_byte_level, strips_first_space=strips_first_space)
        probe_ids = self._tokenizer(_PROBE_TEXT, add_special_tokens=False)["input_ids"]
        return table if table.decode(probe_ids, frozenset(), False) == self._tokenizer.decode(probe_ids) else None


class TokenTable:
    """The tokens' bytes. Entry i + 1 is token i's. Ids out of range get the empty entries at the ends."""

    def __init__(self, tokenizer: Any, *, is_byte_level: bool, strips_first_space: bool) -> None:
        self._errors, self._strips_first_space = "replace" if is_byte_level else "strict", strips_first_space
        self._special_ids = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
        vocab: dict[str, int] = tokenizer.get_vocab()
        pieces = [b""] * (max(vocab.values()) + 3)
        for token, index in vocab.items():
            if is_byte_level:
                pieces[index + 1] = read_byte_level(token) or token.encode()
            else:
                pieces[index + 1] = read_byte_fallback(token) or token.replace(_SPACE, " ").encode()
        self._pieces = np.array(pieces, object)
        self._shown_pieces: dict[tuple[frozenset[int], bool], np.ndarray] = {}

    def decode(self, token_ids: Sequence[int], hidden: frozenset[int], skip_special_tokens: bool) -> str:
        """Join the bytes of the tokens that are shown, and decode those."""
        entries = np.asarray(token_ids, np.int64) + 1
        pieces = self._get_shown_pieces(hidden, skip_special_tokens).take(entries, mode="clip")
        text = b"".join(pieces.tolist()).decode(errors=self._errors)
        return text.removeprefix(" ") if self._strips_first_space else text

    def _get_shown_pieces(self, hidden: frozenset[int], skip_special_tokens: bool) -> np.ndarray:
        if (pieces := self._shown_pieces.get((hidden, skip_special_tokens))) is None:
            pieces = self._pieces.copy()
            left_out = hidden.union(self._special_ids) if skip_special_tokens else hidden
            pieces.put([index + 1 for index in left_out], b"", mode="clip")
            self._shown_pieces[hidden, skip_special_tokens] = pieces
        return pieces


def _read_decoder_steps(tokenizer: Any) -> list[dict[str, Any]]:
    """The steps of a tokenizer's decoder, as tokenizer.json has them. A model's own class may decode in any way."""
    decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
    if decoder is None or not type(tokenizer).__module__.startswith("transformers."):
        return []
    description = json.loads(decoder.__getstate__())
    return description.get("decoders", [description])
