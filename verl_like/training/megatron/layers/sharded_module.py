"""The base of our modules that hold tensor-parallel weights outside a linear layer."""

from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import nn


class ShardedModule(MegatronModule):
    """A module that has parameters with a row for each head, which the tensor-parallel ranks split."""

    def new_sharded_parameter(self, num_rows: int, *row_shape: int) -> nn.Parameter:
        """Return this rank's rows of a parameter, uninitialized."""
        local_rows = num_rows // self.config.tensor_model_parallel_size
        parameter = nn.Parameter(torch.empty(local_rows, *row_shape, dtype=self.config.params_dtype))
        # Or the gradient's norm would count only the first rank's rows.
        tensor_parallel.set_tensor_model_parallel_attributes(parameter, is_parallel=True, dim=0, stride=1)
        return parameter

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        own = dict(self.named_parameters(recurse=False))
        sharded = {name: parameter for name, parameter in own.items() if getattr(parameter, "tensor_model_parallel", 0)}
        entries = make_sharded_tensors_for_checkpoint(
            sharded,
            prefix,
            dict.fromkeys(sharded, 0),
            sharded_offsets,
            tp_group=parallel_state.get_tensor_model_parallel_group(),
            dp_cp_group=metadata["dp_cp_group"],
        )
        return super().sharded_state_dict(prefix, sharded_offsets, metadata) | entries
