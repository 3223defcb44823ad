"""What the three APIs read from a request, what they ignore and refuse, and how they report errors."""

import httpx2
import pytest

from tests.chat.wire.conftest import KEY, MAX_BODY_BYTES
from verl_like.chat.wire.response_store import ResponseStore
from verl_like.chat.wire.types import ChatRequest
from verl_like.errors import CONTEXT_LENGTH_EXCEEDED, EngineLost, RequestError

CHAT, RESPONSES, MESSAGES = "chat/completions", "responses", "messages"
QUESTION = [{"role": "user", "content": "Hi."}]
ANSWER = {"role": "assistant", "content": "So 4."}
IMAGE = "data:image/png;base64,AA=="


@pytest.fixture(scope="module")
def post(served):
    with httpx2.Client(base_url=served.url, headers={"Authorization": f"Bearer {KEY}"}) as client:

        def send(route, **fields):
            return client.post(route, json={"input" if route == RESPONSES else "messages": QUESTION} | fields)

        yield send


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def test_the_apis_give_equal_requests(backend, post):
    shared, text = {"model": "m", "temperature": 0.5, "top_p": 0.9, "min_p": 0.1}, {"type": "text", "text": "See "}
    function, parameters = {"name": "f"}, {"type": "object"}
    post(
        CHAT,
        messages=[{"role": "system", "content": "S"}, *user(text, {"type": "image_url", "image_url": {"url": IMAGE}})],
        max_completion_tokens=5,
        stop="x",
        tools=[{"type": "function", "function": function | {"parameters": parameters, "description": None}}],
        tool_choice="required",
        parallel_tool_calls=False,
        **shared,
    )
    post(
        RESPONSES,
        instructions="S",
        input=user(text | {"type": "input_text"}, {"type": "input_image", "image_url": IMAGE, "detail": "auto"}),
        max_output_tokens=5,
        stop=["x", ""],
        tools=[{"type": "function", "parameters": parameters, "strict": True, **function}],
        tool_choice="required",
        parallel_tool_calls=False,
        **shared,
    )
    post(
        MESSAGES,
        system=[text | {"text": "x-anthropic-billing-header: cch=1;"}, text | {"text": "S"}],
        messages=user(text, {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}),
        max_tokens=5,
        stop_sequences=["x"],
        tools=[{"input_schema": parameters, "cache_control": {"type": "ephemeral"}, **function}],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        **shared,
    )
    expected = ChatRequest(
        messages=[{"role": "system", "content": "S"}, {"role": "user", "content": "See <image>", "images": [IMAGE]}],
        tools=[{"type": "function", "function": function | {"parameters": parameters}}],
        max_tokens=5,
        stop=("x",),
        requires_tool_call=True,
        parallel_tool_calls=False,
        **shared,
    )
    assert backend.requests == [expected] * 3


def test_harmless_fields_change_nothing(backend, post):
    neutral = {"frequency_penalty": 0.0, "logit_bias": {}, "metadata": {"user_id": "a"}, "seed": None}
    post(CHAT, **neutral, store=True, modalities=["text"], response_format={"type": "text"}, return_token_ids=True)
    post(CHAT, tools=[{"function": {"name": "f"}}], tool_choice="none", verbosity="low")
    codex = {"include": ["reasoning.encrypted_content"], "store": False, "client_metadata": {}, "prompt_cache_key": "k"}
    post(RESPONSES, **neutral, **codex, truncation="disabled", text={"verbosity": "low"}, reasoning={"summary": "auto"})
    claude_code = {"thinking": {"type": "adaptive"}, "context_management": {"edits": []}, "betas": ["b"]}
    post(f"{MESSAGES}?beta=true", **neutral, **claude_code, output_config={"effort": "high"})
    assert backend.requests == [ChatRequest(messages=QUESTION, tools=[])] * 4


def test_tool_replies_with_no_id_answer_the_calls_in_order(backend, post):
    calls = [
        {"id": "1", "function": {"name": "f", "arguments": ""}},
        {"function": {"name": "g", "arguments": {"a": 1}}},
    ]
    replies = [{"role": "tool", "content": {"sum": 4}}, {"role": "function", "content": "b"}]
    post(CHAT, messages=[*QUESTION, {"role": "assistant", "tool_calls": calls}, *replies])
    assert backend.requests[0].messages[2:] == [
        {"role": "tool", "content": '{"sum": 4}', "name": "f", "tool_call_id": "1"},
        {"role": "tool", "content": "b", "name": "g"},
    ]


def test_anthropics_prefill_and_text_beside_results(backend, post):
    post(MESSAGES, messages=[*QUESTION, ANSWER])
    post(MESSAGES, messages=[*QUESTION, ANSWER | {"content": ""}])
    post(MESSAGES, messages=user({"type": "tool_result", "tool_use_id": "gone"}, {"type": "text", "text": "Hi."}))
    prefill, empty, mixed = backend.requests
    assert (prefill.messages[-1], prefill.template_options) == (ANSWER, {"continue_final_message": True})
    assert (empty.messages, empty.template_options) == (QUESTION, {})
    assert mixed.messages == [{"role": "tool", "content": "", "tool_call_id": "gone"}, *QUESTION]


def test_anthropics_prefill_and_its_continuation_are_one_turn(backend, post):
    blocks = [{"type": "text", "text": " Sure?"}, {"type": "tool_use", "id": "1", "name": "f", "input": {}}]
    post(MESSAGES, messages=[*QUESTION, ANSWER, ANSWER | {"content": blocks}, *QUESTION])
    _, turn, _ = backend.requests[0].messages
    assert (turn["content"], [call["id"] for call in turn["tool_calls"]]) == ("So 4. Sure?", ["1"])


BAD_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}
REFUSALS = [
    (CHAT, {"tool_choice": {"type": "function", "function": {"name": "f"}}}, "set tool_choice to auto"),
    (CHAT, {"response_format": {"type": "structural_tag"}}, "response_format, of the type structural_tag"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema must be an object"),
    (CHAT, {"structured_outputs": {"grammar": "root ::= 'a'"}}, "structured_outputs.grammar is not supported"),
    (CHAT, {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "may have only one of"),
    (CHAT, {"structured_outputs": {"choice": [1]}}, "structured_outputs.choice: The list of choices cannot"),
    (CHAT, {"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}, "only one of"),
    (CHAT, {"guided_json": {}}, "Use structured_outputs"),
    (CHAT, {"min_p": 1.5}, "min_p"),
    (CHAT, {"logit_bias": {"1": 5}}, "logit_bias is not supported"),
    (CHAT, {"presence_penalty": 0.1}, "presence_penalty is not supported"),
    (CHAT, {"modalities": ["audio"]}, "modalities is not supported"),
    (CHAT, {"temperatur": 1}, "temperatur: This server does not know"),
    (CHAT, {"stop": "a" * 2000}, "A stop string may have"),
    (CHAT, {"tools": [{"type": "custom"}]}, "tools[0], of the type custom"),
    (CHAT, {"messages": user({"type": "input_audio"})}, "messages[0].content[0], of the type input_audio"),
    (CHAT, {"messages": user({"type": "image_url", "image_url": {"url": "cat.png"}})}, "an image by reference"),
    (CHAT, {"messages": [{"content": "a"}]}, "messages[0].role must be text"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content must be text"),
    (CHAT, {"messages": [BAD_CALL]}, "messages[0].tool_calls[0].function.arguments is not valid JSON"),
    (RESPONSES, {"tool_choice": {"type": "function", "name": "f"}}, "set tool_choice to auto"),
    (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format.schema must be an object"),
    (RESPONSES, {"background": True}, "background is not supported"),
    (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0], of the type web_search"),
    (RESPONSES, {"input": user({"type": "input_file"})}, "input[0].content[0], of the type input_file"),
    (RESPONSES, {"input": user({"type": "input_image", "file_id": "f"})}, "an image by reference"),
    (RESPONSES, {"input": [{"type": "computer_call"}]}, "input[0], of the type computer_call"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "No item has the id 'x'"),
    (RESPONSES, {"input": []}, "at least one item"),
    (RESPONSES, {"previous_response_id": "x"}, "'x' not found"),
    (MESSAGES, {"tool_choice": {"type": "tool", "name": "f"}}, "set tool_choice to auto"),
    (MESSAGES, {"output_config": {"format": {"type": "json_schema"}}}, "output_config.format.schema must be an object"),
    (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0], of the type bash_20250124"),
    (MESSAGES, {"messages": user({"type": "tool_result"}, {"type": "document"})}, "content[1], of the type document"),
    (MESSAGES, {"messages": user({"type": "image", "source": {"type": "url", "url": "a"}})}, "an image by reference"),
    (MESSAGES, {"messages": [{"role": "tool", "content": "a"}]}, "role must be user, assistant or system"),
]


def test_what_cannot_be_served_is_refused_by_name(backend, post):
    for route, fields, cause in REFUSALS:
        response = post(route, **fields)
        assert (response.status_code, response.headers.get("x-should-retry")) == (400, "false"), cause
        assert cause in response.json()["error"]["message"]
        assert ("type" in response.json()) == (route == MESSAGES)
    assert post(CHAT, user="a" * MAX_BODY_BYTES).status_code == 413
    assert not backend.requests


def test_errors_reach_each_client_in_its_own_form(backend, openai_client, anthropic_client):
    import anthropic
    import openai

    request = {"model": "any", "messages": QUESTION, "max_tokens": 1}
    backend.script += [RequestError("9 tokens > 8 maximum", code=CONTEXT_LENGTH_EXCEEDED)] * 2
    with pytest.raises(openai.BadRequestError, match="longer than the model's context length") as refusal:
        openai_client.chat.completions.create(**request, stream=True)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 9 tokens > 8 maximum") as refusal:
        anthropic_client.messages.create(**request)
    anthropic.types.ErrorResponse.model_validate(refusal.value.body | {"request_id": None})

    backend.script.append(RequestError("The episode is over.", 409))  # The client retries this status unless told.
    with pytest.raises(openai.ConflictError):
        openai_client.chat.completions.create(**request)
    with pytest.raises(anthropic.AuthenticationError):
        anthropic_client.with_options(api_key="another").messages.create(**request)
    assert len(backend.requests) == 3


def test_a_lost_engine_is_worth_a_retry(backend, post):
    backend.script.append(EngineLost("The engine died."))
    response = post(MESSAGES)
    assert (response.status_code, response.json()["error"]["type"]) == (503, "api_error")
    assert "x-should-retry" not in response.headers


def test_each_api_says_why_a_turn_ended(backend, openai_client, anthropic_client):
    for _ in range(3):
        backend.say(ANSWER, "length")
    backend.say(ANSWER, stop_string="\n")
    choices = openai_client.chat.completions.create(model="any", messages=QUESTION).choices
    *_, last = openai_client.responses.create(model="any", input="Hi.", stream=True)
    assert (choices[0].finish_reason, last.type) == ("length", "response.incomplete")
    assert last.response.incomplete_details.reason == "max_output_tokens"
    for expected in (("max_tokens", None), ("stop_sequence", "\n")):
        with anthropic_client.messages.stream(model="any", messages=QUESTION, max_tokens=1) as events:
            message = events.get_final_message()
        assert (message.stop_reason, message.stop_sequence) == expected


def test_several_choices_and_log_probs(backend, openai_client):
    chunks = openai_client.chat.completions.create(model="any", messages=QUESTION, n=2, stream=True)
    assert [choice.index for chunk in chunks for choice in chunk.choices] == [0, 1]
    logprobs = [{"token": "a", "logprob": -0.5, "bytes": [97], "top_logprobs": []}]
    backend.say(ANSWER, logprobs=logprobs)
    request = {"model": "any", "input": "Hi.", "include": ["message.output_text.logprobs"]}
    with openai_client.responses.stream(**request) as events:
        assert events.get_final_response().output[0].content[0].logprobs[0].logprob == -0.5
    assert [request.logprobs for request in backend.requests] == [False, True]


def test_anthropics_client_works_with_and_without_v1_and_both_list_the_model(backend, openai_client, anthropic_client):
    assert [model.id for model in openai_client.models.list()] == ["policy"]
    for client in (anthropic_client, anthropic_client.with_options(base_url=backend.url.removesuffix("/v1"))):
        assert client.messages.count_tokens(model="any", messages=QUESTION).input_tokens == len("Hi.")
        assert client.beta.messages.create(model="any", messages=QUESTION, max_tokens=1).content[0].text == "Done."
        assert [model.id for model in client.models.list()] == [client.models.retrieve("any").id] == ["policy"]


def test_a_response_is_kept_unless_store_is_false(backend, post):
    for store, status in ((True, 200), (False, 400)):
        previous = post(RESPONSES, store=store).json()["id"]
        assert post(RESPONSES, previous_response_id=previous).status_code == status


def test_a_bounded_store_drops_the_oldest_and_shares_common_history():
    store = ResponseStore(max_bytes=150)
    for name in "abc":
        store.add(name, [dict(QUESTION[0]), {"id": name}] * (2 if name == "c" else 1))
    assert store.get("c")[0] is store.get("b")[0] and store.get("c")[1] == {"id": "c"}
    with pytest.raises(RequestError, match="'a' not found"):
        store.get("a")
