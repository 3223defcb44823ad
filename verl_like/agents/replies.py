"""What a tool or an environment says, as a message."""

import json
from dataclasses import dataclass, field
from typing import Any

from verl_like.chat.images import Picture
from verl_like.chat.template import IMAGE, ChatTemplate
from verl_like.data.images import picture
from verl_like.tracking.metrics import plain


@dataclass
class Reply:
    text: str = ""
    images: list[Picture] = field(default_factory=list)
    reward: float = 0.0
    metrics: dict[str, Any] = field(default_factory=dict)

    def message(self, role: str, template: ChatTemplate) -> dict[str, Any]:
        if self.images and not template.takes_images:
            raise ValueError("it replied with an image, and model.path is not a vision-language model")
        message = {"role": role, "content": IMAGE * len(self.images) + template.as_data(self.text)}
        return message | {"images": self.images} if self.images else message


def as_reply(value: Any) -> Reply:
    """From text, a PIL image, a list with images in it, verl's object with `text` and `image`, or any value as JSON."""
    if isinstance(value, Reply):
        return Reply(value.text, list(map(picture, value.images)), value.reward, value.metrics)
    if value is None or isinstance(value, str):
        return Reply(value or "")
    if _is_image(value):
        return Reply(images=[picture(value)])
    if isinstance(value, list | tuple) and any(map(_is_image, value)):
        parts = list(map(as_reply, value))
        return Reply("".join(part.text for part in parts), [each for part in parts for each in part.images])
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    if fields and fields.keys() <= {"text", "image", "images", "video"}:
        images = fields.get("image") or fields.get("images") or []
        return Reply(
            str(fields.get("text") or ""), list(map(picture, images if isinstance(images, list) else [images]))
        )
    return Reply(json.dumps(plain(value), ensure_ascii=False))


def _is_image(value: Any) -> bool:
    return isinstance(value, Picture) or hasattr(value, "getpixel")
