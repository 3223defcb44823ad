"""Loss aggregation (verl's `loss_agg_mode`), expressed as a weight on each token."""

from dataclasses import dataclass

from torch import Tensor

from verl_like.batch import Batch
from verl_like.config.sections.training import AGGREGATIONS


@dataclass(frozen=True)
class Reduction:
    """A way to aggregate per-token losses over a mini-batch. `mode` is one of verl's values of `loss_agg_mode`."""

    mode: str = "token-mean"
    divisor: float = 1.0  # The constant by which seq-mean-token-sum-norm divides.

    def __post_init__(self) -> None:
        if self.mode not in AGGREGATIONS:
            raise ValueError(f"{self.mode} is not one of {', '.join(AGGREGATIONS)}")

    def compute_weights(self, batch: Batch) -> Tensor:
        """Compute each token's weight in the loss of a whole mini-batch, `[num_tokens]`. Masked tokens get 0.

        The loss is then a plain weighted sum, however the mini-batch is split over ranks and micro-batches.
        """
        action_counts = batch.action_counts.double()
        num_seqs = action_counts.count_nonzero().clamp(min=1).double()
        divisor = {
            "token-mean": action_counts.sum(),
            "token-sum": action_counts.new_ones(()),
            "seq-mean-token-sum": num_seqs,
            "seq-mean-token-mean": num_seqs * action_counts,
            "seq-mean-token-sum-norm": num_seqs * self.divisor,
        }[self.mode]
        return batch.masked((1 / divisor.expand(len(batch))).float())


TOKEN_MEAN = Reduction("token-mean")
SEQUENCE_MEAN = Reduction("seq-mean-token-mean")
