"""The TensorBoard logger."""

import json
import os
import textwrap

from torch.utils.tensorboard import SummaryWriter

from verl_like.tracking.loggers.queued import Logger, RunInfo, Tables


class TensorBoardLogger(Logger):
    """A logger to event files in TENSORBOARD_DIR, or by default in the run directory. Tables are logged as text."""

    def __init__(self, run: RunInfo) -> None:
        directory = os.environ.get("TENSORBOARD_DIR") or str(run.directory / "tensorboard")
        self._writer = SummaryWriter(directory, purge_step=run.first_step)
        self._add_json("config", run.settings, run.first_step)

    def log(self, step: int, scalars: dict[str, float], tables: Tables) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)
        for name, rows in tables.items():
            self._add_json(name, rows, step)
        self._writer.flush()

    def _add_json(self, name: str, content: object, step: int) -> None:
        """Log a value as JSON text, indented so that TensorBoard's Markdown shows it as a code block."""
        text = json.dumps(content, indent=1, ensure_ascii=False).encode(errors="replace").decode()
        self._writer.add_text(name, textwrap.indent(text, "    "), step)

    def close(self, has_failed: bool) -> None:
        self._writer.close()
