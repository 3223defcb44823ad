"""Swaps the platform's kernels (matmul, RMSNorm, SwiGLU, RoPE) into a Transformers model.

Modules are recognized by their structure, so a class is patched only after it gives the same output on a test input.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from verl_like.compat.transformers import clone_forward_with_rope, find_rope_function
from verl_like.platforms.kernels import Kernels


class _Patch(NamedTuple):
    """A replacement for a module's `forward`, and the check that it computes the same."""

    forward: Callable[..., Any]
    check: Callable[[], bool]


@torch.no_grad()
def fuse(model: nn.Module, kernels: Kernels) -> list[nn.Module]:
    """Patch the `forward` of each module that a kernel covers, and return those modules. Weights must be float32."""
    passed_check: dict[type, bool] = {}
    fused = []
    for module in model.modules():
        if "forward" in vars(module):  # Already adapted to packed rows.
            continue
        for match in (_match_linear, _match_rms_norm, _match_swiglu_mlp, _match_rope_attention):
            if patch := match(module, kernels):
                if type(module) not in passed_check:
                    passed_check[type(module)] = patch.check()
                if passed_check[type(module)]:
                    vars(module)["forward"] = patch.forward
                    fused.append(module)
    return fused


def unfuse(modules: list[nn.Module]) -> None:
    """Restore the original `forward` of the modules that `fuse` returned."""
    for module in modules:
        del vars(module)["forward"]


def _select(kernels: Kernels) -> Kernels:
    return kernels.traceable() if torch.compiler.is_dynamo_compiling() else kernels


def _match_linear(module: Any, kernels: Kernels) -> _Patch | None:
    if type(module) is not nn.Linear:
        return None
    return _Patch(lambda inputs: _select(kernels).linear(inputs, module.weight, module.bias), check=lambda: True)


def _match_rms_norm(module: Any, kernels: Kernels) -> _Patch | None:
    if not hasattr(module, "variance_epsilon") or [name for name, _ in module.named_parameters()] != ["weight"]:
        return None
    if len(inspect.signature(module.forward).parameters) != 1:  # A gated norm.
        return None

    def forward(inputs: Tensor) -> Tensor:
        if inputs.dtype != module.weight.dtype:
            return type(module).forward(module, inputs)
        return _select(kernels).rms_norm(inputs, module.weight, module.variance_epsilon)

    def check() -> bool:
        inputs = _test_input((1, 2, module.weight.shape[-1]), module.weight.device)
        return _outputs_match(forward, module.forward, [inputs])

    return _Patch(forward, check)


def _match_swiglu_mlp(module: Any, kernels: Kernels) -> _Patch | None:
    if {name for name, _ in module.named_children()} != {"gate_proj", "up_proj", "down_proj", "act_fn"}:
        return None

    def forward(inputs: Tensor) -> Tensor:
        return module.down_proj(_select(kernels).swiglu(module.gate_proj(inputs), module.up_proj(inputs)))

    def check() -> bool:
        weight = module.up_proj.weight
        inputs = _test_input((1, 2, weight.shape[1]), weight.device)
        # The small row exposes an activation other than SiLU, and the large row exposes a clamp.
        return _outputs_match(forward, module.forward, [inputs * inputs.new_tensor([[1], [50]])])

    return _Patch(forward, check)


def _match_rope_attention(module: Any, kernels: Kernels) -> _Patch | None:
    original = find_rope_function(module)
    if original is None:
        return None
    replacement = partial(_apply_rope, kernels, original)

    def check() -> bool:
        query = _test_input((1, 2, 3, 8), next(module.parameters()).device)
        angles = query[:, 0, :, :4].repeat(1, 1, 2)
        return _outputs_match(replacement, original, [query, -query, angles.cos(), angles.sin()])

    return _Patch(clone_forward_with_rope(module, replacement), check)


def _apply_rope(kernels: Kernels, original: Callable[..., Any], *args: Tensor, **kwargs: Any) -> Any:
    """Apply RoPE to a query and key of `[1, heads, num_tokens, head_dim]`. Any other call goes to `original`."""
    if kwargs or len(args) != 4:
        return original(*args, **kwargs)
    query, key, cos, sin = args
    if any(x.shape[:1] + x.shape[2:] != cos.shape for x in (query, key)) or len(cos) != 1 or cos.ndim != 3:
        return original(*args)
    cos, sin, kernels = cos[0], sin[0], _select(kernels)
    return tuple(kernels.apply_rope(x.squeeze(0).transpose(0, 1), cos, sin).transpose(0, 1)[None] for x in (query, key))


def _test_input(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(device) + 0.5


def _outputs_match(replacement: Callable[..., Any], original: Callable[..., Any], inputs: list[Tensor]) -> bool:
    try:
        expected, actual = (torch.cat(list(function(*inputs))) for function in (original, replacement))
        return bool(((actual - expected).norm(dim=-1) <= 1e-4 * expected.norm(dim=-1)).all())
    except (RuntimeError, TypeError, IndexError):  # The module has another signature or output shape.
        return False
