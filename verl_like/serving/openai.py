"""OpenAI's completions and chat, over token ids."""

import asyncio
import json
import secrets
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from verl_like.agents.episode import Generation, SamplingParams
from verl_like.agents.tools.calls import parse_calls, without_calls
from verl_like.data.rows import message_of
from verl_like.serving.messages import Chat, Completion, OpenAIRequest, Refusal
from verl_like.serving.model import ServedModel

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
    for index, (answer, text) in enumerate(answers):
        echoed, logprobs = prompts[index // request.n] if request.echo else [], None
        if request.logprobs is not None:
            tokens = [decode([token], special=True) for token in (*echoed, *answer.token_ids)]
            logprobs = {"tokens": tokens, "token_logprobs": [*scored[index // request.n], *answer.log_probs]}
        choice = {"index": index, "text": decode(echoed) + text, "logprobs": logprobs, "token_ids": answer.token_ids}
        choices.append(choice | {"finish_reason": answer.finish_reason})
    return _reply(model, "text_completion", choices, prompts, answers)


async def chat(model: ServedModel, request: Chat) -> Json:
    tools, choices = request.tools if request.tool_choice == "auto" else [], list[Json]()
    try:
        messages = [_with_parsed_calls(message_of(each, f"messages[{at}]")) for at, each in enumerate(request.messages)]
        if any("images" in message for message in messages):
            raise ValueError("the server reads text alone.")
        prompt = _tokenized(model, model.template.render(messages, tools)[0], is_plain=False)
    except ValueError as error:
        raise Refusal(f"Cannot read the messages: {error}") from None
    length = request.max_completion_tokens or request.max_tokens or max(model.max_length - len(prompt), 1)
    with model.admitting(request.n):
        answers = await _sample(model, request, [prompt], length)
    for index, (answer, text) in enumerate(answers):
        message, logprobs = _message(model, answer, text, tools), None
        if request.logprobs:
            tokens = [model.template.decode([token], special=True) for token in answer.token_ids]
            content = [
                {"token": token, "logprob": value, "bytes": list(token.encode()), "top_logprobs": []}
                for token, value in zip(tokens, answer.log_probs, strict=True)
            ]
            logprobs = {"content": content}
        reason = "tool_calls" if "tool_calls" in message and answer.finish_reason == "stop" else answer.finish_reason
        choice = {"index": index, "message": message, "logprobs": logprobs, "token_ids": answer.token_ids}
        choices.append(choice | {"finish_reason": reason})
    return _reply(model, "chat.completion", choices, [prompt], answers)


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
    return model.template.tokenizer(text, add_special_tokens=is_plain, verbose=False)["input_ids"]


async def _sample(
    model: ServedModel, request: OpenAIRequest, prompts: Sequence[Sequence[int]], length: int
) -> list[tuple[Generation, str]]:
    if request.model not in (None, model.name):
        raise Refusal(f"The model here is {model.name}, and not {request.model!r:.100}.", 404)
    seed = secrets.randbits(63) if request.seed is None else request.seed
    params = SamplingParams(length, request.temperature, request.top_p, request.top_k, model.stop_ids, seed)
    for prompt in prompts:
        model.check(prompt, params)
    samples = (model.generate(prompt, params.seeded(number)) for prompt in prompts for number in range(request.n))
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
    with suppress(ValueError, TypeError, KeyError):
        for call in message["tool_calls"]:
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message


def _message(model: ServedModel, answer: Generation, text: str, tools: list[Json]) -> Json:
    schemas = {
        each["name"]: tool for tool in tools if isinstance(each := tool.get("function"), dict) and "name" in each
    }
    said = answer.token_ids[:-1] if answer.token_ids[-1] in model.stop_ids else answer.token_ids
    written = model.template.decode(said, special=True)  # A call's tags may be special tokens.
    calls = parse_calls(written, model.call_format) if tools else []
    if not calls or any(call.fault or call.name not in schemas for call in calls):
        return {"role": "assistant", "content": text}
    functions = [{"name": call.name, "arguments": json.dumps(call.typed(schemas[call.name]))} for call in calls]
    return {
        "role": "assistant",
        "content": without_calls(written, model.call_format) or None,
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
