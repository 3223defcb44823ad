"""The model runners, which own the KV cache's tensors and compute the logits of a scheduled batch."""

from itertools import chain
from typing import Any, Protocol

import numpy as np
import torch
import transformers
from torch import Tensor

from verl_like.models.attention import compute_hidden_states
from verl_like.models.rope import find_rope_switch
from verl_like.models.wrapper import HFModelWrapper
from verl_like.platforms.kernels import BLOCK_SIZE
from verl_like.platforms.transfer import upload
from verl_like.rollout.hf.attention_metadata import MixedMetadata, ProbeMetadata
from verl_like.rollout.hf.cuda_graphs import DecodeGraphRunner
from verl_like.rollout.hf.kv_cache import KVCache
from verl_like.rollout.hf.mrope import MRopePositions
from verl_like.rollout.hf.scheduler import Chunk, ScheduledBatch

# The paged kernel reads a context once for each token. For more tokens than this, gathering it once costs less.
_MAX_PAGED_PREFILL_TOKENS = 4


class ModelRunner(Protocol):
    """Runs the model for the scheduler's batches."""

    def run(self, batch: ScheduledBatch) -> Tensor | None:
        """Run the chunks, and return the logits at `logit_indices`, `[num_rows, vocab_size]`, if there are any."""

    def release_cache(self) -> None:
        """Give back the memory of the whole KV cache. No request may be running."""


class PagedModelRunner:
    """The `ModelRunner` that runs a batch in one pass over a paged KV cache, which grows on demand."""

    def __init__(self, wrapper: HFModelWrapper) -> None:
        self._wrapper = wrapper
        self._platform = wrapper.platform
        probe = ProbeMetadata(wrapper.platform.device)
        with torch.no_grad():
            compute_hidden_states(wrapper.model, probe)
        self.kv_cache = KVCache(probe.kv_by_layer)
        self._num_written_blocks = 0  # Only these are copied when the cache grows.
        self._graph_runner = DecodeGraphRunner(wrapper, self.kv_cache)
        self._mrope = MRopePositions(wrapper.vision) if wrapper.vision and wrapper.vision.uses_mrope else None

    def run(self, batch: ScheduledBatch) -> Tensor | None:
        self._grow_cache(batch)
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

    def _grow_cache(self, batch: ScheduledBatch) -> None:
        num_wanted = min(max(batch.num_blocks, batch.num_reserved_blocks), batch.max_blocks)
        if num_wanted > self.kv_cache.num_blocks:
            self._graph_runner.reset_graphs()
            # By half at least, since each resize copies the cache and invalidates the CUDA graphs.
            num_blocks = min(max(num_wanted, self.kv_cache.num_blocks * 3 // 2), batch.max_blocks)
            self.kv_cache.resize(num_blocks, self._num_written_blocks)
        self._num_written_blocks = batch.num_blocks

    def _forward(self, batch: ScheduledBatch) -> Tensor:
        """Return the last hidden states, `[num_tokens, hidden_size]`, by a CUDA graph if the batch allows one."""
        inputs = self._build_inputs(batch)
        copies_in_pass = self._copy_cached_slots(batch.slot_copies, written_slots=inputs[3])
        num_short = batch.num_decodes
        while num_short < len(batch.chunks) and len(batch.chunks[num_short].token_ids) <= _MAX_PAGED_PREFILL_TOKENS:
            num_short += 1
        is_like_decode = num_short == len(batch.chunks) and not copies_in_pass.size and inputs[0].min() >= 0
        if is_like_decode and (hidden := self._graph_runner.try_replay(inputs, batch.block_tables)) is not None:
            return hidden
        metadata = MixedMetadata(
            inputs,
            batch.block_tables,
            self.kv_cache,
            self._platform,
            short_chunks=batch.chunks[:num_short],
            long_chunks=batch.chunks[num_short:],
            slot_copies=copies_in_pass,
        )
        return compute_hidden_states(self._wrapper.model, metadata, self._wrapper.vision)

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


class SequentialModelRunner:
    """The `ModelRunner` for a model that cannot be packed: one request at a time, with Transformers' own cache.

    That cache is one state for a whole sequence. It cannot be cut or shared, so prompts come whole and with no draft.
    """

    def __init__(self, wrapper: HFModelWrapper) -> None:
        self._model = wrapper.model
        self._vision = wrapper.vision
        self._rope_switch = find_rope_switch(wrapper.model.config)
        self._cache_kwargs_by_row: dict[int, dict[str, Any]] = {}

    def run(self, batch: ScheduledBatch) -> Tensor:
        return torch.cat([self._compute_logits(chunk) for chunk in batch.chunks])

    def release_cache(self) -> None:
        self._cache_kwargs_by_row.clear()

    def _compute_logits(self, chunk: Chunk) -> Tensor:
        cache_kwargs, token_ids = self._cache_kwargs_by_row.pop(chunk.row, {}), chunk.token_ids
        # At the switch, the cached keys were rotated by the frequencies for short sequences.
        if chunk.start in (0, self._rope_switch) or not cache_kwargs:
            cache_kwargs, token_ids = {}, chunk.request.all_token_ids
        input_ids = torch.tensor([token_ids], device=self._model.device)
        inputs = self._vision.padded_inputs(input_ids) if self._vision else {"input_ids": input_ids}
        if not cache_kwargs and hasattr(self._model.base_model, "rope_deltas"):  # Left by the last prompt's images.
            self._model.base_model.rope_deltas = None
        output = self._model(**inputs, use_cache=True, **cache_kwargs)
        # Model families name their cache differently, but take it back under the name that they returned it by.
        self._cache_kwargs_by_row[chunk.row] = {
            name: value for name, value in output.items() if isinstance(value, transformers.Cache)
        }
        return output.logits[:, -1].float()
