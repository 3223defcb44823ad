"""`verl-like eval` with several models: the table, the reward's keys, slices, worse prompts and thresholds."""

import hashlib
import json
import math
import re
import shutil
import weakref
import zlib
from itertools import product
from statistics import NormalDist, fmean, pstdev

import numpy as np
import pytest

from tests.support.faults import refusal
from tests.support.runs import WORDS, Run, read_lines, row, write_lines
from verl_like import load_config
from verl_like.checkpoint.history import select_scoring_settings
from verl_like.cli.arguments import load_eval_config
from verl_like.cli.commands import run_eval, run_generate
from verl_like.data.location import RowLocation
from verl_like.data.rows import Row
from verl_like.errors import ThresholdMissed, UserError
from verl_like.evaluation.decision import apply_thresholds
from verl_like.evaluation.model_list import list_models
from verl_like.evaluation.responses import PromptResult
from verl_like.evaluation.summary import compare, summarize
from verl_like.evaluation.table import format_table
from verl_like.roles import Model
from verl_like.roles.worker import ModelWorker

REWARD = """
def compute_score(solution_str, api_key=None):
    early = sum(letter < "n" for letter in solution_str) / max(len(solution_str), 1)
    return {"score": early, "is_short": len(solution_str) < 6, "letters": len(solution_str), "note": "text"}
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory, model_path):
    directory = tmp_path_factory.mktemp("comparison")
    (directory / "reward.py").write_text(REWARD)
    rows = [row(word, extra_info={"size": len(word.split())}) for word in [*WORDS[:5], "new one", "unseen", "not met"]]
    write_lines(directory / "test.jsonl", rows)
    settings = [f"custom_reward_function.path={directory / 'reward.py'}", "trainer.total_training_steps=2"]
    return Run(directory / "run", model_path()).train(*settings, "trainer.save_freq=1")


def arguments(trained, output, *more):
    test = trained.directory.with_name("test.jsonl")
    return [f"eval.checkpoint={trained.directory}", f"eval.files={test}", f"eval.output={output}", "eval.n=2", *more]


def test_one_table_has_every_model_key_and_slice_and_a_missed_threshold_ends_it(trained, tmp_path, capsys, monkeypatch):
    workers, start = weakref.WeakSet(), ModelWorker.__init__

    def start_alone(worker, *more, **options):
        assert not workers, "the last model is still in memory"
        workers.add(worker)
        start(worker, *more, **options)

    monkeypatch.setattr(ModelWorker, "__init__", start_alone)
    models = [f"+eval.models.forced.path={trained.model}", "+eval.models.forced.choice=[zzz,zzzzzzz]"]
    models += [f"+eval.models.base={trained.model}", f"+eval.models.grpo={trained.directory / 'final_model'}"]
    secret = "+custom_reward_function.reward_kwargs.api_key=sk-0123456789"
    gate = ["eval.against=base", "eval.slice_by=size", "eval.candidate=forced", "eval.max_drop=0.1", "eval.min_value=0"]
    with pytest.raises(SystemExit, match=r"^1$"):
        run_eval(arguments(trained, tmp_path, *models, *gate, secret))
    printed, table = capsys.readouterr(), (tmp_path / "table.txt").read_text()
    assert table in printed.out and max(map(len, table.splitlines())) <= 100
    assert "Passed: mean@2 of forced" in table and "Missed: mean@2 of forced minus base" in table
    assert "eval.max_drop" in printed.err and "Traceback" not in printed.err
    assert "5 of the 8 prompts are also in data.train_files" in table and "\nnote\n" not in table

    records = {record["name"]: record for record in read_lines(tmp_path / "results.jsonl")}
    lines = {label: read_lines(tmp_path / record["samples"]) for label, record in records.items()}
    assert list(records) == ["base", "forced", "grpo"] and records["forced"]["settings"]["choice"] == ["zzz", "zzzzzzz"]
    assert {sample["output"] for line in lines["forced"] for sample in line["samples"]} <= {"zzz", "zzzzzzz"}

    def means(label, key, size=None):
        chosen = [line for line in lines[label] if size in (None, len(line["question"].split()))]
        return np.array([fmean(sample[key] for sample in line["samples"]) for line in chosen])

    blocks = [("mean@2", "acc", None), ("is_short", "is_short", None), ("letters", "letters", None)]
    for title, key, size in [*blocks, *((f"mean@2 where size = {size}", "acc", size) for size in (1, 2, 3))]:
        shown = [re.sub(r"\[.*?]", "", line).split() for line in table.split(f"\n{title}\n")[1].splitlines()[:3]]
        assert [cells[0] for cells in shown] == ["forced", "base", "grpo"]
        for label, count, value, *difference in shown:
            values, tolerance = means(label, key, size), 0.06 if key == "letters" else 6e-4
            assert (int(count), float(value)) == pytest.approx((len(values), values.mean()), abs=tolerance)
            expected = [] if label == "base" else [(values - means("base", key, size)).mean()]
            assert list(map(float, difference[:1])) == pytest.approx(expected, abs=tolerance)

    drops = means("forced", "acc") - means("base", "acc")
    worse = read_lines(tmp_path / records["forced"]["worse"]["file"])
    assert [line["difference"] for line in worse] == pytest.approx(sorted(drops[drops < 0])) and len(worse) > 3
    assert worse[0]["baseline_samples"] == lines["base"][drops.argmin()]["samples"] and worse[0]["gts"] == "a"
    assert f"forced is worse than the baseline on {len(worse)} of 8 prompts" in printed.out

    function = {"name": "compute_score", "file": "reward.py", "sha256": hashlib.sha256(REWARD.encode()).hexdigest()}
    assert records["grpo"]["reward"] == {"functions": [function], "kwargs": {"api_key": "<redacted>"}}
    assert records["grpo"]["version"] and "sk-0123456789" not in (tmp_path / "results.jsonl").read_text()


def test_which_models_are_rows_and_what_they_are_called(trained, tmp_path):
    first, second = (trained.role(step).parent for step in (1, 2))
    final, other = trained.directory / "final_model", tmp_path / "sft" / "final_model"
    shutil.copytree(final, other)

    def labels(*settings):
        table = list_models(load_config([f"model.path={trained.model}", *settings]))
        return [model.name + "*" * (model is table.baseline) for model in table.models]

    assert labels(f"eval.models=[{other},{final}]") == ["sft/final_model", "run/final_model"]
    assert labels(f"eval.models=[{first},{final}]", f"eval.against={final}") == ["global_step_1", "final_model*"]
    assert labels(f"eval.checkpoint={trained.directory}", f"eval.models=[{first}]") == ["global_step_1"]
    assert labels(f"eval.checkpoint={second}", f"eval.models=[{first}]") == ["global_step_1", "global_step_2"]
    assert labels(f"eval.checkpoint={second}", f"+eval.models.last={trained.directory}") == ["last"]
    assert labels(f"eval.checkpoint={final}", f"eval.against={other}") == ["sft/final_model*", "run/final_model"]
    assert labels(f"+eval.models.a={first}", f"eval.against={other}") == ["final_model*", "a"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["+eval.models.b=./absent"], "eval.models.b=./absent does not exist"),
        (["+eval.models.b={empty}"], "eval.models.b="),
        (["+eval.models.b.path={model}", "+eval.models.b.json_schema=absent.json"], "eval.models.b.json_schema"),
        (["+eval.models.b.path={model}", "+eval.models.b.regexp=a"], "Did you mean regex?"),
        (["+eval.models.b.regex=a"], "needs either a path"),
        (["+eval.models.b.url=https://me:pw@127.0.0.1/v1", "+eval.models.b.model=m"], "with no password"),
        (["eval.against=bsae"], "Did you mean base?"),
        (["eval.slice_by=sise"], "Did you mean size? The columns are data_source, prompt"),
        (["eval.metric=pass@8"], "not a metric at eval.n=2"),
        (["eval.max_drop=0"], "needs a baseline"),
        (["eval.min_value=0", "eval.candidate=nobody"], "eval.candidate=nobody"),
        (["eval.min_value=0", "eval.watch=true"], "takes no eval.min_value"),
        (["eval.files={many}", "eval.slice_by=id"], "51 distinct values"),
        (
            ["eval.files={many}", "custom_reward_function.path=null", "eval.metric=vaild_json"],
            "Did you mean valid_json?",
        ),
    ],
)
def test_a_mistake_is_refused_before_any_model_loads(trained, tmp_path, capsys, monkeypatch, settings, message):
    monkeypatch.setattr(Model, "start", None)
    rows = [
        row("cat", id=number, data_source="json", reward_model={"ground_truth": '{"a": 1}'}) for number in range(51)
    ]
    names = {"model": trained.model, "empty": tmp_path, "many": write_lines(tmp_path / "many.jsonl", rows)}
    settings = [f"+eval.models.base={trained.model}", *(each.format(**names) for each in settings)]
    assert message in refusal(run_eval, arguments(trained, tmp_path / "out", *settings), capsys)


def test_earlier_results_are_kept_when_a_later_model_fails(trained, tmp_path, capsys):
    broken = shutil.copytree(trained.model, tmp_path / "broken")
    (broken / "model.safetensors").unlink()
    refusal(run_eval, arguments(trained, tmp_path / "out", f"eval.models=[{trained.role(1).parent},{broken}]"), capsys)
    assert [record["name"] for record in read_lines(tmp_path / "out/results.jsonl")] == ["global_step_1"]


def test_a_key_that_no_sample_reports_is_an_error_and_never_a_pass(trained, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_eval(arguments(trained, tmp_path, "eval.metric=is_shrot", "eval.min_value=0"))
    printed = capsys.readouterr()
    assert printed.out.index("Did you mean is_short?") < printed.out.index("Loading")
    assert "Did you mean is_short?" in printed.err and (tmp_path / "table.txt").exists()


def test_a_training_command_ends_with_the_table_and_its_threshold(run):
    files = f"eval.files={run.directory / 'data.jsonl'}"
    settings = ["eval.after_training=true", files, f"+eval.models.base={run.model}", "eval.against=base", "eval.n=1"]
    with pytest.raises(UserError, match="slice_by=absent"):
        run.train(*settings, "eval.slice_by=absent")
    assert not (run.directory / "metrics.jsonl").exists()
    with pytest.raises(ThresholdMissed, match="mean@1 of final_model"):
        run.train(*settings, "eval.min_value=2")
    run_eval([f"eval.checkpoint={run.directory}"])  # The run's own list and threshold are not inherited.
    names = [record["name"] for record in read_lines(run.directory / "eval/results.jsonl")]
    assert names == ["base", "final_model", "global_step_1"]


def test_generate_takes_a_constraint(trained, tmp_path):
    run_generate(arguments(trained, tmp_path / "out.jsonl", "eval.regex='(ab|cd){2}'", "eval.temperature=5"))
    responses = {response for line in read_lines(tmp_path / "out.jsonl") for response in line["responses"]}
    assert len(responses) > 1 and responses <= {"abab", "abcd", "cdab", "cdcd"}


def result(index, *samples):
    """A prompt's result. A sample is a dict of the reward's keys, "failed" or "unscored"."""
    common = {"output": "", "truncated": False, "length": 1, "acc": 0, "score": 0}
    marks = {"failed": {"scored": False}, "unscored": {"scored": False, "unscored": True}}
    return PromptResult(
        row=Row(RowLocation("file", index), "?", "quiz", "yes", {}),
        samples=[common | (marks[each] if isinstance(each, str) else {"scored": True, **each}) for each in samples],
        failures=[each for each in samples if each == "failed"],
    )


def test_a_keys_interval_and_paired_difference_agree_with_the_formulas():
    rng = np.random.default_rng(1)
    difficulty = rng.normal(0, 3, (400, 1))
    old, new = difficulty + rng.normal(0, 1, (400, 2)), difficulty + rng.normal(0.1, 1, (400, 2))
    baseline, results = (
        [result(at, *({"f1": x} for x in each)) for at, each in enumerate(side)] for side in (old, new)
    )
    estimates = [summarize(results, 0.9), compare(results, baseline[::-1], 0.9)]
    for summary, values in zip(estimates, (new.mean(1), (new - old).mean(1)), strict=True):
        estimate, error = summary["quiz"]["keys"]["f1"], pstdev(values) / math.sqrt(400)
        normal = NormalDist(values.mean(), error)
        assert estimate["value"] == pytest.approx(values.mean())
        assert estimate["interval"] == pytest.approx([normal.inv_cdf(0.05), normal.inv_cdf(0.95)], abs=0.1 * error)
    assert estimate["p"] == pytest.approx(2 * min(normal.cdf(0), 1 - normal.cdf(0)), abs=0.015)

    few = (new - old).mean(1)[:10]
    exact = fmean(abs(few @ signs) >= abs(few.sum()) - 1e-9 for signs in product((1, -1), repeat=10))
    assert compare(results[:10], baseline, 0.9)["quiz"]["keys"]["f1"]["p"] == pytest.approx(exact, abs=0.015)


def test_missing_keys_are_left_out_and_failures_are_the_worst():
    results = [
        result(0, {"style": 4, "rare": 1, "pred": 7, "note": "text"}, {"style": -2, "rare": None}),
        result(1, {"style": 1}, "unscored"),
        result(2, "unscored", "unscored"),
    ]
    keys = summarize(results, 0.95)["quiz"]["keys"]
    assert {name: (key["value"], key["prompts"]) for name, key in keys.items()} == {
        "score": (0, 2),
        "style": (1, 2),
        "rare": (1, 1),
    }
    summary = summarize([*results, result(3, "failed", "failed")], 0.95)["quiz"]
    assert (summary["failures"], summary["unscored"]) == (2, 3)
    assert [summary["keys"][name]["value"] for name in ("style", "rare")] == [(1 + 1 - 2) / 3, (1 + 0) / 2]


def test_failures_of_the_baseline_cannot_pass_a_candidate():
    config = load_config(["eval.n=1", "eval.max_drop=0.25", "eval.min_value=0.5"])
    new = [result(at, {"acc": acc}) for at, acc in enumerate((1, 0, 1, 0))]
    old = [result(0, {"acc": 1}), result(1, {"acc": 1}), result(2, "failed"), result(3, "failed")]
    assert [each.has_passed for each in apply_thresholds(config, {"new": new, "old": old}, "new", "old")] == [
        True,
        False,
    ]
    with pytest.raises(UserError, match="nothing to check"):
        apply_thresholds(config, {"new": new, "old": old[2:]}, "new", "old")
    with pytest.raises(UserError, match="nothing to check"):
        apply_thresholds(config, {"new": [result(0, "unscored")]}, "new", None)


def test_a_key_that_only_good_answers_have_cannot_pass_a_worse_model():
    def passes(new, old=None):
        results = {"new": [result(0, *new)], "old": [result(0, *(old or new))]}
        config = load_config(["eval.n=2", "eval.metric=f1", "eval.min_value=0.9"])
        return all(each.has_passed for each in apply_thresholds(config, results, "new", "old" if old else None))

    whole, half = [{"f1": 1}] * 2, [{"f1": 1}, {}]
    assert [passes(whole), passes(half), passes(half, whole), passes(half, half)] == [True, False, False, True]


def test_the_table_fits_100_columns_with_long_names_and_large_numbers():
    sides = [[result(at, {"k" * 200: sign * at * 1e7, "\x1b[2Jx": at}) for at in range(9)] for sign in (1, -1)]
    records = [{"name": name * 100, "sources": summarize(side, 0.95)} for name, side in zip("ab", sides, strict=True)]
    records[1]["difference"] = compare(sides[1], sides[0], 0.95)
    table = format_table(records, records[0]["name"], 0.95, 1)
    assert max(map(len, table.splitlines())) <= 100 and "\x1b" not in table and "-8.0e+07" in table


def test_a_watch_knows_its_results_in_a_copy_of_the_run_and_from_before_they_had_a_version(trained, tmp_path):
    def watch(run, *more):
        run_eval(arguments(trained, tmp_path / "out", f"eval.checkpoint={run}", "eval.watch=true", *more))
        return read_lines(tmp_path / "out/results.jsonl")

    records = watch(trained.directory)
    moved = shutil.copy(trained.directory.with_name("reward.py"), tmp_path / "moved.py")
    copy = shutil.copytree(trained.directory, tmp_path / "copy")
    assert len(records) == 2 and watch(copy, f"custom_reward_function.path={moved}") == records

    scoring = select_scoring_settings(load_eval_config("", arguments(trained, tmp_path)))
    sampling = {"n": 2, "do_sample": True, "temperature": 1.0, "top_p": 1.0, "top_k": -1, "max_tokens": 10}
    for record in records:
        del record["version"], record["reward"]
        record["settings"] = {"files": record["settings"]["files"], **sampling}
        record["inputs"]["reward"] = zlib.crc32(json.dumps(scoring).encode())
    write_lines(tmp_path / "out/results.jsonl", records)
    assert watch(trained.directory) == records
    assert len(watch(trained.directory, "eval.choice=[a,b]")) == 4


@pytest.mark.exhaustive
def test_an_adapter_is_a_row_with_the_responses_of_its_merged_model(trained, run, tmp_path):
    run.train("model.lora_rank=4", "actor.optim.lr=0.1")
    adapter = shutil.copytree(run.role(1) / "lora_adapter", tmp_path / "adapter")
    models = f"eval.models=[{run.model},{adapter},{run.directory}]"
    run_eval(arguments(trained, tmp_path / "out", models, "eval.temperature=0"))
    base, adapted, merged, _ = (
        [line["samples"][0]["output"] for line in read_lines(tmp_path / "out" / record["samples"])]
        for record in read_lines(tmp_path / "out/results.jsonl")
    )
    assert base != adapted == merged
