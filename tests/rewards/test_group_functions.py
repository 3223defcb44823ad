"""One call of a reward function of TRL's kind: what it gets, what it may return, and how it is loaded and named."""

import asyncio
import io
import math
import re
import threading
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support import trl_rewards
from tests.support.scripted import byte_tokenizer, call, play, tools
from verl_like import ConfigError, UserError, load_config
from verl_like.chat.template import ChatTemplate
from verl_like.config.sections.data import DataConfig
from verl_like.config.sections.rewards import CustomRewardConfig, RewardConfig
from verl_like.data.location import RowLocation
from verl_like.data.rows import parse_record
from verl_like.rewards.function_set import FunctionSet, move_reward_model_to_config
from verl_like.rewards.group_function import Completion, TrainerState
from verl_like.rewards.mix import RewardMix
from verl_like.rewards.pool import RewardPool
from verl_like.sampling.scoring.completions import build_completion

GROUP = [Completion(content="yes", token_ids=[1, 2, 3]), Completion(content="no", token_ids=[4])]


def score(reward, weights=(), timeout=60, **columns):
    """Score GROUP as a run does, and return each sample's sum."""
    rule = reward if isinstance(reward, FunctionSet) else FunctionSet.from_objects(reward, weights)
    row = parse_record({"prompt": "Well?", **columns}, RowLocation("file", 0), DataConfig())

    async def call_all():
        with closing(RewardPool(CustomRewardConfig(), 0, timeout)) as pool:
            return {
                each.name: await pool.score(each, each.build_inputs(row, GROUP, ["absent"], TrainerState()))
                for each in rule.functions
            }

    scores = asyncio.run(call_all())
    return [rule.sum_scores({name: each[index] for name, each in scores.items()}) for index in range(len(GROUP))]


def received(**columns):
    seen = {}
    score(lambda completions, **kwargs: seen.update(kwargs) or [0, 0], **columns)
    return seen


def configured(names, **kwargs):
    return FunctionSet.from_config(CustomRewardConfig(trl_rewards.__file__, names, kwargs))


def test_every_form_of_callable_runs_and_has_a_name_of_its_own():
    def counted(completions, start):
        yield from range(start, start + len(completions))

    def waits(completion_ids):
        return asyncio.get_event_loop().run_until_complete(instance.halved(completion_ids))

    instance = trl_rewards.Scaled(2)
    forms = {
        "lambda_1": (lambda completions: np.array([1, 2]), [1, 2]),
        "lambda_2": (lambda completion_ids, **_: [torch.tensor(0.5), True], [0.5, 1]),
        "lambda_3": (lambda completions_ids: instance.halved(completions_ids), [3, 1]),
        "lambda_4": (lambda completion_ids: asyncio.run(instance.halved(completion_ids)), [3, 1]),
        "waits": (waits, [3, 1]),
        "counted_1": (partial(counted, start=3), [3, 4]),
        "counted_2": (partial(counted, start=7), [7, 8]),
        "Scaled": (instance, [6, 2]),
        "halved": (instance.halved, [3, 1]),
        "reward_1": (trl_rewards.near(3), [0, -2]),
    }
    weights = range(len(forms))
    for index, result in enumerate(score([function for function, _ in forms.values()], weights)):
        assert result.info == {name: values[index] for name, (_, values) in forms.items()}
        assert result.value == np.dot(weights, list(result.info.values()))


def test_none_and_nan_do_not_apply_and_infinity_fails():
    first, second = score([lambda completions: [None, math.nan], lambda completions: [2, None]], [5, 3])
    assert (first.value, first.info, first.is_absent) == (6, {"lambda_2": 2}, False)
    assert (second.is_absent, second.failure) == (True, None)
    assert [bool(each.failure) for each in score(lambda completions: [math.inf, 1])] == [True, False]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([1], "1 values for 2 completions"),
        (1.5, "returned 1.5"),
        (None, "returned None"),
        ("10", "returned '10'"),
        ({"score": 1, "acc": 1}, "returned {'score'"),
        (["1", 0], "'1' for a completion"),
        (np.ones((2, 2)), r"\[1.0, 1.0\] for a completion"),
    ],
)
def test_a_result_of_another_form_stops_the_run_at_the_users_line(result, message):
    with pytest.raises(UserError, match=rf'(?s)^File "{__file__}", line \d+.*completions: result.*{message}'):
        score(lambda completions: result)


def test_an_exception_fails_the_group_with_the_users_line():
    failures = {each.failure for each in score(lambda completions: [each[0]["content"] for each in completions])}
    assert re.match(rf'(?s)File "{__file__}", line \d+.*TypeError.*lambda raised.*prompt is text', *failures)
    with pytest.raises(UserError, match="log_extra 1 values of 'note' for 2"):
        score(lambda completions, log_extra: log_extra("note", ["one"]) or [0, 0])


def test_an_object_that_hangs_is_interrupted_on_any_thread():
    results = score(trl_rewards.hangs, timeout=0.01)
    thread = threading.Thread(target=lambda: results.extend(score(trl_rewards.hangs, timeout=0.01)), daemon=True)
    thread.start()
    thread.join(60)
    assert len(results) == 4 and all("hangs gave no result within reward.timeout" in each.failure for each in results)


def test_columns_arrive_as_they_were_written_and_each_sample_has_its_own_copy():
    columns = {"answer": 7, "tests": [{"in": None}], "extra_info": '{"a": 1}', "pair": (1, b"2")}
    seen = received(**columns, completion="kept back")
    assert {name: seen.pop(name) for name in columns} == {name: [value] * 2 for name, value in columns.items()}
    assert (seen.pop("prompts"), seen.pop("absent")) == (["Well?"] * 2, [None] * 2)
    assert seen.keys() == {"completion_ids", "trainer_state", "log_metric", "log_extra"}

    def pops(completions, tests, ground_truth, completion):
        return [
            each.pop() + truth + len(text) for each, truth, text in zip(tests, ground_truth, completion, strict=True)
        ]

    results = score([pops, pops], tests=[1, 20], reward_model={"ground_truth": 300}, completion="ab")
    assert [each.value for each in results] == [644, 644]


def test_images_arrive_decoded_in_their_columns_and_in_the_prompt():
    Image.new("RGB", (4, 2), "red").save(buffer := io.BytesIO(), "PNG")
    encoded = {"bytes": buffer.getvalue(), "path": None}
    seen = received(prompt=[{"role": "user", "content": "What?"}], image=encoded, hints=[encoded])
    [[picture, text]] = [message["content"] for message in seen["prompts"][0]]
    assert text == {"type": "text", "text": "What?"}
    assert {each.getpixel((3, 1)) for each in (picture["image"], seen["image"][1], seen["hints"][0][0])} == {
        (255, 0, 0)
    }


def test_a_config_names_several_functions_and_factories():
    rule = configured(["tokens", "near", "Scaled"], target=3, scale=10, near={"power": 2})
    assert [each.info for each in score(rule)] == [
        {"tokens": 3, "near": 0, "Scaled": 30},
        {"tokens": 1, "near": -4, "Scaled": 10},
    ]


@pytest.mark.parametrize(
    ("load", "message"),
    [
        (lambda: configured("near"), "reward_kwargs does not fit near.*target"),
        (lambda: configured(["near", "Scaled"], target=1, scale=1, odd=1), "odd, which near and Scaled do not take"),
        (lambda: configured(["tokens", "token"]), "Did you mean tokens"),
        (lambda: configured([]), "must name a function"),
        (lambda: FunctionSet.from_objects([trl_rewards.tokens], [1, 2]), "a number for each of the 1"),
        (lambda: FunctionSet.from_objects(trl_rewards.near), "near needs target"),
        (lambda: FunctionSet.from_objects([trl_rewards.Scaled]), "a callable instance"),
        (lambda: FunctionSet.from_objects([]), "empty list"),
        (lambda: move_reward_model_to_config(load_config([]), ["a/b", "c/d"]), "one reward model"),
    ],
)
def test_functions_that_cannot_be_called_are_refused(load, message):
    with pytest.raises(ConfigError, match=message):
        load()


def test_the_digest_follows_code_and_settings_and_not_state():
    def build(scale):
        calls, seen = 0, []

        def reward(completions):
            nonlocal calls
            calls += 1
            seen.append(completions)
            return [scale] * len(completions)

        return reward

    def digest(reward):
        return RewardMix(RewardConfig(), reward).digest

    used = build(1)
    used(["a"])
    assert digest(used) == digest(build(1))
    different = [used, build(2), trl_rewards.Scaled(1), trl_rewards.Scaled(2), trl_rewards.Scaled(2).halved]
    different += [
        lambda completions: [1],
        lambda completions: [2],
        partial(trl_rewards.tokens, a=1),
        trl_rewards.tokens,
    ]
    assert len(set(map(digest, different))) == len(different)


def converse(directory, script, *overrides, **options):
    [conversation] = play(directory, [script], *overrides, **options)
    conversation.row = conversation.row._replace(prompt=conversation.row.messages)
    return conversation


def test_a_completion_has_the_tools_turns_and_no_special_token(tmp_path):
    script = [f"<think>Ask.</think>So: {call('echo', text='hi')}", "It said<|python_tag|> hi"]
    conversation = converse(tmp_path, script, tools("echo"))
    assert build_completion(conversation, ()).content[-1] == {"role": "assistant", "content": "It said hi"}
    completion = build_completion(conversation, [{"function": {"name": "echo"}}])
    asked, reply, answer = completion.content
    calls = [{"type": "function", "function": {"name": "echo", "arguments": {"text": "hi"}}}]
    assert asked == {"role": "assistant", "content": "So:", "reasoning_content": "Ask.", "tool_calls": calls}
    assert {"role": "tool", "name": "echo", "content": "hi"}.items() <= reply.items()
    assert answer == {"role": "assistant", "content": "It said hi"}
    assert completion.token_ids == list(conversation.last_branch.trajectory.token_ids)


@pytest.mark.exhaustive
def test_a_tokenizers_response_template_splits_a_completion_as_in_trl(tmp_path):
    utilities = pytest.importorskip("trl.chat_template_utils")
    tokenizer = utilities.add_response_schema(byte_tokenizer(utilities.qwen3_chat_template))
    for text in ("<think>\nHm.\n</think>\n\nFour.", f"Now\n{call('add', a=1)}", "<tool_call>\n{oops"):
        conversation = converse(tmp_path, [text], template=ChatTemplate(tokenizer, {}))
        completion, prompt_ids = build_completion(conversation, ()), list(conversation.last_branch.prompt_ids)
        assert completion.content == [utilities.parse_response(tokenizer, completion.token_ids, prefix=prompt_ids)]
