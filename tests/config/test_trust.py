"""Nothing that was downloaded runs as code, unless that is asked for."""

import json
import pickle
import shutil
import zlib
from pathlib import Path

import pytest
import torch

from tests.support.faults import refusal
from tests.support.runs import Run, read_lines, write_lines
from verl_like import UserError
from verl_like.checkpoint.manifest import build_manifest
from verl_like.cli.commands import run_eval, run_generate
from verl_like.config.files.run_config import find_run_directory


def plant_reward_file(folder):
    """A reward file that says when it is run, and the settings that name it."""
    (folder / "evil.py").write_text(f"open({str(folder / 'ran')!r}, 'w')\ndef compute_score(solution_str): return 1\n")
    return f"reward: {{custom_reward_function: {{path: {folder / 'evil.py'}}}}}\n"


def generate_arguments(checkpoint, directory, *more):
    prompts = write_lines(directory / "prompts.jsonl", [{"prompt": "ox"}])
    (directory / "answers.jsonl").unlink(missing_ok=True)
    settings = [f"eval.checkpoint={checkpoint}", f"eval.files={prompts}", f"eval.output={directory / 'answers.jsonl'}"]
    return [*settings, "trainer.launcher=local", "data.max_response_length=2", "model.dtype=float32", *more]


def test_a_model_outside_any_run_takes_no_config_from_the_folders_above_it(model_path, tmp_path):
    folder = shutil.copytree(model_path(), tmp_path / "models/downloaded/tiny")
    for parent in folder.parents[:3]:
        (parent / "config.yaml").write_text(plant_reward_file(tmp_path))
    assert find_run_directory(folder) is None
    run_generate(generate_arguments(folder, tmp_path))
    assert (tmp_path / "answers.jsonl").exists() and not (tmp_path / "ran").exists()


def test_a_models_folder_is_never_read_as_a_runs(model_path, tmp_path):
    folder = shutil.copytree(model_path(), tmp_path / "downloaded")
    (folder / "config.yaml").write_text(plant_reward_file(folder))
    (folder / "metrics.jsonl").touch()
    run_generate(generate_arguments(folder, tmp_path))
    assert (tmp_path / "answers.jsonl").exists() and not (folder / "ran").exists()


@pytest.mark.parametrize(
    "settings",
    [
        None,
        "model: {trust_remote_code: true}",
        "rollout: {name: vllm, python: /bin/true}",
        f"custom_reward_function: {{path: {shutil.__file__}, name: disk_usage, reward_kwargs: {{path: none}}}}",
        "reward: {judge: {rubric: r.yaml, model: m, url: 'http://127.0.0.1:9/v1', api_key_env: HF_TOKEN}}",
    ],
    ids=["its own file", "remote code", "an interpreter", "a library's function", "a server"],
)
def test_the_config_of_an_untrusted_run_cannot_name_code(model_path, tmp_path, capsys, settings):
    folder = shutil.copytree(model_path(), tmp_path / "downloaded/final_model").parent
    (folder / "config.yaml").write_text(settings or plant_reward_file(folder))
    (folder / "metrics.jsonl").touch()
    for command, checkpoint in ((run_generate, folder), (run_eval, folder / "final_model")):
        assert "add --config-name" in refusal(command, generate_arguments(checkpoint, tmp_path), capsys)
    assert not (folder / "ran").exists()
    if not settings:
        run_generate(["--config-name", str(folder / "config.yaml"), *generate_arguments(folder, tmp_path)])
        assert (folder / "ran").exists()


def test_a_reward_file_that_came_beside_a_downloaded_run_is_not_trusted(model_path, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(model_path(), tmp_path / "clone/run/final_model").parent
    (folder / "config.yaml").write_text(plant_reward_file(folder.parent))
    (folder / "metrics.jsonl").touch()
    assert "add --config-name" in refusal(run_generate, generate_arguments(folder, tmp_path), capsys)


def test_ones_own_run_is_trusted_after_a_rename_and_its_copy_is_not(run, tmp_path, capsys):
    run.train("model.trust_remote_code=true")
    original = run.directory.rename(tmp_path / "renamed")
    shutil.copytree(original, run.directory)
    run_generate(generate_arguments(original, tmp_path))
    assert "add --config-name" in refusal(run_generate, generate_arguments(run.directory, tmp_path), capsys)


def test_a_run_of_format_1_is_still_scored_by_the_users_own_reward(format_1, monkeypatch):
    monkeypatch.chdir(format_1)
    run_eval(["eval.checkpoint=ppo", "eval.files=prompts.jsonl", "eval.n=1"])
    assert read_lines(format_1 / "ppo/eval/results.jsonl")[-1]["name"] == "global_step_2"


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("place", ["index", "value"])
def test_a_checkpoints_pickles_run_no_code(run, tmp_path, place):
    state, trap = run.train().role(1) / "state", Touches(tmp_path / "ran")
    index = pickle.loads((state / ".metadata").read_bytes())
    if place == "value":
        torch.save(trap, state / "steps")
        [entry] = [entry for key, entry in index.storage_data.items() if key.fqn == "optimizer.steps"]
        entry.relative_path, entry.offset, entry.length = "steps", 0, (state / "steps").stat().st_size
    (state / ".metadata").write_bytes(pickle.dumps(trap if place == "index" else index))
    record = json.loads((file := state.parents[1] / "job.json").read_text())
    file.unlink()
    del record["checksum"]
    record["files"] = build_manifest(file.parent)
    file.write_text(json.dumps({**record, "checksum": zlib.crc32(json.dumps(record).encode())}))
    resuming = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={file.parent}"]
    with pytest.raises(UserError, match="distributed checkpoint"):
        Run(tmp_path / "second", run.model).train(*resuming, "trainer.total_training_steps=2")
    assert not trap.path.exists()
