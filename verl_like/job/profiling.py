"""A trace of one step."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from verl_like.cluster import Pool
from verl_like.tracking.trace import Spans, write_trace

logger = logging.getLogger(__name__)


@contextmanager
def profiled(path: Path, phases: Spans, pools: Mapping[str, Pool]) -> Iterator[None]:
    pools = dict(pools)
    for pool in pools.values():
        pool.run(pool.call("start_profile", dict.fromkeys(range(pool.size), ()), "profiling"))
    origin_ns, waits = time.time_ns(), [phases, *(pool.spans for pool in pools.values())]
    for spans in waits:
        spans.start(origin_ns)
    try:
        yield
    finally:
        parts = [spans.stop() for spans in waits]
    for name, pool in pools.items():
        ranks = {rank: (f"{name} rank {rank}", origin_ns) for rank in range(pool.size)}
        parts += pool.run(pool.call("stop_profile", ranks, "profiling"))
    try:
        write_trace(path, parts)
        logger.info("Wrote %s. Perfetto and chrome://tracing open it.", path)
    except OSError as error:
        logger.warning("The trace could not be written: %s", error)
