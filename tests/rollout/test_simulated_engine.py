"""The built-in engine's host syncs, on the simulated device."""

import pytest

from tests.support.generation import generate
from tests.support.paged_attention import paged_attention
from verl_like.config.sections.inference import SpeculationConfig
from verl_like.rollout.requests import SamplingParams

pytestmark = pytest.mark.simulated


def record_syncs(running, monkeypatch, settings):
    """Return where each step of a few requests waits for the device, and how often."""
    from tests.support import simulated_device

    generate(running, [((9,) * 20, SamplingParams(2))])  # A kernel's first call checks it.
    syncs, step = [], running._step

    def counted_step():
        with simulated_device.counting() as counts:
            step()
        syncs.append(dict(counts.syncs))

    monkeypatch.setattr(running, "_step", counted_step)
    prompts = [(9, 9, 5, 6, 7, 8, 5, 6, 7)] * 2 + [tuple(range(5, 65))]
    generate(running, [(prompt, SamplingParams(5, seed=seed, **settings)) for seed, prompt in enumerate(prompts)])
    assert len(syncs) >= 5
    return syncs


@pytest.mark.parametrize("has_paged_kernel", [True, False])
@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 0}, {"top_k": 200, "temperature": 0.7}, {"top_p": 0.99}, {"top_k": 5, "top_p": 0.9}],
    ids=str,
)
def test_a_step_waits_for_the_device_only_to_read_its_samples(
    engine, platform, monkeypatch, has_paged_kernel, settings
):
    """Its steps prefill in chunks, copy slots, decode beside a prefill, and verify drafts."""
    if has_paged_kernel:
        monkeypatch.setattr(platform.kernels, "paged_attention", paged_attention)
    running = engine("qwen3", "bfloat16", limits={"max_prefill_tokens": 24}, speculation=SpeculationConfig(True, 4, 0))
    syncs = record_syncs(running, monkeypatch, settings)
    assert [sum(each.values()) for each in syncs] == [1] * len(syncs), syncs


@pytest.mark.parametrize(
    "family", ["qwen3_5_text", "lfm2", "mamba2", "qwen3_next", "nemotron_h", "gpt_oss", "deepseek_v32", "llama4_text"]
)
def test_other_kinds_of_layers_add_no_wait(engine, platform, monkeypatch, family):
    monkeypatch.setattr(platform.kernels, "paged_attention", paged_attention)
    running = engine(family, "bfloat16", {"vocab_size": 100}, {"max_prefill_tokens": 24})
    syncs = record_syncs(running, monkeypatch, {})
    assert max(sum(each.values()) for each in syncs) == 1, syncs  # A step that ends at a snapshot samples nothing.
