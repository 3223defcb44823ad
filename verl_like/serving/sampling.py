"""What the server's completions and chat APIs share: tokenizing a prompt, and sampling as a request says."""

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import replace

from verl_like.chat.template import MAX_CHARACTERS_PER_TOKEN, encode_plain_text
from verl_like.chat.wire.types import ChatRequest
from verl_like.errors import CONTEXT_LENGTH_EXCEEDED, RequestError
from verl_like.rollout.requests import Generation, SamplingParams
from verl_like.serving.model import ServedModel
from verl_like.serving.protocol import CompletionRequest


def tokenize_prompt(model: ServedModel, text: str, *, is_plain: bool) -> list[int]:
    """Tokenize a prompt. One that clearly cannot fit is rejected first, so that huge text costs little."""
    too_long = f"A prompt of {len(text)} characters cannot fit in serve.max_length={model.max_length} tokens."
    if len(text) > MAX_CHARACTERS_PER_TOKEN * model.max_length:
        raise RequestError(too_long, code=CONTEXT_LENGTH_EXCEEDED)
    text = text.encode(errors="replace").decode()  # JSON may hold lone surrogates, which tokenizers refuse.
    if model.template.abridge(text, model.max_length) != text:
        raise RequestError(too_long, code=CONTEXT_LENGTH_EXCEEDED)
    if is_plain:
        return encode_plain_text(model.template.tokenizer, [text])["input_ids"][0]
    return model.template.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


async def sample(
    model: ServedModel,
    request: ChatRequest | CompletionRequest,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    stops: tuple[str, ...],
) -> list[Generation]:
    """Check the request, and sample `n` consecutive responses to each prompt."""
    model.check_name(request.model)
    options = {name: getattr(request, name) for name in ("temperature", "top_p", "top_k", "min_p")}
    constraint = request.constraint
    params = SamplingParams(
        max_tokens=max_tokens,
        stop_ids=model.stop_ids,
        stop=stops if constraint else model.stop_strings + stops,
        constraint=constraint,
        seed=secrets.randbits(63) if request.seed is None else request.seed,
        **{name: value for name, value in options.items() if value is not None},
    )
    if request.top_p == 0:  # The smallest nucleus is the most likely token alone.
        params = replace(params, top_p=1.0, top_k=1)
    for prompt in prompts:
        model.check_request(prompt, replace(params, max_tokens=max(max_tokens, 1)))
    await model.check_constraint(constraint)
    if max_tokens == 0:  # The request asks only for its prompts' log-probs.
        return [Generation([], [], "length", 0)] * (len(prompts) * request.n)
    return await asyncio.gather(
        *(model.generate(prompt, params.with_derived_seed(index)) for prompt in prompts for index in range(request.n))
    )
