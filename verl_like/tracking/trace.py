"""A profile of the driver and the workers on one timeline, in Chrome's trace format.

A fragment is the JSON text of some events, without the brackets of their list. Events are kept as text since a step
has a million of them, and they are sent to the driver.
"""

import gzip
import json
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class SpanRecorder:
    """A recorder of the time spans in which the driver waits. It records only between `start` and `stop`."""

    def __init__(self) -> None:
        self._events: list[dict[str, Any]] | None = None
        self._origin_ns = 0

    def start(self, origin_ns: int) -> None:
        """Start recording. `origin_ns` is the wall-clock time at which the timeline begins."""
        self._events = []
        self._origin_ns = origin_ns

    def stop(self) -> str:
        """Stop recording, and return the events as a fragment."""
        events, self._events = self._events, None
        return _to_fragment(events or [])

    @contextmanager
    def span(self, track: str, name: str) -> Iterator[None]:
        """Record the block as one event on a track of the driver."""
        started = time.time_ns()
        yield
        if self._events is not None:
            started = max(started, self._origin_ns)
            times = {"ts": (started - self._origin_ns) / 1e3, "dur": (time.time_ns() - started) / 1e3}
            self._events.append({"ph": "X", "pid": "driver", "tid": track, "name": name, **times})


def export_profiler_events(profiler: Any, process: str, origin_ns: int) -> str:
    """Export the events of a stopped torch profiler as a fragment, on the timeline that begins at `origin_ns`.

    They are filed under the name `process`, since the profiler's own names are the same on every machine and rank.
    """
    with tempfile.TemporaryDirectory() as temp_dir:
        file = Path(temp_dir, "trace.json")
        profiler.export_chrome_trace(str(file))
        trace = json.loads(file.read_text(errors="replace"))
    offset_us = (trace.get("baseTimeNanoseconds", 0) - origin_ns) / 1e3
    events = [
        {key: event[key] for key in ("ph", "cat", "name", "tid", "dur")}
        | {"pid": process if event["pid"] == os.getpid() else f"{process}, device", "ts": event["ts"] + offset_us}
        for event in trace["traceEvents"]
        if event["ph"] == "X" and event["cat"] != "Trace"
    ]
    return _to_fragment(events)


def build_trace_file(fragments: list[str]) -> bytes:
    """Join fragments into the content of a gzipped trace file."""
    events = ",".join(filter(None, fragments))
    return gzip.compress(f'{{"traceEvents": [{events}]}}'.encode(), compresslevel=1)


def _to_fragment(events: list[dict[str, Any]]) -> str:
    return json.dumps(events, separators=(",", ":"))[1:-1]
