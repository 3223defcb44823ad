"""`verl-like plan`, on the shapes of real models and none of their weights."""

import re

import pytest
import transformers

from tests.support.runs import ROOT
from verl_like import load_config
from verl_like.cli.commands import show_plan
from verl_like.models.loading import ModelSource
from verl_like.models.wrapper import HFModelWrapper
from verl_like.parallel.dims import ParallelDims
from verl_like.platforms import get_platform
from verl_like.preflight.plan import make_plan
from verl_like.training.memory import estimate_activations, measure_activations


def dense(family, layers, width, inner, heads, key_heads, words, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "vocab_size": words}
    return transformers.AutoConfig.for_model(
        family, num_attention_heads=heads, num_key_value_heads=key_heads, **sizes, **more
    )


# With the billions of parameters that their model cards give.
MODELS = {
    "Qwen/Qwen2.5-7B-Instruct": (7.61, dense("qwen2", 28, 3584, 18944, 28, 4, 152064)),
    "meta-llama/Llama-3.1-8B-Instruct": (8.03, dense("llama", 32, 4096, 14336, 32, 8, 128256)),
    "meta-llama/Llama-3.1-70B-Instruct": (70.6, dense("llama", 80, 8192, 28672, 64, 8, 128256)),
    "Qwen/Qwen3-30B-A3B": (
        30.5,
        dense("qwen3_moe", 48, 2048, 6144, 32, 4, 151936, head_dim=128, moe_intermediate_size=768),
    ),
    "~/models/DeepSeek-V3-bf16": (671, transformers.DeepseekV3Config()),
}
EXAMPLES = sorted(path for path in ROOT.glob("examples/scale/*.yaml") if path.stem != "common")


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    directories = {name: tmp_path_factory.mktemp("shape") for name in MODELS}
    for name, directory in directories.items():
        MODELS[name][1].save_pretrained(directory)
    return {name: f"model.path={directory}" for name, directory in directories.items()}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_every_example_fits_the_cluster_that_it_names(shapes, example):
    name = load_config([], str(example)).model.path
    plan = make_plan(load_config([shapes[name]], str(example)))
    assert plan.shortage is None
    assert plan.parameters / 1e9 == pytest.approx(MODELS[name][0], rel=0.005) and plan.sync_bytes == 2 * plan.parameters


@pytest.mark.parametrize(
    ("name", "settings", "complaint"),
    [
        ("Qwen/Qwen2.5-7B-Instruct", ["trainer.n_gpus_per_node=2", "algorithm=ppo"], "does not fit"),
        ("meta-llama/Llama-3.1-70B-Instruct", ["trainer.n_gpus_per_node=8", "algorithm=grpo"], "does not fit"),
        ("Qwen/Qwen3-30B-A3B", ["trainer.n_gpus_per_node=8", "algorithm=grpo", "actor.fsdp_size=3"], "cannot work"),
    ],
)
def test_what_it_suggests_fits(shapes, capsys, name, settings, complaint):
    settings = [shapes[name], "plan.device_memory_gb=79", *settings]
    show_plan(settings)
    before, suggestion = capsys.readouterr().out.split("This fits:")
    assert complaint in before
    show_plan([*settings, *suggestion.split()])
    output = capsys.readouterr().out
    assert "It fits" in output and re.search(r"actor update +\d", output) and "A weight sync moves" in output


def planned(shapes, name, *settings):
    basis = [shapes[f"Qwen/{name}"], "algorithm=grpo", "plan.device_memory_gb=79.6", "trainer.n_gpus_per_node=8"]
    plan = make_plan(load_config([*basis, "rollout.name=vllm", *settings]))
    return plan, {phase.name: phase for phase in plan.phases}


@pytest.mark.parametrize(("name", "nodes"), [("Qwen2.5-7B-Instruct", 1), ("Qwen3-30B-A3B", 2)])
def test_short_sequences_get_large_micro_batches_on_a_gpu(shapes, name, nodes):
    engine = ["rollout.tensor_model_parallel_size=4", "actor.optimizer_offload=true"]
    plan, _ = planned(shapes, name, f"trainer.nnodes={nodes}", *engine)
    assert plan.roles["actor"].token_budget >= 8192 and plan.shortage is None


def test_it_counts_a_sleeping_engine_its_waking_and_a_save(shapes):
    plan, phases = planned(shapes, "Qwen2.5-7B-Instruct", "actor.strategy=megatron")
    weights, asleep = 2 * plan.parameters, phases["actor update"].memory["rollout"]
    assert 2**30 < asleep == phases["actor save"].memory["rollout"] < 5 * 2**30
    assert phases["wake and weight sync"].memory["rollout"] > weights + asleep
    # bfloat16 weights, float32 gradients, and an eighth of 12 bytes. A save gathers one tensor at a time.
    held = (2 + 4 + 12 / 8) * plan.parameters
    assert held < phases["actor save"].memory["actor"] < 1.05 * held
    assert plan.checkpoint_copy == pytest.approx((12 + 2 + 2) * plan.parameters)


def test_it_counts_the_hosts_memory(shapes, capsys):
    offloads = ["actor.optimizer_offload=true", "actor.use_kl_loss=true", "ref.param_offload=true"]
    (plan, phases), (_, without) = (planned(shapes, "Qwen2.5-7B-Instruct", *each) for each in (offloads, []))
    assert phases["generation"].host - without["generation"].host == pytest.approx((8 + 2) * plan.parameters)
    assert phases["actor save"].host > phases["generation"].host and plan.shortage is None
    assert "host memory" in planned(shapes, "Qwen2.5-7B-Instruct", *offloads, "plan.host_memory_gb=128")[0].shortage


def test_a_device_that_is_not_here_needs_a_size(shapes, capsys):
    with pytest.raises(SystemExit, match="2"):
        show_plan([shapes["Qwen/Qwen3-30B-A3B"], "trainer.device=npu"])
    assert "plan.device_memory_gb" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe", "deepseek_v3"])
def test_estimated_activations_are_near_the_measured_ones(model_path, family):
    source = ModelSource(
        model_path(family, hidden_size=128, intermediate_size=384, moe_intermediate_size=96, num_hidden_layers=4)
    )
    measured = measure_activations(HFModelWrapper(source, "lm", get_platform("cpu")))
    assert estimate_activations(source.config(), ParallelDims()).without_recompute == pytest.approx(
        measured.without_recompute, rel=0.25
    )
