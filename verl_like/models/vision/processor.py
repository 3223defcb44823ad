"""Image preprocessing for vision-language models: the tokens that an image expands to, and its pixel values."""

import shutil
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

from verl_like.chat.images import ImageStore, open_image, split_image_token_id
from verl_like.compat.transformers import find_optional_file
from verl_like.data.process_pool import fork_pool, get_inherited

_MAX_CACHED_IMAGES = 16
_MAX_CACHED_SIZES = 2**12
_SIZES_PER_TASK = 32
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


@dataclass(frozen=True)
class ImageSettings:
    """Where a run keeps its images, and how they are preprocessed."""

    directory: Path  # Of the run's image store.
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)  # data.mm_processor_kwargs


def has_vision(config: Any) -> bool:
    """Return whether a Transformers config is that of a vision-language model."""
    return getattr(config, "vision_config", None) is not None


class ImageProcessor:
    """A model's Hugging Face processor, over the run's image store, with its results cached.

    `placeholder` is the text that a chat template writes for an image. Among the tokens that it expands to, `token_id`
    stands for each image feature. `pixels(key)` gives the model's keyword arguments for a stored image.
    """

    def __init__(self, path: str, hub_options: dict[str, Any], config: Any, settings: ImageSettings) -> None:
        self._path = path
        self._revision = hub_options["revision"]
        self._processor = processor = _load_hf_processor(path, hub_options, config)
        self._options = dict(settings.options)
        self.store = ImageStore(settings.directory)
        self.chat_template = processor.chat_template
        self.token_id = _image_token_id(config)
        self.placeholder = str(getattr(processor, "image_token", "")) or processor.tokenizer.decode(self.token_id)
        self._expansions: dict[tuple[int, int], list[int]] = {}
        self.pixels = lru_cache(_MAX_CACHED_IMAGES)(self._compute_pixels)
        self._image_size = lru_cache(_MAX_CACHED_SIZES)(self._read_image_size)

    def expansion(self, size: tuple[int, int]) -> list[int]:
        """Return the token ids that the placeholder expands to for an image of this size."""
        if size not in self._expansions:
            self._expansions[size] = self._process(Image.new("RGB", size))["input_ids"][0].tolist()
        return self._expansions[size]

    def prepare_expansions(self, sizes: Collection[tuple[int, int]]) -> None:
        """Find the expansions of many sizes in other processes. Each costs as much as preprocessing an image."""
        if len(sizes) <= _SIZES_PER_TASK:
            return
        ordered = sorted(sizes)
        tasks = [ordered[start : start + _SIZES_PER_TASK] for start in range(0, len(ordered), _SIZES_PER_TASK)]
        distinct: dict[tuple[int, ...], list[int]] = {}
        with fork_pool(self) as pool:
            for sizes_by_expansion in pool.map(_group_by_expansion, tasks):
                for token_ids, alike in sizes_by_expansion.items():
                    self._expansions |= dict.fromkeys(alike, distinct.setdefault(token_ids, list(token_ids)))

    def preprocess(self, image: Any) -> dict[str, Tensor]:
        """Return the model's keyword arguments for a PIL image."""
        inputs = self._process(image)
        return {name: value for name, value in inputs.items() if not name.endswith("_ids") and name != "attention_mask"}

    def collapse_image_tokens(self, token_ids: Sequence[int]) -> list[int]:
        """Turn each image's tokens back into one placeholder, for an engine that expands images itself."""
        ids = list(token_ids)
        placeholder_id = self._processor.tokenizer.convert_tokens_to_ids(self.placeholder)
        first_tokens = [index for index, token in enumerate(ids) if token < 0 and split_image_token_id(token)[1] == 0]
        for index in reversed(first_tokens):
            key, _ = split_image_token_id(ids[index])
            expansion = self.expansion(self._image_size(key))
            start = index - expansion.index(self.token_id)
            ids[start : start + len(expansion)] = [placeholder_id]
        return ids

    def save(self, directory: Path) -> None:
        """Write the processor's files beside an exported model."""
        self._processor.save_pretrained(directory)
        for name in PROCESSOR_FILES:  # The originals, which keep a video processor that was not loaded here.
            if file := find_optional_file(self._path, name, self._revision):
                shutil.copyfile(file, directory / name)

    def _compute_pixels(self, key: int) -> dict[str, Tensor]:
        return self.preprocess(self._open_image(key))

    def _read_image_size(self, key: int) -> tuple[int, int]:
        return self._open_image(key).size

    def _open_image(self, key: int) -> Any:
        return open_image(self.store.path(key).read_bytes())

    def _process(self, image: Any) -> Any:
        return self._processor(
            text=[self.placeholder], images=[image], add_special_tokens=False, return_tensors="pt", **self._options
        )


def _group_by_expansion(sizes: list[tuple[int, int]]) -> dict[tuple[int, ...], list[tuple[int, int]]]:
    """In a forked process, group image sizes by the tokens that they expand to."""
    torch.set_num_threads(1)  # The parent's compute threads do not exist here.
    groups: dict[tuple[int, ...], list[tuple[int, int]]] = {}
    for size in sizes:
        with suppress(ValueError):  # Tokenizing the row meets the error again, and names the row.
            groups.setdefault(tuple(get_inherited().expansion(size)), []).append(size)
    return groups


def _image_token_id(config: Any) -> int:
    names = ("image_token_id", "image_token_index", "media_placeholder_token_id")
    return next(token for name in names if (token := getattr(config, name, None)) is not None)


def _load_hf_processor(path: str, hub_options: dict[str, Any], config: Any) -> Any:
    try:
        return transformers.AutoProcessor.from_pretrained(path, **hub_options)
    except ImportError:
        pass
    # Its video processor needs torchvision. No video is ever read, so load the rest.
    processor_class = transformers.PROCESSOR_MAPPING[type(config)]

    class WithoutVideo(processor_class):  # type: ignore[misc, valid-type]
        @classmethod
        def get_attributes(cls) -> list[str]:
            return ["image_processor", "tokenizer"]

    WithoutVideo.__name__ = processor_class.__name__
    return WithoutVideo.from_pretrained(path, revision=hub_options["revision"])
