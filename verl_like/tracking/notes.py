"""What a run keeps for its report and its loggers, beside metrics.jsonl. Resuming needs none of it."""

import json
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from verl_like.output import always, append_line, write_text
from verl_like.tracking.metrics import read_lines

_STEPS_KEPT = 32


class Notes:
    def __init__(self, run: Path) -> None:
        self._path = run / "tracking"

    def files(self) -> list[Path]:
        return [self._path / "id", self._path / "recoveries.jsonl", *self.sample_files().values()]

    def begin(self, step: int) -> str:
        """Forget the samples of later steps. Returns the run's id."""
        self._path.mkdir(exist_ok=True)
        for number, file in self.sample_files().items():
            if number > step:
                file.unlink()
        if not (known := self._path / "id").exists() or not known.read_text().isalnum():
            write_text(known, uuid.uuid4().hex, always)
        return known.read_text()

    def add_recoveries(self, recoveries: Iterable[dict[str, Any]]) -> None:
        for recovery in recoveries:
            append_line(self._path / "recoveries.jsonl", recovery)

    def recoveries(self) -> list[dict[str, Any]]:
        return read_lines(self._path / "recoveries.jsonl")

    def add_samples(self, step: int, groups: list[dict[str, Any]]) -> None:
        """The first step and the latest stay, and between them, steps that grow further apart as the run goes on."""
        write_text(self._path / f"samples_{step}.json", json.dumps(groups, separators=(",", ":")), always)
        stride = 1 << ((step - 1) // _STEPS_KEPT).bit_length()
        for number, file in self.sample_files().items():
            if number % stride and 1 < number < step:
                file.unlink()

    def sample_files(self) -> dict[int, Path]:
        found = {file.stem.removeprefix("samples_"): file for file in self._path.glob("samples_*.json")}
        return dict(sorted((int(step), file) for step, file in found.items() if step.isdigit()))

    def samples(self, most_bytes: int) -> dict[int, list[dict[str, Any]]]:
        """Of as many steps as fit. The run may be writing or thinning them now."""
        texts, groups = {}, {}
        for step, file in self.sample_files().items():
            with suppress(OSError):
                texts[step] = file.read_bytes()
        while len(texts) > 1 and sum(len(text) + 5 * text.count(b"<") for text in texts.values()) > most_bytes:
            texts = dict(list(texts.items())[::-2][::-1])
        for step, text in texts.items():
            with suppress(ValueError):
                groups[step] = json.loads(text)
        return groups
