"""The building blocks of advantage estimators: rewards, discounted returns, group baselines and whitening.

They work in float64, and skip masked tokens as if those were absent.
"""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec

import torch
from torch import Tensor

from verl_like.batch import Batch, scored_rows

P = ParamSpec("P")


def rewards(batch: Batch) -> Tensor:
    """Return each sequence's total reward, `[num_seqs]`: its `score`, plus its `token_rewards` if there are any."""
    score = batch["score"].double()
    return score + batch.sum(batch["token_rewards"].double()) if "token_rewards" in batch else score


def compute_token_rewards(batch: Batch) -> Tensor:
    """Compute the token-level rewards, `[num_tokens]`: `token_rewards`, with the `score` added at the last action.

    `turn_rewards` are parts of the score that were earned earlier. They are paid there, and the rest at the end,
    less the `earlier_reward` that the episode had before the sequence's first action.
    """
    is_last_action = shift_to_next_action(batch, batch.mask.double()) == 0
    dense_rewards = batch["token_rewards"].double() if "token_rewards" in batch else 0
    final_reward = batch["score"].double()
    if "turn_rewards" in batch:
        turn_rewards = batch["turn_rewards"].double()
        dense_rewards, final_reward = dense_rewards + turn_rewards, final_reward - batch.sum(turn_rewards)
        final_reward = final_reward - batch.get("earlier_reward", 0)
    return batch.masked(batch.spread(final_reward) * is_last_action + dense_rewards)


def shift_to_next_action(batch: Batch, values: Tensor) -> Tensor:
    """Give each action the value of the next action of its sequence, and the last action 0. Both are `[num_tokens]`."""
    actions = batch.mask.nonzero().flatten()
    sequence_ids = batch.token_to_sequence[actions]
    result = torch.zeros_like(values)
    result[actions[:-1]] = torch.where(sequence_ids[:-1] == sequence_ids[1:], values[actions[1:]], 0)
    return result


def reward_to_go(batch: Batch, values: Tensor, discount: float = 1.0) -> Tensor:
    """Compute the discounted sum of `values` from each action to the end of its sequence. Both are `[num_tokens]`."""
    counts = batch.action_counts
    is_action = torch.arange(int(counts.max()), device=counts.device) < counts[:, None]  # [num_seqs, max_actions]
    padded = torch.zeros_like(is_action, dtype=torch.double).masked_scatter(is_action, values[batch.mask].double())
    # A parallel scan: each pass doubles the horizon, so a response of n tokens takes log2(n) passes and not n.
    horizon = 1
    while horizon < padded.shape[1]:
        padded[:, :-horizon] += discount**horizon * padded[:, horizon:]
        horizon *= 2
    return padded.new_zeros(batch.token_count).masked_scatter(batch.mask, padded[is_action])


def subtract_mean(values: Tensor, weights: Tensor | None = None) -> Tensor:
    """Subtract the mean of a 1-D tensor from it, or its weighted mean if `weights` are given."""
    shifted = values - values[:1]  # Equal values then give exactly 0, which a rounded mean would not.
    if weights is None:
        return shifted - shifted.mean()
    return shifted - (shifted * weights).sum() / weights.sum().clamp(min=1)


def whiten(batch: Batch, values: Tensor) -> Tensor:
    """Normalize per-token or per-sequence values to mean 0 and variance 1 over the batch's actions, `[num_tokens]`."""
    deviations = subtract_mean(batch.spread(values)[batch.mask].double())
    variance = deviations.square().sum() / max(len(deviations) - 1, 1)
    return deviations.new_zeros(batch.token_count).masked_scatter(batch.mask, deviations * (variance + 1e-8).rsqrt())


def apply_per_group(batch: Batch, function: Callable[..., Tensor], *columns: Tensor) -> Tensor:
    """Call `function` on each group's entries of the `[num_seqs]` columns, and gather the results as `[num_seqs]`.

    A group of one response has no baseline, and gets 0. The branches of an episode count as one response: the first
    branch supplies the entries, and every branch gets its result.
    """
    result = torch.zeros_like(batch.lengths, dtype=torch.double)
    episode = batch.episode_ids
    is_first_branch = episode.diff(prepend=episode[:1] - 1) > 0
    is_supplier = is_first_branch.tolist()
    suppliers = ([row for row in rows if is_supplier[row]] for rows in batch.rows_by("group"))
    if groups := [rows for rows in suppliers if len(rows) > 1]:
        index, sizes = batch.lengths.new_tensor([row for rows in groups for row in rows]), list(map(len, groups))
        by_group = map(function, *(column[index].split(sizes) for column in columns))
        result[index] = torch.cat([each.double().expand(size) for each, size in zip(by_group, sizes, strict=True)])
    return result[is_first_branch][is_first_branch.cumsum(0) - 1]


def estimator(function: Callable[Concatenate[Batch, P], Tensor]) -> Callable[Concatenate[Batch, P], Tensor]:
    """Decorate an advantage function so that it sees only the responses that have a score.

    `function` returns `[num_seqs]` or `[num_tokens]`. The decorated function returns float32 `[num_tokens]`, with 0 at
    masked tokens and in unscored responses.
    """

    @functools.wraps(function)
    def estimate(batch: Batch, /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        rows = scored_rows(batch).nonzero().flatten()
        if not len(rows):
            return torch.zeros_like(batch.mask, dtype=torch.float)
        scored = batch if len(rows) == len(batch) else batch.select(rows)
        values = scored.masked(function(scored, *args, **kwargs).float())
        return values if scored is batch else batch.tokens_of(rows).scatter(values, values.new_zeros(batch.token_count))

    return estimate
