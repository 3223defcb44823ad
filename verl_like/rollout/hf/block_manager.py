"""The block manager of the paged KV cache, which tracks the blocks of each sequence. It holds no device tensor."""

import heapq
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from verl_like.platforms.kernels import BLOCK_SIZE

PromptIds = tuple[int, ...]
# The tokens that pad a decode batch read this row of the block tables, and write to this block.
PADDING_ROW = 0
PADDING_BLOCK = 0


def count_blocks(num_tokens: int) -> int:
    """Count the blocks that this many tokens take."""
    return -(-num_tokens // BLOCK_SIZE)


@dataclass
class _CachedPrompt:
    blocks: list[int]
    ref_count: int = 0


@dataclass
class SequenceBlocks:
    """One sequence's block table: its prompt's full blocks, which its group shares, and then its private ones."""

    prompt: PromptIds
    table_row: int
    blocks: list[int]

    def get_slot(self, position: int) -> int:
        """Return the KV cache slot of the token at this position."""
        return self.blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE


class BlockManager:
    """Allocates KV cache blocks to sequences, with prefix caching of whole prompts.

    A prompt is stored once, for as long as any of its sequences runs. Each sequence gets a private copy of the prompt's
    last, partly filled block. `block_tables` is `[max_num_seqs + 1, max_blocks_per_sequence]`.
    """

    def __init__(self, max_num_seqs: int) -> None:
        self.num_blocks = 1  # Free or not. At first there is only the padding block.
        self.block_tables = np.zeros((max_num_seqs + 1, 1), np.int32)
        self.allocations: dict[Hashable, SequenceBlocks] = {}
        self._cached_prompts: dict[PromptIds, _CachedPrompt] = {}
        self._free_blocks: list[int] = []  # A heap. With the lowest first, a CPU never touches the others' pages.
        self._free_rows = list(range(max_num_seqs, PADDING_ROW, -1))

    @property
    def num_free_blocks(self) -> int:
        """The blocks that no sequence or prompt holds."""
        return len(self._free_blocks)

    @property
    def num_used_blocks(self) -> int:
        """The blocks in use, the padding block included."""
        return self.num_blocks - len(self._free_blocks)

    def grow(self, num_blocks: int, max_length: int) -> None:
        """Manage at least `num_blocks`, and widen the block tables for sequences of `max_length` tokens."""
        self._free_blocks += range(self.num_blocks, num_blocks)
        self.num_blocks = max(self.num_blocks, num_blocks)
        width, needed_width = self.block_tables.shape[1], count_blocks(max_length)
        if needed_width > width:
            next_power_of_two = 2 ** (needed_width - 1).bit_length()
            self.block_tables = np.pad(self.block_tables, [(0, 0), (0, next_power_of_two - width)])

    def has_prompt(self, prompt: PromptIds) -> bool:
        """Whether the prompt already has blocks."""
        return prompt in self._cached_prompts

    def get_prompt_blocks(self, prompt: PromptIds) -> list[int]:
        """Return all the blocks of a cached prompt, the partly filled one included."""
        return self._cached_prompts[prompt].blocks

    def allocate(self, sequence: Hashable, prompt: PromptIds, length: int) -> SequenceBlocks:
        """Allocate blocks for a sequence's first `length` tokens, and for its prompt if that is not cached."""
        cached = self._cached_prompts.get(prompt)
        if cached is None:
            cached = self._cached_prompts[prompt] = _CachedPrompt(self._take_blocks(count_blocks(len(prompt))))
        cached.ref_count += 1
        shared_blocks = cached.blocks[: len(prompt) // BLOCK_SIZE]
        allocation = self.allocations[sequence] = SequenceBlocks(prompt, self._free_rows.pop(), shared_blocks)
        self.block_tables[allocation.table_row, : len(shared_blocks)] = shared_blocks
        self.extend(allocation, length)
        return allocation

    def extend(self, allocation: SequenceBlocks, length: int) -> None:
        """Append blocks to a sequence until they hold `length` tokens."""
        start, stop = len(allocation.blocks), count_blocks(length)
        if stop > start:
            allocation.blocks += self._take_blocks(stop - start)
            self.block_tables[allocation.table_row, start:stop] = allocation.blocks[start:]

    def free(self, sequence: Hashable) -> None:
        """Free a sequence's private blocks, and its prompt's if no other sequence uses them."""
        allocation = self.allocations.pop(sequence)
        freed_blocks = allocation.blocks[len(allocation.prompt) // BLOCK_SIZE :]
        cached = self._cached_prompts[allocation.prompt]
        cached.ref_count -= 1
        if cached.ref_count == 0:
            freed_blocks += self._cached_prompts.pop(allocation.prompt).blocks
        for block in freed_blocks:
            heapq.heappush(self._free_blocks, block)
        self._free_rows.append(allocation.table_row)

    def _take_blocks(self, count: int) -> list[int]:
        return [heapq.heappop(self._free_blocks) for _ in range(count)]
