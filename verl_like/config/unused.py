"""Finds the keys that have no effect because the feature that they tune is off. They are reported, never refused."""

from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from verl_like.config.algorithms import ALGORITHMS, base_algorithm, has_role
from verl_like.config.defaults import resolved_defaults
from verl_like.config.derived import ROLE_SECTIONS, TRAINED_ROLE_SECTIONS
from verl_like.config.keys import AUTO, iter_keys
from verl_like.config.provenance import is_set_by_user
from verl_like.config.role_overrides import role_overrides
from verl_like.config.schema import Config, has_agents, scores_samples, uses_rollout
from verl_like.config.sections.data import is_reasoning_gym, is_supervised
from verl_like.config.sections.model import LoraSettings
from verl_like.plugins import is_import_path


class Feature(NamedTuple):
    """A feature that can be off, and the keys that have an effect only while it is on."""

    requirement: str  # What turns it on, for the message.
    is_on: Callable[[Config], object]
    key_patterns: tuple[str, ...]


def _switch(name: str, *keys: str) -> Feature:
    """A feature that is on if the key `name` is truthy."""
    return Feature(name, attrgetter(name), keys)


def _choice(name: str, values: tuple[str, ...], *keys: str) -> Feature:
    """A feature that is on if the key `name` has one of `values`."""
    return Feature(f"{name}={values[0]}", lambda config: attrgetter(name)(config) in values, keys)


def _generates(config: Config) -> bool:
    return uses_rollout(config) or config.eval.after_training


def _algorithm_features() -> Iterator[Feature]:
    """Yield a feature for each pattern in an algorithm's `own_keys`, which is on under the algorithms that list it."""
    for pattern in dict.fromkeys(key for algorithm in ALGORITHMS.values() for key in algorithm.own_keys):
        readers = sorted(name for name, algorithm in ALGORITHMS.items() if pattern in algorithm.own_keys)
        yield _choice("algorithm.dataflow", tuple(readers), pattern)


def _uses_reasoning_gym(config: Config) -> bool:
    return any(map(is_reasoning_gym, (*config.data.train_files, *config.data.val_files, *config.eval.files)))


def _clip_ratio_is_read(config: Config) -> bool:
    return config.actor.clip_ratio in (config.actor.clip_ratio_low, config.actor.clip_ratio_high)


def _creates_lora_adapter(section: str, config: Config) -> bool:
    lora = attrgetter(section)(config)
    # A role with a rank of its own takes its other LoRA keys from the section that it follows.
    is_followed = any(role_overrides(config, name).get("model.lora_rank") for name in config.roles)
    return is_followed or bool(lora.lora_rank and not lora.lora_adapter_path)


def _warms_up_by_ratio(role: str, config: Config) -> bool:
    return (attrgetter(role)(config).optim.lr_warmup_steps or 0) <= 0


_LORA_KEYS = [name for name in vars(LoraSettings()) if name not in ("lora_adapter_path", "quantization")]
_CORRECTION = "algorithm.rollout_correction."

# Whether these are on is known only for a built-in dataflow. A custom one may read any of their keys.
_DATAFLOW_FEATURES = (
    Feature(
        "a critic", partial(has_role, name="critic"), ("critic.*", "algorithm.lam", "trainer.max_critic_ckpt_to_keep")
    ),
    Feature("a reference", partial(has_role, name="reference"), ("ref.*",)),
    Feature("sampling", _generates, ("rollout.*", "reward.*", "actor.router_replay.*")),
    Feature(
        "trainer.val_samples.score", lambda config: scores_samples(config) or config.eval.after_training, ("reward.*",)
    ),
    Feature("sampling", lambda config: not is_supervised(config.data), ("actor.mask_truncated_completions",)),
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
    _choice("algorithm.distill.over", ("samples",), "algorithm.distill.kl_type", "algorithm.distill.use_policy_*"),
    _choice("algorithm.dpo.loss_type", ("sigmoid", "robust"), "algorithm.dpo.label_smoothing"),
    Feature(
        "algorithm.filter_groups.enable",
        lambda config: config.algorithm.filter_groups.enable or base_algorithm(config).always_filters_groups,
        ("algorithm.filter_groups.m*", "data.gen_batch_size"),
    ),
)
_GENERAL_FEATURES = (
    Feature("clip_ratio_low or _high unset", _clip_ratio_is_read, ("actor.clip_ratio",)),
    Feature("rollout.multi_turn.enable, or a row's agent_name", has_agents, ("rollout.multi_turn.*",)),
    _switch("rollout.val_kwargs.do_sample", "rollout.val_kwargs.t*", "rollout.val_kwargs.min_p"),
    _choice("rollout.temperature_schedule", ("linear", "cosine"), "rollout.final_temperature"),
    _switch("rollout.speculation.enable", "rollout.speculation.*"),
    _choice("rollout.name", ("remote",), "rollout.remote.*"),
    *(_choice("rollout.name", (name, AUTO), f"rollout.engine_kwargs.{name}") for name in ("vllm", "sglang")),
    _switch(_CORRECTION + "rollout_is", _CORRECTION + "rollout_is_*"),
    _switch(_CORRECTION + "rollout_rs", _CORRECTION + "rollout_rs_threshold"),
    _switch(_CORRECTION + "bypass_mode", _CORRECTION + "loss_type"),
    _switch("reward.overlong_buffer.enable", "reward.overlong_buffer.*"),
    _switch("reward.reward_model.enable", "reward.reward_model.*", "reward.weights.model"),
    _switch("reward.judge.rubric", "reward.judge.*", "reward.weights.judge"),
    _switch("reward.custom_reward_function.path", "reward.custom_reward_function.name"),
    _switch("trainer.val_samples.enable", "trainer.val_samples.prompts", "trainer.val_samples.max_tokens"),
    _switch("eval.after_training", "eval.models", "eval.min_value", "eval.max_drop"),
    _switch("trainer.max_actor_ckpt_to_keep", "trainer.max_critic_ckpt_to_keep"),
    _choice("trainer.resume_mode", ("resume_path",), "trainer.resume_from_path"),
    Feature("trainer.monitor.port", lambda config: config.trainer.monitor.port is not None, ("trainer.monitor.*",)),
    Feature("data.train_files=reasoning_gym:TASK", _uses_reasoning_gym, ("data.reasoning_gym.*",)),
    Feature(
        "data.val_files",
        lambda config: config.data.val_files or config.rollout.agent.environments,
        ("trainer.test_freq", "trainer.best_metric", "trainer.log_val_generations", "rollout.val_kwargs.*"),
    ),
    *(_choice(f"{role}.strategy", ("fsdp", "fsdp2"), f"{role}.use_torch_compile") for role in ROLE_SECTIONS),
    *(_choice(f"{role}.strategy", ("megatron",), f"{role}.megatron.*") for role in ROLE_SECTIONS),
    *(
        _switch(f"{role}.megatron.use_dist_checkpointing", f"{role}.megatron.dist_checkpointing_path")
        for role in ROLE_SECTIONS
    ),
    *(
        _choice(f"{role}.optim.lr_scheduler_type", ("cosine", "linear"), f"{role}.optim.min_lr_ratio")
        for role in TRAINED_ROLE_SECTIONS
    ),
    *(_choice(f"{role}.optim.optimizer", ("muon",), f"{role}.optim.muon_*") for role in TRAINED_ROLE_SECTIONS),
    *(
        Feature("no lr_warmup_steps", partial(_warms_up_by_ratio, role), (f"{role}.optim.lr_warmup_steps_ratio",))
        for role in TRAINED_ROLE_SECTIONS
    ),
    *(
        Feature(
            "lora_rank, and no lora_adapter_path",
            partial(_creates_lora_adapter, section),
            tuple(f"{section}.{name}" for name in _LORA_KEYS),
        )
        for section in ("model", "critic.model", "algorithm.prime.model")
    ),
)


def find_unused_keys(config: Config, has_custom_dataflow: bool) -> list[str]:
    """List the keys that the user has changed to no effect, each as `KEY (needs REQUIREMENT)`."""
    features: tuple[Feature, ...] = _GENERAL_FEATURES
    if not (has_custom_dataflow or is_import_path(config.algorithm.dataflow)):
        features = (*_DATAFLOW_FEATURES, *features)
    disabled = [feature for feature in features if not feature.is_on(config)]
    unused = []
    for name, value, _ in iter_keys(config):
        if not is_set_by_user(config, name) or value == resolved_defaults()[name]:
            continue
        for feature in disabled:
            if any(fnmatchcase(name, pattern) for pattern in feature.key_patterns):
                unused.append(f"{name} (needs {feature.requirement})")
                break
    return unused
