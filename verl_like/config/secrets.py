"""Which settings are secrets, and keeping their values out of messages."""

import re
from collections.abc import Sequence
from typing import Any

REDACTED = "<redacted>"

_SECRET_WORDS = {"secret", "secrets", "password", "passwd", "passphrase", "pwd", "credential", "credentials"}
_SECRET_WORDS |= {"authorization", "apikey", "cookie", "bearer"}
# A name that ends in `key` or `token` is a secret's, unless the word before says that it is a column or the model's.
_COLUMNS = "answer prompt response question solution reference target label text input output column field group sort"
_COLUMNS += " score reward metric data source image images video message messages content result dict primary cache"
_MODEL_TOKENS = (
    "bos eos pad unk sep cls mask stop start end special image video think answer split per max min first last"
)
_HARMLESS = {"key": set(_COLUMNS.split()), "token": set(_MODEL_TOKENS.split()), "auth": set[str]()}
_IN_A_URL = re.compile(r"://[^/\s@]*:[^/\s@]+@")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_ORDINARY = re.compile(rf"(?s).{{,5}}|[A-Za-z][a-z]{{,10}}|{REDACTED}")  # Hiding a short word would garble messages.

_seen: set[str] = set()


def names_a_secret(name: object) -> bool:
    """As api_key, apiKey, X-API-Key, HF_TOKEN and password do, and prompt_key, eos_token and api_key_env do not."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(name))]
    if not words or name == "PWD" or words[-1] in ("env", "path", "file", "name"):
        return False
    if words[-1] in _HARMLESS and "".join(words[-2:-1]) not in _HARMLESS[words[-1]]:
        return True
    return not _SECRET_WORDS.isdisjoint(words) or words[-2:] == ["api", "keys"]


def is_secret(names: Sequence[object], value: Any) -> bool:
    """Of a value under these keys of a user's own, the outermost first. A URL may hold one under any."""
    if value is None or isinstance(value, bool) or value == "":
        return False
    if isinstance(value, str) and "://" in value:
        parameters = re.findall(r"[?&]([^=&]+)=", value)
        if _IN_A_URL.search(value) or any(names_a_secret(each) or each == "sig" for each in parameters):
            return True
    return any(map(names_a_secret, names))


def remember(secret: Any) -> None:
    """From now on `safe_text` hides it."""
    text = str(secret).strip()
    _seen.update(each for each in (text, text.removeprefix("Bearer ")) if not _ORDINARY.fullmatch(each))


def remember_all(node: Any, names: tuple[object, ...] = ()) -> None:
    """The secrets among a user's own settings, for a process that has not read the config."""
    if isinstance(node, dict | list):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            remember_all(child, (*names, name))
    elif is_secret(names, node):
        remember(node)


def safe_text(text: str) -> str:
    """For a message that quotes others: with no secret of the config's, and nothing that drives a terminal."""
    for secret in sorted(_seen, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))
