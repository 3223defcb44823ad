"""The block manager of the paged KV cache: which blocks hold which sequence. It has no tensor of the device."""

import heapq
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from verl_like.platforms.kernels import BLOCK_SIZE

Prompt = tuple[int, ...]
# The tokens that pad a batch have this row of the block tables, and write to this block.
PADDING = 0


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


@dataclass
class _Prefix:
    blocks: list[int]
    users: int = 0


@dataclass
class Allocation:
    prompt: Prompt
    row: int  # Of the block tables.
    blocks: list[int]  # The prompt's full ones, which its other sequences share, and then its own.

    def slot(self, position: int) -> int:
        return self.blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE


class BlockManager:
    """A prompt is held once, while any of its sequences runs. Each of them copies its last, partly filled block."""

    def __init__(self, most_sequences: int) -> None:
        self.size = 1  # Blocks, free or not.
        self.tables = np.zeros((most_sequences + 1, 1), np.int32)
        self.allocations: dict[Hashable, Allocation] = {}
        self._prefixes: dict[Prompt, _Prefix] = {}
        self._free: list[int] = []  # A heap. With the lowest first, a CPU never touches the pages of the others.
        self._free_rows = list(range(most_sequences, PADDING, -1))

    @property
    def used(self) -> int:
        return self.size - len(self._free)

    def grow(self, size: int, longest_sequence: int) -> None:
        self._free += range(self.size, size)
        self.size = max(self.size, size)
        if (width := blocks_for(longest_sequence)) > self.tables.shape[1]:
            self.tables = np.pad(self.tables, [(0, 0), (0, 2 ** (width - 1).bit_length() - self.tables.shape[1])])

    def has_prompt(self, prompt: Prompt) -> bool:
        return prompt in self._prefixes

    def prompt_blocks(self, prompt: Prompt) -> list[int]:
        return self._prefixes[prompt].blocks

    def allocate(self, sequence: Hashable, prompt: Prompt, length: int) -> Allocation:
        """Blocks for a sequence's first `length` tokens, and for its prompt if that is new."""
        if (prefix := self._prefixes.get(prompt)) is None:
            prefix = self._prefixes[prompt] = _Prefix(self._take(blocks_for(len(prompt))))
        prefix.users += 1
        held = Allocation(prompt, self._free_rows.pop(), prefix.blocks[: len(prompt) // BLOCK_SIZE])
        self.allocations[sequence] = held
        self.tables[held.row, : len(held.blocks)] = held.blocks
        self.extend(held, length)
        return held

    def extend(self, held: Allocation, length: int) -> None:
        if (missing := blocks_for(length) - len(held.blocks)) > 0:
            held.blocks += self._take(missing)
            self.tables[held.row, len(held.blocks) - missing : len(held.blocks)] = held.blocks[-missing:]

    def release(self, sequence: Hashable) -> None:
        held = self.allocations.pop(sequence)
        prefix, freed = self._prefixes[held.prompt], held.blocks[len(held.prompt) // BLOCK_SIZE :]
        prefix.users -= 1
        if not prefix.users:
            freed += self._prefixes.pop(held.prompt).blocks
        for block in freed:
            heapq.heappush(self._free, block)
        self._free_rows.append(held.row)

    def _take(self, count: int) -> list[int]:
        return [heapq.heappop(self._free) for _ in range(count)]
