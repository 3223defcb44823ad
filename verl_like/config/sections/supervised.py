"""The keys of training on supervised data: DPO, KTO, reward models, and sample generations."""

from dataclasses import dataclass

from verl_like.config.keys import MAX_TOKENS, key


@dataclass
class DPOConfig:
    """The `algorithm.dpo` section: direct preference optimization."""

    loss_type: str = key("sigmoid", "The variant of the DPO loss.", choices=("sigmoid", "robust", "ipo"))
    label_smoothing: float = key(
        0.0,
        "DPO's label smoothing: the fraction of preference pairs assumed to be mislabelled.",
        at_least=0,
        at_most=0.49,
    )


@dataclass
class KTOConfig:
    """The `algorithm.kto` section: Kahneman-Tversky optimization."""

    beta: float = key(0.1, "KTO's beta, which scales the log-ratio to the reference into a reward.", above=0)
    desirable_weight: float = key(1.0, "KTO's loss weight for the rows whose label is true.", at_least=0)
    undesirable_weight: float = key(1.0, "KTO's loss weight for the rows whose label is false.", at_least=0)


@dataclass
class RMConfig:
    """The `algorithm.rm` section: training a reward model on preference pairs."""

    center_rewards_coefficient: float = key(
        0.0, "The coefficient of the penalty that pulls the sum of a pair's rewards toward 0.", at_least=0
    )


@dataclass
class ValidationSamplesConfig:
    """The `trainer.val_samples` section: generation in the validation of supervised training."""

    enable: bool = key(False, "On supervised data, also generate sample responses at each validation.")
    score: bool | None = key(
        None,
        "On supervised data, also validate by the reward of responses sampled to every validation prompt; null is "
        "true if a reward is set.",
    )
    prompts: int = key(8, "The number of validation prompts to generate a sample response for.", at_least=1)
    max_tokens: int = key(128, "The maximum number of tokens in each sample response.", at_least=1, at_most=MAX_TOKENS)
