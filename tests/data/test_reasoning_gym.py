"""Rows from reasoning-gym's generators, against the library itself."""

import importlib.util
import os
import pickle
import random
import sys
from collections import Counter
from contextlib import suppress
from datetime import date

import pytest

from tests.support import tiny
from tests.support.runs import read_lines
from verl_like import ConfigError, fit, load_config
from verl_like.cli.commands import run_check, run_eval, run_generate
from verl_like.data.reasoning_gym import records, tasks
from verl_like.data.rows import read_rows
from verl_like.data.sources import open_training_data
from verl_like.errors import DataError
from verl_like.rewards import compute_score

needs_library = pytest.mark.skipif(not importlib.util.find_spec("reasoning_gym"), reason="needs reasoning-gym")
TASKS = "+data.reasoning_gym.tasks"
SMALL = ["data.reasoning_gym.size=16", "data.reasoning_gym.val_size=4"]


def load_data(*overrides):
    return load_config(["model.path=unused", *overrides]).data


def generate(*overrides):
    """The rows of each training source, and of each validation source."""
    data = load_data(*overrides)
    return [[read_rows([source], data) for source in sources] for sources in open_training_data(data)]


def questions(rows):
    return [row.question for row in rows]


def score(row, response):
    extra_info = pickle.loads(pickle.dumps(row.extra_info))  # As a reward process gets it.
    return compute_score(row.data_source, response, row.ground_truth, extra_info)["score"]


def test_validation_defaults_to_the_tasks_in_training():
    train = "data.train_files=[rows.jsonl,reasoning_gym:gcd]"
    assert load_data(train).val_files == ["reasoning_gym:gcd"]
    assert load_data(train, "data.val_files=[]").val_files == []
    assert load_data(train, "data.val_files=other.jsonl").val_files == ["other.jsonl"]


@pytest.mark.parametrize(
    "setting, message",
    [
        ("gcd=2", "must hold settings"),
        ("gcd.weight=0", r"gcd\.weight=0 must be a number above 0"),
        ("gcd.size=1e3", r"gcd\.size=1000.0 must be a whole number"),
        ("gcd.size=1000000000", r"gcd\.size=1000000000 must be at most"),
    ],
)
def test_bad_keys_of_a_task_are_refused_with_the_config(setting, message):
    with pytest.raises(ConfigError, match=message):
        load_data(f"{TASKS}.{setting}")


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    with pytest.raises(ConfigError, match=r"reasoning_gym:gcd needs .*\[reasoning-gym\]"):
        generate("data.train_files=reasoning_gym:gcd")


@needs_library
@pytest.mark.cluster
def test_rows_are_the_librarys_and_validation_shares_no_question(caplog):
    import reasoning_gym
    from reasoning_gym.utils import SYSTEM_PROMPTS

    [easy, again, gcd], [easy_val, again_val, gcd_val] = generate(
        "data.train_files=[reasoning_gym:products,reasoning_gym:again,reasoning_gym:gcd]",
        f"{TASKS}.products={{max_digits: 1, size: 1000}}",  # It has 100 questions.
        f"{TASKS}.again={{task: products, max_digits: 1, size: 1000, seed: 5000}}",
        f"{TASKS}.gcd={{seed: 7, size: 50, val_size: 9}}",
    )
    assert [len(rows) for rows in (easy, again, gcd, gcd_val)] == [1000, 1000, 50, 9]
    held_out, trained = set(questions(easy_val)), {*questions(easy), *questions(again)}
    assert questions(again_val) == questions(easy_val) and len(held_out) == len(easy_val) > 10
    assert not held_out & trained and len(held_out | trained) == 100
    assert f"products gives only {len(held_out)} of the 128 held-out questions" in caplog.text
    assert {row.data_source for row in again} == {"reasoning_gym/again"}

    dataset = reasoning_gym.create_dataset("gcd", seed=7)
    for row in gcd:
        entry = row.extra_info["entry"]
        item = dataset[entry["metadata"]["source_index"]]
        assert item.items() <= entry.items() and row.ground_truth == item["answer"]
        assert [message["content"] for message in row.prompt] == [SYSTEM_PROMPTS["default"], item["question"]]


@needs_library
@pytest.mark.cluster
def test_an_unknown_task_is_refused():
    with pytest.raises(ConfigError, match=r"no task chainsum\. Did you mean chain_sum\?"):
        generate("data.train_files=reasoning_gym:chainsum")


@needs_library
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "setting, error, message",
    [
        (f"{TASKS}.chain_sum.max_term=3", ConfigError, r"chain_sum\.max_term: .* Did you mean max_terms\?"),
        (f"{TASKS}.chain_sun.max_terms=3", ConfigError, r"no task chain_sun\. Did you mean chain_sum\?"),
        (f"{TASKS}.chain_sum.max_terms=1", ConfigError, "max_terms must be >= min_terms"),
        (f"{TASKS}.chain_sum.max_terms=2.5", DataError, "reasoning_gym:chain_sum fails with"),
        ("data.reasoning_gym.system_prompt=simpel", ConfigError, r"Did you mean simple\?"),
    ],
)
def test_bad_settings_are_refused(setting, error, message):
    with pytest.raises(error, match=message):
        generate("data.train_files=reasoning_gym:chain_sum", setting)


@needs_library
@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
def test_every_task_gives_the_same_rows_anywhere_and_scores_as_the_library_does(monkeypatch):
    import reasoning_gym

    names = tasks.list_tasks()
    sources = ",".join(f"reasoning_gym:{name}" for name in names)
    overrides = [f"data.train_files=[{sources}]", "data.val_files=[]", "data.reasoning_gym.size=6"]
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    first, _ = generate(*overrides)
    records._latest.clear()
    monkeypatch.setenv("PYTHONHASHSEED", "2")
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        second, _ = generate(*overrides)
    finally:
        os.sched_setaffinity(0, cores)

    assert len(names) > 100
    for name, rows, again in zip(names, first, second, strict=True):
        assert (name, len(rows), rows.rows_checksum) == (name, 6, again.rows_checksum)
        dataset = reasoning_gym.create_dataset(name)
        for row in rows:
            entry, truth = row.extra_info["entry"], row.ground_truth
            assert date.today().isoformat() not in str(entry), name
            if name not in ("boxnet", "rush_hour"):  # They come with no answer.
                assert score(row, f"<answer>{truth}</answer>") == 1, (name, truth)
                assert score(row, truth) == 1 or not truth, (name, truth)
            for wrong in ("-97", "z"):
                own = 0
                if name != "game_of_life_halting" and not (truth and truth in wrong):  # That credit is withheld.
                    with suppress(ValueError, TypeError):  # Some raise on what they cannot parse.
                        own = dataset.score_answer(wrong, entry)
                assert score(row, f"<answer>{wrong}</answer>") == own < 1, (name, wrong)


@pytest.fixture
def mix(run, model_path):
    """A run whose model can write numbers, and the overrides of a mix of two tasks."""
    run.model = model_path(words=tuple("0123456789"))
    return [
        "data.train_files=[reasoning_gym:gcd,reasoning_gym:spell_backward]",
        f"{TASKS}.gcd.weight=3",
        *SMALL,
        "data.reasoning_gym.system_prompt=null",
        "reward.custom_reward_function.path=null",
        "trainer.total_training_steps=2",
    ]


@needs_library
@pytest.mark.cluster
def test_a_weighted_mix_trains_and_reports_each_task(run, mix):
    run.train(*mix)
    for step in (1, 2):
        assert Counter(line["gts"].isdigit() for line in run.samples(step)) == {True: 12, False: 4}
        assert run.metrics[step]["reward/failures"] == 0
    assert any(line["score"] > 0 for step in (1, 2) for line in run.samples(step))
    for task in ("gcd", "spell_backward"):
        assert {f"val-core/reasoning_gym/{task}/acc/mean@1", f"reward/{task}/acc/mean"} <= run.metrics[2].keys()


@needs_library
@pytest.mark.exhaustive
def test_a_resume_with_reward_processes_has_the_same_samples(run, mix):
    run.train(*mix, "trainer.save_freq=1")
    expected = run.samples(2)
    records._latest.clear()
    random.seed(1)
    resume = f"trainer.resume_from_path={run.directory / 'global_step_1'}"
    run.directory = run.directory.with_name("resumed")
    run.train(*mix, resume, "reward.num_workers=1")
    assert run.samples(2) == expected and not (run.directory / "samples" / "1.jsonl").exists()


@needs_library
@pytest.mark.exhaustive
def test_check_eval_and_generate_take_a_task(run, mix, tmp_path, capsys):
    run_check(run.overrides(*mix))
    assert "Reward, reasoning_gym/gcd: 1 for its ground truth" in capsys.readouterr().out

    settings = [f"model.path={run.model}", "trainer.launcher=local", "data.max_response_length=4", "eval.n=2", *SMALL]
    settings.append("eval.files=[reasoning_gym:gcd,reasoning_gym:graph_color]")
    run_eval([*settings, "data.max_prompt_length=1024", f"eval.output={tmp_path / 'eval'}"])
    assert "reasoning_gym/graph_color" in capsys.readouterr().out

    [], held_out = generate("data.val_files=[reasoning_gym:gcd,reasoning_gym:graph_color]", *SMALL)
    for name in ("out.jsonl", "out.parquet"):
        run_generate([*settings, "data.max_prompt_length=1024", f"eval.output={tmp_path / name}"])
    lines = read_lines(tmp_path / "out.jsonl")
    assert [line["prompt"][-1]["content"] for line in lines] == [*questions(held_out[0]), *questions(held_out[1])]
    assert all(len(line["scores"]) == 2 for line in lines)


@needs_library
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "algorithm, metric", [("grpo", "val-core/reasoning_gym/gcd/acc/mean@1"), ("sft", "validation/loss")]
)
def test_fit_takes_a_task(run, algorithm, metric):
    config = {
        "data.reasoning_gym": {"size": 8, "val_size": 2, "system_prompt": None, "tasks": {"gcd": {"max_value": 99}}},
        "data.max_response_length": 4,
        "model.custom_chat_template": tiny.chat_template(),
        "trainer.total_training_steps": 1,
        "trainer.default_local_dir": str(run.directory),
    }
    result = fit(run.model, ["reasoning_gym:gcd"], algorithm=algorithm, config=config)
    assert result.metrics[metric].notna().sum() == 2
