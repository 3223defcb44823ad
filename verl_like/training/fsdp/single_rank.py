"""Fast paths for a single rank, which has nothing to all-gather or reduce-scatter.

There FSDP is needed only to cast master weights to the compute dtype. Otherwise it would just copy them.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from verl_like.compat.torch import intercept_fsdp_gradients, local_shard
from verl_like.models.weights.dummy import replace_parameters
from verl_like.models.wrapper import HFModelWrapper
from verl_like.platforms.kernels import Kernels
from verl_like.training.fsdp.sharding import index_shared_params
from verl_like.training.fsdp.shared_weights import allocate_shared_weights


def materialize_unsharded(
    wrapper: HFModelWrapper, shared_base_params: Mapping[str, Tensor], *, in_shared_memory: bool = False
) -> None:
    """Allocate a meta model's parameters without FSDP. Those in `shared_base_params` are used in place."""
    shared = index_shared_params(wrapper.model, shared_base_params)
    if in_shared_memory:
        shared |= allocate_shared_weights(wrapper.model, dp_shard=1)

    def materialize(meta: Tensor) -> Tensor:
        return shared[id(meta)] if id(meta) in shared else torch.zeros_like(meta, device=wrapper.platform.device)

    replace_parameters(wrapper.model, materialize)


def bypass_reduce_scatter(fsdp_modules: list[nn.Module], kernels: Kernels) -> None:
    """Add each gradient to that of its float32 master weight as soon as it exists. FSDP would copy it twice."""

    def accumulate(master: Tensor, grad: Tensor) -> None:
        if master.grad is None:
            master.grad = torch.zeros_like(master)
        kernels.accumulate(local_shard(master.grad), grad)

    for module in fsdp_modules:
        intercept_fsdp_gradients(module, accumulate)
