"""The data that the report shows of a run, downsampled so that its size does not grow with the run's length."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from verl_like.config.files.limits import check_yaml
from verl_like.config.files.run_config import METRICS_FILE, RUN_CONFIG_FILE
from verl_like.config.files.saved import SOURCES
from verl_like.config.settings import redact_settings
from verl_like.errors import UserError
from verl_like.tracking.diagnosis import Diagnosis
from verl_like.tracking.metrics import read_step_records, select_scalars
from verl_like.tracking.store import TrackingStore
from verl_like.tracking.sweep_record import RunRecord, SweepRecord, is_sweep_directory

# Budgets for the whole page, which its runs share.
_MAX_POINTS_PER_CURVE = 600
_MAX_SAMPLE_BYTES = 2_400_000
_MAX_RECOVERIES = 100

_MIN_POINTS_PER_CURVE = 30  # However many runs a sweep has.
_MAX_CURVES_PER_RUN = 250
# The data decides how many of these metrics there are, so they are the first to be left out.
_LOW_PRIORITY_PREFIXES = ("val-aux/", "reward/", "env/")


def load_contents(directories: Sequence[Path]) -> list[dict[str, Any]]:
    """Read directories of runs and of sweeps into the list of runs that page.js shows."""
    common_parent = Path(os.path.commonpath([directory.parent for directory in directories]))
    runs: list[tuple[Path, str, RunRecord | None]] = []
    for directory in directories:
        name = str(directory.relative_to(common_parent))
        if is_sweep_directory(directory):
            prefix = f"{name}: " if len(directories) > 1 else ""
            runs += [(directory / run.name, prefix + run.label, run) for run in SweepRecord.read(directory).runs]
        elif (directory / RUN_CONFIG_FILE).is_file() and (directory / METRICS_FILE).is_file():
            runs.append((directory, name, None))
        else:
            raise UserError(f"{directory} is not a run directory: it needs config.yaml and metrics.jsonl.")
    contents = []
    for directory, name, record in runs:
        content = load_run_content(directory, name, 1 / len(runs))
        if record:
            content |= {"sweep": directory.parent.name, "state": record.state, "reason": record.reason}
        contents.append(content)
    return contents


def load_run_content(run_dir: Path, name: str, budget_fraction: float) -> dict[str, Any]:
    """Read a run directory into a JSON object, within the run's fraction of the page's budgets.

    The directory need not exist: a sweep's report lists the runs that have not begun, too.
    """
    diagnosis = Diagnosis()
    curves = defaultdict[str, list[tuple[int, float]]](list)
    step = 0
    for record in read_step_records(run_dir / METRICS_FILE):
        step = record.pop("step")
        scalars = select_scalars(record)
        diagnosis.observe(step, scalars)
        for metric, value in scalars.items():
            curves[metric].append((step, value))
    by_priority = sorted(curves, key=lambda metric: (metric.startswith(_LOW_PRIORITY_PREFIXES), metric))
    max_points = max(int(_MAX_POINTS_PER_CURVE * budget_fraction) + 1, _MIN_POINTS_PER_CURVE)
    max_recoveries = int(_MAX_RECOVERIES * budget_fraction) + 1
    store = TrackingStore(run_dir)
    return {
        "name": name,
        "steps": step,
        "curves": {metric: _downsample(curves[metric], max_points) for metric in by_priority[:_MAX_CURVES_PER_RUN]},
        "findings": list(map(asdict, diagnosis.symptoms)),
        "overlap": store.read_overlap(),
        "recoveries": store.read_recoveries()[-max_recoveries:],
        "samples": store.read_samples(int(_MAX_SAMPLE_BYTES * budget_fraction)),
        "config": _read_flat_config(run_dir / RUN_CONFIG_FILE),
    }


def _downsample(points: list[tuple[int, float]], max_points: int) -> dict[str, Any]:
    """Average a curve of (step, value) points over equal windows. Each mean is placed at its window's last step."""
    window_size = math.ceil(len(points) / max_points)
    windows = [points[start : start + window_size] for start in range(0, len(points), window_size)]
    means = (sum(value / len(window) for _, value in window) for window in windows)
    return {
        "x": [window[-1][0] for window in windows],
        "y": [float(f"{mean:.4g}") for mean in means],
        "last": points[-1][1],
        "window": window_size,
    }


def _read_flat_config(file: Path) -> dict[str, str]:
    """Read a saved config as text by dotted key. A file that cannot be read gives no keys."""
    with suppress(OSError, yaml.YAMLError, ValueError, AttributeError):
        text = file.read_text("utf-8")
        check_yaml(text)
        tree = yaml.load(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        # A config saved in the first format may hold secrets.
        return dict(_flatten_config(redact_settings({name: value for name, value in tree.items() if name != SOURCES})))
    return {}


def _flatten_config(node: Any, name: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(node, dict) and node:
        for key, value in node.items():
            yield from _flatten_config(value, f"{name}.{key}" if name else key)
    else:
        text = f"[{', '.join(map(str, node))}]" if isinstance(node, list) else str(node)
        yield name, text[:2000]
