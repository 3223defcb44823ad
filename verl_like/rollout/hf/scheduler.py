"""The scheduler. It does continuous batching: between any two steps, finished requests leave and waiting ones join."""

from collections import deque
from dataclasses import dataclass
from itertools import islice

from verl_like.config.keys import AUTO
from verl_like.config.sections.inference import SpeculationConfig
from verl_like.rollout.hf.model_runner import ModelRunner
from verl_like.rollout.hf.ngram_proposer import NgramProposer, verify_draft
from verl_like.rollout.hf.request import Request

_MIN_AUTO_ACCEPTANCE = 0.3  # Below this probability, a draft token widens the whole batch's attention for too little.


@dataclass(frozen=True)
class ScheduledBatch:
    """The requests of one step, and each one's draft tokens. A request has one row of logits, and one more for each."""

    requests: list[Request]
    drafts: list[list[int]]
    is_prefill: bool


class Scheduler:
    """Keeps the waiting and the running requests, and picks each step's batch. A prefill goes before any decode.

    If the KV cache runs out, the newest running request is preempted, and is prefilled again later.
    """

    def __init__(
        self,
        runner: ModelRunner,
        *,
        max_num_seqs: int,
        speculation: SpeculationConfig | None,
        decode_overhead_rows: float,
    ) -> None:
        """`decode_overhead_rows` is the fixed cost of a decode step, in units of the cost of one more row."""
        self._runner = runner
        self._max_num_seqs = max_num_seqs
        self._speculation = speculation
        self._decode_overhead_rows = decode_overhead_rows
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []  # The oldest first.
        self._proposer: NgramProposer | None = None

    def add(self, request: Request) -> None:
        """Queue a new request."""
        self._waiting.append(request)

    def has_requests(self) -> bool:
        """Whether any request is waiting or running."""
        return bool(self._waiting or self._running)

    def schedule(self) -> ScheduledBatch | None:
        """Pick the next batch and allocate its KV cache blocks. Returns None if there is nothing to run."""
        while self._waiting and self._waiting[0].is_finished:  # Its caller has cancelled it.
            self._waiting.popleft()
        if self._waiting:
            free_slots = self._max_num_seqs - len(self._running)
            if num_admitted := self._runner.count_admissible(islice(self._waiting, free_slots), len(self._running)):
                return self._schedule_prefill(num_admitted)
        return self._schedule_decode() if self._running else None

    def _schedule_prefill(self, num_requests: int) -> ScheduledBatch:
        if self._speculation and not self._running:  # Statistics from earlier requests must not change this batch.
            self._proposer = NgramProposer(self._speculation.tokens)
        requests = [self._waiting.popleft() for _ in range(num_requests)]
        self._running += requests
        if self._proposer:
            for request in requests:
                self._proposer.add_request(request)
        self._runner.allocate(requests, self._running)
        return ScheduledBatch(requests, drafts=[[] for _ in requests], is_prefill=True)

    def _schedule_decode(self) -> ScheduledBatch:
        drafts = self._propose_drafts()
        num_scheduled = 0
        while num_scheduled < len(self._running):
            request = self._running[num_scheduled]
            if self._runner.try_extend(request, request.length + len(drafts[num_scheduled])):
                num_scheduled += 1
            else:
                self._preempt_newest()
        return ScheduledBatch(list(self._running), drafts[:num_scheduled], is_prefill=False)

    def _preempt_newest(self) -> None:
        request = self._running.pop()
        self._release(request)
        self._waiting.appendleft(request)

    def _propose_drafts(self) -> list[list[int]]:
        if not (self._proposer and self._speculation):
            return [[] for _ in self._running]
        if self._speculation.min_acceptance == AUTO:
            # A draft token costs one row of this step. If it is accepted, it saves a row of a later step, and that
            # row's share of the step's fixed cost.
            num_rows = len(self._running)
            min_acceptance = max(num_rows / (num_rows + self._decode_overhead_rows), _MIN_AUTO_ACCEPTANCE)
        else:
            min_acceptance = float(self._speculation.min_acceptance)
        return [self._proposer.propose(request, min_acceptance) for request in self._running]

    def postprocess(self, batch: ScheduledBatch, token_ids: list[int], log_probs: list[float]) -> None:
        """Verify the drafts against the token sampled for each row, extend the requests, and release finished ones."""
        first_row = 0
        for request, draft in zip(batch.requests, batch.drafts, strict=True):
            num_rows = 1 + len(draft)
            new_tokens = verify_draft(draft, token_ids[first_row : first_row + num_rows])
            request.append_tokens(new_tokens, log_probs[first_row : first_row + len(new_tokens)], len(draft))
            if self._proposer:
                for token in new_tokens:
                    self._proposer.observe(request, token)
            first_row += num_rows
        if finished := {request for request in batch.requests if request.is_finished}:
            for request in self._running:
                if request in finished:
                    self._release(request)
            self._running = [request for request in self._running if request not in finished]

    def _release(self, request: Request) -> None:
        self._runner.free(request)
        if self._proposer:
            self._proposer.remove_request(request)

    def remove_all(self) -> list[Request]:
        """Remove every request, and return those whose callers still await a result."""
        requests = [*self._running, *self._waiting]
        for request in self._running:
            self._runner.free(request)
        self._running = []
        self._waiting.clear()
        self._proposer = None
        return [request for request in requests if not request.is_finished]
