"""AdamW with gradient clipping over FSDP-sharded parameters."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.adamw import adamw

from verl_like.compat.torch import foreach_mul_, local_shard
from verl_like.config.sections.training import OptimConfig
from verl_like.parallel.dims import ParallelDims
from verl_like.platforms import Platform
from verl_like.training.offload import Offload


class ShardedAdamW:
    """AdamW on this rank's shards of the trainable parameters.

    The moments exist from the start, so a model that has not stepped yet saves and loads like any other. With
    `optimizer_offload` they stay on the host, and come to the device one parameter at a time.
    """

    def __init__(self, model: nn.Module, config: OptimConfig, parallel: ParallelDims, platform: Platform) -> None:
        self._config, self._platform = config, platform
        self._dp_replicate = parallel.dp_replicate
        self._fused = platform.has_fused_adamw
        self._steps = 0
        self._params = {name: param for name, param in model.named_parameters() if param.requires_grad}
        self._moments: dict[str, dict[str, Tensor]] = {"exp_avg": {}, "exp_avg_sq": {}}
        self._offloads: dict[str, Offload] = {}
        for name, param in self._params.items():
            for by_name in self._moments.values():
                by_name[name] = torch.zeros_like(param)
            if parallel.optimizer_offload:
                moments = [by_name[name] for by_name in self._moments.values()]
                self._offloads[name] = Offload(platform, partial(list, moments))
                self._offloads[name].to_host()

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Clip, update and zero the gradient. Return its norm before clipping; one not finite skips the update."""
        grads = self._take_grads()
        grad_norm = self._compute_grad_norm(grads)
        if not math.isfinite(grad_norm):
            return grad_norm

        if grad_norm > self._config.clip_grad:
            foreach_mul_(list(grads.values()), self._config.clip_grad / (grad_norm + 1e-6))
        if self._offloads:
            for name, offload in self._offloads.items():
                with offload.on_device(wait=False):
                    self._update([name], grads, lr)
            self._platform.synchronize()
        else:
            self._update(list(self._params), grads, lr)
        self._steps += 1
        return grad_norm

    def _take_grads(self) -> dict[str, Tensor]:
        """Detach the local gradients from the parameters. A missing one is zero: momentum and weight decay go on."""
        grads = {}
        for name, param in self._params.items():
            grads[name] = local_shard(torch.zeros_like(param) if param.grad is None else param.grad)
            param.grad = None
        return grads

    def _compute_grad_norm(self, grads: dict[str, Tensor]) -> float:
        squared_norm = torch.stack([_compute_squared_norm(grad) for grad in grads.values()]).sum()
        dist.all_reduce(squared_norm)
        return math.sqrt(squared_norm.item() / self._dp_replicate)  # Under HSDP each replica has added the same sum.

    def _update(self, names: list[str], grads: dict[str, Tensor], lr: float) -> None:
        def select(tensors: Mapping[str, Tensor]) -> list[Tensor]:
            return [local_shard(tensors[name]) for name in names]

        params = select(self._params)
        step_device = params[0].device if self._fused else "cpu"
        beta1, beta2 = self._config.betas
        adamw(
            params=params,
            grads=select(grads),
            exp_avgs=select(self._moments["exp_avg"]),
            exp_avg_sqs=select(self._moments["exp_avg_sq"]),
            max_exp_avg_sqs=[],
            state_steps=[torch.full((), float(self._steps), device=step_device) for _ in names],
            fused=self._fused,
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            lr=lr,
            weight_decay=self._config.weight_decay,
            eps=self._config.eps,
            maximize=False,
        )

    @contextmanager
    def state(self) -> Iterator[dict[str, Any]]:
        """Yield the state dict, to save or to fill in place. Offloaded moments stay on the host."""
        state: dict[str, Any] = {"steps": self._steps}
        for kind, moments in self._moments.items():
            on_host = {name: offload.current_view(moments[name]) for name, offload in self._offloads.items()}
            state[kind] = moments | on_host
        yield state
        self._steps = state["steps"]


def _compute_squared_norm(tensor: Tensor) -> Tensor:
    """Sum row by row, which makes no copy. One float32 norm over millions of entries would lose digits on a CPU."""
    return torch.linalg.vector_norm(tensor, dim=-1).square().sum()
