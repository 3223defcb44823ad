"""Reads the fields of a Transformers config that our own attention and LM head have to honour."""

import inspect
from functools import cache
from typing import Any


def get_declared(config: Any, name: str) -> Any:
    """Return a field's value, or None if the config's class has no such field.

    A config keeps whatever its file has. A model that was converted from another family often has that one's fields,
    such as `sliding_window`, and Transformers ignores them.
    """
    config_class: type = type(config)
    return getattr(config, name, None) if _declares(config_class, name) else None


def find_bidirectional_setting(config: Any) -> str | None:
    """Return the setting that lets a text token attend to later ones, if the config has one."""
    text_config = config.get_text_config()
    if getattr(text_config, "is_causal", None) is False:
        return "is_causal=false"
    if get_declared(text_config, "use_bidirectional_attention") in (True, "all"):
        return "use_bidirectional_attention"
    return None


@cache
def _declares(config_class: type, name: str) -> bool:
    return hasattr(config_class, name) or any(
        name in inspect.signature(base).parameters for base in config_class.__mro__[:-1]
    )
