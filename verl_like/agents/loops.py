"""The built-in agent loops: a single turn, and many turns with tools or an environment."""

import asyncio

from verl_like.agents.conversation import Conversation
from verl_like.agents.environments.pool import EnvironmentSession
from verl_like.agents.tools.toolbox import Toolbox


async def run_single_turn(conversation: Conversation) -> None:
    """Generate one response to the prompt."""
    await conversation.generate_first_turn()


async def run_multi_turn(
    conversation: Conversation, toolbox: Toolbox, environment: EnvironmentSession | None = None
) -> None:
    """Generate turns until one gets no reply or a limit is reached.

    The tools reply to a turn that calls them, and the environment to any other. The environment also sees the last
    turn, so that it can reward it.
    """
    branch = conversation.last_branch
    max_user_turns = conversation.limits.max_user_turns
    async with toolbox.open_session(conversation) as tools:
        turn_ids = await conversation.generate_turn(branch)
        while turn_ids is not None:
            is_out_of_replies = max_user_turns is not None and conversation.turns > max_user_turns
            is_last = branch.trajectory.truncated or conversation.is_over or is_out_of_replies
            turn = conversation.parser.parse(turn_ids)
            if toolbox.tools and turn.calls and not is_last:
                replies = await asyncio.gather(*(tools.execute(call, index) for index, call in enumerate(turn.calls)))
            elif environment:
                replies = await environment.step(turn.text)
            else:
                replies = []
            if is_last or not replies or conversation.is_over:
                break
            turn_ids = await conversation.generate_turn(branch, replies, toolbox.get_schemas(conversation.row))
        conversation.count_timeout()
