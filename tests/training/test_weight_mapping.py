"""The mapping of Transformer Engine's weight names, as it cannot run here. The parity tests cover the rest."""

import pytest

from tests.support import parity
from verl_like import ConfigError
from verl_like.training.megatron.mapping import find_mapping

get_gpt_layer_local_spec = pytest.importorskip("megatron.core.models.gpt.gpt_layer_specs").get_gpt_layer_local_spec


@pytest.mark.parametrize("is_mla", [False, True])
def test_a_norm_fused_with_a_gemm_maps_like_the_unfused_one(is_mla):
    """Megatron lists the pairs itself, so that its checkpoints suit both kinds of layer."""
    pairs = dict(get_gpt_layer_local_spec().submodules.sharded_state_dict_keys_map)
    if is_mla:
        pairs |= {
            f"self_attention.{x}_layernorm.": f"self_attention.linear_{x}_up_proj.layer_norm_" for x in ("q", "kv")
        }
    for plain, fused in pairs.items():
        found = [find_mapping(f"decoder.layers.1.{name}weight", 4, is_mla) for name in (plain, fused)]
        assert found[0] == found[1] and found[0].hf_names()[0].startswith("model.layers.5.")


def test_grouped_experts_map_as_separate_ones():
    names = "mlp.experts.local_experts.11.linear_fc1.weight", "mlp.experts.linear_fc1.weight11"
    separate, grouped = (find_mapping(f"decoder.layers.0.{name}", 0, False) for name in names)
    assert separate == grouped
    assert grouped.hf_names(16) == [f"model.layers.0.mlp.experts.27.{part}_proj.weight" for part in ("gate", "up")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fp8": "hybrid"}, "actor.megatron.fp8 needs Transformer Engine"),
        ({"override_transformer_config": {"no_such_field": 1}}, "override_transformer_config: .*no_such_field"),
    ],
)
def test_what_megatron_cannot_do_here_is_refused(local_pool, model_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        parity.build(local_pool, model_path(), strategy="megatron", **settings)
