"""Killing the rollout's workers, and their nodes, in the middle of a run. A driver may load this file by its path."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import psutil
import torch.distributed as dist

from verl_like.algorithms import ClippedPolicy, group_normalized
from verl_like.cluster import WorkerGroup, broadcast
from verl_like.fleet import Fleet

HEAD = "127.0.0.2:6391"
# Ray refuses a second node without the first. With the others, it finds a node dead in seconds.
CLUSTER_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
    "RAY_AUTH_MODE": "disabled",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_failure_threshold": "3",
}


class Saboteur:
    """A worker that tells who its process is, and makes a colocated engine end it."""

    def __init__(self, platform):
        pass

    @broadcast
    def pid(self):
        return os.getpid()

    @broadcast
    def engine_id(self, rollout_worker):
        return os.getpid(), id(rollout_worker.engine)

    @broadcast
    def arm(self, rollout_worker, rank, method, number):
        """Have this rank send itself a signal in the middle of the engine's next `generate` or `load_weights`."""
        if dist.get_rank() != rank:
            return
        original, calls = getattr(rollout_worker.engine, method), count()

        def after_the_first(values):
            yield next(values)
            os.kill(os.getpid(), number)

        def generate(*arguments):
            if next(calls):
                os.kill(os.getpid(), number)
            return original(*arguments)

        def load_weights(weights, version):
            return original(after_the_first(weights), version)

        setattr(rollout_worker.engine, method, generate if method == "generate" else load_weights)


def ask(pool, method, *arguments):
    """Call a Saboteur's method on every rank of a pool."""
    workers = WorkerGroup(pool, "saboteur", Saboteur)
    answers = getattr(workers, method)(*arguments)
    workers.remove_workers()
    return answers


def kill_before_sync(monkeypatch, should_kill):
    """Kill the rollout's last worker before each weight sync for whose number, from 1, the function holds."""
    send, numbers = Fleet.send_weights, count(1)

    def kill_and_send(fleet, *arguments):
        if should_kill(next(numbers)):
            os.kill(ask(fleet.workers.pool, "pid")[-1], signal.SIGKILL)
        send(fleet, *arguments)

    monkeypatch.setattr(Fleet, "send_weights", kill_and_send)


@contextmanager
def ray_node(number, directory):
    """Run a node of a cluster on this machine. Node 0 is the head. Yields a function that kills all its processes."""
    role = ["--head", f"--port={HEAD.partition(':')[2]}", "--include-dashboard=false"]
    command = [Path(sys.executable).with_name("ray"), "start", "--block", "--num-cpus=1"]
    command += [f"--node-ip-address=127.0.0.{2 + number}", *([f"--address={HEAD}"] if number else role)]
    environment = os.environ | CLUSTER_ENVIRONMENT | {"PYTHONUNBUFFERED": "1"}
    with (log := Path(directory) / f"node_{number}.log").open("w") as output:
        node = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=environment, start_new_session=True)

    def kill():
        if node.poll() is None:
            for process in [node, *node.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            node.wait()

    try:
        while "Ray runtime started" not in log.read_text():
            assert node.poll() is None, log.read_text()
            time.sleep(0.2)
        yield kill
    finally:
        kill()


def lose_nodes(job, directory):
    """GRPO with its rollout on two nodes: one goes in step 1, another joins in step 2, and both go in step 4."""
    from ray.util.placement_group import placement_group

    actor = job.actor()
    assert placement_group([{"CPU": 0.99}]).wait(60)  # The rest of the head, so that no rollout worker goes there.
    with ExitStack() as stack:
        nodes = [stack.enter_context(ray_node(number, directory)) for number in (1, 2)]
        stream = job.rollout(actor)
        pool, seen = job._training_loop._resources.pools["rollout"], []
        for batch in job.steps(stream.sample()):
            seen.append({"trainers": ask(actor.workers.pool, "pid"), "rollout": ask(pool, "pid")})
            Path(directory, "pids.json").write_text(json.dumps(seen))
            if job.step == 1:  # The node of rank 0, which has the pool's store.
                nodes.pop(["127.0.0.3", "127.0.0.4"].index(pool.addresses[0]))()
            elif job.step == 2:
                nodes.append(stack.enter_context(ray_node(3, directory)))
                while not pool._ranks.has_spare_nodes(1):
                    time.sleep(0.2)
            elif job.step == 4:
                pool.set_call_timeout(10)
                for kill in nodes:
                    kill()
            batch["advantages"] = group_normalized(batch)
            actor.update(batch, ClippedPolicy())
