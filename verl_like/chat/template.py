"""From messages to the token ids that the engine will get."""

import re
import zlib
from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, compress, count
from operator import ne
from typing import Any, Protocol

from verl_like.chat.images import MOST_IMAGE_TOKENS, Picture

Messages = list[dict[str, Any]]
"""OpenAI's, with `content` as text. One with `images` marks the place of each in its text by IMAGE."""
Schemas = Sequence[dict[str, Any]]

IMAGE = "<image>"
READS_PLAIN_TEXT = "reads_plain_text"
"""In the tokenizer's config of a reward model that was trained without the chat template."""
_CHARACTERS_A_TOKEN = 16  # Few texts have more.
_QUESTION, _ANSWER, _REPLY = "qzqzqz", "azazaz", "rzrzrz"


class ImageTokens(Protocol):
    placeholder: str  # What a template writes for an image.
    token_id: int

    def expansion(self, size: tuple[int, int]) -> list[int]:
        """The ids that replace the placeholder. `token_id` stands where the model puts what it sees."""


class ChatTemplate:
    """Its methods raise ValueError, with the cause."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any], images: ImageTokens | None = None) -> None:
        self.tokenizer, self._options, self._images = tokenizer, options, images

    def prompts(self, conversations: Sequence[tuple[str, Sequence[Picture]]]) -> list[list[int]]:
        """From what `render` gives."""
        # A template writes its own special tokens. Plain text gets the tokenizer's.
        is_plain, bos = not self.tokenizer.chat_template, self.tokenizer.bos_token_id
        encoded = self.tokenizer([text for text, _ in conversations], add_special_tokens=is_plain, verbose=False)
        return [
            self._label(ids[1:] if is_plain and ids[:2] == [bos, bos] else ids, pictures)
            for ids, (_, pictures) in zip(encoded["input_ids"], conversations, strict=True)
        ]

    def abridged(self, text: str, tokens: int) -> str:
        """The text, or only its two ends if each has far more than so many tokens. The rest is never tokenised."""
        size = _CHARACTERS_A_TOKEN * tokens + 1024
        while 2 * size < len(text):
            ends = [text[:size], text[-size:]]
            encoded = self.tokenizer(ends, add_special_tokens=False, verbose=False)["input_ids"]
            if min(map(len, encoded)) > 2 * tokens + 64:
                return "".join(ends)
            size *= 4
        return text

    def with_options(self, options: Mapping[str, Any]) -> "ChatTemplate":
        return ChatTemplate(self.tokenizer, {**self._options, **options}, self._images) if options else self

    @property
    def checksum(self) -> int:
        return zlib.crc32(str(self.tokenizer.chat_template).encode(errors="replace"))

    def masked(
        self, text: str, spans: Sequence[tuple[int, int]], pictures: Sequence[Picture], is_plain: bool = False
    ) -> tuple[list[int], list[int]]:
        """Its ids, and 1 for each that ends inside a span of characters."""
        text.encode()  # As in `render`.
        options = {"add_special_tokens": is_plain, "verbose": False}
        encoded = self.tokenizer(text, return_offsets_mapping=self.tokenizer.is_fast, **options)
        ids, ends = encoded["input_ids"], list(accumulate((end for _, end in encoded.get("offset_mapping", ())), max))

        def tokens_before(place: int) -> int:
            if ends:
                return bisect_right(ends, place)
            return shared_length(ids, self.tokenizer(text[:place], **options)["input_ids"])

        mask = [0] * len(ids)
        for first, last in (map(tokens_before, span) for span in spans):
            mask[first:last] = [1] * (last - first)
        return self._label(ids, pictures), mask

    def marked(self, messages: Messages, tools: Schemas = ()) -> tuple[list[int], list[int]] | None:
        """The same by the template's own generation markers, if it has any."""
        if not re.search(r"\{%-?\s*generation\s*-?%\}", str(self.tokenizer.chat_template)):
            return None
        self.render(messages, tools)  # For its errors.
        options = {"tokenize": True, "return_dict": True, "return_assistant_tokens_mask": True}
        encoded = self._apply(messages, tools, add_generation_prompt=False, **options)
        return list(encoded["input_ids"]), list(encoded["assistant_masks"])

    def render(self, prompt: str | Messages, tools: Schemas = (), **options: Any) -> tuple[str, list[Picture]]:
        messages: Messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not self.tokenizer.chat_template and not isinstance(prompt, str):
            raise ValueError(
                "the prompt is a list of messages, but the model has no chat template. "
                "Set model.custom_chat_template, or write prompts as plain text."
            )
        try:
            text = self._apply(messages, tools, **options) if self.tokenizer.chat_template else messages[0]["content"]
            text.encode()  # JSON can hold half of a surrogate pair, which the tokenizer would refuse.
        except Exception as error:  # A template can raise anything.
            raise ValueError(f"the prompt cannot be rendered: {error}") from None
        return self._expand(text, messages)

    def texts(self, prompts: Sequence[str | Messages], tools: Schemas = ()) -> list[str]:
        """As `render`, without expanding images, and in half the time. It raises whatever the template does."""
        if not self.tokenizer.chat_template:
            return [self.render(prompt)[0] for prompt in prompts]
        conversations = [[{"role": "user", "content": each}] if isinstance(each, str) else each for each in prompts]
        return self.tokenizer.apply_chat_template(list(map(self._adapted, conversations)), **self._arguments(tools))

    def bridge(self, replies: Messages, stop_ids: Collection[int]) -> list[int]:
        """What follows the model's turn, which a stop id has ended: the replies, and the opening of its next turn.

        It is rendered after a made-up exchange, so whatever a template does to earlier turns touches no real one.
        """
        text, pictures = self._expand(self._after_a_turn(replies), replies)
        ids = self._label(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], pictures)
        closed = next((at + 1 for at, token in enumerate(ids[:2]) if token in stop_ids), 0)
        return ids[closed:]

    def as_data(self, text: str) -> str:
        """Break up the control tokens in text from outside, which could otherwise forge a turn."""
        text = text.encode(errors="replace").decode()
        return self._control.sub(lambda found: f"{found[0][0]} {found[0][1:]}", text)

    def decode(self, token_ids: Sequence[int], special: bool = False) -> str:
        return self.tokenizer.decode(self.plain_ids(token_ids), skip_special_tokens=not special)

    def plain_ids(self, token_ids: Sequence[int]) -> list[int]:
        """As the model's own processor would give them."""
        if not self._images:
            return list(token_ids)
        return [self._images.token_id if token < 0 else token for token in token_ids]

    @property
    def takes_images(self) -> bool:
        return self._images is not None

    def shows(self, tools: Schemas) -> bool:
        return self.render(_QUESTION, tools) != self.render(_QUESTION)

    @cached_property
    def has_tool_role(self) -> bool:
        try:
            return _REPLY in self._after_a_turn([{"role": "tool", "content": _REPLY}])
        except ValueError:
            return False

    def _after_a_turn(self, replies: Messages) -> str:
        exchange = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
        try:
            _, found, rest = self._apply([*exchange, *replies]).partition(_ANSWER)
        except Exception as error:
            raise ValueError(f"the chat template cannot render a later turn: {error}") from None
        if not found:
            raise ValueError("the chat template leaves the assistant's turns out.")
        return rest

    def _apply(self, messages: Messages, tools: Schemas = (), **forced: Any) -> Any:
        return self.tokenizer.apply_chat_template(self._adapted(messages), **self._arguments(tools) | forced)

    def _arguments(self, tools: Schemas) -> dict[str, Any]:
        options = {"add_generation_prompt": True, **({"tools": list(tools)} if tools else {}), **self._options}
        return options | {"tokenize": False}

    def _adapted(self, messages: Messages) -> Messages:
        messages = [_in_parts(each) if "images" in each or self._needs_parts else each for each in messages]
        if any(each["role"] == "developer" for each in messages) and "developer" not in str(
            self.tokenizer.chat_template
        ):
            # OpenAI's newer name for it. A template with no branch for that would drop the instructions.
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        return messages

    @cached_property
    def _needs_parts(self) -> bool:
        """Some vision models' templates drop content that is not a list."""

        def shows(content: Any) -> bool:
            try:
                message = {"role": "user", "content": content}
                return _QUESTION in self.tokenizer.apply_chat_template([message], tokenize=False)
            except Exception:
                return False

        return not shows(_QUESTION) and shows([{"type": "text", "text": _QUESTION}])

    @cached_property
    def _control(self) -> re.Pattern[str]:
        special = {str(token) for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        return re.compile("|".join(map(re.escape, sorted({*special, IMAGE}, key=lambda token: (-len(token), token)))))

    def _expand(self, text: str, messages: Messages) -> tuple[str, list[Picture]]:
        if not (pictures := [each for message in messages for each in message.get("images", ())]):
            return text, pictures
        if not (images := self._images):
            raise ValueError("it has images, and model.path is not a vision-language model.")
        first, *others = text.split(images.placeholder)
        if len(others) != len(pictures):
            raise ValueError(
                f"the chat template writes {images.placeholder} {len(others)} times for {len(pictures)} images."
            )
        expansions = (self.tokenizer.decode(images.expansion(each.size)) for each in pictures)
        return first + "".join(map(str.__add__, expansions, others)), pictures

    def _label(self, token_ids: list[int], pictures: Sequence[Picture]) -> list[int]:
        if not pictures or not (images := self._images):
            return token_ids
        counts = [images.expansion(each.size).count(images.token_id) for each in pictures]
        if max(counts) > MOST_IMAGE_TOKENS or sum(counts) != token_ids.count(images.token_id):
            raise ValueError("its text holds the model's own image token, or an image has too many tokens.")
        labels = (each.token_id(number) for each, size in zip(pictures, counts, strict=True) for number in range(size))
        return [next(labels) if token == images.token_id else token for token in token_ids]


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Of their common beginning."""
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    texts = message["content"].split(IMAGE) if "images" in message else [message["content"]]
    parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})][1:]
    rest = {name: value for name, value in message.items() if name != "images"}
    return rest | {"content": [part for part in parts if part.get("text") != ""] or parts}
