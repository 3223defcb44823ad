"""The block manager of the paged KV cache: which blocks each sequence has, and which stay cached. It has no tensor."""

import heapq
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np

from verl_like.platforms.kernels import BLOCK_SIZE
from verl_like.rollout.hf.prefix_tree import ROOT, Node, PrefixHit, RadixTree, TokenIds

# A sequence is admitted only if every sequence can then grow by this many blocks. Or it would soon be preempted.
_WATERMARK_BLOCKS = 4
# Until a request continues an earlier one, cached blocks add at most this part of the budget to the peak in use.
_UNPROVEN_CACHE_FRACTION = 1 / 16


def count_blocks(num_tokens: int) -> int:
    """Count the blocks that this many tokens take."""
    return -(-num_tokens // BLOCK_SIZE)


@dataclass(eq=False, kw_only=True)
class Allocation:
    """What a running sequence holds: its blocks, and a row of the block tables."""

    row: int
    blocks: list[int]
    prompt_length: int
    max_length: int
    num_computed_tokens: int  # Those whose keys and values are in the blocks, or will be after this step.
    num_shared_blocks: int  # Its first blocks are full and in the prefix tree. It writes only to those after them.
    is_cacheable: bool


class BlockManager:
    """Allocates KV cache blocks to sequences, with prefix caching.

    Blocks are reference-counted. One that no sequence uses stays cached until it is evicted, the least recently used
    first. Sequences share the full blocks of a prefix. Where a prefix ends inside a block, the new sequence takes that
    block over if nobody loses by it, and otherwise gets a copy of the slots: see `slot_copies`.

    `block_tables` is `[max_num_seqs + 1, max_blocks_per_sequence]`. Row 0 and block 0 belong to no sequence: the tokens
    that pad a batch use them.
    """

    def __init__(self, max_num_seqs: int, max_blocks: int, enable_prefix_caching: bool = True) -> None:
        self.max_blocks = max_blocks
        self.num_blocks = 1  # No block from this one on has ever been allocated.
        self.block_tables = np.zeros((max_num_seqs + 1, 1), np.int32)
        # The slots that this step must fill, each from a slot that an earlier step wrote or that this one writes.
        self.slot_copies: dict[int, int] = {}
        self._enable_prefix_caching = enable_prefix_caching
        self._tree = RadixTree()
        self._allocations: dict[int, Allocation] = {}  # By row.
        self._ref_counts = {0: 1}  # Of the blocks in use.
        self._evictable: OrderedDict[int, None] = OrderedDict()  # The oldest first, and so a child before its parent.
        self._free_blocks: list[int] = []  # A heap. With the lowest first, a CPU never touches the others' pages.
        self._free_rows = list(range(max_num_seqs, 0, -1))
        self._copy_sources: list[int] = []  # Blocks that are held until the end of the step.
        self._peak_used_blocks = 1
        self._has_continuations = False

    @property
    def num_used_blocks(self) -> int:
        """The blocks that cannot be evicted, the padding block included."""
        return len(self._ref_counts)

    def count_wanted_blocks(self) -> int:
        """Count the blocks in use or cached, and those that the sequences would add by reaching their `max_length`."""
        growth = sum(count_blocks(each.max_length) - len(each.blocks) for each in self._allocations.values())
        return self.num_used_blocks + len(self._evictable) + growth

    def note_prompt(self, prompt: TokenIds) -> None:
        """Check whether a new prompt continues an earlier request, as an episode's next turn does.

        From the first that does, nothing is evicted until the whole budget is taken. Before it, finished requests are
        probably single turns, whose blocks would fill the budget for nothing.
        """
        if not self._has_continuations and (hit := self._tree.match(prompt[:-1])).blocks:
            self._has_continuations = self._tree.nodes[hit.blocks[-1]].prompt_length <= hit.num_tokens

    def limit_cache(self, peak_in_use: int, budget: int) -> int:
        """Return how much of a budget may be in use or cached, by the rule in `note_prompt`."""
        return budget if self._has_continuations else min(budget, peak_in_use + int(budget * _UNPROVEN_CACHE_FRACTION))

    def count_cached_tokens(self, token_ids: TokenIds) -> int:
        """Count the leading tokens whose keys and values the prefix cache has."""
        return self._tree.match(token_ids).num_tokens

    def allocate(self, token_ids: TokenIds, *, prompt_length: int, max_length: int, max_hit: int) -> Allocation | None:
        """Allocate blocks for all of a sequence's tokens, of which at most `max_hit` may come from the prefix cache.

        Returns None if they do not fit. A sequence that would run alone always fits, even if it exceeds the budget.
        """
        # With the padding block, and the source of a copy.
        self.max_blocks = max(self.max_blocks, count_blocks(max_length) + 2)
        hit = self._tree.match(token_ids[:max_hit])
        if self._allocations and not self._has_room(hit, len(token_ids), max_length):
            return None
        must_copy = self._must_copy(hit)
        for block in hit.blocks:
            self._acquire(block)
        allocation = Allocation(
            row=self._free_rows.pop(),
            blocks=hit.blocks[:-1] if must_copy else hit.blocks,
            prompt_length=prompt_length,
            max_length=max_length,
            num_computed_tokens=hit.num_tokens,
            num_shared_blocks=hit.num_tokens // BLOCK_SIZE,
            is_cacheable=self._enable_prefix_caching,
        )
        self._allocations[allocation.row] = allocation
        self._widen_block_tables(max_length)
        self.block_tables[allocation.row, : len(allocation.blocks)] = allocation.blocks
        self._extend(allocation, count_blocks(len(token_ids)))
        if must_copy:
            target = allocation.blocks[allocation.num_shared_blocks]
            self._copy_on_write(hit.blocks[-1], target, hit.num_tokens % BLOCK_SIZE)
        return allocation

    def try_extend(self, allocation: Allocation, length: int) -> bool:
        """Append blocks to a sequence until they hold `length` tokens, or return False if the KV cache is full."""
        if length <= len(allocation.blocks) * BLOCK_SIZE:
            return True
        if count_blocks(length) - len(allocation.blocks) > self.max_blocks - self.num_used_blocks:
            return False
        self._extend(allocation, count_blocks(length))
        return True

    def cache_computed_tokens(self, allocation: Allocation, token_ids: TokenIds) -> None:
        """Offer a sequence's computed tokens to later sequences, including those that join the same step."""
        self._insert_into_tree(allocation, token_ids, num_replaceable=0)

    def drop_duplicate_blocks(self, allocation: Allocation, token_ids: TokenIds) -> None:
        """Swap a sequence's full blocks for cached ones of the same tokens, between two steps, and offer the rest."""
        self._insert_into_tree(allocation, token_ids, num_replaceable=allocation.num_computed_tokens // BLOCK_SIZE)
        self.block_tables[allocation.row, : len(allocation.blocks)] = allocation.blocks

    def finish_step(self) -> None:
        """Forget `slot_copies`, which the model runner has made."""
        for block in self._copy_sources:
            self._release(block)
        self._copy_sources = []
        self.slot_copies = {}

    def free(self, allocation: Allocation, token_ids: TokenIds) -> None:
        """End a sequence, between two steps. The blocks of its computed tokens, sampled ones included, stay cached."""
        self._insert_into_tree(allocation, token_ids, num_replaceable=len(allocation.blocks))
        for block in reversed(allocation.blocks):
            self._release(block)
        del self._allocations[allocation.row]
        self._free_rows.append(allocation.row)

    def reset_prefix_cache(self) -> None:
        """Drop every cached prefix, between two steps. Running sequences keep their blocks, but no other gets them."""
        self._tree = RadixTree()
        self._free_blocks = sorted([*self._free_blocks, *self._evictable])
        self._evictable.clear()
        for allocation in self._allocations.values():
            allocation.is_cacheable = False

    def _has_room(self, hit: PrefixHit, length: int, max_length: int) -> bool:
        num_blocks = min(count_blocks(length) + _WATERMARK_BLOCKS, count_blocks(max_length))
        num_needed = num_blocks - sum(block in self._ref_counts for block in hit.blocks) + self._must_copy(hit)
        return self.num_used_blocks + num_needed + _WATERMARK_BLOCKS * len(self._allocations) <= self.max_blocks

    def _must_copy(self, hit: PrefixHit) -> bool:
        """Whether the hit ends inside a block that another sequence uses, or that goes on with other tokens."""
        if not (num_tokens := hit.num_tokens % BLOCK_SIZE):
            return False
        block = hit.blocks[-1]
        return block in self._ref_counts or len(self._tree.nodes[block].token_ids) > num_tokens

    def _copy_on_write(self, source_block: int, target_block: int, num_tokens: int) -> None:
        self._copy_sources.append(source_block)
        for offset in range(num_tokens):
            source = source_block * BLOCK_SIZE + offset
            # The source may itself be a copy that this step has yet to make.
            self.slot_copies[target_block * BLOCK_SIZE + offset] = self.slot_copies.get(source, source)

    def _insert_into_tree(self, allocation: Allocation, token_ids: TokenIds, num_replaceable: int) -> None:
        """Insert the blocks of a sequence's computed tokens.

        Another block may already hold the same tokens, as when two samples start alike. Among its first
        `num_replaceable`, the sequence then takes that block for its own, so that the rest goes under it. At a later
        one, to which it may still write, it stops.
        """
        if not allocation.is_cacheable:
            return
        blocks, length = allocation.blocks, allocation.num_computed_tokens
        for index in range(allocation.num_shared_blocks, count_blocks(length)):
            parent = blocks[index - 1] if index else ROOT
            held = token_ids[index * BLOCK_SIZE : min((index + 1) * BLOCK_SIZE, length)]
            self._tree.discard(blocks[index])  # It may be there with fewer tokens.
            duplicate, num_common = self._tree.find_child(parent, held)
            if num_common < len(held):
                self._tree.insert(blocks[index], Node(parent, held, allocation.prompt_length))
            elif index < num_replaceable:
                self._acquire(duplicate)
                self._release(blocks[index])
                blocks[index] = duplicate
            else:
                return
            if len(held) == BLOCK_SIZE:
                allocation.num_shared_blocks += 1

    def _widen_block_tables(self, max_length: int) -> None:
        width, needed_width = self.block_tables.shape[1], count_blocks(max_length)
        if needed_width > width:
            next_power_of_two = 2 ** (needed_width - 1).bit_length()
            self.block_tables = np.pad(self.block_tables, [(0, 0), (0, next_power_of_two - width)])

    def _extend(self, allocation: Allocation, num_blocks: int) -> None:
        start = len(allocation.blocks)
        allocation.blocks += [self._take_block() for _ in range(start, num_blocks)]
        self.block_tables[allocation.row, start:num_blocks] = allocation.blocks[start:]

    def _take_block(self) -> int:
        self._peak_used_blocks = max(self._peak_used_blocks, self.num_used_blocks + 1)
        if self.num_used_blocks + len(self._evictable) >= self.limit_cache(self._peak_used_blocks, self.max_blocks):
            block, _ = self._evictable.popitem(last=False)
            self._tree.discard(block)
        elif self._free_blocks:
            block = heapq.heappop(self._free_blocks)
        else:
            block = self.num_blocks
            self.num_blocks += 1
        self._ref_counts[block] = 1
        return block

    def _acquire(self, block: int) -> None:
        self._evictable.pop(block, None)
        self._ref_counts[block] = self._ref_counts.get(block, 0) + 1

    def _release(self, block: int) -> None:
        self._ref_counts[block] -= 1
        if self._ref_counts[block] == 0:
            del self._ref_counts[block]
            if block in self._tree.nodes:
                self._evictable[block] = None
            else:
                heapq.heappush(self._free_blocks, block)
