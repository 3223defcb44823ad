"""What a training backend provides. It knows nothing of reinforcement learning."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from verl_like.batch import Batch
from verl_like.config.keys import AUTO
from verl_like.config.schema import OptimConfig
from verl_like.models.expert_parallel import RouterLoad
from verl_like.models.lm_head.divergence import TeacherHead
from verl_like.models.loading import Head, ModelSource
from verl_like.models.lora.adapter import Adapter
from verl_like.parallel.dims import Layout
from verl_like.training.memory import Footprint
from verl_like.training.offload import Offload
from verl_like.training.saving import Saver

Columns = dict[str, Tensor]
LossFunction = Callable[[Columns, Batch], tuple[Tensor, Columns]]
"""From a micro-batch's outputs to its share of the loss, and columns to hand back."""
Part = Literal["merged", "base", "adapter"]
"""Of a model with an adapter. Without one, the first two are the model."""
WITHOUT_ADAPTER = "without_adapter"
"""A column. Micro-batches that have it are run on the base alone."""


@dataclass(frozen=True)
class EngineSpec:
    source: ModelSource
    head: Head = "lm"
    optim: OptimConfig | None = None  # None is a frozen model.
    dtype: str = AUTO
    gradient_checkpointing: bool | str = AUTO
    longest_sequence: int = 1024
    layout: Layout = Layout()
    freeze_vision_tower: bool = False
    adapter: Adapter | None = None
    shares_base: bool = False  # With every other model in its process that has an adapter on the same base.
    timeout: timedelta = timedelta(hours=1)  # Of the process groups that it makes.

    @property
    def longest_share(self) -> int:
        """One rank's tokens of the longest sequence."""
        return -(-self.longest_sequence // self.layout.context)


@dataclass(frozen=True)
class EngineFacts:
    """What the controller needs to plan the work, and to report on it."""

    footprint: Footprint
    dtype: str
    parameters: int
    active_parameters: int
    peak_flops: float | None
    obstacle: str | None  # Why the model takes plain rows, if it does.
    data_rank: int  # Ranks with the same one are given the same micro-batches,
    answers: bool  # and one of them returns the results.


class TrainEngine(Protocol):
    """Every rank makes the same calls, with the same number of micro-batches, some of which may be empty."""

    facts: EngineFacts
    router_load: RouterLoad
    offloads: list[Offload]  # What can wait on the host while another role has the device: first the weights.

    def set_recompute(self, recompute: bool) -> None:
        """Turn gradient checkpointing on or off. It starts off."""

    def forward(self, micro_batches: list[Batch], loss: LossFunction | None = None) -> list[Columns]:
        """Each micro-batch's outputs on the host, or the columns that `loss` makes of them. No gradient."""

    def forward_backward(self, micro_batches: list[Batch], loss: LossFunction) -> list[Columns]:
        """Add the gradient of the sum of the losses, over all micro-batches and ranks."""

    def step(self, lr: float) -> float:
        """Clip, update and clear. Returns the norm before clipping; if that is not finite, nothing is updated."""

    def learn_from(self, teacher: TeacherHead) -> None:
        """From now on, a batch that has `teacher_hidden` also gets the output `divergence`."""

    def weights(self, part: Part = "merged") -> Iterator[tuple[str, Tensor]]:
        """Whole tensors, one at a time on every rank, under the names of `models.names`.

        They are in the compute dtype, or left for the receiver to cast: see `travelling_dtype`.
        """

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Take what another engine's `weights` gives."""

    def close(self) -> None:
        """Its pool is ending, and with it every other role there."""

    def discard(self) -> None:
        """Forget a pass that raised halfway, and any gradient."""

    def save(self, directory: Path, saver: Saver) -> None:
        """Start writing `state/`, which `load` reads in any layout."""

    def export(self, directory: Path, saver: Saver) -> None:
        """Start writing `huggingface/`, and `lora_adapter/` if it has one."""

    def load(self, directory: Path) -> None: ...


def or_filler(batch: Batch) -> Batch:
    """A rank with no work must still join every collective."""
    return batch if len(batch) else Batch.of([[0]], [[0]])


def columns_of(outputs: Columns, batch: Batch, loss: LossFunction | None, device: torch.device) -> tuple[Any, Columns]:
    """A micro-batch's loss, if there is one, and what goes back to the controller."""
    if not len(batch):
        return next(iter(outputs.values())).sum() * 0, {}
    value, columns = loss(outputs, batch.to(device)) if loss else (None, outputs)
    return value, {name: column.detach().cpu() for name, column in columns.items()}
