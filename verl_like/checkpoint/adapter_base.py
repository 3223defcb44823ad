"""Which weights an adapter was trained on, as its checkpoint or its lineage.json records them."""

import os
from contextlib import suppress
from pathlib import Path

from verl_like.checkpoint.history import WEIGHT_FILE_PATTERNS, get_latest_setup
from verl_like.checkpoint.lineage import LINEAGE_FILE, InvalidLineage, read_lineage
from verl_like.checkpoint.manifest import digest_contents
from verl_like.checkpoint.model_files import read_json
from verl_like.checkpoint.stages import checksum_start, checksum_weights
from verl_like.checkpoint.state import STATE_FILE, CorruptCheckpoint, read_state
from verl_like.errors import UserError
from verl_like.models.loading import ModelSource
from verl_like.models.lora.adapter import CONFIG_FILE as ADAPTER_CONFIG_FILE
from verl_like.training.engine import HF_MODEL_DIR, LORA_ADAPTER_DIR

# The keys by which a role may name another base model than `model.path`.
BASE_MODEL_KEYS = {"critic": "critic.model.path", "reward_model": "algorithm.prime.model.path"}


def is_other_base(base: Path, adapter: Path) -> bool:
    """Whether a local adapter is known to have been trained on other weights than those in the folder `base`."""
    home = adapter.parent if adapter.name == LORA_ADAPTER_DIR else adapter
    try:
        if home != adapter and (home.parent / STATE_FILE).is_file():
            recorded = checksum_start(get_latest_setup(read_state(home.parent)["history"]), home.name)
        elif (home / LINEAGE_FILE).is_file():
            recorded = read_lineage(home / LINEAGE_FILE).base_checksum
        else:
            return False
    except (InvalidLineage, CorruptCheckpoint):
        return False  # Another tool may have written a file of that name.
    return recorded is not None and recorded != checksum_weights(digest_contents(str(base), *WEIGHT_FILE_PATTERNS))


def has_rounded_merge(role_dir: Path) -> bool:
    """Whether a checkpoint's role has its adapter merged in 16 bits, as format 1 saved it."""
    with suppress(ValueError):  # Loading the model reports a config that is damaged.
        dtype = read_json(role_dir / HF_MODEL_DIR / "config.json").get("dtype", "float32")
        return (role_dir / LORA_ADAPTER_DIR).is_dir() and dtype != "float32"
    return False


def find_base_of_rounded_merge(role_dir: Path, key: str) -> ModelSource | None:
    """Return the model on which such a role's adapter was trained, or None if that is gone or has changed."""
    try:
        setup = get_latest_setup(read_state(role_dir.parent)["history"])
        named = str(read_json(role_dir / LORA_ADAPTER_DIR / ADAPTER_CONFIG_FILE).get("base_model_name_or_path"))
    except (CorruptCheckpoint, ValueError) as error:
        raise UserError(f"{role_dir.parent} is damaged: {error}. Name another as {key}.") from None
    settings, recorded, base_key = setup["settings"], setup["inputs"]["model"], f"the base of {key}"
    if not settings.get(BASE_MODEL_KEYS.get(role_dir.name)):  # Of a role's own base, format 1 has no digest.
        written = os.path.expanduser(settings["model.path"])
        # A relative path began at the run's working directory, which is usually above the run.
        folders = (str(Path(start, written)) for start in (Path.cwd(), *role_dir.parents[2:]))
        for path in (written,) if isinstance(recorded, str) else (os.path.abspath(named), *folders):
            if digest_contents(path, *WEIGHT_FILE_PATTERNS) == recorded:
                return ModelSource(path, base_key, overrides=settings["model.override_config"])
    return None
