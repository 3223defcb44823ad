"""Images in messages, and the token ids that stand for them."""

import base64
import io
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from verl_like.errors import DataError
from verl_like.output import remove_matching

MOST_IMAGE_BYTES, MOST_PIXELS, MOST_IMAGE_TOKENS = 2**26, 2**26, 2**16
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_STORE_BYTES = 2**30


@dataclass(frozen=True, slots=True)
class Picture:
    key: int
    size: tuple[int, int]
    source: bytes | Path = field(repr=False, compare=False)

    def content(self) -> bytes:
        try:
            return self.source if isinstance(self.source, bytes) else self.source.read_bytes()
        except OSError as error:
            raise DataError(f"{error.filename} can no longer be read: {error.strerror}.") from None

    def open(self) -> Any:
        return open_image(self.content())

    def data_url(self) -> str:
        return f"data:image/*;base64,{base64.b64encode(self.content()).decode()}"

    def token_id(self, number: int) -> int:
        return -1 - (self.key * MOST_IMAGE_TOKENS + number)


def image_token(token_id: Any) -> tuple[Any, Any]:
    """The key of a negative id's image, and which of its tokens this is. It takes a tensor of ids too."""
    return (-1 - token_id) // MOST_IMAGE_TOKENS, (-1 - token_id) % MOST_IMAGE_TOKENS


def images_in(token_ids: Iterable[int]) -> list[int]:
    """Their keys, in order, as often as they appear."""
    return [key for key, number in (image_token(token) for token in token_ids if token < 0) if not number]


def open_image(content: bytes) -> Any:
    """Upright and in RGB, on white where it is transparent."""
    from PIL import Image, ImageOps

    too_large = f"it has more than {MOST_PIXELS >> 20} megapixels. Shrink it."
    try:
        image: Any = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height <= MOST_PIXELS:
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
    """Pillow's own conversion of a deeper grey clips it at 255.

    White is 65,535 in 16 bits. Floats and 32-bit integers have no set range, so the smallest usual one that about
    holds them is taken, or else their own.
    """
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    import numpy as np
    from PIL import Image

    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    usual = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535) if image.mode == "F" else (255, 65535)
    low, high = min(float(values.min()), 0), float(values.max())
    white = next((max(each, high) for each in usual if not low and high <= 2 * each), high)
    grey = np.rint((values - low) * (255 / (white - low or 1))).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


class ImageStore:
    """The images that are in use, as files that every worker can read. Only the controller writes."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._sizes: dict[int, int] = {}  # The last used comes last.

    def path(self, key: int) -> Path:
        return self.directory / f"{key:012x}"

    def add(self, pictures: Iterable[Picture]) -> None:
        for each in pictures:
            if each.key not in self._sizes:
                self.directory.mkdir(parents=True, exist_ok=True)
                self._sizes[each.key] = self.path(each.key).write_bytes(each.content())
            self._sizes[each.key] = self._sizes.pop(each.key)

    def trim(self) -> None:
        """Between steps: drop the oldest, down to a size at which a dataflow's last few batches still have theirs."""
        excess = sum(self._sizes.values()) - _STORE_BYTES
        while excess > 0:
            excess -= self._sizes.pop(key := next(iter(self._sizes)))
            self.path(key).unlink(missing_ok=True)

    def clear(self) -> None:
        self._sizes.clear()
        remove_matching(self.directory, "[0-9a-f]{12}")
