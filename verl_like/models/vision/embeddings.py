"""Runs a vision-language model's vision tower, and merges the image features into the input embeddings.

An image's tokens have negative ids, which encode the image's key in the run's store and the token's index in it.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from verl_like.chat.images import find_image_keys, split_image_token_id
from verl_like.models.score_head import get_backbone
from verl_like.platforms.attention import select_shared
from verl_like.platforms.transfer import upload

_MAX_CACHED_FEATURES = 64
_DEEPSTACK_ARGUMENT = "deepstack_visual_embeds"


class ImageSource(Protocol):
    """The part of `ImageProcessor` that a model's forward pass needs."""

    @property
    def token_id(self) -> int:
        """The id that stands for each image feature."""

    @property
    def pixels(self) -> Callable[[int], dict[str, Tensor]]:
        """Maps an image's key to the model's keyword arguments for it."""


class VisionEmbedder:
    """Builds a vision-language model's inputs from token ids that include image tokens."""

    def __init__(self, model: Any, processor: ImageSource) -> None:
        self._model = model
        self._processor = processor
        self.language_model = get_backbone(model.get_decoder())
        self._uses_deepstack = _DEEPSTACK_ARGUMENT in inspect.signature(self.language_model.forward).parameters
        self.uses_mrope = hasattr(model.base_model, "get_rope_index")
        self._encode_image_cached = lru_cache(_MAX_CACHED_FEATURES)(self._encode_image)
        self._caches_features = False

    def enable_feature_cache(self) -> None:
        """Reuse image features across passes. A rollout engine's later turns see the same images and weights."""
        self._caches_features = True

    def clear_feature_cache(self) -> None:
        """Drop the cached image features, as is needed when the weights change."""
        self._encode_image_cached.cache_clear()

    def build_inputs(self, token_ids: Tensor) -> dict[str, Any]:
        """Return the arguments of `language_model` for `[num_tokens]` ids. Each distinct image is encoded once.

        They are the embeddings and, under DeepStack, the features that the first layers add to the images' tokens.
        """
        embeddings = self._model.get_input_embeddings()(token_ids.clamp(min=0))
        if not len(image_indices := (token_ids < 0).nonzero()[:, 0]):
            return {"inputs_embeds": embeddings[None]}
        keys, feature_indices = split_image_token_id(token_ids[image_indices])
        distinct_keys, images = keys.unique(return_inverse=True)
        encode = self._encode_image_cached if self._caches_features else self._encode_image
        features = [encode(key) for key in distinct_keys.tolist()]
        starts = upload([np.cumsum([0, *map(len, features)])], token_ids.device)[0]
        rows = select_shared(torch.cat(features), starts[images] + feature_indices)
        first, *deepstack = rows.to(embeddings.dtype).unbind(1)
        inputs: dict[str, Any] = {"inputs_embeds": embeddings.index_copy(0, image_indices, first)[None]}
        if deepstack:
            inputs |= {"visual_pos_masks": token_ids[None] < 0, _DEEPSTACK_ARGUMENT: deepstack}
        return inputs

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
        if not torch.is_grad_enabled():  # As in the probe, where flattening would copy every dummy weight.
            return outputs
        trained = [weight.flatten()[0] for weight in _vision_parameters(self._model) if weight.requires_grad]
        if not trained:
            return outputs
        return {name: values + torch.stack(trained).sum().float() * 0 for name, values in outputs.items()}

    def _encode_image(self, key: int) -> Tensor:
        """Return an image's features, `[num_image_tokens, 1 + num_deepstack_layers, hidden_size]`."""

        def encode(pixels: dict[str, Tensor]) -> Tensor:
            output = self._model.base_model.get_image_features(**pixels, return_dict=True)
            levels = [output.pooler_output, *(output.deepstack_features if self._uses_deepstack else ())]
            return torch.stack([torch.cat([part.reshape(-1, part.shape[-1]) for part in each]) for each in levels], 1)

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
