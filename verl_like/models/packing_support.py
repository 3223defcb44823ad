"""The reasons against sequence packing that a model's config and code show, and that a short probe might miss."""

from typing import Any

from verl_like.config.roles import HeadType
from verl_like.models.attention_layers import ATTENTION_LAYER_TYPES, describe_unknown_attention
from verl_like.models.recurrent.mixers import describe_unknown_mixer, find_mixers
from verl_like.models.vision.probe import describe_unpackable_images
from verl_like.models.vision.processor import ImageProcessor, has_vision

_KNOWN_LAYER_TYPES = ATTENTION_LAYER_TYPES | {"attention", "conv", "hybrid", "linear_attention", "mamba", "mlp", "moe"}


def get_text_model(model: Any) -> Any:
    """Return a vision-language model's decoder, or any other model as it is."""
    return model.get_decoder() if has_vision(model.config) else model


def describe_unpackable_model(model: Any, head: HeadType, processor: ImageProcessor | None) -> str | None:
    """Return why a model must run on padded batches, or None if the probe may decide."""
    if head == "score" and not hasattr(model, "score"):
        return "it is an encoder"
    layer_types = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    if unknown := layer_types - _KNOWN_LAYER_TYPES:
        return f"it has {', '.join(sorted(unknown))} layers"
    if reason := describe_unknown_mixer(model) or describe_unknown_attention(model):
        return reason
    text_model = get_text_model(model)
    # The flag is also off in every hybrid model, whose attention can be replaced. The probe shows if it was not.
    if not (find_mixers(text_model) or text_model.is_backend_compatible()):
        return "its attention cannot be replaced"
    return describe_unpackable_images(model, processor) if processor else None
