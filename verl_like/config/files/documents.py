"""Reads the small YAML and JSON files that config keys name, and validates them against a pydantic model."""

import json
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import yaml

from verl_like.config.files.limits import check_size, check_yaml, read_small_text, reject_duplicate_keys
from verl_like.config.files.trees import iter_leaves, map_leaves
from verl_like.config.secrets import REDACTED
from verl_like.errors import ConfigError

ModelT = TypeVar("ModelT", bound=pydantic.BaseModel)

_relocations: dict[Path, dict[str, str]] = {}


class StrictModel(pydantic.BaseModel, extra="forbid", coerce_numbers_to_str=True):
    """A pydantic model that refuses unknown fields, so that a mistyped entry is an error."""


def read_document(path: str, key: str, model: type[ModelT]) -> ModelT:
    """Read and validate a YAML or JSON file. `key` is the config key that names the file, for errors."""
    document = parse_document(path, key)
    for place, value in iter_leaves(document):
        if value == REDACTED:
            raise ConfigError(
                f"{key}={path}: {'.'.join(map(str, place))} is a secret, so it was left out of the run's copy. Write "
                "it in that file again. Under a tool's config, env and headers, ${oc.env:NAME} can stand for it."
            )
    if moved := get_relocations(Path(path)):
        document = map_leaves(lambda _, value: moved.get(value, value) if isinstance(value, str) else value, document)
    return validate_document(document, f"{key}={path}", model)


def set_relocations(document: Path, moved: dict[str, str]) -> None:
    """Have this process read other paths in a saved run's document. Its own are relative to where the run began."""
    _relocations[document.expanduser().resolve()] = moved


def get_relocations(document: Path) -> dict[str, str]:
    """Return the text that is read in place of each path that a document names, if that has moved."""
    return _relocations.get(document.expanduser().resolve(), {})


def parse_document(path: str, key: str) -> Any:
    """Read a YAML or JSON file as it is written, within the limits on its size."""
    try:
        text = read_small_text(Path(path).expanduser())
        try:
            # JSON may be indented with tabs, which YAML refuses.
            value = json.loads(text, object_pairs_hook=reject_duplicate_keys)
            check_size(value)
        except (json.JSONDecodeError, RecursionError):
            check_yaml(text)
            value = yaml.safe_load(text)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(f"{key}={path} cannot be read: {getattr(error, 'strerror', None) or error}") from None
    return value


def validate_document(value: Any, where: str, model: type[ModelT]) -> ModelT:
    """Validate a parsed value against `model`, or raise a ConfigError that starts with `where`."""
    try:
        return model.model_validate(value)
    except pydantic.ValidationError as error:
        raise ConfigError(f"{where}: {describe_validation_error(error)}.") from None


def describe_validation_error(error: pydantic.ValidationError) -> str:
    """Describe the first three problems of a validation error in one line."""
    problems = []
    for problem in error.errors()[:3]:
        location = ".".join(map(str, problem["loc"]))
        message = problem["msg"].removeprefix("Value error, ")
        problems.append(f"{location}: {message}" if location else message)
    return "; ".join(problems)
