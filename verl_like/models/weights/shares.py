"""Divides the weights of an export among the ranks that write it."""

from collections.abc import Iterator

import torch

from verl_like.models.weights import writer
from verl_like.models.weights.names import HubNameConverter

Share = list[list[str]]
"""The names of the weights that one rank writes, in buckets that it holds one at a time."""

_BUCKETS_PER_FILE = 16

_Group = tuple[list[str], int]  # Weights that must stay together, and their bytes.


def plan_shares(
    shapes: dict[str, torch.Size], converter: HubNameConverter, dtype: torch.dtype, max_writers: int
) -> list[Share]:
    """Cut the weights into at most `max_writers` consecutive runs of about equal size.

    There is at most one share for each bucket's worth of weights, so that many ranks do not write many tiny files.
    """
    bucket_bytes = writer.MAX_EXPORT_FILE_BYTES // _BUCKETS_PER_FILE
    groups = [
        (names, sum(shapes[name].numel() for name in names) * dtype.itemsize) for names in converter.group(shapes)
    ]
    total_bytes = sum(size for _, size in groups)
    num_shares = min(max_writers, -(-total_bytes // bucket_bytes))
    shares: list[list[_Group]] = [[] for _ in range(num_shares)]
    offset = 0
    for names, size in groups:  # Each goes to the share in which its middle lies.
        shares[(offset + size // 2) * num_shares // (total_bytes + 1)].append((names, size))
        offset += size
    return [list(_fill_buckets(share, bucket_bytes)) for share in shares if share]


def _fill_buckets(groups: list[_Group], max_bytes: int) -> Iterator[list[str]]:
    bucket: list[str] = []
    bucket_bytes = 0
    for names, size in groups:
        if bucket and bucket_bytes + size > max_bytes:
            yield bucket
            bucket, bucket_bytes = [], 0
        bucket += names
        bucket_bytes += size
    yield bucket
