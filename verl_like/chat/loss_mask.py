"""The assistant loss mask: which tokens of a rendered conversation supervised training takes its loss on."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from verl_like.chat.images import ImageRef
from verl_like.chat.messages import Messages, ToolSchemas
from verl_like.chat.template import ChatTemplate
from verl_like.prefix import common_prefix_length

_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")

Span = tuple[int, int]
"""The start and the end of a range of characters."""


class MaskedTokens(NamedTuple):
    """Token ids, and a loss mask of the same length that is 1 on the assistant's tokens."""

    token_ids: list[int]
    loss_mask: list[int]


@dataclass(frozen=True)
class _RenderedTurns:
    """A rendered conversation, with the spans of the assistant turns that are trained."""

    text: str
    images: list[ImageRef]
    spans: list[Span]


def mask_completion(template: ChatTemplate, prompt: str, completion: str) -> MaskedTokens:
    """Tokenize plain text, without the chat template, and mask in the completion and its EOS token."""
    eos = template.tokenizer.eos_token or ""
    text = prompt + completion + ("" if completion.endswith(eos) else eos)
    return _mask_spans(template, text, [(len(prompt), len(text))], add_special_tokens=True)


def mask_by_generation_tags(template: ChatTemplate, messages: Messages, tools: ToolSchemas) -> MaskedTokens | None:
    """Take the mask from the chat template's own `{% generation %}` tags. Returns None if it has no such tags."""
    if not _GENERATION_TAG.search(str(template.tokenizer.chat_template)):
        return None
    template.render(messages, tools)  # This turns whatever the template raises into a ValueError.
    encoded = template.apply(
        messages, tools, add_generation_prompt=False, tokenize=True, return_dict=True, return_assistant_tokens_mask=True
    )
    return MaskedTokens(list(encoded["input_ids"]), list(encoded["assistant_masks"]))


def mask_assistant_turns(
    template: ChatTemplate, prompt: Messages, response: Messages, tools: ToolSchemas, *, may_split: bool
) -> list[MaskedTokens]:
    """Mask in the assistant turns of `response`, except those with `weight` 0, under any chat template.

    A turn's text is what rendering it adds to the generation prompt before it. Some templates rewrite earlier turns,
    for example by dropping their reasoning. The later turn then starts another sequence if `may_split`. Otherwise the
    later rendering replaces the earlier one, and is trained from the first assistant turn or difference on.
    """
    messages = [*prompt, *response]
    sequences: list[_RenderedTurns] = []
    for index in range(len(prompt), len(messages)):
        if messages[index]["role"] != "assistant" or messages[index].get("weight") == 0:
            continue
        generation_prompt, _ = template.render(messages[:index], tools)
        text, images = template.render(messages[: index + 1], tools, add_generation_prompt=False)
        spans = [(common_prefix_length(generation_prompt, text), len(text))]
        if sequences and text.startswith(sequences[-1].text):
            spans = [*sequences.pop().spans, *spans]
        elif sequences and not may_split:
            earlier = sequences.pop()
            start = min(common_prefix_length(earlier.text, text), earlier.spans[0][0])
            spans = [(start, len(text))]
        sequences.append(_RenderedTurns(text, images, spans))
    return [_mask_spans(template, sequence.text, sequence.spans, sequence.images) for sequence in sequences]


def _mask_spans(
    template: ChatTemplate,
    text: str,
    spans: Sequence[Span],
    images: Sequence[ImageRef] = (),
    add_special_tokens: bool = False,
) -> MaskedTokens:
    """Tokenize the text, and mask in each token that ends inside one of the spans."""
    text.encode()  # Raises on half of a surrogate pair, which JSON can hold and the tokenizer would refuse.
    tokenizer = template.tokenizer
    options = {"add_special_tokens": add_special_tokens, "verbose": False}
    encoded = tokenizer(text, return_offsets_mapping=tokenizer.is_fast, **options)
    token_ids = encoded["input_ids"]
    token_ends = list(accumulate((end for _, end in encoded.get("offset_mapping", ())), max))

    def count_tokens_before(position: int) -> int:
        if token_ends:
            return bisect_right(token_ends, position)
        # A slow tokenizer gives no offsets.
        return common_prefix_length(token_ids, tokenizer(text[:position], **options)["input_ids"])

    loss_mask = [0] * len(token_ids)
    for span in spans:
        start, end = map(count_tokens_before, span)
        loss_mask[start:end] = [1] * (end - start)
    return MaskedTokens(template.assign_image_token_ids(token_ids, images), loss_mask)
