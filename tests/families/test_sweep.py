"""Whole runs on every family, against plain Transformers run one sequence at a time."""

import pytest
import torch
import transformers

from tests.families.table import PAGE, read_rows
from tests.support import oracle, tiny
from tests.support.adapters import load_adapted
from tests.support.matrices import only
from tests.support.runs import KEEP_GRADIENT, Run, write_lines
from verl_like import Job, load_config
from verl_like.dataflows import load_dataflow
from verl_like.models.loading import ModelSource
from verl_like.models.wrapper import HFModelWrapper

FAMILIES = sorted(tiny.ALL_FAMILIES.keys() - {"llama3"})
# Responses outgrow every window, chunk and top-k, and the budget makes several micro-batches, each of whole groups.
SETTINGS = ["data.max_response_length=24", "actor.ppo_max_token_len_per_gpu=256", "trainer.save_freq=1"]
TOLERANCE = {"atol": 2e-4, "rtol": 0}


@pytest.fixture
def run(tmp_path, model_path, platform, family):
    return Run(tmp_path / "run", model_path(family), platform.name)


def log_probs(model, samples):
    return [oracle.log_probs(model, sample["prompt_ids"], sample["response_ids"]) for sample in samples]


@torch.no_grad()
def assert_engine_sampled_from(model, samples):
    reported = torch.tensor([value for sample in samples for value in sample["rollout_log_probs"]])
    torch.testing.assert_close(reported, torch.cat(log_probs(model, samples)), **TOLERANCE)


def assert_grpo_step_matches(run):
    """Check the first step's log-probs and gradient. Return whether each group's prompt was computed once."""
    model, samples = oracle.load(run.model), run.samples(1)
    assert max(len(sample["response_ids"]) for sample in samples) == 24
    assert_engine_sampled_from(model, samples)
    advantages = [torch.tensor(sample["advantages"]) for sample in samples]
    terms = [-advantage * each for advantage, each in zip(advantages, log_probs(model, samples), strict=True)]
    expected = oracle.gradient(model, oracle.aggregate(terms, "token-mean"))
    expected = {name: value for name, value in expected.items() if not name.endswith("expert_bias")}  # It is frozen.
    oracle.assert_same_gradient(oracle.saved_gradient(run.role(1), expected), expected)
    prompts = {sample["group"]: len(sample["prompt_ids"]) for sample in samples}
    responses = sum(len(sample["response_ids"]) - 1 for sample in samples)
    return run.metrics[1]["actor/computed_tokens"] <= sum(prompts.values()) + responses


def test_the_table_lists_the_families_of_the_sweep(request):
    if request.config.getoption("--write-docs"):
        pytest.skip("the table is being written")
    rows = read_rows(PAGE.read_text())
    assert sorted(rows) == FAMILIES
    assert all(cell for row in rows.values() for cell in row.values())


@pytest.mark.parametrize("family", only(["qwen3_next"], FAMILIES))
def test_grpo_on_one_worker(run, family, platform, table):
    run.train(*SETTINGS, *KEEP_GRADIENT, "trainer.total_training_steps=2")
    table.record(family, "Shared prefixes", assert_grpo_step_matches(run))
    assert_engine_sampled_from(oracle.load(run.role(1) / "huggingface"), run.samples(2))
    is_packed = HFModelWrapper(ModelSource(run.model), "lm", platform).uses_packing
    table.record(family, "Packing", is_packed)
    table.record(family, "Built-in engine", "paged" if is_packed else "batched")


@pytest.mark.cluster
@pytest.mark.parametrize("family", only(["gpt_oss", "deepseek_v32", "nemotron_h"], FAMILIES))
def test_grpo_on_two_workers(run, family, two_workers, table):
    settings, resources = two_workers
    config = load_config(run.overrides(*SETTINGS, *KEEP_GRADIENT, *settings))
    with Job(config, resources=resources) as job:
        load_dataflow(config)(job)
    table.record(family, "Shared prefixes", assert_grpo_step_matches(run))


@pytest.mark.parametrize("family", only(["llama4_text"], FAMILIES))
def test_ppo_trains_a_critic_that_transformers_loads(run, family, table):
    seen = []

    def dataflow(job):
        critic, values = job.critic(), job.critic().values

        def record_values(batch):
            seen.append((batch, values(batch)))
            return seen[-1][1]

        critic.values = record_values
        load_dataflow(job.config)(job)

    run.train(*SETTINGS, "algorithm=ppo", "critic.optim.lr=1e-2", "trainer.total_training_steps=3", dataflow=dataflow)
    assert run.metrics[2]["critic/grad_norm"] > 0 and run.metrics[2]["actor/grad_norm"] > 0
    (batch, values), critic = seen[2], oracle.load_critic(run.role(2, "critic") / "huggingface", trust_remote_code=True)
    rows = zip(batch["prompt_ids"], batch.split(batch["response_ids"]), strict=True)
    expected = torch.cat([oracle.logits(critic, prompt, response.tolist())[:, 0] for prompt, response in rows])
    assert expected.std() > 0.01
    torch.testing.assert_close(values, expected.detach(), **TOLERANCE)
    assert_engine_sampled_from(oracle.load(run.role(2) / "huggingface"), run.samples(3))
    table.record(family, "Critic", True)


@pytest.mark.parametrize("family", only([], FAMILIES))
def test_lora_trains_and_both_exports_load(run, family, table):
    run.train(*SETTINGS, "model.lora_rank=4", "trainer.total_training_steps=2")
    samples = run.samples(2)
    assert_engine_sampled_from(oracle.load(run.role(1) / "huggingface"), samples)
    assert_engine_sampled_from(load_adapted(run.model, run.role(1) / "lora_adapter"), samples)
    with pytest.raises(AssertionError, match="not close"):
        assert_engine_sampled_from(oracle.load(run.model), samples)
    table.record(family, "LoRA", True)


@pytest.mark.parametrize("family", only(["lfm2"], FAMILIES))
def test_a_trained_reward_model_scores_as_transformers_does(run, family, model_path, tmp_path):
    pairs = [{"prompt": "a cat", "chosen": " purrs", "rejected": " is a very loud bird"}] * 4
    data = write_lines(tmp_path / "pairs.jsonl", pairs)
    run.train("algorithm=rm", f"data.train_files={data}", "trainer.total_training_steps=2", "trainer.total_epochs=2")
    final = run.directory / "final_model"
    rl = Run(tmp_path / "rl", model_path(), run.device)
    rl.train("reward.reward_model.enable=true", f"reward.reward_model.model_path={final}", "reward.style=model")
    model = oracle.load_reward_model(final, trust_remote_code=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(final)
    samples = [sample for sample in rl.samples(1) if "<" not in sample["output"]]
    texts = [f"{sample['input']}{sample['output']}</s>" for sample in samples]
    expected = [model(torch.tensor([tokenizer(text).input_ids])).logits.item() for text in texts]
    assert max(expected) - min(expected) > 0.01
    assert [sample["score"] for sample in samples] == pytest.approx(expected, abs=2e-4)
