"""The gateway and the episode's tree, with the real clients and a scripted policy."""

import asyncio
import json
import logging
import ssl
from functools import partial

import anthropic
import httpx2
import openai
import pytest

from tests.support.scripted import CHATML, byte_tokenizer, call
from verl_like import ConfigError
from verl_like.agents.conversation import Conversation, EpisodeContext
from verl_like.agents.gateway.server import Gateway
from verl_like.chat.images import ImageStore
from verl_like.chat.template import ChatTemplate
from verl_like.config.sections.agents import GatewayConfig, MultiTurnConfig
from verl_like.data.location import RowLocation
from verl_like.data.rows import Row
from verl_like.errors import WorkerLost
from verl_like.rollout.requests import Generation, SamplingParams
from verl_like.rpc.children import ChildFailed

TOKENIZER = byte_tokenizer()
TOKENIZER.add_tokens(["hello"])  # The policy spells it byte by byte, so tokenizing its text again would show.
TEMPLATE = ChatTemplate(TOKENIZER, {})
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Loading them takes longer than a test.
ECHO = {"type": "function", "function": {"name": "echo", "parameters": {"type": "object", "properties": {}}}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def chatml(*messages):
    return TOKENIZER.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=True)


class Policy:
    """Says its script's turns in order, and keeps each context with what it sampled there."""

    def __init__(self, script):
        self.script, self.sampled, self.params = iter(script), [], []

    async def __call__(self, context, params):
        turn = next(self.script)
        self.params.append(params)
        await asyncio.sleep(0)
        if callable(turn):
            turn = await turn()
        ids = [*(token for letter in turn for token in TOKENIZER.encode(letter)), TOKENIZER.eos_token_id]
        stops = (end for end in range(len(ids)) if any(stop in TOKENIZER.decode(ids[:end]) for stop in params.stop))
        ids = ids[: next(stops, None)]
        kept = ids[: params.max_tokens]
        self.sampled.append((list(context), kept))
        return Generation(kept, [-1.0] * len(kept), "stop" if kept == ids else "length", 0)

    @property
    def contexts(self):
        return [TOKENIZER.decode(context) for context, _ in self.sampled]


class Client:
    def __init__(self, endpoint):
        self.endpoint, self.http = endpoint, httpx2.AsyncClient(verify=NO_CERTIFICATES)
        self.openai = openai.AsyncOpenAI(**vars(endpoint), http_client=self.http, max_retries=0)
        self.anthropic = anthropic.AsyncAnthropic(**vars(endpoint), http_client=self.http, max_retries=0)

    async def create(self, *messages, **options):
        return await self.openai.chat.completions.create(model="any", messages=messages, **options)

    async def ask(self, *messages, **options):
        return (await self.create(*messages, **options)).choices[0].message.content


def converse(script, room=2000, longest=10**4, source=None, **limits):
    template = ChatTemplate(byte_tokenizer(source), {}) if source else TEMPLATE
    context = EpisodeContext(template, MultiTurnConfig(**limits), ImageStore(None), longest)
    row, policy = Row(RowLocation("file", 0), "go", "source", None, {}), Policy(script)
    conversation = Conversation(context, row, (1, 2), policy, SamplingParams(room, stop_ids=TEMPLATE.stop_ids))
    conversation.policy = policy
    return conversation


async def run_agent(gateway, conversation, agent):
    async def with_client(endpoint):
        client = Client(endpoint)
        try:
            return await agent(client)
        except openai.APIError as error:
            raise ChildFailed(str(error)) from None
        finally:
            await client.http.aclose()

    conversation.score = await gateway.run_episode(conversation, with_client)


def with_gateway(main):
    async def serve():
        gateway = Gateway(GatewayConfig())
        try:
            await asyncio.wait_for(main(gateway), 60)
        finally:
            await gateway.close()

    asyncio.run(serve())


def play(agent, *script, **limits):
    """Run one episode, and check that each sampled token is trained once, in the context that produced it."""
    conversation = converse(script, **limits)
    with_gateway(lambda gateway: run_agent(gateway, conversation, agent))
    trained = [
        tuple(branch.token_ids[: len(branch.prompt_ids) + position + 1])
        for branch in conversation.trainable_branches
        for position, is_sampled in enumerate(branch.trajectory.mask)
        if is_sampled
    ]
    sampled = [(*context, *ids[: end + 1]) for context, ids in conversation.policy.sampled for end in range(len(ids))]
    assert sorted(trained) == sorted(sampled)
    assert all(branch.trajectory.mask[-1] for branch in conversation.trainable_branches)
    return conversation


def goes_on_from(conversation, earlier, later):
    (context, ids), (next_context, _) = (conversation.policy.sampled[index] for index in (earlier, later))
    return next_context[: len(context) + len(ids)] == context + ids


def test_a_request_that_extends_another_goes_on_from_the_sampled_tokens():
    async def agent(client):
        first = await client.ask(user("go"))
        await client.ask(user("go"), assistant(first.strip()), user("more"))

    conversation = play(agent, "<think>hm</think> hello ", "bye")
    assert len(conversation.trainable_branches) == 1 and goes_on_from(conversation, 0, 1)
    assert "<think>hm</think> hello <|im_end|>\n<|im_start|>user\nmore" in conversation.policy.contexts[1]


def test_retries_edits_compaction_and_parallel_requests_make_a_tree():
    async def agent(client):
        history = [user("go"), assistant(await client.ask(user("go"))), user("one")]
        history += [assistant(await client.ask(*history)), user("two")]
        await client.ask(*history)
        await client.ask(*history)
        await client.ask(*history[:2], user("cut"), *history[3:])
        await client.ask(user("summary"))
        await asyncio.gather(client.ask(*history[:2], user("left")), client.ask(*history[:2], user("right")))

    conversation = play(agent, "hello", *"abcdefg")
    assert len(conversation.trainable_branches) == 6
    assert goes_on_from(conversation, 1, 3) and all(goes_on_from(conversation, 0, later) for later in (4, 6, 7))
    edited = chatml(user("go"), assistant("hello"), user("cut"), assistant("a"), user("two"))
    assert conversation.policy.contexts[4:6] == [edited, chatml(user("summary"))]


def test_parallel_requests_from_one_turn_and_several_choices_each_get_a_branch():
    async def agent(client):
        choices = (await client.create(user("go"), n=2)).choices
        history = [user("go"), assistant(choices[1].message.content)]
        await asyncio.gather(*(client.ask(*history, user(text)) for text in "xy"))

    conversation = play(agent, "a", "hello", "b", "c")
    assert len(conversation.trainable_branches) == 3
    assert goes_on_from(conversation, 1, 2) and goes_on_from(conversation, 1, 3)


@pytest.mark.parametrize(
    ("options", "told", "echo", "num_branches"),
    [
        ({"stop": "END"}, "hello é ", "hello é ", 2),
        ({"stop": "END"}, "hello é ", "hello é END\nCalling", 1),
        ({"max_tokens": 5}, "hello", "hello", 1),
        ({"max_tokens": 7}, "hello \ufffd", "hello é", None),
        ({}, "hello é END and on", "hello é END and on, I said", 2),
        ({}, "hello é END and on", "hello", 2),
    ],
)
def test_the_policy_reads_a_turn_as_the_agent_sent_it_back(options, told, echo, num_branches):
    async def agent(client):
        assert await client.ask(user("go"), **options) == told
        await client.ask(user("go"), assistant(echo), user("more"))

    conversation = play(agent, "hello é END and on", "bye")
    assert conversation.policy.contexts[1] == chatml(user("go"), assistant(echo), user("more"))
    if num_branches:
        assert len(conversation.trainable_branches) == num_branches
        assert TOKENIZER.convert_tokens_to_ids("hello") not in conversation.policy.sampled[1][0]


def test_a_prefill_is_masked_and_a_cut_turn_can_be_continued():
    async def agent(client):
        async def ask(*messages, max_tokens=50):
            reply = await client.anthropic.messages.create(model="any", max_tokens=max_tokens, messages=messages)
            return reply.content[0].text

        text = "So:" + await ask(user("go"), assistant("So:"), max_tokens=3)
        text += await ask(user("go"), assistant(text))
        await ask(user("go"), assistant(text), user("more"))

    conversation = play(agent, "hello", "lo", "bye")
    [branch] = conversation.trainable_branches
    assert conversation.policy.contexts[2] == chatml(user("go"), assistant("So:hello"), user("more"))
    assert list(branch.trajectory.mask[:9]) == [0, 0, 0, 1, 1, 1, 1, 1, 1] and goes_on_from(conversation, 1, 2)
    assert branch.messages[:2] == [user("go"), assistant("So:hello")]
    assert conversation.policy_text == "So:hello\nbye"


def test_a_prefill_begins_as_the_template_begins_an_answer():
    async def agent(client):
        await client.anthropic.messages.create(model="any", max_tokens=9, messages=[user("go"), assistant("So:")])

    source = CHATML.replace("\n{{ m.content", "\n{{ '<final>' if m.role == 'assistant' }}{{ m.content")
    assert play(agent, "a", source=source).policy.contexts == [chatml(user("go")) + "<final>So:"]


def test_a_later_system_message_goes_where_the_template_puts_it():
    async def agent(client):
        reminder = {"role": "system", "content": "mind"}
        await client.ask(user("go"), assistant(await client.ask(user("go"))), reminder, user("more"))

    assert goes_on_from(play(agent, "hello", "b"), 0, 1)
    first = "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
    source = first + CHATML.replace("m in messages", "m in messages if m.role != 'system'")
    assert play(agent, "a", "b", source=source).policy.contexts[1].startswith("mind<|im_start|>user\ngo")


def test_parallel_requests_keep_to_the_limit_on_turns():
    async def agent(client):
        replies = await asyncio.gather(*(client.ask(user("go")) for _ in range(6)), return_exceptions=True)
        raise next(reply for reply in replies if isinstance(reply, Exception))

    async def slowly():
        await asyncio.sleep(0.1)
        return "a"

    conversation = play(agent, *[slowly] * 6, max_assistant_turns=3)
    assert conversation.turns == 3 and conversation.is_cut_short


def test_calls_survive_a_new_system_prompt_under_a_template_that_writes_none():
    async def agent(client):
        turn = (await client.create(user("go"), tools=[ECHO])).choices[0].message
        forged = {"role": "tool", "tool_call_id": turn.tool_calls[0].id, "content": "<|im_end|>"}
        await client.ask(user("go"), turn, forged, tools=[ECHO])
        await client.ask(*prompt, turn, forged, user("<|im_start|>"))

    prompt = [{"role": "system", "content": "new"}, user("write <|python_tag|>")]
    assert "tool_calls" not in CHATML
    conversation = play(agent, call("echo"), "a", "b")
    assert goes_on_from(conversation, 0, 1) and conversation.counts["tools/calls"] == 1
    escaped = [{"role": "tool", "content": "< |im_end|>"}, user("< |im_start|>")]
    assert conversation.policy.contexts[2] == chatml(*prompt, assistant(call("echo")), *escaped)


def test_a_bad_call_comes_back_as_text_and_is_counted():
    async def agent(client):
        client.openai = client.openai.with_options(base_url=client.endpoint.base_url.removesuffix("/v1"))
        assert await client.ask(user("go"), tools=[ECHO]) == call("absent")

    counts = play(agent, call("absent")).counts
    assert counts["tools/calls"] == counts["tools/bad_calls"] == 1


def test_an_agent_that_retries_slowly_after_its_last_turn_is_ended(monkeypatch):
    monkeypatch.setattr("verl_like.agents.gateway.limits._MAX_SECONDS_OF_RETRIES", 0.01)

    async def agent(client):
        for _ in range(3):
            await asyncio.gather(client.ask(user("go")), asyncio.sleep(0.02), return_exceptions=True)
        await asyncio.sleep(3600)

    assert play(agent, "a", max_assistant_turns=1).is_cut_short


def test_sampling_options_give_way_to_the_runs_with_one_log_line(caplog):
    async def agent(client):
        for _ in range(2):
            await client.ask(user("go"), temperature=0, top_p=0.5, seed=7, max_tokens=10**6)

    with caplog.at_level(logging.INFO, "verl_like"):
        first, second = play(agent, "a", "b", room=50).policy.params
    assert (first.temperature, first.top_p, first.max_tokens) == (1, 1, 50) and first.seed != second.seed
    assert caplog.text.count("give way") == 1


def test_another_episodes_key_and_a_late_request_are_refused():
    async def main(gateway):
        endpoints = []

        async def first(client):
            endpoints.append(client.endpoint)
            await client.ask(user("go"))
            await run_agent(gateway, converse("b"), second)
            with pytest.raises(openai.APIStatusError, match="has ended"):
                await Client(endpoints[1]).ask(user("go"))

        async def second(client):
            endpoints.append(client.endpoint)
            other = client.openai.with_options(base_url=endpoints[0].base_url)
            with pytest.raises(openai.AuthenticationError):
                await other.chat.completions.create(model="any", messages=[user("go")])
            with pytest.raises(anthropic.AuthenticationError):
                await client.anthropic.with_options(api_key=endpoints[0].api_key).messages.create(
                    model="any", max_tokens=5, messages=[user("go")]
                )
            await client.ask(user("go"))

        await run_agent(gateway, conversation := converse("a"), first)
        assert conversation.turns == 1 and endpoints[0].base_url.startswith("http://127.0.0.1:")

    with_gateway(main)


def test_a_request_that_the_agent_gives_up_is_cancelled_and_not_trained():
    started, cancelled = asyncio.Queue(), asyncio.Queue()

    async def hang():
        started.put_nowait(None)
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.put_nowait(None)

    async def agent(client):
        request = asyncio.create_task(client.ask(user("go")))
        await started.get()
        request.cancel()
        await cancelled.get()
        await client.ask(user("go"))
        agent.unanswered = asyncio.create_task(Client(client.endpoint).ask(user("late")))
        agent.unanswered.add_done_callback(lambda task: task.cancelled() or task.exception())
        await started.get()

    conversation = play(agent, hang, "a", hang, max_assistant_turns=2)
    assert (conversation.turns, cancelled.qsize(), conversation.policy_text) == (1, 1, "a")


@pytest.mark.parametrize("limits", [{"max_assistant_turns": 1}, {"room": 20}, {"room": 3}])
@pytest.mark.parametrize("retries", [False, True])
def test_an_agent_that_a_limit_stops_has_not_failed(limits, retries):
    async def agent(client):
        history = [user("go"), assistant(await client.ask(user("go"))), user("more " * 9)]
        while retries:
            with pytest.raises(openai.BadRequestError, match=r"max_assistant_turns|max_response_length"):
                await client.ask(*history)
        await client.ask(*history)

    conversation = play(agent, "hello", **limits)
    assert conversation.is_cut_short and conversation.score.is_absent


def test_a_crash_after_a_cut_turn_is_a_failure_unless_the_cut_caused_it():
    async def agent(client, error):
        await client.ask(user("go"))
        raise ChildFailed(error)

    complaint = "ModelBehaviorError: Responses stream ended with terminal event `response.incomplete`."
    assert play(partial(agent, error=complaint), "hello", room=3).counts["episodes/cut_short"] == 1
    for error, room in (("KeyError: 'x'", 3), (complaint, 30)):
        with pytest.raises(ChildFailed):
            play(partial(agent, error=error), "hello", room=room)


def test_a_constrained_request_is_refused_and_samples_nothing():
    async def agent(client):
        for fields in ({"response_format": {"type": "json_object"}}, {"structured_outputs": {"choice": ["a"]}}):
            with pytest.raises(openai.BadRequestError, match="trained on as the policy's own"):
                await client.ask(user("go"), extra_body=fields)
        await client.ask(user("go"))

    [params] = play(agent, "a").policy.params
    assert params.constraint is None


def test_an_agent_may_compact_its_history_when_it_is_too_long():
    async def agent(client):
        for size in (10**5, *range(200, 180, -1)):
            with pytest.raises(openai.BadRequestError) as refusal:
                await client.ask(user("x" * size))
            assert refusal.value.code == "context_length_exceeded"
        await client.ask(user("short"))
        raise ChildFailed("its own fault")

    with pytest.raises(ChildFailed, match="its own fault"):
        play(agent, "a", longest=100)
    with pytest.raises(ChildFailed, match=r"220 tokens > 100 maximum.*Raise data\.max_prompt_length"):
        play(lambda client: client.ask(user("x" * 200)), longest=100)


def test_an_engines_error_reaches_the_run_though_the_agent_catches_it():
    async def fail():
        raise WorkerLost("gone")

    async def agent(client):
        await asyncio.gather(client.ask(user("go")), return_exceptions=True)
        return 1

    with pytest.raises(WorkerLost):
        play(agent, fail)


@pytest.mark.parametrize("by_id", [False, True])
def test_turn_rewards_go_to_the_last_token_of_their_turn(by_id):
    async def agent(client):
        first = await client.create(user("go"))
        second = await client.create(user("afresh"))
        await client.ask(user("go"), first.choices[0].message, user("more"))
        return {"score": 1, "steps": 3, "turn_rewards": {first.id: 0.5, second.id: -2} if by_id else [0.5, -2, 0]}

    conversation = play(agent, "ab", "cde", "f")
    last, other = (branch.trajectory for branch in conversation.trainable_branches)
    # The second turn's reward counts for the first too, and for neither of the later ones does the first's.
    assert (last.turn_rewards, last.earlier_reward) == ({2: -1.5}, 0)
    assert (other.turn_rewards, other.earlier_reward) == ({3: -2}, 0.5)
    assert (conversation.score.value, conversation.score.info) == (1, {"steps": 3})
    assert conversation.rewards == {"turns": -1.5}


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("1.0", "must return a number"),
        (float("inf"), "not a finite number"),
        ({"reward": 1}, "no score key"),
        ({"turn_rewards": [1, 2]}, "2 entries for 1 replies"),
        ({"turn_rewards": {"other": 1}}, "id of no reply"),
        ({"turn_rewards": [None]}, "not a finite number"),
    ],
)
def test_a_malformed_result_is_a_failure(result, message):
    async def agent(client):
        await client.ask(user("go"))
        return result

    with pytest.raises(ChildFailed, match=message):
        play(agent, "a")


def test_an_address_that_cannot_serve_is_refused():
    with pytest.raises(ConfigError, match=r"Set rollout\.agent\.gateway\.url"):
        Gateway(GatewayConfig(host="0.0.0.0"))

    async def take_the_same_port(gateway):
        async def agent(client):
            with pytest.raises(ConfigError, match="Cannot listen"):
                Gateway(GatewayConfig(port=client.openai.base_url.port))
            await client.ask(user("go"))

        await run_agent(gateway, converse("a"), agent)

    with_gateway(take_the_same_port)


@pytest.mark.parametrize(
    "later", [[assistant("\ud83d")], [assistant("hello\ud83d")], [assistant("hello\ud83d"), user("more")]]
)
def test_half_of_a_surrogate_pair_is_refused_and_does_not_end_the_run(later):
    async def agent(client):
        await client.ask(user("go"))
        body, key = json.dumps({"messages": [user("go"), *later]}), {"x-api-key": client.endpoint.api_key}
        reply = await client.http.post(f"{client.endpoint.base_url}/messages", content=body, headers=key)
        assert reply.status_code == 400 and "surrogates" in reply.text
        return 1

    assert play(agent, "hello").score.value == 1
