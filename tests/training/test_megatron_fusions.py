"""Megatron's fused kernels, with plain torch in the place of Apex's and Transformer Engine's, and its recomputation."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from tests.support import parity
from tests.support.matrices import more

layers = pytest.importorskip("megatron.core.tensor_parallel.layers")
moe_utils = pytest.importorskip("megatron.core.transformer.moe.moe_utils")


@pytest.mark.parametrize("is_right", [True, more(False)])
def test_apexs_gradient_accumulation_is_used_if_it_is_right(
    local_pool, model_path, tmp_path, monkeypatch, caplog, is_right
):
    calls = []

    def accumulate(inputs, grad_output, main_grad):
        calls.append(main_grad.addmm_(grad_output.T, inputs, beta=is_right))

    monkeypatch.setattr(layers, "_grad_accum_fusion_available", True)
    apex = SimpleNamespace(wgrad_gemm_accum_fp32=accumulate)
    monkeypatch.setattr(layers, "fused_weight_gradient_mlp_cuda", apex, raising=False)
    path, batch = model_path("qwen2"), parity.ragged_batch(2)
    actor = parity.build(local_pool, path, strategy="megatron", ppo_max_token_len_per_gpu=30)
    calls.clear()
    parity.assert_gradient(parity.hf_gradient(path, batch), actor, batch, parity.grpo_loss(), tmp_path)
    assert bool(calls) == is_right != ("gradient_accumulation_fusion failed its check" in caplog.text)


@pytest.mark.parametrize(
    ("scale", "overridden", "is_on", "warning"),
    [
        (1, set(), True, ""),
        (2, set(), False, "off by"),
        (None, set(), False, "TypeError"),
        (1, {"moe_permute_fusion"}, False, ""),
    ],
)
def test_the_fused_permutation_is_used_if_it_is_right(platform, monkeypatch, caplog, scale, overridden, is_on, warning):
    from verl_like.training.megatron.fusions import enable_fusions

    def permute(tokens, probs, routes, num_out_tokens):
        return moe_utils.permute(tokens, routes, probs, num_out_tokens)[:3]

    def unpermute(rows, row_map, merging_probs, restore_shape):
        return moe_utils.unpermute(rows, row_map, restore_shape) * scale

    stand_ins = {
        "HAVE_TE": True,
        "fused_permute_with_probs": permute,
        "is_te_min_version": lambda _: False,
        "fused_sort_chunks_by_index": lambda *chunks: moe_utils.sort_chunks_by_idxs(*chunks)[0],
        "fused_sort_chunks_by_index_with_probs": lambda rows, probs, *order: moe_utils.sort_chunks_by_idxs(
            rows, *order, probs
        ),
        "fused_unpermute": unpermute,
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(moe_utils, name, value, raising=False)
    config = SimpleNamespace(num_moe_experts=4, params_dtype=torch.bfloat16, moe_permute_fusion=False)
    enable_fusions(config, platform, overridden=overridden, use_te=True, trainable=False)
    assert config.moe_permute_fusion == is_on
    assert warning in caplog.text and bool(warning) == ("failed its check" in caplog.text)


def test_megatron_recomputes_only_the_layers_that_are_asked_for(local_pool, model_path):
    actor, passes = parity.build(local_pool, model_path("qwen2"), strategy="megatron"), Counter()
    engine = local_pool._ranks._rank._workers["actor"].engine
    for index, layer in enumerate(engine._stages[0].decoder.layers):
        layer.register_forward_pre_hook(lambda *_, index=index: passes.update([index]))
    norms = []
    for num_layers, expected in enumerate([[1, 1], [2, 1], [2, 2]]):
        actor.workers.set_recompute(num_layers)
        passes.clear()
        norms.append(actor.update(parity.ragged_batch(1), parity.grpo_loss())["grad_norm"])
        assert list(passes.values()) == expected
    assert norms == pytest.approx([norms[0]] * 3, rel=1e-5)
