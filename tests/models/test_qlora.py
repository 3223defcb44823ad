"""QLoRA against plain LoRA by PEFT, on a base that is rounded to NF4 by the paper's formula."""

import json
import subprocess
import sys
import zlib
from dataclasses import replace

import pytest
import torch
import transformers

from tests.support import formulas, oracle
from tests.support.adapters import load_adapted
from tests.support.compiling import record_graphs
from tests.support.matrices import more
from tests.support.runs import KEEP_GRADIENT
from tests.support.weight_sync import TWO_STEPS, assert_follows_the_update
from verl_like import ConfigError, UserError, load_config
from verl_like.compat.bitsandbytes import has_bitsandbytes
from verl_like.config.sections.model import LoraSettings
from verl_like.models.loading import ModelSource
from verl_like.models.lora.base import adapt_meta_model
from verl_like.models.lora.peft import resolve_lora_adapter
from verl_like.models.quantization.layers import QuantizedLinear
from verl_like.models.quantization.nf4 import NF4
from verl_like.models.weights.dummy import replace_parameters
from verl_like.models.wrapper import HFModelWrapper
from verl_like.preflight.plan import make_plan

pytestmark = pytest.mark.skipif(not has_bitsandbytes(), reason="needs bitsandbytes")

QLORA = ["model.lora_rank=4", "model.lora_alpha=12", "model.quantization=nf4"]
WITH_KL = ["actor.use_kl_loss=true", "actor.kl_loss_coef=0.5", "actor.kl_loss_type=k2"]
TWO_WORKERS = ["trainer.launcher=ray", "trainer.n_gpus_per_node=2"]
NOT_QUANTIZED = (
    "embed",
    "wte",
    "wpe",
    "lm_head",
    "router",
    "indexer",
    ".gate.weight",
    "conv1d",
    "conv.conv",
    "A_log",
    "_bias",
)


def round_to_nf4(weight):
    """Give each weight the nearest of 16 quantiles of a normal distribution, scaled to its block's largest."""
    normal, offset = torch.distributions.Normal(0, 1), 0.9677083
    positive, negative = (normal.icdf(torch.linspace(offset, 0.5, count)[:-1]) for count in (9, 8))
    levels = torch.cat([-negative, torch.zeros(1), positive]) / positive[0]
    blocks = weight.reshape(-1, 64)
    scales = blocks.abs().amax(1, keepdim=True)
    return (levels[((blocks / scales)[..., None] - levels).abs().argmin(-1)] * scales).view_as(weight)


def save_rounded_base(path, directory):
    model = oracle.load(path)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1 and not any(part in name for part in NOT_QUANTIZED):
                weight.copy_(round_to_nf4(weight))
    model.save_pretrained(directory)
    return directory


def assert_matches_peft(run):
    """Check both steps' samples, the export, and the second gradient, whose KL is to the rounded base."""
    rounded = save_rounded_base(run.model, run.directory / "rounded")
    base, model = oracle.load(rounded), load_adapted(rounded, run.role(1) / "lora_adapter")
    assert_follows_the_update(replace(run, model=rounded))
    for step, policy in ((1, base), (2, model)):
        drawn = torch.tensor([value for sample in run.samples(step) for value in sample["rollout_log_probs"]])
        torch.testing.assert_close(torch.cat(formulas.log_probs(policy, run.samples(step))), drawn, atol=1e-3, rtol=0)

    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_" in name)
    samples = run.samples(2)
    own, reference = (formulas.log_probs(each, samples) for each in (model, base))
    terms = [
        -torch.tensor(sample["advantages"]) * (new - new.detach()).exp() + 0.5 * (new - old.detach()) ** 2 / 2
        for sample, new, old in zip(samples, own, reference, strict=True)
    ]
    gradient = oracle.gradient(model, oracle.aggregate(terms, "token-mean"))
    expected = {name.removeprefix("base_model.model."): value for name, value in gradient.items()}
    oracle.assert_same_gradient(oracle.saved_gradient(run.role(2), expected), expected)


@pytest.fixture
def built_models(monkeypatch):
    """The model of every trainer and engine that is built in this process, with its parameters at its last pass."""
    seen, forward = {}, HFModelWrapper.forward

    def record(wrapper, *args, **kwargs):
        seen[wrapper] = {name: each.detach() for name, each in wrapper.model.named_parameters()}
        return forward(wrapper, *args, **kwargs)

    monkeypatch.setattr(HFModelWrapper, "forward", record)
    return seen


OTHER_FAMILIES = ("gpt2", "gpt_oss", "llama4_text", "deepseek_v32", "nemotron_h", "qwen3_next", "lfm2", "mixtral")


@pytest.mark.contract
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", []),
        more("qwen3_moe", ["model.enable_gradient_checkpointing=true", "rollout.merge_lora=true"]),
        more("qwen2", ["model.enable_gradient_checkpointing=true", "actor.param_offload=true"]),
        *(more(family, []) for family in OTHER_FAMILIES),
    ],
)
def test_training_matches_peft_on_the_rounded_base(run, model_path, family, settings):
    run.model = model_path(family)
    assert_matches_peft(run.train(*QLORA, *TWO_STEPS, *KEEP_GRADIENT, *WITH_KL, *settings))


@pytest.mark.exhaustive
def test_quantized_layers_compile(run, monkeypatch, caplog):
    graphs = record_graphs(monkeypatch)
    assert_matches_peft(run.train(*QLORA, *TWO_STEPS, *KEEP_GRADIENT, *WITH_KL, "actor.use_torch_compile=true"))
    assert set(graphs.count_calls("nf4_matmul")) == {7} and "without torch.compile" not in caplog.text


@pytest.mark.cluster
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "settings",
    [
        ["model.enable_gradient_checkpointing=true"],
        ["actor.expert_parallel_size=2", "model.target_modules=[q_proj,o_proj]"],
    ],
)
def test_training_on_two_workers_matches_peft(run, model_path, settings):
    run.model = model_path("qwen3_moe")
    assert_matches_peft(run.train(*QLORA, *TWO_STEPS, *KEEP_GRADIENT, *WITH_KL, *TWO_WORKERS, *settings))


@pytest.mark.exhaustive
def test_it_learns_with_one_copy_of_linear_layers_in_under_a_third_of_the_bytes(run, built_models):
    task = ["custom_reward_function.name=early_letters", "data.max_response_length=7", "rollout.n=8"]
    run.train(*QLORA, *task, "model.dtype=bfloat16", "trainer.total_training_steps=10", "trainer.save_freq=-1")
    assert run.metrics[10]["critic/score/mean"] > run.metrics[1]["critic/score/mean"] + 0.25

    bfloat16_bytes = sum(
        2 * each.numel() for name, each in oracle.load(run.model).named_parameters() if "_proj" in name
    )
    trainer, engine = built_models.values()
    held = [each for name, each in engine.items() if "_proj" in name and "lora_" not in name]
    assert sum(each.nbytes for each in held) <= bfloat16_bytes / 3
    assert {name for name in trainer if "lora_" not in name} == {name for name in engine if "lora_" not in name}
    shards = {getattr(each, "_local_tensor", each).data_ptr() for each in trainer.values()}
    assert {each.data_ptr() for each in held} <= shards


@pytest.mark.parametrize("compiled", [False, more(True)])
def test_the_backward_pass_saves_no_dequantized_weight(compiled):
    layer = torch.nn.Linear(64, 96, bias=False)
    weight = round_to_nf4(layer.weight.detach())
    layer.weight_quantized = torch.nn.Parameter(NF4().quantize(layer.weight.detach(), torch.float32), False)
    del layer.weight
    QuantizedLinear.convert(layer, NF4())
    inputs, saved = torch.randn(3, 64, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        outputs = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(inputs)
    outputs.sum().backward()
    torch.testing.assert_close(outputs, inputs @ weight.T)
    torch.testing.assert_close(inputs.grad, weight.sum(0).expand(3, -1))
    assert sum(tensor.nbytes for tensor in saved) == weight.numel() * 4.5 / 8


@pytest.mark.exhaustive
def test_a_run_with_a_quantized_critic_resumes_exactly_and_only_with_the_same_base(run):
    critic = ["algorithm=ppo", "critic.model.lora_rank=2", "critic.model.quantization=nf4", "critic.optim.lr=1e-2"]
    settings = [*QLORA, *critic, "model.dtype=bfloat16"]
    whole = replace(run, directory=run.directory / "whole").train(*settings, "trainer.total_training_steps=2")
    run.train(*settings).train(*settings, "trainer.total_training_steps=2")
    for role in ("actor", "critic"):
        ours, theirs = (each.role(2, role) / "lora_adapter/adapter_model.safetensors" for each in (run, whole))
        assert ours.read_bytes() == theirs.read_bytes()
    for key in ("model.quantization", "critic.model.quantization"):
        with pytest.raises(UserError, match=f"trained with {key}=nf4"):
            run.train(*settings, f"{key}=null", "trainer.total_training_steps=3")


@pytest.mark.exhaustive
def test_a_checkpoint_from_before_the_key_is_not_resumed_on_a_quantized_base(run):
    run.train(*QLORA[:2])

    def without_the_key(pairs):
        return {name: value for name, value in pairs if not name.endswith("quantization")}

    state = run.role(1).parent / "job.json"
    record = json.loads(state.read_text(), object_pairs_hook=without_the_key)
    del record["checksum"]
    state.write_text(json.dumps({**record, "checksum": zlib.crc32(json.dumps(record).encode())}))
    with pytest.raises(UserError, match="trained with quantization=null"):
        run.train(*QLORA, "trainer.total_training_steps=2")


@pytest.mark.exhaustive
def test_a_reference_with_weights_of_its_own_starts_as_the_quantized_base(run):
    run.train(*QLORA, "algorithm=spin", "algorithm.ref_update_freq=2")
    assert run.metrics[1]["actor/loss"] == pytest.approx(torch.log(torch.tensor(2.0)).item(), abs=1e-5)


@pytest.mark.exhaustive
def test_the_backward_pass_saves_no_dequantized_experts(model_path):
    source = ModelSource(model_path("qwen3_moe"))
    adapter = resolve_lora_adapter(source, "lm", LoraSettings(lora_rank=2, quantization="nf4"), "actor", seed=0)
    model = source.build_skeleton()
    adapt_meta_model(model, adapter, torch.float32).wrap_forwards(model)
    experts, saved = model.model.layers[0].mlp.experts, []
    replace_parameters(experts, lambda meta: torch.zeros_like(meta, device="cpu"))
    hidden = torch.randn(3, 32, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        output = experts(hidden, torch.tensor([[0, 1], [2, 3], [1, 2]]), torch.ones(3, 2))
    output.sum().backward()
    assert hidden.grad is not None and max(tensor.numel() for tensor in saved) == hidden.numel()


def test_it_needs_an_adapter():
    with pytest.raises(ConfigError, match=r"model.quantization=nf4 .* Set model.lora_rank"):
        load_config(["model.quantization=nf4"])


@pytest.mark.exhaustive
def test_the_adapter_fits_the_base_that_transformers_quantizes(run):
    run.train(*QLORA, *TWO_STEPS)
    in_4_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = transformers.AutoModelForCausalLM.from_pretrained(run.model, quantization_config=in_4_bits, device_map="cpu")
    base = base.dequantize()  # Its kernel for CPU inference cannot take such small layers.
    model = pytest.importorskip("peft").PeftModel.from_pretrained(
        base, run.role(1) / "lora_adapter", torch_device="cpu"
    )
    drawn = torch.tensor([value for sample in run.samples(2) for value in sample["rollout_log_probs"]])
    torch.testing.assert_close(torch.cat(formulas.log_probs(model, run.samples(2))), drawn, atol=1e-3, rtol=0)


@pytest.mark.exhaustive
def test_the_plan_counts_the_base_in_four_bits_and_once(run):
    def plan_generation(*settings):
        plan = make_plan(load_config(run.overrides("model.lora_rank=1", *settings)))
        return next(phase for phase in plan.phases if phase.name == "generation").memory

    plain, quantized = plan_generation(), plan_generation("model.quantization=nf4")
    linear = sum(each.numel() for name, each in oracle.load(run.model).named_parameters() if "_proj" in name)
    assert plain["actor"] - quantized["actor"] == pytest.approx(linear * (4 - 4.5 / 8))
    assert quantized["rollout"] < plain["rollout"] - 2 * 4 * linear


@pytest.mark.exhaustive
def test_importing_bitsandbytes_asks_the_hub_for_nothing():
    script = (
        "import sys; from verl_like.compat.bitsandbytes import import_bitsandbytes; import_bitsandbytes(); "
        "assert 'bitsandbytes' in sys.modules and 'kernels' not in sys.modules"
    )
    assert not subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stderr
