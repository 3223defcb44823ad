import os

import wandb

from verl_like.tracking.loggers.queued import RunInfo, Tables


class Adapter:
    def __init__(self, run: RunInfo) -> None:
        self._run = wandb.init(
            project=run.project,
            name=run.experiment,
            id=run.id,
            resume="allow",
            reinit="create_new",
            dir=os.environ.get("WANDB_DIR") or run.directory,
            config=run.settings,
            allow_val_change=True,
            settings=wandb.Settings(console="off", x_disable_meta=True),  # That has the command line, and its secrets.
        )
        # Its own step cannot go back, and a resumed run's does.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, numbers: dict[str, float], tables: Tables) -> None:
        shown = {
            name: wandb.Table(list(rows[0]), [list(row.values()) for row in rows]) for name, rows in tables.items()
        }
        self._run.log({"step": step, **numbers, **shown})

    def close(self, has_failed: bool) -> None:
        self._run.finish(int(has_failed))
