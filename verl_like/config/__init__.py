"""The config: its schema, presets, validation and verl's key names. Nothing here imports torch."""

from verl_like.config.schema import Config

__all__ = ["Config"]
