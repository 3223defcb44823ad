"""The controller's part in ending a pass in which a rank ran out of memory, so that the pass can be run again."""

from verl_like.cluster.launcher import Ranks
from verl_like.cluster.replies import CallFailed
from verl_like.errors import OutOfMemoryLost, WorkerLost, describe_error
from verl_like.parallel.catch_up import plan_catch_up

_MAX_SECONDS = 600  # Each rank has only to reach its next collective.


async def stop_pass(ranks: Ranks, error: Exception, timeout: float) -> None:
    """Bring every rank out of the pass, with the process groups in step, or else raise OutOfMemoryLost."""
    seconds = min(timeout, _MAX_SECONDS)
    try:
        histories = await ranks.broadcast("stop_collectives", (), seconds, in_background=True)
        pass_number = max(history.pass_number for history in histories)
        plans = {rank: (pass_number, calls) for rank, calls in enumerate(plan_catch_up(histories))}
        await ranks.call("catch_up", plans, seconds)
        return
    except CallFailed as failure:
        reason = describe_error(cause) if (cause := failure.root_cause) else failure.describe_late_ranks(seconds)
    except WorkerLost as unplannable:
        reason = str(unplannable)
    raise OutOfMemoryLost(f"{error}\nThe ranks cannot run the pass again in place: {reason}")
