"""The keys of rewards: the reward function, the reward model, the LLM judge, and how they are combined."""

from dataclasses import dataclass
from typing import Any

from verl_like.config.keys import AUTO, key, section
from verl_like.config.sections.endpoint import EndpointConfig

REWARD_STYLES = ("rule", "model", "judge")


@dataclass
class CustomRewardConfig:
    """The `reward.custom_reward_function` section: a user's own reward function."""

    path: str | None = key(
        None, "A Python file or an installed module with your reward functions; null uses the built-in scorers."
    )
    name: Any = key(
        "compute_score", "The name of a reward function there, or a list of names, whose scores are summed."
    )
    reward_kwargs: dict[str, Any] = key(
        {}, "Keyword arguments for the functions that take them. Those under a function's name are for it alone."
    )


@dataclass
class RewardModelConfig:
    """The `reward.reward_model` section: a frozen sequence classifier that scores responses."""

    enable: bool | None = key(
        None, "Score responses with a sequence-classification reward model; null does if model_path is set."
    )
    model_path: str | None = key(None, "The reward model: its name on the Hub, or a directory.")
    output: str | None = key(
        None, "The label or index of the output that is the reward, for a reward model with several outputs."
    )
    max_length: int | None = key(
        None, "The maximum number of tokens that the reward model reads; null is the model's own limit.", at_least=8
    )
    param_offload: bool = key(
        False, "Offload the reward model's parameters to CPU memory while another role uses the device."
    )


@dataclass
class _RubricKey:
    """A base of its own keeps `rubric` first among the judge's keys, which is their order in stored runs."""

    rubric: str | None = key(None, "A YAML file of weighted criteria for the LLM judge. Setting it turns the judge on.")


@dataclass
class JudgeConfig(EndpointConfig, _RubricKey):
    """The `reward.judge` section: an LLM judge that grades responses against a rubric."""

    api_key_env: str = key("JUDGE_API_KEY", "The environment variable that holds the judge's API key, if it needs one.")
    request: dict[str, Any] = key({}, "Fields added to the body of each request to the judge; null removes a field.")


@dataclass
class CodeRewardConfig:
    """The `reward.code` section: how an answer's code is run against its tests."""

    continuous: bool | str = key(
        AUTO,
        "Score code by the share of its tests that pass, and not all-or-nothing; auto does for verl's sources.",
        choices=(AUTO, True, False),
    )
    timeout: float = key(5.0, "Seconds that an answer's code may take for one test.", above=0)


@dataclass
class SandboxFusionConfig:
    """The `reward.sandbox_fusion` section: the sandbox in which code rewards run."""

    url: str | None = key(None, "The address of a SandboxFusion service that runs code; null uses the local sandbox.")
    max_concurrent: int = key(
        64, "The most programs that run at once. The local sandbox also runs at most one for each core.", at_least=1
    )
    memory_limit_mb: int | None = key(
        None, "The memory of a program, in MiB; null is 1024 locally, and SandboxFusion's own default.", at_least=32
    )


@dataclass
class RewardWeights:
    """The `reward.weights` section: the weight of each reward component in the total reward."""

    rule: float = key(1.0, "The weight of the reward function's score in the total reward.")
    functions: list[float] = key([], "The weight of each of several reward functions, in order; empty is 1 for each.")
    model: float = key(1.0, "The weight of the reward model's score in the total reward.")
    judge: float = key(1.0, "The weight of the LLM judge's score in the total reward.")
    environment: float = key(1.0, "The weight of the sum of an environment's rewards in the total reward.")
    tools: float = key(0.0, "The weight of the sum of the tools' rewards in the total reward.")


@dataclass
class OverlongConfig:
    """The `reward.overlong_buffer` section: DAPO's soft length penalty."""

    enable: bool = key(False, "Apply DAPO's overlong penalty to responses near the length limit.")
    len: int | None = key(
        None,
        "The last tokens before the length limit, over which the penalty grows; null is a fifth of the limit.",
        at_least=1,
    )
    penalty_factor: float = key(1.0, "The size of the overlong penalty at the length limit.", at_least=0)


@dataclass
class RewardConfig:
    """The `reward` section: the reward components, their weights, and how scoring runs."""

    style: str | None = key(
        None,
        "The reward components for all rows, in place of reward_model.style: rule, model, judge, or several with +.",
    )
    weights: RewardWeights = section(RewardWeights)
    reward_model: RewardModelConfig = section(RewardModelConfig)
    judge: JudgeConfig = section(JudgeConfig)
    custom_reward_function: CustomRewardConfig = section(CustomRewardConfig)
    code: CodeRewardConfig = section(CodeRewardConfig)
    sandbox_fusion: SandboxFusionConfig = section(SandboxFusionConfig)
    required: bool | str = key(
        AUTO,
        "Refuse a row that no reward component scores; auto does if the algorithm trains on rewards.",
        choices=(AUTO, True, False),
    )
    skip_special_tokens: bool = key(
        False, "Leave every special token out of a response's text. False leaves out only those that end or pad a turn."
    )
    overlong_buffer: OverlongConfig = section(OverlongConfig)
    num_workers: int | str = key(
        AUTO,
        "The number of processes that run the reward function; 0 runs it in the driver.",
        choices=(AUTO,),
        at_least=0,
        at_most=1024,
    )
    timeout: float = key(300.0, "Seconds that the reward function may take to score one response.", above=0)
    max_failure_share: float = key(
        0.5, "Stop the run when scoring fails for more than this fraction of a batch.", at_least=0, at_most=1
    )
