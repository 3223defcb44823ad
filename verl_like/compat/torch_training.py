"""The private parts of torch that the training backends use: DTensor, FSDP2 and distributed checkpoints (DCP)."""

import pickle
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from verl_like.compat.guard import Library

TORCH = Library("torch")

# The classes and functions that DCP pickles in `.metadata`. Megatron's writer adds its plans, which are dataclasses.
_DCP_METADATA_GLOBALS = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata|planner):_?[A-Z]\w+"
    r"|torch\.distributed\.checkpoint\.filesystem:_StorageInfo"
    r"|torch:Size|torch\.serialization:_get_layout|pathlib(\._local)?:PosixPath"
    r"|megatron\.[\w.]+:MCore(Metadata|SavePlan)"
)


def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a DTensor, or a plain tensor whole, detached from autograd.

    `DTensor.to_local` goes through an autograd function, and this runs for every parameter of every micro-batch.
    """
    try:
        return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()
    except AttributeError:
        raise TORCH.incompatible("DTensor._local_tensor") from None


def with_local_shard(tensor: Tensor, shard: Tensor) -> Tensor:
    """Wrap `shard` in the mesh and placements of `tensor`: the inverse of `local_shard`.

    `DTensor.from_local` would move a shard that is on the host to the mesh's device.
    """
    if not isinstance(tensor, DTensor):
        return shard
    return DTensor(shard, TORCH.get(tensor, "_spec"), requires_grad=False)


def local_shard_offset(tensor: DTensor) -> tuple[int, ...]:
    """Return where this rank's shard starts in each dimension of the full tensor, which DTensor does not expose."""
    return _shape_and_offset_function()(tensor.shape, tensor.device_mesh, tensor.placements)[1]


@cache
def _shape_and_offset_function() -> Any:
    return TORCH.get(TORCH.import_module("torch.distributed.tensor._utils"), "compute_local_shape_and_global_offset")


def convert_module_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Replace each parameter and buffer with `convert` of it, in a way that keeps FSDP's references to them current.

    The public forms, such as `to_empty`, each apply one fixed conversion to every tensor.
    """
    TORCH.get(module, "_apply")(convert)


def foreach_mul_(tensors: list[Tensor], factor: float) -> None:
    """Scale the tensors in place in a few fused kernels. The public `mul_` launches one kernel for each tensor."""
    TORCH.get(torch, "_foreach_mul_")(tensors, factor)


def reset_fsdp_iteration(root: Any) -> None:
    """Return an FSDP root module to its idle state after a forward or backward pass that raised halfway.

    This is `FSDPModule.reset_iter_state`, which torch 2.11 lacks. The fallback for that version serves only a single
    rank, which has no collective in flight.
    """
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
    else:
        _reset_fsdp_iteration_by_hand(root)


def _reset_fsdp_iteration_by_hand(root: Any) -> None:
    idle = TORCH.get(TORCH.import_module("torch.distributed.fsdp._fully_shard._fsdp_common"), "TrainingState.IDLE")
    root_state = TORCH.get(root, "_get_fsdp_state")()
    TORCH.get(root_state, "_device_handle").synchronize()
    state_context, comm_context = TORCH.get(root_state, "_state_ctx"), TORCH.get(root_state, "_comm_ctx")
    for state in TORCH.get(state_context, "all_states"):
        TORCH.replace(state, "_training_state", idle)
        TORCH.get(state, "_modules_to_run_forward").clear()
        if group := TORCH.get(state, "_fsdp_param_group"):
            TORCH.get(group, "finalize_backward")()
            TORCH.replace(group, "_training_state", idle)
            TORCH.get(group, "_to_sharded")()
    TORCH.replace(state_context, "iter_forward_root", None)
    TORCH.replace(state_context, "post_backward_final_callback_queued", False)
    # FSDP creates these at its first forward pass, so they need not exist yet.
    comm_context.all_gather_state = comm_context.reduce_scatter_state = None
    comm_context.post_forward_order = []


def intercept_fsdp_gradients(fsdp_module: nn.Module, receive: Callable[[Tensor, Tensor], None]) -> None:
    """Call `receive(sharded_parameter, gradient)` as each unsharded gradient is computed, and hide it from FSDP.

    FSDP2 has no option to skip its reduce-scatter copies on a single rank. This relies on three internals: FSDP swaps
    the unsharded parameters in before our pre-forward hook runs, it reuses those objects in every later pass, and it
    skips a parameter that has no gradient.
    """
    unhooked = {
        parameter: (module, name)
        for module in fsdp_module.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.requires_grad
    }

    def take_gradient(sharded: Tensor, unsharded: Tensor) -> None:
        grad, unsharded.grad = unsharded.grad, None
        assert grad is not None
        receive(sharded, grad)

    def hook_unsharded_parameters(*_: Any) -> None:
        while unhooked:
            sharded, (module, name) = unhooked.popitem()
            if (unsharded := getattr(module, name)) is not sharded:
                unsharded.register_post_accumulate_grad_hook(partial(take_gradient, sharded))

    fsdp_module.register_forward_pre_hook(hook_unsharded_parameters)


def extend_dcp_file_prefix(plan: Any, suffix: str) -> Any:
    """Return a SavePlan whose file names start with the prefix of `plan` plus `suffix`.

    `FileSystemWriter` has no option for a file's name or size. It keeps the prefix in a private class of the plan.
    """
    prefix = TORCH.get(plan, "storage_data.prefix")
    return replace(plan, storage_data=replace(plan.storage_data, prefix=prefix + suffix))


class _DcpMetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not (is_dtype or _DCP_METADATA_GLOBALS.fullmatch(f"{module}:{name}")):
            raise pickle.UnpicklingError(f"it would call {module}.{name}")
        return super().find_class(module, name)


def read_dcp_metadata(directory: Path) -> Any:
    """Read a distributed checkpoint's index, raising an UnpicklingError if it names anything but data.

    `FileSystemReader.read_metadata` unpickles it with no restriction, which would run any code that it names.
    """
    with (directory / ".metadata").open("rb") as file:
        return _DcpMetadataUnpickler(file).load()
