"""Whatever ends a run, it saves the last whole step if it can, never half of one, and records why."""

import subprocess
import time
from dataclasses import replace
from itertools import count, islice

import psutil
import pytest
import torch

from tests.support import oracle
from tests.support.faults import file_size_limit
from tests.support.matrices import more
from tests.support.runs import read_lines
from tests.support.saved_runs import FOUR_STEPS, assert_ends_as_unbroken, grpo_with, saved_steps
from tests.support.stopping import last_end, service, terminate
from verl_like import UserError
from verl_like.algorithms import ClippedPolicy, group_normalized
from verl_like.fleet import Fleet

UNSAVED = ["trainer.total_training_steps=4"]


def update(actor, batch, loss=None):
    batch["advantages"] = group_normalized(batch)
    actor.update(batch, loss or ClippedPolicy())


@pytest.mark.parametrize("moment", ["sampling", "validation"])
def test_a_reward_service_that_fails_leaves_the_last_whole_step(run, tmp_path, moment):
    settings = service(outage := tmp_path / "outage")
    validation = [f"data.val_files={run.directory}/data.jsonl", "trainer.test_freq=2", "trainer.val_before_train=false"]
    with pytest.raises(UserError, match="the grader is down"):
        run.train(*UNSAVED, *settings, *validation * (moment == "validation"), dataflow=grpo_with({2: outage.touch}))
    assert (
        saved_steps(run) == [2] and last_end(run)[:3] == ("failed", 2, 2) and "the grader is down" in last_end(run)[3]
    )
    outage.unlink()
    assert_ends_as_unbroken(run.train(*FOUR_STEPS, *settings, dataflow=grpo_with({})))
    assert last_end(run) == ("finished", 4, 4, "all steps are done")


def test_a_step_whose_weight_sync_fails_is_saved_with_its_samples(run, monkeypatch):
    def break_sync():
        monkeypatch.setattr(Fleet, "send_weights", lambda *_: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        run.train(*UNSAVED, dataflow=grpo_with({2: break_sync}))
    assert last_end(run)[:3] == ("failed", 2, 2)
    assert len(run.samples(2)) == len(run.samples(1)) > 0
    monkeypatch.undo()
    assert_ends_as_unbroken(run.train(*FOUR_STEPS, dataflow=grpo_with({})))


class Counter:
    value = 0

    def state_dict(self):
        return self.value

    def load_state_dict(self, state):
        self.value = state


class Broken(ClippedPolicy):
    def __call__(self, outputs, batch):
        raise ZeroDivisionError


@pytest.mark.parametrize("fault", ["before the update", "in the loss", "after the update"])
def test_an_error_in_the_dataflow_saves_no_half_of_a_step(run, caplog, fault):
    def flow(job, fails=True):
        actor, counter = job.actor(), job.keep("counter", Counter())
        for batch in job.steps(job.rollout(actor).sample()):
            counter.value += 1
            assert counter.value == job.step
            now = fault if fails and job.step == 4 else None
            1 / (now != "before the update")
            update(actor, batch, Broken() if now == "in the loss" else None)
            1 / (now != "after the update")

    with pytest.raises(ZeroDivisionError):
        run.train(*UNSAVED, "trainer.save_freq=2", dataflow=flow)
    if fault == "after the update":
        assert "step 4 had begun to change the weights. The checkpoint of step 2 is kept" in caplog.text
    assert last_end(run)[:3] == ("failed", 3, 2 if fault == "after the update" else 3)
    assert_ends_as_unbroken(run.train(*FOUR_STEPS, dataflow=lambda job: flow(job, fails=False)))


@pytest.mark.parametrize("how", ["after the update", "before the update", more("islice")])
def test_a_break_ends_the_run_as_at_its_last_step(run, how):
    def flow(job):
        actor = job.actor()
        steps = job.steps(job.rollout(actor).sample())
        for batch in islice(steps, 2) if how == "islice" else steps:
            if job.step == 3:
                break
            update(actor, batch)
            if job.step == 2 and how == "after the update":
                break

    settings = [f"data.val_files={run.directory}/data.jsonl", "trainer.test_freq=9"]
    run.train(*UNSAVED, *settings, dataflow=flow)
    short = replace(run, directory=run.directory / "short")
    short.train("trainer.total_training_steps=2", *settings, dataflow=grpo_with({}))
    torch.testing.assert_close(*(oracle.load(each.directory / "final_model").state_dict() for each in (run, short)))
    assert [line["step"] for line in read_lines(run.directory / "metrics.jsonl")] == [0, 1, 2] and saved_steps(run) == [
        2
    ]
    assert run.metrics[2].keys() == short.metrics[2].keys()
    assert last_end(run) == ("finished", 2, 2, "the dataflow left its loop")


def test_one_loop_may_follow_another_and_two_at_once_are_refused(run):
    def in_turn(job):
        samples = job.rollout(actor := job.actor()).sample()
        for last in (2, 4):
            for batch in job.steps(samples):
                update(actor, batch)
                if job.step == last:
                    break

    def zipped(job):
        samples = job.rollout(job.actor()).sample()
        list(zip(job.steps(samples), job.steps(samples), strict=True))

    assert_ends_as_unbroken(run.train(*FOUR_STEPS, dataflow=in_turn))
    with pytest.raises(UserError, match=r"an earlier job\.steps is still going"):
        replace(run, directory=run.directory / "zipped").train(*UNSAVED, dataflow=zipped)


@pytest.mark.timeout(60)
def test_a_filter_that_keeps_one_group_and_no_more_ends_the_run(run, caplog):
    def flow(job):
        numbers = count()
        list(job.steps(job.rollout(job.actor()).sample(2).filter(lambda _: next(numbers) == 0)))

    with caplog.at_level("INFO"), pytest.raises(UserError, match="only 1 of 41 groups passed the dataflow's filter"):
        run.train(dataflow=flow)
    assert "Step 1 is still filling its batch: only 1 of 12" in caplog.text
    assert last_end(run)[:3] == ("failed", 0, 0)


def test_training_goes_on_over_a_full_disk_and_the_lines_come_once_there_is_room(run, caplog):
    with file_size_limit() as limit:
        faults = {2: lambda: limit(len((run.directory / "metrics.jsonl").read_bytes()) + 50), 4: lambda: limit(None)}
        run.train(*FOUR_STEPS, dataflow=grpo_with(faults))
    assert "cannot be written: File too large (the disk at /" in caplog.text
    assert run.metrics[4]["recovery/failed_saves"] > 0 and not list(run.directory.rglob("*.partial"))
    assert_ends_as_unbroken(run)


def test_the_model_is_written_if_only_its_checkpoint_does_not_fit(run, monkeypatch):
    unbroken = replace(run, directory=run.directory / "unbroken").train()

    def no_room(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("torch.distributed.checkpoint.FileSystemWriter.finish", no_room)
    with pytest.raises(
        UserError, match=r"Step 1 could not be saved.*No space left.*The trained model is in final_model"
    ):
        run.train()
    torch.testing.assert_close(*(oracle.load(each.directory / "final_model").state_dict() for each in (run, unbroken)))


@pytest.mark.cluster
@pytest.mark.parametrize("whom", [more("group"), "every process"])
def test_sigterm_to_ray_as_well_saves_and_leaves_nothing_running(run, whom):
    command = run.command("trainer.total_training_steps=9999", "trainer.launcher=ray", "trainer.n_gpus_per_node=2")
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as driver:
        try:
            assert any(line.startswith("step 2/") for line in driver.stdout)
            family = psutil.Process(driver.pid).children(recursive=True)
            terminate(driver, whom)
            output = driver.communicate(timeout=50)[0]  # Ray would take 60 s to find its own processes gone.
        finally:
            driver.kill()
    assert driver.returncode == 143 and "Traceback" not in output, output
    assert last_end(run) == ("stopped", max(run.metrics), max(run.metrics), "SIGTERM")
    time.sleep(1)
    assert [each for each in family if each.is_running() and each.status() != psutil.STATUS_ZOMBIE] == []
