"""Putting what a model sees in its images in the places of their tokens."""

import inspect
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from verl_like.chat.images import image_token, images_in
from verl_like.models.vision.processor import ImageProcessor

# Their language models take an image as embeddings, and attend to it as to text. Others may do more with it.
PACKABLE = ("idefics3", "smolvlm", "llava", "qwen2_vl", "qwen2_5_vl", "kimi_k25")
_FEATURES_KEPT = 64


def vision_parameters(model: Any) -> list[nn.Parameter]:
    """Of the image encoder, and of whatever lies between it and the language model."""
    of_text = set(model.get_decoder().parameters())
    return [parameter for parameter in model.base_model.parameters() if parameter not in of_text]


class Vision:
    def __init__(self, model: Any, processor: ImageProcessor) -> None:
        self._model, self._processor = model, processor
        self.has_grid_positions = hasattr(model.base_model, "get_rope_index")
        self._kept = lru_cache(_FEATURES_KEPT)(self._features)
        self.forget = self._kept.cache_clear
        self.keeps_features = False  # For an engine, whose later turns meet the same images with the same weights.

    def embeddings(self, token_ids: Tensor) -> Tensor:
        """Each distinct image is encoded once."""
        embeddings = self._model.get_input_embeddings()(token_ids.clamp(min=0))
        if len(places := (token_ids < 0).nonzero()[:, 0]):
            keys, numbers = image_token(token_ids[places])
            for key in keys.unique().tolist():
                features = self._kept(key) if self.keeps_features else self._features(key)
                seen = features.index_select(0, numbers[keys == key]).to(embeddings.dtype)
                embeddings = embeddings.index_copy(0, places[keys == key], seen)
        return embeddings

    def _features(self, key: int) -> Tensor:
        def encode(pixels: dict[str, Tensor]) -> Tensor:
            features = self._model.base_model.get_image_features(**pixels, return_dict=True).pooler_output
            return torch.cat([part.reshape(-1, part.shape[-1]) for part in features])

        pixels, tower = self._pixels(key), self._model.get_encoder("image")
        if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in tower.parameters()):
            # An image has many more patches than tokens, and the token budget knows nothing of them.
            return checkpoint(encode, pixels, use_reentrant=False)
        return encode(pixels)

    def _pixels(self, key: int) -> dict[str, Tensor]:
        like = self._model.get_input_embeddings().weight
        pixels = self._processor.pixels(key).items()
        return {
            name: value.to(like.device, like.dtype if value.is_floating_point() else None) for name, value in pixels
        }

    def positions(self, token_ids: Sequence[int]) -> Tensor:
        """Of one sequence, in time, height and width: [3, tokens], on the host."""
        if not (keys := images_in(token_ids)):
            return torch.arange(len(token_ids), device="cpu").expand(3, -1)
        ids = torch.tensor([token_ids], device="cpu")
        grids = torch.cat([self._processor.pixels(key)["image_grid_thw"] for key in keys])
        with torch.device("cpu"):
            return self._model.base_model.get_rope_index(ids, mm_token_type_ids=(ids < 0).int(), image_grid_thw=grids)[
                0
            ][:, 0]

    def plain_inputs(self, token_ids: Tensor) -> dict[str, Tensor]:
        """For the model's own forward pass over padded rows. It would take a sampled image token for an image's."""
        token, is_image = self._processor.token_id, token_ids < 0
        inputs = {"input_ids": token_ids.masked_fill(token_ids == token, 0).masked_fill(is_image, token)}
        if images := [self._pixels(key) for key in images_in(token_ids.flatten().tolist())]:
            inputs |= {name: torch.cat([pixels[name] for pixels in images]) for name in images[0]}
            accepted = inspect.signature(self._model.forward).parameters
            inputs |= {name: is_image.long() for name in ("mm_token_type_ids", "token_type_ids") if name in accepted}
        return inputs

    def touch(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Give the vision weights a gradient even with no image: every rank must have the same ones to sum."""
        trained = [each.flatten()[0] for each in vision_parameters(self._model) if each.requires_grad]
        if not (trained and torch.is_grad_enabled()):
            return outputs
        return {name: values + torch.stack(trained).sum().float() * 0 for name, values in outputs.items()}
