"""The micro-batches of a running pipeline schedule, which Megatron's layers know only by index."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor

from verl_like.batch import Batch
from verl_like.models.packing import PackedBatch
from verl_like.platforms.kernels import Kernels


@dataclass(frozen=True)
class PackedMicroBatch:
    """A micro-batch after sequence packing, with this context-parallel rank's tokens of it."""

    batch: Batch
    packed: PackedBatch
    cos: Tensor  # RoPE's cosines and sines, [num_tokens, rope_dim], from Transformers' own rotary embedding.
    sin: Tensor
    kernels: Kernels
    routed_experts: Tensor | None = None  # Those that generation chose, [num_tokens, num_layers, top_k].
    # By layer: whether its router would choose others, for this rank's tokens under sequence parallelism.
    routing_differs: dict[int, Tensor] = field(default_factory=dict)


class MicroBatchTable:
    """Looks up the running schedule's micro-batches by index, for the layers and the head."""

    def __init__(self) -> None:
        self._micro_batches: list[PackedMicroBatch] = []

    def __getitem__(self, index: int) -> PackedMicroBatch:
        return self._micro_batches[index]

    @contextmanager
    def use(self, micro_batches: list[PackedMicroBatch]) -> Iterator[None]:
        """Make these the table's content during the block."""
        self._micro_batches = micro_batches
        try:
            yield
        finally:
            self._micro_batches = []
