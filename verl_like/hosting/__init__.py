"""`verl-like host`: multi-tenant LoRA training. Many runs share one base model, its trainer and its engines."""

from verl_like.hosting.host import host

__all__ = ["host"]
