"""`verl-like export`, `eval` and `generate`, and the statistics of an evaluation."""

import fcntl
import json
import threading
from itertools import combinations
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

from tests.support import oracle, tiny
from tests.support.faults import refusal
from tests.support.runs import REWARDS, WORDS, Run, read_lines, row, write_lines
from tests.support.saved_runs import same_weights
from verl_like import UserError, load_config
from verl_like.checkpoint.export import export
from verl_like.cli.commands import run_eval, run_export, run_generate
from verl_like.evaluation import evaluate, watch
from verl_like.evaluation.statistics import (
    compute_confidence_interval,
    compute_p_value,
    estimate_best_of_k,
    score_majority_vote,
)
from verl_like.rewards.scorers import extract_final_answer


@pytest.fixture(scope="module")
def finished(tmp_path_factory, model_path):
    run = Run(tmp_path_factory.mktemp("finished"), model_path())
    validation = [f"data.val_files={run.directory / 'data.jsonl'}", "trainer.test_freq=2", "eval.after_training=true"]
    return run.train("trainer.total_training_steps=2", "trainer.save_freq=1", *validation)


def test_a_finished_run_leaves_its_model_and_scores_it(finished):
    final = finished.directory / "final_model"
    assert same_weights(final, finished.role(2) / "huggingface") and not same_weights(final, finished.model)
    assert transformers.AutoTokenizer.from_pretrained(final).chat_template == tiny.TEMPLATE
    assert transformers.GenerationConfig.from_pretrained(final).eos_token_id == tiny.EOS
    card = (final / "README.md").read_text()
    assert "2 steps of `grpo`" in card and "val-core/letters" in card and str(finished.directory.parent) not in card
    assert read_lines(finished.directory / "eval/results.jsonl")[0]["model"] == str(final)


def test_a_final_model_needs_no_checkpoint_and_is_never_overwritten_by_another_run(run):
    run.train("trainer.save_freq=-1").train("trainer.save_freq=-1", "trainer.seed=1")
    assert not list(run.directory.glob("global_step_*")) and not list(run.directory.glob("*.partial"))
    assert not same_weights(run.directory / "final_model", run.directory / "previous_1/final_model")


def test_export_casts_a_copy_and_refuses_what_it_would_harm(finished, tmp_path, capsys):
    source = finished.role(2) / "huggingface/model.safetensors"
    before, overrides = (
        source.read_bytes(),
        [f"export.checkpoint={finished.directory}", f"export.output={tmp_path / 'out'}"],
    )
    run_export([*overrides, "export.dtype=bfloat16"])
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert torch.equal(model.lm_head.weight, oracle.load(source.parent).lm_head.weight.bfloat16())
    assert source.read_bytes() == before and [path.name for path in tmp_path.iterdir()] == ["out"]
    for more, message in (
        ([], "exists already"),
        (["export.adapter=true"], "has no adapter"),
        (["export.role=critic"], "holds only actor"),
        ([f"export.checkpoint={tmp_path}"], "neither a checkpoint nor a run"),
    ):
        with pytest.raises(UserError, match=message):
            export(load_config([*overrides, *more]))


def test_a_damaged_checkpoint_is_not_exported(run, tmp_path):
    (run.train().role(1) / "huggingface/model.safetensors").write_bytes(b"cut")
    with pytest.raises(UserError, match=r"is damaged: actor/huggingface/model\.safetensors"):
        export(load_config([f"export.checkpoint={run.directory}", f"export.output={tmp_path / 'out'}"]))


def test_the_statistics_equal_their_definitions():
    for values in ([1, 0, 0, 1, 0, 0], [0.2, -1, 3, 0.5]):
        for k in range(1, len(values) + 1):
            assert estimate_best_of_k(values, k) == pytest.approx(fmean(map(max, combinations(values, k))))
    assert score_majority_vote([1, 0, 0, 0, 0], ["a", "b", "c", None, None]) == pytest.approx(1 / 3)
    assert score_majority_vote([1, 1, 0], ["a", "a", "b"]) == 1
    assert {extract_final_answer(text, 7) for text in ("#### 1,000 or 7", "\\boxed{1000}", "3 then 1000.0")} == {"1000"}
    assert compute_p_value([1, 1, 1, 1, 1, 0, 0]) == pytest.approx(2 / 2**5, abs=0.01) and compute_p_value([0, 0]) == 1
    assert compute_confidence_interval([0] * 10, 0.95, (0, 1)) == pytest.approx([0, 0.2775], abs=1e-4)
    draws = np.random.default_rng(0).binomial(4, 0.3, (100, 60)) / 4
    assert (
        88 <= sum(low < 0.3 < high for low, high in (compute_confidence_interval(each, 0.95) for each in draws)) < 100
    )


def test_eval_compares_two_checkpoints_with_the_runs_own_reward(finished, tmp_path, capsys):
    first, second = (finished.role(step).parent for step in (1, 2))
    run_eval([f"eval.checkpoint={finished.directory}", f"eval.against={first}", f"eval.output={tmp_path}", "eval.n=3"])
    old, new = read_lines(tmp_path / "results.jsonl")
    assert (old["name"], new["name"]) == (first.name, second.name) and "difference" in capsys.readouterr().out
    means = []
    for result in (old, new):
        lines = read_lines(tmp_path / result["samples"])
        assert [line["question"] for line in lines] == WORDS and {len(line["samples"]) for line in lines} == {3}
        means.append(fmean(sample["acc"] for line in lines for sample in line["samples"]))
        metric = result["sources"]["letters"]["metrics"]["mean@3"]
        assert metric["interval"][0] < metric["value"] == pytest.approx(means[-1]) and means[-1] < metric["interval"][1]
    assert new["difference"]["letters"]["metrics"]["mean@3"]["value"] == pytest.approx(means[1] - means[0]) != 0


def test_pass_and_majority_at_k_of_a_model_with_no_run(model_path, tmp_path):
    (reward := tmp_path / "reward.py").write_text(
        "def compute_score(solution_str):\n    return {'score': solution_str[:1] < 'm', 'pred': solution_str[:1] < 'm'}"
    )
    overrides = [f"model.path={model_path()}", f"eval.files={write_lines(tmp_path / 'rows.jsonl', map(row, WORDS))}"]
    overrides += [
        f"reward.custom_reward_function.path={reward}",
        "data.max_response_length=2",
        "trainer.launcher=local",
    ]
    [result] = evaluate(load_config([*overrides, f"eval.output={tmp_path / 'out'}", "eval.n=5"]))
    num_correct = [
        sum(each["acc"] for each in line["samples"]) for line in read_lines(tmp_path / "out" / result["samples"])
    ]
    metrics = {name: metric["value"] for name, metric in result["sources"]["letters"]["metrics"].items()}
    assert list(metrics) == ["mean@5", "pass@2", "pass@4", "pass@5", "majority@5"]
    assert metrics["pass@2"] == pytest.approx(fmean(1 - (5 - correct) * (4 - correct) / 20 for correct in num_correct))
    assert 0 < metrics["majority@5"] == pytest.approx(fmean(correct >= 3 for correct in num_correct)) != 1


def test_watching_scores_each_checkpoint_once_until_the_run_ends(run, monkeypatch):
    monkeypatch.setattr(watch, "_POLL_SECONDS", 0.05)
    run.train("trainer.total_training_steps=2", "trainer.save_freq=1")
    hidden = run.role(2).parent.rename(run.directory / "later")
    watching = [f"eval.checkpoint={run.directory}", f"eval.files={run.directory / 'data.jsonl'}", "eval.watch=true"]
    results, ended = run.directory / "eval/results.jsonl", threading.Event()

    def go_on_training(lock):
        while not results.exists() and not ended.wait(0.05):
            pass
        hidden.rename(run.role(2).parent)
        lock.close()

    fcntl.flock(lock := (run.directory / ".lock").open(), fcntl.LOCK_EX)
    threading.Thread(target=go_on_training, args=[lock]).start()
    try:
        run_eval(watching)
    finally:
        ended.set()
    run_eval(watching)
    assert [line["name"] for line in read_lines(results)] == ["global_step_1", "global_step_2"]


def test_a_final_evaluation_that_cannot_run_stops_the_run_at_its_start(run):
    with pytest.raises(UserError, match=r"eval\.files is not set"):
        run.train("eval.after_training=true")
    assert not (run.directory / "metrics.jsonl").exists()


def test_generate_keeps_every_row_and_column(model_path, tmp_path):
    rows = [{"prompt": "cat", "id": 1, "note": {}}, {"prompt": "a" * 99, "id": "two"}, {"prompt": "ox", "id": 3}]
    overrides = [
        f"model.path={model_path()}",
        f"data.path={write_lines(tmp_path / 'rows.jsonl', rows)}",
        "data.n_samples=2",
    ]
    overrides += [
        f"data.output_path={tmp_path / 'out.parquet'}",
        "data.max_prompt_length=20",
        "data.max_response_length=6",
    ]
    overrides += [
        "data.filter_overlong_prompts=true",
        "eval.temperature=0",
        "trainer.launcher=local",
        "model.dtype=float32",
    ]
    run_generate(overrides)
    table, tokenizer = pd.read_parquet(tmp_path / "out.parquet"), tiny.tokenizer()
    assert list(map(json.loads, table["id"])) == [1, "two", 3] and list(map(len, table["responses"])) == [2, 0, 2]
    prompt = tokenizer.apply_chat_template(row("ox")["prompt"], add_generation_prompt=True, return_tensors="pt")
    greedy = oracle.load(model_path()).generate(**prompt, max_new_tokens=6, do_sample=False)[0, 5:]
    assert list(table["responses"][2]) == [tokenizer.decode(greedy, skip_special_tokens=True)] * 2
    assert "scores" not in table and sorted(path.name for path in tmp_path.iterdir()) == ["out.parquet", "rows.jsonl"]
    with pytest.raises(SystemExit, match="2"):
        run_generate([*overrides, f"reward.custom_reward_function.path={REWARDS}"])


def test_scoring_failures_are_counted_over_the_whole_file(run, tmp_path, capsys):
    def overrides(good, bad):
        rows = [row("cat", reward_model={"ground_truth": truth}) for truth in "a" * good + "b" * bad]
        settings = [
            f"eval.files={write_lines(tmp_path / 'rows.jsonl', rows)}",
            "eval.n=1",
            "data.max_response_length=2",
        ]
        return run.overrides(*settings, "custom_reward_function.name=by_truth")

    [result] = evaluate(load_config([*overrides(64, 1), f"eval.output={tmp_path}/eval"]))
    assert result["sources"]["letters"]["failures"] == 1
    run_generate([*overrides(64, 1), f"eval.output={tmp_path}/some.jsonl"])
    assert [line["scores"] == [None] for line in read_lines(tmp_path / "some.jsonl")] == [False] * 64 + [True]
    for command, output in ((run_eval, "eval"), (run_generate, "most.jsonl")):
        message = refusal(command, [*overrides(2, 3), f"eval.output={tmp_path / output}"], capsys)
        assert "failed on 3 of 5" in message and len(read_lines(Path(message.split()[-4]))) == 5


def test_generate_from_a_run_needs_no_ground_truth_and_keeps_no_old_score(finished, tmp_path):
    rows = [{"prompt": word, "responses": ["old"], "scores": [1.0], "level": 3} for word in WORDS[:2]]
    overrides = [f"eval.checkpoint={finished.directory}", f"eval.files={write_lines(tmp_path / 'rows.jsonl', rows)}"]
    run_generate([*overrides, "custom_reward_function.name=by_truth", f"eval.output={tmp_path}/out.json"])
    for line in json.loads((tmp_path / "out.json").read_text()):
        assert line.keys() == {"prompt", "responses", "truncated", "level"} and len(line["responses"]) == 4


def test_a_watch_scores_again_after_a_change_and_writes_whole_lines(run, tmp_path):
    (reward := tmp_path / "reward.py").write_text("def compute_score(solution_str):\n    return 1\n")
    run.train(f"custom_reward_function.path={reward}")
    data, results = write_lines(tmp_path / "rows.jsonl", [row("cat")]), run.directory / "eval/results.jsonl"

    def count_after_watching():
        run_eval([f"eval.checkpoint={run.directory}", f"eval.files={data}", "eval.watch=true"])
        return len(read_lines(results))

    assert [count_after_watching(), count_after_watching()] == [1, 1]
    write_lines(data, [row("dog")])
    results.write_text(results.read_text() + '{"name": "global_st')
    assert count_after_watching() == 2
    reward.write_text("def compute_score(solution_str):\n    return 0.5\n")
    assert count_after_watching() == 3
