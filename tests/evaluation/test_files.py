"""Which rows an evaluation reads, and in which form."""

import pytest

from tests.support import tiny
from tests.support.faults import refusal
from tests.support.matrices import only
from tests.support.runs import WORDS, read_lines, row, write_lines
from verl_like.cli.commands import run_eval, run_generate

REWARD = """\
import zlib

def compute_score(solution_str, ground_truth):
    return zlib.crc32(solution_str.encode()) / 2**32 + (ground_truth == "ab")
"""


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


FORMATS = {
    "plain": ("sft", lambda word: {"prompt": word, "completion": "ab"}),
    "turns": ("sft", lambda word: {"messages": turns(word, "ab", "and", "cd")}),
    "pairs": ("dpo", lambda word: {"chosen": turns(word, "ab"), "rejected": turns(word, "cd")}),
    "labels": ("kto", lambda word: {"prompt": word, "completion": "ab" if "a" in word else "cd", "label": "a" in word}),
}


@pytest.mark.parametrize("name", only(["plain", "pairs"], list(FORMATS)))
def test_a_supervised_run_is_evaluated_to_the_score_of_its_validation(run, model_path, tmp_path, name):
    algorithm, build_row = FORMATS[name]
    run.model, rows = (
        model_path(template=tiny.chat_template()),
        write_lines(tmp_path / "a.jsonl", map(build_row, WORDS)),
    )
    (reward := tmp_path / "reward.py").write_text(REWARD)
    files = [f"data.train_files={rows}", f"data.val_files={rows}", f"reward.custom_reward_function.path={reward}"]
    run.train(f"algorithm={algorithm}", *files, "rollout.n=1", "actor.optim.lr=1e-4")
    [validated] = (value for key, value in run.metrics[1].items() if key.startswith("val-core/"))
    run_eval([f"eval.checkpoint={run.directory}", "eval.n=1", "eval.temperature=0", "eval.slice_by=data_source"])
    [summary] = read_lines(run.directory / "eval/results.jsonl")[-1]["sources"].values()
    assert summary["metrics"]["mean@1"]["value"] == pytest.approx(validated) and validated > 1

    prompts = write_lines(tmp_path / "prompts.jsonl", map(row, WORDS[:2]))
    run_eval([f"eval.checkpoint={run.directory}", f"eval.files={prompts}"])
    assert read_lines(run.directory / "eval/results.jsonl")[-1]["sources"]["letters"]["prompts"] == 2


def test_a_folder_gives_its_test_split_and_an_output_is_no_file(run, tmp_path, capsys):
    (folder := tmp_path / "data").mkdir()
    for split, word in (("train", "cat"), ("validation", "dog"), ("test", "hen")):
        write_lines(folder / f"{split}.jsonl", [row(word)])
    settings = [*run.overrides(), f"eval.files={folder}"]
    run_generate([*settings, f"eval.output={tmp_path / 'out.jsonl'}"])
    assert [line["prompt"][0]["content"] for line in read_lines(tmp_path / "out.jsonl")] == ["hen"]
    assert "eval.output=" in refusal(run_eval, [*settings, f"eval.output={tmp_path / 'out.jsonl'}"], capsys)
