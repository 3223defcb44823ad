"""Reads an adapter that PEFT saved, and refuses one that computes anything but W + scaling * B @ A."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from verl_like.compat.transformers import find_optional_file
from verl_like.models.lora.adapter import CONFIG_FILE, WEIGHTS_FILE

_PICKLED_WEIGHTS_FILE = "adapter_model.bin"
_MERGE_REMEDY = "Merge it with PEFT's merge_and_unload, and give the result as the model."

# The fields of LoraConfig that may have any value. Every other must be off, since it may change what a layer computes.
_HONOURED_FIELDS = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
}
_INERT_FIELDS = {
    *("peft_type", "peft_version", "task_type", "base_model_name_or_path", "revision", "auto_mapping"),
    *("inference_mode", "lora_dropout", "runtime_config", "megatron_core", "qalora_group_size"),
    "ensure_weight_tying",  # It concerns embeddings and heads, which are refused as targets.
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),  # Of `init_lora_weights`.
}
# These leave the base weights as they are, and train both matrices.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "nora")


class UnsupportedAdapter(Exception):
    """An adapter is more than plain LoRA. The message gives the cause and the remedy."""


def locate_adapter(path: str) -> str:
    """Return the absolute path of a local adapter, since workers have other working directories, or else its name."""
    local = Path(path).expanduser()
    return str(local.absolute()) if local.exists() else path


def find_adapter_weights(path: str) -> str:
    """Return the local path of an adapter's weights, downloading them if need be. Safetensors come first."""
    for name in (WEIGHTS_FILE, _PICKLED_WEIGHTS_FILE):
        if file := find_optional_file(locate_adapter(path), name, None):
            return file
    raise FileNotFoundError(f"it has neither {WEIGHTS_FILE} nor {_PICKLED_WEIGHTS_FILE}.")


def find_adapter_commit(path: str) -> str | None:
    """Return the commit hash of an adapter on the Hub, or None for a local one and for one that is not found."""
    try:
        return None if Path(path).expanduser().exists() else _find_config_file(path).parent.name
    except (OSError, ValueError):  # Loading it gives the error, if any role does.
        return None


def read_lora_config(path: str, config_class: Any, head_modules: list[str]) -> Any:
    """Return an adapter's config as `config_class`, which is PEFT's LoraConfig. Raises UnsupportedAdapter.

    Of whole modules, the adapter may save only `head_modules`.
    """
    stored = json.loads(_find_config_file(path).read_text(encoding="utf-8"))
    if (peft_type := stored.get("peft_type", "LORA")) != "LORA":
        raise UnsupportedAdapter(f"is of type {peft_type}, and only LoRA is trained here. {_MERGE_REMEDY}")
    if (init := stored.get("init_lora_weights", True)) not in _PLAIN_INITS:
        raise UnsupportedAdapter(
            f"has init_lora_weights={init}, which changes the base weights or freezes a matrix. {_MERGE_REMEDY}"
        )
    if others := sorted(set(stored.get("modules_to_save") or ()) - set(head_modules)):
        raise UnsupportedAdapter(f"has modules_to_save={others}, which is more than plain LoRA. {_MERGE_REMEDY}")

    known = {field.name for field in fields(config_class) if field.init}
    defaults = config_class()
    for name in sorted(stored.keys() - _HONOURED_FIELDS - _INERT_FIELDS - {"init_lora_weights", "modules_to_save"}):
        value = stored[name]
        if not value or value == getattr(defaults, name, None):
            continue
        if name not in known:
            raise UnsupportedAdapter(
                f"has {name}={value}, which the installed PEFT does not know. Upgrade PEFT, or delete that field from "
                f"{CONFIG_FILE} if it changes no result."
            )
        # An activated LoRA applies only after its invocation tokens, so no merged model equals it.
        remedy = "Start from a plain LoRA adapter." if name == "alora_invocation_tokens" else _MERGE_REMEDY
        raise UnsupportedAdapter(f"has {name}={value}, which is more than plain LoRA. {remedy}")
    return config_class(**{name: value for name, value in stored.items() if name in known - {"runtime_config"}})


def _find_config_file(path: str) -> Path:
    return Path(str(cached_file(locate_adapter(path), CONFIG_FILE)))
