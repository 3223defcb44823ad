"""What a run has recovered from. It outlives a restart."""

import logging
from collections import Counter, deque
from collections.abc import Mapping

from verl_like.config.secrets import safe_text

logger = logging.getLogger(__name__)

_KINDS = (
    "restarts",
    "engine_restarts",
    "reward_restarts",
    "environment_restarts",
    "out_of_memory",
    "batch_retries",
    "failed_saves",
)


class Recoveries:
    def __init__(self) -> None:
        self.counts = Counter[str]()
        self.token_budgets: dict[str, int] = {}  # By role, once memory has run out.
        self.has_begun = False  # Whether the run directory is already this run's.
        self.saved_step = -1
        self._untold = deque[dict[str, str]](maxlen=100)

    def note(self, kind: str, cause: str, remedy: str) -> None:
        self.counts[kind] += 1
        cause = safe_text(cause)
        logger.warning("%s\n%s.", cause.strip(), remedy)
        self._untold.append({"kind": kind, "cause": cause.strip()[-2000:], "remedy": remedy})

    def take_untold(self) -> list[dict[str, str]]:
        return [self._untold.popleft() for _ in range(len(self._untold))]

    def restore(self, counts: Mapping[str, int]) -> None:
        if not self.has_begun:
            self.counts = Counter(counts) | self.counts

    def metrics(self) -> dict[str, int]:
        return {f"recovery/{kind}": self.counts[kind] for kind in _KINDS}
