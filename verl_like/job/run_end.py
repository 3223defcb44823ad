"""The end of a run: saving after an error, the status to record, and saying where the models are."""

import logging
import signal
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from verl_like.checkpoint.best_model import ValidationScore
from verl_like.checkpoint.manager import CheckpointManager
from verl_like.cluster import Pool
from verl_like.config.files.run_config import BEST_MODEL_DIR
from verl_like.config.secrets import sanitize_text
from verl_like.errors import UserError, WorkerLost, describe_error, describe_user_code_error

logger = logging.getLogger(__name__)


def save_after_error(
    error: BaseException, checkpoints: CheckpointManager, pools: Collection[Pool], drop_requests: Callable[[], None]
) -> None:
    """Save the last complete step after an error, or say why that is not possible."""
    step = checkpoints.progress.step
    if isinstance(error, WorkerLost) or not all(pool.is_healthy or pool.replaces_lost_workers for pool in pools):
        reason = "a worker is lost or stuck"
    elif checkpoints.has_uncommitted_update():
        reason = f"step {step + 1} had begun to change the weights"
    elif not step:
        return
    else:
        try:
            if all(pool.is_healthy for pool in pools):  # The rollout's own may be stuck, and a save does not need it.
                drop_requests()
            for model in checkpoints.models.values():
                model.workers.reset_after_error()
            return checkpoints.save(force=True)
        except Exception as failure:  # The first error is the one to raise.
            reason = str(failure) if isinstance(failure, UserError) else describe_error(failure)
    kept = checkpoints.wait_for_last_checkpoint(error)
    outcome = f"The checkpoint of step {kept} is kept" if kept is not None else "There is no earlier checkpoint"
    if kept != step or checkpoints.has_uncommitted_update():
        logger.warning("Nothing more is saved: %s. %s.", reason.rstrip("."), outcome)


def describe_end(error: BaseException) -> tuple[str, str]:
    """The state in which an error leaves the run, and the reason to record."""
    if isinstance(error, KeyboardInterrupt):
        return "stopped", signal.Signals(getattr(error, "signal", signal.SIGINT)).name
    cause = (
        str(error)
        if isinstance(error, UserError | WorkerLost)
        else describe_user_code_error(error) or describe_error(error)
    )
    return "failed", sanitize_text(cause)[:4000]


def log_model_paths(
    run: Path,
    checkpoints: CheckpointManager,
    final_models: Mapping[str, Path],
    *,
    best: ValidationScore | None,
    default_metric: str | None,
) -> None:
    """Say where each model is, with the scores of the validated one. `default_metric` is None if none validates."""
    progress, main_role = checkpoints.progress, checkpoints.validated_role
    for role, path in final_models.items():
        if role != main_role:
            logger.info("The %s is in %s", role, path)
    if best:
        logger.info("Best: %s, in %s", best, run / BEST_MODEL_DIR)
    kept = final_models.get(main_role, run / f"global_step_{progress.step}")
    if default_metric:
        last = ValidationScore.from_progress(progress, default_metric) or f"no score at step {progress.step}"
        logger.info("Last: %s, %s", last, f"in {kept}" if kept.exists() else "not saved")
    elif main_role in final_models:
        logger.info("The model is in %s", kept)
