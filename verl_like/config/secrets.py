"""Detects which settings are secrets, and redacts their values from messages."""

import re
from collections.abc import Sequence
from typing import Any

from verl_like.config.files.trees import iter_leaves

REDACTED = "<redacted>"

_SECRET_WORDS = {"secret", "secrets", "password", "passwd", "passphrase", "pwd", "credential", "credentials"}
_SECRET_WORDS |= {"authorization", "apikey", "cookie", "bearer"}
# A name that ends in `key` or `token` is a secret's, unless the previous word names a column or a special token.
_COLUMN_WORDS = (
    "answer prompt response question solution reference target label text input output column field group sort "
    "score reward metric data source image images video message messages content result dict primary cache"
)
_TOKEN_WORDS = (
    "bos eos pad unk sep cls mask stop start end special image video think answer split per max min first last"
)
_HARMLESS_PREFIXES = {"key": set(_COLUMN_WORDS.split()), "token": set(_TOKEN_WORDS.split()), "auth": set[str]()}
# As variables are named: PGPASSWORD, AUTHTOKEN, MYSQL_PASS, GITHUB_PAT.
_SECRET_VARIABLE = re.compile(r"[A-Z0-9_]*(?:PASSWORD|PASSWD|SECRET|APIKEY|(?:AUTH|ACCESS|API)TOKEN|_PASS|_PAT)")
_URL_PASSWORD = re.compile(r"://(?:[^/\s@]*:[^/\s@]+|[^/\s@$]{16,})@")  # A token may stand in the user's place.
_CREDENTIAL = re.compile(  # A header, or a database's connection string.
    r"(?i)(?:[\w-]+: ?)?bearer \S{8,}|authorization: ?basic \S+|\w[\w ]*+=.*[\s;](?:password|pwd)=\S.*"
)
_MAX_CREDENTIAL_LENGTH = 2**13
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# Redacting a short or ordinary word would garble messages.
_ORDINARY_WORD = re.compile(rf"(?s).{{,5}}|[A-Za-z][a-z]{{,10}}|{REDACTED}")

_registered_secrets: set[str] = set()


def split_words(name: str) -> list[str]:
    """Split a name in snake case, camel case or any other into its words, in lower case."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def is_secret_name(name: object) -> bool:
    """Whether the name of a setting or variable suggests a secret.

    api_key, apiKey, X-API-Key, HF_TOKEN and password do; prompt_key, eos_token and api_key_env do not.
    """
    words = split_words(str(name))
    if not words or name == "PWD" or words[-1] in ("env", "path", "file", "name"):
        return False
    if _SECRET_VARIABLE.fullmatch(str(name)):
        return True
    if words[-1] in _HARMLESS_PREFIXES and "".join(words[-2:-1]) not in _HARMLESS_PREFIXES[words[-1]]:
        return True
    return not _SECRET_WORDS.isdisjoint(words) or words[-2:] == ["api", "keys"]


def is_secret(names: Sequence[object], value: Any) -> bool:
    """Whether a value is a secret, given the user-defined keys that lead to it, outermost first.

    A URL or a connection string with a password, a URL with a secret query parameter, and a bearer token are secrets
    under any key.
    """
    if value is None or isinstance(value, bool) or value == "":
        return False
    is_literal = isinstance(value, str) and "${" not in value  # An interpolation is judged by what it refers to.
    if is_literal and len(value) <= _MAX_CREDENTIAL_LENGTH and _CREDENTIAL.fullmatch(value):
        return True
    if isinstance(value, str) and "://" in value:
        parameters = re.findall(r"[?&]([^=&]+)=", value)
        if _URL_PASSWORD.search(value) or any(is_secret_name(name) or name == "sig" for name in parameters):
            return True
    return any(map(is_secret_name, names))


def register_secret(secret: Any) -> None:
    """Register a secret, so that `sanitize_text` redacts it from now on."""
    text = str(secret).strip()
    _registered_secrets.update(
        form for form in (text, text.removeprefix("Bearer ")) if not _ORDINARY_WORD.fullmatch(form)
    )


def register_secrets(settings: Any) -> None:
    """Register the secrets in a tree of a user's own settings, in a process that has not loaded the config."""
    for path, value in iter_leaves(settings):
        if is_secret(path, value):
            register_secret(value)


def sanitize_text(text: str) -> str:
    """Redact the registered secrets from untrusted text, and escape its terminal control characters."""
    for secret in sorted(_registered_secrets, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))
