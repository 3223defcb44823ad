"""What an agent returns, as its episode's score and the rewards of its turns."""

from collections.abc import Mapping, Sequence
from typing import Any

from verl_like.agents.conversation import Branch, Conversation
from verl_like.agents.tree import Turn
from verl_like.rewards.score import Score

_TURN_REWARDS = "turn_rewards"
_Replies = Mapping[str, Sequence[Turn]]  # The choices of each reply by its id, in the order in which they were sent.


def record_result(conversation: Conversation, result: Any, replies: _Replies) -> Score:
    """Record the turns' rewards, and return the score, which is absent if the agent gave none. Raises ValueError."""
    fields = dict(result) if isinstance(result, dict) else {"score": result}
    if not fields.keys() & {"score", _TURN_REWARDS}:
        raise ValueError(f"it returned a dict with no score key: {list(fields)!r:.100}")
    value, turn_rewards = fields.pop("score", None), fields.pop(_TURN_REWARDS, None)
    if value is not None and not isinstance(value, int | float):
        raise ValueError(
            f"it must return a number or a dict with score, and not {value!r:.60}. "
            "Return None to have the run score what the policy wrote."
        )
    score = Score(info=fields, is_absent=True) if value is None else Score.from_value(value, fields)
    if score.failure:
        raise ValueError(score.failure)
    if turn_rewards is not None:
        _record_turn_rewards(conversation, turn_rewards, replies)
    return score


def _record_turn_rewards(conversation: Conversation, rewards: Any, replies: _Replies) -> None:
    if isinstance(rewards, list):
        if len(rewards) != len(replies):
            raise ValueError(f"its list of {_TURN_REWARDS} has {len(rewards)} entries for {len(replies)} replies")
        rewards = dict(zip(replies, rewards, strict=True))
    if not isinstance(rewards, dict):
        raise ValueError(f"its {_TURN_REWARDS} must be a list, or a dict by the replies' ids, and not {rewards!r:.60}")
    for reply_id, reward in rewards.items():
        if reply_id not in replies:
            raise ValueError(f"its {_TURN_REWARDS} name {reply_id!r:.60}, which is the id of no reply in the episode")
        if failure := Score.from_value(reward).failure:
            raise ValueError(f"in its {_TURN_REWARDS}, {failure}")
    conversation.add_reward("turns", sum(rewards.values()))
    _pay_in_every_branch(rewards, replies)


def _pay_in_every_branch(rewards: Mapping[str, float], replies: _Replies) -> None:
    """Pay each reward at the latest turn that each branch had then, so that no later turn gets credit for it."""
    last_positions: dict[Branch, int] = {}
    earned = 0.0
    for reply_id, choices in replies.items():
        for turn in choices:
            if turn.branch not in last_positions:
                turn.branch.trajectory.earlier_reward = earned
            last_positions[turn.branch] = turn.end - 1 - len(turn.branch.prompt_ids)
        if reward := rewards.get(reply_id):
            earned += reward
            for branch, position in last_positions.items():
                paid = branch.trajectory.turn_rewards
                paid[position] = paid.get(position, 0.0) + reward
