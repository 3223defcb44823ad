"""One readable line a step, under a progress bar; or one JSON object."""

import json
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, TextIO

from tqdm import tqdm

from verl_like.config.secrets import safe_text

_COLUMNS = {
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
_HELD_OUT = ("validation/loss", "validation/token_accuracy", "validation/preference_accuracy")
_PREFIXES = {"warning": "Warning: ", "error": "Error: "}

SPEAKER = ContextVar("speaker", default="")
"""The name of the run that is writing, where several share a console."""


class Output:
    as_json = False
    copies: ClassVar[dict[str, Path]] = {}  # By speaker.


def say(text: str, level: str = "info", stream: TextIO | None = None, **fields: Any) -> None:
    """`fields` are for programs, and so only in JSON."""
    now, speaker, stream = (
        datetime.now().astimezone().isoformat(timespec="milliseconds"),
        SPEAKER.get(),
        stream or sys.stdout,
    )
    text = safe_text(text)
    if Output.as_json:
        text = kept = json.dumps(
            {"time": now, "level": level, **({"run": speaker} if speaker else {}), "message": text, **fields}
        )
    else:
        text = _PREFIXES.get(level, "") + text
        text, kept = f"[{one_line(speaker)}] {text}" if speaker else text, f"{now} {text}"
    encoding = stream.encoding or "utf-8"
    with suppress(OSError):  # It may be a file on a full disk.
        tqdm.write(text.encode(encoding, "replace").decode(encoding), stream)
        stream.flush()
    if copy := Output.copies.get(speaker):
        with suppress(OSError), copy.open("a", encoding="utf-8", errors="replace") as file:
            print(kept, file=file)


@contextmanager
def copied_to(path: Path) -> Iterator[None]:
    """What this run says."""
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
    Output.copies[speaker := SPEAKER.get()] = path
    try:
        yield
    finally:
        Output.copies.pop(speaker, None)


class LogHandler(logging.Handler):
    """Writes above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record), "warning" if record.levelno >= logging.WARNING else "info")


class Console:
    def __init__(self, enabled: bool, done: int, total: int) -> None:
        self._enabled, self._total = enabled, total
        layout = "{percentage:3.0f}%|{bar}| {n}/{total} steps, {elapsed} so far, {remaining} left"
        # Where output is not a terminal there is no bar, so each line carries the time left.
        hidden = None if enabled and not (SPEAKER.get() or Output.as_json) else True
        self._bar = tqdm(total=total, initial=done, bar_format=layout, leave=False, disable=hidden)
        self._seconds: list[float] = []

    def step(self, step: int, metrics: Mapping[str, Any]) -> None:
        if not self._enabled:
            return
        if "timing_s/step" in metrics:
            self._bar.update()
            self._seconds = [*self._seconds[-19:], metrics["timing_s/step"] + metrics.get("timing_s/testing", 0)]
            left = tqdm.format_interval(sum(self._seconds) / len(self._seconds) * (self._total - step))
            shown = [layout.format(metrics[name]) for name, layout in _COLUMNS.items() if metrics.get(name) is not None]
            say(f"step {step}/{self._total}  " + "  ".join([*shown, f"{left} left"]), step=step, metrics=metrics)
        for name, value in metrics.items():
            if name.startswith(("val-core/", *_HELD_OUT)) and value is not None:
                say(
                    f"step {step}/{self._total}  held out: {one_line(name.partition('/')[2])} {value:.3f}",
                    step=step,
                    metrics={name: value},
                )

    def answers(self, before: list[dict[str, Any]], after: list[dict[str, Any]]) -> None:
        for old, new in zip(before, after, strict=False) if self._enabled else ():
            say(f"\n{one_line(new['question'])}")
            for label, answer in (("before", old), ("after ", new)):
                score = f" [score {answer['score']:g}]" if "score" in answer else ""
                say(f"  {label}{score}  {one_line(answer['output'])}")

    def close(self) -> None:
        self._bar.close()


def one_line(text: str, width: int = 200) -> str:
    """A model's text must not be able to drive the terminal."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    line = " ".join(printable.split())
    return line if len(line) <= width else f"{line[: width // 2]} ... {line[-width // 2 :]}"
