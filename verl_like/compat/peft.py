"""Every use of PEFT's private API."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from verl_like.compat.guard import Library

_PEFT = Library("peft")


@contextmanager
def bypass_lora_layers(layers: Sequence[Any]) -> Iterator[None]:
    """Make these LoRA layers compute their base layers alone until the block ends.

    The public `enable_adapters(False)` also clears `requires_grad`, from which FSDP works out its dtypes in the first
    forward pass.
    """
    if layers:
        _PEFT.get(layers[0], "_disable_adapters")
    try:
        for layer in layers:
            layer._disable_adapters = True
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def is_refused_target(config: Any, model: Any, name: str) -> bool:
    """Return whether PEFT refuses a LoRA layer on the modules of this name, as it does on some of Mamba's.

    Publicly it only says so by failing to adapt the whole model.
    """
    check = _PEFT.get(_PEFT.import_module("peft.tuners.tuners_utils"), "_check_lora_target_modules_mamba")
    try:
        check(config, model, name)
    except ValueError:
        return True
    return False
