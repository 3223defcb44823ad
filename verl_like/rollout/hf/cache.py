"""The memory of the paged KV cache."""

from torch import Tensor

from verl_like.platforms.kernels import BLOCK_SIZE


class KVCache:
    """`layers` holds keys and values as [heads, slots, size]. A slot that was never written may hold anything."""

    def __init__(self, templates: list[tuple[Tensor, Tensor]]) -> None:
        """`templates` holds each layer's keys and values for some tokens, as [tokens, heads, size]."""
        self.block_bytes = BLOCK_SIZE * sum(like[0].nbytes for pair in templates for like in pair)
        self.layers = [[like.transpose(0, 1) for like in pair] for pair in templates]
        self.resize(0)

    def resize(self, blocks: int) -> None:
        """One tensor at a time, so that it is never held twice."""
        for pair in self.layers:
            for index, old in enumerate(pair):
                kept = min(old.shape[1], blocks * BLOCK_SIZE)
                pair[index] = old.new_empty(len(old), blocks * BLOCK_SIZE, old.shape[2])
                pair[index][:, :kept] = old[:, :kept]

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> None:
        """Keys and values of [tokens, heads, size]."""
        for cached, new in zip(self.layers[layer], (key, value), strict=True):
            cached.index_copy_(1, slots, new.transpose(0, 1))

    def copy_blocks(self, sources: Tensor, targets: Tensor) -> None:
        for pair in self.layers:
            for cached in pair:
                blocks = cached.unflatten(1, (-1, BLOCK_SIZE))
                blocks.index_copy_(1, targets, blocks.index_select(1, sources))
