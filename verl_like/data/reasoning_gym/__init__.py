"""Rows from reasoning-gym's generators, named `reasoning_gym:TASK`."""

from verl_like.data.reasoning_gym.entry import SOURCE_PREFIX, Entry, get_entry

__all__ = ["SOURCE_PREFIX", "Entry", "get_entry"]
