"""The numbers of the step in progress, and the file that keeps them."""

import json
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from verl_like.config.encodings import decoded
from verl_like.tracking.files import replace_file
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


class MetricsFile:
    """metrics.jsonl: one flat object a step."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def rewind(self, step: int) -> None:
        """Drop the steps after `step`, which will be run again, and a line that a crash cut off."""
        kept = [json.dumps(line) + "\n" for line in read_lines(self.path) if line["step"] <= step]
        replace_file(self.path, "".join(kept))

    def append(self, step: int, values: Mapping[str, Any]) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps({"step": step, **dict(sorted(values.items()))}) + "\n")


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Those that have a step. A crash, or a run that is still writing, may have left one cut off."""
    lines = []
    for text in decoded(path.read_bytes(), "replace").splitlines() if path.exists() else []:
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
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)
