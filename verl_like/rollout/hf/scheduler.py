"""The scheduler. It does continuous batching: between any two steps, finished requests leave and waiting ones join."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from verl_like.config.keys import AUTO
from verl_like.config.sections.inference import SpeculationConfig
from verl_like.rollout.hf.block_manager import Allocation, BlockManager, count_blocks
from verl_like.rollout.hf.ngram_proposer import NgramProposer, verify_draft
from verl_like.rollout.hf.prefix_tree import TokenIds
from verl_like.rollout.hf.recurrent.state_manager import StateManager
from verl_like.rollout.hf.request import Request

_MIN_AUTO_ACCEPTANCE = 0.3  # Below this probability, a draft token widens the whole batch's attention for too little.


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    """The limits of a step and of the caches."""

    max_num_seqs: int
    max_prefill_tokens: int  # In one step. A longer prompt is prefilled in chunks.
    max_blocks: int
    enable_prefix_caching: bool
    speculation: SpeculationConfig | None = None
    decode_overhead_rows: float = 0  # The fixed cost of a decode step, in units of the cost of one more row.
    max_state_slots: int = 0  # For a model with recurrent layers. It takes no draft, since a state cannot roll back.
    batches_equal_lengths_only: bool = False  # Whether only sequences of one length can decode in one pass.


class Chunk(NamedTuple):
    """The tokens of one request that a step runs, from position `start` on. Those before are in the KV cache."""

    request: Request
    row: int  # Of the block tables.
    start: int
    token_ids: Sequence[int]

    @property
    def stop(self) -> int:
        """The position after the last token, which is also that token's context length."""
        return self.start + len(self.token_ids)


@dataclass
class ScheduledStates:
    """The recurrent states that a step needs."""

    slots: list[int]  # Of each chunk.
    copies: dict[int, int]  # As `StateManager.copies`.
    num_slots: int  # What the state cache must hold now,
    max_slots: int  # and its budget.


@dataclass
class ScheduledBatch:
    """One step: the tokens to run, the requests to sample for, and the KV cache that those need."""

    chunks: list[Chunk] = field(default_factory=list)  # The first `num_decodes` decode, and the others prefill.
    num_decodes: int = 0
    num_tokens: int = 0
    # Each of these requests has one row of logits, and one more for each of its draft tokens.
    requests: list[Request] = field(default_factory=list)
    drafts: list[list[int]] = field(default_factory=list)
    logit_indices: list[int] = field(default_factory=list)  # Each row's token, among those of all chunks.
    paused: list[Request] = field(default_factory=list)  # They wait for shorter requests to reach their length.
    states: ScheduledStates | None = None

    block_tables: np.ndarray = field(init=False)
    slot_copies: dict[int, int] = field(init=False)  # As `BlockManager.slot_copies`.
    num_blocks: int = field(init=False)  # What the KV cache must hold now,
    num_reserved_blocks: int = field(init=False)  # what it may soon have to hold,
    max_blocks: int = field(init=False)  # and its budget.

    def add_chunk(self, chunk: Chunk) -> None:
        """Run these tokens after those added so far."""
        self.chunks.append(chunk)
        self.num_tokens += len(chunk.token_ids)

    def add_sample(self, request: Request, first_token: int, draft: list[int]) -> None:
        """Sample for a request from the logits of the batch's token at `first_token`, and of the draft after it."""
        self.requests.append(request)
        self.drafts.append(draft)
        self.logit_indices += range(first_token, first_token + 1 + len(draft))


class Scheduler:
    """Keeps the waiting and the running requests, and picks each step's batch.

    Every request that has its prompt computed decodes in every step. Beside those, up to `max_prefill_tokens` are
    prefilled, the oldest request's first. If the KV cache runs out, the newest running request is preempted, and later
    goes on from whatever of it is still cached. Under `batches_equal_lengths_only`, only the shortest requests decode,
    so that they reach the others.
    """

    def __init__(
        self, config: SchedulerConfig, on_release: Callable[[Request, Sequence[int]], None] | None = None
    ) -> None:
        """`on_release` is called with a running request and its blocks, just before it gives them up."""
        self._config = config
        self._on_release = on_release
        self._waiting: deque[Request] = deque()
        self._running: dict[Request, Allocation] = {}  # The oldest first.
        self._create_managers()
        self._proposer: NgramProposer | None = None

    def add(self, request: Request) -> None:
        """Queue a new request."""
        self._block_manager.note_prompt(request.prompt)
        self._waiting.append(request)

    def has_requests(self) -> bool:
        """Whether any request is waiting or running."""
        return bool(self._waiting or self._running)

    def schedule(self) -> ScheduledBatch | None:
        """Pick the next batch and allocate its KV cache blocks. Returns None if there is nothing to run."""
        batch = ScheduledBatch()
        num_running = len(self._running)
        unfinished_prefills = self._schedule_decodes(batch)
        # Where lengths must be equal, each newcomer would make all the others wait for it.
        may_admit = not self._running if self._config.batches_equal_lengths_only else len(self._running) == num_running
        self._schedule_prefills(batch, unfinished_prefills, may_admit)
        if not batch.chunks:
            return None
        manager = self._block_manager
        batch.block_tables = manager.block_tables
        batch.slot_copies = manager.slot_copies
        batch.num_blocks = manager.num_blocks
        batch.num_reserved_blocks = self._count_reserved_blocks() if len(self._running) > num_running else 0
        batch.max_blocks = manager.max_blocks
        if states := self._states:
            slots = [states.slots[self._running[chunk.request]] for chunk in batch.chunks]
            batch.states = ScheduledStates(slots, states.copies, states.num_slots, states.max_slots)
        return batch

    def _schedule_decodes(self, batch: ScheduledBatch) -> list[Request]:
        """Add each decoding request's last token and its draft. Returns the running requests that still prefill."""
        prefilling = []
        min_acceptance = self._compute_min_acceptance()
        max_length = math.inf
        if self._config.batches_equal_lengths_only:
            max_length = min((each.length for each in self._running), default=0)
        for request, allocation in list(self._running.items()):
            if request not in self._running:  # It was preempted, and so were all after it.
                break
            length = request.length
            if not request.token_ids or allocation.num_computed_tokens < length - 1:
                prefilling.append(request)
                continue
            if length > max_length:
                batch.paused.append(request)
                continue
            draft = self._proposer.propose(request, min_acceptance) if self._proposer else []
            while request in self._running and not self._block_manager.try_extend(allocation, length + len(draft)):
                self._preempt_newest()
            if request in self._running:
                batch.add_sample(request, batch.num_tokens, draft)
                batch.add_chunk(Chunk(request, allocation.row, length - 1, [request.token_ids[-1], *draft]))
        batch.num_decodes = len(batch.chunks)
        return [request for request in prefilling if request in self._running]

    def _schedule_prefills(self, batch: ScheduledBatch, unfinished: list[Request], may_admit: bool) -> None:
        """Add the next chunks of unfinished prefills, and then admit waiting requests."""
        max_tokens = batch.num_tokens + self._config.max_prefill_tokens
        last_tokens: dict[TokenIds, int] = {}  # Of each sequence that this step completes, as indices in the batch.
        for request in unfinished:
            self._add_prefill(batch, request, max_tokens, last_tokens)
        deferred: list[Request] = []  # They keep their places, and start from a snapshot in a later step.
        while may_admit and self._waiting and len(self._running) + len(deferred) < self._config.max_num_seqs:
            request = self._waiting[0]
            if not request.is_finished:  # Or else its caller has cancelled it.
                # A group's samples share even their last token's logits. Any other request runs at least that token.
                has_logits = request.all_token_ids in last_tokens
                if not has_logits and batch.num_tokens >= max_tokens:
                    break
                if not has_logits and self._states and self._states.is_prefix_planned(request.all_token_ids):
                    deferred.append(request)
                elif self._try_admit(request, request.length if has_logits else request.length - 1):
                    self._add_prefill(batch, request, max_tokens, last_tokens)
                else:
                    break
            self._waiting.popleft()
        self._waiting.extendleft(reversed(deferred))

    def _try_admit(self, request: Request, max_hit: int) -> bool:
        allocate = self._states.allocate if self._states else self._block_manager.allocate
        allocation = allocate(
            request.all_token_ids, prompt_length=len(request.prompt), max_length=request.max_length, max_hit=max_hit
        )
        if allocation is None:
            return False
        if (speculation := self._config.speculation) and not self._running:
            self._proposer = NgramProposer(speculation.tokens)  # Earlier requests' statistics must not change these.
        if self._proposer:
            self._proposer.add_request(request)
        self._running[request] = allocation
        return True

    def _add_prefill(
        self, batch: ScheduledBatch, request: Request, max_tokens: int, last_tokens: dict[TokenIds, int]
    ) -> None:
        """Add as many of a request's uncomputed tokens as leave the batch within `max_tokens`."""
        allocation, token_ids = self._running[request], request.all_token_ids
        if token_ids in last_tokens and not self._config.enable_prefix_caching:  # The runner copies the whole cache.
            allocation.num_computed_tokens = len(token_ids)
        start = allocation.num_computed_tokens
        stop = start + max_tokens - batch.num_tokens
        if chunk_ids := token_ids[start : self._states.limit_chunk(allocation, stop) if self._states else stop]:
            batch.add_chunk(Chunk(request, allocation.row, start, chunk_ids))
            request.num_prefilled_tokens += len(chunk_ids)
            allocation.num_computed_tokens += len(chunk_ids)
            self._block_manager.cache_computed_tokens(allocation, token_ids)
        if allocation.num_computed_tokens == len(token_ids):
            batch.add_sample(request, last_tokens.setdefault(token_ids, batch.num_tokens - 1), [])
            if self._states:
                self._states.complete_prefill(allocation, token_ids)

    def _count_reserved_blocks(self) -> int:
        """Count the blocks that the running requests may come to need, with the responses of those about to join."""
        joining = islice(self._waiting, self._config.max_num_seqs - len(self._running))
        return self._block_manager.count_wanted_blocks() + sum(count_blocks(each.params.max_tokens) for each in joining)

    def _preempt_newest(self) -> None:
        request = next(reversed(self._running))
        self._release(request)
        self._waiting.appendleft(request)

    def _compute_min_acceptance(self) -> float:
        """Return how likely a draft token must be to be accepted, for it to be worth its row."""
        speculation = self._config.speculation
        if not (speculation and self._running):
            return 1.0
        if speculation.min_acceptance != AUTO:
            return float(speculation.min_acceptance)
        # A draft token costs one row of this step. If it is accepted, it saves a row of a later step, and that row's
        # share of the step's fixed cost.
        num_rows = len(self._running)
        return max(num_rows / (num_rows + self._config.decode_overhead_rows), _MIN_AUTO_ACCEPTANCE)

    def postprocess(self, batch: ScheduledBatch, token_ids: list[int], log_probs: list[float]) -> None:
        """Verify the drafts against the token sampled for each row, extend the requests, and release finished ones."""
        self._block_manager.finish_step()
        if self._states:
            self._states.finish_step()
        first_row = 0
        for request, draft in zip(batch.requests, batch.drafts, strict=True):
            num_rows = 1 + len(draft)
            new_tokens = verify_draft(draft, token_ids[first_row : first_row + num_rows])
            request.append_tokens(new_tokens, log_probs[first_row : first_row + len(new_tokens)], len(draft))
            self._running[request].num_computed_tokens = request.length - 1
            if self._proposer:
                for token in new_tokens:
                    self._proposer.observe(request, token)
            first_row += num_rows
        self._release_finished()

    def _release_finished(self) -> None:
        for request in [request for request in self._running if request.is_finished]:
            self._release(request)

    def _release(self, request: Request) -> None:
        allocation = self._running.pop(request)
        if self._on_release:
            self._on_release(request, allocation.blocks)
        self._block_manager.free(allocation, request.all_token_ids)
        if self._states:
            self._states.free(allocation, request.all_token_ids)
        if self._proposer:
            self._proposer.remove_request(request)

    def reset_prefix_cache(self) -> None:
        """Drop the prefix cache. If no request is running, no later step depends on any earlier one."""
        self._release_finished()
        if not self._running:
            self._create_managers()
            return
        self._block_manager.reset_prefix_cache()
        if self._states:
            self._states.reset_prefix_cache()

    def remove_all(self) -> list[Request]:
        """Remove every request, and return those whose callers still await a result.

        The prefix cache goes too: after a failed step, it lists tokens that were never computed.
        """
        requests = dict.fromkeys([*self._running, *self._waiting])
        if self._on_release:
            for request, allocation in self._running.items():
                self._on_release(request, allocation.blocks)
        self._running.clear()
        self._waiting.clear()
        self._create_managers()
        self._proposer = None
        return [request for request in requests if not request.is_finished]

    def _create_managers(self) -> None:
        config = self._config
        self._block_manager = BlockManager(config.max_num_seqs, config.max_blocks, config.enable_prefix_caching)
        self._states = StateManager(self._block_manager, config.max_state_slots) if config.max_state_slots else None
