"""A run directory as the data of a page, of a size that does not grow with the run."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from verl_like.config.files.limits import check_yaml
from verl_like.config.files.saved import SOURCES
from verl_like.config.settings import redacted
from verl_like.errors import UserError
from verl_like.tracking.diagnosis import Diagnosis
from verl_like.tracking.metrics import numbers_of, read_lines
from verl_like.tracking.notes import Notes

# For the whole page. Its runs share them.
_POINTS, _SAMPLE_BYTES = 600, 2_400_000
_MOST_CURVES, _MOST_RECOVERIES = 250, 100


def content_of(run: Path, name: str, share: float) -> dict[str, Any]:
    if not (run / "config.yaml").is_file() or not (run / "metrics.jsonl").is_file():
        raise UserError(f"{run} is not a run directory: it needs config.yaml and metrics.jsonl.")
    diagnosis, notes, last = Diagnosis(), Notes(run), 0
    curves = defaultdict[str, list[tuple[int, float]]](list)
    for line in read_lines(run / "metrics.jsonl"):
        last, numbers = line.pop("step"), numbers_of(line)
        diagnosis.see(last, numbers)
        for metric, value in numbers.items():
            curves[metric].append((last, value))
    kept = sorted(curves, key=lambda metric: (metric.startswith(("val-aux/", "reward/", "env/")), metric))
    return {
        "name": name,
        "steps": last,
        "curves": {metric: _thinned(curves[metric], int(_POINTS * share) + 1) for metric in kept[:_MOST_CURVES]},
        "findings": list(map(asdict, diagnosis.findings)),
        "recoveries": notes.recoveries()[-int(_MOST_RECOVERIES * share) - 1 :],
        "samples": notes.samples(int(_SAMPLE_BYTES * share)),
        "config": _settings(run / "config.yaml"),
    }


def _thinned(points: list[tuple[int, float]], most: int) -> dict[str, Any]:
    """Each point is the mean of a stretch, and stands at its last step."""
    size = -(-len(points) // most)
    stretches = [points[at : at + size] for at in range(0, len(points), size)]
    means = (sum(value / len(stretch) for _, value in stretch) for stretch in stretches)
    return {
        "x": [stretch[-1][0] for stretch in stretches],
        "y": [float(f"{mean:.4g}") for mean in means],
        "last": points[-1][1],
        "stretch": size,
    }


def _settings(file: Path) -> dict[str, str]:
    with suppress(yaml.YAMLError, ValueError, AttributeError):
        check_yaml(text := file.read_text("utf-8"))
        # The first release wrote its secrets there.
        tree = yaml.load(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        return dict(_flat(redacted({name: value for name, value in tree.items() if name != SOURCES})))
    return {}


def _flat(node: Any, name: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(node, dict) and node:
        for key, value in node.items():
            yield from _flat(value, f"{name}.{key}" if name else key)
    else:
        yield name, (f"[{', '.join(map(str, node))}]" if isinstance(node, list) else str(node))[:2000]
