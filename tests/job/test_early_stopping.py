"""Early stopping, a target score and a time limit, and supervised training that is judged by a reward."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers

from tests.support import collapse, oracle, rewards, tiny
from tests.support.matrices import more
from tests.support.runs import WORDS, row, write_lines
from tests.support.saved_runs import FOUR_STEPS, assert_ends_as_unbroken, grpo_with, same_weights, saved_steps
from tests.support.scripted_scores import best_step, script_validation_scores, steps
from tests.support.stopping import last_end
from verl_like import ConfigError, UserError, load_config
from verl_like.config.sections.trainer import parse_time_limit
from verl_like.errors import Interrupted
from verl_like.job import stopping
from verl_like.sampling import stream
from verl_like.sampling.source import SamplingCancelled
from verl_like.tracking.diagnosis import Diagnosis

ACC = "val-core/letters/acc/mean@1"
EVERY_STEP = [steps(20), "trainer.test_freq=1"]


def patience(count):
    return f"trainer.early_stopping_patience={count}"


def scores(run, name=ACC):
    return {step: line[name] for step, line in run.metrics.items() if name in line}


@pytest.mark.cluster
@pytest.mark.parametrize("kill_after_best", [2, more(1), more(3)])
def test_a_run_that_collapses_stops_early_with_its_best_weights_also_across_a_kill(run, kill_after_best):
    val_rows = write_lines(run.directory.parent / "val.jsonl", map(row, WORDS))
    settings = [*EVERY_STEP, patience(3), f"data.val_files={val_rows}", "rollout.val_kwargs.n=4"]
    settings += ["custom_reward_function.name=share_of_letters", "rollout.n=8"]
    name = "val-core/letters/acc/mean@4"
    run.train(*settings, "trainer.save_freq=1", dataflow=collapse.collapsing_grpo)
    curve = scores(run, name)
    best = max(curve, key=curve.get)
    assert curve[0] < curve[best] > curve[best + 3] and last_end(run)[:3] == ("finished", best + 3, best + 3)
    assert same_weights(run.directory / "best_model", run.role(best) / "huggingface")
    assert not same_weights(run.directory / "best_model", run.directory / "final_model")

    killed = replace(run, directory=run.directory.parent / "killed")
    command = [sys.executable, "-m", collapse.__name__, *killed.overrides(*settings, "trainer.save_freq=2")]
    first = subprocess.run(command, env=os.environ | {"KILL_AT": str(best + kill_after_best)}, capture_output=True)
    assert first.returncode == -signal.SIGKILL, first.stderr
    second = subprocess.run(command, capture_output=True, text=True)
    assert second.returncode == 0 and "Resuming from" in second.stdout, second.stderr
    assert scores(killed, name) == curve and last_end(killed) == last_end(run) and best_step(killed) == best
    for model in ("best_model", "final_model"):
        assert same_weights(killed.directory / model, run.directory / model)


@pytest.mark.cluster
def test_a_tie_is_no_new_best_and_a_stopped_run_goes_on_only_with_more_patience(run):
    run.train(*script_validation_scores(run, 0.2, 0.1, 0.5, 0.5, 0.4), *EVERY_STEP, patience(2))
    reason = f"2 validations did not beat {ACC} 0.500 at step 2 (trainer.early_stopping_patience=2)"
    assert last_end(run) == ("finished", 4, 4, reason) and best_step(run) == 2
    assert last_end(run.train(*script_validation_scores(run), *EVERY_STEP, patience(2)))[1] == 4
    assert last_end(run.train(*script_validation_scores(run, 0.3), *EVERY_STEP, patience(3)))[1] == 5
    other_metric = "trainer.best_metric=val-aux/letters/other/mean@1"
    run.train(*script_validation_scores(run, 0.7, 0.8), *EVERY_STEP, patience(1), other_metric)
    assert last_end(run)[1] == 7 and best_step(run) == 6


def test_the_last_validation_of_a_shorter_command_uses_no_patience(run):
    settings = ["trainer.test_freq=2", patience(1), "trainer.keep_best=false"]
    run.train(*script_validation_scores(run, 0.5, 0.4), steps(1), *settings)
    assert last_end(run.train(*script_validation_scores(run, 0.3), steps(9), *settings))[1] == 2


def test_a_validation_that_a_signal_cut_short_is_made_when_the_run_resumes(run, monkeypatch):
    def interrupt(*_, **__):
        signal.raise_signal(signal.SIGTERM)
        raise SamplingCancelled

    settings = [*EVERY_STEP, patience(1)]
    dataflow = grpo_with({1: lambda: monkeypatch.setattr(stream, "validate", interrupt)})
    with pytest.raises(Interrupted):
        run.train(*script_validation_scores(run, 0.1), *settings, dataflow=dataflow)
    monkeypatch.undo()
    run.train(*script_validation_scores(run, 0.9, 0.2), *settings, dataflow=dataflow)
    assert scores(run) == {0: 0.1, 1: 0.9, 2: 0.2} and best_step(run) == 1 and "actor/lr" in run.metrics[1]


@pytest.mark.parametrize(("validations", "last_step"), [((0.2, 0.6, 0.7), 2), ((0.9,), 0)])
def test_a_run_ends_at_its_target_score(run, validations, last_step):
    run.train(*script_validation_scores(run, *validations), *EVERY_STEP, "trainer.target_score=0.7")
    state, step, _, reason = last_end(run)
    assert (state, step) == ("finished", last_step) and "reached trainer.target_score=0.7" in reason
    assert same_weights(run.directory / "final_model", run.directory / "best_model")


@pytest.fixture
def supervised(run, model_path):
    """The settings of SFT on `run`."""
    run.model = model_path("llama", template=tiny.chat_template())

    def write(name, words):
        rows = ({"prompt": row(word)["prompt"], "completion": "abc", "kind": word} for word in words)
        return write_lines(run.directory.parent / name, rows)

    files = [f"data.train_files={write('train.jsonl', WORDS[4:])}", f"data.val_files={write('val.jsonl', WORDS[:4])}"]
    return ["algorithm=sft", *files, "trainer.test_freq=1", "rollout.n=1"]


def test_a_target_for_a_loss_is_reached_from_above(run, supervised):
    settings = [*supervised, "custom_reward_function.path=null", steps(20)]
    losses = scores(run.train(*settings, "trainer.target_score=3"), "validation/loss")
    *earlier, last = losses.values()
    assert last <= 3 < min(earlier) and len(losses) < 20


def test_supervised_training_is_judged_by_the_reward_of_what_plain_transformers_would_answer(run, supervised):
    run.train(*supervised, steps(2), "trainer.save_freq=1", "reward.skip_special_tokens=true")
    tokenizer, expected = transformers.AutoTokenizer.from_pretrained(run.model), {}
    for step, path in enumerate([run.model, *(run.role(step) / "huggingface" for step in (1, 2))]):
        answers = []
        for word in WORDS[:4]:
            inputs = tokenizer.apply_chat_template(row(word)["prompt"], add_generation_prompt=True, return_tensors="pt")
            with torch.no_grad():
                output = oracle.load(path).generate(**inputs, max_new_tokens=10, do_sample=False)
            answers.append(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
        expected[step] = sum(map(rewards.compute_score, answers)) / 4
    [name] = (name for name in run.metrics[0] if name.startswith("val-core/"))
    assert scores(run, name) == pytest.approx(expected) and len(scores(run, "validation/loss")) == 3
    assert best_step(run) == max(expected, key=expected.get)


def test_the_falling_entropy_of_supervised_training_raises_no_alarm():
    def count_alarms(other):
        diagnosis = Diagnosis()
        return sum(len(diagnosis.observe(step, {"actor/entropy": 0.5**step, other: 1})) for step in range(20))

    assert (count_alarms("train/loss"), count_alarms("critic/score/mean")) == (0, 1)


def test_a_supervised_rows_completion_and_columns_reach_the_reward(run, supervised):
    code = "def compute_score(completions, ground_truth, kind, **_):\n"
    code += "    return [len(word) * (truth == 'abc') for truth, word in zip(ground_truth, kind)]\n"
    (file := run.directory.parent / "reward.py").write_text(code)
    run.train(*supervised, f"custom_reward_function.path={file}")
    [score] = (value for name, value in run.metrics[1].items() if name.startswith("val-core/"))
    assert score == sum(map(len, WORDS[:4])) / 4


@pytest.fixture
def skip_time(monkeypatch):
    """A function that moves the time limit's clock forward by some seconds."""
    skipped = []
    monkeypatch.setattr(stopping, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + sum(skipped)))
    return skipped.append


@pytest.mark.cluster
def test_a_run_saves_before_its_time_limit_and_goes_on_as_if_unbroken(run, skip_time):
    settings = [steps(4), "trainer.save_freq=-1", "trainer.time_limit=1h"]
    settings += ["eval.after_training=true", f"eval.files={run.directory}/data.jsonl", "eval.min_value=2"]
    run.train(*settings, dataflow=grpo_with({1: lambda: skip_time(3000), 2: lambda: skip_time(250)}))
    assert last_end(run) == ("stopped", 2, 2, "trainer.time_limit=1h is nearly over") and saved_steps(run) == [2]
    assert same_weights(run.directory / "final_model", run.role(2) / "huggingface")
    with pytest.raises(UserError, match="leaves no time for a step"):
        run.train(*settings, dataflow=grpo_with({}))
    assert_ends_as_unbroken(run.train(*FOUR_STEPS, dataflow=grpo_with({})))


@pytest.mark.cluster
def test_a_step_that_would_outlast_the_time_limit_is_dropped(run, monkeypatch):
    code = "import asyncio, os\n\nasync def compute_score(solution_str, flag):\n"
    code += "    await asyncio.sleep(3600 * os.path.exists(flag))\n    return len(solution_str)\n"
    (file := run.directory.parent / "reward.py").write_text(code)
    flag = run.directory.parent / "hang"
    settings = [f"custom_reward_function.path={file}", f"+custom_reward_function.reward_kwargs.flag={flag}"]
    # The timer is set to 5 s, and until the first step has ended the clock stands still.
    monkeypatch.setattr(stopping.TimeLimit, "fits_another_step", True)
    monkeypatch.setattr(stopping.TimeLimit, "seconds_left", property(lambda _: next_seconds_left()))
    asked = []

    def next_seconds_left():
        asked.append(time.monotonic())
        return 5 - (asked[-1] - asked[0]) if flag.exists() else 5

    run.train(*settings, steps(4), "trainer.time_limit=1h", "reward.timeout=3000", dataflow=grpo_with({1: flag.touch}))
    assert last_end(run)[:3] == ("stopped", 1, 1)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("45", 45), ("90m", 5400), ("1.5h", 5400), ("2d", 172800), ("11:30:00", 41400), ("1-00:00:05", 86405)],
)
def test_a_time_limit_is_read_as_people_write_it(text, seconds, tmp_path):
    (file := tmp_path / "run.yaml").write_text(f"trainer:\n  time_limit: {text}\n")
    for config in (load_config([f"trainer.time_limit={text}"]), load_config([], str(file))):
        assert parse_time_limit(config.trainer.time_limit) == seconds


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("trainer.time_limit=soon", "look like 90m"),
        ("trainer.time_limit=0", "above 0"),
        ("trainer.time_limit=1:30", "look like 90m"),
        ("trainer.target_score=1 trainer.test_freq=5", "Set data.val_files"),
        ("trainer.early_stopping_patience=2 data.val_files=val.jsonl", "Set trainer.test_freq"),
        ("trainer.val_samples.score=true data.val_files=val.jsonl", "is for sft"),
    ],
)
def test_a_rule_that_could_never_apply_is_refused(overrides, message):
    with pytest.raises(ConfigError, match=message):
        load_config(overrides.split())
