"""Applying a model's chat template: from messages to the token ids that the rollout engine gets, and back."""

import json
import logging
import re
import zlib
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, Protocol

from verl_like.chat import probes
from verl_like.chat.detokenizer import Detokenizer
from verl_like.chat.dialect import MessageDialect
from verl_like.chat.images import MAX_IMAGE_TOKENS, ImageRef
from verl_like.chat.messages import IMAGE_TAG, Messages, ToolSchemas, as_messages
from verl_like.chat.probes import try_render
from verl_like.chat.stop_tokens import StopTokens, any_of

logger = logging.getLogger(__name__)

_READS_PLAIN_TEXT = "reads_plain_text"
"""A flag in the tokenizer's config of a reward model that was trained without the chat template."""
_CHARACTERS_PER_TOKEN = 16  # Few texts have more.
_WHOLE_TURNS: dict[str, Any] = {"add_generation_prompt": True, "continue_final_message": False}
_MAX_CACHED_VARIANTS = 64  # Of one template, by their options. Each renders its own probes.
_MAX_CACHED_ROLE_ORDERS = 1024


def mark_reads_plain_text(tokenizer: Any) -> None:
    """Record that this reward model reads text without the chat template. The flag is saved with the tokenizer."""
    tokenizer.init_kwargs[_READS_PLAIN_TEXT] = True


def reads_plain_text(tokenizer: Any) -> bool:
    """Tell whether this tokenizer's reward model was trained without the chat template."""
    return bool(tokenizer.init_kwargs.get(_READS_PLAIN_TEXT))


class ImageTokens(Protocol):
    """What a chat template needs to know about the image tokens of a vision-language model."""

    placeholder: str  # What a chat template writes for an image.
    token_id: int  # The model's own image token.

    def expansion(self, size: tuple[int, int]) -> list[int]:
        """Return the ids that replace the placeholder. `token_id` stands wherever an image embedding goes."""


MAX_CHARACTERS_PER_TOKEN = 64
"""A request with more text than this for each token that it may have is refused before it is tokenized."""


def encode_plain_text(tokenizer: Any, texts: Sequence[str], **options: Any) -> Any:
    """Tokenize a batch of texts that are to be continued: with the tokenizer's BOS once, and never with its EOS.

    Returns the tokenizer's encoding. `options` go to the tokenizer.
    """
    bare, wrapped = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
    prefix = wrapped[: wrapped.index(bare[0])] if bare and bare[0] in wrapped else []
    encoded = tokenizer(list(texts), add_special_tokens=False, verbose=False, **options)
    for index, token_ids in enumerate(encoded["input_ids"]):
        if token_ids[: len(prefix)] != prefix:
            token_ids[:0] = prefix
            if "offset_mapping" in encoded:
                encoded["offset_mapping"][index][:0] = [(0, 0)] * len(prefix)
    return encoded


class ChatTemplate:
    """A tokenizer's chat template, with the run's template options. Its methods raise ValueError with the cause.

    `eos_ids` are the model's EOS tokens beside the tokenizer's, and `name` says in messages which template it is.
    With `skip_special_tokens`, a decoded response has no special token at all.
    """

    def __init__(
        self,
        tokenizer: Any,
        options: Mapping[str, Any],
        images: ImageTokens | None = None,
        *,
        eos_ids: Collection[int] = (),
        name: str | None = None,
        skip_special_tokens: bool = False,
    ) -> None:
        self.tokenizer = tokenizer
        self.options = options
        self.name = name or f"the chat template of {tokenizer.name_or_path or 'the model'}"
        self.dialect = MessageDialect(partial(self._apply_as_given, **_WHOLE_TURNS), str(tokenizer.chat_template))
        self._image_tokens = images
        self._eos_ids = eos_ids
        self._detokenizer = Detokenizer(tokenizer)
        self._skip_special_tokens = skip_special_tokens
        self._warnings: set[str] = set()
        self._get_variant = lru_cache(_MAX_CACHED_VARIANTS)(self._build_variant)
        self._get_dropped_positions = lru_cache(_MAX_CACHED_ROLE_ORDERS)(self._find_dropped_positions)

    @cached_property
    def stop_tokens(self) -> StopTokens:
        """The tokens that end an assistant's turn, and how the template writes them."""
        render = partial(self.apply, **_WHOLE_TURNS) if self.tokenizer.chat_template else None
        return StopTokens(self.tokenizer, self._eos_ids, render)

    @property
    def stop_ids(self) -> frozenset[int]:
        """The model's EOS tokens, and those with which the template ends an assistant's turn."""
        return self.stop_tokens.ids

    def warn_once(self, message: str) -> None:
        """Log a warning about this template, unless it has been logged."""
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning("%s%s %s", self.name[0].upper(), self.name[1:], message)

    def encode_prompts(self, rendered: Sequence[tuple[str, Sequence[ImageRef]]]) -> list[list[int]]:
        """Tokenize a batch of prompts, each a text with its images, as `render` returns them."""
        texts = [text for text, _ in rendered]
        if self.tokenizer.chat_template:  # It writes its own special tokens.
            encoded = self.tokenizer(texts, add_special_tokens=False, verbose=False)
        else:
            encoded = encode_plain_text(self.tokenizer, texts)
        return [
            self.assign_image_token_ids(ids, images)
            for ids, (_, images) in zip(encoded["input_ids"], rendered, strict=True)
        ]

    def abridge(self, text: str, max_tokens: int) -> str:
        """Drop the middle of a text if each of its ends alone has far more than `max_tokens` tokens.

        The middle of a huge text is thus never tokenized.
        """
        size = _CHARACTERS_PER_TOKEN * max_tokens + 1024
        while 2 * size < len(text):
            ends = [text[:size], text[-size:]]
            encoded = self.tokenizer(ends, add_special_tokens=False, verbose=False)["input_ids"]
            if min(map(len, encoded)) > 2 * max_tokens + 64:
                return "".join(ends)
            size *= 4
        return text

    def with_options(self, options: Mapping[str, Any]) -> "ChatTemplate":
        """Return this template with further keyword arguments for `apply_chat_template`."""
        return self._get_variant(json.dumps(dict(options), default=str)) if options else self

    def with_whole_turns(self) -> "ChatTemplate":
        """Return this template, but closing the last message and opening the assistant's, whatever the options say."""
        return self.with_options(_WHOLE_TURNS) if self.options.keys() & _WHOLE_TURNS.keys() else self

    def skipping_special_tokens(self) -> "ChatTemplate":
        """Return this template, but with no special token in a decoded response."""
        return self._copy(self.options, skip_special_tokens=True)

    def _build_variant(self, options_json: str) -> "ChatTemplate":
        return self._copy({**self.options, **json.loads(options_json)}, self._skip_special_tokens)

    def _copy(self, options: Mapping[str, Any], skip_special_tokens: bool) -> "ChatTemplate":
        copy = ChatTemplate(
            self.tokenizer, options, self._image_tokens, name=self.name, skip_special_tokens=skip_special_tokens
        )
        copy.stop_tokens = self.stop_tokens  # Every request of a run stops at the same tokens.
        copy._warnings = self._warnings
        copy._detokenizer = self._detokenizer
        return copy

    @property
    def checksum(self) -> int:
        """The CRC-32 of the template's source."""
        return zlib.crc32(str(self.tokenizer.chat_template).encode(errors="replace"))

    def render(self, prompt: str | Messages, tools: ToolSchemas = (), **options: Any) -> tuple[str, list[ImageRef]]:
        """Render a prompt to text, with its image placeholders expanded. Returns the text and the images in it."""
        messages = as_messages(prompt)
        if not self.tokenizer.chat_template and not isinstance(prompt, str):
            raise ValueError(
                "the prompt is a list of messages, but the model has no chat template. "
                "Set model.custom_chat_template, or write prompts as plain text."
            )
        try:
            text = self.apply(messages, tools, **options) if self.tokenizer.chat_template else messages[0]["content"]
            text.encode()  # JSON can hold half of a surrogate pair, which the tokenizer would refuse.
        except Exception as error:  # A template can raise anything.
            raise ValueError(f"the prompt cannot be rendered by {self.name}: {error}") from None
        if self.tokenizer.chat_template and self._build_kwargs(())["add_generation_prompt"] and not options:
            self._check_nothing_is_left_out(messages, tools, text)
        return self._expand_images(text, messages)

    def render_batch(self, prompts: Sequence[str | Messages], tools: ToolSchemas = ()) -> list[str]:
        """Render many prompts in half the time of `render`.

        This expands no images, and raises whatever the template raises.
        """
        if not self.tokenizer.chat_template:
            return [self.render(prompt)[0] for prompt in prompts]
        conversations = list(map(as_messages, prompts))
        adapted = list(map(self.dialect.adapt, conversations))
        texts = self.tokenizer.apply_chat_template(adapted, **self._build_kwargs(tools))
        for messages, text in zip(conversations, texts, strict=True):
            self._check_nothing_is_left_out(messages, tools, text)
        return list(texts)

    def _check_nothing_is_left_out(self, messages: Messages, tools: ToolSchemas, text: str) -> None:
        """Refuse a prompt of which the template drops a message that is not history, as one of an unknown role."""
        suspects = self._get_dropped_positions(tuple(message["role"] for message in messages))
        for index, message in enumerate(messages):
            is_history = message["role"] in ("assistant", "tool") and index < len(messages) - 1
            content = (message.get("content") or "").strip()
            # A short reply may stand elsewhere by chance, but a system message that does is the template's own.
            is_suspect = index in suspects and message["role"] not in ("system", "developer")
            if is_history or not content or (content in text and not is_suspect):
                continue
            # The template may only have quoted or trimmed it.
            marked = [*messages[:index], message | {"content": content + probes.REPLY_TEXT}, *messages[index + 1 :]]
            if probes.REPLY_TEXT not in try_render(self.apply, marked, tools).lower():
                raise ValueError(
                    f"{self.name} leaves out message {index}, whose role is {message['role']!r}. "
                    "Move its text to another message, or set model.custom_chat_template."
                )
        if tools:
            self.check_writes_tool_schemas()

    def _find_dropped_positions(self, roles: tuple[str, ...]) -> frozenset[int]:
        """Find which messages of these roles the template leaves out."""
        marks = [f"{probes.REPLY_TEXT}{index}z" for index in range(len(roles))]
        messages = [{"role": role, "content": mark} for role, mark in zip(roles, marks, strict=True)]
        text = try_render(self.apply, messages)
        return frozenset(index for index, mark in enumerate(marks) if text and mark not in text)

    def check_writes_tool_schemas(self) -> None:
        """Warn, once, if the template does not tell the model of its tools."""
        if not self.writes_tool_schemas:
            self.warn_once("leaves the tools' schemas out, so the prompts must describe them.")

    @cached_property
    def writes_tool_schemas(self) -> bool:
        """Whether the template tells the model of its tools."""
        return probes.TOOL_NAME in try_render(self.apply, [probes.USER], probes.TOOLS)

    def escape_control_tokens(self, text: str) -> str:
        """Break up the control tokens in untrusted text, which could otherwise forge a turn."""
        text = text.encode(errors="replace").decode()
        return self._control_token_pattern.sub(lambda match: f"{match[0][0]} {match[0][1:]}", text)

    def decode(self, token_ids: Sequence[int], special: bool = False) -> str:
        """Decode a response. Tokens that end or pad a turn, and those of images, are left out unless `special`.

        Other special tokens stay, since they may be a model's `<think>` or `<tool_call>`.
        """
        if special:
            return self.tokenizer.decode(self.to_model_token_ids(token_ids))
        return self._detokenizer.decode(token_ids, self._turn_end_and_pad_ids, self._skip_special_tokens)

    def decode_plain(self, token_ids: Sequence[int]) -> str:
        """Decode a response with no special token, as TRL does."""
        return self._detokenizer.decode(token_ids, skip_special_tokens=True)

    def decode_prompt(self, token_ids: Sequence[int]) -> str:
        """Decode a prompt for people to read, with no special token."""
        return self.decode_plain(self.to_model_token_ids(token_ids))

    @cached_property
    def _turn_end_and_pad_ids(self) -> frozenset[int]:
        return (self.stop_ids | {self.tokenizer.pad_token_id}) & frozenset(self.tokenizer.added_tokens_decoder)

    def to_model_token_ids(self, token_ids: Sequence[int]) -> list[int]:
        """Replace negative image ids by the model's own image token, as its processor would give them."""
        if not self._image_tokens:
            return list(token_ids)
        return [self._image_tokens.token_id if token < 0 else token for token in token_ids]

    @property
    def supports_images(self) -> bool:
        """Whether the model is a vision-language model."""
        return self._image_tokens is not None

    @cached_property
    def has_tool_role(self) -> bool:
        """Whether the template renders a message of the role `tool` that follows a turn of plain text."""
        reply = {"role": "tool", "content": probes.REPLY_TEXT}
        return probes.REPLY_TEXT in try_render(self.apply, [probes.USER, probes.ASSISTANT, reply])

    def apply(self, messages: Messages, tools: ToolSchemas = (), **overrides: Any) -> Any:
        """Call the tokenizer's `apply_chat_template`, where `overrides` win over the run's options."""
        return self._apply_as_given(self.dialect.adapt(messages), tools, **overrides)

    def _apply_as_given(self, messages: Messages, tools: ToolSchemas = (), **overrides: Any) -> Any:
        return self.tokenizer.apply_chat_template(messages, **self._build_kwargs(tools) | overrides)

    def _build_kwargs(self, tools: ToolSchemas) -> dict[str, Any]:
        defaults = {"add_generation_prompt": not self.options.get("continue_final_message")}
        return {**defaults, **self.options, **({"tools": list(tools)} if tools else {}), "tokenize": False}

    @cached_property
    def _control_token_pattern(self) -> re.Pattern[str]:
        special = {str(token) for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        return any_of({*special, *self.stop_tokens.turn_markers, IMAGE_TAG})

    def _expand_images(self, text: str, messages: Messages) -> tuple[str, list[ImageRef]]:
        """Replace each image placeholder in rendered text by the text of that image's tokens."""
        if not (images := [image for message in messages for image in message.get("images", ())]):
            return text, images
        if not (image_tokens := self._image_tokens):
            raise ValueError("it has images, and model.path is not a vision-language model.")
        first, *others = text.split(image_tokens.placeholder)
        if len(others) != len(images):
            raise ValueError(
                f"the chat template writes {image_tokens.placeholder} {len(others)} times for {len(images)} images."
            )
        expansions = (self.tokenizer.decode(image_tokens.expansion(image.size)) for image in images)
        return first + "".join(expansion + rest for expansion, rest in zip(expansions, others, strict=True)), images

    def assign_image_token_ids(self, token_ids: list[int], images: Sequence[ImageRef]) -> list[int]:
        """Replace the model's image tokens by the negative ids that say which image each belongs to."""
        if not images or not (image_tokens := self._image_tokens):
            return token_ids
        counts = [image_tokens.expansion(image.size).count(image_tokens.token_id) for image in images]
        if max(counts) > MAX_IMAGE_TOKENS or sum(counts) != token_ids.count(image_tokens.token_id):
            raise ValueError("its text holds the model's own image token, or an image has too many tokens.")
        new_ids = (image.token_id(index) for image, size in zip(images, counts, strict=True) for index in range(size))
        return [next(new_ids) if token == image_tokens.token_id else token for token in token_ids]
