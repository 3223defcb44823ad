"""The record of the failures that a run has recovered from."""

import logging
import time
from collections import Counter, deque
from collections.abc import Mapping

from verl_like.config.secrets import sanitize_text

logger = logging.getLogger(__name__)

_KINDS = (
    "restarts",
    "engine_restarts",
    "rollout_restarts",
    "reward_restarts",
    "environment_restarts",
    "out_of_memory",
    "batch_retries",
    "failed_saves",
    "lost_routing",
)


class Recoveries:
    """The counts of a run's recoveries, and what the next attempt must know. It outlives a restart of the job."""

    def __init__(self) -> None:
        self.started = time.monotonic()  # When the first attempt began.
        self.counts = Counter[str]()
        self.token_budgets: dict[str, int] = {}  # By role: the micro-batch budget, lowered after running out of memory.
        self.has_begun = False  # Whether an earlier attempt has already claimed the run directory.
        self.saved_step = -1  # The step of the last checkpoint that this process saved.
        self._unreported = deque[dict[str, str]](maxlen=100)

    def record(self, kind: str, cause: str, remedy: str) -> None:
        """Count a recovery, log a warning about it, and queue it for the report. `remedy` says what is being done."""
        self.count(kind)
        cause = sanitize_text(cause).strip()
        logger.warning("%s\n%s.", cause, remedy)
        self._unreported.append({"kind": kind, "cause": cause[-2000:], "remedy": remedy})

    def count(self, kind: str) -> None:
        """Count a recovery that has been logged elsewhere."""
        self.counts[kind] += 1

    def mark_begun(self) -> None:
        """Remember that the run directory now belongs to this run."""
        self.has_begun = True

    def mark_saved(self, step: int) -> None:
        """Remember that a checkpoint was saved, so that a later failure counts as one after progress."""
        self.saved_step = step

    def set_token_budget(self, role: str, tokens: int) -> None:
        """Remember the micro-batch token budget that a role fell back to after running out of memory."""
        self.token_budgets[role] = tokens

    def take_unreported(self) -> list[dict[str, str]]:
        """Return the recoveries recorded since the last call."""
        return [self._unreported.popleft() for _ in range(len(self._unreported))]

    def restore(self, counts: Mapping[str, int]) -> None:
        """Take over a checkpoint's counts on a resume. After a restart, the counts in memory are newer, and stay."""
        if not self.has_begun:
            self.counts = Counter(counts) | self.counts

    def metrics(self) -> dict[str, int]:
        """Return the counts as `recovery/KIND` metrics."""
        return {f"recovery/{kind}": self.counts[kind] for kind in _KINDS}
