"""Finds a model's mixers, the modules other than attention that mix tokens, and adapts them to packed rows.

A mixer is known by the functions that it calls. Its own `forward` still runs, with those functions replaced.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from verl_like.compat.transformers import is_stateful, no_split_class_names
from verl_like.compat.transformers_mixers import clone_methods, find_torch_functions, find_used_names
from verl_like.models.recurrent.functions import CONVOLUTIONS, FUSED_MIXERS, SCANS

_STAND_INS = CONVOLUTIONS | SCANS | FUSED_MIXERS
# What a module names if it keeps a state in Transformers' cache, and the functions that carry such a state.
_USES_STATE = (
    (re.compile(r"conv_states?$"), CONVOLUTIONS.keys()),
    (re.compile(r"recurrent_states?$|ssm_states?$|linear_cache$"), SCANS.keys()),
)
_RECURRENT_LAYER_TYPE = re.compile(r"linear_attention|mamba|conv|hybrid|recurrent")


def find_mixers(model: nn.Module) -> list[nn.Module]:
    """Return the modules, in a model or a part of one, that call a known convolution or scan."""
    return [module for module in model.modules() if _is_mixer(module)]


def adapt_mixers(model: Any) -> Callable[[], None]:
    """Make the text model's mixers run over the pass of a `RecurrentContext`. Return a function that undoes it."""
    return _replace_functions(model, lambda _: _STAND_INS)


@contextmanager
def reference_mixers(model: Any) -> Iterator[None]:
    """Within the block, make mixers that are not adapted call Transformers' own functions in plain torch.

    Where fla or mamba-ssm is installed, it would call their kernels, which round float32 and need dense weights.
    """
    undo = _replace_functions(model, lambda mixer: find_torch_functions(mixer, _STAND_INS))
    try:
        yield
    finally:
        undo()


def describe_unknown_mixer(model: Any) -> str | None:
    """Say why the text model's state would leak between the sequences of a packed row, if its code or config shows it.

    A probe alone could miss a state that fades slowly, or that is read only past some length.
    """
    text_model = model.get_decoder()
    layer_classes = no_split_class_names(text_model)
    layers = [module for module in text_model.modules() if type(module).__name__ in layer_classes]
    for module in (module for layer in layers or [text_model] for module in layer.modules()):
        if _keeps_unknown_state(module):
            return f"its {type(module).__name__} mixes tokens in an unknown way"
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    if (is_stateful(model) or any(map(_RECURRENT_LAYER_TYPE.search, layer_types))) and not find_mixers(text_model):
        return "it has recurrent layers of an unknown kind"
    return None


def _replace_functions(
    model: Any, find_replacements: Callable[[nn.Module], Mapping[str, Callable[..., Any]]]
) -> Callable[[], None]:
    clones = {mixer: clone_methods(mixer, find_replacements(mixer)) for mixer in find_mixers(model.get_decoder())}
    for mixer, methods in clones.items():
        vars(mixer).update(methods)

    def undo() -> None:
        for mixer, methods in clones.items():
            for name in methods:
                del vars(mixer)[name]

    return undo


def _is_mixer(module: nn.Module) -> bool:
    return not find_used_names(module).isdisjoint(CONVOLUTIONS | SCANS)


def _keeps_unknown_state(module: nn.Module) -> bool:
    names = find_used_names(module)
    if any(any(map(state.search, names)) and names.isdisjoint(functions) for state, functions in _USES_STATE):
        return True
    has_convolution = any(isinstance(child, nn.Conv1d) and child.kernel_size != (1,) for child in module.children())
    return has_convolution and names.isdisjoint(CONVOLUTIONS)
