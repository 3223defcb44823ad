"""The losses and the estimator that a config's keys select."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from verl_like.algorithms import advantages
from verl_like.algorithms.custom import CustomAdvantage, CustomLoss
from verl_like.algorithms.distillation import Divergence
from verl_like.algorithms.kl import KL
from verl_like.algorithms.loss import Loss
from verl_like.algorithms.policy import CISPO, GMPO, GSPO, SAPO, ClippedPolicy, Entropy, PolicyGradient
from verl_like.algorithms.reduction import Reduction
from verl_like.algorithms.rollout_correction import RolloutCorrection
from verl_like.algorithms.supervised import CrossEntropy
from verl_like.algorithms.value import ClippedValue
from verl_like.batch import Batch
from verl_like.config.checks import importance_bounds
from verl_like.config.schema import Config
from verl_like.plugins import check_arguments, load_callable


def actor_loss(config: Config) -> Loss:
    """The policy loss, with the KL term and the entropy bonus if they are on."""
    return regularized(_policy_loss(config), config)


def imitation_loss(config: Config) -> Loss:
    return regularized(CrossEntropy(_reduction(config, config.actor.loss_agg_mode)), config)


def divergence_loss(config: Config, alone: bool = False) -> Loss:
    """To the teacher. Unless it is wanted `alone`, it has its weight, and the policy loss if there is a reward."""
    settings, loss = config.algorithm.distill, Divergence(_reduction(config, config.actor.loss_agg_mode))
    if alone:
        return loss
    weighted = settings.teacher_coef * loss
    return regularized(weighted + _policy_loss(config) if settings.reward_coef else weighted, config)


def _policy_loss(config: Config) -> Loss:
    actor = config.actor
    clip = actor.clip_ratio_low, actor.clip_ratio_high
    built_in: dict[str, Callable[..., Loss]] = {
        "vanilla": partial(ClippedPolicy, *clip, actor.clip_ratio_c),
        "gspo": partial(GSPO, *clip),
        "geo_mean": partial(GMPO, *clip),
        "cispo": partial(CISPO, *clip),
        "sapo": partial(SAPO, actor.tau_pos, actor.tau_neg),
        "gpg": PolicyGradient,
    }
    name, kwargs = actor.policy_loss.loss_mode, actor.policy_loss.kwargs
    reduction, settings = _reduction(config, actor.loss_agg_mode), config.algorithm.rollout_correction
    if settings.bypass_mode and settings.loss_type == "ppo_clip":  # Its ratio is already the importance weight.
        return built_in["vanilla"](reduction=reduction, anchor="rollout_log_probs")
    if settings.bypass_mode:
        return PolicyGradient(reduction=reduction, correction=_correction(config), anchor="rollout_log_probs")
    build = built_in.get(name) or partial(
        CustomLoss, _own(name, "actor.policy_loss.loss_mode", kwargs, "actor.policy_loss.kwargs"), kwargs
    )
    return build(reduction=reduction, correction=_correction(config))


def regularized(loss: Loss, config: Config) -> Loss:
    """Add the config's KL term, which reads `ref_log_probs`, and its entropy bonus."""
    actor = config.actor
    reduction = _reduction(config, actor.loss_agg_mode)
    if actor.use_kl_loss:
        loss += actor.kl_loss_coef * KL(actor.kl_loss_type, reduction)
    if actor.entropy_coeff:
        loss -= actor.entropy_coeff * Entropy(reduction)
    return loss


def value_loss(config: Config) -> Loss:
    return ClippedValue(config.critic.cliprange_value, _reduction(config, config.critic.loss_agg_mode))


def advantage_estimator(config: Config) -> Callable[[Batch], Tensor]:
    algorithm = config.algorithm
    built_in: dict[str, Callable[[Batch], Tensor]] = {
        "gae": partial(advantages.gae, gamma=algorithm.gamma, lam=algorithm.lam),
        "grpo": partial(advantages.group_normalized, by_std=algorithm.norm_adv_by_std_in_grpo),
        "grpo_passk": partial(advantages.pass_at_k, by_std=algorithm.norm_adv_by_std_in_grpo),
        "rloo": advantages.leave_one_out,
        "opo": advantages.length_weighted,
        "gpg": advantages.gpg,
        "reinforce_plus_plus": partial(advantages.reinforce_pp, gamma=algorithm.gamma),
        "reinforce_plus_plus_baseline": advantages.reinforce_pp_baseline,
        "remax": advantages.remax,
    }
    name, kwargs = algorithm.adv_estimator, algorithm.adv_kwargs
    return built_in.get(name) or CustomAdvantage(
        _own(name, "algorithm.adv_estimator", kwargs, "algorithm.adv_kwargs"), kwargs
    )


def _own(spec: str, key: str, kwargs: dict[str, Any], kwargs_key: str) -> Callable[..., Any]:
    function = load_callable(spec, key)
    check_arguments(function, 1, kwargs, kwargs_key)
    return function


def _reduction(config: Config, mode: str) -> Reduction:
    if mode != "seq-mean-token-sum-norm":
        return Reduction(mode)
    return Reduction(mode, config.actor.loss_scale_factor or config.data.max_response_length)


def _correction(config: Config) -> RolloutCorrection | None:
    settings = config.algorithm.rollout_correction
    low, high = importance_bounds(settings.rollout_is_threshold)
    if not settings.rollout_is:
        return None
    return RolloutCorrection(settings.rollout_is, high, low, settings.rollout_is_batch_normalize, settings.bypass_mode)
