"""CheckpointWriter: writing one checkpoint at a time, off the training path."""

import logging
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from verl_like.checkpoint.run_directory import RunDirectory
from verl_like.errors import SaveFailed
from verl_like.output import describe_disk_error
from verl_like.roles import Model
from verl_like.tracking.recoveries import Recoveries
from verl_like.training.digests import FileDigests

logger = logging.getLogger(__name__)


class CheckpointWriter:
    """Has the workers write their models in the background, and commits the checkpoint on a thread once they are done.

    Training waits only while the workers copy their state. `save_tokenizer` completes the directory of one role.
    """

    def __init__(self, directory: RunDirectory, recoveries: Recoveries, save_tokenizer: Callable[[Path], None]) -> None:
        self._directory, self._recoveries, self._save_tokenizer = directory, recoveries, save_tokenizer
        self._commit_thread = ThreadPoolExecutor(1)
        self._abandoned = Future[None]()  # Cancelling it ends the commit thread's wait for the workers.

    def start(self, state: dict[str, Any], models: Mapping[str, Model]) -> Future[None]:
        """Start saving the models, with `state` as job.json. The future ends with the commit, or with SaveFailed."""
        step = state["progress"]["step"]
        try:
            partial = self._directory.start_checkpoint(step)
        except OSError as error:
            failed: Future[None] = Future()
            failed.set_exception(self._build_error(step, error))
            return failed
        writing = []
        for name, model in models.items():
            state["models"][name] = model.checkpointer.save(partial / name, wait=False)
            if state["models"][name]["has_weights"]:
                writing.append(model)
        self._abandoned = Future()
        return self._commit_thread.submit(self._commit, partial, state, writing)

    def _commit(self, partial: Path, state: dict[str, Any], writing: list[Model]) -> None:
        """On the commit thread: wait for the workers' files, add the tokenizer, and commit the checkpoint."""
        step = state["progress"]["step"]
        try:
            digests: FileDigests = {}
            for model in writing:
                digests |= model.checkpointer.wait_for_save(self._abandoned)
                self._save_tokenizer(partial / model.name)
            checkpoint = self._directory.commit_checkpoint(partial, state, digests)
            logger.info("Saved %s", checkpoint)
            self._recoveries.mark_saved(step)
        except Exception as error:  # The tokenizer's and safetensors' writers have no error type of their own.
            shutil.rmtree(partial, ignore_errors=True)
            raise self._build_error(step, error) from None

    def _build_error(self, step: int, error: Exception) -> SaveFailed:
        run = self._directory.path
        cause = describe_disk_error(run, error)
        return SaveFailed(f"Step {step} could not be saved in {run}: {cause}. Earlier checkpoints are unharmed.")

    def close(self) -> None:
        """Give up a save that the workers have not finished, and stop the commit thread."""
        self._abandoned.cancel()
        self._commit_thread.shutdown()
