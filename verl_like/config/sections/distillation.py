"""The keys of distillation: its loss, and a teacher behind an endpoint."""

from dataclasses import dataclass

from verl_like.config.keys import key, section
from verl_like.config.sections.endpoint import EndpointConfig
from verl_like.config.sections.training import KL_ESTIMATORS, FrozenRoleConfig


@dataclass
class DistillConfig:
    """The `algorithm.distill` section: the loss of on-policy distillation."""

    over: str = key(
        "samples",
        "What the divergence from the teacher is computed over: the sampled tokens, or the full vocabulary.",
        choices=("samples", "vocabulary"),
    )
    beta: float = key(
        1.0,
        "The divergence over the vocabulary: 0 is forward KL, 1 is reverse KL, and between is generalized JSD.",
        at_least=0,
        at_most=1,
    )
    top_k: int | None = key(
        None, "Sum the forward KL over only this many of the teacher's likeliest tokens; null is all.", at_least=1
    )
    min_log_prob: float | None = key(
        None, "With top_k, clamp both models' log-probs to at least this; null does not.", at_most=0
    )
    kl_type: str = key("k1", "The estimator of the reverse KL at the sampled tokens.", choices=KL_ESTIMATORS)
    use_policy_gradient: bool = key(
        True, "Subtract the sampled tokens' KL from their advantages. False backpropagates it as a loss."
    )
    max_divergence: float | None = key(
        None, "Clamp each token's divergence to this size, of either sign; null does not.", above=0
    )
    teacher_coef: float = key(1.0, "The coefficient of the divergence from the teacher.", at_least=0)
    reward_coef: float = key(
        0.0, "The coefficient of the reward's advantage, for mixing RL into distillation.", at_least=0
    )
    refresh_freq: int = key(
        -1, "Steps between copies of the actor's weights into the teacher; -1 is never.", at_least=-1
    )
    demonstration_template: str = key(
        "{question}\n\nHere is a correct answer:\n{demonstration}\n\nNow answer in your own words.",
        "The text that replaces the prompt's last message for the teacher, to show it the demonstration.",
    )


@dataclass
class TeacherEndpointConfig(EndpointConfig):
    """The `teacher.endpoint` section: a remote teacher, which scores the sampled tokens."""

    url: str | None = key(None, "The base URL of an OpenAI-compatible endpoint that echoes log-probs, up to /v1.")
    api_key_env: str = key(
        "TEACHER_API_KEY", "The environment variable that holds the teacher's API key, if it needs one."
    )


@dataclass
class TeacherConfig(FrozenRoleConfig):
    """The `teacher` section: the distillation teacher, on this run's workers or behind an endpoint."""

    path: str | None = key(None, "The Hugging Face model to distill from; null is the actor's initial weights.")
    endpoint: TeacherEndpointConfig = section(TeacherEndpointConfig)
