"""Images in messages, and the token ids that stand for them.

An image's tokens have negative ids, made of its content's hash and the token's index. So two prompts are equal only if
their images are, and whoever holds the ids can find the image in the run's `ImageStore`.
"""

import base64
import io
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from verl_like.errors import DataError
from verl_like.output import remove_matching

MAX_IMAGE_BYTES = 2**26
MAX_PIXELS = 2**26
MAX_IMAGE_TOKENS = 2**16
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_MAX_STORE_BYTES = 2**30


class ImageSource(Protocol):
    """An encoded image that is only part of a file."""

    def read_bytes(self) -> bytes:
        """Read the encoded image."""

    def copy_to(self, path: Path) -> None:
        """Write the image to a file of its own."""


@dataclass(frozen=True, slots=True)
class ImageRef:
    """A reference to an encoded image, in memory or in a file. It is decoded only on demand."""

    key: int  # A hash of the content.
    size: tuple[int, int]  # Width and height.
    source: bytes | Path | ImageSource = field(repr=False, compare=False)

    def content(self) -> bytes:
        """Read the encoded bytes."""
        try:
            return self.source if isinstance(self.source, bytes) else self.source.read_bytes()
        except OSError as error:
            raise DataError(f"{error.filename} can no longer be read: {error.strerror}.") from None

    def copy_to(self, path: Path) -> None:
        """Write the encoded image to a file. One that is in a file already is not read into memory."""
        if isinstance(self.source, Path) and os.access(self.source, os.R_OK):
            shutil.copyfile(self.source, path)
        elif isinstance(self.source, bytes | Path):  # For a file that is gone, `content` says so.
            path.write_bytes(self.content())
        else:
            self.source.copy_to(path)

    def open(self) -> Any:
        """Decode the image to an RGB PIL image."""
        return open_image(self.content())

    def data_url(self) -> str:
        """Encode the image as a base64 data URL."""
        return f"data:image/*;base64,{base64.b64encode(self.content()).decode()}"

    def token_id(self, index: int) -> int:
        """Compute the negative id of this image's token number `index`."""
        return -1 - (self.key * MAX_IMAGE_TOKENS + index)


def split_image_token_id(token_id: Any) -> tuple[Any, Any]:
    """Split a negative token id, or a tensor of them, into the image's key and the token's index in the image."""
    return (-1 - token_id) // MAX_IMAGE_TOKENS, (-1 - token_id) % MAX_IMAGE_TOKENS


def find_image_keys(token_ids: Iterable[int]) -> list[int]:
    """List the keys of the images in a sequence, in order, once for each appearance."""
    return [key for key, index in (split_image_token_id(token) for token in token_ids if token < 0) if index == 0]


def open_image(content: bytes) -> Any:
    """Decode an image to an upright RGB PIL image, white where it is transparent. Raises ValueError."""
    from PIL import Image, ImageOps

    too_large = f"it has more than {MAX_PIXELS >> 20} megapixels. Shrink it."
    try:
        image: Any = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height <= MAX_PIXELS:
            image = to_8_bit(ImageOps.exif_transpose(image))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")
    except Image.DecompressionBombError:
        pass
    except Image.UnidentifiedImageError:
        raise ValueError(f"it is not an image in {', '.join(_FORMATS)}.") from None
    except Exception as error:  # Each decoder has errors of its own.
        raise ValueError(f"it is damaged or cut off ({error}).") from None
    raise ValueError(too_large)


def to_8_bit(image: Any) -> Any:
    """Rescale a greyscale image of more than 8 bits to 8. Pillow's own conversion would clip it at 255.

    White is 65,535 in 16 bits. Floats and 32-bit integers have no set range, so this takes the smallest usual range
    that roughly holds the values, or else the values' own.
    """
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    import numpy as np
    from PIL import Image

    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    usual_whites: tuple[int, ...] = (1, 255, 65535) if image.mode == "F" else (255, 65535)
    if image.mode.startswith("I;16"):
        usual_whites = (65535,)
    low, high = min(float(values.min()), 0), float(values.max())
    white = next((max(usual, high) for usual in usual_whites if low == 0 and high <= 2 * usual), high)
    grey = np.rint((values - low) * (255 / (white - low or 1))).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


class ImageStore:
    """A directory of the images in use, as files that every worker can read. Only the controller writes to it."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._sizes: dict[int, int] = {}  # Bytes by key, the least recently used first.

    def path(self, key: int) -> Path:
        """Return the file of the image with this key."""
        return self.directory / f"{key:012x}"

    def add(self, images: Iterable[ImageRef]) -> None:
        """Write the images that are new, and mark all of them as recently used."""
        for image in images:
            if image.key not in self._sizes:
                self.directory.mkdir(parents=True, exist_ok=True)
                image.copy_to(path := self.path(image.key))
                self._sizes[image.key] = path.stat().st_size
            self._sizes[image.key] = self._sizes.pop(image.key)

    def trim(self) -> None:
        """Evict the least recently used images between steps.

        The size limit leaves a dataflow's last few batches their images.
        """
        excess = sum(self._sizes.values()) - _MAX_STORE_BYTES
        while excess > 0:
            oldest = next(iter(self._sizes))
            excess -= self._sizes.pop(oldest)
            self.path(oldest).unlink(missing_ok=True)

    def clear(self) -> None:
        """Delete every image of the store."""
        self._sizes.clear()
        remove_matching(self.directory, "[0-9a-f]{12}")
