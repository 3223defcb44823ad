"""Console output: one readable line per step above a progress bar, or one JSON object per line."""

import json
import logging
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, TextIO

from tqdm import tqdm

from verl_like.config.secrets import sanitize_text

# The metrics that a step's line shows, if the step has them.
_STEP_FORMATS = {
    "train/loss": "loss {:.4f}",
    "train/token_accuracy": "accuracy {:.3f}",
    "train/preference_accuracy": "accuracy {:.3f}",
    "train/divergence": "divergence {:.4f}",
    "critic/score/mean": "score {:.3f}",
    "response_length/mean": "length {:.1f}",
    "actor/entropy": "entropy {:.3f}",
    "actor/kl_loss": "kl {:.4f}",
    "actor/grad_norm": "grad {:.3g}",
    "critic/vf_loss": "value loss {:.3g}",
    "timing_s/step": "{:.1f} s",
}
_VALIDATION_PREFIXES = ("val-core/", "validation/loss", "validation/token_accuracy", "validation/preference_accuracy")
_LEVEL_PREFIXES = {"warning": "Warning: ", "error": "Error: "}
_ETA_WINDOW = 20  # The time left is estimated from this many recent steps.

CURRENT_RUN_NAME = ContextVar("current_run_name", default="")
"""The name of the run that is writing, when several runs share one console."""


class _ConsoleState:
    """The process-wide settings of `print_message`."""

    as_json = False
    log_files: ClassVar[dict[str, Path]] = {}  # By run name.


def set_json_output(enabled: bool) -> None:
    """Choose whether this process prints its messages as JSON objects or as text."""
    _ConsoleState.as_json = enabled


def print_message(text: str, level: str = "info", stream: TextIO | None = None, **fields: Any) -> None:
    """Print a message above the progress bar, with secrets redacted, and append it to the current run's log file.

    `fields` are meant for programs, and appear only in JSON output.
    """
    timestamp = datetime.now().astimezone().isoformat(timespec="milliseconds")
    run_name = CURRENT_RUN_NAME.get()
    text = sanitize_text(text)
    if _ConsoleState.as_json:
        record = {"time": timestamp, "level": level}
        if run_name:
            record["run"] = run_name
        console_line = file_line = json.dumps({**record, "message": text, **fields})
    else:
        text = _LEVEL_PREFIXES.get(level, "") + text
        console_line = f"[{sanitize_line(run_name)}] {text}" if run_name else text
        file_line = f"{timestamp} {text}"
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    with suppress(OSError):  # The stream may be a file on a full disk.
        tqdm.write(console_line.encode(encoding, "replace").decode(encoding), stream)
        stream.flush()
    if log_file := _ConsoleState.log_files.get(run_name):
        with suppress(OSError), log_file.open("a", encoding="utf-8", errors="replace") as file:
            print(file_line, file=file)


@contextmanager
def tee_to_file(path: Path) -> Iterator[None]:
    """Append the current run's messages to a log file too, until the block ends."""
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
    run_name = CURRENT_RUN_NAME.get()
    _ConsoleState.log_files[run_name] = path
    try:
        yield
    finally:
        _ConsoleState.log_files.pop(run_name, None)


class LogHandler(logging.Handler):
    """A logging handler that writes through `print_message`, and so above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        print_message(self.format(record), "warning" if record.levelno >= logging.WARNING else "info")


class Console:
    """The console logger of a run: its progress bar, a line per step, and its validation results."""

    def __init__(self, enabled: bool, initial_step: int, total_steps: int) -> None:
        self._enabled = enabled
        self._total_steps = total_steps
        self._step_seconds: deque[float] = deque(maxlen=_ETA_WINDOW)
        wants_bar = enabled and not CURRENT_RUN_NAME.get() and not _ConsoleState.as_json
        self._bar = tqdm(
            total=total_steps,
            initial=initial_step,
            bar_format="{percentage:3.0f}%|{bar}| {n}/{total} steps, {elapsed} so far, {remaining} left",
            leave=False,
            disable=None if wants_bar else True,  # None hides the bar unless the output is a terminal.
        )

    def step(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Print a step's main metrics on one line, and each of its validation results on a line of its own."""
        if not self._enabled:
            return
        prefix = f"step {step}/{self._total_steps}  "
        if "timing_s/step" in metrics:
            self._bar.update()
            self._step_seconds.append(metrics["timing_s/step"] + metrics.get("timing_s/testing", 0))
            seconds_left = sum(self._step_seconds) / len(self._step_seconds) * (self._total_steps - step)
            cells = [
                form.format(metrics[name]) for name, form in _STEP_FORMATS.items() if metrics.get(name) is not None
            ]
            cells.append(f"{tqdm.format_interval(seconds_left)} left")  # For logs, which have no bar.
            print_message(prefix + "  ".join(cells), step=step, metrics=metrics)
        for name, value in metrics.items():
            if name.startswith(_VALIDATION_PREFIXES) and value is not None:
                label = sanitize_line(name.partition("/")[2])
                print_message(f"{prefix}validation: {label} {value:.3f}", step=step, metrics={name: value})

    def show_validation_samples(self, before: list[dict[str, Any]], after: list[dict[str, Any]]) -> None:
        """Print each validation prompt with the model's responses before and after training."""
        if not self._enabled:
            return
        for old, new in zip(before, after, strict=False):
            print_message(f"\n{sanitize_line(new['question'])}")
            for label, sample in (("before", old), ("after ", new)):
                score = f" [score {sample['score']:g}]" if "score" in sample else ""
                print_message(f"  {label}{score}  {sanitize_line(sample['output'])}")

    def close(self) -> None:
        """Remove the progress bar."""
        self._bar.close()


def sanitize_line(text: str, width: int = 200) -> str:
    """Turn untrusted text into one printable line, without its middle if it is longer than `width`.

    Control characters are dropped, so that a model's output cannot drive the terminal.
    """
    printable = "".join(character if character.isprintable() else " " for character in text)
    line = " ".join(printable.split())
    return line if len(line) <= width else f"{line[: width // 2]} ... {line[-width // 2 :]}"
