"""After a weight sync between workers, by each path, every engine has the bits of the trainer's export."""

import asyncio
import os
import signal
from contextlib import ExitStack, closing
from functools import cache
from itertools import count

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

from tests.support import parity
from tests.support.matrices import more
from verl_like.cluster import Pool, WorkerGroup, broadcast
from verl_like.errors import WorkerLost
from verl_like.fleet import ReplicaFleet
from verl_like.fleet.weight_sync import DisaggregatedWeightSync
from verl_like.models.loading import ModelSource
from verl_like.models.weights.names import weight_views
from verl_like.parallel.ownership import keep_owned
from verl_like.platforms import get_platform
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.transports.broadcast import Routes
from verl_like.training.fsdp import row_gather

pytestmark = pytest.mark.cluster

NUMBERS = count()
UNEVEN_VOCABULARY = 101


class Inspector:
    def __init__(self, platform):
        pass

    @broadcast
    def pid(self):
        return os.getpid()

    @broadcast
    def engine_weights(self, rollout_worker):
        return {name: view.clone() for name, view in weight_views(rollout_worker.engine._model).items()}

    @broadcast
    def trace_stream(self, trainer):
        """Return the order of this rank's all-gathers and tensors, with small buckets, and the names that it owns."""
        events, gather, limit = [], dist.all_gather_into_tensor, row_gather.GATHER_BYTES
        dist.all_gather_into_tensor = lambda *args, **kwargs: events.append("gather") or gather(*args, **kwargs)
        row_gather.GATHER_BYTES = 2**13
        try:
            owned = [name for name, _ in keep_owned(events.append("tensor") or each for each in trainer.weights())]
        finally:
            dist.all_gather_into_tensor, row_gather.GATHER_BYTES = gather, limit
        return events, owned


@pytest.fixture(scope="module")
def pools():
    with asyncio.Runner() as runner, ExitStack() as stack:
        yield cache(lambda _name, size: stack.enter_context(Pool(get_platform("cpu"), runner.get_loop(), size)))


def build_actor(pool, path, **settings):
    return parity.build(pool, path, f"actor {next(NUMBERS)}", lr=10.0, dtype="bfloat16", **settings)


def start_fleet(pool, path):
    fleet = ReplicaFleet("rollout", pool, RolloutSpec(ModelSource(path), "bfloat16", bucket_bytes=2**13))
    fleet.start()
    return fleet


def inspect(workers):
    return WorkerGroup(workers.pool, "inspector", Inspector)


def assert_update_arrives(actor, fleet, sync, directory):
    """Update the actor, sync it, and compare. The export gathers the shards in a way of its own."""
    actor.update(parity.ragged_batch(2), parity.grpo_loss())
    actor.checkpointer.save(folder := directory / str(next(NUMBERS)))
    expected = {}
    for file in (folder / "huggingface").glob("*.safetensors"):
        expected |= safetensors.torch.load_file(file)
    fleet.workers.pool.run(fleet.workers.take_device())
    sync.send(actor.version)
    for weights in inspect(fleet.workers).engine_weights(fleet.workers):
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    return expected


# Offloading keeps the weights out of shared memory, so they are gathered as on GPUs.
@pytest.mark.parametrize(
    ("size", "family", "settings"),
    [
        (2, "llama", {}),
        (2, "qwen3_moe", {"param_offload": True}),
        more(2, "llama", {"param_offload": True}),
        more(2, "qwen3_moe", {"expert_parallel_size": 2}),
        more(4, "qwen3_moe", {"expert_parallel_size": 2}),
        more(4, "qwen3_moe", {"expert_parallel_size": 2, "fsdp_size": 2, "param_offload": True}),
        more(4, "llama", {"fsdp_size": 2, "context_parallel_size": 2}),
        more(4, "llama", {}),
        more(2, "llama", {"fsdp_size": 1}),
    ],
    ids=str,
)
def test_colocated_engines_get_each_update(pools, model_path, tmp_path, size, family, settings):
    path = model_path(family, vocab_size=UNEVEN_VOCABULARY)
    actor, fleet = build_actor(pools("trainer", size), path, **settings), start_fleet(pools("trainer", size), path)
    with closing(fleet.connect(actor.workers, None)) as sync:
        first, second = (assert_update_arrives(actor, fleet, sync, tmp_path) for _ in range(2))
    assert not torch.equal(first["model.embed_tokens.weight"], second["model.embed_tokens.weight"])

    traces = inspect(actor.workers).trace_stream(actor.workers)
    assert sorted(name for _, owned in traces for name in owned) == sorted(second) and all(each[1] for each in traces)
    events = traces[0][0]
    if settings.get("param_offload") or settings.get("fsdp_size") == 1:  # The next bucket is always on its way.
        assert events[:3] == ["gather", "gather", "tensor"] and events.count("gather") < events.count("tensor")
    else:
        assert "gather" not in events


@pytest.mark.parametrize(
    ("num_engines", "settings"),
    [(1, {}), more(2, {}), more(2, {"strategy": "megatron", "tensor_model_parallel_size": 2})],
    ids=str,
)
def test_another_pool_gets_each_update_and_its_loss_leaves_the_trainer_whole(
    pools, model_path, tmp_path, monkeypatch, num_engines, settings
):
    path = model_path("llama", vocab_size=UNEVEN_VOCABULARY)
    # Offloading makes the ranks gather, so one that left the stream early would leave the other behind.
    actors = [build_actor(pools("trainer", 2), path, param_offload=each, **settings) for each in (False, True)]
    fleet = start_fleet(pools(f"rollout {next(NUMBERS)}", num_engines), path)
    for directory in (None, tmp_path / "files"):
        with closing(fleet.connect(actors[0].workers, directory)) as sync:
            assert sync._plan_routes().sources == (None,) * num_engines
            assert_update_arrives(actors[0], fleet, sync, tmp_path)

    with monkeypatch.context() as patch:
        patch.setattr(fleet.workers.pool, "addresses", ["another node"])
        with closing(fleet.connect(actors[0].workers, None)) as sync:
            assert sync._plan_routes().sources == (0,) * num_engines
            assert_update_arrives(actors[0], fleet, sync, tmp_path)

    monkeypatch.setattr(DisaggregatedWeightSync, "_plan_routes", lambda _: Routes(2, tuple(range(num_engines))))
    sync = fleet.connect(actors[1].workers, None)
    assert_update_arrives(actors[1], fleet, sync, tmp_path)
    os.kill(inspect(fleet.workers).pid()[0], signal.SIGKILL)
    with pytest.raises(WorkerLost, match="rank 0"):
        sync.send(0)
    assert actors[1].workers.pool.is_healthy
    colocated = start_fleet(pools("trainer", 2), path)
    assert_update_arrives(actors[1], colocated, colocated.connect(actors[1].workers, None), tmp_path)
