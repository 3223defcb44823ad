"""The normal form of a message."""

import pytest

from verl_like.chat.messages import normalize_message, to_content_parts


def test_content_parts_become_text_with_image_tags_and_back():
    parts = [{"type": "text", "text": "a"}, {"type": "image", "image": b"png"}, {"type": "text", "text": "b"}]
    message = normalize_message({"role": " User", "content": parts, "name": None}, "prompt[0]")
    assert message == {"role": "user", "content": "a<image>b", "images": [b"png"]}
    assert to_content_parts(message) == {"role": "user", "content": [parts[0], {"type": "image"}, parts[2]]}


@pytest.mark.parametrize("message", ["text", {"content": "a"}, {"role": "user"}, {"role": "user", "content": 5}])
def test_a_malformed_message_is_named(message):
    with pytest.raises(ValueError, match=r"prompt\[3\]"):
        normalize_message(message, "prompt[3]")
