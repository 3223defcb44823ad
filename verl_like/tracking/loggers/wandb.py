"""The Weights & Biases logger."""

import os

import wandb

from verl_like.compat.wandb import build_settings_without_metadata
from verl_like.tracking.loggers.queued import Logger, RunInfo, Tables


class WandbLogger(Logger):
    """A logger to one W&B run, which a resumed training run continues."""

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
            settings=build_settings_without_metadata(wandb.Settings, console="off"),
        )
        # W&B's own step counter cannot go back, as a resumed run's step does, so charts use ours.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, scalars: dict[str, float], tables: Tables) -> None:
        wandb_tables = {
            name: wandb.Table(list(rows[0]), [list(row.values()) for row in rows]) for name, rows in tables.items()
        }
        self._run.log({"step": step, **scalars, **wandb_tables})

    def close(self, has_failed: bool) -> None:
        self._run.finish(exit_code=1 if has_failed else 0)
