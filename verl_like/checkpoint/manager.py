"""What a checkpoint holds: the run's progress, its models, and whatever the dataflow keeps."""

import logging
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol

from verl_like.checkpoint import history, migrations
from verl_like.checkpoint.export import MODEL, dtype_of, write_card, write_model
from verl_like.checkpoint.history import Period, extended, latest
from verl_like.checkpoint.manifest import contents
from verl_like.checkpoint.run_directory import RunDirectory
from verl_like.checkpoint.state import BY_THE_CLOCK, UNNAMED_STREAM, checkpoints_in, exempt_from_pruning, read_state
from verl_like.config import Config
from verl_like.config.files.run_config import FINAL
from verl_like.errors import SaveFailed, UserError, WorkerLost
from verl_like.output import describe_disk_error
from verl_like.roles import Model
from verl_like.sampling.inputs import Inputs
from verl_like.sampling.state import StreamState
from verl_like.tracking.metrics import to_jsonable
from verl_like.tracking.recoveries import Recoveries

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES, _SECONDS_IN_A_HURRY = 600, 2


class Stateful(Protocol):
    def state_dict(self) -> Any:
        """Numbers, strings, and lists and dicts of them."""

    def load_state_dict(self, state: Any) -> None: ...


@dataclass
class Progress:
    """How far the training loop has come, and its last validation. A stream keeps its own place in the data."""

    step: int = 0  # Finished steps.
    held_out_score: float | None = None  # If this step was validated. Higher is better, so a loss is negated.
    held_out_metric: str | None = None
    validation: int | None = None  # A checksum of how it was validated. Scores compare only under the same.
    first_generations: list[dict[str, Any]] = field(default_factory=list)
    last_generations: list[dict[str, Any]] = field(default_factory=list)


class CheckpointManager:
    """A model or object is restored when it is registered, so a dataflow never sees one in its initial state.

    Training waits only while the workers copy their state. They write it meanwhile, and a thread here commits it.
    """

    def __init__(
        self,
        config: Config,
        directory: RunDirectory,
        inputs: Inputs,
        recoveries: Recoveries,
        custom_dataflow: str | None,
    ) -> None:
        self._config, self._trainer, self._directory, self._recoveries = config, config.trainer, directory, recoveries
        self.resumed_from, self._state = directory.find_checkpoint(recoveries.has_begun)
        if self.resumed_from:
            inputs = migrations.with_stored_epoch_size(config, inputs, latest(self._state["history"]))
        self.inputs, self._period = inputs, history.this_period(config, inputs, custom_dataflow)
        self.progress = progress = Progress(**self._state["progress"]) if self.resumed_from else Progress()
        self.history: list[Period] = self._state["history"] if self.resumed_from else extended([], 1, self._period)
        self.models: dict[str, Model] = {}
        self._objects: dict[str, Stateful] = {}
        self._streams: dict[str, StreamState] = {}
        # The saved states of the streams that the dataflow has not asked for yet.
        self._saved_streams: dict[str, dict[str, Any]] = self._state["streams"] if self.resumed_from else {}
        # While a step is open: each model's count of changes, and each object's state, as they were before it.
        self._before_step: tuple[dict[str, int], dict[str, Any]] | None = None
        self._saved_step, self._saved_at = progress.step if self.resumed_from else None, time.monotonic()
        self._committer, self._abandoned = ThreadPoolExecutor(1), threading.Event()
        self._pending: Future[None] | None = None
        if self.resumed_from:
            recoveries.restore(self._state["recoveries"])
            if self._state["format_version"] < 3:
                migrations.hide_environment(self.history, config)
                migrations.skip_to_usable_rows(self.history, inputs, self._saved_streams)
            change = self.resumed_from, latest(self.history), self._period
            if config.trainer.val_only:
                history.check_same_model(*change)
            else:
                move = history.check_resume(*change, progress.step)
                for stream in self._saved_streams.values():
                    stream["position"] = move(stream["position"])
                if progress.step >= inputs.total_steps:
                    history.check_same_objective(*change)
            logger.info("Resuming from %s", self.resumed_from)

    def add_model(self, model: Model) -> None:
        self.models[model.name] = model
        if self.resumed_from and model.name in self._state["models"]:
            model.checkpointer.load(self.resumed_from / model.name, self._state["models"][model.name])
        elif self.resumed_from and model.spec.optim:
            raise UserError(
                f"{self.resumed_from} has no {model.name}, so another algorithm wrote it. "
                "Use a new trainer.default_local_dir, or set trainer.resume_mode=disable."
            )

    def stream_state(self, name: str) -> StreamState:
        """The state of the stream of this name, which is restored at first use and saved from then on."""
        if name not in self._streams:
            self._streams[name] = StreamState(name, self.inputs.order)
            if saved := self._saved_streams.pop(name, None) or self._saved_streams.pop(UNNAMED_STREAM, None):
                self._streams[name].load_state_dict(saved)
        return self._streams[name]

    def add_object(self, name: str, stateful: Stateful) -> None:
        """Restore one of the dataflow's own objects, and save it from now on."""
        self._objects[name] = stateful
        if self.resumed_from and name in self._state["objects"]:
            stateful.load_state_dict(self._state["objects"][name])

    def open_step(self) -> None:
        """Until `complete_step`, a save is of the step before."""
        objects = {name: to_jsonable(each.state_dict()) for name, each in self._objects.items()}
        self._before_step = {name: model.num_changes for name, model in self.models.items()}, objects

    def has_half_a_step(self) -> bool:
        if not self._before_step:
            return False
        return any(model.num_changes != self._before_step[0].get(name, 0) for name, model in self.models.items())

    def complete_step(self) -> None:
        self._before_step, self.history = None, extended(self.history, self.progress.step, self._period)

    def save_if_due(self) -> None:
        """A save that fails does not stop the run: that would lose for certain what the next save may keep."""
        trainer = self._trainer
        every = trainer.keep_every if trainer.save_freq is None else trainer.save_freq
        by_step = bool(every and every > 0 and self.progress.step % every == 0)
        by_clock = trainer.save_freq is None and time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES
        if by_step or by_clock or (self._pending and self._pending.done()):
            self._settle()
        if by_step or by_clock:
            self._start(by_the_clock=not by_step)

    def save(self, even_if_off: bool = False) -> None:
        """Returns when this step is on the disk, to stay there."""
        self._settle()
        if self.progress.step == self._saved_step:
            with suppress(OSError, ValueError):  # Nothing is lost yet: it is the last.
                exempt_from_pruning(self._directory.path / f"global_step_{self._saved_step}")
        elif even_if_off or (self._trainer.save_freq or 1) > 0:
            self._start()
            assert self._pending
            pending, self._pending = self._pending, None
            try:
                pending.result()
            except SaveFailed:
                self._saved_step = None
                raise

    def _settle(self) -> None:
        pending, self._pending = self._pending, None
        try:
            if pending:
                pending.result()
        except SaveFailed as error:
            self._saved_step = None
            self._recoveries.record("failed_saves", str(error), "Training goes on")

    def _start(self, by_the_clock: bool = False) -> None:
        if self.has_half_a_step():
            raise SaveFailed(f"A model was updated outside a whole step, after step {self.progress.step}.")
        if self._before_step:
            objects = self._before_step[1]
        else:
            objects = {name: to_jsonable(each.state_dict()) for name, each in self._objects.items()}
        streams = self._saved_streams | {name: to_jsonable(each.state_dict()) for name, each in self._streams.items()}
        state: dict[str, Any] = {"progress": to_jsonable(asdict(self.progress)), "streams": streams}
        state |= {"objects": objects, "models": {}}
        state |= {"history": self.history, "recoveries": dict(self._recoveries.counts), BY_THE_CLOCK: by_the_clock}
        self._saved_step, self._saved_at = self.progress.step, time.monotonic()
        try:
            partial = self._directory.start_checkpoint(self.progress.step)
        except OSError as error:
            self._pending = Future()
            self._pending.set_exception(self._failure(state, error))
            return
        writers = []
        for name, model in self.models.items():
            state["models"][name] = model.checkpointer.save(partial / name, wait=False)
            if state["models"][name]["has_weights"]:
                writers.append(model)
        self._pending = self._committer.submit(self._commit, partial, state, writers)

    def _commit(self, partial: Path, state: dict[str, Any], writers: list[Model]) -> None:
        try:
            for model in writers:
                model.checkpointer.wait_for_save(self._abandoned)
                self._add_tokenizer(partial / model.name)
            logger.info("Saved %s", self._directory.commit(partial, state))
            self._recoveries.mark_saved(state["progress"]["step"])
        except Exception as error:  # The tokenizer's and safetensors' writers have no error type of their own.
            shutil.rmtree(partial, ignore_errors=True)
            raise self._failure(state, error) from None

    def _add_tokenizer(self, role: Path) -> None:
        if self.inputs.processor:
            self.inputs.processor.save(role / MODEL)
        self.inputs.tokenizer.save_pretrained(role / MODEL)

    def leave_final_model(self, is_trained: bool) -> bool:
        """The actor of the last checkpoint, or straight from its workers if this step has none. Says if it has.

        If this command has trained nothing, a model that is there with these weights is left as it is.
        """
        if not (self._trainer.final_model and "actor" in self.models):
            return False
        if is_trained or not self._has_final_model():
            self.write_actor(FINAL)
        return True

    def _has_final_model(self) -> bool:
        final, role = self._directory.path / FINAL, self._saved_actor()
        if not role or self._config.export.dtype not in (None, dtype_of(role / MODEL)):
            return False
        return contents(str(final), "*.safetensors") == contents(str(role / MODEL), "*.safetensors")

    def _saved_actor(self) -> Path | None:
        role = self._directory.path / f"global_step_{self.progress.step}" / "actor"
        return role if self._saved_step == self.progress.step and role.is_dir() else None

    def write_actor(
        self, name: str, complete: Callable[[Path], object] = lambda _: None, checkpoint: Path | None = None
    ) -> None:
        """As a model of that name in the run directory: the actor as it is, or as a checkpoint has it.

        `complete` may add files to it. Raises SaveFailed.
        """
        self._settle()  # A worker has one save under way at a time.
        actor, run = self.models["actor"], self._directory.path
        role, step, periods = self._saved_actor(), self.progress.step, self.history
        if checkpoint:
            state = read_state(checkpoint)
            role, step, periods = checkpoint / "actor", state["progress"]["step"], state["history"]

        def fill(target: Path) -> None:
            source = role or target.with_name("actor")
            if not role:
                needs_masters = self._config.export.dtype == "float32" != actor.dtype and not actor.spec.adapter
                if needs_masters:
                    actor.checkpointer.save(source)
                else:
                    actor.checkpointer.export(source)
                self._add_tokenizer(source)
            write_model(source, target, self._config, periods, moves=not role)
            write_card(target, periods, step, checkpoint.parent if checkpoint else run)
            complete(target)

        try:
            self._directory.write_model(name, fill)
        except Exception as error:
            if isinstance(error, WorkerLost):
                raise
            kept = f"{role / MODEL} has the model" if role else "No checkpoint is harmed"
            raise SaveFailed(
                f"{name} could not be written in {run}: {describe_disk_error(run, error)}. {kept}."
            ) from None

    def _failure(self, state: dict[str, Any], error: Exception) -> SaveFailed:
        step, place = state["progress"]["step"], self._directory.path
        cause = describe_disk_error(place, error)
        return SaveFailed(f"Step {step} could not be saved in {place}: {cause}. Earlier checkpoints are unharmed.")

    def last_saved(self, ending: BaseException | None) -> int | None:
        """The step of the last checkpoint, once a save that is under way has had its time."""
        # A worker that is lost may never finish its part, and a second Ctrl-C means now.
        patience = _SECONDS_IN_A_HURRY if isinstance(ending, WorkerLost | KeyboardInterrupt) else None
        pending, self._pending = self._pending, None
        with suppress(TimeoutError):
            if pending and (error := pending.exception(patience)):
                logger.warning("%s", error)
        return max(checkpoints_in(self._directory.path), default=None)

    def close(self, ending: BaseException | None) -> None:
        try:
            self.last_saved(ending)
        finally:
            self._abandoned.set()
            self._committer.shutdown()
