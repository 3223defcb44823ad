"""Decides whether a vision-language model's images can be packed, by what its language model is given for one.

Packing bypasses the model's own merging of images and text. That is right if its language model gets nothing but what
`VisionEmbedder` builds. A family may also pass a mask in which an image's tokens see each other, or cross-attend.
"""

from contextlib import suppress
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from verl_like.chat.images import ImageRef
from verl_like.errors import describe_error
from verl_like.models.vision.embeddings import VisionEmbedder
from verl_like.models.vision.processor import ImageProcessor

_IMAGE = ImageRef(key=0, size=(112, 56), source=b"")
_TEXT = [3, 7]  # Before the image and after it.


class _InterceptedError(Exception):
    """Ends a forward pass as it reaches the language model."""


class _OneImage:
    """The `ImageSource` of the probe, whose image is in no store."""

    def __init__(self, processor: ImageProcessor) -> None:
        self.token_id = processor.token_id
        self._pixels = processor.preprocess(Image.radial_gradient("L").resize(_IMAGE.size).convert("RGB"))

    def pixels(self, key: int) -> dict[str, Tensor]:
        return self._pixels


@torch.no_grad()
def describe_unpackable_images(model: Any, processor: ImageProcessor) -> str | None:
    """Return why a model with dummy weights cannot take images in a packed row, or None if it can."""
    try:
        vision = VisionEmbedder(model, _OneImage(processor))
        ids = [*_TEXT, *processor.expansion(_IMAGE.size), *_TEXT]
        for index, place in enumerate([place for place, token in enumerate(ids) if token == processor.token_id]):
            ids[place] = _IMAGE.token_id(index)
        token_ids = torch.tensor(ids, device=model.device)
        expected = _intercept_inputs(model, vision.language_model, vision.padded_inputs(token_ids[None]))
        actual = vision.build_inputs(token_ids)
        positions = vision.positions(ids)[:, None] if vision.uses_mrope else torch.arange(len(ids), device="cpu")[None]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Each family has arguments and outputs of its own.
        return f"its images cannot be embedded apart from the text ({describe_error(error).splitlines()[0]})"
    # Some M-RoPE models put the plain positions before the three axes.
    own_positions = expected.pop("position_ids", torch.arange(len(ids), device="cpu")[None])[-3:]
    # The engine counts on from the highest position, for the text after the last image.
    if not torch.equal(own_positions.cpu(), positions) or (positions[..., -1] != positions[..., :-1].max() + 1).any():
        return "its images take positions by a rule of their own"
    names = sorted(name for name in expected | actual if not _is_close(actual.get(name), expected.get(name)))
    return f"with images its language model takes its own {', '.join(names)}" if names else None


def _intercept_inputs(model: Any, language_model: Any, inputs: dict[str, Tensor]) -> dict[str, Any]:
    """Return the arguments, other than flags, with which the model's forward pass calls its language model."""
    found: dict[str, Any] = {}

    def intercept(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        found.update(kwargs, args=args or None, cache_position=None)
        raise _InterceptedError

    with language_model.register_forward_pre_hook(intercept, with_kwargs=True), suppress(_InterceptedError):
        model(**inputs, use_cache=False)
    if hasattr(model.base_model, "rope_deltas"):  # It would shift the positions of the next pass.
        model.base_model.rope_deltas = None
    return {name: value for name, value in found.items() if not isinstance(value, int | None)}


def _is_close(actual: Any, expected: Any) -> bool:
    try:
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    except (AssertionError, TypeError):
        return False
    return True
