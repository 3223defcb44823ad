"""Inspects a model's files before it loads, so that it computes what Transformers would from them, or is refused."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from verl_like.compat.transformers import find_optional_file
from verl_like.config.roles import HeadType
from verl_like.errors import ConfigError
from verl_like.models.config_fields import find_bidirectional_setting
from verl_like.models.loading import ModelSource
from verl_like.models.lora.adapter import CONFIG_FILE
from verl_like.models.lora.stored import locate_adapter
from verl_like.models.weights.files import WeightFiles
from verl_like.models.weights.stored import find_weight_files, map_wanted_tensors

logger = logging.getLogger(__name__)


def check_source(source: ModelSource, head: HeadType, adapter_path: str | None = None) -> None:
    """Raise ConfigError if a model is not causal, or has an adapter among its files that would not be applied.

    `adapter_path` is the adapter that the run applies to this model.
    """
    if head != "score" and (setting := find_bidirectional_setting(source.config())):
        raise source.not_causal_error(f"its config has {setting}")
    with source.explain_errors("adapter"):
        has_adapter = find_optional_file(source.path, CONFIG_FILE, source.revision)
    if has_adapter and not (adapter_path and locate_adapter(adapter_path) == source.path):
        remedy = "Name it as model.lora_adapter_path too" if source.key == "model.path" else "Merge it with PEFT"
        raise ConfigError(
            f"{source.key}={source.path} has an adapter beside its weights, which Transformers would apply. {remedy}, "
            f"or move its {CONFIG_FILE} away to use the weights alone."
        )


def check_local_weights(source: ModelSource, head: HeadType) -> None:
    """Raise ConfigError if a local model's headers show that its weights will not load. Nothing is downloaded."""
    if not Path(source.path).is_dir():
        return
    with source.explain_errors("weights"):
        if not find_weight_files(source):
            raise FileNotFoundError("it has no model.safetensors or pytorch_model.bin, nor an index of either")
    WeightFiles(source, head, source.build_skeleton(head)).check_complete()


def untie_stored_head(source: ModelSource) -> ModelSource:
    """Return the source with its embeddings untied if the config ties them and the files hold a different LM head.

    Transformers then uses both. As an override, that also reaches the rollout engines and the export's config.
    """
    if not getattr(source.config(), "tie_word_embeddings", False):
        return source
    with source.explain_errors("weights"):
        if not _stores_different_head(source, source.build_skeleton()):
            return source
    logger.warning(
        "The config of %s ties the LM head to the embeddings, and its files hold a different one. As in Transformers, "
        "they are not tied.",
        source.path,
    )
    return replace(source, overrides=source.overrides | {"tie_word_embeddings": False})


def _stores_different_head(source: ModelSource, skeleton: Any) -> bool:
    shared = skeleton.get_input_embeddings().weight
    # Only a name's end is compared, since the files of many families have other prefixes than their modules.
    suffixes = tuple(
        ".".join(name.split(".")[-2:])
        for name, parameter in skeleton.named_parameters(remove_duplicate=False)
        if parameter is shared
    )
    stored = map_wanted_tensors(source, lambda key: key.endswith(suffixes))
    # A layer that Transformers does not load, such as one for multi-token prediction, may have embeddings of its own.
    keys = {min(found, key=len) for suffix in suffixes if (found := [key for key in stored if key.endswith(suffix)])}
    tensors = [stored[key] for key in keys if stored[key].shape == shared.shape and stored[key].itemsize > 1]
    return any(not torch.equal(tensors[0].to(other.dtype), other) for other in tensors[1:])
