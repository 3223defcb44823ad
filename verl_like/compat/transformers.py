"""Every use of Transformers' private API. Importing this module loads none of Transformers' modelling code."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import cache
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor

from verl_like.compat.guard import Library

_TRANSFORMERS = Library("transformers")
_ROPE_FUNCTION = "apply_rotary_pos_emb"


def get_attn_implementation(config: Any) -> str:
    """Return the name of the attention function that a config selects. Only the setter is public."""
    return _TRANSFORMERS.get(config, "_attn_implementation")


def swap_experts_implementation(config: Any, implementation: str | None) -> str | None:
    """Select how MoE layers run their experts, and return the previous choice.

    The public setter skips any model class whose source it cannot inspect, and resolves the name anew.
    """
    return _TRANSFORMERS.replace(config, "_experts_implementation", implementation)


def no_split_class_names(model: Any) -> Collection[str]:
    """Return the class names of a model's decoder layers, which no public attribute lists."""
    return _TRANSFORMERS.get(model, "_no_split_modules") or ()


def initialize_buffers(model: Any) -> None:
    """Run a model's initializer on its buffers alone, by marking its parameters as `from_pretrained` marks loaded ones.

    If the mark is renamed, the parameters are initialized too, which on the meta device only costs time.
    """
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    model.initialize_weights()


def is_stateful(model: Any) -> bool:
    """Return whether a model is marked as carrying a recurrent state, as Mamba is in Transformers 5.19.

    By 5.25 the mark is gone, so this is False there, and callers must also read the config's `layer_types`.
    """
    return getattr(model, "_is_stateful", False)


def has_expert_gate(module: Any) -> bool:
    """Return whether a module implements Transformers' interface for fused experts, which has no base class."""
    return hasattr(module, "_apply_gate")


def apply_expert_gate(experts: Any, gate_up: Tensor) -> Tensor:
    """Apply the experts' gated activation, usually SwiGLU: `[num_tokens, 2 * ffn_size]` to `[num_tokens, ffn_size]`.

    The public `forward` runs it only together with both matmuls, over all of the experts.
    """
    return experts._apply_gate(gate_up)


def save_remote_code(model: Any, config: Any, directory: Path) -> None:
    """Copy the source files of a `trust_remote_code` model to `directory`, and list them in `config.auto_map`.

    Publicly only `save_pretrained` does this, and it also writes the weights.
    """
    if _TRANSFORMERS.get(model, "_auto_class"):
        resolve("transformers.dynamic_module_utils", "custom_object_save")(model, directory, config)


def find_optional_file(model_path: str, name: str, revision: str | None) -> str | None:
    """Return the local path of a model's file, downloading it if need be, or None if the model has no such file.

    Without the private argument, a missing file raises the same OSError as a failed download.
    """
    cached_file = resolve("transformers.utils", "cached_file")
    return cached_file(model_path, name, revision=revision, _raise_exceptions_for_missing_entries=False)


def find_rope_function(module: Any) -> Callable[..., Any] | None:
    """Return the `apply_rotary_pos_emb` that a module's `forward` calls as a global, if it calls one."""
    forward = inspect.unwrap(type(module).forward)
    if isinstance(forward, FunctionType) and _ROPE_FUNCTION in forward.__code__.co_names:
        return forward.__globals__.get(_ROPE_FUNCTION)
    return None


def clone_forward_with_rope(module: Any, rope_function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a copy of an attention module's bound `forward` in which `apply_rotary_pos_emb` is `rope_function`."""
    return clone_forward(module, {_ROPE_FUNCTION: rope_function})


def clone_forward(module: Any, replacements: Mapping[str, Any]) -> Callable[..., Any]:
    """Return a copy of a module's bound `forward`, without its decorators, in which these globals are replaced."""
    return MethodType(clone_function(inspect.unwrap(type(module).forward), replacements), module)


def clone_function(function: Any, replacements: Mapping[str, Any]) -> FunctionType:
    """Return a copy of a function in which these globals are replaced.

    RoPE, scans and the like are functions of a model's source file, not submodules, and patching that file would
    change every other model of the family in the process.
    """
    namespace = {**function.__globals__, **replacements}
    del namespace["__name__"]  # By that name, `torch.compile` would look the globals up in the original file.
    clone = FunctionType(function.__code__, namespace, argdefs=function.__defaults__, closure=function.__closure__)
    clone.__kwdefaults__ = function.__kwdefaults__
    return clone


@cache
def resolve(module: str, name: str) -> Any:
    """Return a private name of one of Transformers' modules, behind the version guard."""
    return _TRANSFORMERS.get(_TRANSFORMERS.import_module(module), name)
