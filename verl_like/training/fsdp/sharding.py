"""Dealing a model's parameters out over the ranks, and finding each rank's rows again."""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from verl_like.models.expert_parallel import expert_modules, expert_parallel_forward
from verl_like.models.network import Network, repeated_layers
from verl_like.models.weights.names import expert_parts, expert_pieces, saved_tensors, stacked_experts
from verl_like.parallel.dims import Layout
from verl_like.training.offload import local


def shard(
    network: Network,
    layout: Layout,
    dtype: torch.dtype,
    resident: bool,
    at_hand: Mapping[str, Tensor],
    timeout: timedelta,
) -> list[Any]:
    """Shard a network that has no weights yet. Returns its units, each of which is gathered as one.

    Shards that are `at_hand` are used where they lie.
    """
    device, replicas = network.platform.device, dist.get_world_size() // layout.shards
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    units: list[Any] = []

    def mesh_of(**sizes: int) -> Any:
        sizes = {"copies": replicas} | sizes if replicas > 1 else sizes
        mesh = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        for group in mesh.get_all_groups():  # A new group takes torch's default, and not the pool's.
            with suppress(RuntimeError):  # A vendor's backend may have no way to change it.
                group.set_timeout(timeout)
        return mesh

    def add(unit: Any, mesh: Any, **options: Any) -> None:
        reshard = not resident and unit is not network
        fully_shard(unit, mesh=mesh, mp_policy=precision, reshard_after_forward=reshard, **options)
        if mesh.size() > 1:  # Sum, since the loss's weights hold every divisor. One rank would copy to divide by 1.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        units.append(unit)

    if layout.experts > 1:
        mesh = mesh_of(rows=layout.shards // layout.experts, experts=layout.experts)
        for experts in expert_modules(network.model).values():
            for name, whole in list(experts.named_parameters()):
                held = DTensor.from_local(whole.detach().chunk(layout.experts)[0], mesh["experts"], [Shard(0)])
                setattr(experts, name, nn.Parameter(held, whole.requires_grad))
            experts.forward = partial(expert_parallel_forward, experts, mesh.get_group("experts"))
            add(experts, mesh[mesh.mesh_dim_names[:-1]], shard_placement_fn=lambda _: Shard(1))
    mesh = mesh_of(shards=layout.shards)
    # The root holds the embeddings and the head together, so tied ones stay one parameter.
    for unit in (*repeated_layers(network.model), network):
        add(unit, mesh)
    units[-1].set_reshard_after_backward(not resident)
    taken = {id(tensor): at_hand[name] for name, tensor in saved_tensors(network.model).items() if name in at_hand}

    def real(tensor: Any) -> Tensor:
        if id(tensor) in taken:
            whole = {"shape": tensor.shape, "stride": tensor.stride()}
            return DTensor.from_local(taken.pop(id(tensor)), tensor.device_mesh, tensor.placements, **whole)
        return torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor

    network._apply(real)
    return units


def own_rows(model: nn.Module, without: Container[str] = ()) -> dict[str, tuple[Tensor, Any]]:
    """For each weight of which this rank keeps anything: where it keeps that, and which rows they are."""
    stacked, found = stacked_experts(model), dict[str, tuple[Tensor, Any]]()
    for name, tensor in saved_tensors(model).items():
        if name in without:
            continue
        held = local(tensor)
        start: tuple[int, ...] = (0, 0)
        if isinstance(tensor, DTensor):
            start = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1]
        if name not in stacked:
            found[name] = held, slice(start[0], start[0] + len(held)) if held.ndim else ...
            continue
        for number, expert in enumerate(held, start[0]):
            parts = expert_parts(name, number)
            height = tensor.shape[1] // len(parts)
            for at, part in enumerate(parts):
                top, bottom = max(start[1], at * height), min(start[1] + len(expert), (at + 1) * height)
                if top < bottom:
                    rows = slice(top - at * height, bottom - at * height)
                    found[part] = expert[top - start[1] : bottom - start[1]], rows
    return found


def gathered(model: nn.Module, dtype: torch.dtype, wanted: Callable[[str], bool]) -> Iterator[tuple[str, Tensor]]:
    stacked = stacked_experts(model)
    for name, tensor in saved_tensors(model).items():
        if not wanted(name):
            continue
        if not isinstance(tensor, DTensor) or dist.get_world_size() == 1:
            whole = local(tensor).to(dtype) if isinstance(tensor, DTensor) and tensor.ndim < 2 else local(tensor)
        elif name in stacked and len(tensor) % (holders := tensor.device_mesh.size(-1)) == 0:
            # A layer's experts may not fit on a device, so each rank sends one at a time.
            for at, expert in enumerate(local(tensor)):
                some = DTensor.from_local(expert[None].to(dtype), tensor.device_mesh, tensor.placements).full_tensor()
                yield from expert_pieces(name, some, range(at, len(tensor), len(tensor) // holders))
            continue
        else:
            whole = tensor.detach().to(dtype).full_tensor()  # type: ignore[attr-defined]
        yield from expert_pieces(name, whole) if name in stacked else [(name, whole)]
        del whole
