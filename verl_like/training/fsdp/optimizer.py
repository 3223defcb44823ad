"""AdamW over sharded parameters."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.adamw import adamw

from verl_like.config.schema import OptimConfig
from verl_like.platforms import Platform
from verl_like.training.offload import Offload, local


class ShardedAdamW:
    """The state exists from the start, so a model that has not stepped yet saves and loads like any other.

    With `offload` it lives on the host, and visits the device one parameter at a time.
    """

    def __init__(self, model: nn.Module, config: OptimConfig, replicas: int, offload: bool, platform: Platform) -> None:
        self.config, self._steps, self._replicas, self._fused = config, 0, replicas, platform.has_fused_adamw
        self._parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self._moments: dict[str, dict[str, Tensor]] = {"exp_avg": {}, "exp_avg_sq": {}}
        self._offloads: dict[str, Offload] = {}
        for name, value in self._parameters.items():
            for moments in self._moments.values():
                moments[name] = torch.zeros_like(value)
            if offload:
                self._offloads[name] = Offload(platform, partial(list, [each[name] for each in self._moments.values()]))
                self._offloads[name].to_host()

    @torch.no_grad()
    def step(self, lr: float) -> float:
        # A parameter with no gradient has a zero one: its momentum and weight decay go on.
        grads = {name: local(torch.zeros_like(p) if p.grad is None else p.grad) for name, p in self._parameters.items()}
        for parameter in self._parameters.values():
            parameter.grad = None
        squares = torch.stack([_squared_norm(grad) for grad in grads.values()]).sum()
        dist.all_reduce(squares)
        norm = math.sqrt(squares.item() / self._replicas)
        if not math.isfinite(norm):
            return norm

        if norm > self.config.clip_grad:
            torch._foreach_mul_(list(grads.values()), self.config.clip_grad / (norm + 1e-6))
        for name, offload in self._offloads.items():
            with offload.on_device():
                self._update([name], grads, lr)
        if not self._offloads:
            self._update(list(self._parameters), grads, lr)
        self._steps += 1
        return norm

    def _update(self, names: list[str], grads: dict[str, Tensor], lr: float) -> None:
        tensors: list[Mapping[str, Tensor]] = [self._parameters, grads, *self._moments.values()]
        parameters, gradients, first, second = ([local(by_name[name]) for name in names] for by_name in tensors)
        device = parameters[0].device if self._fused else "cpu"
        beta1, beta2 = self.config.betas
        adamw(
            *(parameters, gradients, first, second, []),
            [torch.full((), float(self._steps), device=device) for _ in names],
            fused=self._fused,
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            lr=lr,
            weight_decay=self.config.weight_decay,
            eps=self.config.eps,
            maximize=False,
        )

    @contextmanager
    def state(self) -> Iterator[dict[str, Any]]:
        """To save, or to fill in place. Offloaded moments stay on the host."""
        state: dict[str, Any] = {"steps": self._steps}
        for kind, moments in self._moments.items():
            state[kind] = moments | {name: each.content_of(moments[name]) for name, each in self._offloads.items()}
        yield state
        self._steps = state["steps"]


def _squared_norm(tensor: Tensor) -> Tensor:
    """Row by row, which makes no copy. One float32 norm over millions of entries would lose digits on a CPU."""
    return torch.linalg.vector_norm(tensor, dim=-1).square().sum()
