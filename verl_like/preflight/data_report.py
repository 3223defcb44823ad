"""What `verl-like check` says of the data as the model gets it: lengths, an example, stop tokens and tool format."""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import cast

import numpy as np

from verl_like.chat.template import ChatTemplate
from verl_like.chat.tool_calls import resolve_tool_format
from verl_like.config import Config
from verl_like.data.prompts import Prompt
from verl_like.data.supervised import SupervisedExample, SupervisedSequence
from verl_like.sampling.inputs import Inputs
from verl_like.tracking.console import sanitize_line

_MAX_SEQUENCES_SHOWN = 3
_MAX_SPAN_CHARACTERS = 1200  # Of a prompt, or of one trained or untrained span. A longer one is shown by its ends.


def report_data(config: Config, inputs: Inputs) -> Iterator[str]:
    """Report the number of rows and their lengths, the first row after the chat template, and how a turn ends."""
    prompts = list(inputs.order.prompts)
    identical = f" ({inputs.num_identical_pairs} as identical pairs)" if inputs.num_identical_pairs else ""
    dropped = f"{inputs.fingerprint.num_train_rows - len(prompts)} rows dropped{identical}"
    yield f"Data: {len(prompts)} training prompts, {dropped}, {len(inputs.val_prompts)} for validation"
    if overlap := inputs.overlap:
        yield f"{'Warning' if overlap.num_trained else 'Overlap'}: {overlap}"
    if prompts and isinstance(prompts[0], SupervisedExample):
        yield from _report_examples(config, inputs.template, cast(list[SupervisedExample], prompts))
    elif prompts:
        yield from _report_prompts(config, inputs.template, prompts)
    yield from _report_template(config, inputs)


def _report_prompts(config: Config, template: ChatTemplate, prompts: list[Prompt]) -> Iterator[str]:
    lengths = [len(prompt.token_ids) for prompt in prompts]
    median, p90, p99, longest = np.percentile(lengths, [50, 90, 99, 100], method="higher")
    limit = config.data.max_prompt_length
    yield f"Prompt tokens: median {median}, 90% {p90}, 99% {p99}, longest {longest} (limit {limit})"
    yield f"The first prompt, as the model gets it ({prompts[0].row.location}):"
    yield from _quote(_shorten(template.decode(prompts[0].token_ids, special=True)))


def _report_examples(config: Config, template: ChatTemplate, examples: list[SupervisedExample]) -> Iterator[str]:
    sequences = [sequence for example in examples for sequence in example.sequences]
    lengths = [len(sequence.token_ids) for sequence in sequences]
    num_trained = sum(sum(sequence.mask) for sequence in sequences)
    yield f"Tokens: {sum(lengths)} in {len(sequences)} sequences, of which {num_trained} are trained"
    yield f"Longest: {max(lengths)} (limit {config.data.max_length})"
    first = examples[0]
    yield f"The first row, with what is trained in [[ ]] ({first.row.location}):"
    for number, sequence in enumerate(first.sequences[:_MAX_SEQUENCES_SHOWN], 1):
        if len(first.sequences) > 1:
            side = "" if config.data.kind == "completions" else ", chosen" if sequence.label else ", rejected"
            yield f"  Sequence {number} of {len(first.sequences)}{side}:"
        yield from _quote(_render_loss_mask(template, sequence))
    num_cut = sum(sequence.token_ids[-1] not in template.stop_ids for sequence in sequences)
    if num_cut and config.data.kind == "completions":
        yield f"Warning: {num_cut} sequences are cut before their stop token, and do not teach the model to stop."


def _report_template(config: Config, inputs: Inputs) -> Iterator[str]:
    template = inputs.template
    stops = (f"{template.decode([token], special=True)} ({token})" for token in sorted(inputs.stop_ids))
    yield sanitize_line(f"Stop tokens: {', '.join(stops) or 'none'}", _MAX_SPAN_CHARACTERS)
    if not inputs.stop_ids and not config.rollout.ignore_eos:
        yield "Warning: every response will run to its length limit. Set rollout.stop_token_ids."
    configured = config.rollout.multi_turn.format
    tool_format = resolve_tool_format(template, configured)
    if tool_format == configured:
        origin = "set by rollout.multi_turn.format"
    elif template.tokenizer.chat_template and template.dialect.renders_calls:
        origin = "from the chat template"
    else:
        origin = "the default, as the chat template writes no calls"
    yield f"Tool format: {tool_format} ({origin})"


def _render_loss_mask(template: ChatTemplate, sequence: SupervisedSequence) -> str:
    """Decode a sequence, with [[ ]] around each span that the loss is taken on."""
    loss_mask = bytes(sequence.prompt_length) + sequence.mask
    text = ""
    for is_trained, span in groupby(zip(sequence.token_ids, loss_mask, strict=True), itemgetter(1)):
        piece = _shorten(template.decode([token for token, _ in span], special=True))
        text += f"[[{piece}]]" if is_trained else piece
    return text


def _shorten(text: str) -> str:
    half = _MAX_SPAN_CHARACTERS // 2
    return text if len(text) <= _MAX_SPAN_CHARACTERS else f"{text[:half]} … {text[-half:]}"


def _quote(text: str) -> Iterator[str]:
    return (f"  | {sanitize_line(line, len(line))}" for line in text.split("\n"))
