"""FLOP accounting, for MFU and for the step's compute-bound (roofline) time."""

from verl_like.batch import Batch
from verl_like.batch.columns import find_first_equal
from verl_like.tracking.metrics import StepMetrics
from verl_like.training.engine import EngineInfo


class FlopsCounter:
    """Counts a role's matmuls with its weights: 2 FLOPs per active parameter and token. Attention is left out."""

    def __init__(self, info: EngineInfo, num_devices: int, metrics: StepMetrics) -> None:
        self._active_parameters = info.active_parameters
        self._peak_flops = info.peak_flops * num_devices if info.peak_flops else None
        self._metrics = metrics

    def estimate_flops(self, batch: Batch, matmuls_per_weight: int = 1) -> float:
        """The FLOPs of a pass over a batch, in which a shared prompt counts once.

        A forward pass has one matmul per weight. A backward pass adds one for the inputs' gradient, and one for the
        weight's unless that is frozen.
        """
        prompts = batch["prompt_ids"]
        num_tokens = batch.token_count + sum(len(prompts[row]) for row in set(find_first_equal(prompts)))
        return 2 * matmuls_per_weight * self._active_parameters * num_tokens

    def record(self, batch: Batch, matmuls_per_weight: int = 1) -> float:
        """Add a pass's time at the devices' peak rate to `perf/floor_s`, and return its FLOPs."""
        flops = self.estimate_flops(batch, matmuls_per_weight)
        if self._peak_flops:
            self._metrics.add("perf/floor_s", flops / self._peak_flops)
        return flops

    def record_mfu(self, role: str, flops: float, seconds: float) -> None:
        """Log the model FLOPs utilization of an update, if the devices' peak rate is known."""
        if self._peak_flops:
            self._metrics.record({f"perf/mfu/{role}": flops / (seconds * self._peak_flops) if flops else 0.0})
