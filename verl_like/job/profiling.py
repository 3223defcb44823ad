"""Profiling one step on the driver and on every worker."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from verl_like.cluster import Pool
from verl_like.errors import RolloutWorkerLost
from verl_like.tracking.trace import SpanRecorder, build_trace_file

logger = logging.getLogger(__name__)


@contextmanager
def profile_step(
    path: Path, phases: SpanRecorder, pools: Mapping[str, Pool], write: Callable[[Path, bytes], None]
) -> Iterator[None]:
    """Trace the block with torch's profiler on every rank, and write one Chrome trace with the driver's phases."""
    pools = dict(pools)
    for pool in pools.values():
        with suppress(RolloutWorkerLost):
            pool.run(pool.call_ranks("start_profile", dict.fromkeys(range(pool.size), ()), "profiling"))
    origin_ns, recorders = time.time_ns(), [phases, *(pool.spans for pool in pools.values())]
    for spans in recorders:
        spans.start(origin_ns)
    try:
        yield
    finally:
        parts = [spans.stop() for spans in recorders]
    for name, pool in pools.items():
        ranks = {rank: (f"{name} rank {rank}", origin_ns) for rank in range(pool.size)}
        with suppress(RolloutWorkerLost):
            parts += pool.run(pool.call_ranks("stop_profile", ranks, "profiling"))
    write(path, build_trace_file(parts))
    logger.info("The trace is in %s. Perfetto and chrome://tracing open it.", path)
