"""Real runs of every RL preset, checked against its formula and on a task that it must learn."""

import zlib
from dataclasses import replace
from statistics import mean

import pytest
import torch

from tests.support import formulas, oracle, rewards, tiny
from tests.support.matrices import more, only
from tests.support.runs import KEEP_GRADIENT
from verl_like import UserError
from verl_like.config.presets import PRESETS

# The others learn from supervised data or from a teacher, and have their own tests.
REWARDED = [name for name in PRESETS if name not in ("sft", "dpo", "kto", "rm", "distill", "opsd")]
# These differ from GRPO in their advantages alone, so a second epoch tests the same clips again.
ESTIMATORS = ["rloo", "opo", "grpo_passk", "reinforce_pp", "reinforce_pp_baseline", "remax"]


def assert_rows(samples, name, expected, tolerance=1e-4):
    for sample, values in zip(samples, expected, strict=True):
        assert sample[name] == pytest.approx(values.tolist() if torch.is_tensor(values) else values, abs=tolerance)


def assert_gradient(directory, model, loss):
    expected = oracle.gradient(model, loss)
    oracle.assert_same_gradient(oracle.saved_gradient(directory, expected), expected)


@pytest.mark.parametrize(
    ("preset", "epochs"),
    [*((name, 1 if name in ESTIMATORS else 2) for name in REWARDED), *(more(name, 2) for name in ESTIMATORS)],
)
def test_advantages_and_gradient_are_the_formulas(run, preset, epochs):
    reward = "coin" if preset in ("prime", "gpg", "dapo") else "compute_score"
    settings = [
        f"algorithm={preset}",
        f"custom_reward_function.name={reward}",
        "rollout.temperature=0.7",
        *KEEP_GRADIENT,
    ]
    settings += ["actor.optim.lr=3e-3", "algorithm.prime.optim.lr=1e-2", "actor.ppo_max_token_len_per_gpu=30"]
    samples = run.train(*settings).samples(1)
    assert len(samples) == 16
    assert_rows(samples, "advantages", formulas.ADVANTAGES[preset](samples))
    first = oracle.load(run.model)
    old = formulas.log_probs(first, samples)
    assert_gradient(run.role(1), first, formulas.loss(preset, samples, old, old))
    if epochs == 1:
        return

    # A second epoch meets the weights that the first left, so its ratios are not 1 and the clips act.
    twice = replace(run, directory=run.directory / "twice").train(
        *settings, "actor.ppo_epochs=2", "critic.ppo_epochs=1"
    )
    assert twice.samples(1) == samples
    moved = oracle.load(run.role(1) / "huggingface")
    assert_gradient(twice.role(1), moved, formulas.loss(preset, samples, formulas.log_probs(moved, samples), old))
    assert twice.metrics[1].get("actor/pg_clipfrac", 1) > 0


@pytest.mark.parametrize("preset", only(["ppo", "grpo", "spin"], REWARDED))
def test_it_learns_to_write_early_letters(run, preset):
    settings = ["custom_reward_function.name=early_letters", "data.max_response_length=7", "rollout.n=8"]
    settings += ["trainer.total_training_steps=10", "trainer.save_freq=-1", "critic.optim.lr=1e-2"]
    # Filters would starve once the task is learnt.
    settings += ["algorithm.prime.accuracy_upper_bound=1"]
    if preset == "dapo":
        settings.append("trainer.total_training_steps=5")
    run.train(f"algorithm={preset}", *settings, *validation(run), "trainer.test_freq=99")
    before, after = (run.metrics[step]["val-core/letters/acc/mean@16"] for step in (0, max(run.metrics)))
    assert after > before + 0.25


def validation(run):
    sampling = [f"rollout.val_kwargs.{setting}" for setting in ("n=16", "do_sample=true", "temperature=1")]
    return [f"data.val_files={run.directory}/data.jsonl", *sampling]


def test_ppo_with_kl_in_the_reward(run):
    settings = ["algorithm=ppo", "algorithm.gamma=0.9", "algorithm.lam=0.8", "algorithm.use_kl_in_reward=true"]
    settings += [
        "algorithm.kl_ctrl.kl_coef=0.3",
        "critic.optim.lr=1e-2",
        "critic.optim.betas=[0,0.9]",
        "critic.grad_clip=1e9",
    ]
    samples = run.train(*settings, "trainer.total_training_steps=2", "trainer.save_freq=1").samples(2)
    assert run.metrics[1]["critic/values/max"] == run.metrics[1]["critic/values/min"] == 0
    actor, critic = oracle.load(run.role(1) / "huggingface"), oracle.load_critic(run.role(1, "critic") / "huggingface")
    log_ratios = map(torch.sub, formulas.log_probs(actor, samples), formulas.log_probs(oracle.load(run.model), samples))
    assert_rows(samples, "token_rewards", [-0.3 * log_ratio for log_ratio in log_ratios])
    values = [oracle.logits(critic, sample["prompt_ids"], sample["response_ids"])[:, 0] for sample in samples]
    assert_rows(samples, "values", values)
    advantages = formulas.gae(samples, 0.9, 0.8)
    assert_rows(samples, "advantages", formulas.whitened(advantages))
    errors = [(v - (v.detach() + torch.tensor(a))) ** 2 / 2 for v, a in zip(values, advantages, strict=True)]
    assert_gradient(run.role(2, "critic"), critic, oracle.aggregate(errors, "token-mean"))


def test_the_actor_waits_for_the_critic_to_warm_up(run):
    run.train("algorithm=ppo", "rollout.n=1", "trainer.critic_warmup=3", "trainer.total_training_steps=3")
    assert [("critic/vf_loss" in line, "actor/pg_loss" in line) for line in run.metrics.values()] == [
        (1, 0),
        (1, 0),
        (1, 1),
    ]


def test_remax_subtracts_the_greedy_responses_score(run):
    model, tokenizer = oracle.load(run.model), tiny.tokenizer()
    for sample in run.train("algorithm=remax", "rollout.n=1").samples(1):
        ids = model.generate(torch.tensor([sample["prompt_ids"]]), do_sample=False, max_new_tokens=10)[0]
        answer = tokenizer.decode(ids[len(sample["prompt_ids"]) :]).removesuffix(tokenizer.eos_token)
        assert sample["greedy_score"] == rewards.compute_score(answer)


def test_primes_reward_model_learns_outcomes_and_gives_process_rewards(run):
    optim = [f"algorithm.prime.optim.{setting}" for setting in ("lr=1e-2", "betas=[0,0.9]", "clip_grad=1e9")]
    settings = [
        "algorithm=prime",
        "custom_reward_function.name=coin",
        "trainer.total_training_steps=2",
        "trainer.save_freq=1",
    ]
    samples = run.train(*settings, *optim).samples(2)
    assert all(0.2 <= mean(formulas.scores(formulas.siblings(sample, samples))) <= 0.8 for sample in samples)
    reference = [row.detach() for row in formulas.log_probs(oracle.load(run.model), samples)]
    before, after = (oracle.load(run.role(step, "reward_model") / "huggingface") for step in (1, 2))

    def implicit_rewards(model):
        return [0.05 * (own - ref) for own, ref in zip(formulas.log_probs(model, samples), reference, strict=True)]

    right = torch.stack([row.sum() for row in implicit_rewards(before)]).sigmoid()
    outcome = torch.tensor(formulas.scores(samples))
    cross_entropy = -(outcome * right.log() + (1 - outcome) * (1 - right).log()).mean()
    assert_gradient(run.role(2, "reward_model"), before, cross_entropy)
    assert_rows(samples, "process_rewards", implicit_rewards(after), 1e-5)


def test_spin_refreshes_its_reference_and_resumes_with_it(run):
    settings = ["algorithm=spin", "algorithm.ref_update_freq=3", "trainer.save_freq=1", *KEEP_GRADIENT]
    run.train(*settings, "trainer.total_training_steps=3").train(*settings, "trainer.total_training_steps=4")
    assert [abs(line["actor/rewards_margins"]) < 1e-6 for line in run.metrics.values()] == [True, False, True, False]
    actor, reference, samples = *(oracle.load(run.role(step) / "huggingface") for step in (3, 2)), run.samples(4)
    loss = formulas.loss("spin", samples, formulas.log_probs(actor, samples), formulas.log_probs(reference, samples))
    assert_gradient(run.role(4), actor, loss)


def test_spin_skips_a_batch_of_ties(run):
    run.train("algorithm=spin", "custom_reward_function.name=constant")
    torch.testing.assert_close(
        oracle.load(run.role(1) / "huggingface").state_dict(), oracle.load(run.model).state_dict()
    )


def test_dapo_refills_its_batch_and_penalises_length(run):
    overlong = ["+reward_model.reward_kwargs.overlong_buffer_cfg.len=4", "reward.overlong_buffer.penalty_factor=0.5"]
    run.train(
        "algorithm=dapo", "rollout.n=2", "custom_reward_function.name=coin", "trainer.total_training_steps=3", *overlong
    )
    assert sum(line["training/groups_rejected"] for line in run.metrics.values()) > 0
    position = 0
    for step, line in run.metrics.items():
        samples, position = run.samples(step), position + line["training/groups_sampled"]
        assert len(samples) == 8 and samples[-1]["group"] == position - 1  # The next step starts at the next prompt.
        for sample in samples:
            assert {rewards.coin(other["output"]) for other in formulas.siblings(sample, samples)} == {True, False}
            penalty = min(0, -(formulas.length(sample) - (10 - 4)) / 4 * 0.5)
            assert sample["score"] == pytest.approx((zlib.crc32(sample["output"].encode()) % 3 == 0) + penalty)


@pytest.mark.parametrize(("limit", "seen"), [(2, 8), (0, 12)])
def test_a_filter_that_rejects_everything_says_so_and_saves(run, limit, seen):
    with pytest.raises(UserError, match=rf"only 0 of {seen} groups passed algorithm\.filter_groups"):
        run.train(
            "algorithm=dapo",
            "custom_reward_function.name=constant",
            f"algorithm.filter_groups.max_num_gen_batches={limit}",
        )
    assert (run.role(0) / "huggingface/config.json").exists()


def test_data_that_ends_during_a_refill_says_so_and_saves(run, caplog):
    caplog.set_level("INFO")
    settings = ["custom_reward_function.name=coin", "trainer.total_epochs=2", "trainer.total_training_steps=null"]
    run.train("algorithm=dapo", "rollout.n=2", *settings)
    assert "the data ended (trainer.total_epochs) while refilling" in caplog.text
    assert max(run.metrics) < 6 and run.role(max(run.metrics)).exists()


def test_each_sample_is_trained_at_the_temperature_that_drew_it(run):
    settings = ["rollout.temperature=1.5", "rollout.temperature_schedule=linear", "rollout.final_temperature=0.5"]
    settings += [
        "algorithm.rollout_correction.rollout_is=token",
        "trainer.total_training_steps=3",
        "trainer.save_freq=1",
    ]
    run.train(*settings, *KEEP_GRADIENT)
    assert [run.samples(step)[0]["temperature"] for step in (1, 2, 3)] == [1.5, 1, 0.5]
    for line in run.metrics.values():
        assert abs(line["rollout_corr/kl"]) < 1e-5 and line["actor/rollout_is_mean"] == pytest.approx(1, abs=1e-4)
    model = oracle.load(run.role(2) / "huggingface")
    log_probs = formulas.log_probs(model, run.samples(3))
    assert_gradient(run.role(3), model, formulas.loss("grpo", run.samples(3), log_probs, log_probs))
