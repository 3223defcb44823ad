"""A reply that a real client sends back decodes to the message that was sampled, under every API."""

import asyncio

import pytest

from tests.chat.wire.conftest import KEY
from tests.support.matrices import more
from verl_like.chat.wire.history import build_assistant_message as turn
from verl_like.chat.wire.history import build_call

SYSTEM, QUESTION = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Look it up."}
PARAMETERS = {"type": "object", "properties": {"text": {"type": "string"}}}
FUNCTION = {"name": "find", "description": "Finds.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]

# One conversation, in which a turn that makes no call is followed directly by the next.
TURNS = [
    turn(""),
    turn(" \n"),
    turn("", calls=[build_call("c0", "find", {})]),
    turn(
        "Two at once: é\u2028\n",
        "Hmm.\n",
        [build_call("c1", "find", {"text": 'a "b"\n', "n": [1, 2.5, None]}), build_call("c2", "find", {"text": "é"})],
    ),
    turn("", "Only thoughts."),
    turn(" So 4. ", "3?"),
]


def converse(backend, ask, items, build_results, between=()):
    """Play `TURNS` through `ask(items) -> the items that the client keeps`, and check what the backend then sees.

    The messages `between` follow each turn and the results of its calls.
    """
    expected = [SYSTEM, QUESTION]
    for message in TURNS:
        backend.say(message)
        ids = [call["id"] for call in message.get("tool_calls", ())]
        items = [*items, *ask(items), *build_results(ids), *between]
        expected += [
            message,
            *({"role": "tool", "content": each, "tool_call_id": each, "name": "find"} for each in ids),
        ]
        expected += between
    ask([*items, QUESTION])
    assert backend.requests[-1].messages == [*expected, QUESTION]
    assert backend.requests[-1].tools == TOOLS


def as_litellm_keeps_it(message):
    fields = message.model_dump()
    extras = {"provider_specific_fields": {"refusal": None}, "thinking_blocks": [], "name": "an agent"}
    return fields | extras | {"tool_calls": fields["tool_calls"] or []}


def as_parts(message):
    fields = message.model_dump(exclude_none=True)
    thinking = {"type": "thinking", "thinking": fields.pop("reasoning_content", "")}
    return fields | {"content": [thinking, {"type": "text", "text": message.content or ""}]}


CHAT_FORMS = {
    "object": lambda message: message,
    "dump": lambda message: message.model_dump(),
    "litellm": as_litellm_keeps_it,
    "parts": as_parts,
}


@pytest.mark.parametrize(("form", "stream"), [*((form, False) for form in CHAT_FORMS), ("dump", True)])
def test_chat_completions(backend, openai_client, form, stream):
    def ask(messages):
        request = {
            "model": "any",
            "messages": messages,
            "tools": [{**TOOLS[0], "function": FUNCTION | {"strict": True}}],
        }
        if stream:
            with openai_client.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
                completion = events.get_final_completion()
        else:
            completion = openai_client.chat.completions.create(**request)
        assert (completion.usage.prompt_tokens, completion.usage.total_tokens) == (7, 10)
        return [CHAT_FORMS[form](completion.choices[0].message)]

    def build_results(ids):
        return [{"role": "tool", "tool_call_id": each, "content": each} for each in ids]

    converse(backend, ask, [SYSTEM, QUESTION], build_results)


def build_outputs(ids):
    return [{"type": "function_call_output", "call_id": each, "output": each} for each in ids]


RESPONSE_REQUEST = {"model": "any", "instructions": SYSTEM["content"], "tools": [{"type": "function", **FUNCTION}]}
RESPONSE_FORMS = {
    "object": lambda item: item,
    "dump": lambda item: item.model_dump(),
    "reference": lambda item: {"type": "item_reference", "id": item.id},
}


@pytest.mark.parametrize(("form", "stream"), [*((form, False) for form in RESPONSE_FORMS), ("dump", True)])
def test_responses(backend, openai_client, form, stream):
    def ask(items):
        if not stream:
            return map(RESPONSE_FORMS[form], openai_client.responses.create(input=items, **RESPONSE_REQUEST).output)
        with openai_client.responses.stream(input=items, **RESPONSE_REQUEST) as reader:
            events, response = list(reader), reader.get_final_response()
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == response.output_text
        arguments = [event.snapshot for event in events if event.type == "response.function_call_arguments.delta"]
        assert arguments == [item.arguments for item in response.output if item.type == "function_call"]
        return [event.item.model_dump() for event in events if event.type == "response.output_item.done"]

    converse(backend, ask, [QUESTION], build_outputs)


def test_responses_by_previous_response_id(backend, openai_client):
    previous, num_sent = None, 0

    def ask(items):
        nonlocal previous, num_sent
        request = {"input": items[num_sent:], "previous_response_id": previous}
        previous, num_sent = openai_client.responses.create(**request, **RESPONSE_REQUEST).id, len(items)
        return []

    converse(backend, ask, [QUESTION], build_outputs)
    openai_client.responses.create(model="any", input="More.", previous_response_id=previous)
    assert backend.requests[-1].messages[0] == QUESTION  # The instructions do not carry over.


def test_the_items_of_a_turn_are_gathered_without_their_ids_or_between_outputs(backend, openai_client):
    backend.say(TURNS[3])
    items = [item.model_dump() for item in openai_client.responses.create(model="any", input="Go.").output]
    first, second = build_outputs(["c1", "c2"])
    for sent in ([*(item | {"id": None} for item in items), first, second], [*items[:3], first, items[3], second]):
        openai_client.responses.create(model="any", input=[QUESTION, *sent])
        assert backend.requests[-1].messages[1] == TURNS[3]
        assert [message["tool_call_id"] for message in backend.requests[-1].messages[2:]] == ["c1", "c2"]

    anonymous = [item | {"id": None} for item in items]
    openai_client.responses.create(model="any", input=[*anonymous[:2], *anonymous[:3], first, anonymous[3], second])
    turns = [message for message in backend.requests[-1].messages if message["role"] == "assistant"]
    assert [len(message.get("tool_calls", ())) for message in turns] == [0, 1, 1]


@pytest.mark.parametrize("api", [more("OpenAIResponsesModel"), more("OpenAIChatCompletionsModel")])
def test_the_agents_sdk_streams_a_run_and_continues_it(backend, api):
    agents, openai = pytest.importorskip("agents"), pytest.importorskip("openai")
    turns = [TURNS[2], TURNS[3], TURNS[5]]
    if api == "OpenAIChatCompletionsModel":  # Under this API it sends no reasoning back.
        turns = [turn(each["content"], calls=each.get("tool_calls", ())) for each in turns]
    for message in turns:
        backend.say(message)

    @agents.function_tool(strict_mode=False)
    def find(text: str = "", n: list | None = None) -> str:
        return "Found."

    async def run():
        async with openai.AsyncOpenAI(base_url=backend.url, api_key=KEY) as client:
            agent = agents.Agent(name="a", model=getattr(agents, api)("any", client), tools=[find])
            config = agents.RunConfig(tracing_disabled=True)
            result = agents.Runner.run_streamed(agent, "Go.", run_config=config)
            async for _ in result.stream_events():
                pass
            await agents.Runner.run(agent, [*result.to_input_list(), QUESTION], run_config=config)

    asyncio.run(run())
    assert [message for message in backend.requests[-1].messages if message["role"] == "assistant"] == turns


ANTHROPIC_FORMS = {
    "object": lambda block: block,
    "dump": lambda block: block.model_dump() | {"cache_control": {"type": "ephemeral"}},
}


@pytest.mark.parametrize(("form", "stream"), [("object", False), ("dump", False), ("dump", True)])
def test_anthropic_messages(backend, anthropic_client, form, stream):
    def ask(messages):
        tools = [{"name": "find", "description": "Finds.", "input_schema": PARAMETERS}]
        request = {"model": "any", "max_tokens": 9, "system": SYSTEM["content"], "messages": messages, "tools": tools}
        if stream:
            with anthropic_client.messages.stream(**request) as events:
                reply = events.get_final_message()
        else:
            reply = anthropic_client.messages.create(**request)
        assert (reply.usage.input_tokens, reply.usage.output_tokens) == (7, 3)
        assert reply.stop_reason == ("tool_use" if reply.content[-1].type == "tool_use" else "end_turn")
        return [{"role": "assistant", "content": list(map(ANTHROPIC_FORMS[form], reply.content))}]

    def build_results(ids):
        blocks = [
            {"type": "tool_result", "tool_use_id": each, "content": [{"type": "text", "text": each}]} for each in ids
        ]
        return [{"role": "user", "content": blocks}] if blocks else []

    converse(backend, ask, [QUESTION], build_results, between=[QUESTION])  # This API joins consecutive turns.
