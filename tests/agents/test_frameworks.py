"""Real clients and agent frameworks, trained through the gateway, against plain Transformers.

Three records of a run must agree: what each client sent, what the engine sampled, and what the actor was trained on.
"""

import json
import re
from collections import Counter, defaultdict
from importlib.util import find_spec
from itertools import compress
from pathlib import Path

import pytest
import torch
import transformers

from tests.support import engines, oracle, programs
from tests.support.chat_policy import save_chat_policy
from tests.support.runs import KEEP_GRADIENT, row, write_lines
from tests.support.scripted import call
from verl_like.fleet.base import Fleet

pytestmark = pytest.mark.cluster

GROUP_SIZE = 4
SDK_AGENTS = ["sdk responses", "sdk responses, streamed", "sdk chat", "sdk chat, streamed"]
AGENTS = {
    **dict.fromkeys(programs.CLIENT_AGENTS, "clients"),
    **dict.fromkeys(SDK_AGENTS, "agents_sdk"),
    **dict.fromkeys(["CodeAgent", "ToolCallingAgent"], "smolagents_agent"),
}
APPENDING_AGENTS = [agent for agent in AGENTS if agent.startswith(("chat", "responses", "anthropic"))]
# Roughly how often the policy samples each token. Much of its text would get other ids if it were tokenized again.
FREQUENCIES = {
    "<|im_end|>": 3,
    **dict.fromkeys(["a", "b", "ab", "Ġ"], 1),  # Ġ is the byte of a space.
    **dict.fromkeys(["Ã", "©"], 0.3),  # The two bytes of é.
    call("echo", input="cat"): 4,
    call("ask_helper", input="why"): 2,
    call("transfer_to_helper"): 2,
    call("final_answer", answer="yes"): 0.2,
    "<tool_call>{</tool_call>": 0.2,
    "<code>print(echo('ox'))</code>": 1,
    "<code>print(echo('hen'))</code> so": 1,  # A stop string ends inside this one.
}


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    """The path of a model that samples the tokens of FREQUENCIES."""
    for library in ("openai", "anthropic", "agents", "smolagents"):
        if not find_spec(library):
            pytest.skip(f"needs {library}")
    prompts = Path(find_spec("smolagents").origin).with_name("prompts").glob("*.yaml")
    lines = {line.strip() for file in prompts for line in re.split(r"\n|{{.*?}}|{%.*?%}", file.read_text())}
    long_lines = sorted(line for line in lines if len(line) > 5)  # Byte by byte, its prompts have 9,000 tokens.
    return save_chat_policy(tmp_path_factory.mktemp("policy"), FREQUENCIES, long_lines)


@pytest.fixture
def sampled(monkeypatch):
    """The context and the response of every request that reaches an engine, as token ids."""
    requests, generate = [], Fleet.generate

    async def record(self, gate, generate_once, prompt_ids, params):
        generation = await generate(self, gate, generate_once, prompt_ids, params)
        requests.append((list(prompt_ids), list(generation.token_ids)))
        return generation

    monkeypatch.setattr(Fleet, "generate", record)
    return requests


def train(run, *settings):
    """Train on one group of each agent a step. Returns the episodes' transcripts."""
    (transcripts := run.directory.with_name("transcripts")).mkdir()
    about = {"transcripts": str(transcripts)}
    rows = [
        row("go", agent_name=program, reward_model={"ground_truth": agent}, extra_info=about)
        for agent, program in AGENTS.items()
    ]
    run.train(
        *(f"+rollout.agent.programs.{name}={programs.__file__}:{name}" for name in dict.fromkeys(AGENTS.values())),
        f"data.train_files={write_lines(run.directory.with_name('agents.jsonl'), rows)}",
        f"data.train_batch_size={len(rows)}",
        "data.max_prompt_length=4000",
        "data.max_response_length=4000",
        f"rollout.n={GROUP_SIZE}",
        "reward.custom_reward_function.path=null",
        "actor.optim.lr=3e-4",
        *KEEP_GRADIENT,
        *settings,
    )
    return [json.loads(file.read_text()) for file in transcripts.iterdir()]


def to_text(content):
    """Write the content of a message of any of the three APIs as the template does."""
    if not isinstance(content, list):
        return content or ""
    return "".join(
        call(part["name"], **part["input"]) if part["type"] == "tool_use" else part["text"] for part in content
    )


def list_messages(body):
    """Yield the role and the text of each message of a request. This shares no code with the gateway."""
    if names := [tool.get("function", tool)["name"] for tool in body.get("tools", ())]:
        yield "tools", " ".join(names)
    if system := body.get("system") or body.get("instructions"):
        yield "system", system
    for item in body.get("messages") or body["input"]:
        content = item.get("content")
        if item.get("type") == "function_call":
            yield "assistant", call(item["name"], **json.loads(item["arguments"]))
        elif item.get("type") == "function_call_output":
            yield "tool", item["output"]
        elif isinstance(content, list) and content and content[0]["type"] == "tool_result":
            yield from (("tool", part["content"]) for part in content)
        else:
            functions = [each["function"] for each in item.get("tool_calls") or ()]
            calls = (call(each["name"], **json.loads(each["arguments"])) for each in functions)
            yield item["role"], to_text(content) + "".join(calls)


def normalize(messages):
    """Drop what the APIs cannot carry: where in a turn its calls stand, and whitespace at the ends of its text."""
    joined = []
    for role, text in messages:
        if joined and role == "assistant" == joined[-1][0]:  # In the Responses API, each call is an item.
            text = joined.pop()[1] + text
        joined.append((role, text))
    calls = re.compile(r"<tool_call>\n.*?\n</tool_call>")
    return tuple(
        (role, calls.sub("", text).strip(), *calls.findall(text)) if role == "assistant" else (role, text)
        for role, text in joined
    )


def assert_contexts_are_what_was_sent(episodes, sampled, tokenizer):
    sent = Counter(normalize(list_messages(each["body"])) for episode in episodes for each in episode["requests"])
    read = Counter()
    for context, _ in sampled:
        text = tokenizer.decode(context)
        assert re.fullmatch(r"(<\|im_start\|>\w+\n((?!<\|im_).)*<\|im_end\|>\n)+<\|im_start\|>assistant\n", text, re.S)
        read[normalize(re.findall(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", text, re.S))] += 1
    assert read - sent == sent - read == Counter()


def assert_each_token_is_trained_once_in_its_context(samples, sampled):
    def count(sequences):
        """Count the tokens that are not masked, each with all the tokens before it."""
        return Counter(
            (*prompt, *response[: position + 1])
            for prompt, response, mask in sequences
            for position in compress(range(len(response)), mask)
        )

    trained = count((each["prompt_ids"], each["response_ids"], each["response_mask"]) for each in samples)
    assert trained == count((context, response, [1] * len(response)) for context, response in sampled)


def assert_has_the_plain_gradient(run, step):
    """Recompute a step of GRPO. Returns the importance weights of its tokens."""
    model = oracle.load(run.role(step - 1) / "huggingface" if step > 1 else run.model)
    samples, scores, terms, weights = run.samples(step), defaultdict(list), [], []
    for sample in samples:
        if not sample["branch"]:
            scores[sample["group"]].append(sample["score"])
    assert list(map(len, scores.values())) == [GROUP_SIZE] * len(AGENTS)
    for sample in samples:
        group, mask = torch.tensor(scores[sample["group"]]), torch.tensor(sample["response_mask"], dtype=torch.bool)
        advantage = (sample["score"] - group.mean()) / (group.std() + 1e-6)
        log_probs = oracle.log_probs(model, sample["prompt_ids"], sample["response_ids"])[mask]
        weights.append((log_probs.detach() - torch.tensor(sample["rollout_log_probs"])[mask]).exp())
        terms.append(-advantage * weights[-1].clamp(max=2) * log_probs)
        assert advantage != 0
    expected = oracle.gradient(model, oracle.aggregate(terms, "token-mean"))
    oracle.assert_same_gradient(oracle.saved_gradient(run.role(step), expected), expected)
    return torch.cat(weights)


def assert_agents_did_what_they_are_there_for(episodes, samples, tokenizer):
    seen = defaultdict(set)
    for episode in episodes:
        for request in episode["requests"]:
            seen[episode["agent"]].add(normalize(list_messages(request["body"])))
        first = episode["requests"][0]
        assert first["body"].get("stream", False) == ("streamed" in episode["agent"])
        assert first["path"].endswith("/responses") == ("responses" in episode["agent"])
    for agent in AGENTS.keys() - {"rewriting", "retrying"}:
        assert any("heard " in message[1] for history in seen[agent] for message in history), f"{agent} ran no tool"
    for api in ("sdk responses", "sdk chat"):
        histories = seen[api] | seen[f"{api}, streamed"]
        asked_of_helper = {history[2][1] for history in histories if history[1] == ("system", "You help.")}
        assert asked_of_helper == {"go", "why"}, f"{api} lacks a handoff, or a call of the other agent"

    rows = Counter(sample["gts"] for sample in samples)
    assert {rows[agent] for agent in APPENDING_AGENTS} == {GROUP_SIZE}
    assert min(rows["rewriting"], rows["retrying"], rows["delegating"]) >= 3 * GROUP_SIZE
    responses = [sample["response_ids"] for sample in samples]
    assert sum(tokenizer.encode(tokenizer.decode(ids)) != ids for ids in responses) > 10


@pytest.mark.parametrize("case", [engines.case(name, more=name != "hf") for name in ("hf", *engines.REAL)])
def test_every_client_and_framework_has_the_gradient_of_plain_transformers(run, policy, sampled, case):
    run.model, tokenizer = policy, transformers.AutoTokenizer.from_pretrained(policy)
    episodes, samples = train(run, *engines.settings(*case)), run.samples(1)
    scores = Counter((sample["gts"], sample["score"]) for sample in samples if not sample["branch"])
    assert scores == Counter((episode["agent"], episode["score"]) for episode in episodes)
    assert_contexts_are_what_was_sent(episodes, sampled, tokenizer)
    assert_each_token_is_trained_once_in_its_context(samples, sampled)
    assert (assert_has_the_plain_gradient(run, 1) - 1).abs().max() < 1e-3
    if case == ("hf",):  # Under another engine's random numbers, a group of four may happen to call no tool.
        assert_agents_did_what_they_are_there_for(episodes, samples, tokenizer)


@pytest.mark.exhaustive
def test_stale_episodes_have_the_weighted_gradient_of_plain_transformers(run, policy, sampled):
    run.model = policy
    episodes = train(run, "rollout.max_staleness=1", "trainer.total_training_steps=2", "trainer.save_freq=1")
    assert_contexts_are_what_was_sent(episodes, sampled, transformers.AutoTokenizer.from_pretrained(policy))
    assert_each_token_is_trained_once_in_its_context([*run.samples(1), *run.samples(2)], sampled)
    assert (assert_has_the_plain_gradient(run, 2) - 1).abs().max() > 0.05
    assert run.metrics[2]["training/staleness/max"] == 1
