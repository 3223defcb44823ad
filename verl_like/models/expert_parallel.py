"""A mixture's experts dealt out over ranks, and how evenly its routers load them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from verl_like.parallel.collectives import exchange


def expert_modules(model: nn.Module) -> dict[str, Any]:
    """Transformers calls each with hidden states, the chosen experts and their weights."""
    return {
        name: module
        for name, module in model.named_modules()
        if hasattr(module, "_apply_gate") and name.endswith("experts")
    }


def expert_parallel_forward(experts: Any, group: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Tokens go to the ranks that hold their experts, through two grouped matrix products, and back."""
    gate_up, down = (w.to_local() if isinstance(w, DTensor) else w for w in (experts.gate_up_proj, experts.down_proj))
    ranks, held = group.size(), len(gate_up)
    order = chosen.flatten().argsort(stable=True)
    leaving = chosen.flatten().bincount(minlength=ranks * held).view(ranks, held)
    arriving = exchange(leaving, group)
    sent, received = torch.stack([leaving.sum(1), arriving.sum(1)]).tolist()
    rows = exchange(hidden.index_select(0, order // chosen.shape[1]), group, sent, received)

    # They arrive by rank and then by expert; the products want them by expert.
    owner = (
        torch.arange(held, device=hidden.device)
        .repeat(ranks)
        .repeat_interleave(arriving.flatten(), output_size=len(rows))
    )
    by_expert, ends = owner.argsort(stable=True), arriving.sum(0).cumsum(0).int()
    inner = experts._apply_gate(F.grouped_mm(rows.index_select(0, by_expert), gate_up.mT, offs=ends))
    rows = F.grouped_mm(inner, down.mT, offs=ends).index_select(0, by_expert.argsort())

    rows = exchange(rows, group, received, sent).index_select(0, order.argsort())
    return (rows.unflatten(0, chosen.shape) * weights[..., None]).sum(1).to(hidden.dtype)


class RouterLoad:
    """Tokens that each layer has sent to each expert."""

    def __init__(self) -> None:
        self.is_counting = False
        self._counts: dict[int, Tensor] = {}

    def add(self, layer: int, counts: Tensor) -> None:
        is_recomputing = torch._C._current_graph_task_id() != -1
        if self.is_counting and not is_recomputing:
            self._counts[layer] = self._counts.get(layer, 0) + counts

    def watch(self, model: nn.Module) -> None:
        for layer, experts in enumerate(expert_modules(model).values()):

            def note(module: Any, arguments: tuple[Tensor, ...], layer: int = layer) -> None:
                if len(arguments) == 3:
                    chosen = arguments[1].flatten()
                    self.add(layer, chosen.new_zeros(module.num_experts).index_add_(0, chosen, torch.ones_like(chosen)))

            experts.register_forward_pre_hook(note)

    def take(self) -> dict[int, Tensor]:
        counts, self._counts = self._counts, {}
        return {layer: values.cpu() for layer, values in counts.items()}


def load_metrics(ranks: Sequence[dict[int, Tensor]]) -> dict[str, float]:
    """1 is an even load. The busiest expert sets the pace of its whole group."""
    layers = sorted({layer for counts in ranks for layer in counts})
    if not layers:
        return {}
    counts = torch.stack(
        [torch.stack([rank[layer] for rank in ranks if layer in rank]).sum(0) for layer in layers]
    ).float()
    busiest = counts.amax(1) / counts.mean(1)
    return {
        "router/max_load": busiest.max().item(),
        "router/max_load_mean": busiest.mean().item(),
        "router/idle_share": (counts == 0).float().mean().item(),
    }
