"""`eval.watch`: follows a run, and finds each checkpoint that has not been scored."""

import logging
import time
from collections.abc import Iterator
from pathlib import Path

from verl_like.checkpoint.state import list_checkpoints
from verl_like.config import Config
from verl_like.errors import UserError
from verl_like.evaluation.eval_model import EvalModel, read_eval_constraint
from verl_like.evaluation.records import is_recorded, read_records
from verl_like.output import is_locked
from verl_like.rewards.function import Reward

logger = logging.getLogger(__name__)

_POLL_SECONDS = 2.0


def watch_checkpoints(config: Config, reward: Reward | None, run: Path, output: Path) -> Iterator[EvalModel]:
    """Yield each of a run's checkpoints that has no record yet, and wait for more until the run has ended."""
    records, constraint = read_records(output), read_eval_constraint(config)
    seen: set[Path] = set()
    while True:
        is_running = is_locked(run)  # Read before the listing, so that the run's last checkpoint is not missed.
        new_checkpoints = [path for path in list_checkpoints(run).values() if path not in seen]
        seen.update(new_checkpoints)
        for checkpoint in new_checkpoints:
            try:
                model = EvalModel.from_name(str(checkpoint), "eval.checkpoint", constraint)
                is_done = is_recorded(records, config, reward, model)
            except (UserError, OSError) as error:
                logger.warning("%s It is skipped.", error)
                continue
            if not is_done:
                yield model
        if not new_checkpoints:
            if not is_running:
                return
            time.sleep(_POLL_SECONDS)
