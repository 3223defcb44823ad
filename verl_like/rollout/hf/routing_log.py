"""The experts that the engine's MoE routers chose, kept beside the KV cache for routing replay."""

from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from verl_like.batch.routed_experts import compact_expert_ids, count_routed_tokens
from verl_like.models.routing.recorder import RouterRecorder
from verl_like.models.wrapper import HFModelWrapper, find_decoder_layers
from verl_like.platforms.kernels import BLOCK_SIZE
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.hf.model_runner import MAX_PAGED_PREFILL_TOKENS
from verl_like.rollout.hf.request import Request
from verl_like.rollout.hf.scheduler import ScheduledBatch


class RoutingLog:
    """Holds on the host, for each slot of the KV cache, the experts of the token whose keys and values are there.

    So a prefix-cache hit finds the experts that computed it, and a rejected draft's are overwritten as its keys are.
    A model that cannot be packed has no such slots, and its experts are held for each request.
    """

    def __init__(self, wrapper: HFModelWrapper, spec: RolloutSpec) -> None:
        """Hook into the routers. The model must still have its dummy weights."""
        platform = wrapper.platform
        max_chunk = max(1 + (spec.speculation.tokens if spec.speculation else 0), MAX_PAGED_PREFILL_TOKENS)
        max_graph_tokens = platform.graph_size(spec.max_num_seqs * max_chunk)
        self._recorder = RouterRecorder(wrapper, find_decoder_layers(wrapper.model), platform.device, max_graph_tokens)
        self._by_slot = self._recorder.read(0)  # [num_slots, num_decoder_layers, top_k]
        self._by_request = WeakKeyDictionary[Request, list[np.ndarray]]()
        self._is_packed = wrapper.uses_packing

    def record_padded_pass(self, places: Mapping[Request, tuple[int, int]]) -> None:
        """Store the experts of one pass of an unpacked model, given each request's row in it and its length there."""
        num_rows, width = 1 + max(row for row, _ in places.values()), max(length for _, length in places.values())
        rows = np.split(self._recorder.read(num_rows * width), num_rows)
        for request, (row, length) in places.items():
            start = length - 1 if request.token_ids else 0  # A pass may run the earlier tokens again.
            self._by_request.setdefault(request, []).append(rows[row][start:length].copy())

    def record(self, batch: ScheduledBatch) -> None:
        """Store the experts of the batch's tokens, after a packed model has run them in one pass."""
        if not self._is_packed:
            return
        if (num_missing := batch.num_blocks * BLOCK_SIZE - len(self._by_slot)) > 0:
            self._by_slot = np.pad(self._by_slot, [(0, max(num_missing, len(self._by_slot) // 2)), (0, 0), (0, 0)])
        rows = [chunk.row for chunk in batch.chunks for _ in chunk.token_ids]
        positions = np.array([position for chunk in batch.chunks for position in range(chunk.start, chunk.stop)])
        blocks = batch.block_tables[rows, positions // BLOCK_SIZE]
        self._by_slot[blocks * BLOCK_SIZE + positions % BLOCK_SIZE] = self._recorder.read(batch.num_tokens)
        self._by_slot[list(batch.slot_copies)] = self._by_slot[list(batch.slot_copies.values())]

    def collect(self, request: Request, blocks: Sequence[int]) -> None:
        """Give a request the experts with which its tokens were sampled, before it gives up these blocks.

        A preempted request keeps those: computing its tokens again may route them differently.
        """
        start = request.params.routed_experts_start
        if start is None or not request.token_ids:
            return
        positions = np.arange(start + count_routed_tokens(request.routed_experts), request.length - 1)
        if self._is_packed:
            experts = self._by_slot[np.array(blocks)[positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE]
        else:
            experts = np.concatenate(self._by_request[request])[positions]
        request.routed_experts += (compact_expert_ids(experts),)
