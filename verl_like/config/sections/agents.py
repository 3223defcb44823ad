"""The keys of agents and their multi-turn episodes."""

from dataclasses import dataclass
from typing import Any

from verl_like.config.keys import AUTO, key

CALL_FORMATS = (
    *("hermes", "qwen3_coder", "qwen3", "llama3_json", "mistral", "glm", "gemma4", "functiongemma", "deepseek_v3"),
    *("deepseek_v4", "gpt-oss", "kimi", "minimax", "seed", "lfm2", "lfm2_unescaped", "olmo3", "pythonic", "muse"),
    "inkling",
)
SINGLE_TURN, TOOL_AGENT = "single_turn_agent", "tool_agent"


@dataclass
class MultiTurnConfig:
    """The `rollout.multi_turn` section: tools, and the limits of a multi-turn episode."""

    enable: bool | None = key(
        None, "Make tool_agent the default agent; null does if tools or interactions are configured."
    )
    tools: Any = key(
        None, "The tools that the model may call: calculator, or path/file.py:function, or a list of them."
    )
    tool_config_path: str | None = key(None, "A YAML file of tools: classes, functions and MCP servers.")
    interaction_config_path: str | None = key(None, "A YAML file of verl's interactions.")
    format: str = key(
        AUTO,
        "The format in which the model writes a tool call; auto finds it from the chat template.",
        choices=(AUTO, *CALL_FORMATS),
    )
    max_assistant_turns: int | None = key(
        None, "The most assistant turns in an episode; null is as many as fit in the response length.", at_least=1
    )
    max_user_turns: int | None = key(
        None, "The most tool and environment turns in an episode; null is no limit.", at_least=0
    )
    max_parallel_calls: int = key(
        1, "The most tool calls that run in one turn. Further calls get an error as their reply.", at_least=1
    )
    max_tool_response_length: int = key(256, "The maximum number of characters in a tool's reply.", at_least=1)
    tool_response_truncate_side: str = key(
        "middle",
        "Which part of an overlong tool reply to keep: left its start, right its end, middle both.",
        choices=("left", "right", "middle"),
    )
    tool_timeout: float = key(60.0, "Seconds that one call to a tool or an environment may take.", above=0)
    episode_timeout: float = key(
        1800.0, "Seconds that an episode may spend in its tools, after which it takes no further turn.", above=0
    )


@dataclass
class AgentConfig:
    """The `rollout.agent` section: the agents that can run an episode."""

    default_agent_loop: str = key(
        AUTO, "The agent for rows with no agent_name; auto takes the only one that is configured."
    )
    environments: dict[str, Any] = key(
        {}, "Environments by name, each with a class_name and optionally a weight, config and num_workers."
    )
    graphs: dict[str, Any] = key(
        {}, "LangGraph agents by name, each a path/file.py:function that builds a graph from a chat model."
    )
