"""The tensors of the paged KV cache."""

from torch import Tensor

from verl_like.platforms.kernels import BLOCK_SIZE


class KVCache:
    """The paged KV cache. `layers` holds each layer's keys and values, as `[num_kv_heads, num_slots, head_dim]`.

    An indexer of sparse attention counts as a layer of its own, with keys of one head and no values.
    Block b is the `BLOCK_SIZE` slots from `b * BLOCK_SIZE`. A slot that was never written may hold anything.
    """

    def __init__(self, templates: list[tuple[Tensor, ...]]) -> None:
        """Start empty. `templates` has some keys and values of each layer, `[num_tokens, num_kv_heads, head_dim]`."""
        self.block_bytes = BLOCK_SIZE * sum(template[0].nbytes for pair in templates for template in pair)
        self.layers = [[template.transpose(0, 1) for template in pair] for pair in templates]
        self.resize(0, num_kept_blocks=0)

    def resize(self, num_blocks: int, num_kept_blocks: int) -> None:
        """Reallocate the cache and keep its first blocks, one tensor at a time, so that it is never held twice."""
        num_kept = num_kept_blocks * BLOCK_SIZE
        for pair in self.layers:
            for index, old in enumerate(pair):
                num_kv_heads, _, head_dim = old.shape
                pair[index] = old.new_empty(num_kv_heads, num_blocks * BLOCK_SIZE, head_dim)
                pair[index][:, :num_kept] = old[:, :num_kept]
        self.num_blocks = num_blocks

    def write(self, layer: int, slot_mapping: Tensor, *keys_and_values: Tensor) -> None:
        """Write keys and values, `[num_tokens, num_kv_heads, head_dim]`, to the `[num_tokens]` slots of one layer."""
        for cached, new in zip(self.layers[layer], keys_and_values, strict=True):
            cached.index_copy_(1, slot_mapping, new.transpose(0, 1))

    def copy_slots(self, layer: int, targets: Tensor, sources: Tensor) -> None:
        """Fill each target slot of one layer from its source slot."""
        for cached in self.layers[layer]:
            cached.index_copy_(1, targets, cached.index_select(1, sources))
