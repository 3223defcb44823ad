"""The `tracking/` folder of a run directory, which holds what the report and the loggers need beside metrics.jsonl."""

import json
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from verl_like.output import always_replace, append_line, write_text
from verl_like.tracking.metrics import read_step_records

_MAX_SAMPLE_STEPS = 32  # Samples are kept for about this many steps at most, however long the run.


class TrackingStore:
    """A run's id, recoveries and data overlap, and sample responses from some steps. Resuming needs none of them."""

    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / "tracking"
        self._id_file = self._path / "id"
        self._recoveries_file = self._path / "recoveries.jsonl"
        self._overlap_file = self._path / "overlap.json"

    def files(self) -> list[Path]:
        """List the files that the store owns. The first three need not exist."""
        return [self._id_file, self._recoveries_file, self._overlap_file, *self.sample_files().values()]

    def begin(self, step: int) -> str:
        """Start or resume after `step`: delete the samples of later steps, and return the run's lasting id."""
        self._path.mkdir(exist_ok=True)
        for sample_step, file in self.sample_files().items():
            if sample_step > step:
                file.unlink()
        if not self._id_file.exists() or not self._id_file.read_text().isalnum():
            write_text(self._id_file, uuid.uuid4().hex, always_replace)
        return self._id_file.read_text()

    def set_overlap(self, overlap: dict[str, int] | None) -> None:
        """Store how many validation prompts there are, and how many are trained on. None is for a run with none."""
        if overlap:
            write_text(self._overlap_file, json.dumps(overlap), always_replace)
        else:
            self._overlap_file.unlink(missing_ok=True)

    def read_overlap(self) -> dict[str, int] | None:
        """Read what `set_overlap` stored, or None if there is nothing that can be read."""
        with suppress(OSError, ValueError, TypeError, KeyError, OverflowError):
            stored = json.loads(self._overlap_file.read_bytes())
            return {name: int(stored[name]) for name in ("num_trained", "num_prompts")}
        return None

    def add_recoveries(self, recoveries: Iterable[dict[str, Any]]) -> None:
        """Append records of recoveries, each with its `step`."""
        for recovery in recoveries:
            append_line(self._recoveries_file, recovery)

    def read_recoveries(self) -> list[dict[str, Any]]:
        """Read the records of all recoveries, oldest first."""
        return read_step_records(self._recoveries_file)

    def add_samples(self, step: int, groups: list[dict[str, Any]]) -> None:
        """Store a step's sample groups, and thin out those of earlier steps.

        The first and the latest step stay. Between them every n-th does, where n doubles as the run goes on.
        """
        write_text(self._path / f"samples_{step}.json", json.dumps(groups, separators=(",", ":")), always_replace)
        stride = 1 << ((step - 1) // _MAX_SAMPLE_STEPS).bit_length()
        for sample_step, file in self.sample_files().items():
            if sample_step % stride and 1 < sample_step < step:
                file.unlink()

    def sample_files(self) -> dict[int, Path]:
        """Find the files of samples, by step, in ascending order."""
        found = {file.stem.removeprefix("samples_"): file for file in self._path.glob("samples_*.json")}
        return dict(sorted((int(step), file) for step, file in found.items() if step.isdigit()))

    def read_samples(self, max_bytes: int) -> dict[int, list[dict[str, Any]]]:
        """Read the sample groups, by step, of as many steps as fit in `max_bytes` of the report.

        A file that cannot be read is skipped, since the run may be writing or thinning the files at this moment.
        """
        contents: dict[int, bytes] = {}
        for step, file in self.sample_files().items():
            with suppress(OSError):
                contents[step] = file.read_bytes()
        while len(contents) > 1 and sum(map(_size_in_report, contents.values())) > max_bytes:
            every_other_from_last = list(contents.items())[::-2]
            contents = dict(reversed(every_other_from_last))
        groups = {}
        for step, content in contents.items():
            with suppress(ValueError):
                groups[step] = json.loads(content)
        return groups


def _size_in_report(content: bytes) -> int:
    return len(content) + 5 * content.count(b"<")  # The report escapes each "<" as six characters.
