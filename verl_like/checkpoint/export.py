"""Exporting a run's model, or its adapter, as a standalone Hugging Face directory with its tokenizer and card."""

import json
import logging
import os
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import safetensors
import torch

from verl_like.checkpoint.adapter_base import BASE_MODEL_KEYS
from verl_like.checkpoint.export_source import ExportedModel, SavedRole, find_export_source
from verl_like.checkpoint.history import WEIGHT_FILE_PATTERNS, History, get_latest_setup
from verl_like.checkpoint.hub import HubRepository
from verl_like.checkpoint.lineage import Lineage
from verl_like.checkpoint.manifest import digest_contents
from verl_like.checkpoint.model_card import CARD_FILE
from verl_like.checkpoint.model_files import cast_weights, copy_files, list_files, update_json
from verl_like.checkpoint.publishing import complete_loader, prepare_to_publish
from verl_like.checkpoint.stages import build_lineage
from verl_like.checkpoint.state import CorruptCheckpoint, verify_checkpoint
from verl_like.config import Config
from verl_like.config.provenance import is_set_by_user
from verl_like.errors import ConfigError, UserError
from verl_like.models.loading import ModelSource
from verl_like.models.lora.adapter import CONFIG_FILE as ADAPTER_CONFIG_FILE
from verl_like.models.lora.adapter import WEIGHTS_FILE as ADAPTER_WEIGHTS_FILE
from verl_like.output import atomic_write, check_replaceable, describe_disk_error, never_replace
from verl_like.training.engine import HF_MODEL_DIR, LORA_ADAPTER_DIR, TRAINING_STATE_DIR
from verl_like.training.file_workers import THIS_PROCESS, FileWorkers
from verl_like.training.float32_export import export_master_weights, export_merged_lora

logger = logging.getLogger(__name__)

_WEIGHTS_AND_CONFIG = ("*.safetensors", "*.safetensors.index.json", "config.json")


def export(config: Config) -> Path | str:
    """Run `verl-like export`: write one role of `export.checkpoint` to `export.output`, to the Hub, or to both.

    Returns the path of `export.output` or, without one, the repository's URL.
    """
    settings = config.export
    if not settings.checkpoint or not (settings.output or settings.push_to_hub):
        raise ConfigError(
            "Give export.checkpoint=RUN_DIRECTORY, and export.output=NEW_DIRECTORY or export.push_to_hub=OWNER/NAME."
        )
    repository = HubRepository(settings.push_to_hub, settings.private) if settings.push_to_hub else None
    source = find_export_source(config)
    if settings.adapter and not (_has_adapter(source.directory) or _is_adapter(source.directory)):
        raise UserError(f"{source.directory} has no adapter. Remove export.adapter.")
    with ExitStack() as stack:
        location = settings.output or Path(stack.enter_context(TemporaryDirectory(prefix="verl-like-export-")), "model")
        output = Path(location).expanduser().absolute()
        check_replaceable(output, never_replace, "export.output")
        if repository:
            repository.prepare()
        _write_export(source, output, config)
        if repository:
            _push(repository, output, config)
    return repository.url if repository and not settings.output else output


def _write_export(source: SavedRole | ExportedModel, output: Path, config: Config) -> None:
    try:
        with atomic_write(output, never_replace, "export.output") as staged:
            if isinstance(source, SavedRole):
                lineage = _export_saved_role(source, staged, config)
            else:
                lineage = _copy_exported_model(source, staged, config)
            prepare_to_publish(staged, lineage, shows_prompt=_shows_prompt(source, config))
    except CorruptCheckpoint as error:
        checkpoint = source.directory.parent
        raise UserError(f"The float32 weights in {checkpoint} are damaged: {error}. Remove export.dtype.") from None
    except json.JSONDecodeError as error:
        raise UserError(f"A JSON file in {source.directory} is damaged: {error}. Name a checkpoint.") from None
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"export.output={output} cannot be written: {describe_disk_error(output, error)}.") from None


def _shows_prompt(source: SavedRole | ExportedModel, config: Config) -> bool:
    """A run that was told to keep its prompt out of its cards keeps it out of later exports, unless told otherwise."""
    key = "export.show_prompt"
    if isinstance(source, SavedRole) and config.export.show_prompt and not is_set_by_user(config, key):
        return get_latest_setup(source.history)["settings"].get(key, True) is True
    return config.export.show_prompt


def _push(repository: HubRepository, model_dir: Path, config: Config) -> None:
    settings = config.export
    try:
        repository.push(model_dir, "Upload the model with verl-like")
    except UserError as error:
        if not settings.output:
            raise
        raise UserError(f"{error} The export is kept: push it with export.checkpoint={model_dir}.") from None
    logger.info("Pushed to %s, which is %s.", repository.url, "private" if repository.is_private else "public")
    if repository.is_private and not settings.private:
        logger.warning("export.private=false does not change a repository that exists. Make it public on the Hub.")


def _export_saved_role(source: SavedRole, target: Path, config: Config) -> Lineage:
    settings, role_dir = config.export, source.directory
    model_dir, checkpoint = role_dir / HF_MODEL_DIR, role_dir.parent
    if settings.adapter:
        _export_adapter(model_dir, list_files(model_dir), role_dir / LORA_ADAPTER_DIR, target, settings.dtype)
    else:
        if _needs_float32_rebuild(role_dir, settings.dtype) and not _has_adapter(role_dir):
            verify_checkpoint(checkpoint)  # `find_checkpoint` skipped the files with the master weights.
        export_role(role_dir, target, config, source.history, THIS_PROCESS)
    return complete_loader(build_lineage(source.history, source.step, checkpoint.parent, role_dir.name), model_dir)


def _copy_exported_model(source: ExportedModel, target: Path, config: Config) -> Lineage:
    """Copy a model that has been exported already. Its card, which a user may have edited, is kept while it holds."""
    settings, model_dir = config.export, source.directory
    takes_adapter_out = settings.adapter and not _is_adapter(model_dir)
    keeps_card = not takes_adapter_out and (settings.show_prompt or not source.lineage.prompt)
    files = [name for name in source.files if keeps_card or name != CARD_FILE]
    if takes_adapter_out:
        _export_adapter(model_dir, files, model_dir / LORA_ADAPTER_DIR, target, settings.dtype)
    else:
        copy_files(model_dir, files, target, THIS_PROCESS)
        if settings.dtype:
            cast_weights(target, getattr(torch, settings.dtype), THIS_PROCESS)
    return source.lineage


def export_role(
    role_dir: Path, target: Path, config: Config, history: History, workers: FileWorkers, *, move_files: bool = False
) -> None:
    """Write a saved role as a full model in `export.dtype`, with its adapter, if it has one, in a subdirectory.

    A model in another dtype than it was trained in is built from the master weights, and never from rounded ones. With
    `move_files`, the files of `role_dir` are moved instead of copied.
    """
    dtype = config.export.dtype
    model_dir = role_dir / HF_MODEL_DIR
    if _needs_float32_rebuild(role_dir, dtype):
        rounded = ModelSource(str(model_dir), "export.checkpoint", config.model.trust_remote_code)
        with TemporaryDirectory(dir=target.parent) as scratch:
            float32_dir = Path(scratch)
            if _has_adapter(role_dir):  # Format 1 merged it in the compute dtype.
                base = _find_base_model(role_dir, config, history)
                export_merged_lora(rounded, base, role_dir / LORA_ADAPTER_DIR, float32_dir)
            else:
                export_master_weights(rounded, role_dir / TRAINING_STATE_DIR, float32_dir, workers)
            copy_files(model_dir, list_files(model_dir, _WEIGHTS_AND_CONFIG), target, workers, move=move_files)
            copy_files(float32_dir, list_files(float32_dir), target, workers, move=True)
    else:
        copy_files(model_dir, list_files(model_dir), target, workers, move=move_files)
    if dtype and dtype != read_model_dtype(target):
        cast_weights(target, getattr(torch, dtype), workers)
    adapter_dir = role_dir / LORA_ADAPTER_DIR
    copy_files(adapter_dir, list_files(adapter_dir), target / LORA_ADAPTER_DIR, workers, move=move_files)


def _export_adapter(model_dir: Path, files: list[str], adapter_dir: Path, target: Path, dtype: str | None) -> None:
    """Write a LoRA adapter, with those of the merged model's `files` that belong to its tokenizer."""
    excluded = (*_WEIGHTS_AND_CONFIG, f"{LORA_ADAPTER_DIR}/*")
    copy_files(model_dir, [name for name in files if not any(map(Path(name).match, excluded))], target, THIS_PROCESS)
    copy_files(adapter_dir, (ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE), target, THIS_PROCESS)
    if dtype:
        cast_weights(target, getattr(torch, dtype), THIS_PROCESS)


def add_stop_tokens(model_dir: Path, stop_ids: Collection[int]) -> None:
    """Add the chat template's stop tokens to a saved model's generation config, where `generate` reads them."""
    file = model_dir / "generation_config.json"
    if not file.exists():  # A critic or a reward model.
        return
    eos = json.loads(file.read_text()).get("eos_token_id")
    listed = [] if eos is None else eos if isinstance(eos, list) else [eos]
    if missing := sorted(set(stop_ids) - set(listed)):
        update_json(file, {"eos_token_id": [*listed, *missing], "_from_model_config": False})


def read_model_dtype(model_dir: Path) -> str:
    """Return the name of the dtype in a Hugging Face model's config.json."""
    return str(json.loads((model_dir / "config.json").read_text())["dtype"])


def _has_adapter(role_dir: Path) -> bool:
    return (role_dir / LORA_ADAPTER_DIR).is_dir()


def _is_adapter(model_dir: Path) -> bool:
    return (model_dir / ADAPTER_CONFIG_FILE).is_file()


def _needs_float32_rebuild(role_dir: Path, dtype: str | None) -> bool:
    """Whether the saved model was rounded to another dtype than the export's, which is float32 for a merged adapter."""
    wanted = dtype or ("float32" if _has_adapter(role_dir) else None)
    return bool(wanted) and read_model_dtype(role_dir / HF_MODEL_DIR) not in ("float32", wanted)


def _find_base_model(role_dir: Path, config: Config, history: History) -> ModelSource:
    """Return the model on which a role's adapter was trained. `model.path` may say where it has moved."""
    saved = get_latest_setup(history)
    trust_remote_code = config.model.trust_remote_code
    if own_base := saved["settings"].get(BASE_MODEL_KEYS.get(role_dir.name)):
        return ModelSource(os.path.expanduser(own_base), "model.path", trust_remote_code)
    path = os.path.expanduser(config.model.path or saved["settings"]["model.path"])
    if digest_contents(path, *WEIGHT_FILE_PATTERNS) != saved["inputs"]["model"]:
        raise UserError(
            f"{role_dir} has its adapter merged in bfloat16, which rounds much of it away, and {path} is not its base. "
            "Name that with model.path, or set export.dtype=bfloat16 or export.adapter=true."
        )
    return ModelSource(
        path,
        "model.path",
        trust_remote_code,
        overrides=saved["settings"]["model.override_config"],
        revision=saved["inputs"].get("model_commit"),
    )
