"""Loading images in the forms in which datasets and tools give them."""

import base64
import hashlib
import io
from pathlib import Path
from typing import Any

from verl_like.chat.images import MAX_IMAGE_BYTES, ImageRef, open_image, to_8_bit

_KEY_BITS = 46


def picture(value: Any, beside: Path | None = None) -> ImageRef:
    """Load and validate an image from bytes, a path, a data URL, a PIL image, or a dict that holds one of those.

    A relative path is tried in the directory `beside` first, and then in the working directory. Raises ValueError.
    """
    if isinstance(value, ImageRef):
        return value
    if isinstance(value, dict):
        value = next((value[name] for name in ("bytes", "image", "path", "url") if value.get(name)), None)
        return picture(value, beside)
    if hasattr(value, "save") and hasattr(value, "size"):
        value = to_8_bit(value)
        value.convert("RGBA" if value.has_transparency_data else "RGB").save(buffer := io.BytesIO(), "PNG")
        value = buffer.getvalue()
    elif isinstance(value, str) and value.startswith("data:"):
        value = base64.b64decode(value.partition(",")[2])
    elif isinstance(value, str | Path):
        value = _find_file(str(value), beside)
    if not isinstance(value, bytes | Path):
        raise ValueError(f"it must be bytes or a path, not {value!r:.60}.")
    try:
        if (size := len(value) if isinstance(value, bytes) else value.stat().st_size) > MAX_IMAGE_BYTES:
            raise ValueError(f"it has {size >> 20} MiB, and an image may have {MAX_IMAGE_BYTES >> 20}. Shrink it.")
        content = value if isinstance(value, bytes) else value.read_bytes()
    except OSError as error:
        raise ValueError(f"{error.filename} cannot be read: {error.strerror}.") from None
    key = int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()) >> (64 - _KEY_BITS)
    return ImageRef(key, open_image(content).size, value)


def _find_file(name: str, directory: Path | None) -> Path:
    if name.startswith(("http://", "https://")):
        raise ValueError(f"{name:.80} is not fetched. Download it, and give its path or its bytes.")
    path = Path(name.removeprefix("file://")).expanduser()
    candidates = [(directory / path).absolute(), path.absolute()] if directory else [path.absolute()]
    try:
        return next(candidate for candidate in candidates if candidate.is_file())
    except (StopIteration, OSError):
        raise ValueError(f"there is no file {candidates[0]!s:.200}.") from None
