"""The TrainEngine on FSDP2."""

from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from verl_like.batch import Batch
from verl_like.models.context_parallel.sharding import Context
from verl_like.models.expert_parallel import RouterLoad
from verl_like.models.lm_head.divergence import TeacherHead
from verl_like.models.lora.peft import attach, switched_off
from verl_like.models.network import Network, repeated_layers
from verl_like.models.vision.processor import has_vision
from verl_like.models.weights.dtypes import in_float32, travelling_dtype
from verl_like.models.weights.files import WeightFiles
from verl_like.models.weights.names import active_parameters, is_adapter, saved_tensors, weight_shapes
from verl_like.platforms import Platform
from verl_like.training.engine import (
    WITHOUT_ADAPTER,
    Columns,
    EngineFacts,
    EngineSpec,
    LossFunction,
    Part,
    columns_of,
    or_filler,
)
from verl_like.training.footprint import Shape, footprint
from verl_like.training.fsdp.optimizer import ShardedAdamW
from verl_like.training.fsdp.recovery import reset_iteration
from verl_like.training.fsdp.sharding import gathered, own_rows, shard
from verl_like.training.fsdp.single_rank import accumulate_directly, leave_whole
from verl_like.training.memory import measured_activations, stays_gathered
from verl_like.training.offload import Offload, local
from verl_like.training.saving import Saver
from verl_like.training.state_files import data_only


class _Base(dict[str, Tensor]):
    """This rank's shards of the weights that adapters leave alone."""


_BASES = WeakValueDictionary[tuple[Any, ...], _Base]()


class FSDPEngine:
    def __init__(self, spec: EngineSpec, platform: Platform) -> None:
        self._device, self._dtype, layout = platform.device, platform.compute_dtype(spec.dtype), spec.layout
        self._network: Any = Network(spec.source, spec.head, platform)
        self._model = self._network.model
        self._layers = [(layer, layer.forward) for layer in repeated_layers(self._model)]
        layout.check_packing(self._network.obstacle)
        files = WeightFiles(spec.source, spec.head, self._model)
        saved = measured_activations(self._network) if spec.optim else None
        parameters = sum(parameter.numel() for parameter in self._model.parameters())
        self.facts = EngineFacts(
            footprint=footprint(spec, Shape.of(self._model), saved, self._dtype.itemsize, platform.memory()),
            dtype=str(self._dtype).removeprefix("torch."),
            parameters=parameters,
            active_parameters=active_parameters(self._model),
            peak_flops=platform.peak_flops(self._dtype),
            obstacle=self._network.obstacle,
            data_rank=dist.get_rank() // layout.context,
            answers=dist.get_rank() % layout.context == 0,
        )
        if layout.context > 1:
            self._network.context = Context(
                dist.new_subgroups(layout.context, timeout=spec.timeout)[0], layout.context_mode
            )
        self.router_load = RouterLoad()
        self.router_load.watch(self._model)

        self._resident = stays_gathered(parameters, platform.memory())
        self._adapter = adapter = spec.adapter
        self._skeleton = spec.source.skeleton(spec.head) if adapter else self._model
        self._network.hollow(torch.float32 if spec.optim and not adapter else self._dtype, trains=bool(spec.optim))
        if adapter:
            attach(self._model, adapter)
        if has_vision(self._model.config) and (spec.freeze_vision_tower or not spec.source.images):
            self._model.get_encoder("image").requires_grad_(False)
        self._base, kind = _Base(), (spec.source.path, spec.head, self._dtype, layout.shards, layout.experts)
        if shares := adapter and spec.shares_base and not layout.param_offload:
            self._base = _BASES.setdefault(kind, self._base)
        self._units: list[Any] = []
        is_alone = dist.get_world_size() == 1
        if is_alone and all(parameter.dtype == self._dtype for parameter in self._model.parameters()):
            leave_whole(self._network, self._base)
        else:
            self._units = shard(self._network, layout, self._dtype, self._resident, self._base, spec.timeout)
        if is_alone:
            accumulate_directly(self._units, platform.kernels)
        base = files.read(name for name in own_rows(self._model, self._base) if not is_adapter(name))
        self._fill(adapter.with_first_weights(base) if adapter else base, self._base)
        for name, tensor in saved_tensors(self._model).items() if shares else ():
            if isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
                self._base.setdefault(name, local(tensor))
        # An export merges into the base as its files have it, not as the compute dtype rounds it. They are only mapped.
        is_rounded = self._dtype != torch.float32 and files.are_usable and bool(files.stored_dtypes & {"F32", "F16"})
        self._exact_base = list(files.read(weight_shapes(self._skeleton))) if adapter and is_rounded else None
        self._optimizer = spec.optim and ShardedAdamW(
            self._model, spec.optim, layout.ranks // layout.shards, layout.optimizer_offload, platform
        )
        self.offloads = [Offload(platform, self._model.parameters)]

    def set_recompute(self, recompute: bool) -> None:
        for layer, forward in self._layers:
            layer.forward = partial(checkpoint, forward, use_reentrant=False) if recompute else forward

    @torch.no_grad()
    def forward(self, micro_batches: list[Batch], loss: LossFunction | None = None) -> list[Columns]:
        self.router_load.is_counting = loss is not None
        results = [self._run(batch, loss)[1] for batch in micro_batches]
        self._reshard()
        return results

    def forward_backward(self, micro_batches: list[Batch], loss: LossFunction) -> list[Columns]:
        self.router_load.is_counting, results = True, []
        for number, batch in enumerate(micro_batches, 1):
            if self._units:
                last = number == len(micro_batches)
                self._network.set_requires_gradient_sync(last or not self._resident)
                self._network.set_requires_all_reduce(last)
            value, columns = self._run(batch, loss)
            value.backward()
            results.append(columns)
        self._reshard()
        return results

    def _run(self, batch: Batch, loss: LossFunction | None) -> tuple[Any, Columns]:
        with switched_off(self._model) if WITHOUT_ADAPTER in batch else nullcontext():
            return columns_of(self._network(or_filler(batch)), batch, loss, self._device)

    def _reshard(self) -> None:
        for unit in self._units:
            unit.reshard()

    def step(self, lr: float) -> float:
        assert self._optimizer, "a frozen model cannot step"
        return self._optimizer.step(lr)

    def learn_from(self, teacher: TeacherHead) -> None:
        self._network.teacher = teacher

    def weights(self, part: Part = "merged") -> Iterator[tuple[str, Tensor]]:
        base = gathered(self._model, self._dtype, lambda name: not is_adapter(name))
        if not self._adapter or part == "base":
            return base
        trained = gathered(self._model, torch.float32, self._adapter.shapes.__contains__)
        return trained if part == "adapter" else self._adapter.merged(base, dict(trained))

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self._fill((name, tensor.to(travelling_dtype(tensor, self._dtype))) for name, tensor in weights)

    def _fill(self, weights: Iterable[tuple[str, Tensor]], filled: Container[str] = ()) -> None:
        missing = own_rows(self._model, filled)
        for name, whole in weights:
            if name in missing:
                held, rows = missing.pop(name)
                held.copy_(whole[rows])
        if missing:
            raise ValueError(f"no weights came for {', '.join(missing)}")

    def close(self) -> None:
        """All that it holds goes with it."""

    def discard(self) -> None:
        if self._units:
            reset_iteration(self._network)
        self._network.zero_grad()

    def save(self, directory: Path, saver: Saver) -> None:
        with self._state() as state:
            saver.write_state(state, directory / "state")

    def export(self, directory: Path, saver: Saver) -> None:
        if not self._adapter:
            return saver.write_export(self._skeleton, self.weights(), self._dtype, directory / "huggingface")
        # In float32, since bfloat16 would round much of a small change away.
        trained = dict(self.weights("adapter"))
        base = self.weights("base") if self._exact_base is None else self._exact_base if dist.get_rank() == 0 else ()
        merged = self._adapter.merged(base, trained)
        saver.write_export(self._skeleton, in_float32(merged), torch.float32, directory / "huggingface")
        saver.write_adapter(self._adapter, iter(trained.items()), directory / "lora_adapter")

    def load(self, directory: Path) -> None:
        with self._state() as state, data_only(directory / "state"):
            dcp.load(state, checkpoint_id=directory / "state")

    @contextmanager
    def _state(self) -> Iterator[dict[str, Any]]:
        held: Any = self._optimizer.state() if self._optimizer else nullcontext({})
        with held as optimizer:
            model = {name: value.detach() for name, value in saved_tensors(self._model).items()}
            if self._adapter:  # The base never changes, and is read from its own files.
                model = {name: model[name] for name in self._adapter.shapes}
            yield {"model": model, "optimizer": optimizer}
