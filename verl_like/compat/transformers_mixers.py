"""Reading and rebinding the functions that a Transformers module calls as globals of its source file.

A mixer's convolution and scan are such functions, not submodules. Patching the file would change every other model of
the family in the process.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from verl_like.compat.transformers import clone_function


def find_used_names(module: Any) -> frozenset[str]:
    """Return the globals and attributes that `forward` names, with those of the methods and helpers that it calls."""
    return _find_class_names(module.__class__)


def clone_methods(module: nn.Module, replacements: Mapping[str, Callable[..., Any]]) -> dict[str, MethodType]:
    """Return bound copies of those of a module's methods that call any of these globals, in which they are replaced.

    The helpers between a method and such a global are copied too. Decorators are left out.
    """
    methods = _find_methods(type(module))
    callers = {name: method for name, method in methods.items() if _find_names(method) & replacements.keys()}
    return {name: MethodType(_clone(method, replacements), module) for name, method in callers.items()}


def find_torch_functions(module: nn.Module, names: Collection[str]) -> dict[str, FunctionType]:
    """Return these globals of a module's source file without their decorators, which select other packages' kernels."""
    namespace = _find_methods(type(module))["forward"].__globals__
    return {name: function for name in names if (function := _unwrap(namespace.get(name)))}


def bypass_kernel_dispatch(module: nn.Module) -> None:
    """Make a module skip the wrapper that `kernels`, where it is installed, puts around its class's `forward`.

    The wrapper selects kernels from the Hub, which are never loaded here. It does so by setting a variable, which
    `torch.compile` refuses in a recomputed layer.
    """
    forward: Any = type(module).forward
    if "forward" not in vars(module) and getattr(forward, "__globals__", {}).get("__name__", "").startswith("kernels."):
        vars(module)["forward"] = MethodType(getattr(forward, "__wrapped__", forward), module)


@cache
def _find_class_names(module_class: type) -> frozenset[str]:
    return frozenset(name for method in _find_methods(module_class).values() for name in _find_names(method))


def _find_methods(module_class: type) -> dict[str, FunctionType]:
    """Return `forward`, and the methods that it reaches."""
    methods, pending = {}, ["forward"]
    while pending:
        name = pending.pop()
        method = _unwrap(inspect.getattr_static(module_class, name, None))
        if method and name not in methods:
            methods[name] = method
            pending += _walk_names(method.__code__)
    return methods


def _find_helpers(function: FunctionType) -> dict[str, FunctionType]:
    """Return the functions of its own source file that a function names."""
    found = {name: _unwrap(function.__globals__.get(name)) for name in _walk_names(function.__code__)}
    return {name: each for name, each in found.items() if each and each.__globals__ is function.__globals__}


def _find_names(function: FunctionType) -> set[str]:
    names: set[str] = set()
    pending = [function]
    while pending:
        current = pending.pop()
        pending += [helper for name, helper in _find_helpers(current).items() if name not in names]
        names.update(_walk_names(current.__code__))
    return names


def _walk_names(code: CodeType) -> Iterator[str]:
    """Yield the names in a function's code, and in its comprehensions and inner functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_names(constant)


def _clone(function: FunctionType, replacements: Mapping[str, Callable[..., Any]]) -> FunctionType:
    helpers = {
        name: _clone(helper, replacements)
        for name, helper in _find_helpers(function).items()
        if name not in replacements and _find_names(helper) & replacements.keys()
    }
    return clone_function(function, {**helpers, **replacements})


def _unwrap(value: Any) -> FunctionType | None:
    """Return the plain function under its decorators, if this is one."""
    if isinstance(value, nn.Module):  # Where `kernels` is installed, it turns a function into a module that calls it.
        value = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    value = inspect.unwrap(value) if isinstance(value, FunctionType) else None
    return value if isinstance(value, FunctionType) else None
