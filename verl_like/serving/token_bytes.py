"""The bytes of a token, which may be only a part of a character."""

import re
from functools import cache
from typing import Any


def token_bytes(tokenizer: Any, token_id: int, text: str) -> bytes:
    """`text` is what it decodes to alone."""
    if "\ufffd" in text:
        piece = tokenizer.convert_ids_to_tokens(token_id) or ""
        if single := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", piece):  # SentencePiece's byte fallback.
            return bytes.fromhex(single[1])
        if piece and all(character in _byte_of() for character in piece):
            return bytes(map(_byte_of().__getitem__, piece))
    return text.encode()


@cache
def _byte_of() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others, in order, from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + number): byte for number, byte in enumerate(others)}
