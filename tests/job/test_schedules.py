"""Schedules end where the run does, though a filter or the end of the data makes that sooner than planned."""

from dataclasses import replace

import pytest
import torch
import transformers

from tests.support.matrices import more
from tests.support.runs import WORDS, row, write_lines
from verl_like import UserError, load_config
from verl_like.algorithms import ClippedPolicy
from verl_like.algorithms.schedules import compute_learning_rate
from verl_like.preflight.check import check

COSINE = ["actor.optim.lr_scheduler_type=cosine", "trainer.total_training_steps=null", "trainer.total_epochs=1"]
SMALL = ["data.train_batch_size=1", "rollout.n=2", "data.max_response_length=2", "trainer.final_model=false"]


def transformers_rates(warmup_steps, total_steps, schedule=transformers.get_cosine_schedule_with_warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-2)
    [factor] = schedule(optimizer, warmup_steps, total_steps).lr_lambdas
    return pytest.approx([1e-2 * factor(step) for step in range(total_steps)])


def column(run, name):
    return [line[name] for line in run.metrics.values() if name in line]


def keeping(is_kept, stop_at=None):
    """A dataflow whose filter keeps a group by the number of its draw."""

    def dataflow(job):
        actor = job.actor()
        for batch in job.steps(job.rollout(actor).sample().filter(lambda group: is_kept(int(group["group"][0])))):
            if job.step == stop_at:
                break
            batch["advantages"] = torch.linspace(-1, 1, len(batch))
            actor.update(batch, ClippedPolicy())

    return dataflow


@pytest.fixture
def one_epoch(tmp_path):
    """24 planned steps."""
    return [*COSINE, *SMALL, f"data.train_files={write_lines(tmp_path / 'rows.jsonl', map(row, WORDS * 2))}"]


@pytest.mark.parametrize(
    ("settings", "warmup_steps"),
    [
        (["actor.optim.lr_warmup_steps_ratio=0.5"], 3),
        more(["actor.optim.lr_warmup_steps_ratio=0.5", "rollout.max_staleness=2"], 3),
        more(["actor.optim.lr_warmup_steps=2"], 2),
        more(["actor.optim.lr_warmup_steps=8"], 3),
    ],
)
def test_a_filter_that_drops_three_in_four_gives_the_schedule_of_the_steps_left(run, one_epoch, settings, warmup_steps):
    cooling = ["rollout.temperature_schedule=linear", "rollout.final_temperature=0.5"]
    run.train(*one_epoch, *settings, *cooling, dataflow=keeping(lambda draw: draw % 4 == 3))
    assert column(run, "actor/lr") == transformers_rates(warmup_steps, 6)
    assert column(run, "rollout/temperature") == pytest.approx([1, 0.9, 0.8, 0.7, 0.6, 0.5])


@pytest.mark.exhaustive
def test_under_an_uneven_filter_the_rate_rises_and_falls_once_and_resumes_exactly(run, one_epoch, tmp_path):
    settings = [*one_epoch, "actor.optim.lr_warmup_steps_ratio=0.3"]
    is_kept = {0, 1, 6, 7, 8, 15, 16, 20, 23}.__contains__
    rates = column(replace(run, directory=tmp_path / "whole").train(*settings, dataflow=keeping(is_kept)), "actor/lr")
    peak = rates.index(max(rates))
    assert rates[:peak] == sorted(rates[:peak]) and rates[peak:] == sorted(rates[peak:], reverse=True)
    assert len(rates) == 9 and rates[peak] > 0.9e-2 and rates[-1] < 0.1e-2
    run.train(*settings, dataflow=keeping(is_kept, stop_at=5)).train(*settings, dataflow=keeping(is_kept))
    assert column(run, "actor/lr") == rates


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("settings", "num_updates"),
    [
        (["trainer.total_training_steps=100", "data.train_batch_size=3"], 4),
        (["algorithm=ppo", "trainer.critic_warmup=3", "data.train_batch_size=2"], 4),
    ],
)
def test_the_schedule_spans_the_updates_that_a_run_really_has(run, settings, num_updates):
    run.train(*COSINE, *SMALL, "actor.optim.lr_warmup_steps_ratio=0.5", *settings)
    assert column(run, "actor/lr") == transformers_rates(2, num_updates)


def test_a_warmup_that_outlasts_the_data_is_refused(run):
    settings = [*COSINE, "actor.optim.lr_warmup_steps=10"]
    for command in (lambda: run.train(*settings), lambda: list(check(load_config(run.overrides(*settings))))):
        with pytest.raises(UserError, match=r"actor\.optim\.lr_warmup_steps=10, and the run has 3 steps"):
            command()


def test_the_linear_schedule_is_that_of_transformers(run):
    linear = ["actor.optim.lr_scheduler_type=linear", "actor.optim.lr_warmup_steps=2"]
    run.train(*SMALL, *linear, "trainer.total_training_steps=6")
    assert column(run, "actor/lr") == transformers_rates(2, 6, transformers.get_linear_schedule_with_warmup)
    optim = load_config([*linear, "actor.optim.lr=1", "actor.optim.min_lr_ratio=0.2"]).actor.optim
    assert [compute_learning_rate(optim, step, 6) for step in (0, 2, 4, 6, 9)] == pytest.approx([0, 1, 0.6, 0.2, 0.2])
