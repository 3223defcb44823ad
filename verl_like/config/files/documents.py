"""The small YAML and JSON files that keys name, checked against a pydantic model."""

import json
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import yaml

from verl_like.config.files.limits import check_size, check_yaml, read_small_text, without_duplicates
from verl_like.errors import ConfigError

M = TypeVar("M", bound=pydantic.BaseModel)


class Strict(pydantic.BaseModel, extra="forbid", coerce_numbers_to_str=True):
    """A mistyped entry is an error."""


def read_document(path: str, key: str, kind: type[M]) -> M:
    try:
        text = read_small_text(Path(path).expanduser())
        try:
            # JSON may be indented with tabs, which YAML refuses.
            check_size(value := json.loads(text, object_pairs_hook=without_duplicates))
        except (json.JSONDecodeError, RecursionError):
            check_yaml(text)
            value = yaml.safe_load(text)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(f"{key}={path} cannot be read: {getattr(error, 'strerror', None) or error}") from None
    return validated(value, f"{key}={path}", kind)


def validated(value: Any, where: str, kind: type[M]) -> M:
    try:
        return kind.model_validate(value)
    except pydantic.ValidationError as error:
        raise ConfigError(f"{where}: {complaint(error)}.") from None


def complaint(error: pydantic.ValidationError) -> str:
    faults = (
        (".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")) for fault in error.errors()
    )
    return "; ".join(f"{place}: {message}" if place else message for place, message in list(faults)[:3])
