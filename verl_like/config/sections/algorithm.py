"""The keys of the algorithm: its dataflow, advantage estimator, KL penalty and rollout correction."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from verl_like.config.algorithms import ALGORITHMS, GROUP_ESTIMATORS
from verl_like.config.keys import key, section
from verl_like.config.presets import DEFAULT_DATAFLOW
from verl_like.config.sections.distillation import DistillConfig
from verl_like.config.sections.model import RoleModelConfig
from verl_like.config.sections.supervised import DPOConfig, KTOConfig, RMConfig
from verl_like.config.sections.training import KL_ESTIMATORS, OptimConfig, TrainedRoleConfig, section_following_actor
from verl_like.errors import ConfigError, did_you_mean

ESTIMATORS = ("gae", "reinforce_plus_plus", "remax", *GROUP_ESTIMATORS)
REJECTION_MODES = (
    *(f"{level}_{estimator}" for level in ("token", "seq_sum", "seq_mean") for estimator in ("k1", "k2", "k3")),
    *("seq_max_k2", "seq_max_k3"),
)


@dataclass
class KLControlConfig:
    """The `algorithm.kl_ctrl` section: the coefficient of the KL penalty in the reward."""

    type: str = key(
        "fixed",
        "The KL controller, which sets the coefficient of the KL penalty in the reward.",
        choices=("fixed", "adaptive"),
    )
    kl_coef: float = key(
        0.001, "The coefficient of the KL penalty in the reward, or its first value under adaptive control.", at_least=0
    )
    target_kl: float = key(0.1, "The KL divergence that the adaptive KL controller aims at.", above=0)
    horizon: int = key(10000, "The number of responses over which the adaptive KL controller adapts.", at_least=1)


@dataclass
class FilterGroupsConfig:
    """The `algorithm.filter_groups` section: DAPO's dynamic sampling."""

    enable: bool = key(
        False, "Use DAPO's dynamic sampling: replace the groups whose responses all have the same metric."
    )
    metric: str = key(
        "acc",
        "The value that must differ within a group for dynamic sampling to keep the group.",
        choices=("acc", "score", "seq_reward", "seq_final_reward"),
    )
    max_num_gen_batches: int = key(
        0, "The most generation batches that any group filter may draw for a step; 0 or -1 is no limit.", at_least=-1
    )


@dataclass
class RolloutCorrectionConfig:
    """The `algorithm.rollout_correction` section: corrections for the mismatch of engine and trainer."""

    rollout_is: str | None = key(
        None,
        "Truncated importance sampling (TIS): weight the loss by trainer / engine probability, at this level.",
        choices=("token", "sequence"),
    )
    rollout_is_threshold: str = key(
        "2.0", "The bounds on importance weights: HIGH truncates them; LOW_HIGH masks those outside the range."
    )
    rollout_is_batch_normalize: bool = key(False, "Divide the importance weights by their mean.")
    rollout_rs: str | None = key(
        None, "Rejection sampling: drop what breaks these rules, such as token_k1 or seq_mean_k3, joined by commas."
    )
    rollout_rs_threshold: str | None = key(
        None,
        "The bounds of rollout_rs, for all rules or for each: LOW_HIGH ratios for k1, and a maximum for k2 and k3.",
    )
    bypass_mode: bool = key(False, "Use the engine's log-probs as the old log-probs, in place of the trainer's.")
    loss_type: str = key("ppo_clip", "The policy loss under bypass_mode.", choices=("ppo_clip", "reinforce"))


class RejectionRule(NamedTuple):
    """One of `REJECTION_MODES` with its bounds. Only k1 has a `low`, and its bounds are on exp(k1)."""

    mode: str
    high: float
    low: float | None = None


def parse_rejection_rules(settings: RolloutCorrectionConfig) -> tuple[RejectionRule, ...]:
    """Parse `rollout_rs` and `rollout_rs_threshold`. Raises ConfigError."""
    name = "algorithm.rollout_correction.rollout_rs"
    modes = list(dict.fromkeys(_split_at_commas(settings.rollout_rs)))
    thresholds = _split_at_commas(settings.rollout_rs_threshold)
    if not modes:
        return ()
    for mode in modes:
        if mode not in REJECTION_MODES:
            raise ConfigError(
                f"{name}={mode} is not one of {', '.join(REJECTION_MODES)}.{did_you_mean(mode, REJECTION_MODES)}"
            )
    if len(thresholds) not in (1, len(modes)):
        raise ConfigError(
            f"{name}={settings.rollout_rs} needs {name}_threshold, with one bound for all its rules or one for each. "
            "Set a range such as 0.5_2.0 for k1, or a maximum such as 0.01 for k2 and k3."
        )
    return tuple(map(_parse_rejection_rule, modes, thresholds * (len(modes) // len(thresholds))))


def _split_at_commas(text: str | None) -> list[str]:
    return [part.strip() for part in (text or "").split(",") if part.strip()]


def _parse_rejection_rule(mode: str, threshold: str) -> RejectionRule:
    try:
        bounds = [float(part) for part in threshold.split("_")]
    except ValueError:
        bounds = []
    if mode.endswith("k1"):
        if len(bounds) == 1 and 1 <= bounds[0] < math.inf:
            return RejectionRule(mode, high=bounds[0], low=1 / bounds[0])
        if len(bounds) == 2 and 0 < bounds[0] <= bounds[1]:
            return RejectionRule(mode, high=bounds[1], low=bounds[0])
        wanted = "a range of positive ratios such as 0.5_2.0, or its upper end alone"
    elif len(bounds) == 1 and bounds[0] > 0:
        return RejectionRule(mode, high=bounds[0])
    else:
        wanted = "one positive number, such as 0.01"
    raise ConfigError(f"algorithm.rollout_correction.rollout_rs_threshold={threshold} must, for {mode}, be {wanted}.")


@dataclass
class PrimeConfig(TrainedRoleConfig):
    """The `algorithm.prime` section: PRIME's implicit process reward model (PRM), and how its rewards are used."""

    model: RoleModelConfig = section(RoleModelConfig)
    optim: OptimConfig = section(OptimConfig, clip_grad=10.0, weight_decay=0.0)
    ppo_mini_batch_size: int = key(
        "${actor.ppo_mini_batch_size}",
        "Prompts in a mini-batch of the implicit PRM, which is one optimizer step.",
        at_least=1,
    )
    beta: float = key(0.05, "PRIME's beta, which scales the log-ratio to the reference into a process reward.", above=0)
    process_coef: float = key(5.0, "The coefficient of PRIME's process rewards.", at_least=0)
    outcome_coef: float = key(5.0, "The coefficient of PRIME's outcome rewards.", at_least=0)
    accuracy_lower_bound: float = key(0.2, "PRIME keeps the groups whose mean accuracy is at least this.")
    accuracy_upper_bound: float = key(0.8, "PRIME keeps the groups whose mean accuracy is at most this.")


@dataclass
class AlgorithmConfig:
    """The `algorithm` section: the dataflow, the advantage estimator, and each algorithm's own keys."""

    name: str | None = key(
        None, "The preset, which sets the keys that make an algorithm. algorithm=NAME is short for this key."
    )
    dataflow: str = key(
        DEFAULT_DATAFLOW,
        "The dataflow: the function that holds the algorithm's training loop.",
        choices=tuple(ALGORITHMS),
        importable=True,
    )
    dataflow_kwargs: dict[str, Any] = key({}, "Keyword arguments for a custom dataflow.")
    adv_estimator: str = key("gae", "The advantage estimator.", choices=ESTIMATORS, importable=True)
    adv_kwargs: dict[str, Any] = key({}, "Keyword arguments for a custom advantage estimator.")
    norm_adv_by_std_in_grpo: bool = key(
        True, "Divide GRPO's advantages by the group's standard deviation. Dr. GRPO turns this off."
    )
    gamma: float = key(1.0, "The discount factor.", at_least=0, at_most=1)
    lam: float = key(1.0, "GAE's lambda.", at_least=0, at_most=1)
    use_kl_in_reward: bool = key(False, "Subtract a KL penalty to the reference policy from each token's reward.")
    kl_penalty: str = key("kl", "The KL estimator of the KL penalty in the reward.", choices=KL_ESTIMATORS)
    kl_ctrl: KLControlConfig = section(KLControlConfig)
    filter_groups: FilterGroupsConfig = section(FilterGroupsConfig)
    rollout_correction: RolloutCorrectionConfig = section(RolloutCorrectionConfig)
    dpo_beta: float = key(0.1, "DPO's beta, for the dpo and spin algorithms.", above=0)
    ref_update_freq: int = key(
        10, "Steps between SPIN's copies of the actor into the reference; -1 is never.", at_least=-1
    )
    sppo_eta: float = key(
        1.0, "SPPO's eta, which scales the target log-ratio and sharpens the soft mean of the rewards.", above=0
    )
    prime: PrimeConfig = section_following_actor(PrimeConfig)
    dpo: DPOConfig = section(DPOConfig)
    kto: KTOConfig = section(KTOConfig)
    rm: RMConfig = section(RMConfig)
    distill: DistillConfig = section(DistillConfig)
