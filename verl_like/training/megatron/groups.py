"""Megatron keeps its process groups in globals. Roles on one pool may differ in layout, so each swaps its own in."""

import math
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

from verl_like.parallel.dims import Layout


def _snapshot() -> dict[str, Any]:
    return {name: value for name, value in vars(parallel_state).items() if name.startswith("_") and name.isupper()}


_UNSET = _snapshot()
_made: WeakKeyDictionary[Any, dict[tuple[int, ...], dict[str, Any]]] = WeakKeyDictionary()


def use_groups(layout: Layout, timeout: timedelta) -> None:
    sizes = layout.tensor, layout.stages, layout.virtual_stages, layout.context, layout.experts, layout.expert_tensor
    known = _made.setdefault(dist.group.WORLD, {})
    vars(parallel_state).update(known.get(sizes, _UNSET))
    if sizes not in known:
        parallel_state.initialize_model_parallel(
            layout.tensor,
            layout.stages,
            layout.virtual_stages if layout.virtual_stages > 1 else None,
            context_parallel_size=layout.context,
            expert_model_parallel_size=layout.experts,
            expert_tensor_parallel_size=layout.expert_tensor,
            distributed_timeout_minutes=math.ceil(timeout / timedelta(minutes=1)),
        )
        tensor_parallel.model_parallel_cuda_manual_seed(0)  # Its layers insist, though nothing here is random.
        known[sizes] = _snapshot()


def forget_groups() -> None:
    """Each has threads that poll for as long as anything refers to it."""
    _made.clear()
    vars(parallel_state).update(_UNSET, _global_process_group_list=None)
