"""Megatron's distributed optimizer (ZeRO-1), configured to be the same AdamW as the FSDP backend's."""

import math
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.utils import extract_sharded_tensors_and_factories
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32

from verl_like.compat.megatron import get_master_weight_copies, iter_optimizer_shards
from verl_like.config.sections.training import OptimConfig
from verl_like.platforms import Platform
from verl_like.training.megatron.data_parallel import DataParallelStages
from verl_like.training.megatron.optimizer_state import to_sharded_tensors
from verl_like.training.offload import Offload


class DistributedAdamW:
    """AdamW whose master weights and moments are sharded over the data-parallel ranks.

    With `offload` they stay on the host between steps. Run the model through `ddp`, which collects its gradients.
    """

    def __init__(self, stages: list[Any], config: OptimConfig, offload: bool, platform: Platform) -> None:
        model_config = stages[0].config
        self.ddp = DataParallelStages(stages)
        self._clip_grad = config.clip_grad
        optimizer_config = OptimizerConfig(
            lr=0.0,
            adam_beta1=config.betas[0],
            adam_beta2=config.betas[1],
            adam_eps=config.eps,
            weight_decay=config.weight_decay,
            clip_grad=config.clip_grad,
            bf16=model_config.bf16,
            params_dtype=model_config.params_dtype,
            use_distributed_optimizer=True,
        )
        # Empty overrides, since Megatron's default ones exempt norms and biases from weight decay.
        self._chain = get_megatron_optimizer(optimizer_config, self.ddp.modules, config_overrides={})
        # One for the dense parameters and one for the experts', where this rank has any.
        self._optimizers = [each for each in self._chain.chained_optimizers if not each.is_stub_optimizer]
        self._chain.step()  # With lr=0 this only creates the moments, without which it can neither save nor load.
        self.ddp.start_param_gather()
        self.set_steps(0)
        self._offload = Offload(platform, self._offloadable_tensors)
        if offload:
            self._offload.to_host()

    def _offloadable_tensors(self) -> list[torch.Tensor]:
        moments = [state[name] for state in self._param_states() for name in ("exp_avg", "exp_avg_sq")]
        return moments + [master for optimizer in self._optimizers for master in get_master_weight_copies(optimizer)]

    def _param_states(self) -> list[dict[str, Any]]:
        return [state for optimizer in self._optimizers for state in optimizer.optimizer.state.values()]

    def set_steps(self, steps: int) -> None:
        """Set Adam's step count. Torch keeps it in each parameter's state, and Transformer Engine in each group."""
        self._steps = steps
        for state in self._param_states():
            if "step" in state:
                state["step"] = torch.full_like(state["step"], steps)
        for group in self._chain.param_groups:
            if "step" in group:
                group["step"] = steps

    def step(self, lr: float) -> float:
        """Clip, update and zero the gradient. Return its norm before clipping; one not finite skips the update."""
        self.ddp.wait_for_params()
        self.ddp.finish_grad_reduce()
        for group in self._chain.param_groups:
            group["lr"] = lr
        with self._offload.on_device():
            self._chain.prepare_grads()
            grad_norm = float(self._chain.get_grad_norm())
            if math.isfinite(grad_norm):
                self._clip(grad_norm)
                self._chain.step_with_ready_grads()  # Its `step` would copy the gradients and take their norm again.
                self._steps += 1
        self.zero_grad()
        self.ddp.start_param_gather()
        return grad_norm

    def _clip(self, grad_norm: float) -> None:
        parameters = [parameter for optimizer in self._optimizers for parameter in optimizer.get_parameters()]
        if parameters and self._clip_grad > 0:
            clip_grad_by_total_norm_fp32(parameters, self._clip_grad, grad_norm)

    def zero_grad(self, has_caught_up: bool = False) -> None:
        """Zero the gradients of the optimizer and the buffers in which they accumulate."""
        self._chain.zero_grad()
        self.ddp.zero_grad(has_caught_up)

    def reload_model_params(self) -> None:
        """Copy the model's weights to the master weights, after the model's were overwritten."""
        with self._offload.on_device():
            self._chain.reload_model_params()

    def sharded_state_dict(self, model_state: dict[str, Any]) -> dict[str, Any]:
        """Return the step count and views of this rank's master weights and moments, to save or to fill in place.

        Offloaded ones stay on the host. The hyperparameters are left out, since a resumed run has its own.
        """
        model_entries, _ = extract_sharded_tensors_and_factories(model_state)
        entry_by_parameter = {entry.data: entry for entry in nested_values(model_entries)}
        sharded_tensors = []
        for optimizer in self._optimizers:
            for shard in iter_optimizer_shards(optimizer):
                entry = entry_by_parameter[shard.parameter]
                for name in ("param", "exp_avg", "exp_avg_sq"):
                    flat = self._offload.current_view(shard.tensors[name]).detach()
                    sharded_tensors += to_sharded_tensors(entry, f"optimizer.state.{name}.", flat, shard.start)
        return {"steps": self._steps, "pieces": dict(enumerate(sharded_tensors))}
