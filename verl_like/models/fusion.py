"""Giving a Transformers model the platform's kernels. A layer takes one only if it computes the same on a trial."""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from verl_like.platforms.kernels import Kernels

_ROTATION = "apply_rotary_pos_emb"


@torch.no_grad()
def fuse(model: nn.Module, kernels: Kernels) -> list[nn.Module]:
    """On a model with float32 weights. Returns the modules that now have a `forward` of their own."""
    agrees: dict[type, bool] = {}
    fused = []
    for module in model.modules():
        for recognise in (_linear, _norm, _gated_feed_forward, _rotating_attention):
            if found := recognise(module, kernels):
                forward, trial = found
                if type(module) not in agrees:
                    agrees[type(module)] = trial()
                if agrees[type(module)]:
                    vars(module)["forward"] = forward
                    fused.append(module)
    return fused


def unfuse(modules: list[nn.Module]) -> None:
    for module in modules:
        del vars(module)["forward"]


_Found = tuple[Callable[..., Any], Callable[[], bool]] | None


def _linear(module: Any, kernels: Kernels) -> _Found:
    if type(module) is not nn.Linear:
        return None
    return lambda inputs: kernels.linear(inputs, module.weight, module.bias), lambda: True


def _norm(module: Any, kernels: Kernels) -> _Found:
    if not hasattr(module, "variance_epsilon") or [name for name, _ in module.named_parameters()] != ["weight"]:
        return None

    def forward(inputs: Tensor) -> Tensor:
        if inputs.dtype != module.weight.dtype:
            return type(module).forward(module, inputs)
        return kernels.rms_norm(inputs, module.weight, module.variance_epsilon)

    return forward, lambda: _same(forward, module.forward, _noise(module.weight, 1, 2, module.weight.shape[-1]))


def _gated_feed_forward(module: Any, kernels: Kernels) -> _Found:
    if {name for name, _ in module.named_children()} != {"gate_proj", "up_proj", "down_proj", "act_fn"}:
        return None

    def forward(inputs: Tensor) -> Tensor:
        return module.down_proj(kernels.gated_silu(module.gate_proj(inputs), module.up_proj(inputs)))

    def trial() -> bool:  # The large row shows a clamp, and the small one another activation.
        inputs = _noise(weight := module.up_proj.weight, 1, 2, weight.shape[1])
        return _same(forward, module.forward, inputs * inputs.new_tensor([[1], [50]]))

    return forward, trial


def _rotating_attention(module: Any, kernels: Kernels) -> _Found:
    """Attention calls a function of its file. This module gets a copy of its code in which that name means ours."""
    own = inspect.unwrap(type(module).forward)
    if not isinstance(own, FunctionType) or _ROTATION not in own.__code__.co_names or _ROTATION not in own.__globals__:
        return None
    theirs = own.__globals__[_ROTATION]
    ours = partial(_rotated, kernels, theirs)
    copy = FunctionType(own.__code__, own.__globals__ | {_ROTATION: ours}, None, own.__defaults__, own.__closure__)
    copy.__kwdefaults__ = own.__kwdefaults__

    def trial() -> bool:
        heads = _noise(next(module.parameters()), 1, 2, 3, 8)
        angles = heads[:, 0, :, :4].repeat(1, 1, 2)
        return _same(ours, theirs, heads, -heads, angles.cos(), angles.sin())

    return MethodType(copy, module), trial


def _rotated(kernels: Kernels, theirs: Callable[..., Any], *given: Tensor, **options: Any) -> Any:
    """Queries and keys of [1, heads, tokens, size], and angles of [1, tokens, size]. Anything else is left to it."""
    if options or len(given) != 4 or any(each.shape[:1] + each.shape[2:] != given[2].shape for each in given[:2]):
        return theirs(*given, **options)
    if len(given[2]) != 1 or given[2].ndim != 3:
        return theirs(*given)
    cos, sin = given[2][0], given[3][0]
    return tuple(kernels.rotate(each.squeeze(0).transpose(0, 1), cos, sin).transpose(0, 1)[None] for each in given[:2])


def _noise(like: Tensor, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(like.device) + 0.5


def _same(ours: Callable[..., Any], theirs: Callable[..., Any], *inputs: Tensor) -> bool:
    try:
        expected, found = (torch.cat(list(function(*inputs))) for function in (theirs, ours))
        return bool(((found - expected).norm(dim=-1) <= 1e-4 * expected.norm(dim=-1)).all())
    except (RuntimeError, TypeError, IndexError):  # It takes or gives something else.
        return False
