"""Whole runs with Muon and in float16: they learn, resume with the same bits, and do not depend on the workers."""

from dataclasses import replace

import pytest
import torch

from tests.support import engines, oracle
from tests.support.matrices import more

MUON = ["actor.optim.optimizer=muon"]
FLOAT16 = ["model.dtype=float16"]
LORA = ["model.lora_rank=4", "model.lora_alpha=8"]
PPO = ["algorithm=ppo", "critic.optim.lr=1e-2", "critic.optim.optimizer=muon", "algorithm.use_kl_in_reward=true"]
# A sum over tokens, whose gradient overflows at the first loss scale.
OVERFLOWING = [*FLOAT16, "actor.loss_agg_mode=token-sum"]


def final_weights(run):
    return oracle.load(run.directory / "final_model").state_dict()


@pytest.mark.parametrize(
    "settings",
    [
        more([*MUON, *FLOAT16], id="both"),
        more(MUON, id="muon"),
        more([*MUON, "actor.optim.muon_match_adamw_update_rms=true"], id="muon-matched"),
        more(FLOAT16, id="float16"),
        more([*MUON, *FLOAT16, *LORA], id="lora"),
        more([*MUON, *FLOAT16, *PPO], id="ppo"),
    ],
)
def test_it_learns_to_write_early_letters(run, settings):
    task = ["custom_reward_function.name=early_letters", "data.max_response_length=7", "rollout.n=8"]
    sampling = [f"rollout.val_kwargs.{setting}" for setting in ("n=16", "do_sample=true", "temperature=1")]
    validation = [f"data.val_files={run.directory}/data.jsonl", *sampling, "trainer.test_freq=99"]
    run.train(*task, *validation, "trainer.total_training_steps=10", "trainer.save_freq=-1", *settings)
    before, after = (run.metrics[step]["val-core/letters/acc/mean@16"] for step in (0, 10))
    assert after > before + 0.25
    assert not any(metrics.get("actor/skipped_steps") for metrics in run.metrics.values())


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param([*MUON, *OVERFLOWING], id="both"),
        more([*MUON, "actor.optimizer_offload=true"], id="muon"),
        more([*MUON, *OVERFLOWING, *LORA], id="lora"),
        more([*MUON, *OVERFLOWING, *PPO], id="ppo"),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(run, settings):
    run.train(*settings, "trainer.total_training_steps=3")
    broken = replace(run, directory=run.directory / "broken")
    broken.train(*settings, "trainer.total_training_steps=1", "trainer.save_freq=1")
    broken.train(*settings, "trainer.total_training_steps=3")
    torch.testing.assert_close(final_weights(broken), final_weights(run), atol=0, rtol=0)
    if "model.dtype=float16" in settings:
        assert run.metrics[1]["actor/overflow_retries"] > 0
        for name in ("actor/loss_scale", "actor/overflow_retries"):
            assert [each[name] for each in broken.metrics.values()] == [each[name] for each in run.metrics.values()]


@pytest.mark.exhaustive
@pytest.mark.cluster
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [(MUON, 1e-3), ([*MUON, *LORA], 1e-3), (OVERFLOWING, 0.01)],
    ids=["muon", "muon-lora", "float16"],
)
def test_two_workers_take_the_steps_of_one(run, settings, tolerance):
    """One batch, for three optimizer steps: a second one would be sampled from weights that differ by rounding."""
    settings = [*settings, "actor.ppo_epochs=3", "actor.optim.lr=1e-3", "actor.optim.eps=1e-3", "export.dtype=float32"]
    run.train(*settings)
    two = replace(run, directory=run.directory / "two")
    two.train(*settings, "trainer.launcher=ray", "trainer.n_gpus_per_node=2")
    assert two.metrics[1]["actor/grad_norm"] == pytest.approx(run.metrics[1]["actor/grad_norm"], rel=tolerance)
    start, expected, actual = oracle.load(run.model).state_dict(), final_weights(run), final_weights(two)
    error = oracle.norm({name: actual[name] - expected[name] for name in start})
    assert error < tolerance * oracle.norm({name: expected[name] - start[name] for name in start})


@pytest.mark.parametrize("case", [engines.case(name, more=True) for name in engines.REAL])
def test_vllm_and_sglang_are_closer_to_the_trainer_in_float16(run, model_path, case):
    def mismatch(dtype):
        settings = [f"model.dtype={dtype}", "trainer.resume_mode=disable", "trainer.total_training_steps=2"]
        return run.train(*settings, *engines.settings(*case)).metrics[2]["training/rollout_probs_diff_mean"]

    run.model = model_path("qwen3", **engines.WIDE)
    assert mismatch("float16") < mismatch("bfloat16") / 4
