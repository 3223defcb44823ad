"""From the running sequences to their next logits: batched over a paged KV cache, or one by one for other models."""

import asyncio
import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from verl_like.models.attention import hidden_states
from verl_like.models.network import Network
from verl_like.platforms.kernels import BLOCK_SIZE
from verl_like.rollout.hf.blocks import BlockManager, Prompt, blocks_for
from verl_like.rollout.hf.cache import KVCache
from verl_like.rollout.hf.layouts import Prefill
from verl_like.rollout.hf.runner import DecodeRunner
from verl_like.rollout.requests import Generation, SamplingParams

# A request is admitted only if every sequence can then grow by this many blocks. Or it would soon be preempted.
_HEADROOM = 4


@dataclass(eq=False)
class Request:
    prompt: tuple[int, ...]
    params: SamplingParams
    result: asyncio.Future[Generation]
    rng: random.Random
    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    shift: int = 0  # Of its positions, where an image takes fewer of them than it has tokens.
    drafted: int = 0
    accepted: int = 0
    _uniforms: list[float] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.token_ids)

    @property
    def most_blocks(self) -> int:
        """Of its own, when it reaches its limit."""
        return blocks_for(len(self.prompt) + self.params.max_tokens) - len(self.prompt) // BLOCK_SIZE

    def uniforms(self, count: int) -> list[float]:
        """For its next tokens. Each place in the answer has its own, whether or not a draft reaches it early."""
        while len(self._uniforms) < len(self.token_ids) + count:
            self._uniforms.append(self.rng.random())
        return self._uniforms[len(self.token_ids) : len(self.token_ids) + count]


class PagedDecoder:
    """Sequences take blocks as they grow. If the blocks run out, the newest is preempted, and prefilled again later."""

    def __init__(self, network: Network, cache_bytes: float, most_sequences: int) -> None:
        self._network, self._most_sequences = network, most_sequences
        self.running: list[Request] = []  # The oldest first.
        self._prompt_states: dict[Prompt, Tensor] = {}  # The hidden state of each cached prompt's last token.
        with torch.no_grad():
            hidden_states(network.model, probe := Prefill([(0,)], network.platform))
        self._cache, self._blocks = KVCache(probe.layers), BlockManager(most_sequences)
        self._runner = DecodeRunner(network, self._cache)
        self._most_blocks = int(cache_bytes // self._cache.block_bytes)

    def room_for(self, waiting: Iterable[Request]) -> int:
        """How many of the waiting requests fit in the cache. An idle engine always takes one."""
        free, count, new_prompts = self._most_blocks - self._blocks.used - _HEADROOM * len(self.running), 0, set()
        for request in waiting:
            if not (request.prompt in new_prompts or self._blocks.has_prompt(request.prompt)):
                new_prompts.add(request.prompt)
                free -= blocks_for(len(request.prompt))
            own = blocks_for(request.length) - len(request.prompt) // BLOCK_SIZE
            free -= min(own + _HEADROOM, request.most_blocks)
            if free < 0 and (count or self.running):
                break
            count += 1
        return count

    def start(self, requests: list[Request]) -> Tensor:
        """Admit new or preempted requests, and return the logits of their next tokens."""
        self.running += requests
        self._grow_cache()
        held = {request: self._blocks.allocate(request, request.prompt, request.length) for request in requests}
        if (vision := self._network.vision) and vision.has_grid_positions:
            shifts = {
                prompt: int(vision.positions(prompt).max()) + 1 - len(prompt) for prompt in {r.prompt for r in requests}
            }
            for request in requests:
                request.shift = shifts[request.prompt]

        new = [prompt for prompt in dict.fromkeys(r.prompt for r in requests) if prompt not in self._prompt_states]
        states = self._prefill([(prompt, self._prompt_slots(prompt)) for prompt in new])
        self._prompt_states.update(zip(new, states, strict=True))
        if copies := [
            (self._blocks.prompt_blocks(request.prompt)[-1], own.blocks[len(request.prompt) // BLOCK_SIZE])
            for request, own in held.items()
            if len(request.prompt) % BLOCK_SIZE
        ]:
            self._cache.copy_blocks(*torch.tensor(copies, device=self._network.platform.device).T)

        preempted = [request for request in requests if request.token_ids]
        states = self._prefill(
            [((*r.prompt, *r.token_ids), list(map(held[r].slot, range(len(r.prompt), r.length)))) for r in preempted]
        )
        last = dict(zip(preempted, states, strict=True))
        return self._logits(torch.stack([last.get(r, self._prompt_states[r.prompt]) for r in requests]))

    def make_room(self, drafts: list[list[int]]) -> list[Request]:
        """Take blocks for the next pass. Returns the requests that were preempted for them, the newest first."""
        blocks, preempted = self._blocks, []
        for number, draft in enumerate(drafts):
            if number >= len(self.running):
                break
            held, length = blocks.allocations[request := self.running[number]], request.length + len(draft)
            if length <= len(held.blocks) * BLOCK_SIZE:
                continue
            while number < len(self.running) and blocks_for(length) - len(held.blocks) > blocks.size - blocks.used:
                preempted.append(self.running[-1])
                self.retire({self.running[-1]})
            if number < len(self.running):
                blocks.extend(held, length)
        return preempted

    def advance(self, drafts: list[list[int]]) -> Tensor:
        """For each running request, the logits of its next token, and of the one after each token of its draft."""
        tokens: list[int] = []
        for request, draft in zip(self.running, drafts, strict=True):
            held = self._blocks.allocations[request]
            for position, token in enumerate((request.token_ids[-1], *draft), request.length - 1):
                tokens += token, held.row, position, held.slot(position), request.shift
        return self._logits(self._runner(np.array(tokens).reshape(-1, 5).T.copy(), self._blocks.tables))

    def retire(self, finished: set[Request]) -> None:
        for request in self.running:
            if request in finished and request in self._blocks.allocations:  # An error may have cut `start` short.
                self._blocks.release(request)
                if not self._blocks.has_prompt(request.prompt):
                    self._prompt_states.pop(request.prompt, None)
        self.running = [request for request in self.running if request not in finished]

    def free(self) -> None:
        """With nothing running."""
        self._runner.forget_graphs()
        self._cache.resize(0)
        self._blocks = BlockManager(self._most_sequences)

    def _grow_cache(self) -> None:
        """To what the running requests can come to need, within the budget. Any one of them always fits alone."""
        prompts, blocks = {request.prompt for request in self.running}, self._blocks
        wanted = 1 + sum(blocks_for(len(prompt)) for prompt in prompts) + sum(r.most_blocks for r in self.running)
        least = 1 + max(blocks_for(len(request.prompt)) + request.most_blocks for request in self.running)
        size, width = blocks.size, blocks.tables.shape[1]
        if wanted > size:  # By half at least, since each time it is copied and the graphs are lost.
            size = max(min(max(wanted, size * 3 // 2), self._most_blocks), least, size)
        if is_larger := size > blocks.size:
            self._cache.resize(size)
        blocks.grow(size, max(len(request.prompt) + request.params.max_tokens for request in self.running))
        if is_larger or blocks.tables.shape[1] > width:
            self._runner.forget_graphs()

    def _prompt_slots(self, prompt: Prompt) -> list[int]:
        blocks = self._blocks.prompt_blocks(prompt)
        return [slot for block in blocks for slot in range(block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE)][: len(prompt)]

    def _prefill(self, waiting: list[tuple[tuple[int, ...], list[int]]]) -> list[Tensor]:
        """Run these sequences, and write their last tokens to the slots given. Returns each one's last hidden state."""
        platform, states = self._network.platform, list[Tensor]()
        while waiting:
            chunk, tokens = [waiting.pop(0)], 0
            while waiting and (tokens := tokens + len(chunk[-1][0])) + len(waiting[0][0]) <= platform.saturating_tokens:
                chunk.append(waiting.pop(0))
            layout = Prefill([sequence for sequence, _ in chunk], platform)
            states += hidden_states(self._network.model, layout, self._network.vision)[layout.predictors].unbind()
            layout.store(self._cache, chunk)
        return states

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._network.transform(self._network.model.get_output_embeddings()(hidden))


class PlainDecoder:
    """Each sequence alone, through the model's own forward pass and cache."""

    def __init__(self, network: Network) -> None:
        self._model, self._vision = network.model, network.vision
        self.running: list[Request] = []
        self._caches: dict[Request, dict[str, Any]] = {}

    def room_for(self, waiting: Iterable[Request]) -> int:
        return 0 if self.running else 1

    def start(self, requests: list[Request]) -> Tensor:
        self.running += requests
        return torch.cat([self._logits(request) for request in requests])

    def make_room(self, drafts: list[list[int]]) -> list[Request]:
        return []

    def advance(self, drafts: list[list[int]]) -> Tensor:
        assert not any(drafts), "a model's own cache may not be able to forget a token"
        return torch.cat([self._logits(request) for request in self.running])

    def retire(self, finished: set[Request]) -> None:
        self.running = [request for request in self.running if request not in finished]
        self._caches = {request: cache for request, cache in self._caches.items() if request not in finished}

    def free(self) -> None:
        """A sequence's cache goes when it ends."""

    def _logits(self, request: Request) -> Tensor:
        cache = self._caches.get(request, {})
        unseen = request.token_ids[-1:] if cache else [*request.prompt, *request.token_ids]
        ids = torch.tensor([unseen], device=self._model.device)
        inputs = self._vision.plain_inputs(ids) if self._vision else {"input_ids": ids}
        if not cache and hasattr(self._model.base_model, "rope_deltas"):  # It remembers the last prompt's images.
            self._model.base_model.rope_deltas = None
        output = self._model(**inputs, use_cache=True, **cache)
        # Families name their cache differently, but take it back under the name that they gave it.
        self._caches[request] = {name: value for name, value in output.items() if isinstance(value, transformers.Cache)}
        return output.logits[:, -1].float()
