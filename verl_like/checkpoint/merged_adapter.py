"""An adapter that is given as a model: its base with the adapter merged in, as a folder that any role can load."""

import json
import logging
import shutil
import zlib
from pathlib import Path

from verl_like.checkpoint.history import WEIGHT_FILE_PATTERNS
from verl_like.checkpoint.lineage_inputs import pass_on_lineage
from verl_like.checkpoint.manifest import digest_contents
from verl_like.checkpoint.model_files import read_json
from verl_like.checkpoint.model_names import ResolvedModel
from verl_like.compat.transformers import find_optional_file
from verl_like.config.roles import HeadType
from verl_like.errors import ConfigError, UserError
from verl_like.models.loading import ModelSource
from verl_like.models.lora.adapter import CONFIG_FILE, WEIGHTS_FILE
from verl_like.models.vision.processor_files import read_processor_files
from verl_like.output import atomic_write, describe_disk_error, never_replace
from verl_like.training.float32_export import export_merged_lora

logger = logging.getLogger(__name__)

MERGED_DIR = "merged_models"  # In a run directory.
CHAT_TEMPLATE_FILE = "chat_template.jinja"
_GENERATION_CONFIG = "generation_config.json"
_HEADS: dict[str, HeadType] = {"SEQ_CLS": "reward", "TOKEN_CLS": "value"}  # By PEFT's task type.


def merge_adapter(model: ResolvedModel, key: str, directory: Path, *, trust_remote_code: bool) -> Path:
    """Write the merged model in float32 to a folder in `directory`, unless it is there already, and return that."""
    base = ModelSource(model.path, f"the base of {key}", trust_remote_code, model.overrides, revision=model.revision)
    base = base.pinned()
    saved = ModelSource(str(model.adapter), key, trust_remote_code, revision=model.adapter_revision)
    with saved.explain_errors("adapter"):
        adapter = _download(saved)
    identity = [
        digest_contents(base.path, *WEIGHT_FILE_PATTERNS),
        base.revision,
        digest_contents(str(adapter), "*.json", "*.jinja", "adapter_*"),
    ]
    target = directory / f"{model.label}-{zlib.crc32(json.dumps(identity).encode()):08x}"
    if target.is_dir():
        return target
    logger.info("%s is an adapter on %s. Writing the merged model to %s", key, base.path, target)
    task_type = read_json(adapter / CONFIG_FILE).get("task_type", "")
    own_files = Path(model.rounded or adapter)
    own = ModelSource(str(own_files), key, trust_remote_code)
    has_tokenizer = (own_files / "tokenizer_config.json").is_file()
    try:
        with atomic_write(target, never_replace) as staged:
            staged.mkdir()
            export_merged_lora(own if model.rounded else base, base, adapter, staged, _HEADS.get(task_type, "lm"))
            for name, content in read_processor_files(base).items():
                (staged / name).write_bytes(content)
            (own if has_tokenizer else base).tokenizer().save_pretrained(staged)
            if (own_files / _GENERATION_CONFIG).is_file():
                shutil.copyfile(own_files / _GENERATION_CONFIG, staged / _GENERATION_CONFIG)
            pass_on_lineage(model, staged)
    except ConfigError as error:
        raise ConfigError(str(error).replace(f"model.lora_adapter_path={adapter}", f"{key}={model.adapter}")) from None
    except OSError as error:
        raise UserError(f"{key}={model.adapter} cannot be merged: {describe_disk_error(target, error)}.") from None
    return target


def _download(adapter: ModelSource) -> Path:
    """Return a local folder with an adapter's config and weights, and its tokenizer if it has one."""

    def fetch(name: str) -> str | None:
        return find_optional_file(adapter.path, name, adapter.revision)

    if not (fetch(WEIGHTS_FILE) or fetch("adapter_model.bin")):
        raise FileNotFoundError(f"it has no {WEIGHTS_FILE}")
    if fetch("tokenizer_config.json"):
        adapter.tokenizer()
    fetch(_GENERATION_CONFIG)
    return Path(adapter.resolve_file(CONFIG_FILE)).parent
