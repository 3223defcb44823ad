"""Token dispatch for expert parallelism: sending tokens to the ranks that hold their experts, and combining results."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from verl_like.parallel.collectives import all_to_all


class RowMap(NamedTuple):
    """A gather of rows together with its transpose, so that its gradient is a gather too.

    An index of shape `[num_rows]` picks one row for each result, and one of `[num_rows, k]` sums k. Autograd's own
    gradient would be a scatter-add, whose atomics round in bfloat16 and in another order on each run.
    """

    sources: Tensor
    destinations: Tensor

    def apply(self, rows: Tensor) -> Tensor:
        """Gather from `rows`, `[num_rows, width]`."""
        return _GatherRows.apply(rows, self)

    def transposed(self) -> "RowMap":
        """The map that sends every row back where it came from, and sums those that meet there."""
        return RowMap(self.destinations, self.sources)


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, row_map: RowMap) -> Tensor:
        ctx.row_map = row_map
        if row_map.sources.ndim == 1:
            return rows.index_select(0, row_map.sources)
        return F.embedding_bag(row_map.sources, rows.detach(), mode="sum")  # One kernel, with no copy of the addends.

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.row_map.transposed().apply(grads[0]), None


@dataclass(frozen=True)
class DispatchPlan:
    """Where one forward pass's tokens go. A row is one token for one of its `top_k` experts."""

    group: Any
    to_sent: RowMap  # From tokens to rows, sorted by expert and so also by rank.
    weight_order: Tensor  # Each sent row's place in the flattened `[num_tokens, top_k]` routing weights.
    send_splits: list[int]
    recv_splits: list[int]
    to_grouped: RowMap  # Rows arrive sorted by rank and then by expert, and a grouped GEMM needs them by expert.
    offsets: Tensor  # [num_local_experts], int32: where each expert's rows end.

    def dispatch(self, sent_rows: Tensor) -> Tensor:
        """Exchange `[num_tokens * top_k, width]` rows in sending order for those of this rank's experts."""
        return self.to_grouped.apply(all_to_all(sent_rows, self.group, self.send_splits, self.recv_splits))

    def mark_experts(self, num_rows: int) -> Tensor:
        """Mark the expert of each dispatched row: one-hot, `[num_rows, num_local_experts]`.

        A matmul with it gathers biases, and sums their gradients in float32 and in a fixed order.
        """
        is_past = torch.arange(num_rows, device=self.offsets.device)[:, None] >= F.pad(self.offsets, (1, 0))
        return is_past[:, :-1] & ~is_past[:, 1:]

    def combine(self, rows: Tensor) -> Tensor:
        """Send the experts' output rows back, and sum each token's: `[num_tokens, width]`."""
        returned = all_to_all(self.to_grouped.transposed().apply(rows), self.group, self.recv_splits, self.send_splits)
        return self.to_sent.transposed().apply(returned)


def plan_dispatch(hidden: Tensor, topk_ids: Tensor, num_local_experts: int, group: Any) -> tuple[DispatchPlan, Tensor]:
    """Plan the dispatch of `hidden`, `[num_tokens, hidden_size]`. Returns the plan, and the rows to send.

    An all-to-all takes its split sizes on the host, so the host must wait for them. The sort and the copy of the rows
    are queued before it does, and keep the device busy while it launches what follows.
    """
    send_counts = count_tokens_per_expert(topk_ids, group.size() * num_local_experts).view(-1, num_local_experts)
    recv_counts = all_to_all(send_counts, group)  # [ep_size, num_local_experts]
    splits = torch.stack([send_counts.sum(1), recv_counts.sum(1)]).to("cpu", non_blocking=True)
    splits_arrived = torch.get_device_module(hidden.device).Event()
    splits_arrived.record()

    send_order = topk_ids.flatten().argsort(stable=True)
    to_sent = RowMap(send_order // topk_ids.shape[1], _invert_permutation(send_order).view_as(topk_ids))
    sent_rows = to_sent.apply(hidden)

    splits_arrived.synchronize()
    send_splits, recv_splits = splits.tolist()
    expert_order = _order_by_expert(recv_counts, num_rows=sum(recv_splits))
    plan = DispatchPlan(
        group=group,
        to_sent=to_sent,
        weight_order=send_order,
        send_splits=send_splits,
        recv_splits=recv_splits,
        to_grouped=RowMap(expert_order, _invert_permutation(expert_order)),
        offsets=recv_counts.sum(0).cumsum(0, dtype=torch.int),
    )
    return plan, sent_rows


def count_tokens_per_expert(topk_ids: Tensor, num_experts: int) -> Tensor:
    """Count each expert's tokens, `[num_experts]`. `bincount` would wait for the device, to find the largest id."""
    ids = topk_ids.flatten().long()
    return ids.new_zeros(num_experts).index_add_(0, ids, torch.ones_like(ids))


def _order_by_expert(counts: Tensor, num_rows: int) -> Tensor:
    """The permutation that reorders runs of rows, of lengths `[ep_size, num_local_experts]`, with the expert first."""
    old_ends = counts.flatten().cumsum(0).view_as(counts).T.flatten()
    lengths = counts.T.flatten()
    shifts = (old_ends - lengths.cumsum(0)).repeat_interleave(lengths, output_size=num_rows)
    return shifts + torch.arange(num_rows, device=counts.device)


def _invert_permutation(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
