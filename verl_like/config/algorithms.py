"""One record for each built-in algorithm: its data, its roles, the keys that it reads, and its config checks.

An algorithm is its function in `dataflows/` and its record here. No other code switches on an algorithm's name.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from verl_like.config import roles
from verl_like.config.presets import DATAFLOW_KEY, DEFAULT_DATAFLOW, PRESETS
from verl_like.config.roles import Role
from verl_like.errors import ConfigError

if TYPE_CHECKING:  # The schema takes the choices of algorithm.dataflow from here.
    from verl_like.config.schema import Config

GROUP_ESTIMATORS = ("grpo", "grpo_passk", "rloo", "opo", "gpg", "reinforce_plus_plus_baseline")

_REGULARIZERS = ("actor.use_kl_loss", "actor.entropy_coeff")
_DYNAMIC_SAMPLING = ("algorithm.filter_groups.enable",)
_POLICY_LOSS = (
    "actor.policy_loss.loss_mode",
    "algorithm.rollout_correction.rollout_is",
    "algorithm.rollout_correction.rollout_rs",
    "algorithm.rollout_correction.bypass_mode",
)
OPTIONS = ("algorithm.use_kl_in_reward", *_POLICY_LOSS, *_DYNAMIC_SAMPLING, *_REGULARIZERS)
"""Keys that change the objective. An algorithm that does not implement one refuses it, and never ignores it."""


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """What the rest of the system must know of a dataflow without running it, or importing torch."""

    roles: Callable[[Config], Iterable[Role]]  # The models that its dataflow asks the Job for.
    data_kinds: tuple[str, ...] = ("prompts",)  # The values of `data.kind` that it trains on. The first is the default.
    options: tuple[str, ...] = ()  # Those of OPTIONS that it implements.
    own_keys: tuple[str, ...] = ()  # Patterns of keys that have an effect only under the algorithms that list them.
    uses_adv_estimator: bool = False
    always_filters_groups: bool = False
    trains_on_rewards: Callable[[Config], bool] = lambda _: True
    translate_keys: Callable[[Config], None] = lambda _: None  # For keys to which its verl scripts give other meanings.
    check: Callable[[Config], None] = lambda _: None  # Raises ConfigError.


def require_groups(config: Config, needed_by: str) -> None:
    """Refuse `rollout.n=1` for something that compares the responses to one prompt."""
    if config.rollout.n == 1:
        raise ConfigError(f"rollout.n=1 leaves {needed_by} no group to compare with. Set rollout.n to 2 or more.")


def _check_estimator(config: Config) -> None:
    if config.algorithm.adv_estimator in GROUP_ESTIMATORS:
        require_groups(config, config.algorithm.adv_estimator)


def _policy_roles(config: Config) -> Iterator[Role]:
    """The actor, and a reference if any KL term needs one."""
    yield roles.actor()
    if config.actor.use_kl_loss or config.algorithm.use_kl_in_reward:
        yield roles.reference()


def _actor_and_reference(config: Config) -> list[Role]:
    return [roles.actor(), roles.reference()]


def _ppo_roles(config: Config) -> Iterator[Role]:
    yield from _policy_roles(config)
    if config.algorithm.adv_estimator == "gae":
        yield roles.critic(config)


def _prime_roles(config: Config) -> list[Role]:
    settings = config.algorithm.prime
    return [*_actor_and_reference(config), roles.custom(config, "reward_model", settings.model.path, settings)]


def _translate_prime_keys(config: Config) -> None:
    """verl's PRIME scripts name the implicit reward model by the keys of an outcome reward model."""
    outcome, implicit = config.reward.reward_model, config.algorithm.prime.model
    if not (outcome.enable and config.reward.style):
        implicit.path = implicit.path or outcome.model_path
        outcome.enable, outcome.model_path = False, None


def _check_kto(config: Config) -> None:
    if min(config.data.train_batch_size, config.actor.ppo_mini_batch_size) < 2:
        raise ConfigError(
            "KTO's baseline pairs each prompt with another prompt's response. Set data.train_batch_size above 1."
        )


def _distillation_roles(config: Config) -> Iterator[Role]:
    yield from _policy_roles(config)
    if not config.teacher.endpoint.url:
        yield roles.teacher(config)


def _check_distillation(config: Config) -> None:
    teacher, distill, rollout = config.teacher, config.algorithm.distill, config.rollout
    is_remote, is_local = bool(teacher.endpoint.url), bool(teacher.path)
    if distill.reward_coef > 0:
        _check_estimator(config)
    if is_remote != bool(teacher.endpoint.model):
        raise ConfigError("Set teacher.endpoint.url and teacher.endpoint.model together.")
    if is_remote and is_local:
        raise ConfigError("Set teacher.path or teacher.endpoint.url, and not both.")
    if config.data.kind == "prompts" and not (is_remote or is_local):
        raise ConfigError("algorithm=distill needs teacher.path or teacher.endpoint.url.")
    if is_remote and distill.over == "vocabulary":
        raise ConfigError(
            "An endpoint scores only the sampled tokens. Set algorithm.distill.over=samples, or teacher.path."
        )
    if is_remote and (rollout.temperature != 1 or rollout.temperature_schedule != "constant"):
        raise ConfigError("An endpoint's log-probs are at temperature 1. Set rollout.temperature=1.")
    if distill.top_k and (distill.over != "vocabulary" or distill.beta != 0):
        raise ConfigError(
            "algorithm.distill.top_k truncates the forward KL. Set algorithm.distill.over=vocabulary and "
            "algorithm.distill.beta=0."
        )
    if distill.min_log_prob is not None and not distill.top_k:
        raise ConfigError("algorithm.distill.min_log_prob needs algorithm.distill.top_k.")
    if distill.over == "samples" and distill.beta != 1:
        raise ConfigError(
            "Samples estimate only the reverse KL. Set algorithm.distill.beta=1, or algorithm.distill.over=vocabulary."
        )
    if distill.over == "samples" and not distill.use_policy_gradient and distill.kl_type in ("k1", "kl"):
        raise ConfigError(
            "The gradient of the k1 estimator does not depend on the teacher. "
            "Set algorithm.distill.use_policy_gradient=true, or algorithm.distill.kl_type=k3."
        )
    if distill.refresh_freq > 0 and (is_remote or is_local):
        raise ConfigError(
            "algorithm.distill.refresh_freq would overwrite the teacher that you named. Remove one of them."
        )
    if config.algorithm.adv_estimator == "gae":
        raise ConfigError(f"{config.algorithm.dataflow} has no critic. Set algorithm.adv_estimator=grpo.")
    if "{demonstration}" not in distill.demonstration_template:
        raise ConfigError("algorithm.distill.demonstration_template must hold {demonstration}.")


def _distillation(*data_kinds: str) -> Algorithm:
    return Algorithm(
        roles=_distillation_roles,
        data_kinds=data_kinds,
        options=(*_POLICY_LOSS, *_DYNAMIC_SAMPLING, *_REGULARIZERS),
        own_keys=("algorithm.distill.*", "teacher.*"),
        uses_adv_estimator=True,
        trains_on_rewards=lambda config: config.algorithm.distill.reward_coef > 0,
        check=_check_distillation,
    )


ALGORITHMS: dict[str, Algorithm] = {
    "ppo": Algorithm(roles=_ppo_roles, options=OPTIONS, uses_adv_estimator=True, check=_check_estimator),
    "prime": Algorithm(
        roles=_prime_roles,
        options=(*_POLICY_LOSS, *_DYNAMIC_SAMPLING, *_REGULARIZERS),
        own_keys=("algorithm.prime.*",),
        always_filters_groups=True,
        translate_keys=_translate_prime_keys,
        check=lambda config: require_groups(config, "prime"),
    ),
    "spin": Algorithm(
        roles=lambda config: [roles.actor(), roles.reference(own_weights=config.algorithm.ref_update_freq > 0)],
        options=(*_DYNAMIC_SAMPLING, *_REGULARIZERS),
        own_keys=("algorithm.dpo_beta", "algorithm.ref_update_freq"),
        check=lambda config: require_groups(config, "spin"),
    ),
    "sppo": Algorithm(
        roles=_policy_roles, options=(*_DYNAMIC_SAMPLING, *_REGULARIZERS), own_keys=("algorithm.sppo_eta",)
    ),
    "sft": Algorithm(roles=_policy_roles, data_kinds=("completions",), options=_REGULARIZERS),
    "dpo": Algorithm(
        roles=_actor_and_reference, data_kinds=("pairs",), own_keys=("algorithm.dpo_beta", "algorithm.dpo.*")
    ),
    "rm": Algorithm(roles=lambda _: [roles.actor("reward")], data_kinds=("pairs",), own_keys=("algorithm.rm.*",)),
    "kto": Algorithm(
        roles=_actor_and_reference, data_kinds=("labels",), own_keys=("algorithm.kto.*",), check=_check_kto
    ),
    "distill": _distillation("prompts", "demonstrations"),
    "opsd": _distillation("demonstrations"),
}


def builtin_algorithm(config: Config) -> Algorithm | None:
    """The record of `algorithm.dataflow`, or None if that is a user's own."""
    return ALGORITHMS.get(config.algorithm.dataflow)


def _preset_algorithm(config: Config) -> Algorithm:
    preset = PRESETS.get(config.algorithm.name or "", {})
    return ALGORITHMS[preset.get(DATAFLOW_KEY, DEFAULT_DATAFLOW)]


def base_algorithm(config: Config) -> Algorithm:
    """The record that gives a run its defaults. A user's own dataflow takes that of the preset that it names."""
    return builtin_algorithm(config) or _preset_algorithm(config)


def default_data_kind(config: Config) -> str:
    """The dataflow's kind of data, or the preset's if the dataflow's is plain prompts.

    So a preset's data is never read as another kind in silence: a dataflow that cannot train on it is refused.
    """
    kind = base_algorithm(config).data_kinds[0]
    return _preset_algorithm(config).data_kinds[0] if kind == "prompts" else kind


def has_role(config: Config, name: str) -> bool:
    """Whether a built-in algorithm uses the role of this name."""
    algorithm = builtin_algorithm(config)
    return algorithm is not None and any(role.name == name for role in algorithm.roles(config))


def trains_reward_model(config: Config) -> bool:
    """Whether a built-in algorithm's actor has a reward head, and so cannot generate."""
    algorithm = builtin_algorithm(config)
    return algorithm is not None and any(role.head == "reward" for role in algorithm.roles(config))
