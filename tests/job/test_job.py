import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import safetensors.torch
import torch
import transformers

from tests.support import formulas, oracle, rewards, tiny
from tests.support.matrices import more, only
from tests.support.runs import KEEP_GRADIENT, WORDS
from verl_like import Job, UserError, load_config
from verl_like.algorithms import KL, ClippedPolicy, group_normalized
from verl_like.checkpoint import manager as checkpoints


def weights(run, step, role="actor"):
    return (run.role(step, role) / "huggingface/model.safetensors").read_bytes()


@pytest.mark.contract
@pytest.mark.parametrize("family", only(["gemma2", "mamba"], ["llama", "qwen3", "gemma2", "mamba"]))
def test_a_step_has_the_plain_gradient_and_the_next_samples_from_its_result(run, model_path, family):
    run.model = model_path(family)
    steps = ["trainer.total_training_steps=2", "trainer.save_freq=1"]
    run.train("rollout.temperature=0.7", "reward.skip_special_tokens=true", *steps, *KEEP_GRADIENT)
    first, updated = oracle.load(run.model), oracle.load(run.role(1) / "huggingface")
    log_probs = formulas.log_probs(first, run.samples(1))
    expected = oracle.gradient(first, formulas.loss("grpo", run.samples(1), log_probs, log_probs))
    oracle.assert_same_gradient(oracle.saved_gradient(run.role(1), expected), expected)
    assert run.metrics[1]["actor/grad_norm"] == pytest.approx(oracle.norm(expected), rel=1e-3)

    drawn = torch.tensor([value for sample in run.samples(2) for value in sample["rollout_log_probs"]])
    assert (drawn - torch.cat(formulas.log_probs(updated, run.samples(2)))).abs().max() < 1e-4
    assert (drawn - torch.cat(formulas.log_probs(first, run.samples(2)))).abs().max() > 1e-2
    assert run.metrics[2]["training/rollout_probs_diff_max"] < 1e-4
    if family == "qwen3":  # Its vocabulary is larger than the tokenizer's.
        assert max(token for sample in run.samples(1) for token in sample["response_ids"]) >= tiny.VOCABULARY


def test_the_run_directory_and_its_names(run, capsys):
    settings = [f"data.val_files={run.directory}/data.jsonl", "trainer.test_freq=2", "trainer.log_val_generations=2"]
    run.train(*settings, "trainer.total_training_steps=3", "actor.use_kl_loss=true", "actor.entropy_coeff=0.01")
    assert [step for step, line in run.metrics.items() if "val-core/letters/acc/mean@1" in line] == [0, 2, 3]
    names = ["critic/score/mean", "response_length/mean", "perf/throughput", "perf/mfu/actor", "actor/kl_loss"]
    names += [f"actor/{name}" for name in ("grad_norm", "entropy", "lr")] + ["training/rollout_probs_diff_mean"]
    names += [f"timing_s/{name}" for name in ("step", "gen", "reward", "update_actor", "update_weights")]
    assert all(run.metrics[2][name] > 0 for name in names) and run.metrics[2]["training/staleness/max"] == 0
    assert (run.directory / "latest_checkpointed_iteration.txt").read_text() == "3"
    assert load_config([], str(run.directory / "config.yaml")).actor.entropy_coeff == 0.01

    exported = run.role(3) / "huggingface"
    model, tokenizer = oracle.load(exported), transformers.AutoTokenizer.from_pretrained(exported)
    assert model.lm_head.weight is model.model.embed_tokens.weight and tokenizer.chat_template == tiny.TEMPLATE
    for sample in run.samples(1):
        assert sample["input"] in WORDS and sample["gts"] == "a"
        assert sample["output"] == tokenizer.decode([token for token in sample["response_ids"] if token != tiny.EOS])
        assert sample["score"] == rewards.compute_score(sample["output"])
        assert sample["response_mask"] == [1] * len(sample["response_ids"]) and len(sample["advantages"]) == len(
            sample["response_ids"]
        )
    printed = capsys.readouterr().out
    assert printed.count(" left\n") == 3 and printed.count("  before [") == printed.count("  after  [") == 2


def test_any_eos_id_ends_a_response_without_counting_as_cut_off(run, model_path):
    run.model = model_path(eos_token_id=(tiny.EOS, 9))
    samples = run.train("rollout.n=16", "rollout.stop_token_ids=[10]").samples(1)
    ends = [sample["response_ids"][-1] for sample in samples]
    assert {tiny.EOS, 9, 10} < set(ends)
    assert not any({tiny.EOS, 9, 10} & set(sample["response_ids"][:-1]) for sample in samples)
    assert run.metrics[1]["response_length/clip_ratio"] == sum(end not in (tiny.EOS, 9, 10) for end in ends) / len(ends)


@pytest.mark.parametrize(
    "settings",
    [
        ["actor.use_kl_loss=true", "model.dtype=bfloat16"],
        more(["algorithm=dapo", "custom_reward_function.name=coin", "rollout.n=2"]),  # test_chaos.py resumes DAPO.
        [
            "algorithm=ppo",
            "trainer.critic_warmup=4",
            "algorithm.use_kl_in_reward=true",
            "algorithm.kl_ctrl.type=adaptive",
        ],
    ],
    ids=["grpo", "dapo", "ppo"],
)
def test_a_run_resumed_at_the_end_of_an_epoch_equals_an_unbroken_one(run, settings):
    settings = [*settings, "trainer.total_training_steps=6", "trainer.save_freq=3", "actor.optim.lr_warmup_steps=2"]
    run.train(*settings)

    def interrupt_step_5(job):
        from verl_like.dataflows import ppo

        actor = job.actor()
        update = actor.update
        actor.update = lambda *arguments: sys.exit() if job.step == 5 else update(*arguments)
        ppo(job)

    broken = replace(run, directory=run.directory / "broken")
    with pytest.raises(SystemExit):
        broken.train(*settings, dataflow=interrupt_step_5)
    broken.train(*settings)
    assert weights(broken, 6) == weights(run, 6) != weights(run, 3)
    assert len((broken.directory / "metrics.jsonl").read_text().splitlines()) == 6
    for step in range(1, 7):
        assert broken.samples(step) == run.samples(step)


def test_only_the_last_checkpoints_stay_and_a_failed_save_harms_none(run, monkeypatch):
    settings = ["trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=1"]
    run.train(*settings)

    def full_disk(*_, **__):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"Step 3 could not be saved.*No space"):
        patch.setattr(safetensors.torch, "save_file", full_disk)
        run.train(*settings, "trainer.total_training_steps=3")
    assert [path.name for path in run.directory.glob("global_step_*")] == ["global_step_1"]
    assert list(run.metrics) == [1, 2, 3]
    run.train(*settings, "trainer.total_training_steps=3")
    assert [path.name for path in run.directory.glob("global_step_*")] == ["global_step_3"]


def test_without_a_save_frequency_it_saves_by_the_clock(run, monkeypatch):
    monkeypatch.setattr(checkpoints, "_SECONDS_BETWEEN_SAVES", 0)
    assert run.train("trainer.total_training_steps=2").role(1).exists()


def test_starting_over_or_going_back_destroys_nothing(run):
    before = weights(run.train("trainer.total_training_steps=2", "trainer.save_freq=1"), 2)
    back = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={run.directory}/global_step_1"]
    assert weights(run.train(*back, "trainer.total_training_steps=2", "actor.optim.lr=0.1"), 2) != before
    assert weights(replace(run, directory=run.directory / "previous_1"), 2) == before
    run.train("trainer.resume_mode=disable")
    assert list(run.metrics) == [1] and (run.directory / "previous_2/global_step_2").exists()


def test_validation_alone_changes_no_file_of_a_run(run, capsys):
    before = run.train().metrics
    run.train(f"data.val_files={run.directory}/data.jsonl", "trainer.val_only=true", "data.train_batch_size=99")
    assert "step 1/1  validation" in capsys.readouterr().out and run.metrics == before


def test_a_live_directory_and_a_foreign_checkpoint_are_refused(run):
    with Job(load_config(run.overrides())), pytest.raises(UserError, match="Another run is using"):
        run.train()
    run.train()
    with pytest.raises(UserError, match="has no critic"):
        run.train("algorithm=ppo", "trainer.total_training_steps=2")
    state = run.directory / "global_step_1/job.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="has format 99"):
        run.train()


def test_a_model_with_too_few_positions_is_refused(run, model_path):
    run.model = model_path("gpt2")
    with pytest.raises(UserError, match=r"data\.max_response_length come to 217 tokens; the model has 128"):
        run.train("data.max_response_length=200")


def test_no_tensor_of_a_step_is_made_on_the_default_device(run):
    def grpo(job):
        actor, reference = job.actor(), job.reference()
        loss = ClippedPolicy(0.2) + 0.001 * KL("low_var_kl")
        steps = job.steps(job.rollout(actor).sample(n=8))
        with torch.device("meta"):
            for batch in steps:
                batch["ref_log_probs"] = reference.log_probs(batch)
                batch["advantages"] = group_normalized(batch)
                actor.update(batch, loss)

    settings = [
        "trainer.total_training_steps=2",
        "trainer.save_freq=-1",
        "rollout.top_p=0.9",
        "rollout.temperature=0.7",
    ]
    run.train(*settings, f"data.val_files={run.directory}/data.jsonl", "actor.ppo_mini_batch_size=2", dataflow=grpo)
    assert run.metrics[2]["actor/kl_loss"] > 0


@pytest.mark.cluster
def test_the_local_launcher_is_one_process_where_a_breakpoint_works(run, tmp_path):
    (tmp_path / "stop.py").write_text(
        "import sys, psutil, verl_like\n"
        "def loss(inputs):\n"
        "    breakpoint()\n"
        "    return verl_like.LossOutputs(inputs.trainer_logprobs.sum())\n"
    )
    typed = (
        "p ('ray' in sys.modules, psutil.Process().children(), inputs.trainer_logprobs.requires_grad)\n" + "c\n" * 16
    )
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONBREAKPOINT"}
    result = run.process(f"actor.policy_loss.loss_mode={tmp_path}/stop.py:loss", input=typed, env=environment)
    assert result.returncode == 0 and "(False, [], True)" in result.stdout, result.stderr


def test_the_command_lists_what_it_can_do():
    command = os.path.join(os.path.dirname(sys.executable), "verl-like")
    if not os.path.exists(command):
        pytest.skip("the package is on the path, and not installed")
    result = subprocess.run([command, "trian"], capture_output=True, text=True)
    assert result.returncode == 2 and "Did you mean train?" in result.stderr
