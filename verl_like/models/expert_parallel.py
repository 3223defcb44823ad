"""Expert parallelism for MoE layers (all-to-all dispatch, grouped GEMM, combine), and router load-balance metrics."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.module_tracker import ModuleTracker

from verl_like.compat.transformers import apply_expert_gate, has_expert_gate
from verl_like.errors import ConfigError
from verl_like.models.routing.routers import find_moe_blocks
from verl_like.models.token_dispatch import DispatchPlan, count_tokens_per_expert, plan_dispatch


def find_expert_modules(model: nn.Module) -> dict[str, Any]:
    """Return each MoE layer's fused experts by name. They are called with `(hidden, topk_ids, topk_weights)`."""
    return {
        name: module for name, module in model.named_modules() if has_expert_gate(module) and name.endswith("experts")
    }


class ExpertParallelForward:
    """The forward pass of an MoE layer's experts, which are sharded over `group`.

    The host waits for the device once in a forward pass, and never in the backward pass: activation recomputation
    reuses the dispatch plan of the layer's last forward pass.
    """

    def __init__(self, experts: Any, group: Any) -> None:
        if getattr(experts, "has_post_expert_norm", False):  # Older versions of Transformers lack some of these flags.
            raise ConfigError(
                f"Expert parallelism cannot run {type(experts).__name__}, which normalizes each expert's output. "
                "Remove expert_parallel_size."
            )
        self._experts, self._group = experts, group
        self._has_gate = getattr(experts, "has_gate", True)
        self._plan: DispatchPlan | None = None
        self._autograd = ModuleTracker()

    def __call__(self, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """`hidden` and the result are `[num_tokens, hidden_size]`. The other two are `[num_tokens, top_k]`."""
        experts = self._experts
        up, up_bias = self._get_projection("gate_up_proj" if self._has_gate else "up_proj")
        down, down_bias = self._get_projection("down_proj")
        if self._plan and self._autograd.is_bw:
            sent_rows = self._plan.to_sent.apply(hidden)
        else:
            self._plan, sent_rows = plan_dispatch(hidden, topk_ids, len(up), self._group)
        plan = self._plan
        rows = plan.dispatch(sent_rows)
        del sent_rows
        weights = plan.dispatch(topk_weights.reshape(-1, 1).index_select(0, plan.weight_order))

        projected = F.grouped_mm(rows, up, offs=plan.offsets)
        if up_bias is not None:
            projected = projected + plan.mark_experts(len(rows)).to(hidden.dtype) @ up_bias
        activated = apply_expert_gate(experts, projected) if self._has_gate else experts.act_fn(projected)
        # The routing weights scale the down projection's input and not its output, which then need not be saved.
        output = F.grouped_mm((activated * weights).to(hidden.dtype), down, offs=plan.offsets)
        if down_bias is not None:
            output = output + (plan.mark_experts(len(rows)) * weights).to(hidden.dtype) @ down_bias
        return plan.combine(output)

    def _get_projection(self, name: str) -> tuple[Tensor, Tensor | None]:
        """Return this rank's weights, `[num_local_experts, in_features, out_features]`, and their biases if any."""
        experts = self._experts
        weight = _to_local(getattr(experts, name))
        bias = _to_local(getattr(experts, f"{name}_bias")) if getattr(experts, "has_bias", False) else None
        return weight if getattr(experts, "is_transposed", False) else weight.mT, bias


def _to_local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class RouterLoad:
    """Counts the tokens that each MoE layer's router sends to each expert, on this rank."""

    def __init__(self) -> None:
        self._is_counting = False
        self._counts: dict[int, Tensor] = {}
        self._autograd = ModuleTracker()

    def set_counting(self, enabled: bool) -> None:
        """Choose whether the forward passes that follow are counted."""
        self._is_counting = enabled

    def add(self, layer: int, counts: Tensor) -> None:
        """Add one forward pass's `[num_experts]` counts. Activation recomputation does not count a second time."""
        if self._is_counting and not self._autograd.is_bw:
            self._counts[layer] = self._counts.get(layer, 0) + counts

    def register_hooks(self, model: nn.Module) -> None:
        """Count the routing of every MoE layer of a Transformers model."""
        for layer, block in enumerate(find_moe_blocks(model)):
            if has_expert_gate(block.experts):
                block.experts.register_forward_pre_hook(partial(self._count_routed_tokens, layer))
            elif isinstance(router := getattr(block, "router", None), nn.Linear):
                router.register_forward_hook(partial(self._count_gated_tokens, layer))

    def snapshot(self) -> dict[int, Tensor]:
        """Return the counts so far, for `restore`."""
        return dict(self._counts)

    def restore(self, snapshot: dict[int, Tensor]) -> None:
        """Forget what has been counted since a snapshot."""
        self._counts = snapshot

    def take(self) -> dict[int, Tensor]:
        """Return each layer's counts, on the CPU, and reset them."""
        counts, self._counts = self._counts, {}
        if not counts:
            return {}
        on_host = torch.cat(list(counts.values())).cpu()  # One wait for all layers.
        return dict(zip(counts, on_host.split([len(each) for each in counts.values()]), strict=True))

    def _count_routed_tokens(self, layer: int, experts: Any, args: tuple[Tensor, ...]) -> None:
        if len(args) == 3:
            self.add(layer, count_tokens_per_expert(args[1], experts.num_experts))

    def _count_gated_tokens(self, layer: int, _: nn.Module, __: Any, output: Any) -> None:
        """Count for experts that all run on every token. Their router returns a gate for each, 0 unless chosen."""
        if isinstance(output, tuple):
            self.add(layer, (output[0] != 0).flatten(0, -2).sum(0))


def compute_router_metrics(counts_per_rank: Sequence[dict[int, Tensor]]) -> dict[str, float]:
    """Summarize load balance from every rank's `RouterLoad.take()`.

    A layer's load is its busiest expert's count over the mean, so 1 is balanced. That expert sets its group's pace.
    """
    layers = sorted({layer for counts in counts_per_rank for layer in counts})
    if not layers:
        return {}
    totals = [torch.stack([rank[layer] for rank in counts_per_rank if layer in rank]).sum(0) for layer in layers]
    counts = torch.stack(totals).float()
    max_load = counts.amax(1) / counts.mean(1)
    return {
        "router/max_load": max_load.max().item(),
        "router/max_load_mean": max_load.mean().item(),
        "router/idle_share": (counts == 0).float().mean().item(),
    }
