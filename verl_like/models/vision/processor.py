"""A vision-language model's processor: how many tokens an image takes, and the pixels that the model reads."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import transformers
from PIL import Image
from torch import Tensor
from transformers.utils import cached_file

from verl_like.chat.images import ImageStore, image_token, open_image

_IMAGES_KEPT = 16
_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


@dataclass(frozen=True)
class ImageSettings:
    directory: Path  # Of the run's store.
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)


def has_vision(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None


def image_token_id(config: Any) -> int:
    names = ("image_token_id", "image_token_index", "media_placeholder_token_id")
    return next(token for name in names if (token := getattr(config, name, None)) is not None)


class ImageProcessor:
    def __init__(self, path: str, hub_options: dict[str, Any], config: Any, settings: ImageSettings) -> None:
        self._path, self._revision = path, hub_options["revision"]
        self._processor = _processor(path, hub_options, config)
        self.store, self._options = ImageStore(settings.directory), dict(settings.options)
        self.chat_template, self.token_id = self._processor.chat_template, image_token_id(config)
        self.placeholder = str(getattr(self._processor, "image_token", "")) or self._processor.tokenizer.decode(
            self.token_id
        )
        self.expansion, self.pixels = cache(self._expansion), lru_cache(_IMAGES_KEPT)(self._pixels)
        self.size = lru_cache(2**12)(self._size)

    def _expansion(self, size: tuple[int, int]) -> list[int]:
        return self._process(Image.new("RGB", size))["input_ids"][0].tolist()

    def _pixels(self, key: int) -> dict[str, Tensor]:
        return self.pixels_of(self.open(key))

    def pixels_of(self, image: Any) -> dict[str, Tensor]:
        """The arguments by which the model takes this image."""
        inputs = self._process(image)
        return {name: value for name, value in inputs.items() if not name.endswith("_ids") and name != "attention_mask"}

    def open(self, key: int) -> Any:
        return open_image(self.store.path(key).read_bytes())

    def _process(self, image: Any) -> Any:
        return self._processor(
            text=[self.placeholder], images=[image], add_special_tokens=False, return_tensors="pt", **self._options
        )

    def with_placeholders(self, token_ids: Sequence[int]) -> list[int]:
        """Each image's tokens back as the one that a template writes, for an engine that expands them itself."""
        ids, placeholder = list(token_ids), self._processor.tokenizer.convert_tokens_to_ids(self.placeholder)
        for at in reversed([at for at, token in enumerate(ids) if token < 0 and not image_token(token)[1]]):
            expansion = self.expansion(self.size(image_token(ids[at])[0]))
            start = at - expansion.index(self.token_id)
            ids[start : start + len(expansion)] = [placeholder]
        return ids

    def _size(self, key: int) -> tuple[int, int]:
        return self.open(key).size

    def save(self, directory: Path) -> None:
        self._processor.save_pretrained(directory)
        for name in _FILES:  # As they came, with any part for video that was left out here.
            if file := cached_file(
                self._path, name, revision=self._revision, _raise_exceptions_for_missing_entries=False
            ):
                shutil.copyfile(file, directory / name)


def _processor(path: str, hub_options: dict[str, Any], config: Any) -> Any:
    try:
        return transformers.AutoProcessor.from_pretrained(path, **hub_options)
    except ImportError:
        pass
    # Its part for video needs torchvision, and no video is read.
    kind = transformers.PROCESSOR_MAPPING[type(config)]

    class WithoutVideo(kind):  # type: ignore[misc, valid-type]
        @classmethod
        def get_attributes(cls) -> list[str]:
            return ["image_processor", "tokenizer"]

    WithoutVideo.__name__ = kind.__name__
    return WithoutVideo.from_pretrained(path, revision=hub_options["revision"])
