"""OpenAI's completions and chat, over token ids."""

import asyncio
import inspect
import json
import secrets
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from typing import Any

from verl_like.chat.messages import normalize_message
from verl_like.chat.template import ChatTemplate
from verl_like.chat.tool_calls import parse_tool_calls, strip_tool_calls
from verl_like.rollout.requests import Generation, SamplingParams
from verl_like.serving.messages import Chat, Completion, OpenAIRequest, Refusal
from verl_like.serving.model import ServedModel
from verl_like.serving.token_bytes import token_bytes

Json = dict[str, Any]

_MOST_CHARACTERS_A_TOKEN = 64  # Longer text is refused before it is tokenised.


async def complete(model: ServedModel, request: Completion) -> Json:
    given: Any = request.prompt
    given = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
    choices, decode = list[Json](), model.template.decode
    with model.admitting(len(given) * request.n):
        prompts = [_tokenized(model, each, is_plain=True) if isinstance(each, str) else each for each in given]
        answers = await _sample(model, request, prompts, request.max_tokens)
        scores_prompts = request.echo and request.logprobs is not None
        scored = [[None, *await model.score(prompt)] if scores_prompts else [] for prompt in prompts]
        wholes = [[*prompts[index // request.n], *answer.token_ids] for index, (answer, _) in enumerate(answers)]
        ranked = [await _likeliest(model, whole) if request.logprobs else [None] * len(whole) for whole in wholes]
    for index, (answer, text) in enumerate(answers):
        echoed, logprobs = prompts[index // request.n] if request.echo else [], None
        if request.logprobs is not None:
            shown, values = [*echoed, *answer.token_ids], [*scored[index // request.n], *answer.log_probs]
            logprobs = _completion_logprobs(model, shown, values, ranked[index][len(wholes[index]) - len(shown) :])
        choice = {"index": index, "text": decode(echoed) + text, "logprobs": logprobs, "token_ids": answer.token_ids}
        choices.append(choice | {"finish_reason": answer.finish_reason})
    return _reply(model, "text_completion", choices, prompts, answers)


async def _likeliest(model: ServedModel, token_ids: list[int]) -> Sequence[tuple[int, float] | None]:
    """In each place. An engine needs room for one more token, so the last place of a full sequence has none."""
    found = [None, *await model.score_top1(token_ids[: model.max_length - 1])]
    return found + [None] * (len(token_ids) - len(found))


def _completion_logprobs(
    model: ServedModel, token_ids: list[int], values: list[Any], likeliest: Sequence[tuple[int, float] | None]
) -> Json:
    """Each place's `top_logprobs` has the likeliest token, if that was asked for, and the one that is there."""
    tokens, tops = [model.template.decode([token], special=True) for token in token_ids], list[Json | None]()
    for token, value, top in zip(tokens, values, likeliest, strict=True):
        best = {model.template.decode([top[0]], special=True): top[1]} if top else {}
        tops.append(None if value is None else best | {token: value})
    offsets = list(accumulate(map(len, tokens), initial=0))[:-1]
    return {"tokens": tokens, "token_logprobs": values, "top_logprobs": tops, "text_offset": offsets}


async def chat(model: ServedModel, request: Chat) -> Json:
    tools, choices = request.tools if request.tool_choice == "auto" else [], list[Json]()
    try:
        messages = [
            _with_parsed_calls(normalize_message(each, f"messages[{at}]")) for at, each in enumerate(request.messages)
        ]
        if any("images" in message for message in messages):
            raise ValueError("the server reads text alone.")
        prompt = _tokenized(model, _template(model, request).render(messages, tools)[0], is_plain=False)
    except ValueError as error:
        raise Refusal(f"Cannot read the messages: {error}") from None
    length = request.max_completion_tokens or request.max_tokens or max(model.max_length - len(prompt), 1)
    with model.admitting(request.n):
        answers = await _sample(model, request, [prompt], length)
    for index, (answer, text) in enumerate(answers):
        message, logprobs = _message(model, answer, text, tools), None
        if "tool_calls" in message and not request.parallel_tool_calls:
            message["tool_calls"] = message["tool_calls"][:1]
        if request.logprobs:
            tokenizer, tokens = (
                model.template.tokenizer,
                [model.template.decode([token], special=True) for token in answer.token_ids],
            )
            content = [
                {
                    "token": token,
                    "logprob": value,
                    "bytes": list(token_bytes(tokenizer, id_, token)),
                    "top_logprobs": [],
                }
                for id_, token, value in zip(answer.token_ids, tokens, answer.log_probs, strict=True)
            ]
            logprobs = {"content": content}
        reason = "tool_calls" if "tool_calls" in message and answer.finish_reason == "stop" else answer.finish_reason
        choice = {"index": index, "message": message, "logprobs": logprobs, "token_ids": answer.token_ids}
        choices.append(choice | {"finish_reason": reason})
    return _reply(model, "chat.completion", choices, [prompt], answers)


def _template(model: ServedModel, request: Chat) -> ChatTemplate:
    """A request may set the template's variables, and nothing else: not the template, nor what it is given."""
    effort = {"reasoning_effort": request.reasoning_effort} if request.reasoning_effort else {}
    reserved = {
        *inspect.signature(model.template.tokenizer.apply_chat_template).parameters,
        "messages",
        "conversations",
    }
    if (
        refused := (reserved - {"add_generation_prompt", "continue_final_message"})
        & request.chat_template_kwargs.keys()
    ):
        raise Refusal(f"chat_template_kwargs cannot set {min(refused)}.")
    return model.template.with_options(effort | request.chat_template_kwargs)


def events(reply: Json, request: OpenAIRequest) -> Iterator[str]:
    """For a client that asks for a stream. Each answer comes whole, in one event."""
    head = {name: value for name, value in reply.items() if name not in ("choices", "usage")}
    head["object"] += ".chunk" * isinstance(request, Chat)
    for choice in reply["choices"]:
        renamed = {"delta" if name == "message" else name: value for name, value in choice.items()}
        yield f"data: {json.dumps(head | {'choices': [renamed]})}\n\n"
    if request.stream_options.get("include_usage"):
        yield f"data: {json.dumps(head | {'choices': [], 'usage': reply['usage']})}\n\n"
    yield "data: [DONE]\n\n"


def _tokenized(model: ServedModel, text: str, is_plain: bool) -> list[int]:
    if len(text) > _MOST_CHARACTERS_A_TOKEN * model.max_length:
        raise Refusal(f"A prompt of {len(text)} characters cannot fit in serve.max_length={model.max_length} tokens.")
    text = text.encode(errors="replace").decode()
    if model.template.abridge(text, model.max_length) != text:
        raise Refusal(f"A prompt of {len(text)} characters cannot fit in serve.max_length={model.max_length} tokens.")
    return model.template.tokenizer(text, add_special_tokens=is_plain, verbose=False)["input_ids"]


async def _sample(
    model: ServedModel, request: OpenAIRequest, prompts: Sequence[Sequence[int]], length: int
) -> list[tuple[Generation, str]]:
    model.check_name(request.model)
    seed = secrets.randbits(63) if request.seed is None else request.seed
    top_p, top_k = (request.top_p, request.top_k) if request.top_p else (1.0, 1)  # No mass leaves the likeliest token.
    params = SamplingParams(length, request.temperature, top_p, top_k, model.stop_ids, seed)
    for prompt in prompts:
        model.check(prompt, replace(params, max_tokens=max(length, 1)))
    if not length:  # It asks only for its prompts' log-probs.
        return [(Generation([], [], "length", 0), "")] * (len(prompts) * request.n)
    samples = (
        model.generate(prompt, params.with_derived_seed(number)) for prompt in prompts for number in range(request.n)
    )
    stops = list(filter(None, [request.stop] if isinstance(request.stop, str) else request.stop))
    return [_cut(model, answer, stops) for answer in await asyncio.gather(*samples)]


def _cut(model: ServedModel, answer: Generation, stops: list[str]) -> tuple[Generation, str]:
    """Engines see no text, so they run on past a stop string."""
    said = answer.token_ids[:-1] if answer.finish_reason == "stop" else answer.token_ids
    text = model.template.decode(said)
    if not (found := [(text.index(stop), stop) for stop in stops if stop in text]):
        return answer, text
    at, stop = min(found)
    count = bisect_left(range(len(said)), True, key=lambda count: stop in model.template.decode(said[:count]))
    return replace(answer, token_ids=said[:count], log_probs=answer.log_probs[:count], finish_reason="stop"), text[:at]


def _with_parsed_calls(message: Json) -> Json:
    """Clients send a call's arguments as JSON text, and templates want the object."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        for call in message["tool_calls"]:
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message


def _message(model: ServedModel, answer: Generation, text: str, tools: list[Json]) -> Json:
    schemas = {
        each["name"]: tool for tool in tools if isinstance(each := tool.get("function"), dict) and "name" in each
    }
    said = answer.token_ids[:-1] if answer.token_ids[-1] in model.stop_ids else answer.token_ids
    written = model.template.decode(said, special=True)  # A call's tags may be special tokens.
    calls = parse_tool_calls(written, model.call_format) if tools else []
    if not calls or any(call.error or call.name not in schemas for call in calls):
        return {"role": "assistant", "content": text}
    functions = [
        {"name": call.name, "arguments": json.dumps(call.coerce_arguments(schemas[call.name]))} for call in calls
    ]
    return {
        "role": "assistant",
        "content": strip_tool_calls(written, model.call_format) or None,
        "tool_calls": [
            {"index": index, "id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
            for index, function in enumerate(functions)
        ],
    }


def _reply(
    model: ServedModel,
    kind: str,
    choices: list[Json],
    prompts: Sequence[Sequence[int]],
    answers: list[tuple[Generation, str]],
) -> Json:
    read, written = sum(map(len, prompts)), sum(len(answer.token_ids) for answer, _ in answers)
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    head = {"id": secrets.token_hex(16), "object": kind, "created": int(time.time()), "model": model.name}
    return head | {"choices": choices, "usage": usage}
