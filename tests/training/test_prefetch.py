"""FSDP's explicit prefetching, on two workers whose layers are resharded after each use, as a large model's are."""

import asyncio
import re

import pytest
import torch

from tests.support import parity
from verl_like.cluster import Pool, WorkerGroup, broadcast
from verl_like.platforms import get_platform
from verl_like.training.fsdp import engine

pytestmark = [pytest.mark.cluster, pytest.mark.exhaustive]


class Profiler:
    """A worker that makes later roles reshard, and reports the order of their FSDP events."""

    def __init__(self, platform):
        engine.can_stay_unsharded = lambda *_: False

    @broadcast
    def start(self):
        self._profile = torch.autograd.profiler.profile()
        self._profile.__enter__()

    @broadcast
    def stop(self):
        self._profile.__exit__(None, None, None)
        names = (event.name for event in self._profile.function_events if event.name.startswith("FSDP::"))
        return [re.sub(r"FSDP::|model\.|mlp\.|[()]| for", "", name) for name in names]


@pytest.mark.parametrize("recompute", [False, True])
def test_a_layer_and_its_experts_are_gathered_during_the_layer_before(model_path, tmp_path, recompute):
    path, batch = model_path("qwen3_moe", num_hidden_layers=3), parity.ragged_batch()
    with asyncio.Runner() as runner, Pool(get_platform("cpu"), runner.get_loop(), 2) as pool:
        profiler = WorkerGroup(pool, "profiler", Profiler)
        actor = parity.build(pool, path, expert_parallel_size=2, recompute=recompute, ppo_max_token_len_per_gpu=60)
        profiler.start()
        parity.assert_gradient(parity.hf_gradient(path, batch), actor, batch, parity.grpo_loss(), tmp_path)
        events = profiler.stop()[0]
    for direction, pairs in (("forward", [(0, 1), (1, 2)]), ("backward", [(2, 1), (1, 0)])):
        for running, following in pairs:
            experts_start = events.index(f"pre_{direction} layers.{running}.experts")
            for module in (f"layers.{following}", f"layers.{following}.experts"):
                assert events.index(f"{direction}_prefetch {module}") < experts_start
