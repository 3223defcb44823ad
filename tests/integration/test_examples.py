"""The code of the docs, the examples and the recipes, on a tiny model."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests.support import constraints, formulas, oracle, tiny
from tests.support.chat_policy import save_chat_policy
from tests.support.matrices import more
from tests.support.runs import KEEP_GRADIENT, ROOT, read_lines, row, write_lines
from tests.support.scripted import call
from verl_like import AdvantageOutputs, ConfigError, LossOutputs, UserError, load_config, train
from verl_like.algorithms import CustomAdvantage, CustomLoss
from verl_like.cli import main
from verl_like.config.files.documents import read_document
from verl_like.rewards.rubric import Rubric

EXAMPLES = ROOT / "examples"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def words(command):
    return shlex.split(command.replace("\\\n", " "))


COMMANDS = [
    pytest.param(page, words(block), id=words(block)[-1][-20:], marks=[pytest.mark.cluster] * (page == "programs.md"))
    for page in ("extending.md", "rewards.md", "agents.md", "programs.md", "watching.md")
    for block in blocks(page, "bash")
    if block.startswith("python")
]


@pytest.mark.parametrize(("page", "command"), COMMANDS)
def test_the_docs_commands_train(run, tmp_path, monkeypatch, page, command):
    for block in blocks(page, "python"):
        (tmp_path / block.split()[1]).write_text(block)
    monkeypatch.chdir(tmp_path)
    program, arguments = ("main_ppo", command[3:]) if command[1] == "-m" else (None, command[2:])
    monkeypatch.setattr(sys, "argv", ["python", *run.overrides("data.val_files=null"), *arguments])
    runpy.run_module(program, run_name="__main__") if program else runpy.run_path(command[1], run_name="__main__")
    assert run.metrics[1]["actor/grad_norm"] > 0


@pytest.mark.cluster
@pytest.mark.exhaustive
def test_a_scripts_own_loss_class_reaches_ray_workers(run, tmp_path):
    (tmp_path / "flow.py").write_text(next(each for each in blocks("extending.md", "python") if "main(" in each))
    command = [sys.executable, tmp_path / "flow.py", *run.overrides("trainer.launcher=ray")]
    result = subprocess.run(command, capture_output=True, text=True, cwd=run.directory)
    assert result.returncode == 0 and run.metrics[1]["actor/imitation"] > 0, result.stderr


def test_the_example_loss_and_advantage_are_what_is_trained(run):
    loss = [f"actor.policy_loss.loss_mode={EXAMPLES}/custom_loss.py:masked_gradient"]
    advantage = [f"algorithm.adv_estimator={EXAMPLES}/custom_advantage.py:shorter_wins", "+algorithm.adv_kwargs.cost=2"]
    samples = run.train(*loss, *advantage, *KEEP_GRADIENT, "actor.ppo_max_token_len_per_gpu=20").samples(1)
    longest = {sample["group"]: max(map(formulas.length, formulas.siblings(sample, samples))) for sample in samples}
    charged = [{**s, "score": s["score"] - 2 * formulas.length(s) / longest[s["group"]]} for s in samples]
    for sample, expected in zip(samples, formulas.centered(charged), strict=True):
        assert sample["advantages"] == pytest.approx(expected, abs=1e-5)
    model = oracle.load(run.model)
    log_probs = formulas.log_probs(model, samples)
    expected = oracle.gradient(model, formulas.loss("grpo", samples, log_probs, log_probs))
    oracle.assert_same_gradient(oracle.saved_gradient(run.role(1), expected), expected)
    assert run.metrics[1]["actor/trusted_share"] == pytest.approx(1)


def test_the_example_dataflow_asks_its_teacher(run, model_path):
    teacher = model_path("gemma2")
    flow = f"algorithm.dataflow={EXAMPLES}/teacher_dataflow.py:guided"
    samples = run.train(flow, f"+algorithm.dataflow_kwargs.teacher_path={teacher}").samples(1)
    for sample, base, liked in zip(
        samples, formulas.grpo(samples), formulas.log_probs(oracle.load(teacher), samples), strict=True
    ):
        expected = torch.tensor(base) + 0.1 * (liked - torch.tensor(sample["rollout_log_probs"]))
        assert sample["advantages"] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.sh")), ids=lambda path: path.name)
def test_the_example_commands_train(run, script):
    command = words(script.read_text().partition("exec python -m main_ppo")[2])[:-1]
    main(arguments=[*command, *run.overrides("data.val_files=null")[1:]])
    assert run.metrics[1]["actor/grad_norm"] > 0 and ("critic/vf_loss" in run.metrics[1]) == ("ppo" in script.name)


@pytest.mark.parametrize(
    "recipe", sorted(ROOT.glob("recipe/*/*.yaml")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_every_recipe_trains_when_scaled_down(run, recipe):
    assert load_config([], str(recipe)).algorithm.name == recipe.parent.name
    small = ["data.val_files=null", "trainer.nnodes=1", "trainer.n_gpus_per_node=1", "reward.overlong_buffer.len=2"]
    train(load_config(run.overrides(*small, "custom_reward_function.name=coin")[1:], str(recipe)))
    assert run.metrics[1]["actor/grad_norm"] > 0


@pytest.mark.parametrize(
    ("key", "body"),
    [
        ("actor.policy_loss.loss_mode", "return inputs.advantages.reshape(-1, 999)"),
        ("algorithm.adv_estimator", "return inputs.reward"),
        ("algorithm.dataflow", "next(inputs.steps(inputs.rollout(inputs.actor()).sample()))['scor']"),
    ],
)
def test_an_exception_shows_the_users_line_first(run, tmp_path, capsys, key, body):
    (tmp_path / "mine.py").write_text(f"def broken(inputs):\n    {body}\n")
    with pytest.raises(SystemExit) as stopped:
        main(arguments=run.overrides(f"{key}={tmp_path}/mine.py:broken"))
    printed = capsys.readouterr().err
    assert stopped.value.code == 2 and "Traceback" not in printed
    assert printed.startswith(f'Error: File "{tmp_path}/mine.py", line 2, in broken\n    {body}\n')


def test_a_function_that_does_not_fit_is_refused(run, tmp_path):
    with pytest.raises(ConfigError, match=r"algorithm\.adv_kwargs does not fit shorter_wins"):
        run.train(
            f"algorithm.adv_estimator={EXAMPLES}/custom_advantage.py:shorter_wins", "+algorithm.adv_kwargs.price=1"
        )
    with pytest.raises(ConfigError, match="there is no Python file"):
        run.train(f"actor.policy_loss.loss_mode={tmp_path}/absent.py:loss")
    (tmp_path / "typo.py").write_text("def loss(:\n")
    with pytest.raises(ConfigError, match=r"SyntaxError.*typo\.py, line 1"):
        run.train(f"actor.policy_loss.loss_mode={tmp_path}/typo.py:loss")

    def wrong_shapes(job):
        actor = job.actor()
        for batch in job.steps(job.rollout(actor).sample()):
            with pytest.raises(UserError, match="4 finite advantages"):
                CustomAdvantage(lambda inputs: AdvantageOutputs(inputs.rewards / 0))(batch)
            actor.update(batch, CustomLoss(lambda inputs: LossOutputs(torch.zeros(99))))

    with pytest.raises(UserError, match="must return LossOutputs whose loss is a scalar"):
        run.train(dataflow=wrong_shapes)


def test_the_example_environment_mixes_as_the_docs_say_and_the_example_rubric_loads(run, tmp_path, monkeypatch):
    (tmp_path / "mix.yaml").write_text(blocks("environments.md", "yaml")[0])
    monkeypatch.chdir(ROOT)
    train(
        load_config(run.overrides("data.train_files=null", "custom_reward_function.path=null"), str(tmp_path / "mix"))
    )
    assert (run.metrics[1]["env/easy/episodes"], run.metrics[1]["env/hard/episodes"]) == (12, 4)
    assert run.metrics[1]["critic/score/max"] == pytest.approx(-0.2)  # The tiny model has no digits.
    assert len(read_document(EXAMPLES / "agents/rubric.yaml", "", Rubric).criteria) == 3


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("agent", "library", "task", "observed"),
    [
        ("sdk", "agents", "calculator", "reward/calculations/mean"),
        more("smolagents", "smolagents", "calculator_code", "reward/answered_in_code/mean"),
        more("anthropic", "anthropic", "calculator", "tools/calls"),
    ],
)
def test_the_example_programs_calculate_and_train(run, tmp_path, monkeypatch, agent, library, task, observed):
    if not find_spec(library):
        pytest.skip(f"needs {library}")
    in_code = "<code>final_answer(3 + 4)</code>"
    calculation = in_code if agent == "smolagents" else call("calculator", expression="3 + 4")
    warm_start = tmp_path / "checkpoints/examples" / task / "warm_start/final_model"
    run.model = save_chat_policy(warm_start, {"<|im_end|>": 3, calculation: 2, "It is 7.": 3, "It is 8.": 1})
    data = write_lines(tmp_path / "sum.jsonl", [row("Add 3 and 4.", reward_model={"ground_truth": 7})])
    small = [f"data.train_files={data}", "data.val_files=null", "data.train_batch_size=1", "rollout.n=12"]
    settings = [each for each in run.overrides(*small, "data.max_response_length=200") if "reward." not in each]
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES / "agents")
    monkeypatch.setattr(sys, "argv", ["python", agent, *settings])
    runpy.run_path(str(EXAMPLES / "agents/calculator_program.py"), run_name="__main__")
    metrics = run.metrics[1]
    assert metrics[observed] > 0 == metrics["program/solver/failures"]
    assert 0 < metrics["critic/score/mean"] < 1 and metrics["actor/grad_norm"] > 0
    assert agent == "smolagents" or any("tool\n7\n" in sample["output"] for sample in run.samples(1))


@pytest.mark.cluster
@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_the_orders_example_ends_with_one_table_on_rows_that_chose_nothing(model_path, tmp_path):
    model = constraints.save_model(model_path, tmp_path / "model", template=tiny.chat_template())
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "MODEL": model}
    command = [EXAMPLES / "orders/run.sh", "trainer.total_training_steps=1", "data.val_max_samples=4"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)
    assert result.returncode == 0, result.stderr
    out = tmp_path / "checkpoints/examples/orders"
    assert result.stdout.rstrip().endswith((out / "eval/table.txt").read_text().rstrip()) and "\n-> {" in result.stdout
    records = read_lines(out / "eval/results.jsonl")
    assert {record["name"] for record in records} == {"base", "schema", "sft", "grpo"}
    assert all(record["trained_on"] == {"prompts": 0, "of": 120} for record in records)
