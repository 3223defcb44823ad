"""Routed experts outlive the worker that recorded them. Without its node, training goes on and says so."""

import asyncio
from contextlib import ExitStack

import pytest

from tests.support import oracle, parity, routing
from verl_like.cluster import Pool

pytestmark = [pytest.mark.cluster, pytest.mark.exhaustive]


def test_experts_outlive_their_worker_and_their_loss_is_counted(isolated, platform, model_path, tmp_path, caplog):
    import ray
    from ray.cluster_utils import Cluster

    from tests.support.by_reference import collect_records, start_recorder

    batch = routing.build_batch(model := oracle.load(path := model_path("qwen3_moe")))
    with ExitStack() as stack:
        loop = stack.enter_context(asyncio.Runner()).get_loop()
        head = {"num_cpus": 1, "include_dashboard": False, "object_store_memory": 2**27}
        cluster = Cluster(initialize_head=True, connect=True, head_node_args=head)
        stack.callback(cluster.shutdown)
        stack.callback(ray.shutdown)
        actor = parity.build(stack.enter_context(Pool(platform, loop)), path, routed_experts="replay")
        ray.get(ray.util.placement_group([{"CPU": 0.99}]).ready())  # The next pool must take the next node.
        node = cluster.add_node(num_cpus=1, object_store_memory=2**27)
        with Pool(platform, loop) as pool:
            recorder = start_recorder(pool, batch)
            first, second = (collect_records(recorder, batch, [range(len(batch))]) for _ in range(2))

        parity.assert_gradient(routing.hf_gradient(model, batch), actor, first, parity.grpo_loss(), tmp_path)
        assert "went down" not in caplog.text
        cluster.remove_node(node)
        parity.assert_gradient(parity.hf_gradient(path, batch), actor, second, parity.grpo_loss(), tmp_path)
        assert "The routed experts of 11 of 12 sequences went down" in caplog.text
