"""The bytes of a token, which may be only a part of a UTF-8 character."""

import re
from functools import cache
from typing import Any


def get_token_bytes(tokenizer: Any, token_id: int, text: str) -> bytes:
    """Return the bytes of a token. `text` is what it decodes to alone, with U+FFFD for a part of a character."""
    if "\ufffd" not in text:
        return text.encode()
    token = tokenizer.convert_ids_to_tokens(token_id) or ""
    return read_byte_fallback(token) or read_byte_level(token) or text.encode()


def read_byte_fallback(token: str) -> bytes | None:
    """Return the byte that a token of SentencePiece's byte fallback stands for, or None for any other token."""
    match = re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", token)
    return bytes.fromhex(match[1]) if match else None


def read_byte_level(token: str) -> bytes | None:
    """Return the bytes of a token of byte-level BPE, or None if it has a character outside that alphabet."""
    try:
        return token.translate(_build_byte_level_table()).encode("latin-1")
    except UnicodeEncodeError:
        return None


@cache
def _build_byte_level_table() -> dict[int, int]:
    """Map byte-level BPE's alphabet to bytes: a printable byte is itself, and the others count up from U+0100.

    Those others are no characters of the alphabet, so they map to one that is no byte.
    """
    others = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
    return dict.fromkeys(others, ord("\ufffd")) | dict(enumerate(others, 256))
