"""The default config, built once and cached."""

import pickle
from functools import cache
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from verl_like.config.derived import finalize
from verl_like.config.keys import iter_keys
from verl_like.config.schema import Config

DEFAULTS = {name: value for name, value, _ in iter_keys(Config())}
"""Every key's default by dotted name, as the schema declares it: with interpolations, nulls and `auto`."""


def default_tree() -> DictConfig:
    """Return a new OmegaConf tree of the defaults, for the caller to assign to."""
    return pickle.loads(_pickled_tree())


@cache
def _pickled_tree() -> bytes:
    """Pickle the default tree: unpickling a copy is many times faster than building it with OmegaConf."""
    return pickle.dumps(OmegaConf.structured(Config()))


@cache
def resolved_defaults() -> dict[str, Any]:
    """Return every key's default by dotted name, with interpolations resolved and derived defaults filled in."""
    config = cast(Config, OmegaConf.to_object(default_tree()))
    finalize(config)
    return {name: value for name, value, _ in iter_keys(config)}
