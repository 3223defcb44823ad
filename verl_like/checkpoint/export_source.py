"""What `export.checkpoint` names: a role in a checkpoint, or a model that a run or an earlier export has written."""

import logging
from dataclasses import dataclass
from pathlib import Path

from verl_like.checkpoint.history import History
from verl_like.checkpoint.lineage import LINEAGE_FILE, InvalidLineage, Lineage, read_lineage
from verl_like.checkpoint.manifest import digest_contents
from verl_like.checkpoint.model_files import list_files, read_json
from verl_like.checkpoint.model_names import is_run
from verl_like.checkpoint.run_directory import BEST_RECORD_FILE, final_model_name
from verl_like.checkpoint.state import STATE_FILE, find_checkpoint, list_checkpoints
from verl_like.config import Config
from verl_like.config.provenance import is_set_by_user
from verl_like.config.secrets import sanitize_text
from verl_like.errors import UserError
from verl_like.models.lora.adapter import CONFIG_FILE as ADAPTER_CONFIG_FILE
from verl_like.training.engine import HF_MODEL_DIR, LORA_ADAPTER_DIR

logger = logging.getLogger(__name__)

_KEY = "export.checkpoint"


@dataclass(frozen=True)
class SavedRole:
    """A role's directory in a checkpoint."""

    directory: Path
    history: History
    step: int


@dataclass(frozen=True)
class ExportedModel:
    """`best_model`, a final model or an earlier export."""

    directory: Path
    lineage: Lineage
    files: list[str]  # Those that were exported, without any that a user has put beside them.


def find_export_source(config: Config) -> SavedRole | ExportedModel:
    """Resolve `export.checkpoint` and `export.role`. A run stands for its last checkpoint, or else its final model."""
    settings = config.export
    path, role = Path(str(settings.checkpoint)).expanduser().absolute(), settings.role
    if path.name == LORA_ADAPTER_DIR:
        raise UserError(f"{_KEY}={path} is one part of a model. Name the folder above it, with export.adapter=true.")
    path = path.parent if path.name == HF_MODEL_DIR and (path.parent.parent / STATE_FILE).exists() else path
    if is_run(path) and not list_checkpoints(path) and (path / final_model_name(role)).is_dir():
        path /= final_model_name(role)
    if (path / HF_MODEL_DIR).is_dir() and (path.parent / STATE_FILE).exists():
        _check_role(config, path, path.name)
        return _open_saved_role(path.parent, path.name)
    if not ((path / "config.json").is_file() or (path / ADAPTER_CONFIG_FILE).is_file()):
        return _open_saved_role(path, role)

    if not (path / LINEAGE_FILE).exists():
        return _find_same_weights(path, f"has no {LINEAGE_FILE}", "Name a run, or one of its global_step_N.")
    model = _open_exported_model(path)
    _check_role(config, path, model.lineage.stages[-1].role)
    stored_dtype = read_json(path / "config.json").get("dtype", "float32")
    if settings.dtype and not settings.adapter and stored_dtype not in ("float32", settings.dtype):
        problem = f"was rounded to {stored_dtype}, so export.dtype={settings.dtype} needs its master weights"
        return _find_same_weights(path, problem, "Remove export.dtype, or give it when you train.")
    return model


def _check_role(config: Config, path: Path, role: str) -> None:
    if is_set_by_user(config, "export.role") and config.export.role != role:
        raise UserError(f"export.role={config.export.role}: {path} holds only the {role!r:.60}. Remove export.role.")


def _open_saved_role(path: Path, role: str) -> SavedRole:
    checkpoint, state = find_checkpoint(path, _KEY)
    roles = [name for name, model in state["models"].items() if model["has_weights"]]
    if role not in roles:
        raise UserError(f"export.role={role}: {checkpoint} holds only {', '.join(roles)}. Name one.")
    return SavedRole(checkpoint / role, state["history"], state["progress"]["step"])


def _open_exported_model(directory: Path) -> ExportedModel:
    try:
        lineage = read_lineage(directory / LINEAGE_FILE)
    except InvalidLineage as error:
        raise UserError(
            f"{directory / LINEAGE_FILE} is damaged: {sanitize_text(str(error))}. Name a checkpoint as {_KEY}."
        ) from None
    present, listed = list_files(directory), set(lineage.files)
    if missing := sorted(listed - set(present)):
        raise UserError(f"{directory} has lost its {missing[0]!r:.100}. Name a checkpoint as {_KEY}.")
    if others := sorted(set(present) - listed - {BEST_RECORD_FILE}):
        logger.warning("Left out, since they are not the model's: %s", sanitize_text(", ".join(others))[:300])
    return ExportedModel(directory, lineage, [name for name in present if name in listed])


def _find_same_weights(model_dir: Path, problem: str, remedy: str) -> SavedRole:
    """Return the role from which a model directory was exported, in a checkpoint beside it."""
    digests = digest_contents(str(model_dir), "*.safetensors")
    for checkpoint in reversed(list_checkpoints(model_dir.parent).values()):
        for saved in sorted(checkpoint.glob(f"*/{HF_MODEL_DIR}")):
            if digests and digest_contents(str(saved), "*.safetensors") == digests:
                return _open_saved_role(checkpoint, saved.parent.name)
    raise UserError(f"{_KEY}={model_dir} {problem}, and no checkpoint beside it has the same model. {remedy}")
