"""The worker's side of a rollout engine that runs in processes of its own."""

import asyncio
import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from verl_like.batch.routed_experts import RoutedExperts, compact_expert_ids, count_routed_tokens
from verl_like.chat.images import find_image_keys
from verl_like.errors import ConfigError, EngineLost, UserError, WorkerError
from verl_like.models.loading import kv_cache_numel_per_token
from verl_like.models.lora.adapter import LoraAdapter
from verl_like.models.weights.files import prepare_unquantized_path
from verl_like.models.weights.names import HubNameConverter, weight_shapes
from verl_like.platforms import Platform
from verl_like.platforms.engines import EngineRequirements
from verl_like.platforms.network import build_interface_env
from verl_like.platforms.precision import dtype_name
from verl_like.platforms.rendezvous import start_store
from verl_like.rollout.engine import RolloutSpec, check_request, find_temperature_error
from verl_like.rollout.process.handle import EngineProcessHandle
from verl_like.rollout.process.protocol import (
    ENGINE_VARIABLE,
    EngineOutput,
    ImageOptions,
    LaunchConfig,
    LoRAOptions,
    MultiModalInputs,
    MultiNodeOptions,
    SpeculativeOptions,
)
from verl_like.rollout.process.replica_placement import ReplicaPlacement
from verl_like.rollout.requests import Generation, SamplingParams
from verl_like.rollout.traits import ENGINE_TRAITS
from verl_like.rollout.transports.buckets import WeightStream, validate_weights
from verl_like.rollout.transports.ipc import IpcWeightSender

_RENDEZVOUS_TIMEOUT_SECONDS = 600


class SubprocessEngine:
    """A `RolloutEngine` that forwards each call to an engine in a subprocess. Await `start` first.

    Every worker of a tensor-parallel replica has one. Only that of rank 0 calls the engine; the others just send
    weights to the engine's rank on their own device.
    """

    def __init__(self, spec: RolloutSpec, platform: Platform, placement: ReplicaPlacement) -> None:
        self._spec = spec
        self._platform = platform
        self._placement = placement
        self._traits = ENGINE_TRAITS[spec.engine]
        self._dtype = platform.compute_dtype(spec.dtype)
        skeleton = spec.source.build_skeleton()
        self._model_config = skeleton.config.get_text_config()
        self._weight_shapes = weight_shapes(skeleton)
        self._to_checkpoint_names = None if self._traits.is_builtin else HubNameConverter(skeleton)
        self._image_processor = spec.source.image_processor() if self._traits.image_format else None
        self._weight_sender = IpcWeightSender(placement.weight_sockets[placement.tp_rank], platform)
        self._process: EngineProcessHandle | None = None
        self._rendezvous_store: object = None
        self._version: int | None = None

    async def start(self) -> None:
        """Start the engine's process, if this worker is the replica's first on its node."""
        spec, placement = self._spec, self._placement
        if not placement.starts_engine:
            return
        assert spec.python
        node = placement.node
        setup = self._platform.engine_setup(spec.engine, self._estimate_needs())
        launch = self._build_launch_config(setup.options | dict(spec.engine_kwargs))
        environment = self._build_environment(setup.environment)
        if launch.multi_node and placement.node_rank == 0:
            self._rendezvous_store = start_store(node.address, _RENDEZVOUS_TIMEOUT_SECONDS, node.port)
        log_name = f"{spec.engine}_{placement.replica_index}"
        if placement.node_rank > 0:
            log_name += f"_node_{placement.node_rank}"
        log = (spec.log_directory or node.scratch) / f"{log_name}.log"
        self._process = EngineProcessHandle(
            spec.engine, spec.python, environment=environment, scratch=node.scratch, log=log
        )
        try:
            await self._process.start(launch)
        except WorkerError as error:
            raise ConfigError(
                f"{error}\nIt did not start. Check that it supports this model, rollout.engine_kwargs.{spec.engine} "
                "and rollout.gpu_memory_utilization."
            ) from None

    def _estimate_needs(self) -> EngineRequirements:
        """The devices and memory that the engine needs, from which the platform derives the engine's settings."""
        spec, placement = self._spec, self._placement
        tp_size = len(placement.weight_sockets)
        num_parameters = sum(shape.numel() for shape in self._weight_shapes.values())
        caches_latent = not self._traits.is_builtin
        kv_numel_per_token = kv_cache_numel_per_token(self._model_config, tp_size, caches_latent=caches_latent)
        return EngineRequirements(
            placement.node.devices,
            spec.gpu_memory_utilization,
            spec.enable_sleep_mode,
            weight_bytes=num_parameters * self._dtype.itemsize // tp_size,
            cache_bytes_per_token=kv_numel_per_token * self._dtype.itemsize,
            max_num_seqs=spec.max_num_seqs,
            max_model_len=spec.max_model_len,
            has_adapter=spec.adapter is not None,
            free_memory_fraction=placement.free_memory_fraction,
            returns_routed_experts=spec.returns_routed_experts,
        )

    def _build_launch_config(self, engine_kwargs: dict[str, Any]) -> LaunchConfig:
        spec, placement = self._spec, self._placement
        multi_node = image_options = lora = speculation = None
        if len(placement.nodes) > 1:
            multi_node = MultiNodeOptions(
                num_nodes=len(placement.nodes),
                node_rank=placement.node_rank,
                master_address=placement.nodes[0].address,
                master_port=placement.nodes[0].port,
            )
        if images := spec.source.images:
            image_options = ImageOptions(images.directory, dict(images.options))
        if adapter := spec.adapter:
            lora = LoRAOptions(adapter.rank, target_modules=sorted({name.split(".")[-2] for name in adapter.deltas}))
        if spec.speculation:
            speculation = SpeculativeOptions(spec.speculation.tokens, spec.speculation.min_acceptance)
        return LaunchConfig(
            engine=spec.engine,
            platform=self._platform.name,
            model=prepare_unquantized_path(spec.source, placement.node.scratch / "model"),
            trust_remote_code=spec.source.trust_remote_code,
            dtype=dtype_name(self._dtype),
            max_num_seqs=spec.max_num_seqs,
            gpu_memory_utilization=spec.gpu_memory_utilization,
            max_model_len=spec.max_model_len,
            weight_sockets=placement.weight_sockets,
            engine_kwargs=engine_kwargs,
            multi_node=multi_node,
            model_overrides=spec.source.complete_overrides(),
            images=image_options,
            lora=lora,
            speculation=speculation,
            per_request_seed=spec.per_request_seed,
            revision=spec.source.revision,
            returns_routed_experts=spec.returns_routed_experts,
        )

    def _build_environment(self, platform_environment: dict[str, str]) -> dict[str, str]:
        """The engine's environment variables, which keep all its listeners on the node's address."""
        traits, node = self._traits, self._placement.node
        environment = dict(traits.environment)
        if traits.host_ip_variable:
            environment[traits.host_ip_variable] = node.address
        environment |= build_interface_env(node.address) | platform_environment
        if len(self._placement.nodes) > 1:
            # Every rank then joins the store that `start` hosts. Torch's own would listen on every interface.
            environment["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        elif traits.init_method_variable:
            # The engine's own rendezvous would listen on every interface. It names its shared memory by the other two.
            environment[traits.init_method_variable] = (node.scratch / "rendezvous").as_uri()
            environment |= {"MASTER_ADDR": node.address, "MASTER_PORT": str(node.port)}
        environment[ENGINE_VARIABLE] = f"{self._platform.name} {self._spec.engine}"
        return environment

    async def generate(self, prompt_ids: Sequence[int], params: SamplingParams) -> Generation:
        version = check_request(prompt_ids, self._model_config.vocab_size, self._version, self._spec)
        if (length := len(prompt_ids) + params.max_tokens) > self._spec.max_model_len:
            raise UserError(f"A request of {length} tokens passes the {self._spec.max_model_len} that were planned.")
        if error := find_temperature_error(self._spec.engine, params.temperature):
            raise UserError(error)
        input_ids, images = self._prepare_inputs(prompt_ids)
        output: EngineOutput = await self._call("generate", input_ids, params, images)
        generation = Generation(
            output.token_ids, output.log_probs, output.finish_reason, version, prefilled=output.prefilled
        )
        if params.routed_experts_start is not None and output.token_ids:
            num_wanted = len(prompt_ids) + len(output.token_ids) - 1 - params.routed_experts_start
            generation = self._attach_routed_experts(generation, output.routed_experts, num_wanted)
        if output.stop_length and generation.token_ids:
            return _cut_at_stop_string(generation, output.stop_length)
        return generation

    def _attach_routed_experts(self, generation: Generation, parts: RoutedExperts, num_wanted: int) -> Generation:
        """Add the experts that the engine returned, after checking that they cover `num_wanted` tokens."""
        is_complete = count_routed_tokens(parts) == num_wanted
        if not is_complete and generation.finish_reason == "abort":  # Partial rollout samples these tokens again.
            return replace(generation, token_ids=[], log_probs=[])
        # A kernel that does not report its experts leaves zeros, and no token can have expert 0 twice.
        if not is_complete or not all(part.any() or part.shape[-1] == 1 for part in parts if len(part)):
            raise ConfigError(
                f"{self._traits.display_name} does not return this model's routed experts. Remove "
                "actor.router_replay.mode and rollout.enable_rollout_routing_replay, or set rollout.name=hf."
            )
        return replace(generation, routed_experts=tuple(map(compact_expert_ids, parts)))

    def _prepare_inputs(self, prompt_ids: Sequence[int]) -> tuple[list[int], MultiModalInputs | None]:
        """Replace the negative ids of a prompt's images by the model's image token, and collect those images."""
        processor = self._image_processor
        if not processor:
            return list(prompt_ids), None
        # The engine would mistake an image token that the model sampled for the place of an image.
        prompt_ids = [0 if token == processor.token_id else token for token in prompt_ids]
        image_keys = find_image_keys(prompt_ids)
        if not image_keys:
            return prompt_ids, None
        input_ids = [processor.token_id if token < 0 else token for token in prompt_ids]
        if self._traits.image_format == "files":
            files = list(map(processor.store.path, image_keys))
            placeholder_prompt_ids = processor.collapse_image_tokens(prompt_ids)
            return input_ids, MultiModalInputs(files=files, placeholder_prompt_ids=placeholder_prompt_ids)
        per_image = list(map(processor.pixels, image_keys))
        arrays = {name: torch.cat([outputs[name] for outputs in per_image]).numpy() for name in per_image[0]}
        return input_ids, MultiModalInputs(processor_outputs=arrays)

    async def score(self, token_ids: Sequence[int]) -> list[float]:
        check_request(token_ids, self._model_config.vocab_size, self._version, self._spec)
        return await self._call("score", list(token_ids)) or []

    async def score_top1(self, token_ids: Sequence[int]) -> list[tuple[int, float]]:
        check_request(token_ids, self._model_config.vocab_size, self._version, self._spec)
        return await self._call("score_top1", list(token_ids)) or []

    async def load_weights(self, weights: WeightStream, version: int) -> None:
        self._version = None
        if self._spec.adapter:
            await self._load_lora(self._spec.adapter, weights)
        else:
            await self._load_full_weights(weights)
        self._version = version

    async def _load_lora(self, adapter: LoraAdapter, weights: WeightStream) -> None:
        """Write the LoRA factors to a new directory, and have the engine load them from there."""
        factors = {name: tensor.to("cpu", copy=True) for name, tensor in validate_weights(weights, adapter.shapes)}
        if self._process and self._placement.tp_rank == 0:
            root = self._placement.node.scratch / "adapters"
            stale_directories = list(root.glob("*"))  # The last one stays until now, since an engine may read it again.
            directory = root / uuid.uuid4().hex
            adapter.write(factors, directory)
            await self._call("load_lora", directory)
            for stale in stale_directories:
                shutil.rmtree(stale)

    async def _load_full_weights(self, weights: WeightStream) -> None:
        """Stream the weights over IPC while the engine loads them."""
        loading = asyncio.create_task(self._call("load_weights"))
        weights = validate_weights(weights, self._weight_shapes)
        if self._to_checkpoint_names is not None:
            weights = self._to_checkpoint_names(weights)
        sending = asyncio.create_task(self._weight_sender.send(weights, self._spec.bucket_bytes, self._dtype))
        await asyncio.wait([loading])
        load_error = loading.exception()
        # An engine that fails first may never come for the stream.
        await asyncio.wait([sending], timeout=1 if load_error else None)
        sending.cancel()
        send_error = sending.exception() if sending.done() else None
        # A failed stream is the cause of the engine's error, unless it failed because the engine had died.
        if send_error and not isinstance(send_error, EngineLost):
            raise send_error
        if error := load_error or send_error:
            raise error

    async def abort_and_check_alive(self) -> bool:
        """Abort all requests, and return whether the engine's process is still alive."""
        with suppress(EngineLost):
            await self._call("abort")
            return self._process is None or self._process.is_running
        return False

    async def reset_prefix_cache(self) -> None:
        await self._call("reset_prefix_cache")

    async def wake(self) -> None:
        await self._call("wake")

    async def abort(self) -> None:
        await self._call("abort")

    async def sleep(self) -> None:
        self._version = None
        await self._call("sleep")

    async def _call(self, method: str, *arguments: Any) -> Any:
        """Call the engine from tensor-parallel rank 0. Any other rank gets None."""
        if self._process and self._placement.tp_rank == 0:
            return await self._process.call(method, *arguments)
        return None

    def close(self) -> None:
        self._weight_sender.close()
        self._rendezvous_store = None
        if self._process:
            self._process.close()
            shutil.rmtree(self._placement.node.scratch, ignore_errors=True)


def _cut_at_stop_string(generation: Generation, length: int) -> Generation:
    """End a response after `length` tokens, and drop what the engine sampled before the abort reached it."""
    routed_experts = generation.routed_experts
    if routed_experts and (num_extra_tokens := len(generation.token_ids) - length):
        routed_experts = (np.concatenate(routed_experts)[:-num_extra_tokens],)
    return replace(
        generation,
        token_ids=generation.token_ids[:length],
        log_probs=generation.log_probs[:length],
        finish_reason="stop",
        routed_experts=routed_experts,
    )
