"""ModelWorker: a training engine on one rank of a pool."""

import gc
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from verl_like.batch import Batch
from verl_like.cluster import broadcast, split_by_tokens
from verl_like.errors import OutOfMemory, UserError, WorkerLost, describe_error
from verl_like.models.lm_head.divergence import TeacherHead, TopK
from verl_like.models.packing import count_computed_tokens
from verl_like.models.weights.names import weight_shapes
from verl_like.parallel.collective_log import collective_log
from verl_like.platforms import Platform
from verl_like.platforms.transfer import download
from verl_like.roles.by_reference import hidden_by_reference, load_routed_experts
from verl_like.training.checkpoint_writer import CheckpointWriter, Outcome
from verl_like.training.engine import (
    DEFAULT_FORWARD,
    Columns,
    EngineInfo,
    ForwardOptions,
    LossFunction,
    TrainEngine,
    TrainEngineSpec,
    WeightsPart,
)

COMPUTED_TOKENS = "computed_tokens"
"""A per-sequence column that comes with a loss's own. Its sum is the number of tokens that the forward passes ran."""


class ModelWorker:
    """One rank of a Model. It exposes a TrainEngine through dispatch methods, as verl's TrainingWorker does."""

    def __init__(self, platform: Platform, spec: TrainEngineSpec) -> None:
        self._platform, self.spec = platform, spec
        self.engine: TrainEngine
        if spec.parallel.backend == "megatron":  # Imported here, since the controller needs no backend.
            with warnings.catch_warnings(action="ignore"):  # One for each optional package that it lacks.
                platform.load_build("megatron")
                from verl_like.training.megatron.engine import MegatronEngine

                self.engine = MegatronEngine(spec, platform)
        else:
            from verl_like.training.fsdp import FSDPEngine

            self.engine = FSDPEngine(spec, platform)
        trained_lm = spec.source if spec.optim and spec.head == "lm" else None
        self._checkpoint_writer = CheckpointWriter(platform, trained_lm)
        self._before_pass: tuple[dict[int, Tensor], Tensor | None] = {}, None
        self._saving: Future[Outcome]

    @broadcast
    def info(self) -> EngineInfo:
        """The model's size and memory use, and this rank's place in the parallel layout."""
        return self.engine.info

    @broadcast
    def set_recompute(self, num_layers: int) -> None:
        """Recompute the activations of this many decoder layers."""
        self.engine.set_recompute(num_layers)

    @split_by_tokens
    def forward(
        self, micro_batches: list[Batch], loss: LossFunction | None = None, options: ForwardOptions = DEFAULT_FORWARD
    ) -> list[Columns]:
        """Each micro-batch's outputs, or the metrics of `loss`, with no gradient."""
        return self._run(self.engine.forward, micro_batches, loss, options)

    @split_by_tokens
    def forward_backward(self, micro_batches: list[Batch], loss: LossFunction) -> list[Columns]:
        """Accumulate the gradient of `loss` over the micro-batches, and return each one's metrics."""
        return self._run(self.engine.forward_backward, micro_batches, loss)

    def _run(
        self, run: Callable[..., list[Columns]], micro_batches: list[Batch], loss: LossFunction | None, *options: Any
    ) -> list[Columns]:
        """Run a pass of the engine, and only then wait for the device, to fetch every micro-batch's columns at once."""
        reads_experts = self.spec.routed_experts != "ignore"
        reports = load_routed_experts(micro_batches) if reads_experts else [{}] * len(micro_batches)
        scaler = self.engine.loss_scaler
        self._before_pass = self.engine.router_load.snapshot(), scaler.state.clone() if scaler else None
        try:
            with collective_log.recording():
                results = run(micro_batches, loss, *options)
            if loss and self.engine.info.is_output_rank:
                results = list(map(self._with_computed_tokens, results, micro_batches))
            fetched = iter(download([column for columns in results for column in columns.values()]))
            results = [{name: next(fetched) for name in columns} for columns in results]
            is_output_rank = self.engine.info.is_output_rank
            return [
                hidden_by_reference(columns, batch, is_output_rank) | report
                for columns, batch, report in zip(results, micro_batches, reports, strict=False)
            ]
        except Exception as error:
            # Once another rank has run out, this one may have computed on zeros, and so failed in any way.
            if not (collective_log.is_stopped or self._is_out_of_memory(error)):
                raise
            cause = describe_error(error).splitlines()[0]
        raise OutOfMemory(cause)  # Only now: the first error's frames hold the activations.

    def _is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError | RuntimeError) and self._platform.is_out_of_memory(error)

    @broadcast
    def undo_pass(self) -> None:
        """Drop all that a pass did before some rank ran out of memory in it, and with it any gradient."""
        gc.collect()  # Megatron's schedule holds contexts open, such as `no_sync`, until its frames are freed.
        self.engine.reset_after_error(has_caught_up=True)
        router_load, loss_scale = self._before_pass
        self.engine.router_load.restore(router_load)
        if self.engine.loss_scaler and loss_scale is not None:
            self.engine.loss_scaler.state.copy_(loss_scale)
        self._platform.release_memory()

    def _with_computed_tokens(self, columns: Columns, batch: Batch) -> Columns:
        counts = torch.zeros_like(batch.lengths)
        counts[:1] = count_computed_tokens(batch, uses_packing=not self.engine.info.packing_unsupported_reason)
        return columns | {COMPUTED_TOKENS: counts}

    @broadcast
    def step(self, lr: float) -> tuple[float, int, dict[int, Tensor]]:
        """Take an optimizer step. Returns the gradient norm, this rank's peak bytes, and each MoE layer's load."""
        try:
            grad_norm = self.engine.step(lr)
        except Exception as error:
            if not self._is_out_of_memory(error):
                raise
            role = self.spec.parallel.role
            raise WorkerLost(
                f"The {role} ran out of memory in its optimizer step, which may have changed some of the weights. Set "
                f"{role}.optimizer_offload=true, or see `verl-like plan`. ({describe_error(error).splitlines()[0]})"
            ) from None
        return grad_norm, self._platform.peak_memory(), self.engine.router_load.take()

    @broadcast
    def take_loss_scale_metrics(self) -> dict[str, float]:
        """Float16's loss scale, and the retries that overflows have caused since the last call."""
        return self.engine.loss_scaler.take_metrics() if self.engine.loss_scaler else {}

    def weights(self, part: WeightsPart = "merged") -> Iterator[tuple[str, Tensor]]:
        """Gather and yield each whole tensor under its Hugging Face name. Every rank must consume the stream."""
        with self.engine.offloads[0].on_device():
            yield from self.engine.weights(part)

    @broadcast
    def release_cache(self) -> None:
        """Give the allocator's unused blocks back to the device, where another process can have them."""
        self._platform.release_memory()

    @broadcast
    def copy_weights_from(self, source: "ModelWorker", part: WeightsPart) -> None:
        """Overwrite the weights with those of a colocated worker."""
        own, other = self.spec, source.spec
        if (own.source, own.head) != (other.source, other.head):
            _check_has_weights_for(own, other)
        self.engine.load_weights(source.weights(part))

    @broadcast
    def copy_teacher_head(self, teacher: "ModelWorker", beta: float, top_k: TopK | None) -> None:
        """Take a copy of a colocated teacher's LM head, for full-vocabulary distillation."""
        skeleton, dtype = teacher.spec.source.build_skeleton(), self._platform.compute_dtype(self.spec.dtype)
        self.engine.set_teacher_head(TeacherHead.from_weights(teacher.weights("base"), skeleton, dtype, beta, top_k))

    @broadcast
    def save(self, directory: Path) -> None:
        """Start writing the state that resuming needs, and the Hugging Face model. `end_of_save` tells the end."""
        self.engine.save(directory, self._checkpoint_writer)
        self.engine.export(directory, self._checkpoint_writer)
        self._saving = self._checkpoint_writer.finish(with_digests=True)

    @broadcast
    def export(self, directory: Path) -> None:
        """Start writing the Hugging Face model alone."""
        self.engine.export(directory, self._checkpoint_writer)
        self._saving = self._checkpoint_writer.finish(with_digests=False)

    def end_of_save(self) -> Future[Outcome]:
        """A future that is done when this rank's part of the last save or export is."""
        return self._saving

    def map_files(self, function: Callable[[Any], Any], items: list[Any]) -> Future[Outcome]:
        """Start this rank's share of some work on files, such as copying an export."""
        return self._checkpoint_writer.map_share(function, items)

    @broadcast
    def load(self, directory: Path) -> None:
        """Restore the weights and optimizer from a checkpoint."""
        self.engine.load(directory)

    def acquire_device(self) -> None:
        """Load offloaded state back to the device."""
        for offload in self.engine.offloads:
            offload.to_device()

    def release_device(self) -> None:
        """Offload to the CPU under `param_offload`, and free the allocator's cache."""
        if self.spec.parallel.param_offload:
            for offload in self.engine.offloads:
                offload.to_host()
        self._platform.release_memory()

    @broadcast
    def reset_after_error(self) -> None:
        """Reset the engine after a pass that raised halfway, dropping any gradient."""
        self.engine.reset_after_error()

    def close(self) -> None:
        """Stop the checkpoint writer and the engine."""
        self._checkpoint_writer.close()
        self.engine.close()


def _check_has_weights_for(target: TrainEngineSpec, source: TrainEngineSpec) -> None:
    """Refuse a copy that would stop halfway, since the source lacks one of the target's weights."""
    needed, offered = (weight_shapes(spec.source.build_skeleton(spec.head)) for spec in (target, source))
    if misfits := [name for name, shape in needed.items() if offered.get(name) != shape]:
        raise UserError(
            f"copy_from needs two roles of one architecture and head, and {source.source.path} has no {misfits[0]} of "
            f"shape {tuple(needed[misfits[0]])}. Start both from the same model."
        )
