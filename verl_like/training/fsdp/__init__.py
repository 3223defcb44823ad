"""The FSDP2 backend: float32 master weights are sharded over the ranks, and all-gathered in the compute dtype."""

from verl_like.training.fsdp.engine import FSDPEngine

__all__ = ["FSDPEngine"]
