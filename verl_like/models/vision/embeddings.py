"""Runs a vision-language model's vision tower, and merges the image features into the input embeddings.

An image's tokens have negative ids, which encode the image's key in the run's store and the token's index in it.
"""

import inspect
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from verl_like.chat.images import find_image_keys, split_image_token_id
from verl_like.models.vision.processor import ImageProcessor

# These language models take an image as embeddings and attend to it as to text. Others may do more with it.
PACKABLE_MODEL_TYPES = ("idefics3", "smolvlm", "llava", "qwen2_vl", "qwen2_5_vl", "kimi_k25")
_MAX_CACHED_FEATURES = 64


class VisionEmbedder:
    """Builds a vision-language model's inputs from token ids that include image tokens."""

    def __init__(self, model: Any, processor: ImageProcessor) -> None:
        self._model = model
        self._processor = processor
        self.uses_mrope = hasattr(model.base_model, "get_rope_index")
        self._encode_image_cached = lru_cache(_MAX_CACHED_FEATURES)(self._encode_image)
        self._caches_features = False

    def enable_feature_cache(self) -> None:
        """Reuse image features across passes. A rollout engine's later turns see the same images and weights."""
        self._caches_features = True

    def clear_feature_cache(self) -> None:
        """Drop the cached image features, as is needed when the weights change."""
        self._encode_image_cached.cache_clear()

    def embed(self, token_ids: Tensor) -> Tensor:
        """Map `[num_tokens]` ids to `[num_tokens, hidden_size]` embeddings. Each distinct image is encoded once."""
        embeddings = self._model.get_input_embeddings()(token_ids.clamp(min=0))
        if len(image_indices := (token_ids < 0).nonzero()[:, 0]):
            keys, feature_indices = split_image_token_id(token_ids[image_indices])
            for key in keys.unique().tolist():
                features = self._encode_image_cached(key) if self._caches_features else self._encode_image(key)
                selected = features.index_select(0, feature_indices[keys == key]).to(embeddings.dtype)
                embeddings = embeddings.index_copy(0, image_indices[keys == key], selected)
        return embeddings

    def positions(self, token_ids: Sequence[int]) -> Tensor:
        """Return one sequence's M-RoPE positions (time, height and width) on the CPU, `[3, num_tokens]`."""
        if not (keys := find_image_keys(token_ids)):
            return torch.arange(len(token_ids), device="cpu").expand(3, -1)
        ids = torch.tensor([token_ids], device="cpu")
        grids = torch.cat([self._processor.pixels(key)["image_grid_thw"] for key in keys])
        with torch.device("cpu"):
            result = self._model.base_model.get_rope_index(ids, mm_token_type_ids=(ids < 0).int(), image_grid_thw=grids)
        return result[0][:, 0]

    def padded_inputs(self, token_ids: Tensor) -> dict[str, Tensor]:
        """Return the arguments of the model's own forward pass, for ids of `[batch_size, max_length]`."""
        placeholder_id, is_image = self._processor.token_id, token_ids < 0
        # A placeholder that the policy sampled becomes token 0, or the model would take it for part of an image.
        input_ids = token_ids.masked_fill(token_ids == placeholder_id, 0).masked_fill(is_image, placeholder_id)
        inputs = {"input_ids": input_ids}
        if images := [self._load_pixels(key) for key in find_image_keys(token_ids.flatten().tolist())]:
            inputs |= {name: torch.cat([pixels[name] for pixels in images]) for name in images[0]}
            accepted = inspect.signature(self._model.forward).parameters
            inputs |= {name: is_image.long() for name in ("mm_token_type_ids", "token_type_ids") if name in accepted}
        return inputs

    def add_zero_gradients(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Connect the outputs to every trained vision weight, without changing their values.

        All ranks must reduce the same set of gradients, including a rank whose batch has no image.
        """
        trained = [weight.flatten()[0] for weight in _vision_parameters(self._model) if weight.requires_grad]
        if not (trained and torch.is_grad_enabled()):
            return outputs
        return {name: values + torch.stack(trained).sum().float() * 0 for name, values in outputs.items()}

    def _encode_image(self, key: int) -> Tensor:
        """Return an image's features, `[num_image_tokens, hidden_size]`."""

        def encode(pixels: dict[str, Tensor]) -> Tensor:
            features = self._model.base_model.get_image_features(**pixels, return_dict=True).pooler_output
            return torch.cat([part.reshape(-1, part.shape[-1]) for part in features])

        pixels = self._load_pixels(key)
        tower = self._model.get_encoder("image")
        if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in tower.parameters()):
            # Always recomputed: an image has many more patches than tokens, and the token budget ignores patches.
            return checkpoint(encode, pixels, use_reentrant=False)
        return encode(pixels)

    def _load_pixels(self, key: int) -> dict[str, Tensor]:
        """Return an image's preprocessed inputs, on the model's device and in its dtype."""
        weight = self._model.get_input_embeddings().weight
        return {
            name: value.to(weight.device, weight.dtype if value.is_floating_point() else None)
            for name, value in self._processor.pixels(key).items()
        }


def _vision_parameters(model: Any) -> list[nn.Parameter]:
    """Return the parameters of the vision tower and of its projector into the language model."""
    text_parameters = set(model.get_decoder().parameters())
    return [parameter for parameter in model.base_model.parameters() if parameter not in text_parameters]
