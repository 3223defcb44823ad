"""Saving and restoring a run: its progress, its models, its streams, and the dataflow's own objects."""

import copy
import functools
import logging
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NoReturn, Protocol

from verl_like.checkpoint import migrations
from verl_like.checkpoint.export import add_stop_tokens
from verl_like.checkpoint.history import (
    VALIDATED_ROLE_KEY,
    History,
    StartRules,
    adopt_relocated,
    build_setup,
    check_resume,
    check_same_model,
    check_same_objective,
    extend_history,
    get_latest_setup,
    get_validated_role,
)
from verl_like.checkpoint.lineage_inputs import record_origin, record_training
from verl_like.checkpoint.model_resolver import PINS_KEY, ModelResolver
from verl_like.checkpoint.progress import Progress
from verl_like.checkpoint.recorder import RunRecorder
from verl_like.checkpoint.role_record import as_inputs, build_role_record, check_same_role, read_role_record
from verl_like.checkpoint.run_directory import RunDirectory
from verl_like.checkpoint.state import TIMED_SAVE_KEY, UNNAMED_STREAM, exempt_from_pruning, list_checkpoints
from verl_like.checkpoint.writer import CheckpointWriter
from verl_like.config import Config
from verl_like.config.roles import Role
from verl_like.errors import SaveFailed, UserError, WorkerLost
from verl_like.models.loading import ModelSource
from verl_like.models.vision.processor_files import read_processor_files
from verl_like.roles import Model
from verl_like.roles.specs import is_trained
from verl_like.sampling.inputs import Inputs
from verl_like.sampling.state import StreamState
from verl_like.tracking.metrics import to_jsonable
from verl_like.tracking.recoveries import Recoveries
from verl_like.training.engine import HF_MODEL_DIR

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 600  # Of timed saves, which apply unless `trainer.save_freq` is set.
_ABORT_TIMEOUT_SECONDS = 2


class Stateful(Protocol):
    """An object of the dataflow's that is saved in each checkpoint."""

    def state_dict(self) -> Any:
        """Return the state, made of numbers, strings, and lists and dicts of them."""

    def load_state_dict(self, state: Any) -> None:
        """Restore a state that `state_dict` returned."""


@dataclass(frozen=True)
class _StepSnapshot:
    """Each model's count of changes and each object's state, as they were when a step was opened."""

    num_changes: dict[str, int]
    object_states: dict[str, Any]


def _refuse_state(name: str, value: Any) -> NoReturn:
    raise UserError(
        f"job.keep({name!r}): its state holds a {type(value).__name__}, which a checkpoint could not restore. Have "
        "state_dict return numbers, strings, and lists and dicts of them."
    )


class CheckpointManager:
    """Resumes a run from its checkpoint, and saves new ones asynchronously.

    A model or object is restored when it is registered, so a dataflow never sees one in its initial state. This
    class decides when to save and what, and a `CheckpointWriter` writes it.
    """

    def __init__(
        self,
        config: Config,
        directory: RunDirectory,
        inputs: Inputs,
        recoveries: Recoveries,
        custom_dataflow: str | None,
        resolver: ModelResolver,
    ) -> None:
        self._config = config
        self.resolver = resolver
        self._directory = directory
        self._recoveries = recoveries
        self.inputs = replace(inputs, source=inputs.source.pinned())
        self.progress = Progress()
        self.history: History = []
        self.start_rules = StartRules()

        # What a checkpoint holds, as the dataflow registers it.
        self.models: dict[str, Model] = {}
        self._objects: dict[str, Stateful] = {}
        self._streams: dict[str, StreamState] = {}
        self._unclaimed_streams: dict[str, dict[str, Any]] = {}  # Saved states that the dataflow has not asked for yet.
        self._before_step: _StepSnapshot | None = None  # Set while a step is open.

        # The latest save, which may still be under way.
        self._saved_step: int | None = None
        self._pending_save: Future[None] | None = None
        self._writer = CheckpointWriter(directory, recoveries, self.save_tokenizer)

        self.resumed_from, self._resumed_state = directory.find_resume_checkpoint(recoveries.has_begun)
        if self.resumed_from:
            self._restore_driver_state()
            self._return_to_saved_commit()
            self._migrate_earlier_formats()
        self._setup = build_setup(config, self.inputs, custom_dataflow, self.start_rules)
        self._setup["inputs"] |= record_training(config, self.inputs, self.history)
        self._recorder = directory.recorder = RunRecorder(config, self.inputs, self.progress.step + 1)
        # Read now, since the model's directory may be gone by the time of a save.
        self._processor_files = {} if self.inputs.processor else read_processor_files(self.inputs.source)
        if self.resumed_from:
            self._reconcile_setup(self.resumed_from)
            logger.info("Resuming from %s", self.resumed_from)
        else:
            self.history = extend_history([], 1, self._setup)
        self._last_save_time = time.monotonic()

    def _restore_driver_state(self) -> None:
        """Restore all but the models and objects, which the dataflow has yet to register."""
        state = self._resumed_state
        self.progress = Progress(**state["progress"])
        self.history = state["history"]
        self.start_rules = StartRules.from_setup(get_latest_setup(self.history))
        self._unclaimed_streams = state["streams"]
        self._saved_step = self.progress.step
        self._recoveries.restore(state["recoveries"])

    def _return_to_saved_commit(self) -> None:
        """Read the inputs at the commit that the run began from, if the same branch or tag has since moved on."""
        saved, model = get_latest_setup(self.history), self._config.model
        commit, settings = saved["inputs"].get("model_commit"), saved["settings"]
        names_no_other = model.revision in (None, settings.get("model.revision"))
        if (
            commit
            and saved["inputs"]["model"] == model.path
            and names_no_other
            and commit != self.inputs.source.revision
        ):
            logger.info("%s has changed on the Hub. The run keeps its commit, %s.", model.path, commit)
            pinned = copy.deepcopy(self._config)
            pinned.model.revision = commit
            self.inputs = self.inputs.reread(pinned)

    def _migrate_earlier_formats(self) -> None:
        self.inputs = migrations.restore_epoch_size(self._config, self.inputs, get_latest_setup(self.history))
        if self._config.model.lora_adapter_path and not self.start_rules.reference_has_adapter:
            logger.info("As when this run began, any reference is the base model without model.lora_adapter_path.")
        if not self.start_rules.keeps_special_tokens:
            self.inputs = replace(self.inputs, template=self.inputs.template.skipping_special_tokens())
        if self._resumed_state["format_version"] < 3:
            migrations.hide_environment_values(self.history, self._config)
            migrations.restart_epoch_without_long_rows(self.history, self.inputs, self._unclaimed_streams)
        migrations.restart_epoch_with_other_rows(self.history, self._config, self.inputs, self._unclaimed_streams)

    def _reconcile_setup(self, checkpoint: Path) -> None:
        """Check that this command may resume the checkpoint, and move the streams' positions to its prompt order."""
        saved = get_latest_setup(self.history)
        if self._config.trainer.val_only:
            check_same_model(checkpoint, saved, self._setup)
            return
        saved = adopt_relocated(saved, self._setup, self._config)
        remap_position = check_resume(checkpoint, saved, self._setup, self.progress.step)
        for stream in self._unclaimed_streams.values():
            migrations.move_stream(stream, remap_position)
        if self.progress.step >= self.inputs.total_steps:
            check_same_objective(checkpoint, saved, self._setup)

    def pin_source(self, role: Role, source: ModelSource) -> ModelSource:
        """Return a role's own model at one commit: that which the run began from, or else the Hub's latest."""
        saved = read_role_record(get_latest_setup(self.history), role.name)
        if saved.get("base") == source.path and saved["base_commit"]:
            return replace(source, revision=saved["base_commit"])
        return source.pinned()

    def declare_role(self, role: Role, source: ModelSource) -> None:
        """Before a role loads, check it against the run directory and the checkpoint, and record how it is trained."""
        self._directory.add_input(source.path, source.key)
        self._recorder.add_model(source)
        if self.resolver.pins:
            self._extend_setup({PINS_KEY: dict(self.resolver.pins)})
        if role.name == "actor" or not is_trained(self._config, role):
            return
        self._directory.add_final_model(role.name)
        record = build_role_record(self._config, role, source)
        if self.resumed_from:
            saved = read_role_record(get_latest_setup(self.history), role.name)
            check_same_role(self.resumed_from, role, saved, record)
        self._extend_setup(as_inputs(role.name, record) | record_origin(self._config, role, source, self.history))

    def set_validated_role(self, name: str) -> None:
        """Record which role the unprefixed validation metrics score, so that no other role's export claims them."""
        self._extend_setup({VALIDATED_ROLE_KEY: name})

    @property
    def validated_role(self) -> str:
        """The role whose validation metrics have no prefix."""
        return get_validated_role(self._setup)

    def _extend_setup(self, inputs: dict[str, Any]) -> None:
        self._setup["inputs"] |= inputs
        if not self.progress.step:
            self.history = extend_history([], 1, self._setup)

    def add_model(self, model: Model) -> None:
        """Restore a model, and save it from now on."""
        self.models[model.name] = model
        if not self.resumed_from:
            return
        if model.name in self._resumed_state["models"]:
            model.checkpointer.load(self.resumed_from / model.name, self._resumed_state["models"][model.name])
        elif model.spec.optim:
            raise UserError(
                f"{self.resumed_from} has no {model.name}, so another algorithm wrote it. "
                "Use a new trainer.default_local_dir, or set trainer.resume_mode=disable."
            )

    def stream_state(self, name: str) -> StreamState:
        """Return the state of the stream of this name, which is restored at first use and saved from then on."""
        if name not in self._streams:
            self._streams[name] = StreamState(name, self.inputs.order)
            if saved := self._unclaimed_streams.pop(name, None) or self._unclaimed_streams.get(UNNAMED_STREAM):
                self._streams[name].load_state_dict(saved)
        return self._streams[name]

    def add_object(self, name: str, stateful: Stateful) -> None:
        """Restore one of the dataflow's own objects, and save it from now on."""
        self._objects[name] = stateful
        if self.resumed_from and name in self._resumed_state["objects"]:
            stateful.load_state_dict(self._resumed_state["objects"][name])

    def open_step(self) -> None:
        """Mark the start of a step. Until `complete_step`, a save holds the state from before it."""
        self._before_step = _StepSnapshot(
            object_states=self._collect_object_states(),
            num_changes={name: model.num_changes for name, model in self.models.items()},
        )

    def has_uncommitted_update(self) -> bool:
        """Whether the open step has changed a model, so that the step before can no longer be saved."""
        if not self._before_step:
            return False
        before = self._before_step.num_changes
        return any(model.num_changes != before.get(name, 0) for name, model in self.models.items())

    def complete_step(self) -> None:
        """Mark the end of the step that `progress` now counts, and record that this command's setup trained it."""
        self.history = extend_history(self.history, self.progress.step, self._setup)
        self._before_step = None

    def save_if_due(self) -> None:
        """Start a background save if the step count or the timer asks for one.

        A save that fails does not stop the run: stopping would lose for certain what the next save may keep.
        """
        trainer = self._config.trainer
        interval = trainer.keep_every if trainer.save_freq is None else trainer.save_freq
        is_due_by_step = bool(interval and interval > 0 and self.progress.step % interval == 0)
        is_due_by_time = trainer.save_freq is None and time.monotonic() - self._last_save_time > _SECONDS_BETWEEN_SAVES
        if is_due_by_step or is_due_by_time:
            self.finish_pending_save()
            self._pending_save = self._start_save(is_timed=not is_due_by_step)
        elif self._pending_save and self._pending_save.done():
            self.finish_pending_save()

    def save(self, force: bool = False) -> None:
        """Save the last complete step, and wait until it is on disk. Later timed saves do not prune it.

        `force` saves it even if `trainer.save_freq` turns saving off. Raises SaveFailed.
        """
        self.finish_pending_save()
        if checkpoint := self.find_current_checkpoint():
            with suppress(OSError, ValueError):  # Nothing is lost yet, since the latest checkpoint is never pruned.
                exempt_from_pruning(checkpoint)
        elif force or (self._config.trainer.save_freq or 1) > 0:
            commit = self._start_save(is_timed=False)
            try:
                commit.result()
            except SaveFailed:
                self._saved_step = None
                raise

    def finish_pending_save(self) -> None:
        """Wait for the background save, if there is one. Its failure is counted and logged, and not raised."""
        pending, self._pending_save = self._pending_save, None
        try:
            if pending:
                pending.result()
        except SaveFailed as error:
            self._saved_step = None
            self._recoveries.record("failed_saves", str(error), "Training goes on")

    def _start_save(self, *, is_timed: bool) -> Future[None]:
        """Have the workers copy their state and start writing it. The future is done once that is committed."""
        step = self.progress.step
        if self.has_uncommitted_update():
            raise SaveFailed(f"A model was updated outside a whole step, after step {step}.")
        state = self._collect_driver_state(is_timed)
        self._saved_step = step
        self._last_save_time = time.monotonic()
        return self._writer.start(state, self.models)

    def _collect_driver_state(self, is_timed: bool) -> dict[str, Any]:
        """Build the content of job.json, with the models' entries still to be filled in."""
        objects = self._before_step.object_states if self._before_step else self._collect_object_states()
        streams = {name: to_jsonable(stream.state_dict()) for name, stream in self._streams.items()}
        return {
            "progress": to_jsonable(asdict(self.progress)),
            "streams": {name: each for name, each in self._unclaimed_streams.items() if name != UNNAMED_STREAM}
            | streams,
            "objects": objects,
            "models": {},
            "history": self.history,
            "recoveries": dict(self._recoveries.counts),
            TIMED_SAVE_KEY: is_timed,
        }

    def _collect_object_states(self) -> dict[str, Any]:
        return {
            name: to_jsonable(stateful.state_dict(), functools.partial(_refuse_state, name))
            for name, stateful in self._objects.items()
        }

    def save_tokenizer(self, role_dir: Path) -> None:
        """Add the tokenizer, the template's stop tokens and any image processor to a role's Hugging Face model."""
        if self.inputs.processor:
            self.inputs.processor.save(role_dir / HF_MODEL_DIR)
        for name, content in self._processor_files.items():
            (role_dir / HF_MODEL_DIR / name).write_bytes(content)
        self.inputs.tokenizer.save_pretrained(role_dir / HF_MODEL_DIR)
        add_stop_tokens(role_dir / HF_MODEL_DIR, self.inputs.template.stop_ids)

    def find_current_checkpoint(self) -> Path | None:
        """Return the checkpoint of the last complete step, if that step has been saved."""
        if self._saved_step != self.progress.step:
            return None
        return self._directory.path / f"global_step_{self._saved_step}"

    def wait_for_last_checkpoint(self, run_error: BaseException | None) -> int | None:
        """Wait for the background save, if there is one, and return the step of the last checkpoint on disk.

        `run_error` is what ended the run, if anything.
        """
        # A worker that is lost may never finish its part, and a second Ctrl-C means now.
        timeout = _ABORT_TIMEOUT_SECONDS if isinstance(run_error, WorkerLost | KeyboardInterrupt) else None
        pending, self._pending_save = self._pending_save, None
        with suppress(TimeoutError):
            if pending and (error := pending.exception(timeout)):
                logger.warning("%s", error)
        return max(list_checkpoints(self._directory.path), default=None)

    def close(self, run_error: BaseException | None) -> None:
        """Wait for the background save as long as `run_error` allows, and stop the writer."""
        try:
            self.wait_for_last_checkpoint(run_error)
        finally:
            self._writer.close()
