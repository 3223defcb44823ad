"""Concatenating batches whose columns differ, such as a sampled one and one that was built from messages."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from verl_like.batch.columns import BatchError, group_by_prompt
from verl_like.batch.scores import AWAITS_SCORE

if TYPE_CHECKING:
    from verl_like.batch.container import Batch

# The value that a column has, in effect, in a batch that lacks it.
_DEFAULTS = {
    **dict.fromkeys(("score", "acc", "greedy_score", "token_rewards", "margin", "branch"), 0),
    **dict.fromkeys(("turn_rewards", "earlier_reward"), 0),
    **dict.fromkeys(("truncated", "is_stale", "greedy_scored"), False),
    **dict.fromkeys(("temperature", "num_turns"), 1),
    "sample": -1,  # It is none of the samples that its group drew.
}
# A batch that no update has seen was sampled by its old policy, and a teacher reads the student's prompt by default.
_STAND_INS = {"old_log_probs": "rollout_log_probs", "teacher_prompt_ids": "prompt_ids"}
# Records of the engine and of an update. They have no neutral value, and no dataflow wrote them.
_DROPPED_IF_PARTIAL = ("rollout_log_probs", "version", "old_log_probs", "mean_importance_weight")


def concat_columns(batches: Sequence["Batch"]) -> dict[str, Any]:
    """The columns of the batches' sequences, end to end. An empty batch has no say in which columns there are."""
    numbered = {index: batch for index, batch in enumerate(batches) if len(batch)} or {0: batches[0]}
    columns = {}
    for name in dict.fromkeys(name for batch in numbered.values() for name in batch.names):
        example = next(batch[name] for batch in numbered.values() if name in batch)
        parts = {
            index: batch[name] if name in batch else _fill(batch, name, example) for index, batch in numbered.items()
        }
        lacking = [index for index, part in parts.items() if part is None]
        if not lacking:
            columns[name] = _join(name, list(numbered.values()), list(parts.values()))
        elif name not in _DROPPED_IF_PARTIAL:
            raise BatchError(
                f"Batch.concat: batch {lacking[0]} has no column {name!r}, and another has. Set it on every batch, or "
                f"remove it with del batch[{name!r}] and compute it for the result."
            )
    if "score" in columns and any("score" not in batch for batch in numbered.values()):
        for name in ("scored", AWAITS_SCORE):  # They keep the scores that were filled in from being trained on.
            columns[name] = torch.cat([batch.get(name, _score_flag(batch, name)) for batch in numbered.values()])
    return columns


def _fill(batch: "Batch", name: str, example: Any) -> Any:
    """Make up a column that a batch lacks, like another batch's `example` of it. Gives None if no value is neutral."""
    if name in _STAND_INS:
        return batch.get(_STAND_INS[name])
    if name in ("scored", AWAITS_SCORE):
        return _score_flag(batch, name)
    if name == "group":
        return group_by_prompt(batch["prompt_ids"]).to(batch.lengths.device)
    if not isinstance(example, Tensor):
        return [{} if name.endswith("_info") else None for _ in range(len(batch))]
    if name not in _DEFAULTS:
        return None
    is_per_token = name in ("token_rewards", "turn_rewards")
    return example.new_full([batch.token_count if is_per_token else len(batch)], _DEFAULTS[name])


def _score_flag(batch: "Batch", name: str) -> Tensor:
    """The `scored` or `awaits_score` column of a batch that has none."""
    is_set = "score" in batch if name == "scored" else "score" not in batch
    return torch.full_like(batch.lengths, is_set, dtype=torch.bool)


def _join(name: str, batches: list["Batch"], parts: list[Any]) -> Any:
    """Join one column's parts. If it is per token in any batch, the others' values are broadcast to their tokens."""
    if not any(isinstance(part, Tensor) for part in parts):
        return [entry for part in parts for entry in part]
    if not all(isinstance(part, Tensor) for part in parts):
        raise BatchError(
            f"Batch.concat: column {name!r} is a tensor in one batch and a list in another. Make it a tensor in each."
        )
    if len(shapes := {tuple(part.shape[1:]) for part in parts}) > 1:
        raise BatchError(f"Batch.concat: the entries of column {name!r} differ in shape: {sorted(shapes)}.")
    if any(len(part) != len(batch) for batch, part in zip(batches, parts, strict=True)):
        parts = [batch.spread(part) for batch, part in zip(batches, parts, strict=True)]
    return torch.cat(parts)
