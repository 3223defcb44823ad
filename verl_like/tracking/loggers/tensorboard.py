import json
import os
import textwrap

from torch.utils.tensorboard import SummaryWriter

from verl_like.tracking.loggers.queued import RunInfo, Tables


class Adapter:
    def __init__(self, run: RunInfo) -> None:
        directory = os.environ.get("TENSORBOARD_DIR") or str(run.directory / "tensorboard")
        self._writer = SummaryWriter(directory, purge_step=run.first_step)
        self._text("config", run.settings, run.first_step)

    def log(self, step: int, numbers: dict[str, float], tables: Tables) -> None:
        for name, value in numbers.items():
            self._writer.add_scalar(name, value, step)
        for name, rows in tables.items():
            self._text(name, rows, step)
        self._writer.flush()

    def _text(self, name: str, content: object, step: int) -> None:
        """Indented, so that its Markdown takes it as code."""
        text = json.dumps(content, indent=1, ensure_ascii=False).encode(errors="replace").decode()
        self._writer.add_text(name, textwrap.indent(text, "    "), step)

    def close(self, has_failed: bool) -> None:
        self._writer.close()
