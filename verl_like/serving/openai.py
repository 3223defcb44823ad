"""OpenAI's completions and chat completions APIs, on top of a model that takes and returns token ids."""

import asyncio
import inspect
import json
import secrets
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from verl_like.chat.dialect import REASONING_FIELDS, get_reasoning
from verl_like.chat.messages import normalize_message
from verl_like.chat.template import ChatTemplate, encode_plain_text
from verl_like.chat.tool_calls import TurnParser, get_turn_parser
from verl_like.errors import ConfigError
from verl_like.rollout.requests import Generation, SamplingParams
from verl_like.serving.model import ServedModel
from verl_like.serving.protocol import ChatCompletionRequest, CompletionRequest, OpenAIRequest, RequestError
from verl_like.serving.token_bytes import get_token_bytes

Json = dict[str, Any]
_TopToken = tuple[int, float] | None  # The most likely token at a position, with its log-prob, if that is known.

_MAX_CHARACTERS_PER_TOKEN = 64  # Longer text is rejected before it is tokenized.


async def create_completion(model: ServedModel, request: CompletionRequest) -> Json:
    """Serve `/v1/completions`, with `n` consecutive choices for each prompt."""
    raw_prompts = _list_prompts(request)
    with model.admit(len(raw_prompts) * request.n):
        prompts = [
            _tokenize(model, prompt, is_plain=True) if isinstance(prompt, str) else prompt for prompt in raw_prompts
        ]
        responses = await _sample(model, request, prompts, request.max_tokens)
        scores_prompts = request.echo and request.logprobs is not None
        prompt_log_probs = [[None, *await model.score(prompt)] if scores_prompts else [] for prompt in prompts]
        choices = []
        for index, (generation, text) in enumerate(responses):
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
    return _build_reply(model, "text_completion", choices, prompts)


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


async def create_chat_completion(model: ServedModel, request: ChatCompletionRequest) -> Json:
    """Serve `/v1/chat/completions`."""
    tools = request.tools if request.tool_choice == "auto" else []
    template = _configure_template(model, request)
    prompt_ids = _build_chat_prompt(model, template, request, tools)
    parser = get_turn_parser(template, model.tool_call_format)
    if tools:
        try:
            parser.check()
        except ConfigError as error:
            raise RequestError(str(error)) from None
    max_tokens = request.max_completion_tokens or request.max_tokens or max(model.max_length - len(prompt_ids), 1)
    with model.admit(request.n):
        responses = await _sample(model, request, [prompt_ids], max_tokens)
    choices = []
    for index, (generation, _) in enumerate(responses):
        message = _build_assistant_message(model, parser, generation, tools, _list_stop_strings(request))
        finish_reason: str = generation.finish_reason
        if "tool_calls" in message:
            if not request.parallel_tool_calls:
                message["tool_calls"] = message["tool_calls"][:1]
            if finish_reason == "stop":
                finish_reason = "tool_calls"
        choices.append(
            {
                "index": index,
                "message": message,
                "logprobs": _build_chat_logprobs(model, generation) if request.logprobs else None,
                "token_ids": generation.token_ids,
                "finish_reason": finish_reason,
            }
        )
    return _build_reply(model, "chat.completion", choices, [prompt_ids])


def _build_chat_prompt(
    model: ServedModel, template: ChatTemplate, request: ChatCompletionRequest, tools: list[Json]
) -> list[int]:
    """Apply the chat template to the request's messages, and tokenize the result."""
    try:
        messages = [normalize_message(message, f"messages[{index}]") for index, message in enumerate(request.messages)]
        if any("images" in message for message in messages):
            raise ValueError("the server reads text alone.")
        try:
            text = template.render(messages, tools)[0]
        except ValueError:  # gpt-oss writes reasoning, text and a call in one turn, which its template then refuses.
            text = template.render(list(map(_merge_reasoning, messages)), tools)[0]
        return _tokenize(model, text, is_plain=False)
    except ValueError as error:
        raise RequestError(f"Cannot read the messages: {error}") from None


def _merge_reasoning(message: Json) -> Json:
    """Move the reasoning of a message that has both calls and text into its text."""
    if not (message.get("tool_calls") and message["content"] and (reasoning := get_reasoning(message))):
        return message
    others = {name: value for name, value in message.items() if name not in REASONING_FIELDS}
    return others | {"content": f"{reasoning}\n{message['content']}"}


def _configure_template(model: ServedModel, request: ChatCompletionRequest) -> ChatTemplate:
    """Return the chat template with the request's variables. A request cannot replace the template or its inputs."""
    parameters = inspect.signature(model.template.tokenizer.apply_chat_template).parameters
    reserved = {*parameters, "messages", "conversations"} - {"add_generation_prompt", "continue_final_message"}
    if forbidden := reserved & request.chat_template_kwargs.keys():
        raise RequestError(f"chat_template_kwargs cannot set {min(forbidden)}.")
    options = {"reasoning_effort": request.reasoning_effort} if request.reasoning_effort else {}
    return model.template.with_options(options | request.chat_template_kwargs)


def _build_assistant_message(
    model: ServedModel, parser: TurnParser, generation: Generation, tools: list[Json], stops: list[str]
) -> Json:
    """Build the message of a response. It has `tool_calls` only if every call in it is valid and names a known tool."""
    schemas = {
        function["name"]: tool
        for tool in tools
        if isinstance(function := tool.get("function"), dict) and "name" in function
    }
    token_ids = generation.token_ids
    if token_ids[-1] in model.stop_ids:
        token_ids = token_ids[:-1]
    turn = parser.parse(token_ids, is_cut_short=generation.finish_reason == "length")
    message: Json = {"role": "assistant", "content": turn.text[: _find_stop_string(turn.text, stops)[0]]}
    if turn.reasoning:
        message["reasoning_content"] = turn.reasoning
    if not turn.calls or any(call.error or call.name not in schemas for call in turn.calls):
        return message
    calls = [
        {
            "index": index,
            "id": parser.assign_id(call, secrets.randbits(32)),
            "type": "function",
            "function": {"name": call.name, "arguments": json.dumps(call.coerce_arguments(schemas[call.name]))},
        }
        for index, call in enumerate(turn.calls)
    ]
    return message | {"content": turn.content or None, "tool_calls": calls}


def _build_chat_logprobs(model: ServedModel, generation: Generation) -> Json:
    content = []
    for token_id, log_prob in zip(generation.token_ids, generation.log_probs, strict=True):
        token = _decode_token(model, token_id)
        token_bytes = get_token_bytes(model.template.tokenizer, token_id, token)
        content.append({"token": token, "logprob": log_prob, "bytes": list(token_bytes), "top_logprobs": []})
    return {"content": content}


def format_stream_events(reply: Json, request: OpenAIRequest) -> Iterator[str]:
    """Yield a finished reply as server-sent events. Each choice comes whole, in one event."""
    header = {name: value for name, value in reply.items() if name not in ("choices", "usage")}
    if isinstance(request, ChatCompletionRequest):
        header["object"] += ".chunk"
    for choice in reply["choices"]:
        chunk = {"delta" if name == "message" else name: value for name, value in choice.items()}
        yield f"data: {json.dumps(header | {'choices': [chunk]})}\n\n"
    if request.stream_options.get("include_usage"):
        yield f"data: {json.dumps(header | {'choices': [], 'usage': reply['usage']})}\n\n"
    yield "data: [DONE]\n\n"


def _tokenize(model: ServedModel, text: str, *, is_plain: bool) -> list[int]:
    """Tokenize a prompt. One that clearly cannot fit is rejected first, so that huge text costs little."""
    too_long = f"A prompt of {len(text)} characters cannot fit in serve.max_length={model.max_length} tokens."
    if len(text) > _MAX_CHARACTERS_PER_TOKEN * model.max_length:
        raise RequestError(too_long)
    text = text.encode(errors="replace").decode()  # JSON may hold lone surrogates, which tokenizers refuse.
    if model.template.abridge(text, model.max_length) != text:
        raise RequestError(too_long)
    if is_plain:
        return encode_plain_text(model.template.tokenizer, [text])["input_ids"][0]
    return model.template.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _decode_token(model: ServedModel, token_id: int) -> str:
    return model.template.decode([token_id], special=True)


async def _sample(
    model: ServedModel, request: OpenAIRequest, prompts: Sequence[Sequence[int]], max_tokens: int
) -> list[tuple[Generation, str]]:
    """Check the request, and sample `n` responses to each prompt. Each comes with its text, up to any stop string."""
    model.check_name(request.model)
    params = SamplingParams(
        max_tokens=max_tokens,
        temperature=request.temperature,
        top_p=request.top_p,
        top_k=request.top_k,
        stop_ids=model.stop_ids,
        seed=secrets.randbits(63) if request.seed is None else request.seed,
    )
    if request.top_p == 0:  # The smallest nucleus is the most likely token alone.
        params = replace(params, top_p=1.0, top_k=1)
    for prompt in prompts:
        model.check_request(prompt, replace(params, max_tokens=max(max_tokens, 1)))
    if max_tokens == 0:  # The request asks only for its prompts' log-probs.
        return [(Generation([], [], "length", 0), "")] * (len(prompts) * request.n)
    generations = await asyncio.gather(
        *(model.generate(prompt, params.with_derived_seed(index)) for prompt in prompts for index in range(request.n))
    )
    return [_truncate_at_stop_string(model, generation, _list_stop_strings(request)) for generation in generations]


def _list_stop_strings(request: OpenAIRequest) -> list[str]:
    return [request.stop] if isinstance(request.stop, str) else request.stop


def _find_stop_string(text: str, stops: list[str]) -> tuple[int, str]:
    """Return the first stop string in a text with its position, or else the text's length and no string."""
    return min(((text.index(stop), stop) for stop in stops if stop and stop in text), default=(len(text), ""))


def _truncate_at_stop_string(model: ServedModel, generation: Generation, stops: list[str]) -> tuple[Generation, str]:
    """Decode a response, and cut it at the first stop string. Engines see no text, so they run on past one.

    The text ends before the stop string, and the tokens with the one that completes it.
    """
    token_ids = generation.token_ids[:-1] if generation.finish_reason == "stop" else generation.token_ids
    text = model.template.decode(token_ids)
    position, stop = _find_stop_string(text, stops)
    if not stop:
        return generation, text
    num_tokens = bisect_left(
        range(len(token_ids)), True, key=lambda end: stop in model.template.decode(token_ids[:end])
    )
    truncated = replace(
        generation, token_ids=token_ids[:num_tokens], log_probs=generation.log_probs[:num_tokens], finish_reason="stop"
    )
    return truncated, text[:position]


def _build_reply(model: ServedModel, object_type: str, choices: list[Json], prompts: Sequence[Sequence[int]]) -> Json:
    prompt_tokens = sum(map(len, prompts))
    completion_tokens = sum(len(choice["token_ids"]) for choice in choices)
    return {
        "id": secrets.token_hex(16),
        "object": object_type,
        "created": int(time.time()),
        "model": model.name,
        "choices": choices,
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        },
    }
