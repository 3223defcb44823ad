"""Faults in the middle of a run, which then finishes by itself."""

import os
import signal
import time
from dataclasses import replace

import psutil
import pytest
import torch

from tests.support import engines
from tests.support.saved_runs import FOUR_STEPS, assert_ends_as_unbroken, grpo_with
from tests.support.weight_sync import TWO_STEPS, assert_follows_the_update, engine_processes
from verl_like import UserError
from verl_like.algorithms import ClippedPolicy
from verl_like.errors import Interrupted, WorkerLost
from verl_like.training.fsdp import FSDPEngine

TWO_WORKERS = ["trainer.launcher=ray", "trainer.n_gpus_per_node=2"]


def send(number, title):
    def fault():
        alive = [each for each in psutil.Process().children(recursive=True) if each.status() != psutil.STATUS_ZOMBIE]
        [process for process in alive if title in " ".join(process.cmdline())][-1].send_signal(number)

    return fault


class Greedy(ClippedPolicy):
    """Asks for more memory than there is, for a micro-batch of more than 25 tokens."""

    def __call__(self, outputs, batch):
        torch.empty(2**50 if batch.token_count > 25 else 0, device=batch.mask.device)
        return super().__call__(outputs, batch)


STEADY = ["actor.optim.eps=1e-3"]  # Or Adam would turn a gradient that is only rounding into a whole step.


@pytest.mark.cluster
def test_a_worker_that_is_killed_or_stopped_is_restarted(run, caplog):
    faults = {2: send(signal.SIGKILL, "_RankActor"), 4: send(signal.SIGSTOP, "_RankActor")}
    settings = [*STEADY, *TWO_WORKERS, "trainer.heartbeat_timeout=12", "trainer.resume_mode=disable"]
    run.train(*FOUR_STEPS, *settings, dataflow=grpo_with(faults))
    assert run.metrics[4]["recovery/restarts"] == 2 and "is gone" in caplog.text and "shown no life" in caplog.text
    assert_ends_as_unbroken(run, *STEADY)


def test_restarts_are_bounded_between_two_checkpoints(run):
    calls = []

    def flow(job):
        calls.append(1)
        raise WorkerLost("again")

    with pytest.raises(WorkerLost, match="again"):
        run.train("trainer.max_restarts=2", dataflow=flow)
    assert len(calls) == 3


@pytest.mark.contract
@pytest.mark.parametrize("strategy", ["fsdp", "megatron"])
def test_out_of_memory_halves_the_budget_and_changes_nothing(run, strategy):
    run.train(*FOUR_STEPS, *STEADY, f"actor.strategy={strategy}", dataflow=grpo_with({}, Greedy()))
    assert run.metrics[1]["recovery/out_of_memory"] >= 2 and run.metrics[4]["recovery/restarts"] == 0
    assert_ends_as_unbroken(run, *STEADY)


@pytest.mark.cluster
@pytest.mark.exhaustive
def test_out_of_memory_on_several_workers_restarts_none_of_them(run):
    run.train(
        *FOUR_STEPS, *STEADY, *TWO_WORKERS, "actor.ppo_max_token_len_per_gpu=50", dataflow=grpo_with({}, Greedy())
    )
    assert run.metrics[4]["recovery/out_of_memory"] > 0 and run.metrics[4]["recovery/restarts"] == 0
    assert_ends_as_unbroken(run, *STEADY)


def test_out_of_memory_in_the_optimizer_step_goes_back_to_the_checkpoint(run, monkeypatch, caplog):
    step = FSDPEngine.step

    def fail_after_the_update(engine, lr):
        monkeypatch.setattr(FSDPEngine, "step", step)
        step(engine, lr)
        raise torch.OutOfMemoryError("out of memory")

    faults = {2: lambda: monkeypatch.setattr(FSDPEngine, "step", fail_after_the_update)}
    run.train(*FOUR_STEPS, dataflow=grpo_with(faults))
    assert run.metrics[4]["recovery/restarts"] == 1 and "actor.optimizer_offload=true" in caplog.text
    assert_ends_as_unbroken(run)


def test_a_sequence_that_cannot_fit_says_what_to_do(run):
    with pytest.raises(UserError, match="out of memory with one sequence"):
        run.train("data.max_response_length=30", "rollout.ignore_eos=true", dataflow=grpo_with({}, Greedy()))


@pytest.mark.cluster
@pytest.mark.parametrize(
    "case",
    [
        engines.case("hf", "process.server", 1),
        engines.case("hf", "process.server", 2, more=True),
        engines.case("vllm", "EngineCore", 1, more=True),
        engines.case("sglang", "scheduler", 1, more=True),
    ],
)
def test_a_killed_engine_is_replaced(run, model_path, case):
    (engine, victim, workers), run.model = case, model_path("qwen3", **engines.WIDE)
    settings = [
        f"rollout.name={engine}",
        f"rollout.python={engines.python(engine)}",
        *TWO_STEPS,
        *TWO_WORKERS * (workers - 1),
    ]
    run.train(*settings, dataflow=grpo_with({1: send(signal.SIGKILL, victim)}))
    assert (run.metrics[2]["recovery/engine_restarts"], run.metrics[2]["recovery/restarts"]) == (1, 0)
    assert_follows_the_update(run)


@pytest.mark.cluster
def test_requests_that_die_with_an_engine_are_made_again(run, tmp_path):
    (tmp_path / "killer.py").write_text(
        "import psutil\nvictims = [None]\n"
        "def compute_score(solution_str):\n"
        "    for _ in victims[:]:\n"
        "        victims.clear()\n"
        "        alive = [each for each in psutil.Process().children() if each.status() != 'zombie']\n"
        "        next(each for each in alive if 'rollout.process.server' in ' '.join(each.cmdline())).kill()\n"
        "    return len(solution_str)\n"
    )
    settings = ["data.max_response_length=200", f"custom_reward_function.path={tmp_path}/killer.py"]
    run.train(*settings, "rollout.name=hf", f"rollout.python={engines.python('hf')}")
    unbroken = replace(run, directory=run.directory / "unbroken").train(*settings)
    assert run.metrics[1]["recovery/engine_restarts"] == 1 and not engine_processes()
    assert [sample["response_ids"] for sample in run.samples(1)] == [
        sample["response_ids"] for sample in unbroken.samples(1)
    ]


@pytest.mark.cluster
def test_a_killed_reward_process_costs_no_sample(run):
    run.train(*FOUR_STEPS, "reward.num_workers=1", dataflow=grpo_with({2: send(signal.SIGKILL, "rewards.process")}))
    assert run.metrics[4]["recovery/reward_restarts"] == 1
    assert not any(line["reward/failures"] for line in run.metrics.values())
    assert_ends_as_unbroken(run)


def test_a_batch_with_no_score_is_drawn_again_after_a_pause(run, tmp_path, caplog):
    (tmp_path / "outage.py").write_text(
        "calls = []\ndef compute_score(solution_str):\n"
        "    calls.append(1)\n"
        "    if len(calls) <= 32: raise ConnectionError('the grader is down')\n"
        "    return len(solution_str)\n"
    )
    run.train(f"custom_reward_function.path={tmp_path}/outage.py", "trainer.retry_backoff=0.01")
    assert (run.metrics[1]["recovery/batch_retries"], run.metrics[1]["reward/failures"]) == (2, 0)
    assert "the grader is down" in caplog.text and "again in 0.02 s" in caplog.text


@pytest.mark.parametrize("moment", ["update", "sampling"])
def test_sigterm_saves_the_last_whole_step(run, moment):
    def terminate():
        os.kill(os.getpid(), signal.SIGTERM)

    def flow(job):
        if moment == "sampling":
            job._training_loop._on_step_end = lambda _: (
                job.step == 3 and not job._training_loop._resources.loop.call_soon(terminate)
            )
        grpo_with({2: terminate} if moment == "update" else {})(job)

    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(Interrupted) as stopped:
        run.train("trainer.total_training_steps=4", "trainer.save_freq=-1", dataflow=flow)
    assert stopped.value.signal == signal.SIGTERM and signal.getsignal(signal.SIGTERM) == before
    assert [path.name for path in run.directory.glob("global_step_*")] == ["global_step_2"] and list(run.metrics) == [
        1,
        2,
    ]
    assert_ends_as_unbroken(run.train(*FOUR_STEPS, dataflow=grpo_with({})))


def test_a_second_ctrl_c_does_not_wait(run):
    def twice():
        for _ in range(2):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.01)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run.train("trainer.total_training_steps=4", dataflow=grpo_with({2: twice}))
    finally:
        signal.signal(signal.SIGINT, before)
    assert list(run.metrics) == [1] and not list(run.directory.glob("global_step_*"))
