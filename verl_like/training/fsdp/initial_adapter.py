"""A frozen copy of the adapter that a LoRA run started from, with which the actor's workers serve as its reference."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from verl_like.compat.torch import local_shard
from verl_like.models.weights.names import unique_state_dict


class InitialAdapter:
    """This rank's shards of a model's trained tensors as they are now, kept on the host."""

    def __init__(self, model: nn.Module, names: Iterable[str]) -> None:
        tensors = unique_state_dict(model)
        self._parameters = [tensors[name] for name in names]
        self._initial = [shard.to("cpu", copy=True) for shard in self._shards()]

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Give the model these values until the block ends. It must be sharded when the block begins and ends."""
        trained = [shard.clone() for shard in self._shards()]
        try:
            self._assign(self._initial)
            yield
        finally:
            self._assign(trained)

    def _shards(self) -> list[Tensor]:
        return [local_shard(parameter) for parameter in self._parameters]

    def _assign(self, values: list[Tensor]) -> None:
        for shard, value in zip(self._shards(), values, strict=True):
            shard.copy_(value)
