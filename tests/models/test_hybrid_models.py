"""Models with recurrent layers on packed rows, against plain Transformers on one sequence at a time."""

import asyncio
import logging
from itertools import count

import pytest
import torch
import transformers
from torch import nn

from tests.support import compiling, oracle, parity, tiny
from tests.support.gradients import gradients
from tests.support.matrices import more, only
from verl_like import Batch
from verl_like.cluster import Pool, WorkerGroup
from verl_like.compat.transformers_mixers import _unwrap
from verl_like.models.loading import ModelSource
from verl_like.models.packing import count_computed_tokens
from verl_like.models.packing_support import describe_unpackable_model
from verl_like.models.recurrent.mixers import adapt_mixers, describe_unknown_mixer, find_mixers, reference_mixers
from verl_like.models.wrapper import HFModelWrapper
from verl_like.platforms import get_platform
from verl_like.training.fsdp.layers import DecoderLayers

_ZAMBA = {"num_attention_heads": 4, "num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]}
OTHER_FAMILIES = {
    "falcon_mamba": {"state_size": 4},
    "zamba": {**_ZAMBA, "num_key_value_heads": 2, "mamba_d_state": 4, "n_mamba_heads": 2, "mamba_dt_rank": 4},
    "zamba2": {**_ZAMBA, "mamba_d_state": 8, "n_mamba_heads": 4, "chunk_size": 8},
}
FAMILIES = [
    *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "olmo_hybrid", "kimi_linear"),
    *("nemotron_h", "granitemoehybrid", "bamba", "falcon_h1", "mamba2", "jamba", "mamba", "lfm2", "lfm2_moe"),
    *OTHER_FAMILIES,
]
SYSTEM = list(range(5, 23))
# A shared system prompt, responses that begin alike, a later turn of an episode, and a sequence that shares nothing.
PROMPTS = [[*SYSTEM, 25], [*SYSTEM, 26], [*SYSTEM, 26], [*SYSTEM, 26, 6, 7, 8, 27], [9]]
RESPONSES = [[6, 7], [6, 7, 8, 9] * 5, [6, 9, 8], [5, 6] * 8, [5, 7]]
NAMES = (f"hybrid_{number}" for number in count())


def load_both(path, platform):
    wrapper, model = HFModelWrapper(ModelSource(path), "lm", platform), oracle.load(path)
    assert wrapper.packing_unsupported_reason is None
    wrapper.init_empty_weights(torch.float32, trainable=True, device=platform.device)
    wrapper.model.load_state_dict(model.state_dict())
    return wrapper, model


def assert_same_results(wrapper, actual, model, prompts, responses):
    expected = torch.cat([oracle.log_probs(model, *both) for both in zip(prompts, responses, strict=True)])
    torch.testing.assert_close(actual.cpu(), expected, atol=1e-4, rtol=0)
    names = [name for name, _ in model.named_parameters()]
    actual_grads = [each.cpu() for each in gradients(actual, list(map(wrapper.model.get_parameter, names)))]
    expected_grads = gradients(expected, list(model.parameters()))
    oracle.assert_same_gradient(*(dict(zip(names, each, strict=True)) for each in (actual_grads, expected_grads)), 1e-4)


@pytest.mark.contract
@pytest.mark.parametrize("family", only(["qwen3_5_text", "bamba"], FAMILIES))
def test_a_shared_prefix_runs_once_and_hands_over_its_state(platform, model_path, monkeypatch, family):
    monkeypatch.setattr(tiny, "ALL_FAMILIES", OTHER_FAMILIES | tiny.ALL_FAMILIES)
    wrapper, model = load_both(model_path(family), platform)
    batch, lengths = Batch.from_token_ids(PROMPTS, RESPONSES), []
    wrapper.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: lengths.append(ids[0].numel()))
    assert_same_results(wrapper, wrapper(batch)["log_probs"], model, PROMPTS, RESPONSES)
    assert lengths == [count_computed_tokens(batch, uses_packing=True)] == [18 + 2 + 20 + 1 + 16 + 2]


@pytest.mark.contract
def test_a_recomputed_mixer_sees_its_own_pass_after_a_later_one(platform, model_path):
    """Mamba passes no keyword arguments to its layers. Both batches have five tokens, so no shape would tell."""
    wrapper, model = load_both(model_path("mamba"), platform)
    DecoderLayers(wrapper.model, platform).set_recompute(2)
    prompts, responses = [[5, 6], [7], [8, 9, 10]], [[6, 7], [8, 9], [5, 6, 7]]
    batch = Batch.from_token_ids(prompts, responses)
    actual = torch.cat([wrapper(batch.select(rows))["log_probs"] for rows in ([0, 1], [2])])
    assert_same_results(wrapper, actual, model, prompts, responses)


def test_adapting_changes_one_model_only_and_can_be_undone(model_path):
    adapted, other = oracle.load(model_path("lfm2")), oracle.load(model_path("lfm2"))
    undo = adapt_mixers(adapted)
    expected = oracle.log_probs(other, [5, 6], [7, 8])
    with pytest.raises(RuntimeError, match="outside `compute_hidden_states`"):
        oracle.log_probs(adapted, [5, 6], [7, 8])
    undo()
    assert torch.equal(oracle.log_probs(adapted, [5, 6], [7, 8]), expected)


def test_the_probes_reference_takes_no_other_packages_kernel(model_path, monkeypatch):
    source, model = transformers.models.lfm2.modeling_lfm2, oracle.load(model_path("lfm2"))
    expected = oracle.log_probs(model, [5, 6], [7, 8])

    def kernel(*args, **kwargs):
        raise AssertionError("needs dense weights")

    kernel.__wrapped__ = _unwrap(source.causal_conv1d_fn)
    monkeypatch.setattr(source, "causal_conv1d_fn", kernel)
    with reference_mixers(model):
        assert torch.equal(oracle.log_probs(model, [5, 6], [7, 8]), expected)
    with pytest.raises(AssertionError, match="dense weights"):
        oracle.log_probs(model, [5, 6], [7, 8])


class OwnConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 2, dilation=64)  # No probe is long enough to show it.

    def forward(self, hidden):
        return self.conv(hidden)


class OwnScan(nn.Module):
    def forward(self, hidden, cache):
        return causal_conv1d_fn(hidden).cumsum(1) + cache.get_recurrent_state(0)  # noqa: F821


@pytest.mark.parametrize("mixer_class", [OwnConvolution, OwnScan])
def test_an_unknown_mixer_is_found_beside_known_ones_without_running_it(model_path, mixer_class):
    model = oracle.load(model_path("lfm2"))
    assert describe_unknown_mixer(model) is None and find_mixers(model) == [model.model.layers[0].conv]
    model.model.layers[1].mixer = mixer_class()
    assert mixer_class.__name__ in describe_unknown_mixer(model)


@pytest.mark.parametrize("family", [more(name) for name in ("recurrent_gemma", "rwkv", "xlstm", "zaya")])
def test_other_kinds_of_recurrence_take_padded_rows(family):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family))
    assert describe_unpackable_model(model, "lm", None)


def assert_gradient_matches_hf(actor, path, directory):
    batch = parity.ragged_batch()
    parity.assert_gradient(parity.hf_gradient(path, batch), actor, batch, parity.grpo_loss(), directory)


@pytest.mark.exhaustive
@pytest.mark.contract
@pytest.mark.parametrize(
    ("family", "compiled"),
    [
        ("qwen3_5_text", "Compiled 1 whole decoder layers."),
        ("nemotron_h", "Compiled 1 whole decoder layers."),
        ("kimi_linear", "Compiled 0 whole decoder layers, and the attention blocks of 1 others."),
        ("falcon_h1", "Compiled 0 whole decoder layers, and the attention blocks of 2 others."),
        ("mamba", "Compiled 0 whole decoder layers."),
    ],
)
def test_all_but_the_mixers_layers_are_compiled(
    local_pool, model_path, tmp_path, monkeypatch, caplog, family, compiled
):
    caplog.set_level(logging.INFO, "verl_like")
    compiling.record_graphs(monkeypatch)
    actor = parity.build(local_pool, model_path(family), use_torch_compile=True, recompute=True)
    assert_gradient_matches_hf(actor, model_path(family), tmp_path)
    assert compiled in caplog.text and "without torch.compile" not in caplog.text


@pytest.fixture(scope="module")
def two_workers():
    with asyncio.Runner() as runner, Pool(get_platform("cpu"), runner.get_loop(), 2) as pool:
        yield pool


@pytest.mark.cluster
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "shape", "mode"),
    [
        ("qwen3_5_text", {}, "ulysses"),
        ("qwen3_5_text", {"linear_num_key_heads": 3, "linear_num_value_heads": 9}, "ring"),
        ("bamba", {}, "ring"),
        ("jamba", {}, "ulysses"),
        ("mamba2", {}, "ulysses"),
    ],
)
def test_context_parallelism_shards_a_scan_by_heads(two_workers, model_path, tmp_path, family, shape, mode):
    path = model_path(family, **shape)
    settings = {"context_parallel_size": 2, "context_parallel_mode": mode, "ppo_max_token_len_per_gpu": 40}
    actor = parity.build(two_workers, path, next(NAMES), recompute=True, **settings)
    assert_gradient_matches_hf(actor, path, tmp_path)
    actor.workers.remove_workers()
    WorkerGroup(two_workers, "cleaner", parity.ProcessGroupCleaner).remove_workers()
