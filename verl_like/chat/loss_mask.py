"""The assistant loss mask: which tokens of a conversation supervised training takes its loss on.

There is one rule. A turn's context is the tokens that generation would see there, and its trained tokens are those that
the model would have to generate, through the one that stops it.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from verl_like.chat.images import ImageRef
from verl_like.chat.messages import Message, Messages, ToolSchemas
from verl_like.chat.template import ChatTemplate, encode_plain_text
from verl_like.chat.turns import Turn, render_turn
from verl_like.prefix import common_prefix_length

# Texts to put before another, so that a tokenizer does not take that for a start and give it a leading space.
_ANCHORS = ("", "\n", "☃")


class MaskedTokens(NamedTuple):
    """Token ids, and a loss mask of the same length that is 1 on the assistant's tokens."""

    token_ids: list[int]
    loss_mask: list[int]


@dataclass
class _Sequence:
    """Turns that share one sequence, because each one's context is the tokens of those before it."""

    text: str
    images: Sequence[ImageRef]
    token_ids: list[int]
    loss_mask: list[int]
    stop: str  # The last token, if a tokenizer splits the text there, so that what follows can be tokenized alone.


def mask_completion(template: ChatTemplate, prompt: str, completion: str) -> MaskedTokens:
    """Tokenize plain text, without the chat template, and mask in the completion and one stop token."""
    tokenizer, stops = template.tokenizer, template.stop_tokens
    has_stop = any(stop.end() == len(completion.rstrip()) for stop in stops.pattern.finditer(completion))
    text = prompt + (completion.rstrip() if has_stop else completion)
    text.encode()  # Raises on half of a surrogate pair, which JSON can hold and the tokenizer would refuse.
    encoded = encode_plain_text(tokenizer, [text], return_offsets_mapping=tokenizer.is_fast)
    [token_ids] = encoded["input_ids"]
    if "offset_mapping" in encoded:  # A token that spans the prompt's end is trained.
        start = bisect_right(list(accumulate((end for _, end in encoded["offset_mapping"][0]), max)), len(prompt))
    else:
        start = common_prefix_length(token_ids, encode_plain_text(tokenizer, [prompt])["input_ids"][0])
    if not stops.eos_text:
        raise ValueError("the model has no EOS token, so it could never stop. Give its tokenizer an eos_token.")
    if not has_stop:
        token_ids.append(tokenizer.convert_tokens_to_ids(stops.eos_text))
    return MaskedTokens(token_ids, [0] * start + [1] * (len(token_ids) - start))


def mask_conversation(template: ChatTemplate, prompt: Messages, response: Messages, tools: ToolSchemas) -> MaskedTokens:
    """Tokenize a conversation as the template renders it whole, which is what a reward model reads.

    The mask is 1 from where it parts from the generation prompt.
    """
    template = template.with_whole_turns()
    rendered = [
        template.render(prompt, tools),
        template.render([*prompt, *response], tools, add_generation_prompt=False),
    ]
    prompt_ids, token_ids = template.encode_prompts(rendered)
    start = min(common_prefix_length(prompt_ids, token_ids), len(token_ids) - 1)
    return MaskedTokens(token_ids, [0] * start + [1] * (len(token_ids) - start))


def mask_assistant_turns(
    template: ChatTemplate, prompt: Messages, response: Messages, tools: ToolSchemas
) -> list[MaskedTokens]:
    """Mask in the assistant's turns of `response`, except those with `weight` 0, under any chat template.

    A turn starts another sequence if its context is not the sequence so far, as when the template drops the reasoning
    of earlier turns. Raises ValueError if a turn cannot be trained.
    """
    messages = [*prompt, *response]
    sequences: list[_Sequence] = []
    for index in range(len(prompt), len(messages)):
        if messages[index]["role"] == "assistant" and _is_trained(messages[index]):
            _add_turn(template, sequences, render_turn(template, messages[:index], messages[index], tools))
    return [
        MaskedTokens(template.assign_image_token_ids(each.token_ids, each.images), each.loss_mask) for each in sequences
    ]


def _is_trained(message: Message) -> bool:
    if (weight := message.get("weight", 1)) not in (0, 1):
        raise ValueError(f"the weight of an assistant's message must be the number 0 or 1, not {weight!r:.60}.")
    return bool(weight)


def _add_turn(template: ChatTemplate, sequences: list[_Sequence], turn: Turn) -> None:
    """Append a turn to the last sequence if its context continues that one, and else start a sequence."""
    last = sequences[-1] if sequences else None
    if last and last.stop and turn.context.startswith(last.text):  # Only the new text is tokenized.
        known_ids, new_text = last.token_ids[:-1], last.stop + turn.context[len(last.text) :]
    else:
        known_ids, new_text = [], turn.context
    new_ids, joint_ids = _encode(template, new_text, new_text + turn.text + turn.stop)
    stop_id = template.stop_tokens.control_ids[turn.stop]
    splits_at_stop = joint_ids[-1] == stop_id
    if splits_at_stop and joint_ids[: len(new_ids)] == new_ids:
        turn_ids = joint_ids[len(new_ids) :]
    else:
        turn_ids = [*_encode_after(template, new_text, new_ids, turn.text), stop_id]

    context_ids = known_ids + new_ids
    loss_mask = []
    if last and context_ids[: len(last.token_ids)] == last.token_ids and last.images == turn.images[: len(last.images)]:
        loss_mask = sequences.pop().loss_mask
    loss_mask += [0] * (len(context_ids) - len(loss_mask)) + [1] * len(turn_ids)
    is_canonical = joint_ids == new_ids + turn_ids  # Otherwise the next context has other tokens for the same text.
    text = turn.context + turn.text + turn.stop
    sequences.append(_Sequence(text, turn.images, context_ids + turn_ids, loss_mask, turn.stop if is_canonical else ""))


def _encode_after(template: ChatTemplate, context: str, context_ids: list[int], text: str) -> list[int]:
    """Tokenize `text` to follow `context_ids`, where one token would span the two if they were tokenized together."""
    decode = template.tokenizer.decode
    expected = decode(_encode(template, context + text)[0])
    for anchor in _ANCHORS:
        anchor_ids, token_ids = _encode(template, anchor, anchor + text)
        if decode(context_ids + token_ids[len(anchor_ids) :]) == expected:
            return token_ids[len(anchor_ids) :]
    raise ValueError(f"the tokenizer cannot write {text!r:.40} after the generation prompt of {template.name}.")


def _encode(template: ChatTemplate, *texts: str) -> list[list[int]]:
    return list(template.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"])
