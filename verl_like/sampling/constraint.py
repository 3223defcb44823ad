"""The constraint on validation's responses, and the settings that it cannot be combined with."""

from collections.abc import Sequence

from verl_like.agents.registry import AgentRegistry
from verl_like.chat.constraints import Constraint, read_constraint
from verl_like.chat.template import ChatTemplate
from verl_like.chat.tool_calls import get_turn_parser
from verl_like.config import Config
from verl_like.config.sections.agents import SINGLE_TURN
from verl_like.data.prompts import Prompt
from verl_like.errors import ConfigError


def read_val_constraint(
    config: Config, template: ChatTemplate, agents: AgentRegistry, prompts: Sequence[Prompt]
) -> Constraint | None:
    """Return the constraint of `rollout.val_kwargs`, if there is one, after checking that every prompt can take it."""
    rollout, settings = config.rollout, config.rollout.val_kwargs
    constraint = read_constraint(settings.json_schema, settings.regex, settings.choice, "rollout.val_kwargs")
    if constraint is None:
        return None
    is_evals = getattr(config.eval, constraint.kind) is not None  # `eval` and `generate` copy theirs to validation.
    key = f"{'eval' if is_evals else 'rollout.val_kwargs'}.{constraint.kind}"
    if rollout.ignore_eos:
        raise ConfigError(f"{key} ends a complete response with an EOS token. Remove it, or rollout.ignore_eos.")
    for row in (prompt.row for prompt in prompts):
        if (agent := agents.get_agent_name(row)) != SINGLE_TURN:
            raise ConfigError(
                f"{key} constrains a single turn, and {row.location} has the agent {agent}, whose tool calls and other "
                "turns could not fit it. Remove the key, or the agent."
            )
        if get_turn_parser(template.with_options(row.template_options), rollout.multi_turn.format).opens_reasoning:
            raise ConfigError(
                f"{key} constrains a response from its first token, where {template.name} has the model reason. Remove "
                "the key, or turn the reasoning off, as +data.apply_chat_template_kwargs.enable_thinking=false may."
            )
    return constraint
