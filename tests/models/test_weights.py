"""Reading a model's weights from its files, and exporting them."""

import pytest
import torch
import transformers

from tests.support import oracle, tiny
from tests.support.matrices import only
from verl_like import ConfigError
from verl_like.compat.transformers_weights import forget_weight_conversions
from verl_like.models.loading import ModelSource
from verl_like.models.weights import writer
from verl_like.models.weights.files import WeightFiles
from verl_like.models.weights.names import HubNameConverter, weight_shapes, weight_views

pytestmark = pytest.mark.contract


@pytest.mark.parametrize("form", ["shards", "no prefix", "pickle", "other names"])
def test_weights_load_from_any_form_and_export_in_shards(model_path, tmp_path, monkeypatch, caplog, form):
    caplog.set_level("INFO")
    model = oracle.load(model_path("gpt2" if form == "no prefix" else "qwen3_moe"))
    if form == "other names":
        shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 9}
        model = transformers.MixtralForCausalLM(transformers.MixtralConfig(num_attention_heads=8, **shape))
    if form == "pickle":
        model.config.save_pretrained(tmp_path)
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    else:
        (model.base_model if form == "no prefix" else model).save_pretrained(tmp_path, max_shard_size="20KB")
    source = ModelSource(str(tmp_path))
    skeleton = source.build_skeleton()
    monkeypatch.setattr(writer, "MAX_EXPORT_FILE_BYTES", 3000)
    stream = WeightFiles(source, "lm", skeleton).read(weight_shapes(skeleton))
    copies = writer.copy_for_export(HubNameConverter(skeleton), stream, torch.float32)
    files = writer.write_weight_files(copies, tmp_path / "export", 0)
    files = writer.rename_weight_files(files, num_before=0, total=len(files))
    writer.write_index_and_configs(skeleton, files, torch.float32, tmp_path / "export")
    torch.testing.assert_close(oracle.load(tmp_path / "export").state_dict(), model.state_dict(), atol=0, rtol=0)
    assert len(list((tmp_path / "export").glob("model-*.safetensors"))) > 2
    assert ("loads all of it" in caplog.text) == (form == "pickle")


@pytest.mark.parametrize("family", only(["nemotron_h", "olmo_hybrid", "mixtral"], sorted(tiny.ALL_FAMILIES)))
def test_no_family_is_loaded_whole(model_path, monkeypatch, family):
    path = model_path(family, **({"num_local_experts": 12} if family == "mixtral" else {}))  # 10 sorts before 2.
    source = ModelSource(path)
    skeleton = source.build_skeleton()
    monkeypatch.delattr(ModelSource, "load")
    weights = dict(WeightFiles(source, "lm", skeleton).read(weight_shapes(skeleton)))
    expected = oracle.load(path)
    forget_weight_conversions(expected)
    torch.testing.assert_close(weights, weight_views(expected), atol=0, rtol=0)


def test_an_expert_is_read_from_a_stored_stack(model_path, tmp_path, monkeypatch):
    model = oracle.load(model_path("qwen3_5_moe_text"))
    model.save_pretrained(tmp_path, save_original_format=False)
    source = ModelSource(str(tmp_path))
    skeleton = source.build_skeleton()
    monkeypatch.delattr(ModelSource, "load")
    files = WeightFiles(source, "lm", skeleton)
    [(_, expert)] = files.read(["model.layers.1.mlp.experts.3.up_proj.weight"])
    assert torch.equal(expert, model.model.layers[1].mlp.experts.gate_up_proj[3, 32:])


def test_a_wrong_or_incomplete_model_names_its_key(tmp_path, model_path):
    with pytest.raises(ConfigError, match=r"critic\.model\.path=.*cannot load its config"):
        ModelSource(str(tmp_path / "nothing"), "critic.model.path").config()
    model = oracle.load(model_path("qwen3"))
    model.save_pretrained(tmp_path, state_dict={k: v for k, v in model.state_dict().items() if k != "lm_head.weight"})
    source = ModelSource(str(tmp_path))
    with pytest.raises(ConfigError, match=r"lacks 1 weights, such as lm_head\.weight"):
        next(WeightFiles(source, "lm", source.build_skeleton()).read(["model.norm.weight"]))
