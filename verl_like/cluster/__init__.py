"""Worker processes, called like one object. Ray is imported only when a pool needs it."""

from verl_like.cluster.dispatch import broadcast, rank_zero, split_by_tokens
from verl_like.cluster.group import WorkerGroup
from verl_like.cluster.micro_batches import MicroBatchSpec
from verl_like.cluster.pool import Pool

__all__ = ["MicroBatchSpec", "Pool", "WorkerGroup", "broadcast", "rank_zero", "split_by_tokens"]
