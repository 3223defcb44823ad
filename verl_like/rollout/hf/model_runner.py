"""The model runners, which own the caches' tensors and compute the logits of a scheduled batch."""

import logging
from dataclasses import replace
from itertools import chain, dropwhile
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from verl_like.models.attention import compute_hidden_states
from verl_like.models.wrapper import HFModelWrapper
from verl_like.platforms.kernels import BLOCK_SIZE
from verl_like.platforms.transfer import upload
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.hf.attention_metadata import MixedMetadata, ProbeMetadata
from verl_like.rollout.hf.block_manager import count_blocks
from verl_like.rollout.hf.cuda_graphs import DecodeGraphRunner
from verl_like.rollout.hf.kv_cache import KVCache
from verl_like.rollout.hf.mrope import MRopePositions
from verl_like.rollout.hf.recurrent.metadata import HybridMetadata, StateProbeMetadata
from verl_like.rollout.hf.recurrent.state_cache import StateCache
from verl_like.rollout.hf.recurrent.state_manager import count_running_slots
from verl_like.rollout.hf.scheduler import ScheduledBatch, ScheduledStates, SchedulerConfig

logger = logging.getLogger(__name__)

# The paged kernel reads a context once for each token. For more tokens than this, gathering it once costs less.
MAX_PAGED_PREFILL_TOKENS = 4


class ModelRunner(Protocol):
    """Runs the model for the scheduler's batches."""

    def plan_limits(self, spec: RolloutSpec, max_cache_bytes: float) -> SchedulerConfig:
        """Return the limits within which to schedule, so that the cache stays within this size."""

    def run(self, batch: ScheduledBatch) -> Tensor | None:
        """Run the chunks, and return the logits at `logit_indices`, `[num_rows, vocab_size]`, if there are any."""

    def release_cache(self) -> None:
        """Give back the memory of the whole cache. No request may be running."""


class PagedModelRunner:
    """The `ModelRunner` that runs a batch in one pass over a paged KV cache and any recurrent states.

    Both caches grow on demand.
    """

    def __init__(self, wrapper: HFModelWrapper) -> None:
        self._wrapper = wrapper
        self._platform = wrapper.platform
        probe = ProbeMetadata(wrapper.platform.device)
        state_probe = StateProbeMetadata(probe)
        with torch.no_grad():
            compute_hidden_states(wrapper.model, state_probe)
        self.state_cache = StateCache(state_probe.states) if state_probe.states else None
        self.kv_cache = KVCache(probe.kv_by_layer)
        self._num_written_blocks = 0  # Only these are copied when the cache grows.
        self._graph_runner = DecodeGraphRunner(wrapper, self.kv_cache, self.state_cache)
        self._mrope = MRopePositions(wrapper.vision) if wrapper.vision and wrapper.vision.uses_mrope else None

    def plan_limits(self, spec: RolloutSpec, max_cache_bytes: float) -> SchedulerConfig:
        block_bytes = self.kv_cache.block_bytes
        config = SchedulerConfig(
            max_num_seqs=spec.max_num_seqs,
            max_prefill_tokens=self._platform.saturating_tokens,
            max_blocks=int(max_cache_bytes // max(block_bytes, 1)),
            enable_prefix_caching=True,
            speculation=spec.speculation,
            decode_overhead_rows=self._platform.decode_overhead_tokens,
        )
        if not self.state_cache:
            return config
        if spec.speculation:
            logger.warning("Speculative decoding is off, since a recurrent layer's state cannot be rolled back.")
        sequence_blocks = count_blocks(spec.max_model_len)
        max_slots = self.state_cache.plan_slots(max_cache_bytes, sequence_blocks * block_bytes, spec.max_num_seqs)
        kv_bytes = max_cache_bytes - max_slots * self.state_cache.slot_bytes
        return replace(
            config,
            max_num_seqs=min(spec.max_num_seqs, count_running_slots(max_slots)),
            # With no attention, blocks take no memory and only index the cached prefixes.
            max_blocks=int(kv_bytes // block_bytes) if block_bytes else max_slots * sequence_blocks,
            speculation=None,
            max_state_slots=max_slots,
        )

    def run(self, batch: ScheduledBatch) -> Tensor | None:
        self._grow_cache(batch)
        if batch.states:
            self._prepare_states(batch.states)
        hidden = self._forward(batch)
        if not batch.logit_indices:
            return None
        if batch.num_decodes < len(batch.chunks):
            hidden = hidden.index_select(0, upload([np.array(batch.logit_indices)], hidden.device)[0])
        return self._wrapper.transform(self._wrapper.model.get_output_embeddings()(hidden))

    def release_cache(self) -> None:
        self._graph_runner.reset_graphs()
        self.kv_cache.resize(0, num_kept_blocks=0)
        self._num_written_blocks = 0
        if self.state_cache:
            self.state_cache.resize(0)

    def _grow_cache(self, batch: ScheduledBatch) -> None:
        num_wanted = min(max(batch.num_blocks, batch.num_reserved_blocks), batch.max_blocks)
        if num_wanted > self.kv_cache.num_blocks:
            self._graph_runner.reset_graphs()
            # By half at least, since each resize copies the cache and invalidates the CUDA graphs.
            num_blocks = min(max(num_wanted, self.kv_cache.num_blocks * 3 // 2), batch.max_blocks)
            self.kv_cache.resize(num_blocks, self._num_written_blocks)
        self._num_written_blocks = batch.num_blocks

    def _prepare_states(self, states: ScheduledStates) -> None:
        cache = self.state_cache
        assert cache
        if states.num_slots > cache.num_slots:
            self._graph_runner.reset_graphs()
            cache.resize(min(max(states.num_slots, cache.num_slots * 3 // 2), states.max_slots))
        cache.copy_slots(states.copies)

    def _forward(self, batch: ScheduledBatch) -> Tensor:
        """Return the last hidden states, `[num_tokens, hidden_size]`, by a CUDA graph if the batch allows one."""
        inputs = self._build_inputs(batch)
        copies_in_pass = self._copy_cached_slots(batch.slot_copies, written_slots=inputs[3])
        num_short = batch.num_decodes
        while num_short < len(batch.chunks) and len(batch.chunks[num_short].token_ids) <= MAX_PAGED_PREFILL_TOKENS:
            num_short += 1
        is_like_decode = num_short == len(batch.chunks) and not copies_in_pass.size and inputs[0].min() >= 0
        if is_like_decode and (hidden := self._try_replay(batch, inputs)) is not None:
            return hidden
        metadata: Any = MixedMetadata(
            inputs,
            batch.block_tables,
            self.kv_cache,
            self._platform,
            short_chunks=batch.chunks[:num_short],
            long_chunks=batch.chunks[num_short:],
            slot_copies=copies_in_pass,
        )
        if self.state_cache and batch.states:
            (slots,) = upload([np.array(batch.states.slots)], self._platform.device)
            scan_lengths = list(dropwhile(lambda length: length == 1, (len(each.token_ids) for each in batch.chunks)))
            metadata = HybridMetadata(metadata, self.state_cache, slots, scan_lengths)
        return compute_hidden_states(self._wrapper.model, metadata, self._wrapper.vision)

    def _try_replay(self, batch: ScheduledBatch, inputs: np.ndarray) -> Tensor | None:
        if batch.states:
            if batch.num_tokens > len(batch.chunks):  # A recurrent step takes one token of each sequence.
                return None
            inputs = np.vstack([inputs, batch.states.slots])
        return self._graph_runner.try_replay(inputs, batch.block_tables)

    def _build_inputs(self, batch: ScheduledBatch) -> np.ndarray:
        """Return the inputs that `DecodeMetadata` describes."""
        _, chunk_rows, starts, chunk_ids = zip(*batch.chunks, strict=True)
        lengths = np.array([len(ids) for ids in chunk_ids])
        token_ids = np.fromiter(chain.from_iterable(chunk_ids), np.int64, batch.num_tokens)
        rows = np.repeat(chunk_rows, lengths)
        positions = np.arange(batch.num_tokens) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)
        slots = batch.block_tables[rows, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
        mrope_positions = self._mrope.compute(batch.chunks, positions) if self._mrope else ()
        return np.stack([token_ids, rows, positions, slots, *mrope_positions])

    def _copy_cached_slots(self, slot_copies: dict[int, int], written_slots: np.ndarray) -> np.ndarray:
        """Make the copies whose sources earlier steps wrote. Returns the others' targets and sources, `[2, n]`."""
        copies = np.array([list(slot_copies), list(slot_copies.values())], np.int64)
        if not slot_copies:
            return copies
        is_pending = np.isin(copies[1], written_slots)
        if not is_pending.all():
            targets, sources = upload(list(copies.compress(~is_pending, 1)), self._platform.device)
            for layer in range(len(self.kv_cache.layers)):
                self.kv_cache.copy_slots(layer, targets, sources)
        return copies.compress(is_pending, 1)
