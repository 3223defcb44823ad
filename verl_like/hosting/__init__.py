"""`verl-like host`: many LoRA runs on one base model, which share its trainer and its engines."""

from verl_like.hosting.host import host

__all__ = ["host"]
