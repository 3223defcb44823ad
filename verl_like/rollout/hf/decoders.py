"""From the running sequences to their next logits: batched over shared prompts, or one by one for other models."""

import asyncio
import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor

from verl_like.agents.episode import Generation, SamplingParams
from verl_like.models.attention import hidden_states
from verl_like.models.network import Network
from verl_like.rollout.hf.cache import KVCache
from verl_like.rollout.hf.layouts import Decode, Prefill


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

    def uniforms(self, count: int) -> list[float]:
        """For its next tokens. Each place in the answer has its own, whether or not a draft reaches it early."""
        while len(self._uniforms) < len(self.token_ids) + count:
            self._uniforms.append(self.rng.random())
        return self._uniforms[len(self.token_ids) : len(self.token_ids) + count]


class SharedPromptDecoder:
    def __init__(self, network: Network, cache_bytes: float) -> None:
        self._network, self._cache_bytes = network, cache_bytes
        self.running: list[Request] = []  # Row i of the response cache is running[i]'s.
        self._prompts: dict[tuple[int, ...], Tensor] = {}  # In the order of their rows, with their last hidden state.
        with torch.no_grad():
            hidden_states(network.model, probe := Prefill([(0,)], network.platform))
        self._prompt_cache, self._response_cache = KVCache(probe.layers), KVCache(probe.layers)

    def room_for(self, waiting: Iterable[Request]) -> int:
        """How many of the waiting requests fit in the cache. An idle engine always takes one."""
        if not self.running:
            self.free()  # What the last requests needed says nothing of these.
        prompts, count, prompt_length, response_length = set(self._prompts), 0, 0, 0
        for request in waiting:
            prompts.add(request.prompt)
            prompt_length = max(prompt_length, len(request.prompt))
            response_length = max(response_length, request.params.max_tokens)
            needed = self._prompt_cache.bytes_after(len(prompts), prompt_length)
            needed += self._response_cache.bytes_after(len(self.running) + count + 1, response_length)
            if needed > self._cache_bytes and (count or self.running):
                break
            count += 1
        return count

    def start(self, requests: list[Request]) -> Tensor:
        """Admit the requests, and return the logits of their first tokens."""
        new = [prompt for prompt in dict.fromkeys(r.prompt for r in requests) if prompt not in self._prompts]
        self.running += requests
        self._prompt_cache.reserve(len(self._prompts) + len(new), max(map(len, new), default=0))
        self._response_cache.reserve(len(self.running), max(request.params.max_tokens for request in requests))
        self._prompt_cache.fit(max(map(len, [*self._prompts, *new])))
        if (vision := self._network.vision) and vision.has_grid_positions:
            shifts = {
                prompt: int(vision.positions(prompt).max()) + 1 - len(prompt) for prompt in {r.prompt for r in requests}
            }
            for request in requests:
                request.shift = shifts[request.prompt]
        while new:
            chunk = [new.pop(0)]
            while new and sum(map(len, chunk)) + len(new[0]) <= self._network.platform.saturating_tokens:
                chunk.append(new.pop(0))
            layout = Prefill(chunk, self._network.platform)
            last = hidden_states(self._network.model, layout, vision)[layout.predictors]
            for prompt, hidden in zip(chunk, last, strict=True):
                layout.store(prompt, self._prompt_cache, len(self._prompts))
                self._prompts[prompt] = hidden
        return self._logits(torch.stack([self._prompts[request.prompt] for request in requests]))

    def advance(self, drafts: list[list[int]]) -> Tensor:
        """For each running request, the logits of its next token, and of the one after each token of its draft."""
        rows = {prompt: row for row, prompt in enumerate(self._prompts)}
        self._prompt_cache.fit(max(map(len, self._prompts)))
        fed = [[request.token_ids[-1], *draft] for request, draft in zip(self.running, drafts, strict=True)]
        cached = [len(request.token_ids) - 1 for request in self.running]
        self._response_cache.fit(max(length + len(tokens) for length, tokens in zip(cached, fed, strict=True)))
        layout = Decode(
            fed,
            cached,
            [rows[request.prompt] for request in self.running],
            [len(prompt) for prompt in self._prompts],
            (self._prompt_cache, self._response_cache),
            self._network.platform,
        )
        layout.shifts = [request.shift for request, tokens in zip(self.running, fed, strict=True) for _ in tokens]
        return self._logits(hidden_states(self._network.model, layout, self._network.vision))

    def retire(self, finished: set[Request]) -> None:
        """The last rows move into those that are freed."""
        self.running, moves = _compact(self.running, finished)
        for source, target in moves:
            self._response_cache.move(source, target)
        unused = self._prompts.keys() - {request.prompt for request in self.running}
        prompts, moves = _compact(list(self._prompts), unused)
        for source, target in moves:
            self._prompt_cache.move(source, target)
        self._prompts = {prompt: self._prompts[prompt] for prompt in prompts}

    def free(self) -> None:
        self._prompt_cache.free()
        self._response_cache.free()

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


def _compact(rows: list[Any], gone: set[Any]) -> tuple[list[Any], list[tuple[int, int]]]:
    """The rows that stay, and the (source, target) moves that put them at the front."""
    kept = rows[: len(rows) - len(gone)]
    holes = [row for row, entry in enumerate(kept) if entry in gone]
    moves = list(zip([row for row in range(len(kept), len(rows)) if rows[row] not in gone], holes, strict=True))
    for source, target in moves:
        kept[target] = rows[source]
    return kept, moves
