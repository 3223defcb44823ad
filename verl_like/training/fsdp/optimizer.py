"""The optimizer of FSDP-sharded parameters: gradient clipping, then AdamW, or Muon with AdamW."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.adamw import adamw

from verl_like.compat.torch import foreach_mul_, local_shard
from verl_like.config.sections.training import OptimConfig
from verl_like.errors import UserError
from verl_like.parallel.dims import ParallelDims
from verl_like.platforms import Platform
from verl_like.training.engine import HF_MODEL_DIR
from verl_like.training.fsdp.muon import Muon
from verl_like.training.hidden_matrices import find_hidden_matrices
from verl_like.training.offload import Offload

# The names of the moments, here and in a checkpoint.
_ADAMW_MOMENTS = ("exp_avg", "exp_avg_sq")
_MUON_MOMENT = "momentum"


class ShardedOptimizer:
    """Updates this rank's shards of the trainable parameters. With `optimizer=muon`, Muon takes the hidden matrices.

    The moments exist from the start, so a model that has not stepped yet saves and loads like any other. With
    `optimizer_offload` they stay on the host, and come to the device one parameter at a time.
    """

    def __init__(
        self,
        model: nn.Module,
        config: OptimConfig,
        parallel: ParallelDims,
        platform: Platform,
        compute_dtype: torch.dtype,
    ) -> None:
        self._config, self._platform = config, platform
        self._role = parallel.role
        self._dp_replicate = parallel.dp_replicate
        self._fused = platform.has_fused_adamw
        self._steps = 0
        self._params = {name: param for name, param in model.named_parameters() if param.requires_grad}
        matrices = find_hidden_matrices(model) if config.optimizer == "muon" else {}
        self._matrices = {name: matrix for name, matrix in matrices.items() if name in self._params}
        # Newton-Schulz need be no more precise than the gradient that it is given.
        matmul_dtype = compute_dtype if platform.has_native_matmul(compute_dtype) else torch.float32
        self._muon = Muon(self._matrices, config, matmul_dtype)
        self._moments: dict[str, dict[str, Tensor]] = {}
        self._offloads: dict[str, Offload] = {}
        for name, param in self._params.items():
            kinds = (_MUON_MOMENT,) if name in self._matrices else _ADAMW_MOMENTS
            for kind in kinds:
                self._moments.setdefault(kind, {})[name] = torch.zeros_like(param)
            if parallel.optimizer_offload:
                moments = [self._moments[kind][name] for kind in kinds]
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
        self._muon.update_weights(grads, lr)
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
        """Do all that needs these parameters' moments. Muon's direction is left in `grads`."""
        for name in filter(self._matrices.__contains__, names):
            self._muon.update_momentum(local_shard(self._moments[_MUON_MOMENT][name]), grads[name])
        if others := [name for name in names if name not in self._matrices]:
            self._update_by_adamw(others, grads, lr)

    def _update_by_adamw(self, names: list[str], grads: dict[str, Tensor], lr: float) -> None:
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
            offloaded = filter(self._offloads.__contains__, moments)
            state[kind] = moments | {name: self._offloads[name].current_view(moments[name]) for name in offloaded}
        yield state
        self._steps = state["steps"]

    def check_can_load(self, directory: Path, saved_keys: Iterable[str]) -> None:
        """Refuse a role's checkpoint, which has tensors of these keys, if another optimizer wrote it."""
        has_muon_state = any(key.startswith(f"optimizer.{_MUON_MOMENT}.") for key in saved_keys)
        if has_muon_state != bool(self._matrices):
            saved = "muon" if has_muon_state else "adamw"
            raise UserError(
                f"{directory} holds the state of {self._role}.optim.optimizer={saved}, which {self._config.optimizer} "
                f"cannot use. Set it back, or start a new run from the weights in {directory / HF_MODEL_DIR}."
            )


def _compute_squared_norm(tensor: Tensor) -> Tensor:
    """Sum row by row, which makes no copy. One float32 norm over millions of entries would lose digits on a CPU."""
    return torch.linalg.vector_norm(tensor, dim=-1).square().sum()
