"""Collating scored episodes into a Batch."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from verl_like.agents.conversation import Branch, Conversation
from verl_like.agents.trajectory import Trajectory
from verl_like.batch import AWAITS_SCORE, Batch, cpu_tensor
from verl_like.batch.routed_experts import ROUTED_EXPERTS, RoutedExperts, share_prompt_part
from verl_like.data.supervised import DemonstrationPrompt
from verl_like.rewards.score import Score
from verl_like.sampling.scoring import PartialScores
from verl_like.sampling.state import Draw


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One finished episode."""

    draw: Draw
    index: int  # Within its group.
    temperature: float
    conversation: Conversation
    partial_scores: PartialScores
    awaits_score: bool  # No reward was asked for, so the dataflow may give it one.
    generated_at: float  # By `time.perf_counter`, before its scoring began.

    @property
    def response_ids(self) -> Sequence[int]:
        """The tokens of the trajectory that holds the episode's final response."""
        return self.conversation.last_branch.trajectory.token_ids


def collate_samples(samples: Sequence[Sample], scores: Sequence[Score]) -> Batch:
    """A Batch with a row for each trainable branch of each episode.

    An episode's rows are adjacent, and the one with `branch` 0 holds its final response.
    """
    numbered = [
        (index, *branch)
        for index, sample in enumerate(samples)
        for branch in enumerate(sample.conversation.trainable_branches)
    ]
    episode_indices, branch_indices, branches = zip(*numbered, strict=True) if numbered else ((), (), ())
    trajectories = [branch.trajectory for branch in branches]
    batch = Batch(
        {
            "prompt_ids": [branch.prompt_ids for branch in branches],
            "length": cpu_tensor([max(len(each.token_ids), 1) for each in trajectories], torch.long),
            "response_ids": _join_buffers([each.token_ids for each in trajectories], np.int64),
            "response_mask": _join_buffers([each.mask for each in trajectories], np.bool_),
            "rollout_log_probs": _join_buffers([each.log_probs for each in trajectories], np.float64).float(),
            "version": _join_buffers([each.versions for each in trajectories], np.int64),
        }
    )
    batch["truncated"] = cpu_tensor([trajectory.truncated for trajectory in trajectories], torch.bool)
    batch["branch"] = cpu_tensor(branch_indices, torch.long)
    # A reward that came with the call takes the place of these too.
    if any("turns" in sample.partial_scores.by_component for sample in samples):
        batch["turn_rewards"] = _join_buffers(list(map(_spread_turn_rewards, trajectories)), np.float64).float()
        batch["earlier_reward"] = cpu_tensor([each.earlier_reward for each in trajectories], torch.double)
    if any(trajectory.routed_experts for trajectory in trajectories):
        batch[ROUTED_EXPERTS] = _collate_routed_experts(branches)
    # By identity, since a group's rows share their prompt, and hashing one reads all its tokens.
    prompts_by_id = {id(ids): ids for ids in batch["prompt_ids"]}
    inputs = {key: samples[0].conversation.template.decode_prompt(ids) for key, ids in prompts_by_id.items()}
    batch["input"] = [inputs[id(ids)] for ids in batch["prompt_ids"]]
    batch["output"] = [
        samples[index].conversation.decode_trajectory(branch)
        for index, branch in zip(episode_indices, branches, strict=True)
    ]

    batch["messages"] = [list(map(dict, branch.messages)) for branch in branches]

    def set_per_episode(name: str, values: Sequence[Any], dtype: torch.dtype | None = None) -> None:
        column = [values[index] for index in episode_indices]
        batch[name] = cpu_tensor(column, dtype) if dtype else column

    if samples and isinstance(samples[0].draw.prompt, DemonstrationPrompt):
        prompts = cast(list[DemonstrationPrompt], [sample.draw.prompt for sample in samples])
        set_per_episode("teacher_prompt_ids", [tuple(prompt.teacher_ids) for prompt in prompts])
    set_per_episode("group", [sample.draw.number for sample in samples], torch.long)
    set_per_episode("sample", [sample.index for sample in samples], torch.long)
    draws = {sample.draw.number: sample.draw for sample in samples}
    records = {number: draw.prompt.row.to_record() for number, draw in draws.items()}
    set_per_episode("row", [dict(records[sample.draw.number]) for sample in samples])
    set_per_episode("temperature", [sample.temperature for sample in samples], torch.double)
    set_per_episode("num_turns", [sample.conversation.turns for sample in samples], torch.long)
    # A response with no tool reply in it is all the policy's own, so it need not be decoded again.
    policy_texts = [
        text if branch.trajectory.is_all_sampled else samples[index].conversation.policy_text
        for (index, branch_index, branch), text in zip(numbered, batch["output"], strict=True)
        if branch_index == 0
    ]
    set_per_episode("own_output", policy_texts)
    set_per_episode(
        "episode_info",
        [sample.conversation.metrics | score.metrics for sample, score in zip(samples, scores, strict=True)],
    )
    set_per_episode("score", [score.value for score in scores], torch.double)
    set_per_episode("acc", list(map(_accuracy, scores)), torch.double)
    set_per_episode("scored", [not (score.failure or score.is_absent) for score in scores], torch.bool)
    set_per_episode(AWAITS_SCORE, [sample.awaits_score for sample in samples], torch.bool)
    set_per_episode("failure", [score.failure for score in scores])
    set_per_episode("reward_info", [score.info for score in scores])
    for name, attribute in (("data_source", "data_source"), ("gts", "ground_truth"), ("extra_info", "extra_info")):
        set_per_episode(name, [getattr(sample.conversation.row, attribute) for sample in samples])
    return batch


def _join_buffers(buffers: Sequence[Any], dtype: type[np.generic]) -> Tensor:
    """Build a `[num_tokens]` column from one buffer for each response. An empty one gives one 0, as in a Batch."""
    zero = bytes(np.dtype(dtype).itemsize)
    return torch.from_numpy(np.frombuffer(bytearray().join([buffer or zero for buffer in buffers]), dtype))


def _spread_turn_rewards(trajectory: Trajectory) -> "array[float]":
    rewards = array("d", [0.0]) * len(trajectory.token_ids)
    for position, reward in trajectory.turn_rewards.items():
        rewards[position] = reward
    return rewards


def _collate_routed_experts(branches: Sequence[Branch]) -> list[RoutedExperts | None]:
    """Each branch's experts. One whose last turn has no token has None, since no record reaches its end."""
    prompt_parts: dict[bytes, Any] = {}
    column: list[RoutedExperts | None] = []
    for branch in branches:
        trajectory, prompt_length = branch.trajectory, len(branch.prompt_ids)
        num_inputs = prompt_length + len(trajectory.token_ids) - 1
        if trajectory.token_ids and trajectory.num_routed_tokens == num_inputs:
            # In place, so that the episode's own copy of the prompt's part is freed.
            trajectory.routed_experts = share_prompt_part(trajectory.routed_experts, prompt_length, prompt_parts)
            column.append(trajectory.routed_experts)
        else:
            column.append(None)
    return column


def _accuracy(score: Score) -> float:
    accuracy: Any = score.info.get("acc")
    return float(accuracy) if isinstance(accuracy, int | float) else score.value
