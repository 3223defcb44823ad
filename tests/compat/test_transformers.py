"""The private parts of Transformers that verl_like uses are still there, and still do the same."""

import importlib
import json

import pytest
import torch
import torch.nn.functional as F
import transformers

from verl_like.compat import transformers as compat
from verl_like.compat import transformers_weights

SHAPE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 9, "num_attention_heads": 8}
TOKENS = torch.tensor([[3, 4, 5]])


@pytest.fixture
def mixtral():
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SHAPE)).eval()


def test_buffers_are_initialized_without_the_parameters(mixtral):
    with torch.device("meta"):
        model = transformers.MixtralForCausalLM(mixtral.config)
    for tensor in (*model.to_empty(device="cpu").parameters(), *model.buffers()):
        tensor.data.fill_(7)
    compat.initialize_buffers(model)
    torch.testing.assert_close(dict(model.named_buffers()), dict(mixtral.named_buffers()))
    assert all((parameter == 7).all() for parameter in model.parameters())


def test_the_attention_implementation_is_read_back(mixtral):
    for name in ("eager", "sdpa"):
        mixtral.set_attn_implementation(name)
        assert compat.get_attn_implementation(mixtral.config) == name


def test_the_experts_implementation_is_the_one_that_the_layers_read(mixtral):
    original = compat.swap_experts_implementation(mixtral.config, "no such implementation")
    with pytest.raises((KeyError, ValueError), match="no such implementation"):
        mixtral(TOKENS)
    compat.swap_experts_implementation(mixtral.config, original)
    mixtral(TOKENS)


def test_decoder_layers_are_named(mixtral):
    assert set(compat.no_split_class_names(mixtral)) == {type(mixtral.model.layers[0]).__name__}


def test_a_recurrent_model_is_marked_or_lists_its_layer_types(mixtral):
    mamba = transformers.MambaForCausalLM(transformers.MambaConfig(hidden_size=8, num_hidden_layers=1, vocab_size=9))
    assert compat.is_stateful(mamba) or set(mamba.config.layer_types) - {"full_attention", "sliding_attention"}
    assert not compat.is_stateful(mixtral)


def test_the_expert_gate_is_swiglu(mixtral):
    [experts] = filter(compat.has_expert_gate, mixtral.modules())
    gate, up = torch.randn(2, 3, 16)
    torch.testing.assert_close(compat.apply_expert_gate(experts, torch.cat([gate, up], -1)), F.silu(gate) * up)


def test_weights_revert_to_the_familys_names_whatever_files_were_loaded(mixtral, tmp_path):
    mixtral.save_pretrained(tmp_path, save_original_format=False)
    model = transformers.MixtralForCausalLM.from_pretrained(tmp_path)
    transformers_weights.forget_weight_conversions(model)
    router = {"model.layers.0.mlp.gate.weight": torch.zeros(8, 16)}
    assert list(transformers_weights.revert_weight_conversion(model, router)) == [
        "model.layers.0.block_sparse_moe.gate.weight"
    ]


def test_remote_code_is_saved_and_a_built_in_models_is_not(mixtral, tmp_path, monkeypatch):
    (tmp_path / "modeling_remote.py").write_text(
        "import transformers\nclass Remote(transformers.MixtralForCausalLM): pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    remote_class = importlib.import_module("modeling_remote").Remote
    remote_class.register_for_auto_class("AutoModelForCausalLM")
    (export := tmp_path / "export").mkdir()
    compat.save_remote_code(mixtral, mixtral.config, export)
    assert not list(export.iterdir())
    compat.save_remote_code(remote_class(mixtral.config), mixtral.config, export)
    assert (export / "modeling_remote.py").exists()
    assert mixtral.config.auto_map == {"AutoModelForCausalLM": "modeling_remote.Remote"}


def test_a_missing_file_is_none(tmp_path):
    (tmp_path / "present.json").write_text(json.dumps({}))
    assert compat.find_optional_file(str(tmp_path), "present.json", None) == str(tmp_path / "present.json")
    assert compat.find_optional_file(str(tmp_path), "absent.json", None) is None


def test_rope_is_replaced_in_one_module_alone(mixtral):
    attention = mixtral.model.layers[0].self_attn
    original, calls = compat.find_rope_function(attention), []
    expected = mixtral(TOKENS).logits
    attention.forward = compat.clone_forward_with_rope(attention, lambda *args: calls.append(args) or original(*args))
    assert torch.equal(mixtral(TOKENS).logits, expected) and len(calls) == 1
    assert compat.find_rope_function(attention) is original and compat.find_rope_function(mixtral) is None
