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
from verl_like.training.fsdp import FSDPEngine
from verl_like.training.memory import estimate_activations, measure_activations


def hf_config(model_type, *, layers, hidden, mlp, heads, kv_heads, vocab, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp, "vocab_size": vocab}
    return transformers.AutoConfig.for_model(
        model_type, num_attention_heads=heads, num_key_value_heads=kv_heads, **sizes, **more
    )


# With the billions of parameters that their model cards give.
MODELS = {
    "Qwen/Qwen2.5-7B-Instruct": (
        7.61,
        hf_config("qwen2", layers=28, hidden=3584, mlp=18944, heads=28, kv_heads=4, vocab=152064),
    ),
    "meta-llama/Llama-3.1-8B-Instruct": (
        8.03,
        hf_config("llama", layers=32, hidden=4096, mlp=14336, heads=32, kv_heads=8, vocab=128256),
    ),
    "meta-llama/Llama-3.1-70B-Instruct": (
        70.6,
        hf_config("llama", layers=80, hidden=8192, mlp=28672, heads=64, kv_heads=8, vocab=128256),
    ),
    "Qwen/Qwen3-30B-A3B": (
        30.5,
        hf_config(
            "qwen3_moe",
            layers=48,
            hidden=2048,
            mlp=6144,
            heads=32,
            kv_heads=4,
            vocab=151936,
            head_dim=128,
            moe_intermediate_size=768,
        ),
    ),
    "~/models/DeepSeek-V3-bf16": (671, transformers.DeepseekV3Config()),
}
EXAMPLES = sorted(path for path in ROOT.glob("examples/scale/*.yaml") if path.stem != "common")


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    """For each model, the override that names a directory with its config and no weights."""
    directories = {name: tmp_path_factory.mktemp("shape") for name in MODELS}
    for name, directory in directories.items():
        MODELS[name][1].save_pretrained(directory)
    return {name: f"model.path={directory}" for name, directory in directories.items()}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_every_example_fits_the_cluster_that_it_names(shapes, example):
    name = load_config([], str(example)).model.path
    plan = make_plan(load_config([shapes[name]], str(example)))
    assert plan.shortage is None
    assert plan.parameters / 1e9 == pytest.approx(MODELS[name][0], rel=0.005)
    assert plan.fleets[0].sync_bytes == 2 * plan.parameters


@pytest.mark.parametrize(
    ("name", "settings", "complaint"),
    [
        ("Qwen/Qwen2.5-7B-Instruct", ["trainer.n_gpus_per_node=2", "algorithm=ppo"], "does not fit"),
        ("meta-llama/Llama-3.1-70B-Instruct", ["trainer.n_gpus_per_node=8", "algorithm=grpo"], "does not fit"),
        ("Qwen/Qwen3-30B-A3B", ["trainer.n_gpus_per_node=8", "algorithm=grpo", "actor.fsdp_size=3"], "cannot work"),
        (
            "Qwen/Qwen2.5-7B-Instruct",
            ["trainer.n_gpus_per_node=8", "algorithm=ppo", "critic.context_parallel_size=3"],
            "cannot work",
        ),
    ],
)
def test_the_printed_suggestion_is_valid_overrides_that_resolve_the_complaint(
    shapes, capsys, name, settings, complaint
):
    settings = [shapes[name], "plan.device_memory_gb=79", *settings]
    show_plan(settings)
    before, suggestion = capsys.readouterr().out.split("This fits:")
    assert complaint in before
    show_plan([*settings, *suggestion.split()])
    output = capsys.readouterr().out
    assert "It fits" in output and re.search(r"actor update +\d", output) and "A weight sync moves" in output


def test_a_run_that_never_generates_is_given_no_rollout_settings(shapes, capsys):
    cluster = ["plan.device_memory_gb=79", "trainer.n_gpus_per_node=8"]
    show_plan([shapes["meta-llama/Llama-3.1-70B-Instruct"], "algorithm=sft", *cluster])
    assert "rollout." not in capsys.readouterr().out.split("This fits:")[1]


def planned(shapes, name, *settings):
    """Plan GRPO on a node of eight 80 GB GPUs. Return the plan, and its phases by name."""
    basis = [shapes[f"Qwen/{name}"], "algorithm=grpo", "plan.device_memory_gb=79.6", "trainer.n_gpus_per_node=8"]
    plan = make_plan(load_config([*basis, "rollout.name=vllm", *settings]))
    return plan, {phase.name: phase for phase in plan.phases}


# Qwen2.5-7B by hand. A layer has Q and O, K and V of 4 heads of 128, three biases, SwiGLU's three matrices, two norms.
LAYER_7B = 2 * 3584 * 3584 + 2 * 3584 * 512 + (3584 + 2 * 512) + 3 * 3584 * 18944 + 2 * 3584
OUTSIDE_LAYERS_7B = 2 * 152064 * 3584 + 3584  # The embedding, the untied LM head and the last norm.
PARAMETERS_7B = 28 * LAYER_7B + OUTSIDE_LAYERS_7B


@pytest.mark.parametrize(("settings", "shards"), [([], 8), (["trainer.nnodes=2"], 16), (["actor.fsdp_size=4"], 4)])
def test_fsdp_needs_zero_3s_16_bytes_a_parameter_over_its_shards(shapes, settings, shards):
    short = ["data.max_prompt_length=1", "data.max_response_length=1", "actor.ppo_max_token_len_per_gpu=2"]
    plan, phases = planned(shapes, "Qwen2.5-7B-Instruct", "actor.use_kl_loss=true", *short, *settings)
    assert plan.parameters == PARAMETERS_7B
    # Between updates: float32 master weights and two moments. A frozen model has only its bfloat16 weights.
    assert phases["generation"].memory["actor"] == 12 * PARAMETERS_7B / shards
    assert phases["generation"].memory["reference"] == 2 * PARAMETERS_7B / shards
    # An update adds float32 gradients. What is not sharded is at most what is outside the layers and two layers, each
    # with 2 bytes of all-gathered weights and 6 of gradients that wait for the reduce-scatter.
    unsharded = phases["actor update"].memory["actor"] - 16 * PARAMETERS_7B / shards
    assert 2 * (OUTSIDE_LAYERS_7B + 2 * LAYER_7B) < unsharded < 8 * (OUTSIDE_LAYERS_7B + 2 * LAYER_7B)


def test_the_built_in_engine_needs_its_weights_and_a_steps_kv_cache(shapes):
    step = ["data.train_batch_size=16", "rollout.n=4", "data.max_prompt_length=100", "data.max_response_length=50"]
    plan, phases = planned(shapes, "Qwen2.5-7B-Instruct", "rollout.name=hf", *step)
    # Each of 8 replicas has 2 groups. A token has K and V, in 28 layers of 4 KV heads of 128, in bfloat16.
    kv_cache = 2 * (100 + 4 * 50) * (2 * 28 * 4 * 128 * 2)
    assert plan.fleets[0].replicas == 8 and phases["generation"].memory["rollout"] == 2 * PARAMETERS_7B + kv_cache
    # The samples that have finished stay in the prefix cache.
    _, phases = planned(shapes, "Qwen2.5-7B-Instruct", "rollout.name=hf", *step, "rollout.max_num_seqs=2")
    assert phases["generation"].memory["rollout"] == 2 * PARAMETERS_7B + kv_cache


@pytest.mark.parametrize("settings", [[], ["model.dtype=bfloat16"], ["model.lora_rank=4"]], ids=str)
def test_the_planned_state_is_what_a_real_engine_holds(run, monkeypatch, settings):
    held, step = {}, FSDPEngine.step

    def count_bytes(tensors):
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors)

    def measure_and_step(engine, lr):
        with engine._optimizer.state() as state:
            held["moments"] = count_bytes([*state["exp_avg"].values(), *state["exp_avg_sq"].values()])
        held["weights"] = count_bytes(engine._model.parameters())
        held["gradients"] = count_bytes(each.grad for each in engine._model.parameters() if each.grad is not None)
        return step(engine, lr)

    monkeypatch.setattr(FSDPEngine, "step", measure_and_step)
    run.train("trainer.save_freq=-1", "trainer.final_model=false", *settings)
    planned_bytes = {
        phase.name: phase.memory["actor"] for phase in make_plan(load_config(run.overrides(*settings))).phases
    }
    assert planned_bytes["generation"] == held["weights"] + held["moments"]
    assert held["gradients"] and planned_bytes["actor update"] >= sum(held.values())


@pytest.mark.parametrize(("name", "nodes"), [("Qwen2.5-7B-Instruct", 1), ("Qwen3-30B-A3B", 2)])
def test_short_sequences_get_large_micro_batches_on_a_gpu(shapes, name, nodes):
    engine = ["rollout.tensor_model_parallel_size=4", "actor.optimizer_offload=true"]
    plan, _ = planned(shapes, name, f"trainer.nnodes={nodes}", *engine)
    assert plan.roles["actor"].token_budget >= 8192 and plan.shortage is None


def test_a_sharded_model_takes_larger_micro_batches_and_recomputes_some_layers(shapes):
    def roles(name, *settings):
        return planned(shapes, name, "actor.use_kl_loss=true", *settings)[0].roles

    dense, recomputed = (
        roles("Qwen2.5-7B-Instruct", f"model.enable_gradient_checkpointing={choice}") for choice in ("auto", "true")
    )
    assert dense["actor"].token_budget >= 16384 and 0 < dense["actor"].recomputed_layers < 28
    assert (recomputed["actor"].token_budget, recomputed["actor"].recomputed_layers) == (32768, 28)
    assert dense["reference"].token_budget == 32768
    # An MoE gathers all its experts for each micro-batch, and a token uses one in sixteen.
    assert roles("Qwen3-30B-A3B", "trainer.nnodes=2")["reference"].token_budget == 65536
    # With no room beside the other roles, a frozen model keeps the usual size.
    assert roles("Qwen2.5-7B-Instruct", "plan.device_memory_gb=22")["reference"].token_budget == 16384


def test_it_counts_a_sleeping_engine_its_waking_and_a_save(shapes):
    plan, phases = planned(shapes, "Qwen2.5-7B-Instruct", "actor.strategy=megatron")
    weights, asleep = 2 * plan.parameters, phases["actor update"].memory["rollout"]
    assert 2**30 < asleep == phases["actor save"].memory["rollout"] < 5 * 2**30
    assert phases["wake and weight sync"].memory["rollout"] > weights + asleep
    # bfloat16 weights, float32 gradients, and an eighth of 12 bytes. A save gathers one tensor at a time.
    held = (2 + 4 + 12 / 8) * plan.parameters
    assert held < phases["actor save"].memory["actor"] < 1.05 * held
    assert plan.checkpoint_staging_bytes == pytest.approx((12 + 2 + 2) * plan.parameters)


def test_it_counts_the_hosts_memory(shapes, capsys):
    offloads = ["actor.optimizer_offload=true", "actor.use_kl_loss=true", "ref.param_offload=true"]
    (plan, phases), (_, without) = (planned(shapes, "Qwen2.5-7B-Instruct", *each) for each in (offloads, []))
    assert phases["generation"].host - without["generation"].host == pytest.approx((8 + 2) * plan.parameters)
    assert phases["actor save"].host > phases["generation"].host and plan.shortage is None
    assert "host memory" in planned(shapes, "Qwen2.5-7B-Instruct", *offloads, "plan.host_memory_gb=128")[0].shortage


def test_a_device_that_this_machine_lacks_needs_a_stated_size(shapes, capsys):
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
