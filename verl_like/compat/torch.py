"""Torch's private API: the allocator, CUDA IPC, NCCL's options, some kernels, the compiler, DTensor, FSDP2 and DCP."""

import pickle
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from verl_like.compat.guard import Library

TORCH = Library("torch")

_last_allocator_settings = ""


@cache
def _resolve(path: str) -> Any:
    """A private attribute of torch, looked up once and only when needed: a build may lack what it never runs."""
    return TORCH.get(torch, path)


def get_allocator_settings() -> str:
    """Return the caching allocator's current settings, in the syntax of PYTORCH_ALLOC_CONF.

    There is no public getter. Torch 2.11 has no private one either, so there this is what was last set.
    """
    getter = getattr(torch._C, "_accelerator_getAllocatorSettings", None)
    return getter() if getter else _last_allocator_settings


def set_allocator_settings(settings: str) -> None:
    """Reconfigure the caching allocator. The public way, an environment variable, is read only at start-up."""
    global _last_allocator_settings
    _resolve("_C._accelerator_setAllocatorSettings")(settings)
    _last_allocator_settings = settings


def export_cuda_ipc_handle(storage: torch.UntypedStorage) -> tuple[Any, ...]:
    """Return a picklable CUDA IPC handle of `storage`, without its device index.

    The public way, `torch.multiprocessing`, fixes the sender's index, and the receiver may number its GPUs otherwise.
    """
    return TORCH.get(storage, "_share_cuda_")()[1:]


def open_cuda_ipc_handle(handle: tuple[Any, ...], device_index: int) -> torch.UntypedStorage:
    """Map the memory of an `export_cuda_ipc_handle` into this process, where its GPU has this index."""
    return TORCH.get(torch.UntypedStorage, "_new_shared_cuda")(device_index, *handle)


def set_collective_timeout(options: Any, timeout: timedelta) -> None:
    """Set the timeout in a backend's `Options`. Only `new_group` does so publicly, and it needs the default group."""
    TORCH.replace(options, "_timeout", timeout)


def flash_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    cu_seqlens: tuple[Tensor, Tensor],
    max_seqlens: tuple[int, int],
    scale: float,
    causal: bool,
    window_size_left: int,
) -> tuple[Tensor, Tensor]:
    """Run torch's variable-length flash attention, and return the output and the log-sum-exp.

    The inputs and the output are `[num_tokens, num_heads, head_dim]`, and the log-sum-exp is `[num_heads, num_tokens]`.
    Each pair holds the queries' value, then the keys'. `scaled_dot_product_attention` takes no `cu_seqlens` or sliding
    window, and returns no log-sum-exp.
    """
    dropout_p, return_debug_mask = 0.0, False
    output, lse, *_ = _resolve("ops.aten._flash_attention_forward")(
        *(query, key, value, *cu_seqlens, *max_seqlens, dropout_p, causal, return_debug_mask),
        scale=scale,
        window_size_left=window_size_left,
        window_size_right=0 if causal else -1,
    )
    return output, lse


def flash_attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    output: Tensor,
    lse: Tensor,
    grad_output: Tensor,
    cu_seqlens: tuple[Tensor, Tensor],
    max_seqlens: tuple[int, int],
    scale: float,
    causal: bool,
    window_size_left: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `flash_attention_forward`'s query, key and value.

    Ring and cascade attention pass the merged output and log-sum-exp, which autograd would not allow.
    """
    dropout_p = 0.0
    rng_state = torch.zeros(2, dtype=torch.uint64, device=query.device), torch.empty(0, device=query.device)
    return _resolve("ops.aten._flash_attention_backward")(
        *(grad_output, query, key, value, output, lse, *cu_seqlens, *max_seqlens, dropout_p, causal, *rng_state),
        scale=scale,
        window_size_left=window_size_left,
        window_size_right=0 if causal else -1,
    )


def intercept_operators(run: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> AbstractContextManager[Any]:
    """Return a context in which `run(operator, args, kwargs)` stands in for each of this thread's operators."""
    mode = _define_intercepting_mode()()
    mode.run = run
    return mode


@cache
def _define_intercepting_mode() -> Any:
    def dispatch(mode: Any, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return mode.run(operator, args, kwargs or {})

    base = TORCH.get(TORCH.import_module("torch.utils._python_dispatch"), "TorchDispatchMode")
    return type("InterceptingMode", (base,), {"__torch_dispatch__": dispatch})


def softmax_backward(grad_output: Tensor, output: Tensor) -> Tensor:
    """Return the gradient of a softmax over the last dimension, in one pass. Torch exposes it only to autograd."""
    return _resolve("_softmax_backward_data")(grad_output, output, -1, output.dtype)


@contextmanager
def autograd_inside_operator() -> Iterator[None]:
    """Let autograd record within a custom operator. Torch turns it off there in a way that `enable_grad` leaves."""
    set_excluded, keys = _resolve("_C._SetExcludeDispatchKeyGuard"), _resolve("_C.DispatchKey")
    with ExitStack() as stack:
        for name in ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView"):
            stack.enter_context(set_excluded(TORCH.get(keys, name), False))
        yield


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    """Make `torch.compile` treat one dimension as dynamic, or fail. The public `dynamic=True` takes them all."""
    _dynamo("mark_dynamic")(tensor, dim)


def allow_graphs(count: int) -> AbstractContextManager[None]:
    """Return a context in which a compiled function may have this many graphs. Torch 2.11 has no argument for it."""
    return _dynamo("config").patch(recompile_limit=count)


def is_compile_error(error: Exception) -> bool:
    """Whether `torch.compile` raised this while it compiled, and so before any of the graph ran."""
    shapes = TORCH.import_module("torch.fx.experimental.symbolic_shapes")
    dynamo_errors = _dynamo("exc.TorchDynamoException"), _dynamo("exc.FailOnRecompileLimitHit")
    return isinstance(error, (*dynamo_errors, TORCH.get(shapes, "ConstraintViolationError")))


def supported_inductor_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return those of `torch.compile`'s options that this version has. It refuses any other."""
    known = TORCH.get(TORCH.import_module("torch._inductor"), "list_options")()
    return {name: value for name, value in options.items() if name in known}


@cache
def _dynamo(path: str) -> Any:
    """Imported late, since that takes seconds."""
    return TORCH.get(TORCH.import_module("torch._dynamo"), path)


def prepack_onednn_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Return `F.linear` with `weight` reordered once for oneDNN. Publicly, only `torch.compile` does that."""
    expected_batch_size = 64
    packed = _resolve("ops.mkldnn._reorder_linear_weight")(weight.detach(), expected_batch_size)
    linear = _resolve("ops.mkldnn._linear_pointwise.default")
    return lambda inputs: linear(inputs, packed, bias, "none", [], "")  # No activation is fused.


def cpu_has_avx512_bf16() -> bool:
    """Whether the CPU has AVX-512's bfloat16 dot product. `get_cpu_capability` says only AVX512."""
    return _resolve("cpu._is_avx512_bf16_supported")()


def cpu_has_amx() -> bool:
    """Whether the CPU has Intel's AMX matrix units. `get_cpu_capability` says only AVX512."""
    return _resolve("cpu._is_amx_tile_supported")()


@cache
def cpu_has_float16_matmul() -> bool:
    """Whether oneDNN has float16 matmuls for this CPU, as with AVX512-FP16. Torch otherwise uses plain loops."""
    return torch.backends.mkldnn.is_available() and _resolve("ops.mkldnn._is_mkldnn_fp16_supported")()


def force_num_threads(num_threads: int) -> None:
    """Set torch's number of threads, even in a vLLM worker, which replaces `torch.set_num_threads` by a no-op."""
    _resolve("_C.set_num_threads")(num_threads)


def was_written_in_place(tensor: Tensor) -> bool:
    """Whether an operator has changed a tensor, or a view of it, since it was made. Only autograd keeps count."""
    return TORCH.get(tensor, "_version") > 0


def count_storage_references(tensor: Tensor) -> int:
    """Count the references to a tensor's storage. Each live view of the tensor adds one.

    Torch has no public way to ask whether other code has kept a view of a buffer.
    """
    return TORCH.get(torch, "_C._storage_Use_Count")(TORCH.get(tensor.untyped_storage(), "_cdata"))


# The classes and functions that DCP pickles in `.metadata`. Megatron's writer adds its plans, which are dataclasses.
_DCP_METADATA_GLOBALS = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata|planner):_?[A-Z]\w+"
    r"|torch\.distributed\.checkpoint\.filesystem:_StorageInfo"
    r"|torch:Size|torch\.serialization:_get_layout|pathlib(\._local)?:PosixPath"
    r"|megatron\.[\w.]+:MCore(Metadata|SavePlan)"
)


@cache
def _dtensor_class() -> Any:
    """Imported late, since an engine's process uses this module and has no need of DTensor's slow import."""
    from torch.distributed.tensor import DTensor

    return DTensor


def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a DTensor, or a plain tensor whole, detached from autograd.

    `DTensor.to_local` goes through an autograd function, and this runs for every parameter of every micro-batch.
    """
    try:
        return (tensor._local_tensor if isinstance(tensor, _dtensor_class()) else tensor).detach()
    except AttributeError:
        raise TORCH.incompatible("DTensor._local_tensor") from None


def with_local_shard(tensor: Tensor, shard: Tensor) -> Tensor:
    """Wrap `shard` in the mesh and placements of `tensor`: the inverse of `local_shard`.

    `DTensor.from_local` would move a shard that is on the host to the mesh's device.
    """
    if not isinstance(tensor, _dtensor_class()):
        return shard
    return _dtensor_class()(shard, TORCH.get(tensor, "_spec"), requires_grad=False)


def local_shard_offset(tensor: Any) -> tuple[int, ...]:
    """Return where this rank's shard of a DTensor starts in each dimension, which DTensor does not expose."""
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

    This is `FSDPModule.reset_iter_state`, which torch 2.11 lacks, and which would leave the gradients that are not yet
    reduce-scattered to be added to the next pass's. Every collective in flight must be able to finish.
    """
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
    else:
        _reset_fsdp_iteration_by_hand(root)
    for state in TORCH.get(TORCH.get(root, "_get_fsdp_state")(), "_state_ctx.all_states"):
        group = TORCH.get(state, "_fsdp_param_group")
        for parameter in TORCH.get(group, "fsdp_params") if group else ():
            TORCH.replace(parameter, "unsharded_accumulated_grad", None)
            if hasattr(parameter, "_unsharded_param"):  # From its first all-gather on.
                TORCH.get(parameter, "unsharded_param").grad = None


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
            TORCH.replace(group, "_partial_reduce_output", None)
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
