"""Exporting the actor of a live run, as `final_model` or `best_model`."""

from collections.abc import Callable
from pathlib import Path

from verl_like.checkpoint.export import export_role, read_model_dtype, write_model_card
from verl_like.checkpoint.manager import CheckpointManager
from verl_like.checkpoint.manifest import digest_contents
from verl_like.checkpoint.run_directory import RunDirectory
from verl_like.checkpoint.state import read_state
from verl_like.config import Config
from verl_like.config.files.run_config import FINAL_MODEL_DIR
from verl_like.errors import SaveFailed, WorkerLost
from verl_like.output import describe_disk_error
from verl_like.training.engine import HF_MODEL_DIR


class ActorExporter:
    """Writes the actor as a Hugging Face model in the run directory, from a checkpoint or from the workers."""

    def __init__(self, config: Config, directory: RunDirectory, checkpoints: CheckpointManager) -> None:
        self._config = config
        self._directory = directory
        self._checkpoints = checkpoints

    def write_final_model(self, is_trained: bool) -> bool:
        """Export the actor to `final_model`, if the run asks for one, and return whether it does.

        Unless this command `is_trained`, a `final_model` that already has these weights is left as it is.
        """
        if not (self._config.trainer.final_model and "actor" in self._checkpoints.models):
            return False
        if is_trained or not self._is_final_model_current():
            self.export(FINAL_MODEL_DIR)
        return True

    def _is_final_model_current(self) -> bool:
        role_dir = self._find_saved_actor()
        if not role_dir or self._config.export.dtype not in (None, read_model_dtype(role_dir / HF_MODEL_DIR)):
            return False
        final_model = self._directory.path / FINAL_MODEL_DIR
        return digest_contents(str(final_model), "*.safetensors") == digest_contents(
            str(role_dir / HF_MODEL_DIR), "*.safetensors"
        )

    def _find_saved_actor(self) -> Path | None:
        """Return the actor's directory in the current step's checkpoint, if the step has one."""
        checkpoint = self._checkpoints.find_current_checkpoint()
        return checkpoint / "actor" if checkpoint and (checkpoint / "actor").is_dir() else None

    def export(
        self, name: str, *, add_files: Callable[[Path], object] | None = None, checkpoint: Path | None = None
    ) -> None:
        """Export the actor as the Hugging Face model `name` in the run directory. Raises SaveFailed.

        The weights are those of `checkpoint` if it is given. Otherwise they are the current ones, from this step's
        checkpoint or else straight from the workers. `add_files` may add to the directory before it gets its name.
        """
        self._checkpoints.finish_pending_save()  # A worker has one save under way at a time.
        run = self._directory.path
        role_dir: Path | None
        if checkpoint:
            state = read_state(checkpoint)
            role_dir, step, history = checkpoint / "actor", state["progress"]["step"], state["history"]
        else:
            role_dir = self._find_saved_actor()
            step, history = self._checkpoints.progress.step, self._checkpoints.history

        def create(target: Path) -> None:
            source = role_dir or self._save_actor_for_export(target.with_name("actor"))
            export_role(source, target, self._config, history, move_files=not role_dir)
            write_model_card(target, history, step, checkpoint.parent if checkpoint else run)
            if add_files:
                add_files(target)

        try:
            self._directory.write_model(name, create)
        except WorkerLost:
            raise
        except Exception as error:
            fallback = f"{role_dir / HF_MODEL_DIR} has the model" if role_dir else "No checkpoint is harmed"
            raise SaveFailed(
                f"{name} could not be written in {run}: {describe_disk_error(run, error)}. {fallback}."
            ) from None

    def _save_actor_for_export(self, role_dir: Path) -> Path:
        """Have the workers write as much of the actor's checkpoint as an export needs, and return its directory."""
        actor = self._checkpoints.models["actor"]
        is_upcast = self._config.export.dtype == "float32" and actor.dtype != "float32"
        if is_upcast and not actor.spec.adapter:  # Only the full training state has the master weights.
            actor.checkpointer.save(role_dir)
        else:
            actor.checkpointer.export(role_dir)
        self._checkpoints.save_tokenizer(role_dir)
        return role_dir
