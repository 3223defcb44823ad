"""The keys that only tune a feature. If it is off they are reported, and never refused."""

from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from verl_like.config.algorithms import ALGORITHMS, base_algorithm, has_role
from verl_like.config.defaults import resolved_defaults
from verl_like.config.derived import ROLES, TRAINED_ROLES
from verl_like.config.keys import AUTO, leaves
from verl_like.config.provenance import is_written
from verl_like.config.schema import Config, LoraKeys, uses_rollout
from verl_like.config.sections.episodes import SINGLE_TURN
from verl_like.plugins import is_import_path


class Feature(NamedTuple):
    needs: str
    is_on: Callable[[Config], object]
    keys: tuple[str, ...]  # Patterns.


def _switch(name: str, *keys: str) -> Feature:
    return Feature(name, attrgetter(name), keys)


def _choice(name: str, values: tuple[str, ...], *keys: str) -> Feature:
    return Feature(f"{name}={values[0]}", lambda config: attrgetter(name)(config) in values, keys)


def _has_agents(config: Config) -> bool:
    rollout = config.rollout
    uses_tools = rollout.multi_turn.enable and rollout.agent.default_agent_loop != SINGLE_TURN
    names_an_agent = rollout.agent.default_agent_loop not in (AUTO, SINGLE_TURN)
    return bool(uses_tools or names_an_agent or rollout.agent.environments or rollout.agent.graphs)


def _samples(config: Config) -> bool:
    return uses_rollout(config) or config.eval.after_training


def _algorithm_features() -> Iterator[Feature]:
    """For each pattern in a record's `own_keys`, the dataflows that read it."""
    for pattern in dict.fromkeys(key for algorithm in ALGORITHMS.values() for key in algorithm.own_keys):
        readers = sorted(name for name, algorithm in ALGORITHMS.items() if pattern in algorithm.own_keys)
        yield _choice("algorithm.dataflow", tuple(readers), pattern)


def _clip_ratio_is_read(config: Config) -> bool:
    return config.actor.clip_ratio in (config.actor.clip_ratio_low, config.actor.clip_ratio_high)


def _draws_an_adapter(section: str, config: Config) -> bool:
    keys = attrgetter(section)(config)
    return bool(keys.lora_rank and not keys.lora_adapter_path)


def _warms_up_by_ratio(role: str, config: Config) -> bool:
    return (attrgetter(role)(config).optim.lr_warmup_steps or 0) <= 0


_LORA_KEYS = [name for name in vars(LoraKeys()) if name != "lora_adapter_path"]
_CORRECTION = "algorithm.rollout_correction."

# What the built-in dataflows read. One of the user's own may read any of these.
_OF_DATAFLOWS = (
    Feature(
        "a critic", partial(has_role, name="critic"), ("critic.*", "algorithm.lam", "trainer.max_critic_ckpt_to_keep")
    ),
    Feature("a reference", partial(has_role, name="reference"), ("ref.*",)),
    Feature("sampling", _samples, ("rollout.*", "reward.*")),
    _switch("actor.use_kl_loss", "actor.kl_loss_*"),
    _switch("algorithm.use_kl_in_reward", "algorithm.kl_ctrl.*", "algorithm.kl_penalty"),
    _choice("algorithm.kl_ctrl.type", ("adaptive",), "algorithm.kl_ctrl.target_kl", "algorithm.kl_ctrl.horizon"),
    _choice("algorithm.adv_estimator", ("gae", "reinforce_plus_plus"), "algorithm.gamma"),
    _choice("algorithm.adv_estimator", ("grpo", "grpo_passk"), "algorithm.norm_adv_by_std_in_grpo"),
    _choice("actor.policy_loss.loss_mode", ("vanilla", "gspo", "geo_mean", "cispo"), "actor.clip_ratio*"),
    _choice("actor.policy_loss.loss_mode", ("vanilla",), "actor.clip_ratio_c"),
    _choice("actor.policy_loss.loss_mode", ("sapo",), "actor.tau_*"),
    _choice("actor.loss_agg_mode", ("seq-mean-token-sum-norm",), "actor.loss_scale_factor"),
    *_algorithm_features(),
    _choice("algorithm.dpo.loss_type", ("sigmoid", "robust"), "algorithm.dpo.label_smoothing"),
    Feature(
        "algorithm.filter_groups.enable",
        lambda config: config.algorithm.filter_groups.enable or base_algorithm(config).always_filters_groups,
        ("algorithm.filter_groups.m*", "data.gen_batch_size"),
    ),
)
_OF_ANY_RUN = (
    Feature("clip_ratio_low or _high unset", _clip_ratio_is_read, ("actor.clip_ratio",)),
    Feature("rollout.multi_turn.enable, or a row's agent_name", _has_agents, ("rollout.multi_turn.*",)),
    _switch("rollout.val_kwargs.do_sample", "rollout.val_kwargs.t*"),
    _choice("rollout.temperature_schedule", ("linear", "cosine"), "rollout.final_temperature"),
    _switch("rollout.speculation.enable", "rollout.speculation.*"),
    _choice("rollout.name", ("remote",), "rollout.remote.*"),
    *(_choice("rollout.name", (name, AUTO), f"rollout.engine_kwargs.{name}") for name in ("vllm", "sglang")),
    _switch(_CORRECTION + "rollout_is", _CORRECTION + "rollout_is_*"),
    _switch(_CORRECTION + "bypass_mode", _CORRECTION + "loss_type"),
    _switch("reward.overlong_buffer.enable", "reward.overlong_buffer.*"),
    _switch("reward.reward_model.enable", "reward.reward_model.*", "reward.weights.model"),
    _switch("reward.judge.rubric", "reward.judge.*", "reward.weights.judge"),
    _switch("reward.custom_reward_function.path", "reward.custom_reward_function.name"),
    _switch("trainer.val_samples.enable", "trainer.val_samples.*"),
    _switch("trainer.max_actor_ckpt_to_keep", "trainer.max_critic_ckpt_to_keep"),
    _choice("trainer.resume_mode", ("resume_path",), "trainer.resume_from_path"),
    Feature("trainer.monitor.port", lambda config: config.trainer.monitor.port is not None, ("trainer.monitor.*",)),
    Feature(
        "data.val_files",
        lambda config: config.data.val_files or config.rollout.agent.environments,
        ("trainer.test_freq", "trainer.best_metric", "trainer.log_val_generations", "rollout.val_kwargs.*"),
    ),
    *(_choice(f"{role}.strategy", ("megatron",), f"{role}.megatron.*") for role in ROLES),
    *(_switch(f"{r}.megatron.use_dist_checkpointing", f"{r}.megatron.dist_checkpointing_path") for r in ROLES),
    *(_choice(f"{role}.optim.lr_scheduler_type", ("cosine",), f"{role}.optim.min_lr_ratio") for role in TRAINED_ROLES),
    *(
        Feature("no lr_warmup_steps", partial(_warms_up_by_ratio, role), (f"{role}.optim.lr_warmup_steps_ratio",))
        for role in TRAINED_ROLES
    ),
    *(
        Feature(
            "lora_rank, and no lora_adapter_path",
            partial(_draws_an_adapter, section),
            tuple(f"{section}.{name}" for name in _LORA_KEYS),
        )
        for section in ("model", "critic.model", "algorithm.prime.model")
    ),
)


def unused_keys(config: Config, has_own_dataflow: bool) -> list[str]:
    """The keys that the user has changed to no effect, each with what it needs."""
    is_built_in = not (has_own_dataflow or is_import_path(config.algorithm.dataflow))
    off = [each for each in (*(_OF_DATAFLOWS if is_built_in else ()), *_OF_ANY_RUN) if not each.is_on(config)]
    found = []
    for name, value, _ in leaves(config):
        if is_written(config, name) and value != resolved_defaults()[name]:
            needs = [each.needs for each in off if any(fnmatchcase(name, pattern) for pattern in each.keys)]
            found += [f"{name} (needs {need})" for need in needs[:1]]
    return found
