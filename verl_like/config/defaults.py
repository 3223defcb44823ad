"""The config that sets nothing, built once for all who compare with it."""

import pickle
from functools import cache
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from verl_like.config.checks import finish
from verl_like.config.keys import leaves
from verl_like.config.schema import Config

DEFAULTS = {name: value for name, value, _ in leaves(Config())}
"""By dotted name, as the schema writes them: with their interpolations, nulls and `auto`."""


def default_tree() -> DictConfig:
    """A new copy, to assign to."""
    return pickle.loads(_pickled_tree())


@cache
def _pickled_tree() -> bytes:
    """Unpickling copies it many times faster than OmegaConf builds it."""
    return pickle.dumps(OmegaConf.structured(Config()))


@cache
def resolved_defaults() -> dict[str, Any]:
    """What the defaults come to, by dotted name."""
    finish(config := cast(Config, OmegaConf.to_object(default_tree())))
    return {name: value for name, value, _ in leaves(config)}
