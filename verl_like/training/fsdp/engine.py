"""The TrainEngine on FSDP2."""

from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from verl_like.batch import Batch
from verl_like.compat.torch import reset_fsdp_iteration
from verl_like.config.keys import AUTO
from verl_like.models.context_parallel.sharding import ContextParallel
from verl_like.models.expert_parallel import RouterLoad
from verl_like.models.lm_head.divergence import TeacherHead
from verl_like.models.lora.peft import disable_lora_adapter
from verl_like.models.vision.processor import has_vision
from verl_like.models.weights.dtypes import transfer_dtype
from verl_like.models.weights.files import WeightFiles
from verl_like.models.weights.names import count_active_parameters, is_lora_weight, unique_state_dict
from verl_like.models.wrapper import HFModelWrapper
from verl_like.platforms import Platform
from verl_like.platforms.precision import dtype_name
from verl_like.training.checkpoint_writer import CheckpointWriter
from verl_like.training.dcp_reader import DcpReader, weights_only_loading
from verl_like.training.engine import (
    DEFAULT_FORWARD,
    HF_MODEL_DIR,
    LORA_ADAPTER_DIR,
    TRAINING_STATE_DIR,
    Columns,
    EngineInfo,
    ForwardOptions,
    LossFunction,
    TrainEngineSpec,
    WeightsPart,
    apply_loss,
    dummy_if_empty,
)
from verl_like.training.footprint import ModelSize, estimate_footprint
from verl_like.training.fsdp.export import collect_export_shards
from verl_like.training.fsdp.initial_adapter import InitialAdapter
from verl_like.training.fsdp.layers import DecoderLayers, Probe, build_probe_batch
from verl_like.training.fsdp.lora_base import LoraBase
from verl_like.training.fsdp.optimizer import ShardedOptimizer
from verl_like.training.fsdp.sharding import all_gather_weights, apply_fsdp, find_local_shards
from verl_like.training.fsdp.single_rank import bypass_reduce_scatter, materialize_unsharded
from verl_like.training.loss_scaling import Backward, LossScaler
from verl_like.training.memory import can_stay_unsharded, measure_activations
from verl_like.training.offload import Offload


class FSDPEngine:
    """A TrainEngine that runs a Transformers model under FSDP2 or HSDP, with context and expert parallelism."""

    def __init__(self, spec: TrainEngineSpec, platform: Platform) -> None:
        self._dims = parallel = spec.parallel
        self._platform, self._device = platform, platform.device
        self._dtype = platform.compute_dtype(spec.dtype)
        self._adapter = spec.adapter
        self._wrapper: Any = HFModelWrapper(spec.source, spec.head, platform, spec.longest_sequence)
        if spec.routed_experts != "ignore":
            self._wrapper.enable_router_replay(only_compares=spec.routed_experts == "compare")
        self._model = self._wrapper.model
        self._layers = DecoderLayers(self._model, platform)
        parallel.check_packing(self._wrapper.packing_unsupported_reason)
        files = WeightFiles(spec.source, spec.head, self._model)
        self.info = self._build_info(spec, platform)
        self.router_load = RouterLoad()
        self.router_load.register_hooks(self._model)
        # The model as it is exported, which has no LoRA modules.
        self._skeleton = spec.source.build_skeleton(spec.head) if self._adapter else self._model
        self._stays_unsharded = can_stay_unsharded(self.info.parameters, platform.memory())

        self._lora_base = self._prepare_meta_model(spec)
        shared = self._lora_base.shared if self._lora_base else {}
        self._fsdp_modules = self._parallelize(spec, platform, shared)
        self._load_initial_weights(files, skip=shared)
        self._initial_adapter: InitialAdapter | None = None  # A new adapter starts as no change to the base.
        if self._adapter and self._adapter.initial_weights_file:
            self._initial_adapter = InitialAdapter(self._model, self._adapter.shapes)

        compiles = platform.compiles_layers if spec.use_torch_compile == AUTO else spec.use_torch_compile
        if compiles and self._wrapper.uses_packing:
            self._compile_layers(spec, platform)  # Before context parallelism, so that the check has no collective.
        if parallel.cp > 1:
            cp_group, _ = dist.new_subgroups(parallel.cp, timeout=spec.timeout)
            self._wrapper.set_context_parallel(ContextParallel(cp_group, parallel.cp_mode))

        self._optimizer = spec.optim and ShardedOptimizer(self._model, spec.optim, parallel, platform, self._dtype)
        scales_loss = spec.optim and self._dtype == torch.float16
        self.loss_scaler = LossScaler(self._model, self._device) if scales_loss else None
        self.offloads = [Offload(platform, self._model.parameters)]

    def _build_info(self, spec: TrainEngineSpec, platform: Platform) -> EngineInfo:
        """Describe the model. Activations are measured, so this must run while it still has its dummy weights."""
        activations = measure_activations(self._wrapper) if spec.optim else None
        dp_rank, cp_rank = divmod(dist.get_rank(), spec.parallel.cp)
        size = ModelSize.from_model(self._model)
        footprint = estimate_footprint(spec, size, activations, self._dtype.itemsize, platform.memory())
        if not self._wrapper.uses_packing:  # Padded batches have whole logits, which a frozen model's estimate omits.
            footprint = replace(footprint, micro_batch_scale=1)
        return EngineInfo(
            footprint=footprint,
            dtype=dtype_name(self._dtype),
            parameters=sum(parameter.numel() for parameter in self._model.parameters()),
            active_parameters=count_active_parameters(self._model),
            peak_flops=platform.peak_flops(self._dtype),
            packing_unsupported_reason=self._wrapper.packing_unsupported_reason,
            dp_rank=dp_rank,
            is_output_rank=cp_rank == 0,
        )

    def _prepare_meta_model(self, spec: TrainEngineSpec) -> LoraBase | None:
        """Swap the dummy weights for meta tensors, add the LoRA modules, and freeze what does not train."""
        needs_master_weights = spec.optim and not self._adapter
        self._wrapper.init_empty_weights(
            torch.float32 if needs_master_weights else self._dtype, trainable=bool(spec.optim)
        )
        self._wrapper.cast_matrix_buffers(self._dtype)
        lora_base = LoraBase(self._model, spec, self._dtype, self._device) if self._adapter else None
        if has_vision(self._model.config) and (spec.freeze_vision_tower or not spec.source.images):
            self._model.get_encoder("image").requires_grad_(False)
        return lora_base

    def _parallelize(self, spec: TrainEngineSpec, platform: Platform, shared: Mapping[str, Tensor]) -> list[Any]:
        """Shard the meta model and allocate this rank's shards. Return the FSDP modules, if any are needed."""
        is_single_rank = dist.get_world_size() == 1
        # Only where it saves a copy: shared memory has no huge pages, and offloading cannot free it.
        has_readers = spec.has_remote_reader or spec.parallel.dp_shard > 1
        in_shared_memory = platform.is_cpu and has_readers and not spec.parallel.param_offload
        if is_single_rank and all(parameter.dtype == self._dtype for parameter in self._model.parameters()):
            materialize_unsharded(self._wrapper, shared, in_shared_memory=in_shared_memory)
            return []
        fsdp_modules = apply_fsdp(
            self._wrapper,
            spec.parallel,
            param_dtype=self._dtype,
            stay_unsharded=self._stays_unsharded,
            shared_base_params=shared,
            in_shared_memory=in_shared_memory,
            timeout=spec.timeout,
        )
        if is_single_rank:
            bypass_reduce_scatter(fsdp_modules, platform.kernels)
        return fsdp_modules

    def _load_initial_weights(self, files: WeightFiles, skip: Container[str]) -> None:
        weights = files.read(name for name in find_local_shards(self._model, skip) if not is_lora_weight(name))
        self._copy_into_shards(self._adapter.add_initial_weights(weights) if self._adapter else weights, skip)
        if self._lora_base:
            self._lora_base.finish_loading(files)

    def _compile_layers(self, spec: TrainEngineSpec, platform: Platform) -> None:
        probe = build_probe_batch(platform)
        choices = [False, True] if spec.gradient_checkpointing == AUTO else [bool(spec.gradient_checkpointing)]
        probes = [Probe(partial(self.forward, [probe]), recompute_choices=choices)]
        if self._adapter:
            probes.append(
                Probe(partial(self.forward, [probe], None, ForwardOptions(part="base")), recompute_choices=[])
            )
        self._layers.compile(probes)

    def set_recompute(self, num_layers: int) -> None:
        self._layers.set_recompute(num_layers)

    @torch.no_grad()
    def forward(
        self, micro_batches: list[Batch], loss: LossFunction | None = None, options: ForwardOptions = DEFAULT_FORWARD
    ) -> list[Columns]:
        self.router_load.set_counting(loss is not None)
        with self._computing_with(options.part), self._platform.computing_in(self._dtype):
            results = [self._forward_micro_batch(batch, loss, options)[1] for batch in micro_batches]
            self._reshard()
        return results

    def _computing_with(self, part: WeightsPart) -> AbstractContextManager[None]:
        if part == "initial" and self._initial_adapter:
            return self._initial_adapter.swapped_in()
        return nullcontext() if part == "merged" else disable_lora_adapter(self._model)

    def forward_backward(self, micro_batches: list[Batch], loss: LossFunction) -> list[Columns]:
        self.router_load.set_counting(True)
        run = partial(self._accumulate_gradients, micro_batches, loss)
        with self._platform.computing_in(self._dtype):
            return self.loss_scaler.run(run) if self.loss_scaler else run(Tensor.backward)

    def _accumulate_gradients(
        self, micro_batches: list[Batch], loss: LossFunction, backward: Backward
    ) -> list[Columns]:
        results = []
        for index, batch in enumerate(micro_batches):
            if self._fsdp_modules:
                # Gradient accumulation. The reduce-scatter waits for the last micro-batch only if there is room for
                # unsharded gradients. HSDP's all-reduce between the replicas always waits for it.
                is_last = index == len(micro_batches) - 1
                self._wrapper.set_requires_gradient_sync(is_last or not self._stays_unsharded)
                self._wrapper.set_requires_all_reduce(is_last)
            value, columns = self._forward_micro_batch(batch, loss)
            backward(value)
            results.append(columns)
        self.router_load.set_counting(False)  # An overflow may repeat these micro-batches.
        self._reshard()
        return results

    def _forward_micro_batch(
        self, batch: Batch, loss: LossFunction | None, options: ForwardOptions = DEFAULT_FORWARD
    ) -> tuple[Any, Columns]:
        outputs = self._wrapper(dummy_if_empty(batch), return_hidden=options.return_hidden)
        return apply_loss(outputs, batch, loss, self._device)

    def _reshard(self) -> None:
        for module in self._fsdp_modules:
            module.reshard()

    def step(self, lr: float) -> float:
        assert self._optimizer, "a frozen model cannot step"
        return self._optimizer.step(lr)

    def set_teacher_head(self, head: TeacherHead) -> None:
        self._wrapper.set_teacher_head(head)

    def weights(self, part: WeightsPart = "merged") -> Iterator[tuple[str, Tensor]]:
        if not (self._adapter and self._lora_base):
            return all_gather_weights(self._model, self._dtype, include=lambda _: True)
        base = self._lora_base.gather()
        if part == "base" or (part == "initial" and not self._initial_adapter):
            return base
        trained = all_gather_weights(self._model, torch.float32, include=self._adapter.shapes.__contains__)
        if part == "initial":
            with self._computing_with(part):  # Cloned, since a single rank yields the parameters themselves.
                return self._adapter.merge_into(base, {name: tensor.clone() for name, tensor in trained})
        return trained if part == "adapter" else self._adapter.merge_into(base, dict(trained))

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self._copy_into_shards((name, tensor.to(transfer_dtype(tensor, self._dtype))) for name, tensor in weights)

    def _copy_into_shards(self, weights: Iterable[tuple[str, Tensor]], skip: Container[str] = ()) -> None:
        """Copy this rank's rows of each full weight into the model. Every weight not in `skip` must arrive."""
        missing = find_local_shards(self._model, skip)
        for name, full in self._lora_base.quantize(weights) if self._lora_base else weights:
            if name in missing:
                shard, rows = missing.pop(name)
                shard.copy_(full[rows])
        if missing:
            raise ValueError(f"no weights came for {', '.join(missing)}")

    def reset_after_error(self, has_caught_up: bool = False) -> None:
        if self._fsdp_modules:
            reset_fsdp_iteration(self._wrapper)
        self._wrapper.zero_grad()

    def save(self, directory: Path, writer: CheckpointWriter) -> None:
        with self._state_dict() as state:
            writer.write_state(state, directory / TRAINING_STATE_DIR)

    def export(self, directory: Path, writer: CheckpointWriter) -> None:
        if not (self._adapter and self._lora_base):
            shards = collect_export_shards(self._model, self._dtype, self._dims)
            writer.write_export(self._skeleton, shards, self._dtype, directory / HF_MODEL_DIR)
            return
        trained = {name: writer.stage(tensor) for name, tensor in self.weights("adapter")}
        merged = self._lora_base.collect_for_export(self._adapter, trained)
        # In float32, since bfloat16 would round away much of a small update.
        writer.write_export(self._skeleton, merged, torch.float32, directory / HF_MODEL_DIR)
        writer.write_adapter(self._adapter, trained, directory / LORA_ADAPTER_DIR)

    def load(self, directory: Path) -> None:
        saved_keys = DcpReader(directory / TRAINING_STATE_DIR).shapes
        if self._optimizer:
            self._optimizer.check_can_load(directory, saved_keys)
        with self._state_dict() as state, weights_only_loading(directory / TRAINING_STATE_DIR):
            if "loss_scale" not in saved_keys:  # It was trained in another dtype.
                state.pop("loss_scale", None)
            dcp.load(state, checkpoint_id=directory / TRAINING_STATE_DIR)

    @contextmanager
    def _state_dict(self) -> Iterator[dict[str, Any]]:
        """Yield the sharded model and optimizer state, to save or to fill in place."""
        optimizer_context: Any = self._optimizer.state() if self._optimizer else nullcontext({})
        with optimizer_context as optimizer_state:
            model_state = {name: value.detach() for name, value in unique_state_dict(self._model).items()}
            if self._adapter:  # The base never changes, and is read from its own files.
                model_state = {name: model_state[name] for name in self._adapter.shapes}
            scaler_state = {"loss_scale": self.loss_scaler.state} if self.loss_scaler else {}
            yield {"model": model_state, "optimizer": optimizer_state, **scaler_state}

    def close(self) -> None:
        pass  # All that this engine holds is freed with it.
