"""The TrainEngine on Megatron-Core."""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from verl_like.batch import Batch
from verl_like.compat.megatron import release_autograd_graphs
from verl_like.config.backends import check_megatron_settings
from verl_like.config.keys import AUTO
from verl_like.errors import ConfigError
from verl_like.models.context_parallel.sharding import ContextParallel
from verl_like.models.expert_parallel import RouterLoad
from verl_like.models.lm_head.divergence import TeacherHead
from verl_like.models.loading import VALUE_HEAD_PREFIXES
from verl_like.models.weights.dtypes import transfer_dtype
from verl_like.models.weights.files import WeightFiles
from verl_like.models.weights.names import count_active_parameters, weight_shapes
from verl_like.platforms import Platform
from verl_like.platforms.precision import dtype_name
from verl_like.training.checkpoint_writer import CheckpointWriter
from verl_like.training.engine import (
    DEFAULT_FORWARD,
    HF_MODEL_DIR,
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
from verl_like.training.loss_scaling import LossScaler
from verl_like.training.megatron.checkpoint_reader import MegatronCheckpointReader
from verl_like.training.megatron.checkpointing import load_sharded_state, save_sharded_state
from verl_like.training.megatron.export import collect_export_shards
from verl_like.training.megatron.fusions import enable_fusions
from verl_like.training.megatron.hf_layout import get_text_decoder
from verl_like.training.megatron.layers.router import hook_routers, upload_routed_experts
from verl_like.training.megatron.micro_batches import MicroBatchTable, PackedMicroBatch
from verl_like.training.megatron.optimizer import DistributedAdamW
from verl_like.training.megatron.process_groups import activate_process_groups, drop_process_groups
from verl_like.training.megatron.stage import PipelineStage
from verl_like.training.megatron.transformer_config import build_transformer_config, set_activation_recomputation
from verl_like.training.megatron.weight_bridge import WeightBridge
from verl_like.training.memory import estimate_activations
from verl_like.training.offload import Offload

_FP8_TOKEN_MULTIPLE = 16


class MegatronEngine:
    """A TrainEngine with tensor, pipeline, context and expert parallelism, and Megatron's distributed optimizer."""

    def __init__(self, spec: TrainEngineSpec, platform: Platform) -> None:
        check_megatron_settings(spec.parallel.role, spec.dtype, spec.optim)
        self._platform = platform
        self._parallel = spec.parallel
        self._timeout = spec.timeout
        self._reads_routed_experts = spec.routed_experts != "ignore"
        self._dtype = platform.compute_dtype(spec.dtype)
        self._skeleton = skeleton = spec.source.build_skeleton(spec.head)
        use_te = self._should_use_transformer_engine()
        self._text_config = skeleton.config.get_text_config()
        rotary_class = type(get_text_decoder(skeleton).rotary_emb)
        self._rotary_embedding = rotary_class(copy.deepcopy(self._text_config)).to(platform.device)
        self._micro_batch_table = MicroBatchTable()
        self._teacher_head: TeacherHead | None = None
        with self._megatron_context():
            self._config = build_transformer_config(skeleton, self._parallel, self._dtype, use_te)
            overridden = set(self._parallel.megatron.override_transformer_config)
            enable_fusions(self._config, platform, overridden=overridden, use_te=use_te, trainable=bool(spec.optim))
            self._stages = self._build_stages(spec, use_te)
            self._bridge = WeightBridge(self._stages, skeleton)
            self._bridge.load(self._read_initial_weights(spec, self._bridge.required_names()))
            self._optimizer = spec.optim and DistributedAdamW(
                self._stages, spec.optim, self._parallel.optimizer_offload, platform
            )
            self._context = ContextParallel(parallel_state.get_context_parallel_group(), self._parallel.cp_mode)
            self.info = self._build_info(spec)
        if self._optimizer:  # The gradients are all 0 between steps.
            ddp = self._optimizer.ddp
            self.offloads = [Offload(platform, ddp.parameters), Offload(platform, ddp.grad_buffers, keep_content=False)]
        else:
            self.offloads = [Offload(platform, torch.nn.ModuleList(self._stages).parameters)]
        self.router_load = RouterLoad()
        self.loss_scaler: LossScaler | None = None
        hook_routers(self._stages, spec, self._micro_batch_table, self.router_load)

    def _should_use_transformer_engine(self) -> bool:
        settings = self._parallel.megatron
        available = settings.transformer_engine is not False and self._platform.has_build("transformer_engine")
        if not available and (settings.fp8 or settings.transformer_engine not in (AUTO, False)):
            key = "fp8" if settings.fp8 else "transformer_engine"
            raise ConfigError(
                f"{self._parallel.role}.megatron.{key} needs Transformer Engine, which is off or does not import here. "
                "See scripts/install_megatron.sh."
            )
        return available

    def _build_stages(self, spec: TrainEngineSpec, use_te: bool) -> list[PipelineStage]:
        """Build this rank's model chunks: one for each virtual pipeline stage."""
        vp_stages = range(self._parallel.vpp) if self._parallel.vpp > 1 else [None]
        stages = [
            PipelineStage(
                self._config, self._skeleton, self._micro_batch_table, head=spec.head, vp_stage=vp_stage, use_te=use_te
            )
            for vp_stage in vp_stages
        ]
        for stage in stages:
            stage.to(self._platform.device).requires_grad_(bool(spec.optim))
        return stages

    def _read_initial_weights(self, spec: TrainEngineSpec, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield the named weights from the Hugging Face files, or from `dist_checkpointing_path` if that is in use."""
        settings = self._parallel.megatron
        if not settings.use_dist_checkpointing:
            yield from WeightFiles(spec.source, spec.head, self._skeleton).read(names)
            return
        reader = MegatronCheckpointReader(Path(str(settings.dist_checkpointing_path)), self._skeleton)
        shapes = weight_shapes(self._skeleton)
        new_head = [name for name in names if name.startswith(VALUE_HEAD_PREFIXES) and name not in reader]
        yield from reader.read(name for name in names if name not in new_head)
        yield from ((name, torch.zeros(shapes[name], device="cpu")) for name in new_head)

    def _build_info(self, spec: TrainEngineSpec) -> EngineInfo:
        skeleton, platform = self._skeleton, self._platform
        activations = estimate_activations(self._text_config, self._parallel) if spec.optim else None
        tp_rank, cp_rank = parallel_state.get_tensor_model_parallel_rank(), self._context.group.rank()
        return EngineInfo(
            footprint=estimate_footprint(
                spec, ModelSize.from_model(skeleton), activations, self._dtype.itemsize, platform.memory()
            ),
            dtype=dtype_name(self._dtype),
            parameters=sum(parameter.numel() for parameter in skeleton.parameters()),
            active_parameters=count_active_parameters(skeleton),
            peak_flops=platform.peak_flops(self._dtype),
            packing_unsupported_reason=None,
            dp_rank=parallel_state.get_data_parallel_rank(),
            is_output_rank=self._stages[-1].post_process and tp_rank == cp_rank == 0,
        )

    @contextmanager
    def _megatron_context(self) -> Iterator[None]:
        """Surround a call into Megatron with the platform's patches and this role's process groups."""
        with self._platform.running_megatron(), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # Torch's, about how Megatron calls it.
            activate_process_groups(self._parallel, self._timeout)
            yield

    def _wait_for_params(self) -> None:
        if self._optimizer:
            self._optimizer.ddp.wait_for_params()

    def set_recompute(self, num_layers: int) -> None:
        set_activation_recomputation(self._config, self._parallel, num_layers)

    @torch.no_grad()
    def forward(
        self, micro_batches: list[Batch], loss: LossFunction | None = None, options: ForwardOptions = DEFAULT_FORWARD
    ) -> list[Columns]:
        return self._run_schedule(micro_batches, loss, forward_only=True, return_hidden=options.return_hidden)

    def forward_backward(self, micro_batches: list[Batch], loss: LossFunction) -> list[Columns]:
        assert self._optimizer, "a frozen model has no gradient"
        with self._megatron_context(), self._optimizer.ddp.accumulating_grads():
            return self._run_schedule(micro_batches, loss, forward_only=False)

    def _run_schedule(
        self, micro_batches: list[Batch], loss: LossFunction | None, *, forward_only: bool, return_hidden: bool = False
    ) -> list[Columns]:
        """Run Megatron's pipeline schedule (1F1B, or interleaved 1F1B). Only the last stage has results."""
        self.router_load.set_counting(loss is not None)
        batches = list(micro_batches)
        if self._parallel.vpp > 1:  # The interleaved schedule needs a multiple of pp micro-batches.
            batches += [batches[0].select([])] * (-len(batches) % self._parallel.pp)
        packed_batches = self._pack(batches)
        model_chunks = self._optimizer.ddp.modules if self._optimizer else self._stages

        def loss_func(index: int, hidden: Tensor) -> tuple[Tensor, Tensor, Columns]:
            self._wait_for_params()  # The head reads its weight, and does not call the module that would wait.
            outputs = self._stages[-1].run_head(
                index, hidden, self._platform, teacher_head=self._teacher_head, return_hidden=return_hidden
            )
            if self._parallel.pp == 1:  # Otherwise the stage with the loss has not seen every router.
                outputs |= self._stages[-1].compute_routing_mismatch(index)
            value, columns = apply_loss(outputs, batches[index], loss, self._platform.device)
            num_tokens = torch.zeros((), dtype=torch.int, device="cpu")  # Unused: the loss is already normalized.
            return hidden.new_zeros(()) if value is None else value, num_tokens, columns

        def forward_step(indices: Iterator[int], stage: Any) -> tuple[Tensor, Callable[..., Any]]:
            index = next(indices)
            return stage(index), partial(loss_func, index)

        with self._micro_batch_table.use(packed_batches), self._megatron_context():
            results = get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=[iter(range(len(batches))) for _ in model_chunks],
                model=model_chunks,
                num_microbatches=len(batches),
                seq_length=len(packed_batches[0].packed.token_ids) * self._parallel.cp,
                micro_batch_size=1,
                forward_only=forward_only,
            )
        return results[: len(micro_batches)]

    def _pack(self, batches: list[Batch]) -> list[PackedMicroBatch]:
        """Pack each micro-batch into one sequence, padded as sequence parallelism, FP8 and the schedule require."""
        platform, role = self._platform, self._parallel.role
        multiple = self._parallel.tp * (_FP8_TOKEN_MULTIPLE if self._config.fp8 else 1)
        batches = [dummy_if_empty(batch) for batch in batches]
        packings = [self._context.pack_and_shard(batch, platform, platform.device, multiple) for batch in batches]
        if not self._config.variable_seq_lengths:
            longest = max(len(packed.token_ids) for packed in packings)
            packings = [self._context.pack_and_shard(batch, platform, platform.device, longest) for batch in batches]
        like = torch.empty(0, dtype=self._dtype, device=platform.device)  # RoPE takes its dtype and device from this.
        micro_batches = []
        for batch, packed in zip(batches, packings, strict=True):
            if packed.may_have_images:
                raise ConfigError(f"Megatron trains on text alone, and a sample has images. Set {role}.strategy=fsdp.")
            cos, sin = self._rotary_embedding(like, packed.positions[None])
            if cos.shape[-1] == len(self._rotary_embedding.inv_freq):  # gpt-oss gives each angle only once.
                cos, sin = cos.tile(2), sin.tile(2)
            experts = upload_routed_experts(packed, self._config) if self._reads_routed_experts else None
            micro_batches.append(PackedMicroBatch(batch, packed, cos[0], sin[0], platform.kernels, experts))
        return micro_batches

    def step(self, lr: float) -> float:
        assert self._optimizer, "a frozen model cannot step"
        with self._megatron_context():
            return self._optimizer.step(lr)

    def set_teacher_head(self, head: TeacherHead) -> None:
        self._teacher_head = head

    def weights(self, part: WeightsPart = "merged") -> Iterator[tuple[str, Tensor]]:
        self._wait_for_params()
        return self._bridge.all_gather_weights()

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self._wait_for_params()
        self._bridge.load((name, tensor.to(transfer_dtype(tensor, self._dtype))) for name, tensor in weights)
        if self._optimizer:
            self._optimizer.reload_model_params()

    def reset_after_error(self, has_caught_up: bool = False) -> None:
        if self._optimizer:
            with self._megatron_context():
                self._optimizer.zero_grad(has_caught_up)

    def save(self, directory: Path, writer: CheckpointWriter) -> None:
        with self._megatron_context():
            save_sharded_state(self._sharded_state_dict(), directory / TRAINING_STATE_DIR, writer)

    def export(self, directory: Path, writer: CheckpointWriter) -> None:
        self._wait_for_params()
        with self._megatron_context():
            shards = collect_export_shards(self._bridge, self._text_config)
        writer.write_export(self._skeleton, shards, self._dtype, directory / HF_MODEL_DIR)

    def load(self, directory: Path) -> None:
        with self._megatron_context():
            state = load_sharded_state(self._sharded_state_dict(), directory / TRAINING_STATE_DIR)
            for index, stage in enumerate(self._stages):
                stage.load_state_dict(state[f"model{index}"])
            if self._optimizer:
                self._optimizer.set_steps(state["optimizer"]["steps"])

    def _sharded_state_dict(self) -> dict[str, Any]:
        self._wait_for_params()
        metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
        model_state = {
            f"model{index}": stage.sharded_state_dict(metadata=metadata) for index, stage in enumerate(self._stages)
        }
        optimizer_state = self._optimizer.sharded_state_dict(model_state) if self._optimizer else {}
        return model_state | {"optimizer": optimizer_state} | self._bridge.sharded_vision_weights()

    def close(self) -> None:
        for stage in self._stages:
            release_autograd_graphs(stage)
        drop_process_groups()
