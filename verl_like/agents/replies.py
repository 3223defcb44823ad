"""The reply of a tool or an environment (the observation), and how it becomes a chat message."""

import json
from dataclasses import dataclass, field
from typing import Any

from verl_like.agents.conversation import Conversation
from verl_like.chat.images import ImageRef
from verl_like.chat.messages import IMAGE_TAG, Message
from verl_like.chat.template import ChatTemplate
from verl_like.data.images import picture
from verl_like.tracking.metrics import to_jsonable

_MAX_NAME_LENGTH = 128


@dataclass
class Reply:
    """What a tool call or an environment step returns: text and images for the policy, a reward, and metrics."""

    text: str = ""
    images: list[ImageRef] = field(default_factory=list)
    reward: float = 0.0
    metrics: dict[str, Any] = field(default_factory=dict)

    def to_message(self, role: str, template: ChatTemplate) -> dict[str, Any]:
        """Build a message of `role`, with control tokens escaped.

        Raises ValueError if the model cannot read its images.
        """
        if self.images and not template.supports_images:
            raise ValueError("it replied with an image, and model.path is not a vision-language model")
        message = {"role": role, "content": IMAGE_TAG * len(self.images) + template.escape_control_tokens(self.text)}
        return message | {"images": self.images} if self.images else message


def address_reply(message: Message, name: str, call_id: str, template: ChatTemplate) -> Message:
    """Give a tool's message the name and the id of the call that it answers. The model may have written both."""
    if message["role"] != "tool":
        return message
    escape = template.escape_control_tokens
    return message | {"name": escape(name[:_MAX_NAME_LENGTH]) or "unknown", "tool_call_id": escape(call_id)}


def prepare_message(conversation: Conversation, message: Message, *, escapes_user: bool) -> Message:
    """Convert a message of an agent's, in normal form, to what the chat template takes. Raises ValueError.

    A tool's text, and with `escapes_user` a user's, may come from outside, so it must not be able to forge a turn.
    """
    template = conversation.template
    images = list(map(picture, message.get("images", ())))
    if images:
        message = message | {"images": images}
    if message["role"] == "user" and escapes_user:  # Its images keep their places in the text.
        texts = message["content"].split(IMAGE_TAG, len(images) if template.supports_images else -1)
        return message | {"content": IMAGE_TAG.join(map(template.escape_control_tokens, texts))}
    if message["role"] != "tool":
        return message
    reply = Reply(message["content"].replace(IMAGE_TAG, "", len(images)), images)
    answer = reply.to_message(conversation.reply_encoder.tool_role, template)
    return address_reply(answer, message.get("name", ""), str(message.get("tool_call_id")), template)


def to_openai_message(message: Message) -> Message:
    """Convert a row's message to OpenAI's format, where images are content parts with data URLs."""
    if "images" not in message:
        return message
    first, *others = ({"type": "text", "text": text} for text in message["content"].split(IMAGE_TAG))
    images = ({"type": "image_url", "image_url": {"url": image.data_url()}} for image in message["images"])
    parts = [first, *(part for pair in zip(images, others, strict=True) for part in pair)]
    return {"role": message["role"], "content": [part for part in parts if part.get("text") != ""]}


def as_reply(value: Any) -> Reply:
    """Convert what users' code returned to a Reply.

    That may be text, a PIL image, a list with images in it, or verl's ToolResponse with `text` and `image`. Any other
    value is shown as JSON.
    """
    if isinstance(value, Reply):
        return Reply(value.text, list(map(picture, value.images)), value.reward, value.metrics)
    if value is None or isinstance(value, str):
        return Reply(value or "")
    if _is_image(value):
        return Reply(images=[picture(value)])
    if isinstance(value, list | tuple) and any(map(_is_image, value)):
        parts = list(map(as_reply, value))
        return Reply("".join(part.text for part in parts), [image for part in parts for image in part.images])
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    if fields and fields.keys() <= {"text", "image", "images", "video"}:
        images = fields.get("image") or fields.get("images") or []
        images = images if isinstance(images, list) else [images]
        return Reply(str(fields.get("text") or ""), list(map(picture, images)))
    return Reply(json.dumps(to_jsonable(value), ensure_ascii=False))


def _is_image(value: Any) -> bool:
    return isinstance(value, ImageRef) or hasattr(value, "getpixel")
