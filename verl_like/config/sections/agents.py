"""The keys of agents and their multi-turn episodes."""

from dataclasses import dataclass
from typing import Any

from verl_like.config.keys import AUTO, key, section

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
        1800.0, "Seconds that an episode may spend outside generation. A program then fails; others stop.", above=0
    )


@dataclass
class GatewayConfig:
    """The `rollout.agent.gateway` section: where programs reach the policy."""

    host: str = key("127.0.0.1", "The address on which the gateway listens. Each episode has a key of its own.")
    port: int = key(0, "The gateway's port; 0 takes a free one.", at_least=0, at_most=65535)
    url: str | None = key(None, "The gateway's URL as programs call it, if that is not its host and port.")


@dataclass
class AgentConfig:
    """The `rollout.agent` section: the agents that can run an episode."""

    default_agent_loop: str = key(
        AUTO, "The agent for rows with no agent_name; auto takes the only one that is configured."
    )
    environments: dict[str, Any] = key(
        {}, "Environments by name: each has a class_name, a verifiers taskset or an openenv class or URL, and settings."
    )
    graphs: dict[str, Any] = key(
        {}, "LangGraph agents by name, each a path/file.py:function that builds a graph from a chat model."
    )
    programs: dict[str, Any] = key(
        {}, "Agents that call the policy over HTTP, by name: each a path/file.py:function, or a command as a list."
    )
    gateway: GatewayConfig = section(GatewayConfig)
