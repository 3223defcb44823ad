"""`fit`: its arguments, the keys that it chooses, its run directory and its errors."""

import io
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import verl_like
from tests.support import tiny, tiny_vision
from tests.support.fitting import PROMPTS, SMALL, letters
from tests.support.matrices import more, only
from tests.support.runs import REWARDS, ROOT, WORDS, read_lines, row, write_lines
from verl_like import ConfigError, DataError, UserError, fit, load_config
from verl_like.api import fitting
from verl_like.config import settings
from verl_like.platforms import CPU


@pytest.fixture(autouse=True)
def in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def config_of(monkeypatch):
    """The config that a call of `fit` would train with."""
    monkeypatch.setattr(fitting, "train", lambda config, *_, **__: config)
    return lambda data=PROMPTS, **arguments: fit("some/model", data, **arguments)


def weights(directory):
    return load_file(Path(directory, "model.safetensors"))


def assert_same_weights(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


@pytest.mark.cluster
def test_rows_in_memory_and_a_closure_train_the_same_bits_as_files_and_overrides(run):
    run.train("trainer.total_training_steps=2")
    compute_score = verl_like.plugins.load_callable(f"{REWARDS}:compute_score", "")
    result = fit(
        Path(run.model),
        pd.DataFrame(map(row, WORDS)),
        lambda solution_str: compute_score(solution_str),
        config={
            "actor_rollout_ref": {"rollout.n": np.int64(4), "actor": {"optim": {"lr": 1e-2}}},
            "data": {"train_batch_size": 4, "max_response_length": 10},
            "model.dtype": "float32",
            "trainer.total_training_steps": 2,
        },
    )
    assert_same_weights(result.model_path, run.directory / "final_model")
    assert any(not torch.equal(value, weights(run.model)[name]) for name, value in weights(result.model_path).items())
    assert result.model_path == result.run_dir / "final_model"
    assert result.metrics["step"].tolist() == [1, 2]
    assert result.metrics["critic/score/mean"].tolist() == [line["critic/score/mean"] for line in run.metrics.values()]

    # The run directory has all that the command line needs to repeat the run, but the function.
    again = ["trainer.default_local_dir=again", f"reward.custom_reward_function.path={REWARDS}"]
    with pytest.raises(verl_like.ConfigError, match=r"or set reward\.custom_reward_function\.path"):
        verl_like.train(load_config(again[:1], str(result.run_dir / "config.yaml")))
    repeated = verl_like.train(load_config(again, str(result.run_dir / "config.yaml")))
    assert_same_weights(repeated.model_path, result.model_path)


@pytest.mark.cluster
def test_each_call_is_a_new_run_unless_its_directory_is_named(model_path):
    seen = []

    def record(completions, tag, **_):
        seen.extend(tag)
        return letters(completions)

    rows = [{"prompt": "a", "tag": (1, {2: None})}, {"prompt": "b", "tag": "1"}]
    config = SMALL | {"trainer.experiment_name": "trial"}
    first = fit(model_path(), rows, [record, letters], config=config, val_data=rows[:1])
    assert sorted(set(map(repr, seen))) == ["'1'", "(1, {2: None})"]
    assert first.metrics["step"].tolist() == [0, 1]
    lines = (first.run_dir / "metrics.jsonl").read_text()

    second = fit(model_path(), rows, lambda completions: [7.0] * len(completions), config=config)
    assert (first.run_dir.name, second.run_dir.name) == ("trial", "trial-2")
    assert second.metrics["critic/score/mean"].tolist() == [7.0]
    assert (first.run_dir / "metrics.jsonl").read_text() == lines

    longer = SMALL | {"trainer.default_local_dir": second.run_dir, "trainer.total_training_steps": 2}
    with pytest.raises(UserError, match=r"the prompts of data\.train_files"):
        fit(model_path(), PROMPTS, letters, config=longer)
    assert len(list((second.run_dir / "data").iterdir())) == 1
    resumed = fit(model_path(), rows, lambda completions: [8.0] * len(completions), config=longer)
    assert resumed.metrics["critic/score/mean"].tolist() == [7.0, 8.0]
    assert load_config([], str(resumed.run_dir / "config.yaml")).trainer.experiment_name == "trial"


SUPERVISED_COLUMNS = {
    "sft": {"completion": "ab"},
    "dpo": {"chosen": "ab", "rejected": "zz"},
}


@pytest.mark.parametrize("algorithm", only(["sft"], list(SUPERVISED_COLUMNS)))
def test_a_supervised_algorithm_learns_from_a_list(algorithm, model_path):
    rows = [prompt | SUPERVISED_COLUMNS[algorithm] for prompt in PROMPTS[:3]]
    config = {"actor.optim.lr": 1e-2, "trainer.final_model": False}
    result = fit(model_path(template=tiny.chat_template()), rows, algorithm=algorithm, config=config)
    losses = result.metrics["train/loss"].tolist()
    assert len(losses) == 4 and losses[-1] < losses[0]
    assert result.model_path == result.run_dir / "global_step_4/actor/huggingface"
    AutoModelForCausalLM.from_pretrained(result.model_path)


@pytest.mark.exhaustive
def test_a_dataflow_needs_no_data_and_no_actor(model_path, capsys):
    def dataflow(job, text):
        policy = job.model("writer", train=job.config.actor)
        rollout = job.rollout(policy)
        for _ in job.steps():
            batch = rollout.generate([text], n=4, reward=letters, name="draft")
            batch["advantages"] = verl_like.algorithms.group_normalized(batch)
            policy.update(batch, verl_like.algorithms.ClippedPolicy(0.2))

    config = SMALL | {"algorithm.dataflow_kwargs.text": "cat", "eval.after_training": True}
    result = fit(model_path(), None, letters, val_data=["a"], config=config, dataflow=dataflow)
    assert result.metrics["writer/grad_norm"].max() > 0
    assert result.model_path is None and (result.run_dir / "final_writer").is_dir()
    printed = capsys.readouterr().out
    assert f"step 1/1  draft score {result.metrics['draft/critic/score/mean'].max():.3f}" in printed
    assert "no final_model to score" in printed


@pytest.mark.exhaustive
def test_the_final_evaluation_is_scored_by_the_same_function(model_path):
    config = SMALL | {"eval.after_training": True}
    result = fit(model_path(), PROMPTS, lambda completions: [0.25] * len(completions), val_data=["a"], config=config)
    [samples] = (result.run_dir / "eval").glob("*final_model*.jsonl")
    assert {each["score"] for line in read_lines(samples) for each in line["samples"]} == {0.25}


@pytest.mark.exhaustive
@pytest.mark.parametrize("holder", ["list", "Dataset"])
def test_images_reach_the_model_and_the_reward(holder, tmp_path):
    images = [Image.open(io.BytesIO(tiny_vision.png(seed))) for seed in range(2)]
    rows = [{"prompt": "what", "image": image, "index": index} for index, image in enumerate(images)]
    data = rows if holder == "list" else pytest.importorskip("datasets").Dataset.from_list(rows)

    def same_image(completions, image, index):
        return [each.tobytes() == images[number].tobytes() for each, number in zip(image, index, strict=True)]

    result = fit(tiny_vision.save_model(tmp_path / "model", "qwen2_5_vl"), data, same_image, config=SMALL)
    assert result.metrics["critic/score/mean"].tolist() == [1]
    assert result.metrics["prompt_length/mean"][0] > len("<s>what") + 2


@pytest.mark.exhaustive
def test_the_manuals_code_runs(model_path):
    pytest.importorskip("matplotlib").use("agg")
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL))
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model_path(template=tiny.chat_template())), {})
    assert len(list(Path().glob("checkpoints/fit/*/final_model"))) == 2


def test_with_a_batch_size_every_key_that_trains_is_the_command_lines(config_of, tmp_path):
    data = write_lines(tmp_path / "data.jsonl", PROMPTS)
    given = config_of(data, algorithm="dapo", config={"data.train_batch_size": 4})
    typed = load_config(
        ["algorithm=dapo", "model.path=some/model", f"data.train_files={data}", "data.train_batch_size=4"]
    )
    differing = {name for name, value in settings.as_dict(given).items() if settings.as_dict(typed)[name] != value}
    assert differing == {
        f"trainer.{name}" for name in ("launcher", "project_name", "experiment_name", "default_local_dir")
    }


@pytest.mark.parametrize(
    ("num_rows", "arguments", "expected"),
    [
        (3, {}, (3, 30, None, "local")),
        (240, {}, (8, None, 1, "local")),
        (20, {"config": {"trainer.total_epochs": 2, "trainer.launcher": "ray"}}, (8, None, 2, "ray")),
        more(239, {}, (8, 30, None, "local")),
        more(20, {"algorithm": "sft"}, (8, None, None, "local")),
        more(40, {"config": {"trainer.n_gpus_per_node": 2}}, (16, 30, None, "ray")),
        (20, {"config": {"rollout.n_gpus_per_node": 1}}, (8, 30, None, "ray")),
    ],
)
def test_the_batch_size_length_and_launcher_suit_the_data_and_the_workers(num_rows, arguments, expected, config_of):
    config = config_of(["a"] * num_rows, **arguments)
    trainer = config.trainer
    assert (
        config.data.train_batch_size,
        trainer.total_training_steps,
        trainer.total_epochs,
        trainer.launcher,
    ) == expected


def test_with_no_reward_the_built_in_scorer_reads_a_column_of_answers(config_of):
    rows = [{"prompt": "a", "answer": "1"}]
    assert config_of(rows).data.answer_key == "answer"
    assert config_of(rows, reward=letters).data.answer_key is None
    assert config_of([row("a", answer="1")]).data.answer_key is None


def test_several_devices_or_a_cluster_get_ray(config_of, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(CPU, "device_count", lambda _: 4)
        config = config_of(["a"] * 100)
    assert (config.trainer.launcher, config.data.train_batch_size) == ("ray", 32)
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    assert config_of().trainer.launcher == "ray"


def test_values_stay_values_also_in_the_saved_config(config_of, tmp_path):
    text = "${oc.env:HOME} \\${a} \\\\${b ${{ c }} [1, 2] 'q\" \\boxed{}"
    kwargs = {"a.b": text, "number": "1e-3", "null": "null", "list": [1, "2", None], "nested": {"x": text}}
    config = config_of(
        config={
            "data.instruction": text,
            "+algorithm.dataflow_kwargs": kwargs,
            "actor.optim.betas": (0.5, np.float32(0.75)),
            "trainer.default_local_dir": tmp_path / "${run}, (1)",
        }
    )
    (file := tmp_path / "config.yaml").write_text(verl_like.config.files.saved.as_yaml(config))
    for each in (config, load_config([], str(file))):
        assert (each.data.instruction, each.algorithm.dataflow_kwargs) == (text, kwargs)
        assert list(each.actor.optim.betas) == [0.5, 0.75]
        assert Path(each.data.train_files[0]).parent == tmp_path / "${run}, (1)" / "data"


def leave(job):
    sys.exit(3)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"model": torch.nn.Linear(1, 1)}, ConfigError, "model must be a name on the Hub or a directory, not Linear"),
        ({"model": Path("absent")}, ConfigError, "model=absent is not a directory"),
        more({"model": "absent/model"}, ConfigError, "model.path is the argument model"),
        ({"data": "absent.jsonl"}, DataError, "absent.jsonl does not exist"),
        more(
            {"data": [{"prompt": "a"}, {"text": "b"}]},
            DataError,
            r"^data, row 1 \(counting from 0\): the column prompt",
        ),
        ({"val_data": [{"question": "b"}]}, DataError, r'(?s)^val_data, row 0.*config=\{"data.prompt_key": ...\}'),
        more({"reward": 5}, ConfigError, "reward must be a function"),
        ({"algorithm": "grpoo"}, ConfigError, "algorithm=grpoo is not one of.*Did you mean grpo"),
        ({"algorithm": "sft"}, ConfigError, "would never call reward"),
        ({"dataflow": "flow.py:flow"}, ConfigError, "dataflow must be a function"),
        ({"config": ["rollout.n=2"]}, ConfigError, "config must be a dict"),
        ({"config": {"actor": {"optim": {"rl": 1}}}}, ConfigError, "Unknown key actor.optim.rl"),
        (
            {"config": {"actor.policy_loss.loss_mode": len}},
            ConfigError,
            "actor.policy_loss.loss_mode.*path/file.py:name",
        ),
        ({"config": {"data.train_files": "a.jsonl"}}, ConfigError, "so does the argument data"),
        more({"data": None}, UserError, "data.train_files is the argument data"),
        more({"reward": None}, DataError, "^data, row 0"),
        more({"config": {"actor_rollout_ref.model.path": "other"}}, ConfigError, "so does the argument model"),
        more({"config": {"custom_reward_function.path": REWARDS}}, ConfigError, "so does the argument reward"),
        more({"algorithm": "rloo", "config": {"algorithm": "dapo"}}, ConfigError, "so does the argument algorithm"),
        more({"config": SMALL | {"data.train_batch_size": 13}}, DataError, "^data: 12 rows, which is fewer than one"),
        ({"dataflow": leave}, UserError, re.escape("called sys.exit(3)")),
    ],
)
def test_a_mistake_raises_an_error_in_fits_terms_and_leaves_no_run(arguments, kind, message, model_path):
    with pytest.raises(kind, match=message):
        fit(**{"model": model_path(), "data": PROMPTS, "reward": letters, "config": SMALL} | arguments)
    assert not list(Path().glob("checkpoints/*/*"))


def test_a_file_that_exits_as_it_is_imported_is_an_error(model_path):
    Path("script.py").write_text("import sys\nsys.exit('usage: script.py FILE')\n")
    with pytest.raises(ConfigError, match=r"usage: script\.py FILE"):
        fit(model_path(), PROMPTS, config=SMALL | {"reward.custom_reward_function.path": "script.py"})


def test_a_reward_judges_the_sampled_answers_of_supervised_training(model_path, tmp_path):
    rows = [{"prompt": "ox", "completion": "cat"}] * 2
    config = {"trainer.total_training_steps": 1, "data.max_response_length": 2, "trainer.default_local_dir": tmp_path}
    result = fit(model_path(), rows, lambda solution_str: 3, algorithm="sft", val_data=rows, config=config)
    assert result.metrics.filter(like="val-core").values.tolist() == [[3], [3]]
