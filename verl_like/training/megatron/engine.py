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
from verl_like.config.keys import AUTO
from verl_like.errors import ConfigError
from verl_like.models.context_parallel.sharding import Context
from verl_like.models.expert_parallel import RouterLoad
from verl_like.models.lm_head.divergence import TeacherHead
from verl_like.models.loading import NEW_HEADS
from verl_like.models.weights.dtypes import travelling_dtype
from verl_like.models.weights.files import WeightFiles
from verl_like.models.weights.names import active_parameters, weight_shapes
from verl_like.platforms import Platform
from verl_like.training.engine import Columns, EngineFacts, EngineSpec, LossFunction, Part, columns_of, or_filler
from verl_like.training.footprint import Shape, footprint
from verl_like.training.megatron import saving
from verl_like.training.megatron.architecture import set_recompute, transformer_config
from verl_like.training.megatron.groups import forget_groups, use_groups
from verl_like.training.megatron.optimizer import Optimizer
from verl_like.training.megatron.router_loss import ZLoss
from verl_like.training.megatron.stage import Row, Stage
from verl_like.training.megatron.stored import StoredWeights
from verl_like.training.megatron.weights import Weights
from verl_like.training.memory import estimated_activations
from verl_like.training.offload import Offload
from verl_like.training.saving import Saver

_FP8_TOKEN_MULTIPLE = 16


class MegatronEngine:
    def __init__(self, spec: EngineSpec, platform: Platform) -> None:
        self._platform, self._layout, self._dtype = platform, spec.layout, platform.compute_dtype(spec.dtype)
        self._skeleton = skeleton = spec.source.skeleton(spec.head)
        fused = self._uses_transformer_engine()
        saved = estimated_activations(skeleton.config, spec.layout) if spec.optim else None
        self._timeout = spec.timeout
        self._rotary = type(skeleton.model.rotary_emb)(copy.deepcopy(skeleton.config)).to(platform.device)
        self._rows: list[Row] = []
        self._teacher: TeacherHead | None = None
        with self._running():
            self._config = transformer_config(skeleton, spec.layout, self._dtype, fused)
            virtual = range(spec.layout.virtual_stages) if spec.layout.virtual_stages > 1 else [None]
            self._stages = [Stage(self._config, skeleton, spec.head, self._rows, at, fused) for at in virtual]
            for stage in self._stages:
                stage.to(platform.device).requires_grad_(bool(spec.optim))
            self._weights = Weights(self._stages, skeleton)
            self._weights.load(self._first_weights(spec, self._weights.needed()))
            self._optimizer = spec.optim and Optimizer(
                self._stages, spec.optim, spec.layout.optimizer_offload, platform
            )
            self._context = Context(parallel_state.get_context_parallel_group(), spec.layout.context_mode)
            self.facts = EngineFacts(
                footprint=footprint(spec, Shape.of(skeleton), saved, self._dtype.itemsize, platform.memory()),
                dtype=str(self._dtype).removeprefix("torch."),
                parameters=sum(parameter.numel() for parameter in skeleton.parameters()),
                active_parameters=active_parameters(skeleton),
                peak_flops=platform.peak_flops(self._dtype),
                obstacle=None,
                data_rank=parallel_state.get_data_parallel_rank(),
                answers=self._stages[-1].post_process
                and parallel_state.get_tensor_model_parallel_rank() == self._context.group.rank() == 0,
            )
        self.offloads = [Offload(platform, torch.nn.ModuleList(self._stages).parameters)]
        if self._optimizer:  # The gradients are all 0 between steps.
            self.offloads.append(Offload(platform, self._optimizer.gradients, keep_content=False))
        self.router_load = RouterLoad()
        for layer in (
            layer for stage in self._stages for layer in stage.decoder.layers if hasattr(layer.mlp, "router")
        ):
            layer.mlp.router.register_forward_hook(
                lambda _, __, routed, number=layer.layer_number: self.router_load.add(number, routed[1].sum(0))
            )
            if spec.layout.has_router_loss:
                ZLoss(layer, self._rows)

    def _first_weights(self, spec: EngineSpec, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        settings = self._layout.megatron
        if not settings.use_dist_checkpointing:
            yield from WeightFiles(spec.source, spec.head, self._skeleton).read(names)
            return
        stored = StoredWeights(Path(str(settings.dist_checkpointing_path)), self._skeleton)
        shapes = weight_shapes(self._skeleton)
        new_head = [name for name in names if name.startswith(NEW_HEADS) and name not in stored]
        yield from stored.read(name for name in names if name not in new_head)
        yield from ((name, torch.zeros(shapes[name], device="cpu")) for name in new_head)

    def _uses_transformer_engine(self) -> bool:
        settings, key = self._layout.megatron, f"{self._layout.role}.megatron"
        available = settings.transformer_engine is not False and self._platform.has_build("transformer_engine")
        if not available and (settings.fp8 or settings.transformer_engine not in (AUTO, False)):
            raise ConfigError(
                f"{key}.{'fp8' if settings.fp8 else 'transformer_engine'} needs Transformer Engine, which is off or "
                "does not import here. See scripts/install_megatron.sh."
            )
        return available

    @contextmanager
    def _running(self) -> Iterator[None]:
        with self._platform.running_megatron(), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # Torch's, about how Megatron calls it.
            use_groups(self._layout, self._timeout)
            yield

    def set_recompute(self, recompute: bool) -> None:
        set_recompute(self._config, self._layout, recompute)

    @torch.no_grad()
    def forward(self, micro_batches: list[Batch], loss: LossFunction | None = None) -> list[Columns]:
        return self._run(micro_batches, loss, backward=False)

    def forward_backward(self, micro_batches: list[Batch], loss: LossFunction) -> list[Columns]:
        return self._run(micro_batches, loss, backward=True)

    def _run(self, micro_batches: list[Batch], loss: LossFunction | None, backward: bool) -> list[Columns]:
        self.router_load.is_counting, batches = loss is not None, list(micro_batches)
        if self._layout.virtual_stages > 1:  # Its schedule takes them in rounds.
            batches += [batches[0].select([])] * (-len(batches) % self._layout.stages)
        self._rows[:] = self._lay_out(batches)
        stages = self._optimizer.wrapped if self._optimizer else self._stages

        def finish(number: int, hidden: Tensor) -> tuple[Tensor, Tensor, Columns]:
            outputs = self._stages[-1].outputs(number, hidden, self._platform, self._teacher)
            value, columns = columns_of(outputs, batches[number], loss, self._platform.device)
            return (
                hidden.new_zeros(()) if value is None else value,
                torch.zeros((), dtype=torch.int, device="cpu"),
                columns,
            )

        def advance(numbers: Iterator[int], stage: Any) -> tuple[Tensor, Callable[..., Any]]:
            number = next(numbers)
            return stage(number), partial(finish, number)

        with self._running():
            results = get_forward_backward_func()(
                forward_step_func=advance,
                data_iterator=[iter(range(len(batches))) for _ in stages],
                model=stages,
                num_microbatches=len(batches),
                seq_length=len(self._rows[0].layout.token_ids) * self._layout.context,
                micro_batch_size=1,
                forward_only=not backward,
            )
        self._rows.clear()
        return results[: len(micro_batches)]

    def _lay_out(self, batches: list[Batch]) -> list[Row]:
        platform, multiple = self._platform, self._layout.tensor * (_FP8_TOKEN_MULTIPLE if self._config.fp8 else 1)
        batches = list(map(or_filler, batches))
        layouts = [self._context.lay_out(batch, platform, platform.device, multiple) for batch in batches]
        if not self._config.variable_seq_lengths:
            longest = max(len(layout.token_ids) for layout in layouts)
            layouts = [self._context.lay_out(batch, platform, platform.device, longest) for batch in batches]
        like = torch.empty(0, dtype=self._dtype, device=platform.device)
        rotations = [self._rotary(like, layout.positions[None]) for layout in layouts]
        return [Row(*row, (cos[0], sin[0])) for *row, (cos, sin) in zip(batches, layouts, rotations, strict=True)]  # type: ignore[call-arg, arg-type]

    def step(self, lr: float) -> float:
        assert self._optimizer, "a frozen model cannot step"
        with self._running():
            return self._optimizer.step(lr)

    def learn_from(self, teacher: TeacherHead) -> None:
        self._teacher = teacher

    def weights(self, part: Part = "merged") -> Iterator[tuple[str, Tensor]]:
        return self._weights.stream()

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self._weights.load((name, tensor.to(travelling_dtype(tensor, self._dtype))) for name, tensor in weights)
        if self._optimizer:
            self._optimizer.follow_model()

    def close(self) -> None:
        forget_groups()

    def discard(self) -> None:
        if self._optimizer:
            self._optimizer.zero_grad()

    def save(self, directory: Path, saver: Saver) -> None:
        with self._running():
            saving.save(self._sharded_state(), directory / "state", saver)

    def export(self, directory: Path, saver: Saver) -> None:
        saver.write_export(self._skeleton, self.weights(), self._dtype, directory / "huggingface")

    def load(self, directory: Path) -> None:
        with self._running():
            state = saving.load(self._sharded_state(), directory / "state")
            for number, stage in enumerate(self._stages):
                stage.load_state_dict(state[f"model{number}"])
            if self._optimizer:
                self._optimizer.set_steps(state["optimizer"]["steps"])

    def _sharded_state(self) -> dict[str, Any]:
        about = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
        model = {f"model{at}": stage.sharded_state_dict(metadata=about) for at, stage in enumerate(self._stages)}
        return model | {"optimizer": self._optimizer.sharded_state(model) if self._optimizer else {}}
