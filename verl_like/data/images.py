"""Loading images in the forms in which datasets and tools give them."""

import base64
import hashlib
import io
from pathlib import Path
from typing import Any

from verl_like.chat.images import MAX_IMAGE_BYTES, ImageRef, open_image, to_8_bit
from verl_like.chat.messages import IMAGE_SIZE_KEYS, IMAGE_TAG, Messages, as_messages

_KEY_BITS = 46


def picture(value: Any, beside: Path | None = None) -> ImageRef:
    """Load and validate an image from bytes, a path, a data URL, a PIL image, or a dict that holds one of those.

    A relative path is tried in the directory `beside` first, and then in the working directory. Raises ValueError.
    """
    if isinstance(value, ImageRef):
        return value
    if isinstance(value, dict):
        if key := next((name for name in IMAGE_SIZE_KEYS if value.get(name) is not None), None):
            raise ValueError(f"it has its own {key}. Remove that, and size all images with data.mm_processor_kwargs.")
        value = next((value[name] for name in ("bytes", "image", "image_url", "path", "url") if value.get(name)), None)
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
    digest = int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()) >> (64 - _KEY_BITS)
    return ImageRef(digest, open_image(content).size, value)


def attach_images(prompt: str | Messages, images: list[Any], column: str, directory: Path) -> Messages:
    """Load a row's images into its messages. `images`, from the row's `column`, fill the placeholders in order."""
    messages = [dict(message) for message in as_messages(prompt)]
    _add_placeholders(messages, len(images), column)
    remaining, index = iter(images), 0
    for message in messages:
        if "images" not in message:
            continue
        sources, num_tags = message["images"], message["content"].count(IMAGE_TAG)
        if not num_tags:
            message["content"] = IMAGE_TAG * len(sources) + message["content"]
        elif num_tags != len(sources):
            raise ValueError(f"a message with {len(sources)} images also has {IMAGE_TAG} in its text. Reword that.")
        message["images"] = []
        for source in sources:
            try:
                message["images"].append(picture(next(remaining) if source is None else source, directory))
            except ValueError as error:
                raise ValueError(f"{column}[{index}]: {error}") from None
            index += 1
    return messages


def _add_placeholders(messages: Messages, num_images: int, column: str) -> None:
    """Make sure that the messages' `images` hold one None for each image of the column.

    Content parts may have brought those. Otherwise each image tag outside the assistant's turns takes one, and with no
    tags the first user message takes all. A tag that takes no image is plain text.
    """
    own = [image for message in messages for image in message.get("images", ())]
    num_unfilled = sum(image is None for image in own)
    if num_images == num_unfilled:
        return
    others = [message for message in messages if "images" not in message and message["role"] != "assistant"]
    num_tags = sum(message["content"].count(IMAGE_TAG) for message in others)
    if num_images == num_unfilled + num_tags:
        for message in others:
            if count := message["content"].count(IMAGE_TAG):
                message["images"] = [None] * count
    elif not own and not num_tags:
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        first["images"] = [None] * num_images
    elif num_unfilled or num_images != len(own):  # The column may only repeat the messages' own images.
        raise ValueError(f"its prompt has {IMAGE_TAG} {len(own) + num_tags} times, and {column} holds {num_images}.")


def _find_file(name: str, directory: Path | None) -> Path:
    if name.startswith(("http://", "https://")):
        raise ValueError(f"{name:.80} is not fetched. Download it, and give its path or its bytes.")
    path = Path(name.removeprefix("file://")).expanduser()
    candidates = [(directory / path).absolute(), path.absolute()] if directory else [path.absolute()]
    try:
        return next(candidate for candidate in candidates if candidate.is_file())
    except (StopIteration, OSError):
        raise ValueError(f"there is no file {candidates[0]!s:.200}.") from None
