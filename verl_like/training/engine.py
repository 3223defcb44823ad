"""TrainEngine: the interface of a training backend. It knows nothing of reinforcement learning."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from verl_like.batch import Batch
from verl_like.config.keys import AUTO
from verl_like.config.roles import HeadType
from verl_like.config.sections.training import OptimConfig
from verl_like.models.expert_parallel import RouterLoad
from verl_like.models.lm_head.divergence import TeacherHead
from verl_like.models.loading import ModelSource
from verl_like.models.lora.adapter import LoraAdapter
from verl_like.parallel.dims import ParallelDims
from verl_like.platforms.transfer import upload
from verl_like.training.checkpoint_writer import CheckpointWriter
from verl_like.training.loss_scaling import LossScaler
from verl_like.training.memory import MemoryFootprint
from verl_like.training.offload import Offload

Columns = dict[str, Tensor]
"""Named tensors, each with one entry per response token or per sequence of a batch."""
LossFunction = Callable[[Columns, Batch], tuple[Tensor, Columns]]
"""Maps a micro-batch's model outputs to its scalar share of the loss, and to the columns to return to the caller."""
WeightsPart = Literal["merged", "initial", "base", "adapter"]
"""Which weights of a model with a LoRA adapter are meant. `initial` is the base with the adapter as it was before
training. Without an adapter, the first three all mean the model."""
AUX_LOSS_WEIGHTS = "weights/token-mean/1.0"
"""The name of a column: each token's weight in a mean over its whole mini-batch. The router z-loss is reduced by it."""

# The subdirectories of a role's directory in a checkpoint, such as `global_step_N/actor`.
HF_MODEL_DIR = "huggingface"
LORA_ADAPTER_DIR = "lora_adapter"
TRAINING_STATE_DIR = "state"


@dataclass(frozen=True)
class TrainEngineSpec:
    """Everything that a worker needs to build its TrainEngine."""

    source: ModelSource
    head: HeadType = "lm"
    optim: OptimConfig | None = None  # None for a frozen model.
    dtype: str = AUTO
    gradient_checkpointing: bool | str = AUTO
    use_torch_compile: bool | str = AUTO
    longest_sequence: int = 1024
    parallel: ParallelDims = ParallelDims()
    freeze_vision_tower: bool = False
    adapter: LoraAdapter | None = None
    shares_base: bool = False  # Whether another LoRA model on the pool already holds its frozen weights.
    has_remote_reader: bool = False  # Whether its weights are synced to an engine in another process.
    # What to do with a batch's `routed_experts`. Both "compare" and "replay" add the output `routing_mismatch`.
    routed_experts: Literal["ignore", "compare", "replay"] = "ignore"
    timeout: timedelta = timedelta(hours=1)  # Of the process groups that the engine creates.

    @property
    def max_seq_len_per_rank(self) -> int:
        """The number of tokens of the longest sequence that one context-parallel rank holds."""
        return -(-self.longest_sequence // self.parallel.cp)


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """What one rank's engine tells the controller, for splitting batches, planning memory and reporting MFU."""

    footprint: MemoryFootprint
    dtype: str
    parameters: int
    active_parameters: int
    peak_flops: float | None  # Of one device, per second.
    packing_unsupported_reason: str | None  # Why the model takes padded batches, if it does.
    dp_rank: int  # Ranks with the same DP rank are given the same micro-batches.
    is_output_rank: bool  # True on the one rank of each DP rank whose results the controller keeps.


@dataclass(frozen=True, kw_only=True)
class ForwardOptions:
    """How a pass without gradients runs."""

    part: WeightsPart = "merged"  # Which weights of a LoRA model run.
    return_hidden: bool = False  # Also output `hidden`, the LM head's input: `[num_response_tokens, hidden_size]`.


DEFAULT_FORWARD = ForwardOptions()


class TrainEngine(Protocol):
    """One rank's part of a model and of its optimizer.

    Every rank makes the same calls, with the same number of micro-batches, some of which may be empty. The columns
    that a pass returns may still be on the device, so that the host never waits for it between micro-batches.
    """

    info: EngineInfo
    router_load: RouterLoad
    loss_scaler: LossScaler | None  # Only a model that trains in float16 has one.
    offloads: list[Offload]  # What can move to the host while another role has the device. The weights come first.

    def set_recompute(self, num_layers: int) -> None:
        """Recompute the activations of this many decoder layers (gradient checkpointing). It starts at 0."""

    def forward(
        self, micro_batches: list[Batch], loss: LossFunction | None = None, options: ForwardOptions = DEFAULT_FORWARD
    ) -> list[Columns]:
        """Run without gradients. Return each micro-batch's outputs, or the columns of `loss`."""

    def forward_backward(self, micro_batches: list[Batch], loss: LossFunction) -> list[Columns]:
        """Accumulate the gradient of the loss, summed over all micro-batches and ranks. Return the loss's columns."""

    def step(self, lr: float) -> float:
        """Clip the gradient, take an optimizer step and zero the gradient.

        Return the gradient's norm before clipping. If that is not finite, the step is skipped.
        """

    def set_teacher_head(self, head: TeacherHead) -> None:
        """Add a teacher's frozen LM head. A batch that has `teacher_hidden` then also gets the output `divergence`."""

    def weights(self, part: WeightsPart = "merged") -> Iterator[tuple[str, Tensor]]:
        """Yield the full, unsharded weights one at a time on every rank, under their Hugging Face names.

        They are in the compute dtype, or left for the receiver to cast: see `transfer_dtype`.
        """

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Overwrite the model with the stream that another engine's `weights` yields."""

    def reset_after_error(self, has_caught_up: bool = False) -> None:
        """Drop the state of a pass that raised halfway, and any accumulated gradient.

        `has_caught_up` says that every rank has since made the collectives that any other had begun.
        """

    def save(self, directory: Path, writer: CheckpointWriter) -> None:
        """Start writing the sharded model and optimizer state to `directory/state`."""

    def export(self, directory: Path, writer: CheckpointWriter) -> None:
        """Start writing `directory/huggingface`, and `directory/lora_adapter` if the model has an adapter."""

    def load(self, directory: Path) -> None:
        """Load what `save` wrote, resharding it if it was saved with other parallel dims."""

    def close(self) -> None:
        """Release process-wide state. It is called only when the pool ends, and with it every other role there."""


def dummy_if_empty(batch: Batch) -> Batch:
    """Replace an empty micro-batch with one of a single token, since a rank with no work still joins collectives."""
    return batch if len(batch) else Batch.from_token_ids([[0]], [[0]])


def apply_loss(outputs: Columns, batch: Batch, loss: LossFunction | None, device: torch.device) -> tuple[Any, Columns]:
    """Return a micro-batch's scalar loss (None without a loss function), and its columns for the controller."""
    if not len(batch):  # A zero that depends on the dummy's outputs, so that the backward pass runs its collectives.
        return next(iter(outputs.values())).sum() * 0, {}
    value, columns = loss(outputs, _upload_batch(batch, device)) if loss else (None, outputs)
    # A whole batch's hidden states would not fit the memory plan, so they alone leave the device at once.
    return value, {name: (column.cpu() if name == "hidden" else column).detach() for name, column in columns.items()}


def _upload_batch(batch: Batch, device: torch.device) -> Batch:
    """Move a batch's tensor columns to the device, in one copy that does not wait for it."""
    columns = {name: batch[name] for name in batch.names}
    tensors = {name: column for name, column in columns.items() if isinstance(column, Tensor)}
    return Batch(columns | dict(zip(tensors, upload(list(tensors.values()), device), strict=True)))
