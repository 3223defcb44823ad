"""Real Ray actors, and FSDP over gloo."""

import asyncio
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import count

import pytest
import torch
import torch.distributed as dist

from tests.support import formulas, losses, oracle, parity
from tests.support.matrices import more, only
from tests.support.runs import KEEP_GRADIENT
from verl_like import ConfigError, UserError
from verl_like.algorithms import Reduction
from verl_like.batch import Batch
from verl_like.cli import main
from verl_like.cluster import MicroBatchSpec, Pool, WorkerGroup, broadcast, rank_zero, split_by_tokens
from verl_like.errors import WorkerError
from verl_like.platforms import get_platform

NAMES = (f"role_{number}" for number in count())

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module", autouse=True)
def one_ray_for_all():
    from verl_like.cluster.ray_session import ray_session

    with ray_session():
        yield


class Probe:
    def __init__(self, platform, base):
        self.base = base
        self.released = Future()

    @split_by_tokens
    def scale(self, micro_batches, factor):
        for batch in micro_batches:
            batch["response_ids"].mul_(factor)  # A loss may write in place, and its peers must not see that.
        dist.barrier()
        return [{"scaled": batch["response_ids"], "rank": [dist.get_rank()] * len(batch)} for batch in micro_batches]

    @broadcast
    def release(self):
        self.released.set_result(dist.get_rank())

    def wait_for_release(self):
        return self.released

    @broadcast
    def add(self, amount):
        total = torch.tensor(dist.get_rank() + amount)
        dist.all_reduce(total)
        return self.base + dist.get_rank(), total.item()

    @rank_zero
    def first(self):
        return dist.get_rank()

    @broadcast
    def misbehave(self, how, rank):
        if dist.get_rank() == rank:
            {"raise": lambda: 1 / 0, "sleep": lambda: time.sleep(3), "die": lambda: os._exit(1)}[how]()


@pytest.fixture(scope="module", params=[more(2), 3])
def pool(request):
    with asyncio.Runner() as runner, Pool(get_platform("cpu"), runner.get_loop(), request.param) as pool:
        yield pool


class Environment:
    def __init__(self, platform):
        pass

    @broadcast
    def get(self, *names):
        return [os.environ.get(name) for name in names]


def test_the_drivers_collective_settings_reach_a_running_cluster_whose_own_interface_stays(isolated, pool, monkeypatch):
    settings = {
        "NCCL_DEBUG": "INFO",
        "TORCH_NCCL_BLOCKING_WAIT": "1",
        "GLOO_SOCKET_IFNAME": "the_drivers",
        "OTHER": "1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with asyncio.Runner() as runner, Pool(get_platform("cpu"), runner.get_loop()) as later:
        assert WorkerGroup(later, "environment", Environment).get(*settings) == [["INFO", "1", "lo", None]]


def test_a_group_is_called_like_one_object(pool):
    group, ranks = WorkerGroup(pool, "probe", Probe, 10), range(pool.size)
    assert group.add(1) == [(10 + rank, sum(ranks) + pool.size) for rank in ranks]
    assert group.first() == 0


def test_the_ranks_of_one_share_get_one_copy_of_it_and_only_the_output_rank_answers(pool):
    group, last = WorkerGroup(pool, "probe", Probe, 0), pool.size - 1
    batch = Batch.from_token_ids([[row] for row in range(6)], [range(row, 4000 + 2 * row) for row in range(6)])
    spec = MicroBatchSpec(9000, dp_assignments=tuple((0, rank == last) for rank in range(pool.size)))
    before = pool.bytes_sent
    columns = group.scale(batch, spec, 3)
    assert torch.equal(columns["scaled"], 3 * batch["response_ids"]) and columns["rank"] == [last] * 6
    assert pool.bytes_sent - before == pytest.approx(9 * batch.token_count, rel=0.02)  # An id and a mask's byte.


def test_a_call_in_the_background_waits_on_any_thread_while_other_calls_go_on(pool):
    group = WorkerGroup(pool, "probe", Probe, 0)
    with pytest.raises(TimeoutError, match="no answer from rank 0, 1"):
        asyncio.run(group.call_in_background("wait_for_release", timeout=0.01))
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(asyncio.run, group.call_in_background("wait_for_release"))
        group.release()
        assert waiting.result() == list(range(pool.size)) and pool.is_healthy


@pytest.mark.parametrize("family", only(["llama"], ["llama", "mamba", "qwen3", "gemma2"]))
def test_the_gradient_is_that_of_transformers(pool, model_path, tmp_path, family):
    actor = parity.build(pool, model_path(family), next(NAMES), recompute=family == "qwen3")
    for prompts, actor.runner.token_budget in ((5, 1), (5, 40), (5, 10_000), (1, 10_000)):
        batch = parity.ragged_batch(prompts)
        expected = parity.hf_gradient(model_path(family), batch)
        parity.assert_gradient(expected, actor, batch, parity.grpo_loss(), tmp_path)
    lone = batch.select([0])  # The other ranks have nothing at all.
    parity.assert_gradient(parity.hf_gradient(model_path(family), lone), actor, lone, parity.grpo_loss(), tmp_path)


@pytest.mark.exhaustive
def test_every_loss_has_the_gradient_of_one_worker(pool, local_pool, model_path, tmp_path):
    oracle.load_critic(model_path(), num_labels=1).save_pretrained(tmp_path / "critic")  # With a head that is not 0.
    roles = {
        head: [parity.build(where, path, next(NAMES), head=head) for where in (local_pool, pool)]
        for head, path in (("lm", model_path()), ("value", str(tmp_path / "critic")))
    }
    batch = parity.ragged_batch()
    losses.fill(batch, roles["lm"][0].log_probs(batch))
    for name, loss in losses.every_loss(Reduction("seq-mean-token-mean")).items():
        alone, spread = roles["value" if name == "value" else "lm"]
        spread.runner.token_budget = 30
        assert spread.update(batch, loss) == pytest.approx(alone.update(batch, loss), rel=1e-4, abs=1e-5), name
        alone.checkpointer.save(tmp_path / name / "alone")
        spread.checkpointer.save(tmp_path / name / "spread")
        like = dict(
            (oracle.load_critic if name == "value" else oracle.load)(
                tmp_path / name / "alone/huggingface"
            ).named_parameters()
        )
        oracle.assert_same_gradient(
            *(oracle.saved_gradient(tmp_path / name / side, like) for side in ("spread", "alone"))
        )


class SmallMemory:
    """Makes the ranks treat a tiny model as a large one: gathered layer by layer, reduced in every micro-batch."""

    def __init__(self, platform):
        self.platform = platform

    @broadcast
    def pretend(self, on):
        vars(self.platform).update(memory=lambda: 2**18) if on else vars(self.platform).pop("memory")


def test_a_model_too_large_to_stay_gathered(pool, model_path, tmp_path):
    memory = WorkerGroup(pool, "memory", SmallMemory)
    memory.pretend(True)
    actor, batch = parity.build(pool, model_path(), next(NAMES), recompute="auto"), parity.ragged_batch()
    memory.pretend(False)
    parity.assert_gradient(parity.hf_gradient(model_path(), batch), actor, batch, parity.grpo_loss(), tmp_path)


def test_a_rank_that_raises_is_late_or_dies_is_named():
    """Rank 1 is the relay for rank 2."""
    with asyncio.Runner() as runner, Pool(get_platform("cpu"), runner.get_loop(), 3) as pool:
        group = WorkerGroup(pool, "probe", Probe, 0)
        for rank in range(3):
            with pytest.raises(WorkerError, match=rf"(?s)Rank {rank}: .*ZeroDivisionError"):
                group.misbehave("raise", rank)
        pool.set_call_timeout(1)
        with pytest.raises(WorkerError, match=r"probe\.misbehave: no answer from rank 1 within 1 s"):
            group.misbehave("sleep", 1)
        pool.set_call_timeout(60)
        with pytest.raises(WorkerError, match="rank 2 is gone"):
            group.misbehave("die", 2)
        with pytest.raises(WorkerError, match="rank 1 is gone"):
            pool.run(group.on_rank(1, "misbehave", "die", 1))
        with pytest.raises(WorkerError, match="rank 1 is gone"):
            group.misbehave("raise", 2)


def test_asking_for_more_than_the_cluster_has(run):
    with pytest.raises(ConfigError, match=r"ask for 2 node\(s\).*the cluster has 1"):
        run.train("trainer.launcher=ray", "trainer.nnodes=2")


def test_workers_draw_the_samples_of_one_and_a_run_resumes_on_fewer(run):
    settings = [
        "data.train_batch_size=1",
        "rollout.n=6",
        "rollout.temperature=0.7",
        "trainer.save_freq=1",
        *KEEP_GRADIENT,
    ]
    run.train(*settings, "trainer.launcher=ray", "trainer.n_gpus_per_node=2", "trainer.total_training_steps=2")
    run.train(*settings, "trainer.total_training_steps=3")
    alone = replace(run, directory=run.directory / "alone").train(*settings, "trainer.total_training_steps=3")
    for step in (1, 2, 3):
        responses = [[tuple(sample["response_ids"]) for sample in side.samples(step)] for side in (run, alone)]
        assert responses[0] == responses[1] and len(set(responses[0])) > 3
        assert run.metrics[step]["actor/grad_norm"] == pytest.approx(alone.metrics[step]["actor/grad_norm"], rel=1e-3)
    updated = oracle.load(run.role(1) / "huggingface")
    for sample, expected in zip(run.samples(2), formulas.log_probs(updated, run.samples(2)), strict=True):
        assert sample["rollout_log_probs"] == pytest.approx(expected.tolist(), abs=1e-4)
    assert updated.lm_head.weight is updated.model.embed_tokens.weight


@pytest.mark.exhaustive
def test_a_critic_on_its_own_pool_changes_nothing(run):
    settings = ["algorithm=ppo", "critic.optim.lr=1e-3", "trainer.total_training_steps=2"]
    run.train(*settings, "trainer.launcher=ray", "critic.n_gpus_per_node=2")
    together = replace(run, directory=run.directory / "together").train(*settings)
    for name in ("critic/vf_loss", "critic/grad_norm", "actor/grad_norm"):
        assert run.metrics[2][name] == pytest.approx(together.metrics[2][name], rel=1e-3)


def test_a_users_files_reach_the_workers_and_their_error_comes_first(run, tmp_path, capsys):
    (tmp_path / "own_helper.py").write_text("def invert(number):\n    return 1 / number\n")
    (tmp_path / "own.py").write_text(
        "import own_helper\nfrom verl_like import LossOutputs\ncalls = []\n"
        "def loss(inputs, scale):\n"
        "    scale = own_helper.invert(scale if inputs.ref_logprobs is None else 0)\n"
        "    return LossOutputs(inputs.trainer_logprobs.sum(), {'scale': scale})\n"
        "def flow(job):\n"
        "    from verl_like.algorithms import actor_loss, group_normalized\n"
        "    actor = job.actor()\n"
        "    for batch in job.steps(job.rollout(actor).sample()):\n"
        "        batch['advantages'] = group_normalized(batch)\n"
        "        if job.step == 2: batch['ref_log_probs'] = batch['advantages']\n"
        "        actor.update(batch, actor_loss(job.config))\n"
    )
    settings = [f"actor.policy_loss.loss_mode={tmp_path}/own.py:loss", "+actor.policy_loss.kwargs.scale=4"]
    settings += [f"algorithm.dataflow={tmp_path}/own.py:flow", "trainer.total_training_steps=2", "trainer.launcher=ray"]
    with pytest.raises(SystemExit) as stopped:
        main(arguments=run.overrides(*settings))
    assert stopped.value.code == 2 and run.metrics[1]["actor/scale"] == pytest.approx(0.25)
    expected = f'Error: File "{tmp_path}/own_helper.py", line 2, in invert\n    return 1 / number\nZeroDivisionError'
    assert expected in capsys.readouterr().err


def test_a_loss_that_cannot_travel_says_so(pool, model_path):
    import threading

    loss = parity.grpo_loss()
    loss.parts()[0][1].lock = threading.Lock()
    with pytest.raises(UserError, match="must pickle"):
        parity.build(pool, model_path(), next(NAMES)).update(parity.ragged_batch(), loss)
