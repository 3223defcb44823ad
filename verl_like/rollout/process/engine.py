"""A worker's side of an engine that has processes of its own."""

import asyncio
import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from verl_like.chat.images import images_in
from verl_like.errors import ConfigError, EngineLost, UserError, WorkerError
from verl_like.models.loading import cache_values_per_token
from verl_like.models.lora.adapter import Adapter
from verl_like.models.weights.files import without_quantization
from verl_like.models.weights.names import HubNames, weight_shapes
from verl_like.platforms import Platform
from verl_like.platforms.engines import EngineNeeds
from verl_like.platforms.network import interface_variables
from verl_like.platforms.rendezvous import host_store
from verl_like.rollout.engine import RolloutSpec, check_request, temperature_fault
from verl_like.rollout.process.child import Child
from verl_like.rollout.process.protocol import ENGINE_VARIABLE, Launch, Seen, Span
from verl_like.rollout.process.seats import Seat
from verl_like.rollout.requests import Generation, SamplingParams
from verl_like.rollout.transports.buckets import Weights, checked
from verl_like.rollout.transports.shared import Outlet

_RENDEZVOUS_SECONDS = 600


class ProcessEngine:
    """Await `start` first. On any seat but a replica's first, only `load_weights` does anything."""

    def __init__(self, spec: RolloutSpec, platform: Platform, seat: Seat) -> None:
        self._spec, self._platform, self._seat = spec, platform, seat
        self._dtype = platform.compute_dtype(spec.dtype)
        skeleton = spec.source.skeleton()
        self._config, self._shapes = skeleton.config.get_text_config(), weight_shapes(skeleton)
        self._rename = iter if spec.engine == "hf" else HubNames(skeleton)
        self._processor = None if spec.engine == "hf" else spec.source.image_processor()
        self._outlet = Outlet(seat.outlets[seat.rank], platform)
        self._child: Child | None = None
        self._store: object = None
        self._version: int | None = None

    async def start(self) -> None:
        spec, seat, adapter = self._spec, self._seat, self._spec.adapter
        if not seat.runs_engine:
            return
        assert spec.python
        node, ranks, size = seat.nodes[seat.node_rank], len(seat.outlets), self._dtype.itemsize
        needs = EngineNeeds(
            node.devices,
            spec.memory_share,
            spec.sleeps,
            weight_bytes=sum(shape.numel() for shape in self._shapes.values()) * size // ranks,
            cache_bytes_per_token=cache_values_per_token(self._config, ranks) * size,
            sequences=spec.max_num_seqs,
            longest_sequence=spec.longest_sequence,
            has_adapter=adapter is not None,
            free_share=seat.free_share,
        )
        setup = self._platform.engine_setup(spec.engine, needs)
        launch = Launch(
            spec.engine,
            self._platform.name,
            without_quantization(spec.source, node.scratch / "model"),
            spec.source.trust_remote_code,
            str(self._dtype).removeprefix("torch."),
            spec.max_num_seqs,
            spec.memory_share,
            spec.longest_sequence,
            seat.outlets,
            setup.options | dict(spec.options),
            Span(len(seat.nodes), seat.node_rank, seat.nodes[0].address, seat.nodes[0].free_port),
            spec.source.overrides,
            (str(images.directory), dict(images.options)) if (images := spec.source.images) else None,
            (adapter.rank, sorted({name.split(".")[-2] for name in adapter.deltas})) if adapter else None,
            (spec.speculation.tokens, spec.speculation.min_acceptance) if spec.speculation else None,
            per_request_seed=spec.per_request_seed,
            revision=spec.source.revision,
        )
        environment = dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP"), node.address)
        environment |= interface_variables(node.address) | setup.environment
        if spec.engine == "sglang" and len(seat.nodes) == 1:  # Its own rendezvous would listen on every interface.
            environment["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = (node.scratch / "rendezvous").as_uri()
            environment |= {"MASTER_ADDR": node.address, "MASTER_PORT": str(node.free_port)}  # They name its memory.
        if len(seat.nodes) > 1:  # Every rank then joins a store of ours, where torch's would listen on every interface.
            environment["TORCHELASTIC_USE_AGENT_STORE"] = "True"
            if not seat.node_rank:
                self._store = host_store(node.address, _RENDEZVOUS_SECONDS, node.free_port)
        environment[ENGINE_VARIABLE] = f"{self._platform.name} {spec.engine}"
        name = f"{spec.engine}_{seat.replica}" + (f"_node_{seat.node_rank}" if seat.node_rank else "")
        self._child = Child(
            spec.engine, spec.python, environment, node.scratch, (spec.log_directory or node.scratch) / f"{name}.log"
        )
        try:
            await self._child.start(launch)
        except WorkerError as error:
            raise ConfigError(
                f"{error}\nIt did not start. Check that it supports this model, rollout.engine_kwargs.{spec.engine} "
                "and rollout.gpu_memory_utilization."
            ) from None

    async def generate(self, prompt_ids: Sequence[int], params: SamplingParams) -> Generation:
        version = check_request(prompt_ids, self._config.vocab_size, self._version, self._spec)
        if (length := len(prompt_ids) + params.max_tokens) > self._spec.longest_sequence:
            raise UserError(f"A request of {length} tokens passes the {self._spec.longest_sequence} that were planned.")
        if fault := temperature_fault(self._spec.engine, params.temperature):
            raise UserError(fault)
        ids, seen = self._as_the_engine_takes(prompt_ids)
        token_ids, log_probs, reason = await self._call("generate", ids, params, seen)
        return Generation(token_ids, log_probs, reason, version)

    def _as_the_engine_takes(self, prompt_ids: Sequence[int]) -> tuple[list[int], Seen | None]:
        if not (processor := self._processor):
            return list(prompt_ids), None

        def plain(ids: Sequence[int]) -> list[int]:
            return [processor.token_id if token < 0 else token for token in ids]

        # The engine would take an image token that the model sampled for the place of an image.
        prompt_ids = [0 if token == processor.token_id else token for token in prompt_ids]
        if not (keys := images_in(prompt_ids)):
            return prompt_ids, None
        if self._spec.engine == "vllm":
            return plain(prompt_ids), Seen(
                processor.with_placeholders(prompt_ids), list(map(processor.store.path, keys)), {}
            )
        images = list(map(processor.pixels, keys))
        return plain(prompt_ids), Seen(
            [], [], {name: torch.cat([each[name] for each in images]).numpy() for name in images[0]}
        )

    async def score(self, token_ids: Sequence[int]) -> list[float]:
        check_request(token_ids, self._config.vocab_size, self._version, self._spec)
        return await self._call("score", list(token_ids)) or []

    async def likeliest(self, token_ids: Sequence[int]) -> list[tuple[int, float]]:
        check_request(token_ids, self._config.vocab_size, self._version, self._spec)
        return await self._call("likeliest", list(token_ids)) or []

    async def load_weights(self, weights: Weights, version: int) -> None:
        self._version = None
        await (self._load_adapter(self._spec.adapter, weights) if self._spec.adapter else self._load_whole(weights))
        self._version = version

    async def _load_adapter(self, adapter: Adapter, weights: Weights) -> None:
        factors = {name: tensor.to("cpu", copy=True) for name, tensor in checked(weights, adapter.shapes)}
        if self._child and not self._seat.rank:
            adapters = self._seat.nodes[0].scratch / "adapters"
            stale = list(adapters.glob("*"))  # The last one stays until now, since an engine may read it again.
            adapter.write(factors, directory := adapters / uuid.uuid4().hex)
            await self._call("load_adapter", directory)
            for each in stale:
                shutil.rmtree(each)

    async def _load_whole(self, weights: Weights) -> None:
        loading = asyncio.create_task(self._call("load_weights"))
        stream = self._rename(checked(weights, self._shapes))
        sending = asyncio.create_task(self._outlet.send(stream, self._spec.bucket_bytes, self._dtype))
        await asyncio.wait([loading])
        # An engine that fails first may never come for the stream. If the stream failed first, that is the cause.
        await asyncio.wait([sending], timeout=1 if loading.exception() else None)
        sending.cancel()
        refused = sending.exception() if sending.done() else None
        if errors := [error for error in (refused, loading.exception()) if error]:
            raise errors[-1] if isinstance(refused, EngineLost) else errors[0]

    async def survives(self) -> bool:
        with suppress(EngineLost):
            await self._call("abort")
            return self._child is None or self._child.is_running
        return False

    async def wake(self) -> None:
        await self._call("wake")

    async def abort(self) -> None:
        await self._call("abort")

    async def sleep(self) -> None:
        self._version = None
        await self._call("sleep")

    async def _call(self, method: str, *arguments: Any) -> Any:
        return await self._child.call(method, *arguments) if self._child and not self._seat.rank else None

    def close(self) -> None:
        self._outlet.close()
        self._store = None
        if self._child:
            self._child.close()
            shutil.rmtree(self._seat.nodes[self._seat.node_rank].scratch, ignore_errors=True)
