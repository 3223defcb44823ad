"""The check that follows each weight sync: the trainer and every engine score the same tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from verl_like.platforms.precision import FLOAT16_RANGE_HINT

# Mean absolute gaps in log-prob. Rounding stays far below these, and a weight in the wrong place goes above.
_TOLERANCES = {"float32": 0.01, "float16": 0.1, "bfloat16": 0.3}


@dataclass(frozen=True, kw_only=True)
class WeightProbe:
    """A short token sequence, and the trainer's log-probs for all of it but the first token."""

    token_ids: Sequence[int]
    expected: Sequence[float]
    role: str  # The trainer's name, for errors.
    dtype: str  # The trainer's compute dtype.
    tolerance: float | None = None  # By default, that of the coarser of the trainer's and the engine's dtypes.

    def gap(self, log_probs: Sequence[float]) -> float:
        """The mean absolute difference between an engine's log-probs and the trainer's."""
        pairs = zip(self.expected, log_probs, strict=True)
        return sum(abs(trainer - engine) for trainer, engine in pairs) / len(self.expected)

    def mismatch(self, log_probs: Sequence[float], engine_dtype: str = "float32") -> str | None:
        """The end of an error message if an engine's log-probs are out of tolerance, or else None."""
        tolerance = self.tolerance or max(_TOLERANCES[self.dtype], _TOLERANCES.get(engine_dtype, 0))
        if (gap := self.gap(log_probs)) <= tolerance:
            return None
        if not math.isfinite(gap) and "float16" in (self.dtype, engine_dtype):
            return f"or the {self.role} has log-probs that are not finite. {FLOAT16_RANGE_HINT}"
        return (
            f"disagrees with the {self.role}: its log-probs on a probe are off by {gap:.3g} on average, where "
            f"{tolerance:g} is allowed. It has other weights, or computes this model differently. If you have "
            "quantized it, raise rollout.probe_tolerance."
        )
