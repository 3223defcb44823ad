"""OpenAI's completions API, on top of a model that takes and returns token ids."""

import secrets
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from verl_like.chat.stop_strings import find_stop_string
from verl_like.chat.wire.chat_completions import build_completion
from verl_like.chat.wire.fields import Json, list_stop_strings
from verl_like.rollout.requests import Generation
from verl_like.serving.model import ServedModel
from verl_like.serving.protocol import CompletionRequest
from verl_like.serving.sampling import sample, tokenize_prompt

_TopToken = tuple[int, float] | None  # The most likely token at a position, with its log-prob, if that is known.


async def create_completion(model: ServedModel, request: CompletionRequest) -> Json:
    """Serve `/v1/completions`, with `n` consecutive choices for each prompt."""
    raw_prompts = _list_prompts(request)
    with model.admit(len(raw_prompts) * request.n):
        prompts = [
            tokenize_prompt(model, prompt, is_plain=True) if isinstance(prompt, str) else prompt
            for prompt in raw_prompts
        ]
        stops = list_stop_strings(request.stop)
        generations = await sample(model, request, prompts, request.max_tokens, stops)
        scores_prompts = request.echo and request.logprobs is not None
        prompt_log_probs = [[None, *await model.score(prompt)] if scores_prompts else [] for prompt in prompts]
        choices = []
        for index, generation in enumerate(generations):
            text = _decode_response(model, list(generation.token_ids), stops)
            prompt_ids = prompts[index // request.n]
            logprobs = None
            if request.logprobs is not None:
                logprobs = await _compute_completion_logprobs(
                    model, request, prompt_ids, generation, prompt_log_probs=prompt_log_probs[index // request.n]
                )
            choices.append(
                {
                    "index": index,
                    "text": model.template.decode_prompt(prompt_ids) + text if request.echo else text,
                    "logprobs": logprobs,
                    "token_ids": generation.token_ids,
                    "finish_reason": generation.finish_reason,
                }
            )
    return build_completion(
        "text_completion", choices, id=secrets.token_hex(16), model=model.name, prompt_tokens=sum(map(len, prompts))
    )


def _decode_response(model: ServedModel, token_ids: list[int], stops: Sequence[str]) -> str:
    """Decode a response, up to its stop token or the first stop string."""
    text = model.template.decode(token_ids[:-1] if token_ids and token_ids[-1] in model.stop_ids else token_ids)
    return text[: match.start] if (match := find_stop_string(text, stops)) else text


def _list_prompts(request: CompletionRequest) -> list[Any]:
    """Return the request's prompts, each as text or as token ids. It may have one or a list of them."""
    prompt: Any = request.prompt
    is_single = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    return [prompt] if is_single else list(prompt)


async def _compute_completion_logprobs(
    model: ServedModel,
    request: CompletionRequest,
    prompt_ids: list[int],
    generation: Generation,
    *,
    prompt_log_probs: Sequence[float | None],
) -> Json:
    """Build a completion's `logprobs`, which cover the prompt too if it is echoed.

    Each position's `top_logprobs` has the token that is there and, with `logprobs=1`, the most likely one.
    """
    token_ids = [*prompt_ids, *generation.token_ids]
    top_tokens = await _score_top_tokens(model, token_ids) if request.logprobs else [None] * len(token_ids)
    start = 0 if request.echo else len(prompt_ids)
    tokens = [_decode_token(model, token_id) for token_id in token_ids[start:]]
    log_probs = [*prompt_log_probs, *generation.log_probs]
    top_logprobs: list[Json | None] = []
    for token, log_prob, top in zip(tokens, log_probs, top_tokens[start:], strict=True):
        most_likely = {_decode_token(model, top[0]): top[1]} if top else {}
        top_logprobs.append(None if log_prob is None else most_likely | {token: log_prob})
    offsets = list(accumulate(map(len, tokens), initial=0))[:-1]
    return {"tokens": tokens, "token_logprobs": log_probs, "top_logprobs": top_logprobs, "text_offset": offsets}


async def _score_top_tokens(model: ServedModel, token_ids: list[int]) -> Sequence[_TopToken]:
    """Return the most likely token at each position but the first.

    An engine needs room for one more token, so the last position of a sequence of the maximum length has none either.
    """
    top_tokens = [None, *await model.score_top1(token_ids[: model.max_length - 1])]
    return top_tokens + [None] * (len(token_ids) - len(top_tokens))


def _decode_token(model: ServedModel, token_id: int) -> str:
    return model.template.decode([token_id], special=True)
