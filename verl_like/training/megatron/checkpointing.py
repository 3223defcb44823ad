"""Saves and loads Megatron's distributed checkpoints (the `torch_dist` format) in this process."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_inplace, nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy

from verl_like.compat.megatron import convert_for_dcp, group_by_checkpoint_key
from verl_like.training.checkpoint_writer import CheckpointWriter
from verl_like.training.dcp_reader import weights_only_loading


class _InProcessSaveStrategy(TorchDistSaveShardedStrategy):
    """Saves through our writer. Megatron's own starts processes, which would import the user's script again."""

    def __init__(self, writer: CheckpointWriter) -> None:
        super().__init__("torch_dist", 1)
        self._writer = writer

    def save(self, sharded_state_dict: Any, checkpoint_dir: Path) -> None:
        shards_by_key = group_by_checkpoint_key(sharded_state_dict)
        shards = [shard for shard in nested_values(shards_by_key) if isinstance(shard, ShardedTensor)]
        is_staged = self._writer.can_stage(sum(shard.data.nbytes for shard in shards))
        if is_staged:  # Now, since they cannot be copied once they are converted to torch's sharded tensors.
            for shard in shards:
                shard.data = self._writer.stage(shard.data)
        state, planner = convert_for_dcp(shards_by_key)
        self._writer.write_dcp(state, Path(checkpoint_dir), is_staged=is_staged, planner=planner)


def save_sharded_state(state: dict[str, Any], directory: Path, writer: CheckpointWriter) -> None:
    """Start writing a sharded state dict to `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    dist_checkpointing.save(state, str(directory), _InProcessSaveStrategy(writer))


def load_sharded_state(state: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Fill a sharded state dict's tensors in place, and return it as a plain state dict with its other values."""

    def skip_merge(entry: Any) -> Any:
        """A fused weight is read into views of itself, which Megatron would concatenate into a second copy."""
        return replace(entry, merge_fn=lambda _: entry.data) if isinstance(entry, ShardedTensorFactory) else entry

    dict_list_map_inplace(skip_merge, state)
    with weights_only_loading(directory):
        return dist_checkpointing.load(state, str(directory))
