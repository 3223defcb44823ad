"""Applies FSDP2, HSDP and expert parallelism to a model, and maps between its shards and full Hugging Face weights."""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from verl_like.compat.torch import convert_module_tensors, local_shard, local_shard_offset
from verl_like.models.expert_parallel import ExpertParallelForward, find_expert_modules
from verl_like.models.weights.names import (
    WeightIndex,
    expert_weight_names,
    stacked_expert_names,
    unique_state_dict,
    unstack_experts,
)
from verl_like.models.wrapper import HFModelWrapper, find_decoder_layers
from verl_like.parallel.dims import ParallelDims
from verl_like.training.fsdp.row_gather import RowShard, all_gather_rows, find_row_group
from verl_like.training.fsdp.shared_weights import allocate_shared_weights, view_shared_weights

_weight_indexes = WeakKeyDictionary[nn.Module, WeightIndex]()


class LocalShard(NamedTuple):
    """This rank's part of one Hugging Face weight: `tensor` holds `full_weight[rows]`."""

    tensor: Tensor
    rows: slice | tuple[slice, ...]  # With expert parallelism, a stack of experts is sharded along two dimensions.


def apply_fsdp(
    wrapper: HFModelWrapper,
    parallel: ParallelDims,
    *,
    param_dtype: torch.dtype,
    stay_unsharded: bool,
    shared_base_params: Mapping[str, Tensor],
    timeout: timedelta,
    in_shared_memory: bool = False,
) -> list[Any]:
    """Shard a model that is on the meta device, and allocate its shards, except those in `shared_base_params`.

    Return the FSDP modules, with the root last. Each all-gathers its parameters in `param_dtype` and reduce-scatters
    its gradients in float32. With `stay_unsharded`, they keep the gathered parameters until `reshard` is called.
    With `in_shared_memory`, the shards are allocated there if the ranks can share memory.
    """
    build_mesh = partial(_build_mesh, wrapper.platform.device.type, parallel.dp_replicate, timeout)
    policy = MixedPrecisionPolicy(param_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    fsdp_modules: list[Any] = []

    def shard_module(module: Any, mesh: Any, **options: Any) -> None:
        reshard = not stay_unsharded and module is not wrapper
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard, **options)
        # The reduce-scatter sums and does not average, since the loss is already divided by global counts.
        if mesh.size() > 1:  # A single rank would copy the gradients just to divide them by 1.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
        fsdp_modules.append(module)

    if parallel.ep > 1:
        mesh = build_mesh(expert_shard=parallel.dp_shard // parallel.ep, ep=parallel.ep)
        for experts in find_expert_modules(wrapper.model).values():
            _apply_expert_parallel(experts, mesh["ep"])
            # The weights are [num_experts, rows, columns]. EP has split the experts, so FSDP shards the rows.
            shard_module(experts, mesh[mesh.mesh_dim_names[:-1]], shard_placement_fn=lambda _: Shard(1))
    mesh = build_mesh(dp_shard=parallel.dp_shard)
    # The root holds the embeddings and the LM head together, so tied ones stay one parameter.
    layers = find_decoder_layers(wrapper.model)  # By their class names, which FSDP changes.
    for module in (*layers, wrapper):
        shard_module(module, mesh)
    fsdp_modules[-1].set_reshard_after_backward(not stay_unsharded)
    if parallel.dp_shard > 1:
        _set_prefetch(wrapper, layers, fsdp_modules)
    allocated = index_shared_params(wrapper.model, shared_base_params)
    if in_shared_memory:
        allocated |= allocate_shared_weights(wrapper.model, parallel.dp_shard)
    _materialize_shards(wrapper, allocated)
    return fsdp_modules


def _set_prefetch(root: Any, layers: list[Any], fsdp_modules: list[Any]) -> None:
    """Make each layer start the all-gathers of the layer that runs next, and of its experts, in both passes.

    FSDP's own prefetching needs the host to run ahead of the device, which an MoE layer's dispatch prevents. In the
    backward pass it looks only one FSDP module ahead, so a layer and its experts would not both be gathered in time.
    """
    groups = [[module for module in layer.modules() if module in fsdp_modules] for layer in layers]
    for module, following in zip([root, *layers], groups, strict=False):
        module.set_modules_to_forward_prefetch(following)
    for module, preceding in zip([root, *reversed(layers)], reversed(groups), strict=False):
        module.set_modules_to_backward_prefetch(preceding)


def _build_mesh(device_type: str, dp_replicate: int, timeout: timedelta, **sizes: int) -> Any:
    """Build a device mesh with the named dimensions, and before them HSDP's replicate dimension if there is one."""
    if dp_replicate > 1:
        sizes = {"dp_replicate": dp_replicate} | sizes
    mesh = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    for group in mesh.get_all_groups():  # A new group takes torch's default timeout, and not the pool's.
        with suppress(RuntimeError):  # A vendor's backend may have no way to change it.
            group.set_timeout(timeout)
    return mesh


def _apply_expert_parallel(experts: Any, ep_mesh: Any) -> None:
    """Split a layer's stacked experts over the EP ranks, and make its forward pass send them tokens by all-to-all."""
    for name, full in list(experts.named_parameters()):
        # Meta tensors have only a shape, so the first chunk serves every rank.
        sharded = DTensor.from_local(full.detach().chunk(ep_mesh.size())[0], ep_mesh, [Shard(0)])
        setattr(experts, name, nn.Parameter(sharded, full.requires_grad))
    experts.forward = ExpertParallelForward(experts, ep_mesh.get_group())


def _materialize_shards(wrapper: HFModelWrapper, allocated: dict[int, Tensor]) -> None:
    """Give each meta tensor its shard: the one in `allocated` under its `id`, or else a new one."""

    def materialize(tensor: Any) -> Tensor:
        if id(tensor) in allocated:
            shard = allocated.pop(id(tensor))
            return DTensor.from_local(
                shard, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride()
            )
        return torch.zeros_like(tensor, device=wrapper.platform.device) if tensor.is_meta else tensor

    convert_module_tensors(wrapper, materialize)


def index_shared_params(model: nn.Module, shared_base_params: Mapping[str, Tensor]) -> dict[int, Tensor]:
    """Return the shared tensors by the `id` of the model's meta parameter that each is to replace."""
    return {
        id(tensor): shared_base_params[name]
        for name, tensor in unique_state_dict(model).items()
        if name in shared_base_params
    }


def find_local_shards(model: nn.Module, skip: Container[str] = ()) -> dict[str, LocalShard]:
    """Return this rank's shards by the name of their Hugging Face weight, leaving out the model's tensors in `skip`."""
    stacked = stacked_expert_names(model)
    shards: dict[str, LocalShard] = {}
    for name, tensor in unique_state_dict(model).items():
        if name in skip:
            continue
        shard = local_shard(tensor)
        offset = local_shard_offset(tensor) if isinstance(tensor, DTensor) else (0, 0)
        if name in stacked:
            shards.update(_find_expert_shards(name, shard, offset, num_rows=tensor.shape[1]))
        else:
            index = tuple(slice(start, start + size) for start, size in zip(offset, shard.shape, strict=False))
            shards[name] = LocalShard(shard, index)
    return shards


def _find_expert_shards(
    name: str, shard: Tensor, offset: tuple[int, ...], num_rows: int
) -> Iterator[tuple[str, LocalShard]]:
    """Split a `[local_experts, local_rows, columns]` shard by expert, and a fused gate_up_proj by projection."""
    first_expert, first_row = offset[:2]
    for expert_index, expert in enumerate(shard, first_expert):
        projections = expert_weight_names(name, expert_index)
        projection_rows = num_rows // len(projections)
        for index, projection in enumerate(projections):
            projection_start = index * projection_rows
            start = max(first_row, projection_start)
            stop = min(first_row + len(expert), projection_start + projection_rows)
            if start < stop:
                rows = slice(start - projection_start, stop - projection_start)
                yield projection, LocalShard(expert[start - first_row : stop - first_row], rows)


def all_gather_weights(
    model: nn.Module, dtype: torch.dtype, include: Callable[[str], bool]
) -> Iterator[tuple[str, Tensor]]:
    """Yield the full Hugging Face weights one at a time, on every rank. Each is cast to `dtype` before its all-gather.

    A matrix that needs no all-gather, on a single rank or in shared memory, is yielded as it is, with no copy, for the
    receiver to cast.
    """
    if model not in _weight_indexes:
        _weight_indexes[model] = WeightIndex(model)
    stacked = _weight_indexes[model].stacked
    tensors = {name: tensor for name, tensor in _weight_indexes[model].get_tensors(model).items() if include(name)}
    if dist.get_world_size() == 1:
        wholes = {name: local_shard(tensor) for name, tensor in tensors.items() if isinstance(tensor, DTensor)}
    else:
        wholes = view_shared_weights(model, tensors)
    row_shards = {name: _cut_row_shards(each, name in stacked) for name, each in tensors.items() if name not in wholes}
    gathered = all_gather_rows(chain.from_iterable(row_shards.values()), dtype)
    for name, tensor in tensors.items():
        if not isinstance(tensor, DTensor):
            full = tensor.detach()
        elif name in wholes:
            full = wholes[name].to(dtype) if tensor.ndim < 2 else wholes[name]
        elif _is_gathered_by_expert(tensor, name in stacked):
            # One expert from each rank at a time, since all of a layer's experts may not fit on a device.
            for index, expert in enumerate(experts := local_shard(tensor)):
                full = next(gathered) if row_shards[name] else _all_gather_like(tensor, expert[None].to(dtype))
                yield from unstack_experts(name, full, range(index, len(tensor), len(experts)))
            continue
        else:
            full = next(gathered) if row_shards[name] else tensor.detach().to(dtype).full_tensor()  # type: ignore[attr-defined]
        yield from unstack_experts(name, full) if name in stacked else [(name, full)]
        del full  # Before the next one is gathered.


def _is_gathered_by_expert(tensor: Any, is_stacked: bool) -> bool:
    return is_stacked and len(tensor) % tensor.device_mesh.size(-1) == 0


def _cut_row_shards(tensor: Tensor, is_stacked: bool) -> list[RowShard]:
    """Return what this rank adds to the all-gathers of a tensor, or nothing unless it is sharded by rows alone."""
    if not (group := find_row_group(tensor)):
        return []
    if _is_gathered_by_expert(tensor, is_stacked):
        return [RowShard(expert, group.size(), group) for expert in local_shard(tensor).split(1)]
    return [RowShard(local_shard(tensor), len(tensor), group)]


def _all_gather_like(tensor: DTensor, shard: Tensor) -> Tensor:
    return DTensor.from_local(shard, tensor.device_mesh, tensor.placements).full_tensor()
