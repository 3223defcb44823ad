"""Megatron's distributed checkpoints, written by this process."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_inplace, nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory
from megatron.core.dist_checkpointing.strategies import torch as torch_format

from verl_like.training.saving import Saver
from verl_like.training.state_files import data_only


class _InProcess(torch_format.TorchDistSaveShardedStrategy):
    """Its own writer starts processes, which import the user's script again."""

    saver: Saver

    def save(self, sharded_state_dict: Any, checkpoint_dir: Path) -> None:
        by_key = torch_format._replace_state_dict_keys_with_sharded_keys(sharded_state_dict, True)[0]
        own = [piece for piece in nested_values(by_key) if isinstance(piece, dist_checkpointing.ShardedTensor)]
        # Torch cannot copy them once they are in its own form.
        if is_copy := self.saver.can_copy(sum(piece.data.nbytes for piece in own)):
            for piece in own:
                piece.data = piece.data.detach().to("cpu", copy=True)
        planner = torch_format.MCoreSavePlanner(flatten_state_dict=False)
        state = torch_format.mcore_to_pyt_state_dict(by_key, False)
        self.saver.write_as_it_is(state, Path(checkpoint_dir), is_copy, planner)


def save(state: dict[str, Any], directory: Path, saver: Saver) -> None:
    strategy = _InProcess("torch_dist", 1)
    strategy.saver = saver
    directory.mkdir(parents=True, exist_ok=True)
    dist_checkpointing.save(state, str(directory), strategy)


def load(state: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Fill the state's tensors in place, and return it with its plain values."""

    def in_place(piece: Any) -> Any:
        """A fused weight is read into views of itself. Megatron would concatenate those into a second copy."""
        is_fused = isinstance(piece, ShardedTensorFactory)
        return replace(piece, merge_fn=lambda _: piece.data) if is_fused else piece

    dict_list_map_inplace(in_place, state)
    with data_only(directory):
        return dist_checkpointing.load(state, str(directory))
