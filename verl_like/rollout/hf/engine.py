"""The scheduler. Continuous batching: between any two tokens, finished requests leave and waiting ones join."""

import asyncio
import math
import random
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, islice

import torch

from verl_like.batch import Batch
from verl_like.config.keys import AUTO
from verl_like.errors import UserError
from verl_like.models.lm_head.outputs import WANTS_HIDDEN
from verl_like.models.network import Network
from verl_like.models.weights.files import WeightFiles
from verl_like.models.weights.names import weight_shapes, weight_views
from verl_like.platforms import Platform
from verl_like.rollout.engine import RolloutSpec, check_request
from verl_like.rollout.hf.decoders import PagedDecoder, PlainDecoder, Request
from verl_like.rollout.hf.drafts import Drafter, verified
from verl_like.rollout.hf.linears import FrozenLinears
from verl_like.rollout.hf.sampling import sample
from verl_like.rollout.requests import FinishReason, Generation, SamplingParams
from verl_like.rollout.transports.buckets import Weights, checked

_LEAST_CHANCE = 0.3  # Below it, a draft widens everyone's attention for too little.


class HFEngine:
    def __init__(self, spec: RolloutSpec, platform: Platform) -> None:
        self._platform, self._spec = platform, spec
        network = Network(spec.source, "lm", platform)
        self._network, self._model = network, network.model
        network.hollow(platform.compute_dtype(spec.dtype), trains=False, device=platform.device)
        for parameter in network.parameters():
            parameter.zero_()
        if network.vision:
            network.vision.keeps_features = True
        cache_bytes = platform.memory() * spec.memory_share - sum(p.nbytes for p in self._model.parameters())
        self._decoder = (
            PagedDecoder(network, cache_bytes, spec.max_num_seqs) if network.packs else PlainDecoder(network)
        )
        self._vocabulary = self._model.get_input_embeddings().num_embeddings
        self._waiting: deque[Request] = deque()
        self._loop: asyncio.Task[None] | None = None
        self._linears = FrozenLinears(self._model, platform)
        self._shapes = {name: parameter.shape for name, parameter in self._model.named_parameters()}
        self._stream_shapes = weight_shapes(self._model)
        if spec.adapter:
            self._base = WeightFiles(spec.source, "lm", self._model)
        self._version: int | None = None
        self._drafter: Drafter | None = None
        self._drop_weights()

    async def generate(self, prompt_ids: Sequence[int], params: SamplingParams) -> Generation:
        check_request(prompt_ids, self._vocabulary, self._version, self._spec)
        result = asyncio.get_running_loop().create_future()
        self._waiting.append(Request(tuple(prompt_ids), params, result, random.Random(params.seed)))
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._run())
        return await result

    async def score(self, token_ids: Sequence[int]) -> list[float]:
        check_request(token_ids, self._vocabulary, self._version, self._spec)
        return self._network(Batch.of([token_ids[:1]], [token_ids[1:]]))["log_probs"].tolist()

    async def likeliest(self, token_ids: Sequence[int]) -> list[tuple[int, float]]:
        check_request(token_ids, self._vocabulary, self._version, self._spec)
        batch, found = Batch.of([token_ids[:1]], [token_ids[1:]]), list[int]()
        batch[WANTS_HIDDEN] = torch.ones_like(batch.lengths, dtype=torch.bool)
        outputs, head = self._network(batch), self._model.get_output_embeddings()
        for hidden in outputs["hidden"].split(max(self._platform.head_chunk // self._vocabulary, 1)):
            found += head(hidden).argmax(-1).tolist()
        return list(zip(found, outputs["top_log_probs"].tolist(), strict=True))

    async def _run(self) -> None:
        try:
            while self._waiting or self._decoder.running:
                self._step()
                await asyncio.sleep(0)
        except Exception as error:
            for request in self._clear():
                request.result.set_exception(error)

    @torch.no_grad()
    def _step(self) -> None:
        self._linears.freeze()
        while self._waiting and self._waiting[0].result.done():  # Its caller has given up.
            self._waiting.popleft()
        if not (self._waiting or self._decoder.running):
            return
        seats = self._spec.max_num_seqs - len(self._decoder.running)
        admitted = self._decoder.room_for(islice(self._waiting, seats)) if self._waiting else 0
        if admitted:
            requests = [self._waiting.popleft() for _ in range(admitted)]
            self._admit(requests)
            drafts: list[list[int]] = [[] for _ in requests]
            logits = self._decoder.start(requests)
        else:
            drafts = self._drafts(self._decoder.running)
            self._preempt(self._decoder.make_room(drafts))
            requests = self._decoder.running
            logits = self._decoder.advance(drafts := drafts[: len(requests)])
        counts = [1 + len(draft) for draft in drafts]
        params = [request.params for request, count in zip(requests, counts, strict=True) for _ in range(count)]
        uniforms = [each for request, count in zip(requests, counts, strict=True) for each in request.uniforms(count)]
        tokens, log_probs = sample(logits, params, uniforms)
        if any(map(math.isnan, log_probs)):
            raise UserError("The model's logits are not finite. Its weights have diverged; try a lower actor.optim.lr.")
        for request, draft, first in zip(requests, drafts, accumulate(counts, initial=0), strict=False):
            kept = verified(draft, tokens[first : first + 1 + len(draft)])
            request.drafted, request.accepted = request.drafted + len(draft), request.accepted + len(kept) - 1
            self._extend(request, kept, log_probs[first : first + len(kept)])
        if finished := {request for request in requests if request.result.done()}:
            self._decoder.retire(finished)
            if self._drafter:
                self._drafter.leave(finished)

    def _admit(self, requests: list[Request]) -> None:
        if (settings := self._spec.speculation) and self._network.packs:
            if not self._drafter or not self._decoder.running:  # What went before must not change this batch.
                self._drafter = Drafter(settings.tokens)
            for request in requests:
                self._drafter.join(request)

    def _preempt(self, requests: list[Request]) -> None:
        self._waiting.extendleft(requests)
        if self._drafter:
            self._drafter.leave(requests)

    def _drafts(self, requests: list[Request]) -> list[list[int]]:
        if not (self._drafter and self._spec.speculation):
            return [[] for _ in requests]
        # A drafted token costs one row of this pass. Accepted, it saves a row of a later one, and its share of that.
        least, rows = self._spec.speculation.min_acceptance, len(requests)
        least = max(rows / (rows + self._platform.decoding_overhead), _LEAST_CHANCE) if least == AUTO else float(least)
        return [self._drafter.draft(request, least) for request in requests]

    def _extend(self, request: Request, tokens: list[int], log_probs: list[float]) -> None:
        """Only the last can end it: a draft holds no stop id, and leaves room for one more token."""
        request.token_ids += tokens
        request.log_probs += log_probs
        if self._drafter:
            for token in tokens:
                self._drafter.saw(request, token)
        if tokens[-1] in request.params.stop_ids:
            self._finish(request, "stop")
        elif len(request.token_ids) >= request.params.max_tokens:
            self._finish(request, "length")

    def _finish(self, request: Request, reason: FinishReason) -> None:
        assert self._version is not None
        if not request.result.done():  # Its caller may have given up.
            answer = Generation(request.token_ids, request.log_probs, reason, self._version)
            request.result.set_result(replace(answer, drafted=request.drafted, accepted=request.accepted))

    def _clear(self) -> list[Request]:
        requests = [*self._decoder.running, *self._waiting]
        self._waiting.clear()
        self._decoder.retire(set(self._decoder.running))
        return [request for request in requests if not request.result.done()]

    async def abort(self) -> None:
        for request in self._clear():
            self._finish(request, "abort")

    async def load_weights(self, weights: Weights, version: int) -> None:
        await self.sleep()
        if adapter := self._spec.adapter:  # Merged, it costs nothing for each token.
            device = self._platform.device
            factors = {name: tensor.to(device, copy=True) for name, tensor in checked(weights, adapter.shapes)}
            weights = adapter.merged(self._base.read(self._stream_shapes), factors)
        for name, parameter in self._model.named_parameters():
            parameter.data = parameter.new_empty(self._shapes[name])
        views = weight_views(self._model)
        for name, tensor in checked(weights, self._stream_shapes):
            views[name].copy_(tensor.detach())
        self._version = version

    async def sleep(self) -> None:
        await self.abort()
        self._drop_weights()

    def _drop_weights(self) -> None:
        self._linears.thaw()
        for parameter in self._model.parameters():
            parameter.data = parameter.new_empty(0)
        self._version = None
        self._decoder.free()
        if self._network.vision:
            self._network.vision.forget()
        self._platform.release_memory()

    async def wake(self) -> None:
        """The first requests pack the weights, and show how large the cache must be."""

    def close(self) -> None:
        self._drop_weights()
