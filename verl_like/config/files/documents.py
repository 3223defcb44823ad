"""Reads the small YAML and JSON files that config keys name, and validates them against a pydantic model."""

import json
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import yaml

from verl_like.config.files.limits import check_size, check_yaml, read_small_text, reject_duplicate_keys
from verl_like.errors import ConfigError

ModelT = TypeVar("ModelT", bound=pydantic.BaseModel)


class StrictModel(pydantic.BaseModel, extra="forbid", coerce_numbers_to_str=True):
    """A pydantic model that refuses unknown fields, so that a mistyped entry is an error."""


def read_document(path: str, key: str, model: type[ModelT]) -> ModelT:
    """Read and validate a YAML or JSON file. `key` is the config key that names the file, for errors."""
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
    return validate_document(value, f"{key}={path}", model)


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
