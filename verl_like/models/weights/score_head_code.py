"""The modelling code in the export of a critic or a reward model whose family has no such class in Transformers."""

import inspect
from pathlib import Path
from typing import Any

import transformers

from verl_like.models import score_head
from verl_like.models.score_head import TOKEN_CLASSIFICATION, ScoreHead

_MODULE = "modeling_score_head"
_CLASS_SOURCE = """

class {name}(with_score_head(transformers.{name}, "{task}")):
    pass
"""


def has_own_class(config: Any, task: str) -> bool:
    """Return whether Transformers, or code from the model's authors, has a class for this config and task."""
    remote_class = getattr(config, "auto_map", {}).get(f"AutoModelFor{task}")
    if remote_class and not remote_class.startswith(f"{_MODULE}."):
        return True
    mapping = "TOKEN" if task == TOKEN_CLASSIFICATION else "SEQUENCE"
    return type(config) in getattr(transformers, f"MODEL_FOR_{mapping}_CLASSIFICATION_MAPPING")


def get_architecture(model: Any) -> str:
    """Return the class name for an export's `config.architectures`."""
    name = _get_class_name(model)
    return f"{name.partition('For')[0]}For{model.task}" if isinstance(model, ScoreHead) else name


def save_score_head_code(model: Any, config: Any, directory: Path) -> None:
    """Write a class with which `AutoModelFor...Classification` loads an export, given `trust_remote_code=True`.

    Nothing is written where Transformers needs none, or does not have the causal LM's class.
    """
    needs_code = isinstance(model, ScoreHead) and not has_own_class(config, model.task)
    if not needs_code or model.is_custom_code():
        return
    name = _get_class_name(model)
    source = inspect.getsource(score_head) + _CLASS_SOURCE.format(name=name, task=model.task)
    (directory / f"{_MODULE}.py").write_text(source)
    config.auto_map = {f"AutoModelFor{model.task}": f"{_MODULE}.{name}"}


def _get_class_name(model: Any) -> str:
    return type(model).__name__.removeprefix("FSDP")
