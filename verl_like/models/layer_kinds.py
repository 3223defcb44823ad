"""Tells apart the modules of a Transformers model that LoRA and quantization must treat differently."""

import inspect
import re
from collections.abc import Callable, Collection, Iterator
from functools import cache

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_ROUTER_CLASS = re.compile(r"Router$|TopKGating$", re.IGNORECASE)
_ROUTER_NAMES = ("gate", "router")
_WEIGHT_READ = re.compile(r"\bself\.(\w+)\.weight\b(?!\.(?:dtype|device|shape|size)\b)")
_INITIALIZER = re.compile("init|reset")


def is_linear(module: nn.Module) -> bool:
    """Return whether a module is a linear layer. GPT-2's Conv1D is one, with its weight transposed."""
    return isinstance(module, nn.Linear | Conv1D)


def is_irregular_linear(module: nn.Module) -> bool:
    """Return whether a subclass of Linear maps features otherwise than its base class, as a grouped one does."""
    if not isinstance(module, nn.Linear) or type(module).forward is nn.Linear.forward:
        return False
    try:
        output = module(module.weight.new_zeros(1, 3, module.in_features))
    except (RuntimeError, TypeError, ValueError):  # It takes other inputs.
        return True
    return not isinstance(output, Tensor) or output.shape != (1, 3, module.out_features)


def is_inside(path: str, ancestors: Collection[str]) -> bool:
    """Return whether a dotted path is one of `ancestors`, or lies below one."""
    parts = path.split(".")
    return any(".".join(parts[:length]) in ancestors for length in range(1, len(parts) + 1))


def find_selectors(model: nn.Module) -> set[str]:
    """Return the paths of the modules that make a discrete choice: MoE routers, and sparse attention's indexers.

    A small change to their weights flips a choice, and an indexer gets no gradient at all.
    """
    return {
        path
        for path, name, module, parent in _iter_children(model)
        if _ROUTER_CLASS.search(type(module).__name__)
        or (name in _ROUTER_NAMES and hasattr(parent, "experts"))
        or name == "indexer"
        or "@torch.no_grad" in _read_source(type(module).forward)
    }


def find_bypassed_linears(model: nn.Module) -> set[str]:
    """Return the paths of the linear layers whose weight the parent computes with, as Mamba does with `out_proj`'s.

    The parent's source is read, since a trial run would miss the paths that only a GPU's kernels take.
    """
    return {
        path
        for path, name, module, parent in _iter_children(model)
        if is_linear(module) and name in _find_weight_reads(parent)
    }


def _iter_children(model: nn.Module) -> Iterator[tuple[str, str, nn.Module, nn.Module]]:
    """Yield each module's path, its name in its parent, itself and that parent."""
    for prefix, parent in model.named_modules():
        for name, module in parent.named_children():
            yield f"{prefix}.{name}".removeprefix("."), name, module, parent


def _find_weight_reads(module: nn.Module) -> set[str]:
    """Return each NAME for which a module uses the values of `self.NAME.weight`, other than to initialize them."""
    methods = [method for name, method in vars(type(module)).items() if not _INITIALIZER.search(name)]
    return {
        name for method in filter(inspect.isfunction, methods) for name in _WEIGHT_READ.findall(_read_source(method))
    }


@cache
def _read_source(function: Callable[..., object]) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):  # It was defined at a prompt, or its file is gone.
        return ""
