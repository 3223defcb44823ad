"""Finalizes a config: normalizes its values, and derives the defaults that depend on other keys.

A key that asks for a feature turns the feature on, unless the user has turned it off.
"""

from collections.abc import Callable, Container
from functools import partial
from operator import attrgetter
from typing import Any

from verl_like.config.algorithms import base_algorithm, builtin_algorithm, default_data_kind, trains_reward_model
from verl_like.config.checks import check_consistency, check_values
from verl_like.config.keys import AUTO, as_string_list, set_key
from verl_like.config.schema import Config
from verl_like.config.sections.data import check_answer_keys, check_tasks, is_reasoning_gym, is_supervised
from verl_like.config.sections.inference import RemoteConfig

_LIST_KEYS = (
    "data.train_files",
    "data.val_files",
    "rollout.stop",
    "rollout.multi_turn.tools",
    "eval.files",
    "trainer.logger",
)
_PER_SEQUENCE_LOSSES = ("gspo", "geo_mean", "sapo")
_ROLLOUT_IS = "algorithm.rollout_correction.rollout_is"
ROLE_SECTIONS = ("actor", "ref", "critic", "teacher", "algorithm.prime")
TRAINED_ROLE_SECTIONS = ("actor", "critic", "algorithm.prime")


def _default_loss_agg_mode(config: Config) -> str:
    return "seq-mean-token-mean" if config.actor.policy_loss.loss_mode in _PER_SEQUENCE_LOSSES else "token-mean"


def _has_tools(config: Config) -> bool:
    settings = config.rollout.multi_turn
    return bool(settings.tools or settings.tool_config_path or settings.interaction_config_path)


def _asks_for_val_sampling(config: Config) -> bool:
    settings = config.rollout.val_kwargs
    if settings.temperature is not None:
        return settings.temperature > 0
    return settings.n > 1 or settings.top_p < 1 or settings.top_k > 1 or settings.min_p > 0


def _asks_for_scored_validation(config: Config) -> bool:
    """Whether a supervised run has a reward that nothing else would call, or selects its best model by a reward."""
    if not (is_supervised(config.data) and config.data.val_files) or trains_reward_model(config):
        return False
    reward = config.reward
    has_reward = reward.custom_reward_function.path or reward.judge.rubric or reward.reward_model.enable
    has_other_use = config.eval.after_training or not builtin_algorithm(config)
    return bool(has_reward and not has_other_use) or (config.trainer.best_metric or "").startswith("val-")


def _has_dist_checkpoint(role: str, config: Config) -> bool:
    return bool(attrgetter(role)(config).megatron.dist_checkpointing_path)


# Each rule computes the value of a key that is left null or `auto`, and may read the keys of earlier rules.
DERIVED_DEFAULTS: dict[str, Callable[[Config], Any]] = {
    "data.kind": default_data_kind,
    "reward.required": lambda config: base_algorithm(config).trains_on_rewards(config),
    "reward.reward_model.enable": lambda config: bool(config.reward.reward_model.model_path),
    "actor.loss_agg_mode": _default_loss_agg_mode,
    "actor.router_replay.mode": lambda config: "R3" if config.rollout.enable_rollout_routing_replay else "disabled",
    "critic.loss_agg_mode": lambda _: "token-mean",
    "rollout.name": lambda config: "remote" if config.rollout.remote.urls or config.rollout.remote.dns_name else AUTO,
    "rollout.gpu_memory_utilization": lambda config: 0.8 if config.rollout.n_gpus_per_node else 0.5,
    "rollout.temperature_schedule": lambda config: "linear" if config.rollout.final_temperature else "constant",
    "rollout.multi_turn.enable": _has_tools,
    "rollout.val_kwargs.do_sample": _asks_for_val_sampling,
    "rollout.val_kwargs.temperature": lambda config: (
        config.rollout.temperature if config.rollout.val_kwargs.do_sample else 0.0
    ),
    "trainer.val_samples.score": _asks_for_scored_validation,
    "trainer.resume_mode": lambda config: "resume_path" if config.trainer.resume_from_path else AUTO,
    **{f"{role}.megatron.use_dist_checkpointing": partial(_has_dist_checkpoint, role) for role in ROLE_SECTIONS},
}


def finalize(config: Config, assigned_keys: Container[str] = ()) -> None:
    """Normalize a config and derive its defaults, in place, and raise ConfigError if it is not valid.

    `assigned_keys` are those that a preset, a file or the command line has set, even if to null.
    """
    check_values(config)
    check_tasks(config.data.reasoning_gym)
    check_answer_keys(config.data)
    _hold_out_generated_tasks(config)
    _normalize_lists(config)
    _derive_defaults(config)
    if _ROLLOUT_IS not in assigned_keys:
        _correct_quantized_rollouts(config)
    _normalize_server_urls(config.rollout.remote)
    check_consistency(config)


def _hold_out_generated_tasks(config: Config) -> None:
    """Validate on the reasoning-gym tasks that are trained on, unless data.val_files is set, if only to []."""
    data = config.data
    if data.val_files is None:
        data.val_files = list(filter(is_reasoning_gym, as_string_list("data.train_files", data.train_files)))


def _normalize_lists(config: Config) -> None:
    """Turn into lists the keys that may be null or a single string."""
    for name in _LIST_KEYS:
        set_key(config, name, as_string_list(name, attrgetter(name)(config)))


def _normalize_server_urls(remote: RemoteConfig) -> None:
    urls = as_string_list("rollout.remote.urls", remote.urls)
    remote.urls = [url.rstrip("/").removesuffix("/v1") for url in urls]


def _derive_defaults(config: Config) -> None:
    for name, rule in DERIVED_DEFAULTS.items():
        if attrgetter(name)(config) in (None, AUTO):
            set_key(config, name, rule(config))
    if algorithm := builtin_algorithm(config):
        algorithm.translate_keys(config)


def _correct_quantized_rollouts(config: Config) -> None:
    """Turn on truncated importance sampling for a quantized engine, which samples from another policy than trains."""
    correction = config.algorithm.rollout_correction
    if config.rollout.quantization and _ROLLOUT_IS in base_algorithm(config).options:
        correction.rollout_is = correction.rollout_is or "token"
