"""Programs in their worker processes: functions and commands, their failures, and their scores in a run."""

import asyncio
import json
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import torch

from tests.support.episodes import LONG, TEMPLATE
from tests.support.runs import WORDS, write_lines
from tests.support.scripted import play
from verl_like import Batch, ConfigError, UserError, load_config
from verl_like.agents.programs.command import CommandFailed, run_command
from verl_like.algorithms.returns import compute_token_rewards, rewards
from verl_like.checkpoint.history import digest_reward_files
from verl_like.rpc.memfd import HAS_MEMFD

PROGRAMS = Path(__file__).parents[1] / "support" / "plain_programs.py"
KEY = "+rollout.agent.programs.mine"


def program(name, **settings):
    entry = {"function": f"{PROGRAMS}:{name}", **settings}
    return [f"{KEY}.{key}={value}" for key, value in entry.items()]


def command(*arguments):
    return f"{KEY}={json.dumps([sys.executable, '-S', str(PROGRAMS), *arguments])}"


def obey(directory, orders, *overrides, **fields):
    return play(directory, [[order] * 3 for order in orders], *overrides, **fields)


def test_a_function_that_fails_costs_only_its_own_episode(tmp_path, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    reasons = {"raise": "ZeroDivisionError", "exit": "SystemExit", "nan": "not a finite", "cancel": "CancelledError"}
    good, *failed = obey(tmp_path, ["fine", *reasons], f"{KEY}={PROGRAMS}:obedient")
    assert (good.failure, good.score.value, good.counts["program/mine/failures"]) == (None, 4, 0)
    for episode, reason in zip(failed, reasons.values(), strict=True):
        assert reason in episode.failure and episode.counts["program/mine/failures"] == 1
    assert "plain_programs.py" in failed[0].failure and "Traceback" in (tmp_path / "mine.log").read_text()


@pytest.mark.cluster
@pytest.mark.parametrize("name", ["obedient", "blocking"])
def test_a_function_that_hangs_or_kills_its_process_costs_only_its_own_episode(tmp_path, monkeypatch, name):
    monkeypatch.setattr("verl_like.agents.processes._PING_SECONDS", 1)
    settings = [*program(name, num_workers=1), "rollout.multi_turn.episode_timeout=1.5"]
    hung, good = obey(tmp_path, ["hang", "fine"], *settings)
    assert "episode_timeout=1.5" in hung.failure and hung.counts["episodes/timeouts"] == 1
    assert (good.failure, good.score.value, good.turns) == (None, 4, 1)
    dead, good = obey(tmp_path, ["die", "fine"], *program(name, num_workers=1))
    assert "died" in dead.failure and (good.failure, good.score.value, good.turns) == (None, 4, 1)


@pytest.mark.cluster
def test_each_episode_can_have_a_process_to_itself(tmp_path):
    episodes = obey(tmp_path, ["pid"] * 5, *program("obedient", num_workers=2, max_concurrent=2))
    pids = [int(episode.score.value) for episode in episodes]
    assert len(set(pids)) == 2 and pids[0] != pids[1] and not any(map(psutil.pid_exists, pids))


@pytest.mark.cluster
def test_a_command_gets_its_address_and_prompt_and_may_give_a_score(tmp_path):
    orders = ["fine", "raise", "forget", f"hang {tmp_path / 'pid'}"]
    settings = [command("{task_file}", "out={result_file}"), "rollout.multi_turn.episode_timeout=5"]
    good, broken, forgetful, hung = obey(tmp_path, orders, *settings, extra_info={"worth": 3})
    assert (good.score.value, good.score.info) == (3, {"names": ["extra_info", "ground_truth", "messages", "seed"]})
    assert good.contexts == ["<|im_start|>user\ngo<|im_end|>\n<|im_start|>assistant\n"]
    assert "status 1: it went wrong" in broken.failure and "must write JSON" in forgetful.failure
    assert "episode_timeout" in hung.failure
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    [unscored] = obey(tmp_path, ["fine"], command())
    assert unscored.failure is None and unscored.score.is_absent


@pytest.mark.skipif(not HAS_MEMFD, reason="This system cannot make a file in memory.")
def test_a_command_that_names_no_file_needs_no_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    task = {"base_url": "http://127.0.0.1/v1", "api_key": "key", "messages": [{"role": "user", "content": "héllo"}]}
    with pytest.raises(CommandFailed, match=r"status 3: héllo$"):
        asyncio.run(run_command(["sh", "-c", "cat >&2; exit 3"], **task))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (program("needs_more"), "needs question, but it is called by keyword with base_url"),
        (program("absent"), "has no function absent"),
        (program("obedient", **{"config.other": 1}), r"mine\.config does not fit"),
        (program("obedient", **{"config.seed": 1}), "cannot set seed"),
        (program("obedient", command="[ls]"), "either a function"),
        (program("obedient", max_concurrent=0), "max_concurrent"),
        (["rollout.agent.programs=agent.py:solve"], r"write \+rollout\.agent\.programs\.NAME="),
        ([f"{KEY}='python agent.py'"], "Write a command as a list"),
        ([f"{KEY}=['python agent.py']"], "no program 'python agent.py'"),
        ([*program("obedient"), f"+rollout.agent.programs.tool_agent={PROGRAMS}:silent"], "is taken"),
    ],
)
def test_a_program_that_cannot_run_is_refused(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        play(tmp_path, [], *settings)


def test_turn_rewards_are_paid_at_their_turn_and_leave_the_total_alone():
    batch = Batch.from_token_ids([[1], [1]], [[2, 3, 4, 5], [2, 3]], [[1, 1, 0, 1], [1, 1]])
    batch["score"], batch["turn_rewards"] = [3.0, 3.0], torch.tensor([0, 0.5, 0, 1, 0, 0])
    assert compute_token_rewards(batch).tolist() == [0, 0.5, 0, 2.5, 0, 3] and rewards(batch).tolist() == [3, 3]
    batch["earlier_reward"] = [0.0, 0.5]
    assert compute_token_rewards(batch).tolist() == [0, 0.5, 0, 2.5, 0, 2.5] and rewards(batch).tolist() == [3, 3]


def test_a_changed_program_is_a_changed_reward(tmp_path):
    digests = []
    for source in ("first", "second"):
        (script := tmp_path / "agent.py").write_text(source)
        for entry in (f"{script}:solve", f"[python,{script}]"):
            digests.append(digest_reward_files(load_config([f"{KEY}={entry}"])))
    assert digests[0] == digests[1] != digests[2] == digests[3]


@pytest.fixture
def run(run, model_path):
    run.model = model_path(template=TEMPLATE)
    return run


@pytest.mark.cluster
def test_a_programs_score_takes_the_place_of_the_runs_and_none_leaves_it_to_the_run(run):
    names = {"own": "score", "turns": "turns", "left": "none", "fragile": "fragile"}
    settings = [
        f"+rollout.agent.programs.{name}={{function:'{PROGRAMS}:two_turns',config:{{result:{result}}}}}"
        for name, result in names.items()
    ]
    rows = [{"prompt": word, "data_source": name, "agent_name": name} for word, name in zip(WORDS, names, strict=False)]
    (reward := run.directory.parent / "hundred.py").write_text("def compute_score(solution_str):\n    return 100")
    run.train(
        *(*settings, *LONG, "rollout.n=8", "algorithm=reinforce_pp", "reward.max_failure_share=0.5"),
        f"data.train_files={write_lines(run.directory.parent / 'rows.jsonl', rows)}",
        f"reward.custom_reward_function.path={reward}",
    )
    by_agent = {
        name: [each for each in run.samples(1) if each["input"] == word]
        for name, word in zip(names, WORDS, strict=False)
    }
    assert {each["score"] for each in by_agent["left"]} == {100}
    assert {each["score"] for each in by_agent["own"] if each["num_turns"] == 2} <= set(range(5))
    rewarded = [each for each in by_agent["turns"] if any(each["turn_rewards"])]
    assert rewarded
    for sample in rewarded:
        end = sample["response_mask"].index(0) - 1
        assert sample["score"] - sample["turn_rewards"][end] in range(5) and sample["turn_rewards"][end] in (1, 2)
        assert sample["advantages"][end] > sample["advantages"][-1]
    failed = [each for each in by_agent["fragile"] if not each["scored"]]
    assert len(failed) == run.metrics[1]["program/fragile/failures"] == run.metrics[1]["reward/failures"] > 0
    assert not any(advantage for each in failed for advantage in each["advantages"])


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (program("silent"), "never called the model"),
        (program("two_turns", **{"config.result": "none"}), "returned no reward, and the run has none"),
    ],
)
def test_a_run_whose_program_gives_nothing_to_learn_from_says_why(run, settings, message):
    rows = [{"prompt": word, "data_source": "mine", "reward_model": {"style": "rule"}} for word in WORDS]
    data = f"data.train_files={write_lines(run.directory.parent / 'rows.jsonl', rows)}"
    with pytest.raises(UserError, match=message):
        run.train(*settings, *LONG, data, "reward.custom_reward_function.path=null", "trainer.max_restarts=0")


@pytest.mark.cluster
def test_an_episode_that_a_limit_stops_cannot_beat_its_group(run):
    settings = ["rollout.multi_turn.max_assistant_turns=1", "reward.custom_reward_function.path=null"]
    data = f"data.train_files={write_lines(run.directory.parent / 'rows.jsonl', [{'prompt': word} for word in WORDS])}"
    samples = run.train(*program("costly"), *LONG, data, *settings, "rollout.n=8").samples(1)
    assert all(each["scored"] for each in samples) and 0 < run.metrics[1]["episodes/cut_short"] < len(samples)
    for sample in samples:
        own = [each["program"] for each in samples if each["group"] == sample["group"]]
        assert sample["score"] == (sample["program"] or min(own))
    assert {each["score"] for each in samples if not each["program"]} - {0}
