"""The built-in engine's prefix cache and chunked prefill, against plain Transformers."""

import asyncio
import random

import pytest
import torch
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from tests.support import oracle, tiny, tiny_vision
from tests.support.generation import assert_drawn_from, generate
from tests.support.matrices import only
from verl_like.chat.images import split_image_token_id
from verl_like.config.sections.inference import SpeculationConfig
from verl_like.data.images import picture
from verl_like.models.loading import ModelSource
from verl_like.models.vision.processor import ImageSettings
from verl_like.models.weights.names import weight_views
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.hf import HFEngine
from verl_like.rollout.requests import SamplingParams

pytestmark = pytest.mark.contract


def text(seed, length):
    return tuple(random.Random(seed).choices(range(3, tiny.VOCABULARY), k=length))


def run_episodes(engine, prompts, num_turns, reply_length, max_tokens, is_lockstep=False):
    """Run an episode from each prompt, and return every turn's request and generation.

    In lockstep the engine goes idle after each turn. Otherwise turns differ in length, and join while others run.
    """
    requests, results, barrier = [], [], asyncio.Barrier(len(prompts))

    async def episode(index, prompt):
        for turn in range(num_turns):
            seed = 100 * index + turn
            params = SamplingParams(max_tokens - seed % 3, seed=seed)
            results.append(result := await engine.generate(prompt, params))
            requests.append((prompt, params))
            prompt = (*prompt, *result.token_ids, *text(-seed - 1, reply_length))
            if is_lockstep:
                await barrier.wait()

    async def together():
        await asyncio.gather(*(episode(*pair) for pair in enumerate(prompts)))

    asyncio.run(together())
    return requests, results


def count_prefilled(results):
    return sum(each.prefilled for each in results)


LIMITS = {
    "roomy": {},
    "chunked": {"max_prefill_tokens": 11},
    "evicting": {"max_blocks": 8},
    "speculating": {"speculation": SpeculationConfig(True, 4, 0.0), "max_num_seqs": 3},
}
CASES = [(family, name) for family in tiny.FAMILIES if family != "mamba" for name in LIMITS]
KEPT = [("llama", "roomy"), ("gemma2", "chunked"), ("llama", "evicting"), ("deepseek_v3", "speculating")]


@pytest.mark.parametrize(("family", "limits"), only(KEPT, CASES))
def test_turns_and_branches_have_the_log_probs_of_transformers(engine, model_path, precision, family, limits):
    changes = precision.changes_to(family)
    running, system = engine(family, precision.dtype, changes, LIMITS[limits]), text(0, 21)
    prompts = [(*system, *text(1, 9))] * 2 + [(*system, *text(1, 4), *text(2, 7)), system[:16]]
    requests, results = run_episodes(running, prompts, num_turns=3, reply_length=7, max_tokens=6)
    conversation = (*requests[-1][0], *results[-1].token_ids)
    branches = [(conversation[:length], SamplingParams(3)) for length in (32, 35, len(conversation) - 1)]
    results += generate(running, branches)
    assert_drawn_from(oracle.load(model_path(family, **changes)), results, requests + branches, precision.log_prob)
    assert count_prefilled(results[-3:]) == 3
    # The distinct tokens of the prompts, a reply and the token before it for each later turn, and the branches.
    least = 21 + 9 + 7 + 4 * 2 * 8 + 3
    assert (count_prefilled(results) > least + 1) == (limits == "evicting")


@pytest.mark.parametrize("is_lockstep", only([True], [True, False]))
def test_twenty_turns_prefill_little_more_than_the_prompts_and_replies(engine, model_path, is_lockstep):
    prompts = [text(seed, 20) for seed in range(3)]
    requests, results = run_episodes(engine(max_num_seqs=2), prompts, 20, 20, 4, is_lockstep)
    assert 3 * 20 * 20 <= count_prefilled(results) <= 3 * (20 + 19 * 21)
    assert_drawn_from(oracle.load(model_path()), results[-3:], requests[-3:])


def test_prefilled_counts_the_tokens_that_the_model_ran(engine, platform, monkeypatch):
    monkeypatch.setattr(platform, "create_graph_pool", lambda: None)  # A graph pads its batch, and replays no hook.
    running, seen = engine(limits={"max_prefill_tokens": 16}), []
    running._model.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel()))
    _, results = run_episodes(running, [text(0, 30)] * 3, 3, 5, 4)
    assert sum(seen) == count_prefilled(results) + sum(len(each.token_ids) - 1 for each in results)


@pytest.mark.parametrize("how", ["reset", "weights"])
def test_a_dropped_cache_leaves_no_trace(engine, model_path, how):
    running, requests = engine(), [(text(0, 40), SamplingParams(5, seed=seed)) for seed in range(3)]
    first = generate(running, requests)
    run_episodes(running, [text(0, 50)], 2, 30, 5)
    assert count_prefilled(generate(running, requests)) == 1
    if how == "reset":
        asyncio.run(running.reset_prefix_cache())
        assert generate(running, requests) == first
    else:
        model = oracle.load(model_path(seed=1))
        asyncio.run(running.load_weights(weight_views(model).items(), 1))
        assert_drawn_from(model, results := generate(running, requests), requests)
        assert count_prefilled(results) == 40


def test_a_reset_leaves_running_requests_their_keys(engine, model_path):
    running = engine(limits={"max_prefill_tokens": 24})
    requests = [(text(0, length), SamplingParams(8, seed=length)) for length in (20, 22, 90, 40)]

    async def interrupted():
        tasks = [asyncio.create_task(running.generate(*request)) for request in requests[:3]]
        for _ in range(3):
            await asyncio.sleep(0)
        await running.reset_prefix_cache()
        return await asyncio.gather(*tasks, running.generate(*requests[3]))

    results = asyncio.run(interrupted())
    assert_drawn_from(oracle.load(model_path()), results, requests)
    assert [each.prefilled for each in results] == [20, 2, 68, 40]


def test_a_failed_step_leaves_nothing_in_the_cache(engine, model_path):
    running, requests = engine(), [(text(0, 40), SamplingParams(3))]
    with (
        running._model.get_input_embeddings().register_forward_hook(lambda *_: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        generate(running, requests)
    assert_drawn_from(oracle.load(model_path()), generate(running, requests), requests)


def test_contexts_that_are_gathered_in_several_parts(engine, model_path, monkeypatch):
    monkeypatch.setattr("verl_like.rollout.hf.attention_metadata._MAX_GATHERED_KEYS", 50)
    requests = [(text(seed, length), SamplingParams(2)) for seed, length in enumerate([20, 25, 70, 10])]
    assert_drawn_from(oracle.load(model_path()), generate(engine(), requests), requests)


def test_a_hit_or_a_chunk_may_end_inside_an_image(platform, tmp_path, monkeypatch):
    """Qwen2.5-VL has M-RoPE. The two images have one size, and so differ only by their content."""
    path = tiny_vision.save_model(tmp_path / "model", "qwen2_5_vl")
    source = ModelSource(path, images=ImageSettings(tmp_path / "images"))
    processor, model = source.image_processor(), tiny_vision.load(path)
    processor.store.add(images := [picture(tiny_vision.png(seed, (112, 84))) for seed in range(2)])
    monkeypatch.setattr(platform, "saturating_tokens", 7)
    running = HFEngine(RolloutSpec(source, "float32"), platform)
    asyncio.run(running.load_weights(weight_views(model).items(), 0))

    def tokens(image):
        return (3, *map(image.token_id, range(len(processor.expansion(image.size)))), 4)

    def check(prompts):
        results = generate(running, [(prompt, SamplingParams(4, top_k=5)) for prompt in prompts])
        for prompt, result in zip(prompts, results, strict=True):
            keys = [key for key, index in map(split_image_token_id, prompt) if key >= 0 and index == 0]
            sample = {
                "prompt_ids": [processor.token_id if token < 0 else token for token in prompt],
                "response_ids": result.token_ids,
                "images": [processor.store.path(key).name for key in keys],
            }
            expected = tiny_vision.log_probs(model, pixels, sample, tmp_path / "images", 1)
            torch.testing.assert_close(torch.tensor(result.log_probs), expected, atol=1e-3, rtol=0)
        return results

    pixels = AutoImageProcessor.from_pretrained(path)
    prompts = [(*text(0, 9), *tokens(image), *text(1, 3)) for image in images]
    first, second = check(prompts)
    assert (first.prefilled, second.prefilled) == (9 + 14 + 3, 13 + 3)
    so_far = (*prompts[0], *first.token_ids)
    later = check([(*so_far, *text(2, 5)), (*so_far, *tokens(images[1]), 7)])
    assert [each.prefilled for each in later] == [1 + 5, 14 + 1]

    # Evict all but the first block, which ends inside the image.
    manager = running._scheduler._block_manager
    for block in manager._tree.match(prompts[1]).blocks[:0:-1]:
        manager._tree.discard(block)
    assert check(prompts[1:])[0].prefilled == 26 - 16
