"""Exporting the roles of a live run, as `final_model`, `final_ROLE` or `best_model`."""

from collections.abc import Callable
from pathlib import Path

from verl_like.checkpoint.export import export_role, read_model_dtype
from verl_like.checkpoint.manager import CheckpointManager
from verl_like.checkpoint.manifest import digest_contents
from verl_like.checkpoint.publishing import complete_loader, prepare_to_publish
from verl_like.checkpoint.run_directory import RunDirectory, final_model_name
from verl_like.checkpoint.stages import build_lineage
from verl_like.checkpoint.state import read_state
from verl_like.config import Config
from verl_like.errors import SaveFailed, WorkerLost
from verl_like.output import describe_disk_error
from verl_like.training.engine import HF_MODEL_DIR


class ModelExporter:
    """Writes a role as a Hugging Face model in the run directory, from a checkpoint or from the workers."""

    def __init__(self, config: Config, directory: RunDirectory, checkpoints: CheckpointManager) -> None:
        self._config = config
        self._directory = directory
        self._checkpoints = checkpoints

    def write_final_models(self, is_trained: bool) -> dict[str, Path]:
        """Export each trained role, if the run asks for that, and return their directories by role. Raises SaveFailed.

        Unless this command `is_trained`, a final model that already has its role's weights is left as it is.
        """
        if not self._config.trainer.final_model:
            return {}
        trained = [role for role, model in self._checkpoints.models.items() if model.spec.optim or role == "actor"]
        trained.sort(key=lambda role: role != "actor")  # The actor first, since the disk may not hold them all.
        for role in trained:
            if is_trained or not self._is_final_model_current(role):
                self.export(final_model_name(role), role=role)
        return {role: self._directory.path / final_model_name(role) for role in trained}

    def _is_final_model_current(self, role: str) -> bool:
        role_dir = self._find_saved_role(role)
        if not role_dir or self._config.export.dtype not in (None, read_model_dtype(role_dir / HF_MODEL_DIR)):
            return False
        final_model = self._directory.path / final_model_name(role)
        return digest_contents(str(final_model), "*.safetensors") == digest_contents(
            str(role_dir / HF_MODEL_DIR), "*.safetensors"
        )

    def _find_saved_role(self, role: str) -> Path | None:
        """Return a role's directory in the current step's checkpoint, if the step has one."""
        checkpoint = self._checkpoints.find_current_checkpoint()
        return checkpoint / role if checkpoint and (checkpoint / role).is_dir() else None

    def export(
        self,
        name: str,
        *,
        role: str = "actor",
        add_files: Callable[[Path], object] | None = None,
        checkpoint: Path | None = None,
    ) -> None:
        """Export a role as the Hugging Face model `name` in the run directory. Raises SaveFailed.

        The weights are those of `checkpoint` if it is given. Otherwise they are the current ones, from this step's
        checkpoint or else straight from the workers. `add_files` may add to the directory before it gets its name.
        """
        self._checkpoints.finish_pending_save()  # A worker has one save under way at a time.
        run = self._directory.path
        role_dir: Path | None
        if checkpoint:
            state = read_state(checkpoint)
            role_dir, step, history = checkpoint / role, state["progress"]["step"], state["history"]
        else:
            role_dir = self._find_saved_role(role)
            step, history = self._checkpoints.progress.step, self._checkpoints.history

        workers = self._checkpoints.models[role].checkpointer.file_workers

        def create(target: Path) -> None:
            source = role_dir or self._save_for_export(role, target.with_name("saved"))
            export_role(source, target, self._config, history, workers, move_files=not role_dir)
            lineage = build_lineage(history, step, checkpoint.parent if checkpoint else run, role)
            prepare_to_publish(target, complete_loader(lineage, target), shows_prompt=self._config.export.show_prompt)
            if add_files:
                add_files(target)

        try:
            self._directory.write_model(name, create, workers)
        except WorkerLost:
            raise
        except Exception as error:
            fallback = f"{role_dir / HF_MODEL_DIR} has the model" if role_dir else "No checkpoint is harmed"
            raise SaveFailed(
                f"{name} could not be written in {run}: {describe_disk_error(run, error)}. {fallback}."
            ) from None

    def _save_for_export(self, role: str, role_dir: Path) -> Path:
        """Have the workers write as much of a role's checkpoint as an export needs, and return its directory."""
        model = self._checkpoints.models[role]
        is_rounded = model.dtype not in ("float32", self._config.export.dtype or model.dtype)
        if is_rounded and not model.spec.adapter:  # Only the full training state has the master weights.
            model.checkpointer.save(role_dir)
        else:
            model.checkpointer.export(role_dir)
        self._checkpoints.save_tokenizer(role_dir)
        return role_dir
