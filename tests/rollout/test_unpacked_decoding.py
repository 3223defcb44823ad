"""Batched decoding of models that cannot be packed, through their own forward pass and cache."""

import asyncio
import shutil

import pytest
import torch
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from tests.rollout.test_prefix_cache import count_prefilled, run_episodes, text
from tests.support import oracle, remote_model, tiny, tiny_vision
from tests.support.generation import REQUESTS, assert_drawn_from, generate
from tests.support.matrices import only
from verl_like.data.images import picture
from verl_like.models.loading import ModelSource
from verl_like.models.vision.processor import ImageSettings
from verl_like.models.weights.names import weight_views
from verl_like.models.wrapper import HFModelWrapper
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.hf import HFEngine
from verl_like.rollout.hf.unpacked.cache_layout import iterate_leaves
from verl_like.rollout.requests import SamplingParams

pytestmark = pytest.mark.contract

OLDER_FAMILIES = {
    "bloom": {"n_head": 4},
    "falcon": {"num_attention_heads": 4, "alibi": True},
    "gpt_neo": {"num_heads": 4, "attention_types": [[["global", "local"], 1]], "window_size": 6},
    "gptj": {"n_head": 4, "rotary_dim": 4},
    "mpt": {"n_heads": 4, "max_seq_len": 64},
    "openai-gpt": {"n_head": 4},
    "recurrent_gemma": {"num_attention_heads": 4, "num_hidden_layers": 3, "lru_width": 32, "attention_window_size": 8},
    "rwkv": {"attention_hidden_size": 32},
    "xlstm": {"hidden_size": 128, "num_heads": 2, "chunk_size": 8},
}
ANY_LENGTHS = [
    *("bloom", "falcon", "gpt_neo", "gptj", "mpt", "openai-gpt", "recurrent_gemma", "xlstm"),
    *("falcon_h1", "gemma4_text", "gpt_oss", "lfm2", "mamba", "nemotron_h", "qwen3_5_text"),
]
# Padding misplaces their sparse attention's index, scales their queries, or is not masked.
EQUAL_LENGTHS = ["deepseek_v32", "llama4_text", "minimax"]
DIFFERENT_PROMPTS = [(text(seed, 3 + seed), SamplingParams(12, seed=seed)) for seed in range(8)]


@pytest.fixture(autouse=True)
def _without_packing(monkeypatch):
    monkeypatch.setattr(HFModelWrapper, "_try_packing", lambda _: "the test forbids it")
    for family, settings in OLDER_FAMILIES.items():
        monkeypatch.setitem(tiny.ALL_FAMILIES, family, settings)


def record_passes(running):
    """Return a list that gets the shape of each later pass's token ids."""
    shapes = []
    running._model.get_input_embeddings().register_forward_hook(lambda _, ids, __: shapes.append(tuple(ids[0].shape)))
    return shapes


def start(source, model, platform):
    running = HFEngine(RolloutSpec(source, "float32"), platform)
    asyncio.run(running.load_weights(weight_views(model).items(), 0))
    return running


@pytest.mark.parametrize("family", only(["bloom"], [*ANY_LENGTHS, *EQUAL_LENGTHS, "rwkv"]))
def test_sequences_decode_together_with_the_log_probs_of_transformers(engine, model_path, family):
    running, model = engine(family, max_num_seqs=8), oracle.load(model_path(family))
    shapes = record_passes(running)
    assert_drawn_from(model, generate(running, DIFFERENT_PROMPTS), DIFFERENT_PROMPTS)
    if family != "rwkv":  # In Transformers, it decodes a batch wrongly.
        assert len(shapes) == 8 + 11 + (7 if family in EQUAL_LENGTHS else 0)
    assert_drawn_from(model, generate(running))  # Groups, of which some samples join while others run.


def test_a_groups_prompt_is_prefilled_once(engine):
    running = engine("bloom")
    shapes = record_passes(running)
    results = generate(running, [(text(0, 25), SamplingParams(3, seed=seed)) for seed in range(6)])
    assert shapes == [(1, 25), (6, 1), (6, 1)] and count_prefilled(results) == 25


@pytest.mark.exhaustive
def test_rows_that_keep_joining_never_widen_the_cache_past_the_models_positions(engine, model_path):
    requests = [(text(seed, 4), SamplingParams(20 + 7 * (seed % 3), seed=seed)) for seed in range(12)]
    assert_drawn_from(oracle.load(model_path("mpt")), generate(engine("mpt", max_num_seqs=3), requests), requests)


@pytest.mark.exhaustive
def test_the_cache_stays_within_its_budget_and_goes_in_sleep(engine, platform, model_path, monkeypatch):
    model, budget = oracle.load(model_path("bloom")), 100_000
    monkeypatch.setattr(platform, "memory", lambda: sum(each.nbytes for each in model.parameters()) + budget)
    running, sizes = engine("bloom", gpu_memory_utilization=1.0, max_model_len=24), []
    cohorts = lambda: running._runner._decoder._cohorts  # noqa: E731

    def measure(*_):
        leaves = iterate_leaves([cohort.cache for cohort in cohorts()])
        sizes.append(sum(leaf.nbytes for _, leaf in leaves if isinstance(leaf, torch.Tensor)))

    running._model.register_forward_hook(measure)
    assert_drawn_from(model, generate(running, DIFFERENT_PROMPTS), DIFFERENT_PROMPTS)
    assert budget / 4 < max(sizes) <= budget / 2
    asyncio.run(running.sleep())
    assert not cohorts()


@pytest.mark.parametrize("cache_is_wrong", only([True], [False, True]))
def test_remote_code_uses_its_cache_only_if_that_is_right(platform, tmp_path, caplog, cache_is_wrong):
    torch.manual_seed(0)
    config = remote_model.AveragingConfig(cache_is_wrong=cache_is_wrong, initializer_range=0.5)
    config.auto_map = {"AutoConfig": "own.AveragingConfig", "AutoModelForCausalLM": "own.AveragingForCausalLM"}
    (model := remote_model.AveragingForCausalLM(config)).save_pretrained(tmp_path)
    shutil.copy(remote_model.__file__, tmp_path / "own.py")
    running = start(ModelSource(str(tmp_path), trust_remote_code=True), model, platform)
    shapes = record_passes(running)
    assert_drawn_from(model, generate(running, DIFFERENT_PROMPTS), DIFFERENT_PROMPTS)
    assert shapes[8:] == [(8, 11 + step if cache_is_wrong else 1) for step in range(11)]
    assert ("decodes without a cache" in caplog.text) == cache_is_wrong


@pytest.mark.exhaustive
@pytest.mark.parametrize("rope_type", ["longrope", "dynamic"])
def test_each_row_has_the_rope_frequencies_that_it_would_have_alone(tmp_path, platform, rope_type):
    rope = {"rope_type": rope_type, "rope_theta": 100.0, "factor": 4.0}
    if rope_type == "longrope":
        rope |= {"original_max_position_embeddings": 14, "short_factor": [1.0] * 4, "long_factor": [2.0, 3.0, 5.0, 7.0]}
    path = tiny.save_model(tmp_path, "llama", rope_parameters=rope, max_position_embeddings=14)
    running = start(ModelSource(path), oracle.load(path), platform)
    requests = [(text(length, length), SamplingParams(8, seed=length)) for length in (3, 10, 12, 20)]
    shapes = record_passes(running)
    for (prompt, _), result in zip(requests, generate(running, requests), strict=True):
        model, cache, ids = oracle.load(path), {}, list(prompt)
        for token, log_prob in zip(result.token_ids, result.log_probs, strict=True):
            cache = {} if len(ids) == 15 else cache  # Past the switch, the whole sequence has the long frequencies.
            output = model(torch.tensor([ids[-1:] if cache else ids]), use_cache=True, **cache)
            assert log_prob == pytest.approx(output.logits[0, -1].log_softmax(-1)[token].item(), abs=1e-4)
            cache, ids = {name: value for name, value in output.items() if name != "logits"}, [*ids, token]
    assert len(shapes) == 4 + 7 + 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl", "qwen3_5", "idefics3"])
def test_prompts_with_and_without_images_decode_together(platform, tmp_path, family):
    path = tiny_vision.save_model(tmp_path / "model", family)
    source = ModelSource(path, images=ImageSettings(tmp_path / "images"))
    processor, model = source.image_processor(), tiny_vision.load(path)
    processor.store.add(images := [picture(tiny_vision.png(0, (112, 84))), picture(tiny_vision.png(1))])
    prompts, names = [text(0, 5)], [[]]
    for image in images:
        expansion, indices = processor.expansion(image.size), iter(range(10**4))
        ids = [image.token_id(next(indices)) if token == processor.token_id else token for token in expansion]
        prompts += [(*text(1, 4), *ids, *text(2, 3))] * 2
        names += [[processor.store.path(image.key).name]] * 2
    running = start(source, model, platform)
    shapes = record_passes(running)
    results = generate(running, [(ids, SamplingParams(4, top_k=5, seed=seed)) for seed, ids in enumerate(prompts)])
    assert shapes[-3:] == [(5, 1)] * 3
    for prompt, result, files in zip(prompts, results, names, strict=True):
        prompt_ids = [processor.token_id if token < 0 else token for token in prompt]
        sample = {"prompt_ids": prompt_ids, "response_ids": result.token_ids, "images": files}
        expected = tiny_vision.log_probs(
            model, AutoImageProcessor.from_pretrained(path), sample, tmp_path / "images", 1
        )
        torch.testing.assert_close(torch.tensor(result.log_probs), expected, atol=1e-3, rtol=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["gpt_oss", "minimax"])
def test_turns_of_episodes_and_a_failed_step_leave_no_trace(engine, model_path, family):
    running, model = engine(family), oracle.load(model_path(family))
    with running._model.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        generate(running, REQUESTS)
    requests, results = run_episodes(running, [text(0, 9), text(0, 9), text(1, 4)], 3, 5, 6)
    assert_drawn_from(model, results, requests)
