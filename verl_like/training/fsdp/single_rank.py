"""One rank has nothing to gather or reduce. FSDP serves it only to cast the weights, and else would just copy them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from verl_like.models.network import Network
from verl_like.models.weights.dummy import replace_parameters
from verl_like.models.weights.names import saved_tensors
from verl_like.platforms.kernels import Kernels
from verl_like.training.offload import local


def leave_whole(network: Network, at_hand: Mapping[str, Tensor]) -> None:
    """Give memory to a network that has no weights yet. Those that are `at_hand` are used where they lie."""
    taken = {id(tensor): at_hand[name] for name, tensor in saved_tensors(network.model).items() if name in at_hand}

    def real(old: Tensor) -> Tensor:
        return taken[id(old)] if id(old) in taken else torch.zeros_like(old, device=network.platform.device)

    replace_parameters(network.model, real)


def accumulate_directly(units: list[nn.Module], kernels: Kernels) -> None:
    """Each gradient is added to its master weight's as soon as it exists. FSDP, which copies them twice, finds none."""
    for unit in units:
        masters = {
            parameter: (module, name)
            for module in unit.modules()
            for name, parameter in module.named_parameters(recurse=False)
            if parameter.requires_grad
        }
        unit.register_forward_pre_hook(partial(_watch_copies, masters, kernels))


def _watch_copies(masters: dict[Any, tuple[nn.Module, str]], kernels: Kernels, *_: Any) -> None:
    """At a unit's first pass, when FSDP has put the copies that it computes with in their places. It keeps them."""
    while masters:
        master, (module, name) = masters.popitem()
        if (copy := getattr(module, name)) is not master:
            copy.register_post_accumulate_grad_hook(partial(_hand_over, master, kernels))


def _hand_over(master: Tensor, kernels: Kernels, copy: Tensor) -> None:
    grad, copy.grad = copy.grad, None
    assert grad is not None
    if master.grad is None:
        master.grad = torch.zeros_like(master)
    kernels.accumulate(local(master.grad), grad)
