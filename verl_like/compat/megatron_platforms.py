"""Running Megatron-Core on a CPU. It hard-codes CUDA throughout and has no option for another device."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from verl_like.compat.guard import Library

MEGATRON = Library("megatron-core")
TORCH = Library("torch")

_TENSOR_FACTORIES = ("empty", "zeros", "ones", "tensor")

_is_cuda_redirected = False


@contextmanager
def redirect_cuda_to_cpu() -> Iterator[None]:
    """Patch torch and Megatron so that Megatron's CUDA calls run on the CPU, until the block ends. It may be nested.

    The patches are undone because other roles, and under the local launcher the user's own code, share the process.
    """
    global _is_cuda_redirected
    if _is_cuda_redirected:
        yield
        return
    patches = _build_cpu_patches()
    with ExitStack() as stack:
        # Megatron's `torch.compile`d functions would need a compiler, and minutes.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for library, owner, replacements in patches:
            for name, replacement in replacements.items():
                stack.enter_context(library.patched(owner, name, replacement))
        _is_cuda_redirected = True
        try:
            yield
        finally:
            _is_cuda_redirected = False


def _build_cpu_patches() -> list[tuple[Library, Any, dict[str, Any]]]:
    """Each module or class to patch, with its library's guard and the replacements by attribute name."""
    random = MEGATRON.import_module("megatron.core.tensor_parallel.random")
    token_dispatcher = MEGATRON.import_module("megatron.core.transformer.moe.token_dispatcher")
    factories = {name: _redirect_factory(getattr(torch, name)) for name in _TENSOR_FACTORIES}
    tensor_methods = {"cuda": lambda tensor, *_, **__: tensor, "type": _report_cuda_type(torch.Tensor.type)}
    cuda_functions = {
        "current_device": lambda: torch.device("cpu"),
        "synchronize": lambda *_: None,
        "Stream": _NoOpStream,
        "current_stream": _NoOpStream,
        "stream": lambda _: nullcontext(),
        "manual_seed": lambda _: None,
        "get_rng_state": torch.get_rng_state,
    }
    rng_functions = {
        "_get_cuda_rng_state": lambda *_, **__: torch.get_rng_state(),
        "_set_cuda_rng_state": lambda *_, **__: None,
    }
    return [
        (TORCH, torch, factories),
        (TORCH, torch.Tensor, tensor_methods),
        (TORCH, torch.cuda, cuda_functions),
        (MEGATRON, random, rng_functions),
        (MEGATRON, token_dispatcher, {"maybe_move_tensor_to_cpu": _skip_move_to_cpu}),
    ]


class _NoOpStream:
    """A stand-in for a CUDA stream and for its events. On a CPU all work is already done."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self.wait_stream = self.synchronize = lambda *_: None
        self.record_event = lambda: self


def _redirect_factory(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Wrap a tensor factory so that `device="cuda"` means the CPU."""

    def create(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return create


def _report_cuda_type(tensor_type: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `Tensor.type` to name CUDA's types, such as `torch.cuda.FloatTensor`, which Megatron asserts on."""

    def cuda_type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = tensor_type(tensor, *args, **kwargs)
        return "torch.cuda" + result.removeprefix("torch") if isinstance(result, str) else result

    return cuda_type


def _skip_move_to_cpu(value: Any, as_numpy: bool = False, **_: Any) -> Any:
    return value.numpy() if as_numpy and isinstance(value, torch.Tensor) else value
