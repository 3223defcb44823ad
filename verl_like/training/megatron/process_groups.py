"""Megatron's process groups, one set for each combination of parallel dims.

Megatron keeps its groups in globals, and the roles on one pool may be parallelized differently, so each role swaps its
own in before it calls Megatron.
"""

import math
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

from verl_like.compat.megatron import (
    clear_parallel_state,
    release_process_groups,
    restore_parallel_state,
    snapshot_parallel_state,
)
from verl_like.parallel.dims import ParallelDims

# By the default process group, and then by the parallel sizes.
_snapshots: WeakKeyDictionary[Any, dict[tuple[int, ...], dict[str, Any]]] = WeakKeyDictionary()


def activate_process_groups(parallel: ParallelDims, timeout: timedelta) -> None:
    """Make the groups of these dims Megatron's current ones. The first call creates them, which is a collective."""
    dense_sizes = (parallel.tp, parallel.pp, parallel.vpp, parallel.cp)
    sizes = (*dense_sizes, parallel.ep, parallel.etp)
    snapshots = _snapshots.setdefault(dist.group.WORLD, {})
    if sizes in snapshots:
        restore_parallel_state(snapshots[sizes])
        return
    clear_parallel_state()
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=parallel.tp,
        pipeline_model_parallel_size=parallel.pp,
        virtual_pipeline_model_parallel_size=parallel.vpp if parallel.vpp > 1 else None,
        context_parallel_size=parallel.cp,
        expert_model_parallel_size=parallel.ep,
        expert_tensor_parallel_size=parallel.etp,
        distributed_timeout_minutes=math.ceil(timeout / timedelta(minutes=1)),
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)  # Megatron's layers require it, though nothing here is random.
    snapshots[sizes] = snapshot_parallel_state()


def drop_process_groups() -> None:
    """Drop the groups of every role, since a group's threads keep polling for as long as anything refers to it."""
    _snapshots.clear()
    release_process_groups()
