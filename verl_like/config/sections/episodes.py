"""The keys of episodes and of their rewards."""

from dataclasses import dataclass
from typing import Any

from verl_like.config.keys import AUTO, key, section

CALL_FORMATS = ("hermes", "llama3_json", "qwen3", "qwen3_coder")
SINGLE_TURN, TOOL_AGENT = "single_turn_agent", "tool_agent"
REWARD_STYLES = ("rule", "model", "judge")


@dataclass
class MultiTurnConfig:
    enable: bool | None = key(None, "Make tool_agent the default; null, if tools or interactions are named.")
    tools: Any = key(None, "calculator, or path/file.py:function; or a list of them.")
    tool_config_path: str | None = key(None, "A YAML file of tools: classes, functions and MCP servers.")
    interaction_config_path: str | None = key(None, "A YAML file of verl's interactions.")
    format: str = key("hermes", "How the model writes a call.", choices=CALL_FORMATS)
    max_assistant_turns: int | None = key(None, "Turns of the model; null is as many as fit.", at_least=1)
    max_user_turns: int | None = key(None, "Turns of the tools and the environment.", at_least=0)
    max_parallel_calls: int = key(1, "Calls of one turn that are run. Further ones get an error.", at_least=1)
    max_tool_response_length: int = key(256, "Characters in a tool's reply.", at_least=1)
    tool_response_truncate_side: str = key("middle", "left keeps the start.", choices=("left", "right", "middle"))
    tool_timeout: float = key(60.0, "Seconds for one call of a tool or an environment.", above=0)
    episode_timeout: float = key(1800.0, "Seconds in its tools, after which an episode takes no further turn.", above=0)


@dataclass
class AgentConfig:
    default_agent_loop: str = key(AUTO, "The agent of a row with no agent_name; auto takes the only one there is.")
    environments: dict[str, Any] = key({}, "By name: class_name, and perhaps weight, config and num_workers.")
    graphs: dict[str, Any] = key({}, "By name: path/file.py:function, from a chat model to a LangGraph graph.")


@dataclass
class RewardModelConfig:
    enable: bool | None = key(None, "Score with a sequence-classification model; null, if one is named.")
    model_path: str | None = key(None, "Its name on the Hub, or a directory.")
    output: str | None = key(None, "Of a model with several, the one that is the reward: its label or its number.")
    max_length: int | None = key(None, "Tokens that it reads; null is all that it can.", at_least=8)
    param_offload: bool = key(False, "Its weights wait on the host while another role has the device.")


@dataclass
class JudgeConfig:
    rubric: str | None = key(None, "A YAML file of weighted criteria. It turns the judge on.")
    url: str | None = key(None, "An OpenAI-compatible endpoint, up to /v1.")
    model: str | None = key(None, "The model's name there.")
    api_key_env: str = key("JUDGE_API_KEY", "The environment variable that holds its key, if it needs one.")
    max_concurrent: int = key(16, "Requests at once.", at_least=1)
    max_retries: int = key(5, "Further tries after a rate limit, a server's error or silence.", at_least=0)
    timeout: float = key(120.0, "Seconds for one request.", above=0)
    request: dict[str, Any] = key({}, "Added to each request's body; null takes an entry out.")


@dataclass
class RewardWeights:
    rule: float = key(1.0, "Of the reward function.")
    model: float = key(1.0, "Of the reward model.")
    judge: float = key(1.0, "Of the judge.")
    environment: float = key(1.0, "Of the sum of an environment's rewards.")
    tools: float = key(0.0, "Of the sum of the tools' rewards.")


@dataclass
class RewardMixConfig:
    style: str | None = key(None, "Replaces every row's reward_model.style: rule, model, judge, or several with +.")
    weights: RewardWeights = section(RewardWeights)
    reward_model: RewardModelConfig = section(RewardModelConfig)
    judge: JudgeConfig = section(JudgeConfig)
