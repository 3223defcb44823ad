"""The model runner for a model that cannot be packed."""

import sys

import torch
from torch import Tensor

from verl_like.models.rope import find_rope_switch
from verl_like.models.wrapper import HFModelWrapper
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.hf.prefix_tree import TokenIds
from verl_like.rollout.hf.request import Request
from verl_like.rollout.hf.scheduler import ScheduledBatch, SchedulerConfig
from verl_like.rollout.hf.unpacked.decoders import Batching, PassHook
from verl_like.rollout.hf.unpacked.probe import select_decoder


class UnpackedModelRunner:
    """The `ModelRunner` that calls a model's own forward pass. Build it while the wrapper has its dummy weights.

    Transformers' cache cannot be cut, so prompts come whole, with no prefix hit and no draft.
    """

    def __init__(self, wrapper: HFModelWrapper, spec: RolloutSpec, on_pass: PassHook | None = None) -> None:
        self._decoder = select_decoder(wrapper, spec.max_model_len)
        self._decoder.on_pass = on_pass
        self._dtype = wrapper.platform.compute_dtype(spec.dtype)
        self._rope_switch = find_rope_switch(wrapper.model.config)

    def plan_limits(self, spec: RolloutSpec, max_cache_bytes: float) -> SchedulerConfig:
        sequence_bytes = max(self._decoder.count_bytes(spec.max_model_len, self._dtype), 1)  # Padded to the longest.
        return SchedulerConfig(
            max_num_seqs=max(min(spec.max_num_seqs, int(max_cache_bytes // sequence_bytes)), 1),
            max_prefill_tokens=sys.maxsize,
            max_blocks=sys.maxsize,
            enable_prefix_caching=False,
            batches_equal_lengths_only=self._decoder.batching is Batching.EQUAL_LENGTHS,
        )

    def run(self, batch: ScheduledBatch) -> Tensor:
        # At the switch, the cached keys were rotated by the frequencies for short sequences, so those run again.
        decodes = [chunk for chunk in batch.chunks[: batch.num_decodes] if chunk.start != self._rope_switch]
        logits = self._decoder.decode({chunk.request: chunk.token_ids[0] for chunk in decodes}, batch.paused)
        groups: dict[TokenIds, list[Request]] = {}
        for request in batch.requests:
            if request not in logits:
                groups.setdefault(request.all_token_ids, []).append(request)
        for token_ids, requests in groups.items():
            logits |= dict.fromkeys(requests, self._decoder.prefill(requests, token_ids))
        return torch.stack([logits[request] for request in batch.requests])

    def release_cache(self) -> None:
        self._decoder.decode({})
