"""Recovering the bytes of a token, which may be only a part of a UTF-8 character."""

import re
from functools import cache
from typing import Any


def get_token_bytes(tokenizer: Any, token_id: int, text: str) -> bytes:
    """Return the bytes of a token. `text` is what it decodes to alone, with U+FFFD for a part of a character."""
    if "\ufffd" in text:
        token = tokenizer.convert_ids_to_tokens(token_id) or ""
        if match := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", token):  # SentencePiece's byte fallback.
            return bytes.fromhex(match[1])
        byte_decoder = _build_byte_decoder()
        if token and all(character in byte_decoder for character in token):
            return bytes(byte_decoder[character] for character in token)
    return text.encode()


@cache
def _build_byte_decoder() -> dict[str, int]:
    """Map byte-level BPE's alphabet to bytes: a printable byte is itself, and the others count up from U+0100."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}
