"""The defaults that depend on other keys. A key that asks for a feature turns it on, unless that is turned off."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

from verl_like.config.algorithms import base_algorithm, builtin_algorithm
from verl_like.config.keys import AUTO
from verl_like.config.schema import Config

_PER_SEQUENCE_LOSSES = ("gspo", "geo_mean", "sapo")
ROLES = ("actor", "ref", "critic", "teacher", "algorithm.prime")
TRAINED_ROLES = ("actor", "critic", "algorithm.prime")


def _aggregation(config: Config) -> str:
    return "seq-mean-token-mean" if config.actor.policy_loss.loss_mode in _PER_SEQUENCE_LOSSES else "token-mean"


def _names_tools(config: Config) -> bool:
    settings = config.rollout.multi_turn
    return bool(settings.tools or settings.tool_config_path or settings.interaction_config_path)


def _validation_samples(config: Config) -> bool:
    settings = config.rollout.val_kwargs
    if settings.temperature is not None:
        return settings.temperature > 0
    return settings.n > 1 or settings.top_p < 1 or settings.top_k > 1


def _names_a_megatron_checkpoint(role: str, config: Config) -> bool:
    return bool(attrgetter(role)(config).megatron.dist_checkpointing_path)


# Each gives the value of a key that is left null or `auto`, and may read those before it.
RULES: dict[str, Callable[[Config], Any]] = {
    "data.kind": lambda config: base_algorithm(config).data_kinds[0],
    "reward.required": lambda config: base_algorithm(config).trains_on_rewards(config),
    "reward.reward_model.enable": lambda config: bool(config.reward.reward_model.model_path),
    "actor.loss_agg_mode": _aggregation,
    "critic.loss_agg_mode": lambda _: "token-mean",
    "rollout.name": lambda config: "remote" if config.rollout.remote.urls or config.rollout.remote.dns_name else AUTO,
    "rollout.gpu_memory_utilization": lambda config: 0.8 if config.rollout.n_gpus_per_node else 0.5,
    "rollout.temperature_schedule": lambda config: "linear" if config.rollout.final_temperature else "constant",
    "rollout.multi_turn.enable": _names_tools,
    "rollout.val_kwargs.do_sample": _validation_samples,
    "rollout.val_kwargs.temperature": lambda config: (
        config.rollout.temperature if config.rollout.val_kwargs.do_sample else 0.0
    ),
    "trainer.resume_mode": lambda config: "resume_path" if config.trainer.resume_from_path else AUTO,
    **{f"{role}.megatron.use_dist_checkpointing": partial(_names_a_megatron_checkpoint, role) for role in ROLES},
}


def derive(config: Config) -> None:
    for name, rule in RULES.items():
        section, _, leaf = name.rpartition(".")
        if getattr(node := attrgetter(section)(config), leaf) in (None, AUTO):
            setattr(node, leaf, rule(config))
    if algorithm := builtin_algorithm(config):
        algorithm.translate_keys(config)
