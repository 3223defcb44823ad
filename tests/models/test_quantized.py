"""A model whose files are quantized trains from its real weights, or is refused."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers

from tests.support import engines, formulas, oracle
from verl_like import ConfigError, load_config
from verl_like.models.loading import ModelSource
from verl_like.models.weights.files import WeightFiles, prepare_unquantized_path
from verl_like.models.weights.names import weight_shapes
from verl_like.preflight.plan import make_plan

BLOCK = 32
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [BLOCK, BLOCK]}


def save_as_fp8(original, directory, settings=FP8, quantizes=True):
    """Store a model as DeepSeek-V3 and Qwen3-FP8 are. Returns the floats that its files stand for."""
    shutil.copytree(original, directory)
    stored, floats = safetensors.torch.load_file(directory / "model.safetensors"), {}
    for name, weight in list(stored.items()):
        floats[name] = weight
        if quantizes and name.endswith("_proj.weight"):
            blocks = weight.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            stored[name] = (blocks / scales).to(torch.float8_e4m3fn).view(weight.shape)
            stored[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
            floats[name] = (stored[name].view(blocks.shape).float() * scales).view(weight.shape)
    safetensors.torch.save_file(stored, directory / "model.safetensors", {"format": "pt"})
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | ({"quantization_config": settings} if settings else {})))
    return floats


def read(directory, head="lm"):
    source = ModelSource(str(directory))
    skeleton = source.build_skeleton(head)
    return dict(WeightFiles(source, head, skeleton).read(weight_shapes(skeleton)))


@pytest.mark.parametrize(("family", "head"), [("qwen3", "lm"), ("qwen3", "value"), ("qwen3_moe", "lm")])
def test_fp8_is_read_with_its_scales_even_on_an_h100(model_path, tmp_path, monkeypatch, family, head):
    floats = save_as_fp8(model_path(family, moe_intermediate_size=64, **engines.WIDE), tmp_path / "fp8")
    read(model_path())  # Its imports ask about devices too.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    found = read(tmp_path / "fp8", head)
    layers = {name: value for name, value in floats.items() if ".layers." in name}
    torch.testing.assert_close({name: found[name] for name in layers}, layers, atol=0, rtol=2**-8)


def test_mxfp4_is_read_with_its_scales(tmp_path):
    """A byte holds two E2M1 numbers, the low one first, and 32 numbers share a power of two."""
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_local_experts": 2,
        "vocab_size": 32,
    }
    config = transformers.GptOssConfig(num_attention_heads=2, num_key_value_heads=1, num_experts_per_tok=1, **sizes)
    transformers.GptOssForCausalLM(config).save_pretrained(tmp_path)
    stored, expected = safetensors.torch.load_file(tmp_path / "model.safetensors"), {}
    numbers = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(-8, -2, codes.shape[:3])
        stored[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        stored[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
        expected[name] = (numbers[codes] * 2.0 ** exponents[..., None]).flatten(2).mT
    safetensors.torch.save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})
    config.quantization_config = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    config.save_pretrained(tmp_path)
    found = read(tmp_path)
    assert len(expected) == 2
    torch.testing.assert_close({name: found[name].float() for name in expected}, expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [(None, "is quantized .*_proj.weight shows it"), ({"quant_method": "awq", "bits": 4}, "is quantized by awq")],
)
def test_what_cannot_be_dequantized_is_refused(model_path, tmp_path, settings, message):
    save_as_fp8(model_path("qwen3", **engines.WIDE), tmp_path / "model", settings)
    with pytest.raises(ConfigError, match=f"model.path=.*{message}"):
        read(tmp_path / "model")


def test_a_converted_model_that_kept_its_config_is_read_in_place(model_path, tmp_path, caplog):
    floats = save_as_fp8(model_path("qwen3", **engines.WIDE), tmp_path / "model", quantizes=False)
    with caplog.at_level("INFO"):
        torch.testing.assert_close(read(tmp_path / "model"), floats, atol=0, rtol=0)
    assert "loads all of it" not in caplog.text
    given = ModelSource(prepare_unquantized_path(ModelSource(str(tmp_path / "model")), tmp_path / "for the engine"))
    assert given.quantization() is None and given.config().hidden_size == 128 and given.tokenizer().eos_token == "</s>"


@pytest.mark.parametrize("quantizes", [True, False])
def test_the_plan_counts_the_whole_copy_that_dequantizing_takes(run, model_path, tmp_path, quantizes):
    save_as_fp8(model_path("qwen3", **engines.WIDE), tmp_path / "model", quantizes=quantizes)
    plan = make_plan(load_config(run.overrides(f"model.path={tmp_path / 'model'}")))
    assert ("actor load" in [phase.name for phase in plan.phases]) == quantizes


@pytest.mark.parametrize(
    "case", [engines.case("hf"), engines.case("vllm", more=True), engines.case("sglang", more=True)]
)
def test_an_engine_generates_with_the_dequantized_weights(run, model_path, tmp_path, case):
    model = oracle.load(original := model_path("qwen3", **engines.WIDE))
    model.load_state_dict(save_as_fp8(original, tmp_path / "fp8"))
    run.model = tmp_path / "fp8"
    run.train(*engines.settings(case[0]))
    rollout_log_probs = torch.tensor([value for sample in run.samples(1) for value in sample["rollout_log_probs"]])
    assert (rollout_log_probs - torch.cat(formulas.log_probs(model, run.samples(1)))).abs().max() < 0.05
    assert ModelSource(str(run.directory / "final_model")).quantization() is None
