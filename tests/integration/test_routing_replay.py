"""Runs with routing replay: the update uses the experts that generation chose, whatever an episode went through."""

from collections import Counter
from functools import cache

import numpy as np
import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from tests.support import engines, oracle, routing
from tests.support.episodes import CALLS, LONG, TEMPLATE
from tests.support.matrices import more
from tests.support.scripted import tools
from tests.support.staleness import STAGGERED
from verl_like import ConfigError, load_config
from verl_like.algorithms import ClippedPolicy
from verl_like.batch.routed_experts import ROUTED_EXPERTS

R3 = "actor.router_replay.mode=R3"
RECORD = "rollout.enable_rollout_routing_replay=true"
MANY_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4}
WIDE_AND_DEEP = {"hidden_size": 256, "num_hidden_layers": 4}


def sample_and_update(run, *settings):
    """Train, and return each step's rows, and every (token, experts of each layer) that an update ran."""
    steps, passes = [], []

    def watch(module, args):
        if not torch.is_grad_enabled():  # Under staleness, the engine generates meanwhile.
            return
        if isinstance(module, torch.nn.Embedding):
            passes.append([args[0].flatten().tolist()])
        elif type(module).__name__.endswith("Experts"):
            passes[-1].append(list(map(tuple, args[1].sort().values.tolist())))

    def flow(job):
        actor = job.actor()
        for batch in job.steps(job.rollout(actor).sample()):
            batch["advantages"] = torch.linspace(-1, 1, len(batch))
            with register_module_forward_pre_hook(watch):
                actor.update(batch, ClippedPolicy())
            steps.append(batch.to_dicts())

    run.train("model.enable_gradient_checkpointing=false", *settings, dataflow=flow)
    return steps, Counter(token for columns in passes for token in zip(*columns, strict=True))


def count_distinct_tokens(rows):
    """Count every (token, experts of each layer) of the engine's records, once for the rows that share it."""
    prefixes = set()
    for row in rows:
        token_ids, experts = [*row["prompt_ids"], *row["response_ids"][:-1]], np.concatenate(row[ROUTED_EXPERTS])
        tokens = [(token, *map(tuple, layers)) for token, layers in zip(token_ids, experts.tolist(), strict=True)]
        prefixes |= {tuple(tokens[: end + 1]) for end in range(len(tokens))}
    return Counter(prefix[-1] for prefix in prefixes)


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        # The engine must differ from the trainer. With AVX2 they round a small model alike, but not in FP8.
        ([R3, "rollout.quantization=fp8"], {}),
        more([R3], WIDE_AND_DEEP),
        more([RECORD, "model.lora_rank=4"], WIDE_AND_DEEP),
    ],
)
def test_in_bfloat16_the_update_has_the_engines_experts_only_with_replay(run, model_path, settings, size):
    run.model = model_path("qwen3_moe", **MANY_EXPERTS, **size)
    common = ["model.dtype=bfloat16", "data.max_response_length=40"]
    [rows], trained = sample_and_update(run, *common, *settings)
    assert trained == count_distinct_tokens(rows)
    assert run.metrics[1]["actor/computed_tokens"] == trained.total()
    assert len({id(row[ROUTED_EXPERTS][0]) for row in rows}) == 4  # A group's rows hold one record of their prompt.

    run.directory /= "without"
    [rows], trained = sample_and_update(run, *common, *settings, RECORD, "actor.router_replay.mode=disabled")
    assert trained.total() == count_distinct_tokens(rows).total() and trained != count_distinct_tokens(rows)
    assert (
        0 < run.metrics[1]["actor/router/layer_mismatch_share"] <= run.metrics[1]["actor/router/mismatch_share"] < 0.5
    )


@pytest.mark.parametrize("case", [engines.case(name, more=True) for name in ("hf", "hf-process", *engines.REAL)])
def test_a_tool_episode_has_experts_for_its_replies_too(run, model_path, platform, case):
    if case == ("vllm",) and platform.is_cpu:
        pytest.skip("vLLM's model runner for CPUs returns no routed experts")
    run.model = model_path("qwen3_moe", template=TEMPLATE, words=CALLS, moe_intermediate_size=64, **engines.WIDE)
    engine = (
        [f"rollout.python={engines.python('hf')}", "rollout.name=hf"]
        if case == ("hf-process",)
        else engines.settings(*case)
    )
    [rows], trained = sample_and_update(run, R3, tools("echo"), *LONG, "rollout.n=6", *engine)
    assert trained == count_distinct_tokens(rows) and any(0 in row["response_mask"] for row in rows)
    model = oracle.load(run.model)
    for row in rows:
        expected = routing.own_experts(model, [*row["prompt_ids"], *row["response_ids"][:-1]])
        np.testing.assert_array_equal(np.concatenate(row[ROUTED_EXPERTS]), expected)
    assert run.metrics[1]["actor/router/mismatch_share"] == 0


@pytest.mark.exhaustive
def test_a_partial_rollout_keeps_the_experts_that_sampled_each_token(run, model_path):
    run.model = model_path("qwen3_moe")
    steps, trained = sample_and_update(run, R3, *STAGGERED, "trainer.total_training_steps=4", "rollout.max_staleness=2")
    assert trained == sum(map(count_distinct_tokens, steps), Counter())
    load = cache(lambda version: oracle.load(run.role(version) / "huggingface" if version else run.model))
    num_partial = 0
    for row in (row for rows in steps for row in rows):
        token_ids, experts = [*row["prompt_ids"], *row["response_ids"][:-1]], np.concatenate(row[ROUTED_EXPERTS])
        versions = np.array(row["version"][:1] * (len(row["prompt_ids"]) - 1) + row["version"])
        for version in set(row["version"]):
            assert (routing.own_experts(load(version), token_ids) == experts)[versions == version].all()
        num_partial += len(set(row["version"])) > 1
    assert num_partial and run.metrics[4]["actor/router/mismatch_share"] > 0


@pytest.mark.exhaustive
def test_a_resumed_run_with_a_critic_a_reference_and_validation_has_the_same_bits(run, model_path):
    run.model = model_path("qwen3_moe", **MANY_EXPERTS)
    data = run.directory / "data.jsonl"
    settings = [R3, "algorithm=ppo", "model.dtype=bfloat16", "actor.use_kl_loss=true", "actor.ppo_mini_batch_size=2"]
    settings += ["trainer.total_training_steps=2", "trainer.save_freq=1", f"data.val_files={data}"]
    first = run.train(*settings).role(1).parent
    whole = oracle.stored_tensors(run.role(2))
    run.directory /= "resumed"
    resumed = oracle.stored_tensors(run.train(*settings, f"trainer.resume_from_path={first}").role(2))
    assert all(torch.equal(resumed[name], tensor) for name, tensor in whole.items())
    assert "actor/router/mismatch_share" in run.metrics[2] and "critic/router/mismatch_share" not in run.metrics[2]


@pytest.mark.parametrize(
    "setting",
    [R3, RECORD, *(f"actor_rollout_ref.actor.{name}.router_replay.mode=R3" for name in ("megatron", "veomni"))],
)
def test_each_of_verls_keys_turns_it_on(setting):
    assert load_config([setting]).actor.router_replay.mode == "R3"


def test_r2_is_refused():
    with pytest.raises(ConfigError, match="R3"):
        load_config(["actor.router_replay.mode=R2"])


@pytest.mark.cluster
@pytest.mark.exhaustive
def test_under_ray_the_driver_loads_no_experts_and_the_update_is_the_same(run, model_path):
    from tests.support.by_reference import watching_the_driver

    run.model = model_path("qwen3_moe", **MANY_EXPERTS)
    sample_and_update(run, R3)
    expected = run.metrics[1]
    run.directory /= "ray"
    with watching_the_driver():
        [rows], _ = sample_and_update(run, R3, "trainer.launcher=ray")
    assert {type(part.bulk).__name__ for row in rows for part in row[ROUTED_EXPERTS]} == {"StoredBulk"}
    for name in ("actor/grad_norm", "actor/computed_tokens", "actor/router/mismatch_share"):
        assert run.metrics[1][name] == pytest.approx(expected[name], rel=1e-5)
