"""The numbers of the step in progress, and reading those of earlier ones."""

import json
import math
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from verl_like.tracking.recoveries import Recoveries
from verl_like.tracking.trace import Spans


class StepMetrics:
    def __init__(self, recoveries: Recoveries | None = None) -> None:
        self.recoveries, self.spans = recoveries or Recoveries(), Spans()
        self._values: dict[str, Any] = {}

    def record(self, values: Mapping[str, Any]) -> None:
        self._values.update(values)

    def add(self, name: str, amount: float) -> None:
        self._values[name] = self._values.get(name, 0) + amount

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        with self.spans.span("phases", phase):
            yield
        self.add(f"timing_s/{phase}", time.perf_counter() - started)

    def take(self) -> dict[str, Any]:
        values, self._values = self._values, {}
        return plain(values)


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Those that have a step. A crash, or a run that is still writing, may have left one cut off."""
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError, KeyError, TypeError):
            lines += [line] if isinstance((line := json.loads(text))["step"], int) else []
    return lines


def numbers_of(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if isinstance(value, int | float) and math.isfinite(value)}


def plain(value: Any) -> Any:
    """As strict JSON can hold it: no arrays or NumPy scalars, and null for what is not finite."""
    if isinstance(value, Mapping):
        return {str(key): plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [plain(entry) for entry in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, int | float):
        return value if abs(value) <= sys.float_info.max else None
    return value if value is None or isinstance(value, str) else str(value)
