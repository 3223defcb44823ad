"""Builders of the losses and the advantage estimator that a config selects."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from verl_like.algorithms import advantages
from verl_like.algorithms.custom import CustomAdvantage, CustomLoss
from verl_like.algorithms.distillation import Divergence, SampledDivergence
from verl_like.algorithms.loss import Loss
from verl_like.algorithms.policy import CISPO, GMPO, GSPO, SAPO, ClippedPolicy, PolicyGradient
from verl_like.algorithms.reduction import Reduction
from verl_like.algorithms.regularizers import KL, Entropy
from verl_like.algorithms.rejection import Rejection
from verl_like.algorithms.rollout_correction import RolloutCorrection
from verl_like.algorithms.supervised import CrossEntropy
from verl_like.algorithms.value import ClippedValue
from verl_like.batch import Batch
from verl_like.config.checks import parse_importance_bounds
from verl_like.config.schema import Config
from verl_like.config.sections.algorithm import parse_rejection_rules
from verl_like.plugins import check_arguments, load_callable


def actor_loss(config: Config) -> Loss:
    """Build the actor's RL loss: the policy loss, plus the KL loss and the entropy bonus if they are enabled."""
    return add_regularizers(_build_policy_loss(config), config)


def sft_loss(config: Config) -> Loss:
    """Build the SFT loss: cross-entropy, plus the KL loss and the entropy bonus if they are enabled."""
    return add_regularizers(CrossEntropy(_build_reduction(config, config.actor.loss_agg_mode)), config)


def distillation_loss(config: Config, divergence_only: bool = False) -> Loss:
    """Build the loss of distillation where the divergence is backpropagated, and is not part of the advantage.

    It is the divergence to the teacher times `teacher_coef`, plus the policy loss if there is a reward, plus the
    regularizers. `divergence_only` returns the plain divergence over the vocabulary alone.
    """
    settings, reduction = config.algorithm.distill, _build_reduction(config, config.actor.loss_agg_mode)
    if divergence_only:
        return Divergence(reduction)
    if settings.over == "vocabulary":
        loss = settings.teacher_coef * Divergence(reduction, settings.max_divergence)
    else:
        loss = settings.teacher_coef * SampledDivergence(settings.kl_type, reduction, settings.max_divergence)
    if settings.reward_coef:
        loss += _build_policy_loss(config)
    return add_regularizers(loss, config)


def value_loss(config: Config) -> Loss:
    """Build the critic's clipped value loss."""
    return ClippedValue(config.critic.cliprange_value, _build_reduction(config, config.critic.loss_agg_mode))


def add_regularizers(loss: Loss, config: Config) -> Loss:
    """Add the KL loss, which reads `ref_log_probs`, and the entropy bonus, each if the config enables it."""
    actor = config.actor
    reduction = _build_reduction(config, actor.loss_agg_mode)
    if actor.use_kl_loss:
        loss += actor.kl_loss_coef * KL(actor.kl_loss_type, reduction)
    if actor.entropy_coeff:
        loss -= actor.entropy_coeff * Entropy(reduction)
    return loss


def advantage_estimator(config: Config) -> Callable[[Batch], Tensor]:
    """Build the estimator that `algorithm.adv_estimator` names: a built-in one, or a user's function."""
    algorithm = config.algorithm
    built_in: dict[str, Callable[[Batch], Tensor]] = {
        "gae": partial(advantages.gae, gamma=algorithm.gamma, lam=algorithm.lam),
        "grpo": partial(advantages.group_normalized, by_std=algorithm.norm_adv_by_std_in_grpo),
        "grpo_passk": partial(advantages.grpo_passk_advantages, by_std=algorithm.norm_adv_by_std_in_grpo),
        "rloo": advantages.leave_one_out,
        "opo": advantages.opo_advantages,
        "gpg": advantages.gpg,
        "reinforce_plus_plus": partial(advantages.reinforce_pp, gamma=algorithm.gamma),
        "reinforce_plus_plus_baseline": advantages.reinforce_pp_baseline,
        "remax": advantages.remax,
    }
    name, kwargs = algorithm.adv_estimator, algorithm.adv_kwargs
    if name in built_in:
        return built_in[name]
    function = _load_user_function(name, kwargs, key="algorithm.adv_estimator", kwargs_key="algorithm.adv_kwargs")
    return CustomAdvantage(function, kwargs)


def _build_policy_loss(config: Config) -> Loss:
    """Build the loss that `actor.policy_loss.loss_mode` names, or in bypass mode, the one that `loss_type` names."""
    actor = config.actor
    clip_range = actor.clip_ratio_low, actor.clip_ratio_high
    built_in: dict[str, Callable[..., Loss]] = {
        "vanilla": partial(ClippedPolicy, *clip_range, dual_clip=actor.clip_ratio_c),
        "gspo": partial(GSPO, *clip_range),
        "geo_mean": partial(GMPO, *clip_range),
        "cispo": partial(CISPO, *clip_range),
        "sapo": partial(SAPO, actor.tau_pos, actor.tau_neg),
        "gpg": PolicyGradient,
    }
    reduction = _build_reduction(config, actor.loss_agg_mode)
    settings = config.algorithm.rollout_correction
    rules = parse_rejection_rules(settings)
    rejection = Rejection(rules, use_current_policy=settings.bypass_mode) if rules else None
    if settings.bypass_mode and settings.loss_type == "ppo_clip":
        # The ratio to the rollout policy is already the importance weight, so no correction is added.
        return built_in["vanilla"](reduction=reduction, rejection=rejection, anchor="rollout_log_probs")
    correction = _build_rollout_correction(config)
    if settings.bypass_mode:
        return PolicyGradient(
            reduction=reduction, correction=correction, rejection=rejection, anchor="rollout_log_probs"
        )
    name, kwargs = actor.policy_loss.loss_mode, actor.policy_loss.kwargs
    if name in built_in:
        return built_in[name](reduction=reduction, correction=correction, rejection=rejection)
    function = _load_user_function(
        name, kwargs, key="actor.policy_loss.loss_mode", kwargs_key="actor.policy_loss.kwargs"
    )
    return CustomLoss(function, kwargs, reduction=reduction, correction=correction, rejection=rejection)


def _load_user_function(spec: str, kwargs: dict[str, Any], *, key: str, kwargs_key: str) -> Callable[..., Any]:
    """Import a function, and check that it takes one input and `kwargs`. Errors name the two config keys."""
    function = load_callable(spec, key)
    check_arguments(function, 1, kwargs, kwargs_key)
    return function


def _build_reduction(config: Config, mode: str) -> Reduction:
    if mode != "seq-mean-token-sum-norm":
        return Reduction(mode)
    return Reduction(mode, config.actor.loss_scale_factor or config.data.max_response_length)


def _build_rollout_correction(config: Config) -> RolloutCorrection | None:
    settings = config.algorithm.rollout_correction
    low, high = parse_importance_bounds(settings.rollout_is_threshold)
    if not settings.rollout_is:
        return None
    return RolloutCorrection(
        level=settings.rollout_is,
        high=high,
        low=low,
        batch_normalize=settings.rollout_is_batch_normalize,
        use_current_policy=settings.bypass_mode,
    )
