"""Making a model directory fit to publish: it gets its card and its lineage, and loses the paths of this machine."""

import json
import os
import re
from pathlib import Path
from typing import Any

import transformers

from verl_like.checkpoint.card_snippets import name_local_base
from verl_like.checkpoint.lineage import LINEAGE_FILE, AutoClass, Lineage, Loader, write_lineage
from verl_like.checkpoint.model_card import CARD_FILE, render_model_card
from verl_like.checkpoint.model_files import list_files, read_json, update_json
from verl_like.checkpoint.stages import name_local_model
from verl_like.models.lora.adapter import CONFIG_FILE as ADAPTER_CONFIG_FILE
from verl_like.models.score_head import SEQUENCE_CLASSIFICATION, TOKEN_CLASSIFICATION

# The keys under which Transformers and PEFT note where a file was read from. Loading needs none of them.
_PATH_KEY = re.compile(r"_?name_or_path|\w+_file|cache_dir")
_BASE_KEY = "base_model_name_or_path"
_SCORE_HEAD_MODULE = "modeling_score_head."


def complete_loader(lineage: Lineage, model_dir: Path) -> Lineage:
    """Return a lineage that says how to load the full model in `model_dir`, or the base of its adapter."""
    config = read_json(model_dir / "config.json")
    auto_class = _find_auto_class(config)
    own_classes = list(map(str, config.get("auto_map", {}).values()))
    has_own_head_class = any(name.startswith(_SCORE_HEAD_MODULE) for name in own_classes)
    base_config = dict(lineage.loader.base_config)
    if auto_class.endswith("Classification"):
        base_config["num_labels"] = 1
    if auto_class.endswith(SEQUENCE_CLASSIFICATION) and "pad_token_id" in config:  # It decides which token is the last.
        base_config["pad_token_id"] = config["pad_token_id"]
    is_native = config.get("model_type") in transformers.CONFIG_MAPPING
    loader = Loader(
        auto_class=auto_class,
        needs_remote_code=has_own_head_class or (bool(own_classes) and not is_native),
        has_own_head_class=has_own_head_class,
        has_repetition_penalty=read_json(model_dir / "generation_config.json").get("repetition_penalty")
        not in (None, 1),
        base_config=base_config,
    )
    return lineage.model_copy(update={"loader": loader})


def prepare_to_publish(model_dir: Path, lineage: Lineage, *, shows_prompt: bool) -> None:
    """Write the lineage of a model or an adapter, and its card unless it has one. Remove paths from its configs."""
    adapter_configs = list(model_dir.rglob(ADAPTER_CONFIG_FILE))
    for file in adapter_configs:
        _name_hub_base(file, lineage)
    for file in model_dir.rglob("*config.json"):
        config = read_json(file)
        if (cleaned := _drop_paths(config)) != config:
            file.write_text(json.dumps(cleaned, indent=2))
    files = sorted({*list_files(model_dir), CARD_FILE, LINEAGE_FILE})
    prompt, base_checksum = lineage.prompt if shows_prompt else None, lineage.base_checksum if adapter_configs else None
    lineage = lineage.model_copy(update={"files": files, "prompt": prompt, "base_checksum": base_checksum})
    write_lineage(model_dir, lineage)
    if not (model_dir / CARD_FILE).exists():
        card = render_model_card(lineage, read_public_adapter_config(model_dir / ADAPTER_CONFIG_FILE) or None)
        (model_dir / CARD_FILE).write_text(card, encoding="utf-8")


def _find_auto_class(config: dict[str, Any]) -> AutoClass:
    architecture = (config.get("architectures") or [""])[0]
    if architecture.endswith(SEQUENCE_CLASSIFICATION):
        return "AutoModelForSequenceClassification"
    if architecture.endswith(TOKEN_CLASSIFICATION):
        return "AutoModelForTokenClassification"
    reads_images = config.get("vision_config") and not architecture.endswith("ForCausalLM")
    return "AutoModelForImageTextToText" if reads_images else "AutoModelForCausalLM"


def read_public_adapter_config(config_file: Path) -> dict[str, Any]:
    """Read an adapter's config, with a placeholder for a local base's path, which PEFT needs on this machine."""
    config = read_json(config_file)
    if _is_path(stored := config.get(_BASE_KEY)):
        config[_BASE_KEY] = name_local_base(name_local_model(str(stored)).name)
    return config


def _name_hub_base(config_file: Path, lineage: Lineage) -> None:
    """Have an adapter's config name its base by its Hub name and commit, if it has those."""
    stored = str(read_json(config_file).get(_BASE_KEY))
    base = lineage.adapter_base or (name_local_model(stored) if _is_path(stored) else None)
    if base and base.is_on_hub:
        update_json(config_file, {_BASE_KEY: base.name, "revision": base.commit})


def _drop_paths(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {
        name: _drop_paths(each) for name, each in value.items() if not (_PATH_KEY.fullmatch(name) and _is_path(each))
    }


def _is_path(value: Any) -> bool:
    """Whether a value is a path outside the model's own directory, and not a name on the Hub or of one of its files."""
    if not isinstance(value, str):
        return False
    return value.startswith(("/", "~", "./", "../")) or value.count("/") > 1 or ("/" in value and os.path.exists(value))
