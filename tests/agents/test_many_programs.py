"""Runs that train through the gateway: with many episodes at once, and on every engine."""

import json
from contextlib import ExitStack
from itertools import groupby
from operator import itemgetter

import pytest

from tests.integration.test_episodes import assert_has_the_plain_gradient
from tests.support import engines, tiny, tool_programs
from tests.support.episodes import CALLS, STOPS, TEMPLATE
from tests.support.generation import find_stop_length
from tests.support.matrices import more
from tests.support.runs import KEEP_GRADIENT
from tests.support.servers import ServerProcess

pytestmark = pytest.mark.cluster

SETTINGS = [*KEEP_GRADIENT, "data.max_response_length=200", "rollout.temperature=1.5"]


def program(function):
    entry = "+rollout.agent.programs.agent"
    return [f"{entry}.function={tool_programs.__file__}:{function}", f"{entry}.num_workers=1"]


def list_turns(sample):
    runs = groupby(zip(sample["response_ids"], sample["response_mask"], strict=True), itemgetter(1))
    return [[token for token, _ in run] for is_sampled, run in runs if is_sampled]


@pytest.mark.parametrize("function", ["tasks_in_lockstep", more("threads_in_lockstep")])
def test_256_episodes_are_open_at_once_and_each_is_trained_on_its_own_turns(run, model_path, function):
    run.model = model_path(template=TEMPLATE, words=CALLS)
    samples = run.train(*program(function), *SETTINGS, STOPS, "rollout.n=64").samples(1)
    metrics = run.metrics[1]
    assert (metrics["program/agent/episodes"], metrics["program/agent/failures"]) == (tool_programs.EPISODES, 0)
    assert len(samples) == len({sample["score"] for sample in samples}) == tool_programs.EPISODES
    assert {len(list_turns(sample)) for sample in samples} == {tool_programs.TURNS} and metrics["tools/calls"] > 50
    assert_has_the_plain_gradient(run, samples)


@pytest.mark.parametrize("case", [engines.case("remote"), *(engines.case(name, more=True) for name in engines.REAL)])
def test_a_program_with_stop_strings_trains_on_any_engine(run, model_path, tmp_path, case):
    words = ("a cat sat", "ca", "t t")
    run.model = model_path("qwen3", template=TEMPLATE, words=words, vocab_size=tiny.VOCABULARY + 3, **engines.WIDE)
    with ExitStack() as stack:
        settings = engines.settings(*case)
        if case == ("remote",):
            server = stack.enter_context(ServerProcess(run.model, tmp_path / "log"))
            settings.append(f"rollout.remote.urls={json.dumps([server.url])}")
        samples = run.train(*program("with_stop_strings"), *SETTINGS, *settings).samples(1)
    assert run.metrics[1]["program/agent/failures"] == 0
    assert_has_the_plain_gradient(run, samples)

    (tokenizer := tiny.tokenizer()).add_tokens(list(words))
    turns = [turn for sample in samples for turn in list_turns(sample)]
    lengths = [find_stop_length(tokenizer, turn, tool_programs.STOPS) for turn in turns]
    assert len(turns) == 16 * tool_programs.TURNS and sum(map(bool, lengths)) > 10
    assert all(length in (None, len(turn)) for turn, length in zip(turns, lengths, strict=True))
