"""Megatron's optimizer, held to the same AdamW as FSDP's."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.utils import extract_sharded_tensors_and_factories
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from verl_like.config.schema import OptimConfig
from verl_like.platforms import Platform
from verl_like.training.megatron.optimizer_state import sharded_range
from verl_like.training.offload import Offload


class Optimizer:
    """Each data-parallel rank has a slice of the master weights and moments. With `offload` they wait on the host."""

    def __init__(self, stages: list[Any], config: OptimConfig, offload: bool, platform: Platform) -> None:
        shape = stages[0].config
        reducing = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        self.wrapped = [DistributedDataParallel(shape, reducing, stage) for stage in stages]
        settings = OptimizerConfig(
            lr=0.0,
            adam_beta1=config.betas[0],
            adam_beta2=config.betas[1],
            adam_eps=config.eps,
            weight_decay=config.weight_decay,
            clip_grad=config.clip_grad,
            bf16=shape.bf16,
            params_dtype=shape.params_dtype,
            use_distributed_optimizer=True,
        )
        # No overrides: by default norms and biases would not decay.
        self._inner = get_megatron_optimizer(settings, self.wrapped, config_overrides={})
        self._parts = [part for part in self._inner.chained_optimizers if not part.is_stub_optimizer]
        self._inner.step()  # Changes nothing, and makes the state, without which it can neither save nor load.
        self.set_steps(0)
        self._offload = Offload(platform, self._host_tensors)
        if offload:
            self._offload.to_host()

    def _host_tensors(self) -> list[torch.Tensor]:
        moments = [state[name] for state in self._states() for name in ("exp_avg", "exp_avg_sq")]
        # In float32 the master weights are the model's own.
        return moments + [
            master for part in self._parts for group in part.shard_fp32_from_float16_groups for master in group
        ]

    def _states(self) -> list[dict[str, Any]]:
        return [state for part in self._parts for state in part.optimizer.state.values()]

    def set_steps(self, steps: int) -> None:
        """Torch's AdamW counts in each parameter's state, and Transformer Engine's in each group."""
        self._steps = steps
        for state in self._states():
            if "step" in state:
                state["step"] = torch.full_like(state["step"], steps)
        for group in self._inner.param_groups:
            if "step" in group:
                group["step"] = steps

    def step(self, lr: float) -> float:
        finalize_model_grads(self.wrapped)
        for group in self._inner.param_groups:
            group["lr"] = lr
        with self._offload.on_device():
            self._inner.prepare_grads()
            if math.isfinite(norm := float(self._inner.get_grad_norm())):
                self._inner.step()
                self._steps += 1
        self.zero_grad()
        return norm

    def zero_grad(self) -> None:
        self._inner.zero_grad()
        for stage in self.wrapped:
            stage.zero_grad_buffer()

    def gradients(self) -> list[torch.Tensor]:
        return [buffer.grad_data for stage in self.wrapped for buffer in stage.buffers + stage.expert_parallel_buffers]

    def follow_model(self) -> None:
        """After the model's weights were overwritten."""
        with self._offload.on_device():
            self._inner.reload_model_params()

    def sharded_state(self, model_state: dict[str, Any]) -> dict[str, Any]:
        """The count of steps, and views of this rank's master weights and moments, to save or to fill in place.

        Offloaded ones stay on the host. The settings are no part of it: a resumed run has its own.
        """
        saved_as = {each.data: each for each in nested_values(extract_sharded_tensors_and_factories(model_state)[0])}
        pieces = []
        for part, parameter, start in self._ranges():
            tensors = part._get_main_param_and_optimizer_states(parameter)
            for name in ("param", "exp_avg", "exp_avg_sq"):
                shard = self._offload.content_of(tensors[name]).detach()
                pieces += sharded_range(saved_as[parameter], f"optimizer.state.{name}.", shard, start)
        return {"steps": self._steps, "pieces": dict(enumerate(pieces))}

    def _ranges(self) -> Iterator[tuple[Any, torch.Tensor, int]]:
        """Each parameter of which this rank has a range, with its optimizer and the range's start."""
        for part in self._parts:
            for bucket in (bucket for buffer in part.gbuf_ranges for buckets in buffer.values() for bucket in buckets):
                yield from ((part, parameter, held["param"].start) for parameter, held in bucket["param_map"].items())
