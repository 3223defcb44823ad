"""What DAPO and ReMax do to a scored batch before any filter or estimator sees it."""

from torch import Tensor

from verl_like.batch import Batch


def overlong_penalty(batch: Batch, max_length: int, buffer_length: int, factor: float) -> Tensor:
    """DAPO's soft overlong punishment, `[num_sequences]`.

    It is 0 until the last `buffer_length` tokens before `max_length`, and then falls linearly to `-factor`. Only the
    policy's own tokens count, and not the replies of tools.
    """
    lengths = batch.action_counts[batch["branch"] == 0][batch.episode_ids]
    return (-(lengths.double() - (max_length - buffer_length)) / buffer_length * factor).clamp(max=0)


def extract_greedy_baseline(batch: Batch, n: int) -> Batch:
    """ReMax's baseline. Each group has `n` sampled episodes and then a greedy one, which is removed.

    The others get its score as `greedy_score`, and whether it could be scored as `greedy_scored`.
    """
    for name in ("score", "scored"):
        greedy = batch[name][batch["branch"] == 0][n :: n + 1]
        batch[f"greedy_{name}"] = greedy[batch.episode_ids // (n + 1)]
    return batch.select(batch["temperature"] > 0)
