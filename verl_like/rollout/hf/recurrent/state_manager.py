"""Which slot of the state cache each sequence has, and which slots keep snapshots for prefix caching. No tensor."""

import heapq
from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from typing import NamedTuple

from verl_like.platforms.kernels import BLOCK_SIZE
from verl_like.prefix import common_prefix_length
from verl_like.rollout.hf.block_manager import Allocation, BlockManager
from verl_like.rollout.hf.prefix_tree import TokenIds

ZERO_SLOT = 0  # It always holds zeros, the state before a first token. The tokens that pad a batch read it,
SCRATCH_SLOT = 1  # and write this one.
NUM_RESERVED_SLOTS = 2
_MAX_RUNNING_FRACTION = 7 / 8
_MIN_SHARED_TOKENS = 4 * BLOCK_SIZE  # A prefix that prompts share gets a snapshot if that saves this many tokens.


def count_running_slots(max_slots: int) -> int:
    """Count the sequences that may run at once. Some slots stay for snapshots, or late samples would prefill anew."""
    return max(int((max_slots - NUM_RESERVED_SLOTS) * _MAX_RUNNING_FRACTION), 1)


class _Snapshot(NamedTuple):
    slot: int
    ends_sequence: bool


class StateManager:
    """Gives each running sequence a slot, and keeps the states after some prefixes in the other slots.

    A state cannot be cut back as keys and values can, so a prefix-cache hit reaches only as far as a snapshot. One is
    taken where a later request is likely to start:

    - before a prompt's last token, which a later sample of that prompt must run for its logits;
    - where a sequence finishes or is preempted;
    - where a prompt leaves a long prefix that it shares with an earlier one, such as a system prompt.

    A prefill ends a chunk at each such place. Snapshots are evicted when slots run out, the least recently used first.
    """

    def __init__(self, block_manager: BlockManager, max_slots: int) -> None:
        """No more sequences may run than `count_running_slots` allows."""
        self.max_slots = max_slots
        self.num_slots = NUM_RESERVED_SLOTS  # No slot from this one on has ever been allocated.
        self.slots: dict[Allocation, int] = {}
        # The slots to fill before the next pass. All sources are read first, as the last pass left them.
        self.copies: dict[int, int] = {}
        self._block_manager = block_manager
        self._free_slots: list[int] = []  # A heap.
        self._snapshots: OrderedDict[TokenIds, _Snapshot] = OrderedDict()  # The first is evicted first.
        self._sorted_prefixes: list[TokenIds] = []  # Of the snapshots.
        self._planned: dict[Allocation, list[TokenIds]] = {}  # The snapshots that each prefill has yet to reach.
        self._completed: dict[TokenIds, list[Allocation]] = {}  # The prefills that end in this step.
        self._peak_running = 0

    def is_prefix_planned(self, token_ids: TokenIds) -> bool:
        """Whether a running prefill is about to leave a snapshot from which this sequence could start."""
        prefixes = (prefix for planned in self._planned.values() for prefix in planned)
        return any(len(prefix) < len(token_ids) and token_ids[: len(prefix)] == prefix for prefix in prefixes)

    def allocate(self, token_ids: TokenIds, *, prompt_length: int, max_length: int, max_hit: int) -> Allocation | None:
        """Do as `BlockManager.allocate`, with a slot and a hit for which there is a state.

        `max_hit` is the whole length only if another sequence completes the same tokens in this step.
        """
        num_cached = self._block_manager.count_cached_tokens(token_ids[:max_hit])
        prefix = self._find_longest_prefix(token_ids[: min(num_cached, len(token_ids) - 1)])
        num_hit = num_cached if num_cached == len(token_ids) else len(prefix)  # See `complete_prefill`.
        allocation = self._block_manager.allocate(
            token_ids, prompt_length=prompt_length, max_length=max_length, max_hit=num_hit
        )
        if allocation is None:
            return None
        source = ZERO_SLOT
        if prefix:
            source, ends_sequence = self._snapshots[prefix]
            # A sequence that goes on will leave a later snapshot, and so this one is the least needed.
            self._snapshots.move_to_end(prefix, last=not ends_sequence)
        self._peak_running = max(self._peak_running, len(self.slots) + 1)
        self.slots[allocation] = slot = self._take_slot()
        self._copy(slot, source)

        shared_length = num_cached - num_cached % BLOCK_SIZE
        stops = [shared_length] if num_hit + _MIN_SHARED_TOKENS <= shared_length < prompt_length - 1 else []
        if num_hit < prompt_length - 1:
            self._planned[allocation] = [token_ids[:stop] for stop in (*stops, prompt_length - 1)]
        return allocation

    def limit_chunk(self, allocation: Allocation, stop: int) -> int:
        """Return where a prefill chunk must end, if it may reach the position `stop`."""
        planned = self._planned.get(allocation)
        return min(stop, len(planned[0])) if planned else stop

    def complete_prefill(self, allocation: Allocation, token_ids: TokenIds) -> None:
        """Note that a sequence has all its tokens after this step. It then gets the state of the first that does."""
        self._completed.setdefault(token_ids, []).append(allocation)

    def finish_step(self) -> None:
        """Forget `copies`, which the model runner has made. Plan those that hand on the states of this step."""
        self.copies = {}
        for first, *others in self._completed.values():
            for allocation in others:
                self._copy(self.slots[allocation], self.slots[first])
        self._completed = {}
        for allocation, planned in list(self._planned.items()):
            if allocation.num_computed_tokens == len(planned[0]):
                self._take_snapshot(allocation, planned.pop(0))
                if not planned:
                    del self._planned[allocation]

    def free(self, allocation: Allocation, token_ids: TokenIds) -> None:
        """End a sequence, between two steps. Its slot becomes the snapshot of its computed tokens."""
        slot, prefix = self.slots.pop(allocation), token_ids[: allocation.num_computed_tokens]
        self._planned.pop(allocation, None)
        if allocation.is_cacheable and prefix and prefix not in self._snapshots:
            self._add_snapshot(prefix, _Snapshot(slot, ends_sequence=True))
        else:
            heapq.heappush(self._free_slots, slot)

    def reset_prefix_cache(self) -> None:
        """Drop every snapshot, between two steps."""
        while self._snapshots:
            heapq.heappush(self._free_slots, self._evict())
        self._planned.clear()

    def _take_snapshot(self, allocation: Allocation, prefix: TokenIds) -> None:
        # Where the hit stopped short of the cached keys, the prefill has written those a second time.
        self._block_manager.drop_duplicate_blocks(allocation, prefix)
        if prefix not in self._snapshots and NUM_RESERVED_SLOTS + len(self.slots) < self._count_usable_slots():
            slot = self._take_slot()
            self._copy(slot, self.slots[allocation])
            self._add_snapshot(prefix, _Snapshot(slot, ends_sequence=False))

    def _add_snapshot(self, prefix: TokenIds, snapshot: _Snapshot) -> None:
        self._snapshots[prefix] = snapshot
        insort(self._sorted_prefixes, prefix)

    def _find_longest_prefix(self, token_ids: TokenIds) -> TokenIds:
        """Return the longest prefix of these tokens that has a snapshot, or the empty one."""
        while index := bisect_right(self._sorted_prefixes, token_ids):
            candidate = self._sorted_prefixes[index - 1]
            # Any prefix sorts before the candidate, and so is also a prefix of that.
            token_ids = token_ids[: common_prefix_length(candidate, token_ids)]
            if len(token_ids) == len(candidate):
                return candidate
        return ()

    def _copy(self, target: int, source: int) -> None:
        self.copies[target] = self.copies.get(source, source)  # The source may itself be a copy yet to be made.

    def _count_usable_slots(self) -> int:
        # One snapshot is always worth its slot: that of the prompt whose samples are joining.
        return self._block_manager.limit_cache(NUM_RESERVED_SLOTS + self._peak_running + 1, self.max_slots)

    def _take_slot(self) -> int:
        if self._free_slots:
            return heapq.heappop(self._free_slots)
        if self.num_slots >= self._count_usable_slots():
            return self._evict()
        self.num_slots += 1
        return self.num_slots - 1

    def _evict(self) -> int:
        prefix, snapshot = self._snapshots.popitem(last=False)
        del self._sorted_prefixes[bisect_left(self._sorted_prefixes, prefix)]
        return snapshot.slot
