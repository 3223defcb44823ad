"""The model runners, which own the KV cache and compute the logits of a prefill or a decode step."""

from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
import torch
import transformers
from torch import Tensor

from verl_like.models.attention import compute_hidden_states
from verl_like.models.rope import find_rope_switch
from verl_like.models.wrapper import HFModelWrapper
from verl_like.platforms.kernels import BLOCK_SIZE
from verl_like.rollout.hf.attention_metadata import NUM_DECODE_FIELDS, PrefillMetadata, PrefillSequence
from verl_like.rollout.hf.block_manager import BlockManager, PromptIds, count_blocks
from verl_like.rollout.hf.cuda_graphs import DecodeGraphRunner
from verl_like.rollout.hf.kv_cache import KVCache
from verl_like.rollout.hf.request import Request

# A request is admitted only if every sequence can then grow by this many blocks. Or it would soon be preempted.
_WATERMARK_BLOCKS = 4


class ModelRunner(Protocol):
    """Runs the model for the scheduler's batches, and keeps the KV cache of the running requests."""

    def count_admissible(self, waiting: Iterable[Request], num_running: int) -> int:
        """Count the waiting requests, from the first, that fit in the KV cache. An idle engine always admits one."""

    def allocate(self, requests: list[Request], running: list[Request]) -> None:
        """Allocate KV cache for newly admitted requests. `running` already includes them."""

    def try_extend(self, request: Request, length: int) -> bool:
        """Make room for a running request to reach `length` tokens, or return False if the KV cache is full."""

    def prefill(self, requests: list[Request]) -> Tensor:
        """Run new or preempted requests, and return their next tokens' logits, `[num_requests, vocab_size]`."""

    def decode(self, requests: list[Request], drafts: list[list[int]]) -> Tensor:
        """Run each request's last token and its draft tokens, and return the logits, `[num_tokens, vocab_size]`."""

    def free(self, request: Request) -> None:
        """Free a request's KV cache, if it has any."""

    def release_cache(self) -> None:
        """Give back the memory of the whole KV cache. No request may be running."""


class PagedModelRunner:
    """The `ModelRunner` that batches requests over a paged KV cache, which grows on demand up to `max_cache_bytes`."""

    def __init__(self, wrapper: HFModelWrapper, max_cache_bytes: float, max_num_seqs: int) -> None:
        self._wrapper = wrapper
        self._max_num_seqs = max_num_seqs
        # A forward pass over one token shows the shape of each layer's keys and values.
        probe = PrefillMetadata([(0,)], wrapper.platform)
        with torch.no_grad():
            compute_hidden_states(wrapper.model, probe)
        self._kv_cache = KVCache(probe.kv_by_layer)
        self._block_manager = BlockManager(max_num_seqs)
        self._max_blocks = int(max_cache_bytes // self._kv_cache.block_bytes)
        self._graph_runner = DecodeGraphRunner(wrapper, self._kv_cache)
        self._last_hidden_by_prompt: dict[PromptIds, Tensor] = {}  # Of each cached prompt's last token.
        # What to add to a response token's index to get its M-RoPE position. An image in the prompt takes
        # fewer positions than it has tokens.
        self._rope_delta_by_request: dict[Request, int] = {}

    def count_admissible(self, waiting: Iterable[Request], num_running: int) -> int:
        free_blocks = self._max_blocks - self._block_manager.num_used_blocks - _WATERMARK_BLOCKS * num_running
        num_admitted = 0
        new_prompts = set()
        for request in waiting:
            if request.prompt not in new_prompts and not self._block_manager.has_prompt(request.prompt):
                new_prompts.add(request.prompt)
                free_blocks -= count_blocks(len(request.prompt))
            free_blocks -= min(
                request.count_private_blocks(request.length) + _WATERMARK_BLOCKS,
                request.count_private_blocks(request.max_length),
            )
            if free_blocks < 0 and (num_admitted or num_running):
                break
            num_admitted += 1
        return num_admitted

    def allocate(self, requests: list[Request], running: list[Request]) -> None:
        self._grow_cache(running)
        for request in requests:
            self._block_manager.allocate(request, request.prompt, request.length)

    def try_extend(self, request: Request, length: int) -> bool:
        allocation = self._block_manager.allocations[request]
        if length <= len(allocation.blocks) * BLOCK_SIZE:
            return True
        if count_blocks(length) - len(allocation.blocks) > self._block_manager.num_free_blocks:
            return False
        self._block_manager.extend(allocation, length)
        return True

    def prefill(self, requests: list[Request]) -> Tensor:
        prompts = list(dict.fromkeys(request.prompt for request in requests))
        if (vision := self._wrapper.vision) and vision.uses_mrope:
            deltas = {prompt: int(vision.positions(prompt).max()) + 1 - len(prompt) for prompt in prompts}
            self._rope_delta_by_request |= {request: deltas[request.prompt] for request in requests}

        new_prompts = [prompt for prompt in prompts if prompt not in self._last_hidden_by_prompt]
        hidden = self._run_prefill([PrefillSequence(prompt, self._get_prompt_slots(prompt)) for prompt in new_prompts])
        self._last_hidden_by_prompt.update(zip(new_prompts, hidden, strict=True))
        self._copy_partial_prompt_blocks(requests)

        # A preempted request recomputes the keys and values of the tokens that it had sampled.
        preempted = [request for request in requests if request.token_ids]
        hidden = self._run_prefill([self._build_recompute_sequence(request) for request in preempted])
        hidden_by_request = dict(zip(preempted, hidden, strict=True))
        last_hidden = [
            hidden_by_request.get(request, self._last_hidden_by_prompt[request.prompt]) for request in requests
        ]
        return self._compute_logits(torch.stack(last_hidden))

    def decode(self, requests: list[Request], drafts: list[list[int]]) -> Tensor:
        fields: list[int] = []  # Flat, since NumPy converts that much faster than a list of tuples.
        for request, draft in zip(requests, drafts, strict=True):
            allocation = self._block_manager.allocations[request]
            rope_delta = self._rope_delta_by_request.get(request, 0)
            for position, token in enumerate((request.token_ids[-1], *draft), request.length - 1):
                fields += token, allocation.table_row, position, allocation.get_slot(position), rope_delta
        inputs = np.array(fields).reshape(-1, NUM_DECODE_FIELDS).T.copy()
        return self._compute_logits(self._graph_runner.run(inputs, self._block_manager.block_tables))

    def free(self, request: Request) -> None:
        if request in self._block_manager.allocations:  # An error may have cut `allocate` short.
            self._block_manager.free(request)
            self._rope_delta_by_request.pop(request, None)
            if not self._block_manager.has_prompt(request.prompt):
                self._last_hidden_by_prompt.pop(request.prompt, None)

    def release_cache(self) -> None:
        self._graph_runner.reset_graphs()
        self._kv_cache.resize(0)
        self._block_manager = BlockManager(self._max_num_seqs)

    def _grow_cache(self, running: list[Request]) -> None:
        """Grow the KV cache to what the running requests can come to need, within the budget.

        Any one request always fits alone, even if that exceeds the budget.
        """
        manager = self._block_manager
        old_num_blocks, old_width = manager.num_blocks, manager.block_tables.shape[1]
        private_blocks = {request: request.count_private_blocks(request.max_length) for request in running}
        prompt_blocks = sum(count_blocks(len(prompt)) for prompt in {request.prompt for request in running})
        wanted_blocks = 1 + prompt_blocks + sum(private_blocks.values())  # With the padding block.
        num_blocks = old_num_blocks
        if wanted_blocks > old_num_blocks:
            # By half at least, since each resize copies the cache and invalidates the CUDA graphs.
            within_budget = min(max(wanted_blocks, old_num_blocks * 3 // 2), self._max_blocks)
            min_blocks = 1 + max(count_blocks(len(request.prompt)) + private_blocks[request] for request in running)
            num_blocks = max(within_budget, min_blocks, old_num_blocks)
        if num_blocks > old_num_blocks:
            self._kv_cache.resize(num_blocks)
        manager.grow(num_blocks, max(request.max_length for request in running))
        if num_blocks > old_num_blocks or manager.block_tables.shape[1] > old_width:
            self._graph_runner.reset_graphs()

    def _get_prompt_slots(self, prompt: PromptIds) -> list[int]:
        blocks = self._block_manager.get_prompt_blocks(prompt)
        return [slot for block in blocks for slot in range(block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE)][: len(prompt)]

    def _copy_partial_prompt_blocks(self, requests: list[Request]) -> None:
        """Copy each prompt's last, partly filled block into the request's first private block."""
        manager = self._block_manager
        copies = []
        for request in requests:
            num_full_blocks, remainder = divmod(len(request.prompt), BLOCK_SIZE)
            if remainder:
                source = manager.get_prompt_blocks(request.prompt)[-1]
                copies.append((source, manager.allocations[request].blocks[num_full_blocks]))
        if copies:
            sources, targets = torch.tensor(copies, device=self._wrapper.platform.device).T
            self._kv_cache.copy_blocks(sources, targets)

    def _build_recompute_sequence(self, request: Request) -> PrefillSequence:
        allocation = self._block_manager.allocations[request]
        slots = [allocation.get_slot(position) for position in range(len(request.prompt), request.length)]
        return PrefillSequence((*request.prompt, *request.token_ids), slots)

    def _run_prefill(self, sequences: list[PrefillSequence]) -> list[Tensor]:
        """Run the sequences, write their keys and values to the cache, and return each one's last hidden state."""
        platform = self._wrapper.platform
        last_hidden: list[Tensor] = []
        for batch in _batch_by_tokens(sequences, platform.saturating_tokens):
            metadata = PrefillMetadata([sequence.token_ids for sequence in batch], platform)
            hidden = compute_hidden_states(self._wrapper.model, metadata, self._wrapper.vision)
            last_hidden += hidden[metadata.logit_indices].unbind()
            del hidden  # Freed before the next batch runs.
            metadata.write_kv(self._kv_cache, batch)
        return last_hidden

    def _compute_logits(self, hidden: Tensor) -> Tensor:
        return self._wrapper.transform(self._wrapper.model.get_output_embeddings()(hidden))


def _batch_by_tokens(sequences: list[PrefillSequence], max_tokens: int) -> list[list[PrefillSequence]]:
    """Cut the sequences, in order, into batches of at most `max_tokens`. A longer sequence runs alone."""
    batches: list[list[PrefillSequence]] = []
    num_tokens = 0
    for sequence in sequences:
        if not batches or num_tokens + len(sequence.token_ids) > max_tokens:
            batches.append([])
            num_tokens = 0
        batches[-1].append(sequence)
        num_tokens += len(sequence.token_ids)
    return batches


class SequentialModelRunner:
    """The `ModelRunner` for a model that cannot be packed: one request at a time, with Transformers' own cache."""

    def __init__(self, wrapper: HFModelWrapper) -> None:
        self._model = wrapper.model
        self._vision = wrapper.vision
        self._rope_switch = find_rope_switch(wrapper.model.config)
        self._cache_kwargs: dict[Request, dict[str, Any]] = {}

    def count_admissible(self, waiting: Iterable[Request], num_running: int) -> int:
        return 0 if num_running else 1

    def allocate(self, requests: list[Request], running: list[Request]) -> None:
        """Do nothing: the model's forward pass makes its cache."""

    def try_extend(self, request: Request, length: int) -> bool:
        return True

    def prefill(self, requests: list[Request]) -> Tensor:
        return torch.cat([self._compute_logits(request) for request in requests])

    def decode(self, requests: list[Request], drafts: list[list[int]]) -> Tensor:
        assert not any(drafts), "a model's own cache may not be able to drop a rejected token"
        return torch.cat([self._compute_logits(request) for request in requests])

    def free(self, request: Request) -> None:
        self._cache_kwargs.pop(request, None)

    def release_cache(self) -> None:
        """Do nothing: each request's cache is freed when the request ends."""

    def _compute_logits(self, request: Request) -> Tensor:
        if request.length - 1 == self._rope_switch:  # The cached keys were rotated by the frequencies for short ones.
            self.free(request)
        cache_kwargs = self._cache_kwargs.get(request, {})
        uncached_ids = request.token_ids[-1:] if cache_kwargs else [*request.prompt, *request.token_ids]
        input_ids = torch.tensor([uncached_ids], device=self._model.device)
        inputs = self._vision.padded_inputs(input_ids) if self._vision else {"input_ids": input_ids}
        if not cache_kwargs and hasattr(self._model.base_model, "rope_deltas"):  # Left by the last prompt's images.
            self._model.base_model.rope_deltas = None
        output = self._model(**inputs, use_cache=True, **cache_kwargs)
        # Model families name their cache differently, but take it back under the name that they returned it by.
        self._cache_kwargs[request] = {
            name: value for name, value in output.items() if isinstance(value, transformers.Cache)
        }
        return output.logits[:, -1].float()
