"""What a training worker does with the values that travel by reference, before and after a pass."""

from typing import Any

import torch
import torch.distributed as dist

from verl_like.batch import Batch, cpu_tensor
from verl_like.batch.references import split_tensor
from verl_like.batch.routed_experts import ROUTED_EXPERTS, drop_lost_records, find_lost_bulk
from verl_like.tracking.recoveries import Recoveries
from verl_like.training.engine import Columns

_LOST_ROUTING = "lost_routing"
"""A per-sequence column, true where the routed experts were lost. It comes back only if some were."""


def load_routed_experts(micro_batches: list[Batch]) -> list[Columns]:
    """Fetch the micro-batches' experts, and drop the records that were lost. Returns the columns that report those.

    Every rank must call this. One may have fetched an array just before its node went down, and ranks that compute
    the same rows must still route and pack them alike.
    """
    lost_by_rank = [find_lost_bulk(micro_batches)] * dist.get_world_size()
    if len(lost_by_rank) > 1:
        dist.all_gather_object(lost_by_rank, lost_by_rank[0])
    lost = set().union(*lost_by_rank)
    return [
        {_LOST_ROUTING: cpu_tensor(drop_lost_records(batch, lost), torch.bool)}
        if lost and len(batch) and ROUTED_EXPERTS in batch
        else {}
        for batch in micro_batches
    ]


def record_lost_routing(columns: Columns, role: str, recoveries: Recoveries) -> None:
    """On the controller, take that report out of a pass's columns, and count and log it."""
    if (is_lost := columns.pop(_LOST_ROUTING, None)) is not None:
        recoveries.record(
            "lost_routing",
            f"The routed experts of {int(is_lost.sum())} of {len(is_lost)} sequences went down with a rollout node.",
            f"In this pass, the {role}'s own router chooses their experts",
        )


def hidden_by_reference(columns: Columns, batch: Batch, is_output_rank: bool) -> dict[str, Any]:
    """Replace a micro-batch's `hidden` column, if it has one, by a handle for each sequence."""
    if (hidden := columns.pop("hidden", None)) is None or not is_output_rank:
        return columns
    return columns | {"hidden": split_tensor(hidden, batch.lengths.tolist())}
