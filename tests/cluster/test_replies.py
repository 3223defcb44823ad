import asyncio

import pytest

from verl_like.cluster import replies
from verl_like.cluster.replies import CallFailed, await_rank, gather_results
from verl_like.errors import OutOfMemory, UserError, WorkerLost

STUCK = object()


def gather_failure(*outcomes):
    """Rank r ends r hundredths of a second after the call: with an error, with a result, or never."""

    async def call(rank, outcome):
        await asyncio.sleep(3600 if outcome is STUCK else rank / 100)
        if isinstance(outcome, Exception):
            raise outcome

    async def call_all():
        await gather_results(await_rank(rank, call(rank, outcome), None) for rank, outcome in enumerate(outcomes))

    with pytest.raises(CallFailed) as failed:
        asyncio.run(call_all())
    return failed.value


def test_ranks_that_fail_one_after_another_have_all_left_the_call():
    failure = gather_failure(UserError("first"), None, UserError("second"))
    assert sorted(failure.errors) == [0, 2] and not failure.is_abandoned


def test_a_death_that_shows_after_its_echo_is_the_root_cause():
    death = WorkerLost("gone")
    assert gather_failure(RuntimeError("a collective failed"), death).root_cause is death


def test_a_rank_that_stays_in_the_call_is_given_up(monkeypatch):
    monkeypatch.setattr(replies, "_ROOT_CAUSE_WAIT_SECONDS", 0.01)
    assert gather_failure(UserError("alone"), STUCK).is_abandoned


@pytest.mark.parametrize("error", [WorkerLost("gone"), OutOfMemory("full")])
def test_an_error_that_explains_the_others_waits_for_none(error, monkeypatch):
    monkeypatch.setattr(replies, "_ROOT_CAUSE_WAIT_SECONDS", 3600)
    failure = gather_failure(error, STUCK)
    assert failure.root_cause is error and failure.is_abandoned
