"""Formats the records of several models as one table of text, which is no wider for more models or more metrics."""

from collections.abc import Sequence
from typing import Any

from verl_like.evaluation.prompt_metrics import SCORE, find_metric
from verl_like.evaluation.records import EvalRecord
from verl_like.evaluation.summary import Summary
from verl_like.tracking.console import sanitize_line

_WIDTH = 100
_GAP = "  "
_MAX_NAME_WIDTH = 30  # Of a name within a longer line.
_ELLIPSIS_WIDTH = len(" ... ")  # What `sanitize_line` puts in place of a long text's middle.

Cells = list[str]


def format_table(records: Sequence[EvalRecord], baseline: str | None, confidence: float, n: int) -> str:
    """Format a section for each data source: each metric's mean and paired difference for every model, and slices."""
    sections = []
    for source in dict.fromkeys(source for record in records for source in record["sources"]):
        scored = [record for record in records if source in record["sources"]]
        header = ["", "prompts", "value", "interval"]
        if baseline:
            header += ["difference", "interval", "p"]
        rows = [header]
        for metric in _list_metrics([record["sources"][source] for record in scored], n):
            rows += [[metric], *_format_rows(scored, scored, source, metric)]
        for title, metric, parts in _list_slices(scored):
            if lines := _format_rows(scored, parts, source, metric):
                rows += [[title], *lines]
        title = f"{_fit(source, _MAX_NAME_WIDTH)}: eval.n={n}, {confidence:.0%} intervals"
        if baseline:
            title += f", differences from {baseline}"
        notes = [note for record in scored for note in _list_notes(record["name"], record["sources"][source])]
        sections.append("\n".join([_fit(title, _WIDTH), *_align(rows), *notes]))
    text = "\n\n".join(sections)
    overlap = next((record["trained_on"] for record in records if "trained_on" in record), None)
    return (
        f"{text}\n{overlap['prompts']} of the {overlap['of']} prompts are also in data.train_files."
        if overlap
        else text
    )


def _list_metrics(entries: Sequence[dict[str, Any]], n: int) -> list[str]:
    """List the metrics and the reward's keys that any model has, without those that only repeat mean@n."""
    names = [name for entry in entries for name in entry["metrics"]]
    if any(name.startswith("best@") for name in names):  # One model's scores may all happen to be 0 or 1.
        names = [name.replace("pass@", "best@") for name in names]
    names = names[:1] if n == 1 else names
    keys = dict.fromkeys(name for entry in entries for name in entry["keys"])
    if all(_repeats_mean(entry, n) for entry in entries if SCORE in entry["keys"]):
        keys.pop(SCORE, None)
    return list(dict.fromkeys([*names, *keys]))


def _repeats_mean(entry: dict[str, Any], n: int) -> bool:
    return entry["metrics"][f"mean@{n}"] == entry["keys"][SCORE]


def _list_slices(records: Sequence[EvalRecord]) -> list[tuple[str, str, list[dict[str, Summary]]]]:
    """List each slice's title and metric, with every model's `sources` and `difference` in it."""
    if not (first := records[0].get("slices")):
        return []
    values = dict.fromkeys(value for record in records for value in record["slices"]["values"])
    return [
        (
            f"{first['metric']} where {first['column']} = {value}",
            first["metric"],
            [record["slices"]["values"].get(value, {}) for record in records],
        )
        for value in values
    ]


def _format_rows(
    records: Sequence[EvalRecord], parts: Sequence[dict[str, Any]], source: str, metric: str
) -> list[Cells]:
    """Format one metric for each model, from that model's part: its whole record, or one slice of it."""
    found = [
        (_look_up(part, "sources", source, metric), _look_up(part, "difference", source, metric)) for part in parts
    ]
    if not any(value for value, _ in found):
        return []
    rows = []
    for record, (value, difference) in zip(records, found, strict=True):
        cells = [record["name"]]
        cells += [str(value["prompts"]), *_format_estimate(value, "")] if value else ["0", "-"]
        if value and difference:
            cells += [*_format_estimate(difference, "+"), f"{difference['p']:.2g}"]
        rows.append(cells)
    return rows


def _look_up(part: dict[str, Any], field: str, source: str, metric: str) -> dict[str, Any] | None:
    if not (entry := part.get(field, {}).get(source)):
        return None
    estimates = entry["keys"] | entry["metrics"]
    name = find_metric(estimates, metric)
    return estimates[name] if name else None


def _format_estimate(estimate: dict[str, Any], sign: str) -> Cells:
    numbers = (estimate["value"], *estimate["interval"])
    largest = max(map(abs, numbers))
    form = ".3f" if largest < 10 else ".1f" if largest < 1000 else ".0f" if largest < 100_000 else ".1e"
    value, low, high = (f"{number:{sign}z{form}}" for number in numbers)
    return [value, f"[{low}, {high}]"]


def _align(rows: Sequence[Cells]) -> list[str]:
    """Pad the cells into columns. A row of one cell is a heading, and the labels get the room that numbers leave."""
    body = [row for row in rows if len(row) > 1]
    label_width, *widths = (max(len(row[at]) for row in body if at < len(row)) for at in range(len(rows[0])))
    label_width = min(label_width, _WIDTH - sum(widths) - len(_GAP) * (len(widths) + 1))
    lines = []
    for first, *others in rows:
        cells = [cell.rjust(width) for cell, width in zip(others, widths, strict=False)]
        label = _fit(first, label_width).ljust(label_width)
        lines.append(_GAP.join(["", label, *cells]) if others else _fit(first, _WIDTH))
    return lines


def _fit(text: str, width: int) -> str:
    line = sanitize_line(text)
    return line if len(line) <= width else sanitize_line(line, width - _ELLIPSIS_WIDTH)


def _list_notes(label: str, entry: dict[str, Any]) -> list[str]:
    label, notes = _fit(label, _MAX_NAME_WIDTH), []
    if entry["truncated"]:
        notes.append(f"{label}: {entry['truncated']:.1%} of the responses were cut off by the length limit")
    if entry["failures"]:
        notes.append(f"{label}: {entry['failures']} responses FAILED, and count as the worst score")
    if entry.get("unscored"):
        notes.append(f"{label}: {entry['unscored']} responses are left out, since no reward applies")
    return notes
