"""Models with sinks, chunks, MLA and sparse attention, packed and paged, against plain Transformers."""

import asyncio
import random
from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch

from tests.support import attention_families, compiling, oracle, parity, tiny
from tests.support.generation import assert_drawn_from, generate
from tests.support.matrices import more, only
from tests.support.paged_attention import paged_attention
from verl_like import Batch
from verl_like.cluster import Pool
from verl_like.config.sections.inference import SpeculationConfig
from verl_like.errors import ConfigError
from verl_like.models import attention
from verl_like.models.loading import ModelSource
from verl_like.models.packing import PrefixTree
from verl_like.models.weights.names import weight_views
from verl_like.models.wrapper import HFModelWrapper
from verl_like.platforms import get_platform
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.hf import HFEngine
from verl_like.rollout.hf.scheduler import Scheduler
from verl_like.rollout.requests import SamplingParams

pytestmark = pytest.mark.contract

KINDS = ["gpt_oss", "llama4_text", "deepseek_v32"]
FAMILIES = only(KINDS, list(attention_families.CONFIGS))


@pytest.fixture
def path_of(tmp_path_factory):
    return partial(attention_families.model_path, tmp_path_factory)


def draw_ids(seed, length):
    return tuple(random.Random(seed).choices(range(5, tiny.VOCABULARY), k=length))


def build_wrapper(path, platform, model, dtype=torch.float32):
    wrapper = HFModelWrapper(ModelSource(path), "lm", platform)
    wrapper.init_empty_weights(dtype, trainable=True, device=platform.device)
    wrapper.model.load_state_dict(model.state_dict())
    return wrapper


@pytest.mark.parametrize("family", FAMILIES)
def test_a_packed_batch_has_the_log_probs_and_gradient_of_transformers(platform, path_of, family):
    model, system = oracle.load(path_of(family)), draw_ids(0, 19)
    wrapper = build_wrapper(path_of(family), platform, model)
    assert wrapper.packing_unsupported_reason is None
    prompts = [system + draw_ids(1, 12)] * 2 + [system, draw_ids(2, 3)]
    responses = [list(draw_ids(seed, length)) for seed, length in enumerate((30, 2, 9, 21), 3)]
    actual = wrapper(Batch.from_token_ids(prompts, responses))["log_probs"].cpu()
    expected = torch.cat([oracle.log_probs(model, *both) for both in zip(prompts, responses, strict=True)])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    weights = torch.linspace(-1, 2, len(actual))
    actual_grads = {name: grad.cpu() for name, grad in oracle.gradient(wrapper.model, actual @ weights).items()}
    oracle.assert_same_gradient(actual_grads, oracle.gradient(model, expected @ weights), tolerance=1e-4)


@pytest.mark.parametrize(
    ("family", "has_paged_kernel"),
    only(
        [(family, True) for family in KINDS],
        [*((family, True) for family in attention_families.CONFIGS), *((family, False) for family in KINDS)],
    ),
)
def test_the_engine_has_the_log_probs_of_transformers(platform, path_of, monkeypatch, caplog, family, has_paged_kernel):
    """Prompts are prefilled in chunks beside decoding, and later ones find their prefixes cached."""
    if not has_paged_kernel:
        monkeypatch.setattr(platform.kernels, "paged_attention", lambda *_: None)
        monkeypatch.setattr(platform, "create_graph_pool", lambda: None)
    model, speculation = oracle.load(path_of(family)), None if has_paged_kernel else SpeculationConfig(True, 4, 0.0)
    engine = HFEngine(RolloutSpec(ModelSource(path_of(family)), "float32", speculation=speculation), platform)
    engine._scheduler = Scheduler(replace(engine._scheduler._config, max_prefill_tokens=27))
    asyncio.run(engine.load_weights(weight_views(model).items(), 0))
    long = draw_ids(0, 41)
    for prompts, length in (([long[:3]], 4), ([long[:5], long, long, long[:22] + long[:9]], 14), ([long + long], 2)):
        requests = [(prompt, SamplingParams(length, seed=seed)) for seed, prompt in enumerate(prompts)]
        assert_drawn_from(model, generate(engine, requests), requests)
    assert engine._runner.kv_cache.num_blocks  # It ran on the paged path.
    assert "without graphs" not in caplog.text or platform.name != "cpu"


def test_an_indexer_scores_no_pairs_across_sequences(platform, path_of):
    """So its memory and work grow with the length of a sequence, and not with that of the packed row."""
    model, widths = oracle.load(path_of("deepseek_v32")), []
    wrapper = build_wrapper(path_of("deepseek_v32"), platform, model)
    batch = Batch.from_token_ids([draw_ids(seed, 30) for seed in range(20)], [[5]] * 20)

    class RecordShapes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                widths.append(sum(size >= num_tokens for size in result.shape))
            return result

    num_tokens = PrefixTree(batch).num_tokens
    with torch.no_grad(), RecordShapes():
        wrapper(batch)
    assert num_tokens > 512 and max(widths) == 1


@pytest.mark.simulated
@pytest.mark.parametrize("family", [more(family) for family in (*KINDS, "qwen4_text")])
def test_attention_never_makes_the_host_wait(platform, path_of, monkeypatch, family):
    """In training, in prefill and in decoding. Routing to experts may wait, so it is not counted."""
    from tests.support import simulated_device

    monkeypatch.setattr(platform.kernels, "paged_attention", paged_attention)
    model, syncs = oracle.load(path_of(family)), []
    engine = HFEngine(RolloutSpec(ModelSource(path_of(family)), "bfloat16"), platform)
    asyncio.run(engine.load_weights(weight_views(model).items(), 0))
    wrapper = build_wrapper(path_of(family), platform, model, torch.bfloat16)

    def run(seed):
        generate(engine, [(draw_ids(seed, 30), SamplingParams(3))])
        wrapper(Batch.from_token_ids([draw_ids(0, 30)] * 2, [[5, 6], [7, 8]]))

    def counted(forward, *args, **kwargs):
        with simulated_device.counting() as counts:
            output = forward(*args, **kwargs)
        syncs.append(sum(counts.syncs.values()))
        return output

    run(seed=0)  # A kernel's first call checks it.
    for module in (*wrapper.modules(), *engine._runner._wrapper.modules()):
        if type(module).__name__.endswith("Attention"):
            module.forward = partial(counted, module.forward)
    run(seed=1)
    assert len(syncs) >= 4 and not any(syncs)


@pytest.mark.parametrize("family", ["llama4_text", more("deepseek_v32")])
def test_an_unknown_argument_of_attention_leaves_the_model_as_it_was(platform, path_of, monkeypatch, family):
    """It has no effect on the probe's outputs, as one that limits long sequences would not."""
    monkeypatch.setattr(attention, "_attention_forward", partial(attention._attention_forward, num_blocks=64))
    model, prompt, response = oracle.load(path_of(family)), draw_ids(0, 20), list(draw_ids(1, 9))
    try:
        wrapper = build_wrapper(path_of(family), platform, model)
    finally:
        monkeypatch.undo()
        attention.register_attention()
    assert "its attention takes num_blocks" in wrapper.packing_unsupported_reason
    actual = wrapper(Batch.from_token_ids([prompt], [response]))["log_probs"].cpu()
    torch.testing.assert_close(actual, oracle.log_probs(model, prompt, response), atol=1e-4, rtol=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("family", "num_graphs"), [("gpt_oss", 4), ("llama4_text", 4), ("granite_swa", 6)])
def test_compiled_layers_have_the_gradient_of_transformers(
    local_pool, path_of, monkeypatch, tmp_path, caplog, family, num_graphs
):
    graphs, batch = compiling.record_graphs(monkeypatch), parity.ragged_batch()
    actor = parity.build(local_pool, path_of(family), use_torch_compile=True, recompute="auto")
    actor.workers.set_recompute(1)
    parity.assert_gradient(parity.hf_gradient(path_of(family), batch), actor, batch, parity.grpo_loss(), tmp_path)
    assert graphs.count_calls("attention") == [1] * num_graphs and "without torch.compile" not in caplog.text


@pytest.mark.exhaustive
@pytest.mark.cluster
def test_context_parallel_gradients_are_those_of_transformers(path_of, tmp_path):
    batch = parity.ragged_batch()
    with asyncio.Runner() as runner, Pool(get_platform("cpu"), runner.get_loop(), 2) as pool:
        for index, (family, mode) in enumerate(product([*KINDS, "hy_v4"], ["ulysses", "ring"])):
            settings = {"context_parallel_size": 2, "context_parallel_mode": mode, "recompute": True}
            build = partial(parity.build, pool, path_of(family), f"actor{index}", **settings)
            if mode == "ring" and "index_topk" in attention_families.CONFIGS[family]:
                continue
            expected = parity.hf_gradient(path_of(family), batch)
            parity.assert_gradient(expected, build(), batch, parity.grpo_loss(), tmp_path)
        with pytest.raises(ConfigError, match="context_parallel_mode=ulysses"):
            build().log_probs(batch)
