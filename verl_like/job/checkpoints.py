"""What a checkpoint holds: the run's progress, its models, and whatever the dataflow keeps."""

import logging
import shutil
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol

from verl_like.config import Config
from verl_like.errors import SaveFailed, UserError
from verl_like.job.export import MODEL, assemble, write_card
from verl_like.job.identity import identity, resumed_position
from verl_like.job.inputs import Inputs
from verl_like.job.run_directory import RunDirectory
from verl_like.roles import Model
from verl_like.tracking.metrics import plain
from verl_like.tracking.recoveries import Recoveries

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 600


class Stateful(Protocol):
    def state_dict(self) -> Any:
        """Numbers, strings, and lists and dicts of them."""

    def load_state_dict(self, state: Any) -> None: ...


@dataclass
class Progress:
    step: int = 0  # Finished steps.
    position: int = 0  # In the order of the prompts.
    held_out_score: float | None = None  # If this step was validated.
    first_answers: list[dict[str, Any]] = field(default_factory=list)
    last_answers: list[dict[str, Any]] = field(default_factory=list)


class Checkpoints:
    """A model or object is restored when it is registered, so a dataflow never sees one in its initial state.

    Training waits only while the workers copy their state. They write it meanwhile, and a thread here commits it.
    """

    def __init__(self, config: Config, directory: RunDirectory, inputs: Inputs, recoveries: Recoveries) -> None:
        self._trainer, self._directory, self._recoveries = config.trainer, directory, recoveries
        self._inputs, self._identity = inputs, identity(config, inputs)
        self.resumed_from, self._state = directory.open(recoveries.has_begun)
        self.progress = progress = Progress(**self._state.get("progress", {}))
        self.models: dict[str, Model] = {}
        self._objects: dict[str, Stateful] = {}
        self._saved_step, self._saved_at = progress.step if self.resumed_from else None, time.monotonic()
        self._committer, self._abandoned = ThreadPoolExecutor(1), threading.Event()
        self._pending: Future[None] | None = None
        if self.resumed_from:
            logger.info("Resuming from %s", self.resumed_from)
            recoveries.restore(self._state.get("recoveries", {}))
            if "identity" in self._state and not config.trainer.val_only:
                then = self._state["identity"]
                progress.position = resumed_position(self.resumed_from, then, self._identity, progress.position)

    def add_model(self, model: Model) -> None:
        self.models[model.name] = model
        if self.resumed_from and model.name in self._state["models"]:
            model.load(self.resumed_from / model.name, self._state["models"][model.name])
        elif self.resumed_from and model.spec.optim:
            raise UserError(
                f"{self.resumed_from} has no {model.name}, so another algorithm wrote it. "
                "Use a new trainer.default_local_dir, or set trainer.resume_mode=disable."
            )

    def add_object(self, name: str, stateful: Stateful) -> None:
        self._objects[name] = stateful
        if name in self._state.get("objects", {}):
            stateful.load_state_dict(self._state["objects"][name])

    def save_if_due(self) -> None:
        """A save that fails does not stop the run: that would lose for certain what the next save may keep."""
        if (every := self._trainer.save_freq) is None:
            due = time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES
        else:
            due = every > 0 and self.progress.step % every == 0
        if due or (self._pending and self._pending.done()):
            self._settle()
        if due:
            self._start()

    def save(self, even_if_off: bool = False) -> None:
        """Returns when this step is on the disk."""
        self._settle()
        if self.progress.step != self._saved_step and (even_if_off or (self._trainer.save_freq or 1) > 0):
            self._start()
            assert self._pending
            pending, self._pending = self._pending, None
            pending.result()

    def _settle(self) -> None:
        pending, self._pending = self._pending, None
        try:
            if pending:
                pending.result()
        except SaveFailed as error:
            self._saved_step = None
            self._recoveries.note("failed_saves", str(error), "Training goes on")

    def _start(self) -> None:
        objects = {name: plain(stateful.state_dict()) for name, stateful in self._objects.items()}
        state: dict[str, Any] = {"progress": plain(asdict(self.progress)), "objects": objects, "models": {}}
        state |= {"identity": self._identity, "recoveries": dict(self._recoveries.counts)}
        self._saved_step, self._saved_at = self.progress.step, time.monotonic()
        try:
            partial = self._directory.start_checkpoint(self.progress.step)
        except OSError as error:
            self._pending = Future()
            self._pending.set_exception(self._failure(state, error))
            return
        writers = []
        for name, model in self.models.items():
            state["models"][name] = model.save(partial / name, wait=False)
            if state["models"][name]["has_weights"]:
                writers.append(model)
        self._pending = self._committer.submit(self._commit, partial, state, writers)

    def _commit(self, partial: Path, state: dict[str, Any], writers: list[Model]) -> None:
        try:
            for model in writers:
                model.await_save(self._abandoned)
                self._add_tokenizer(partial / model.name)
            logger.info("Saved %s", self._directory.commit(partial, state))
            self._recoveries.saved_step = state["progress"]["step"]
        except Exception as error:  # The tokenizer's and safetensors' writers have no error type of their own.
            shutil.rmtree(partial, ignore_errors=True)
            raise self._failure(state, error) from None

    def _add_tokenizer(self, role: Path) -> None:
        if self._inputs.processor:
            self._inputs.processor.save(role / MODEL)
        self._inputs.tokenizer.save_pretrained(role / MODEL)

    def leave_final_model(self) -> None:
        """The actor of the last checkpoint, or straight from its workers if this step has none."""
        step, run = self.progress.step, self._directory.path

        def fill(target: Path) -> None:
            role = run / f"global_step_{step}" / "actor"
            if self._saved_step != step or not role.is_dir():
                self.models["actor"].export(role := target.with_name("actor"))
                self._add_tokenizer(role)
            assemble(role, target)
            write_card(target, {"identity": self._identity, "progress": {"step": step}}, run)

        try:
            if self._trainer.final_model and "actor" in self.models:
                self._directory.finish(fill)
        except OSError as error:
            raise SaveFailed(f"final_model could not be written in {run}: {error}. No checkpoint is harmed.") from None

    def _failure(self, state: dict[str, Any], error: Exception) -> SaveFailed:
        step, place = state["progress"]["step"], self._directory.path
        return SaveFailed(f"Step {step} could not be saved in {place}: {error}. Earlier checkpoints are unharmed.")

    def close(self, patience: float | None) -> None:
        """Give a save that is under way so many seconds."""
        try:
            if self._pending and (error := self._pending.exception(patience)):
                logger.warning("%s", error)
        except TimeoutError:
            pass
        finally:
            self._abandoned.set()
            self._committer.shutdown()
