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
from verl_like.parallel.collectives import all_to_all


def find_expert_modules(model: nn.Module) -> dict[str, Any]:
    """Return each MoE layer's fused experts by name. They are called with `(hidden, topk_ids, topk_weights)`."""
    return {
        name: module for name, module in model.named_modules() if has_expert_gate(module) and name.endswith("experts")
    }


def expert_parallel_forward(experts: Any, group: Any, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    """Run an MoE layer's experts, which are sharded over `group`.

    `hidden` and the result are `[num_tokens, hidden_size]`; `topk_ids` and `topk_weights` are `[num_tokens, top_k]`.
    """
    gate_up, down = (w.to_local() if isinstance(w, DTensor) else w for w in (experts.gate_up_proj, experts.down_proj))
    ep_size = group.size()
    num_local_experts = len(gate_up)

    # Dispatch each token to the ranks that hold its experts. The counts are [ep_size, num_local_experts].
    send_order = topk_ids.flatten().argsort(stable=True)
    send_counts = topk_ids.flatten().bincount(minlength=ep_size * num_local_experts).view(ep_size, num_local_experts)
    recv_counts = all_to_all(send_counts, group)
    send_splits, recv_splits = torch.stack([send_counts.sum(1), recv_counts.sum(1)]).tolist()
    tokens = all_to_all(hidden.index_select(0, send_order // topk_ids.shape[1]), group, send_splits, recv_splits)

    # Tokens arrive sorted by rank and then by expert, and a grouped GEMM needs them sorted by expert.
    local_experts = torch.arange(num_local_experts, device=hidden.device).repeat(ep_size)
    expert_order = local_experts.repeat_interleave(recv_counts.flatten(), output_size=len(tokens)).argsort(stable=True)
    offsets = recv_counts.sum(0).cumsum(0).int()
    activated = apply_expert_gate(experts, F.grouped_mm(tokens.index_select(0, expert_order), gate_up.mT, offs=offsets))
    tokens = F.grouped_mm(activated, down.mT, offs=offsets).index_select(0, expert_order.argsort())

    # Combine: send the outputs back, and take each token's weighted sum.
    tokens = all_to_all(tokens, group, recv_splits, send_splits).index_select(0, send_order.argsort())
    return (tokens.unflatten(0, topk_ids.shape) * topk_weights[..., None]).sum(1).to(hidden.dtype)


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
        for layer, experts in enumerate(find_expert_modules(model).values()):
            experts.register_forward_pre_hook(partial(self._count_routed_tokens, layer))

    def take(self) -> dict[int, Tensor]:
        """Return each layer's counts, on the CPU, and reset them."""
        counts, self._counts = self._counts, {}
        return {layer: values.cpu() for layer, values in counts.items()}

    def _count_routed_tokens(self, layer: int, experts: Any, args: tuple[Tensor, ...]) -> None:
        if len(args) == 3:
            topk_ids = args[1].flatten()
            self.add(layer, topk_ids.new_zeros(experts.num_experts).index_add_(0, topk_ids, torch.ones_like(topk_ids)))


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
