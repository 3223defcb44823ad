"""One timeline of the driver and the workers, in Chrome's trace format."""

import gzip
import json
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class Spans:
    """What the driver waits for, while `events` is a list."""

    def __init__(self) -> None:
        self.events: list[dict[str, Any]] | None = None
        self.origin_ns = 0

    def start(self, origin_ns: int) -> None:
        self.events, self.origin_ns = [], origin_ns

    def stop(self) -> str:
        events, self.events = self.events, None
        return _listed(events or [])

    @contextmanager
    def span(self, track: str, name: str) -> Iterator[None]:
        started = time.time_ns()
        yield
        if self.events is not None:
            started = max(started, self.origin_ns)
            times = {"ts": (started - self.origin_ns) / 1e3, "dur": (time.time_ns() - started) / 1e3}
            self.events.append({"ph": "X", "pid": "driver", "tid": track, "name": name, **times})


def profiler_events(profiler: Any, process: str, origin_ns: int) -> str:
    """Of a torch profiler that has stopped. Its own names for processes are the same on every machine and rank."""
    with tempfile.TemporaryDirectory() as scratch:
        profiler.export_chrome_trace(str(file := Path(scratch, "trace.json")))
        trace = json.loads(file.read_text(errors="replace"))
    shift = (trace.get("baseTimeNanoseconds", 0) - origin_ns) / 1e3
    return _listed(
        [
            {key: event[key] for key in ("ph", "cat", "name", "tid", "dur")}
            | {"pid": process if event["pid"] == os.getpid() else f"{process}, device", "ts": event["ts"] + shift}
            for event in trace["traceEvents"]
            if event["ph"] == "X" and event["cat"] != "Trace"
        ]
    )


def trace_file(parts: list[str]) -> bytes:
    return gzip.compress(f'{{"traceEvents": [{",".join(filter(None, parts))}]}}'.encode(), compresslevel=1)


def _listed(events: list[dict[str, Any]]) -> str:
    """As text, since a step has a million of them, and they travel to the driver."""
    return json.dumps(events, separators=(",", ":"))[1:-1]
