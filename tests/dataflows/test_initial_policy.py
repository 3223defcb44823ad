"""A run that goes on from an adapter has that policy as its reference, and not the base model."""

import json
import math
import zlib
from dataclasses import replace

import pytest
import torch
import yaml

from tests.support import oracle
from tests.support.adapters import load_adapted, save_adapter
from tests.support.matrices import more
from tests.support.runs import write_lines
from verl_like import UserError
from verl_like.algorithms import ClippedPolicy
from verl_like.cli.commands import run_host

PAIRS = [("a cat", " purrs", " is a loud bird"), ("the ox", " pulls carts", " no"), ("hens", " lay", " swim far")]


@pytest.fixture(scope="module")
def adapter(model_path, tmp_path_factory):
    return save_adapter(model_path(), tmp_path_factory.mktemp("adapter"))


@pytest.fixture
def dpo(adapter, tmp_path):
    rows = [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in PAIRS]
    data = [f"data.train_files={write_lines(tmp_path / 'pairs.jsonl', rows)}", "data.train_batch_size=3"]
    return ["algorithm=dpo", f"model.lora_adapter_path={adapter}", *data]


def assert_computes(role, model, batch):
    with torch.no_grad():
        rows = zip(batch["prompt_ids"], batch.split(batch["response_ids"]), strict=True)
        expected = torch.cat([oracle.log_probs(model, prompt, response.tolist()) for prompt, response in rows])
    torch.testing.assert_close(role.log_probs(batch), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        [],
        more(["model.dtype=bfloat16"]),
        pytest.param(
            ["trainer.launcher=ray", "trainer.n_gpus_per_node=2", "actor.param_offload=true"],
            marks=[pytest.mark.cluster, pytest.mark.exhaustive],
        ),
    ],
)
def test_dpo_from_an_adapter_starts_at_ln_2_and_resumes_exactly(run, dpo, tmp_path, settings):
    unbroken = replace(run, directory=tmp_path / "unbroken").train(*dpo, *settings, "trainer.total_training_steps=3")
    losses = [unbroken.metrics[step]["train/loss"] for step in (1, 2, 3)]
    assert losses[0] == pytest.approx(math.log(2), abs=1e-5) and losses[2] < losses[1] < 0.9 * losses[0]
    for steps in (2, 3):
        run.train(*dpo, *settings, f"trainer.total_training_steps={steps}")
    assert run.metrics[3]["train/loss"] == losses[2] and not run.role(3, "reference").exists()


@pytest.mark.parametrize("settings", [[], more(["ref.strategy=megatron", "teacher.strategy=megatron"])])
def test_every_form_of_the_initial_policy_is_pefts_model_while_the_actor_trains(run, adapter, settings):
    expected = load_adapted(run.model, adapter)

    def dataflow(job):
        reference, teacher, actor = job.reference(own_weights=True), job.teacher(), job.actor()
        for batch in job.steps(job.rollout(actor).sample()):
            batch["advantages"] = torch.linspace(-1, 1, len(batch))
            actor.update(batch, ClippedPolicy())
            trained = actor.log_probs(batch)
            for role in (reference, teacher):
                assert_computes(role, expected, batch)
            reference.copy_from(teacher)
            assert_computes(reference, expected, batch)
            assert torch.equal(actor.log_probs(batch), trained)
            assert (trained - teacher.log_probs(batch)).abs().max() > 0.1

    run.train(f"model.lora_adapter_path={adapter}", "trainer.total_training_steps=2", *settings, dataflow=dataflow)
    assert set(run.metrics) == {1, 2}


@pytest.mark.exhaustive
def test_a_tenant_has_its_own_initial_adapter_as_its_reference(run, adapter, tmp_path):
    tenants = {"continued": {"model.lora_adapter_path": str(adapter)}, "new": {"model.lora_rank": 2}}
    for name, keys in tenants.items():
        (directory := tmp_path / "runs" / name).mkdir(parents=True)
        (directory / "run.yaml").write_text(yaml.safe_dump(keys))
    settings = ["actor.use_kl_loss=true", "trainer.total_training_steps=2", "trainer.rollout_data_dir=null"]
    run_host(run.overrides(f"host.directory={tmp_path / 'runs'}", "host.stay=false", *settings))
    for name in tenants:
        metrics = replace(run, directory=tmp_path / "runs" / name).metrics
        assert metrics[1]["actor/kl_loss"] < 1e-8 and metrics[2]["actor/kl_loss"] > 1e-4


@pytest.mark.exhaustive
def test_primes_reward_model_starts_as_its_reference(run, adapter, tmp_path):
    prime = ["algorithm=prime", f"model.lora_adapter_path={adapter}", "algorithm.prime.optim.lr=0"]
    run.train(*prime, "algorithm.prime.accuracy_lower_bound=0", "algorithm.prime.accuracy_upper_bound=1")
    merged = load_adapted(run.model, adapter).merge_and_unload().state_dict()
    torch.testing.assert_close(oracle.load(run.role(1, "reward_model") / "huggingface").state_dict(), merged)
    with pytest.raises(UserError, match=r"Set algorithm\.prime\.model\.lora_adapter_path"):
        replace(run, directory=tmp_path / "lora").train(*prime, "algorithm.prime.model.lora_rank=2")


@pytest.mark.exhaustive
def test_a_run_that_began_with_the_base_as_its_reference_keeps_it(run, dpo):
    run.train(*dpo)
    state = json.loads((file := run.directory / "global_step_1/job.json").read_text())
    del state["checksum"], state["history"][0]["inputs"]["reference_has_adapter"]
    file.write_text(json.dumps({**state, "checksum": zlib.crc32(json.dumps(state).encode())}))

    def dataflow(job):
        for batch in job.steps(job.examples(job.actor())):
            assert_computes(job.reference(), oracle.load(run.model), batch)

    for steps in (2, 3):
        assert steps in run.train(*dpo, f"trainer.total_training_steps={steps}", dataflow=dataflow).metrics
