"""Config validation. Each check raises ConfigError with the key and a remedy, and none changes the config."""

import ipaddress
import re
from operator import attrgetter
from typing import Any

from verl_like.config.algorithms import (
    OPTIONS,
    Algorithm,
    builtin_algorithm,
    require_groups,
    trains_reward_model,
)
from verl_like.config.backends import check_backends
from verl_like.config.keys import AUTO, as_string_list, iter_keys
from verl_like.config.role_overrides import check_role_overrides, role_overrides
from verl_like.config.schema import Config
from verl_like.config.secrets import is_secret
from verl_like.config.sections.algorithm import parse_rejection_rules
from verl_like.config.sections.data import is_supervised
from verl_like.config.sections.inference import parse_host_port
from verl_like.config.sections.model import has_lora
from verl_like.config.sections.rewards import REWARD_STYLES
from verl_like.config.sections.trainer import parse_time_limit
from verl_like.config.sections.training import POLICY_LOSSES
from verl_like.errors import ConfigError, did_you_mean
from verl_like.plugins import is_import_path

_MAX_STEP_SAMPLES = 2**24
_LOGGERS = ("console", "wandb", "tensorboard", "mlflow", "swanlab", "file")


def check_values(config: Config) -> None:
    """Check each key by itself, against its choices and range."""
    for name, value, spec in iter_keys(config):
        spec.check(name, value)
        _check_betas(name, value)
    check_role_overrides(config)
    for role in config.roles:
        for name, value in role_overrides(config, role).items():
            _check_betas(f"roles.{role}.{name}", value)


def _check_betas(name: str, value: Any) -> None:
    if name.endswith(".betas") and not (len(value) == 2 and all(0 <= beta < 1 for beta in value)):
        raise ConfigError(f"{name}={value} must be two numbers from 0 to below 1.")


def check_consistency(config: Config) -> None:
    """Check that the keys agree with one another. The config must be normalized, with its defaults derived."""
    _check_objective(config)
    if algorithm := builtin_algorithm(config):
        _check_algorithm(config, algorithm)
    _check_data(config)
    check_endpoint("teacher.endpoint", config.teacher.endpoint.url, config.teacher.endpoint.api_key_env)
    _check_lora(config)
    check_backends(config)
    _check_sampling(config)
    _check_servers(config)
    _check_rewards(config)
    _check_trainer(config)
    _check_stopping(config)


def parse_importance_bounds(threshold: str) -> tuple[float | None, float]:
    """Parse `rollout_is_threshold`: `(None, high)` truncates importance weights, and `(low, high)` masks them."""
    try:
        bounds = [float(part) for part in threshold.split("_")]
    except ValueError:
        bounds = []
    if len(bounds) == 1 and bounds[0] > 0:
        return None, bounds[0]
    if len(bounds) == 2 and 0 <= bounds[0] < bounds[1]:
        return bounds[0], bounds[1]
    raise ConfigError(
        f"algorithm.rollout_correction.rollout_is_threshold={threshold} must be a positive number such as 2.0, "
        "or a range such as 0.5_2.0."
    )


def _check_objective(config: Config) -> None:
    algorithm, policy_loss = config.algorithm, config.actor.policy_loss
    parse_importance_bounds(algorithm.rollout_correction.rollout_is_threshold)
    parse_rejection_rules(algorithm.rollout_correction)
    if algorithm.rollout_correction.bypass_mode and (policy_loss.loss_mode != "vanilla" or algorithm.use_kl_in_reward):
        other = "algorithm.use_kl_in_reward" if algorithm.use_kl_in_reward else "actor.policy_loss.loss_mode"
        raise ConfigError(f"algorithm.rollout_correction.bypass_mode cannot be used with {other}. Remove one of them.")
    if algorithm.filter_groups.enable:
        require_groups(config, "algorithm.filter_groups")
    for kwargs, name, is_custom in (
        (policy_loss.kwargs, "actor.policy_loss.kwargs", policy_loss.loss_mode not in POLICY_LOSSES),
        (algorithm.adv_kwargs, "algorithm.adv_kwargs", is_import_path(algorithm.adv_estimator)),
    ):
        if kwargs and not is_custom:
            raise ConfigError(f"{name} is for a function of your own; the built-in ones have their own keys.")
    if algorithm.prime.accuracy_lower_bound > algorithm.prime.accuracy_upper_bound:
        raise ConfigError("algorithm.prime.accuracy_lower_bound must not be above accuracy_upper_bound.")


def _check_algorithm(config: Config, algorithm: Algorithm) -> None:
    """Check the config against a built-in algorithm's record."""
    name, defaults = config.algorithm.dataflow, Config()
    if config.data.kind not in algorithm.data_kinds:
        raise ConfigError(
            f"algorithm.dataflow={name} cannot train on data.kind={config.data.kind}. Remove one of them."
        )
    if is_import_path(config.algorithm.adv_estimator) and not algorithm.uses_adv_estimator:
        raise ConfigError(f"{name} has its own advantages. Remove algorithm.adv_estimator.")
    for option in OPTIONS:
        value = attrgetter(option)(config)
        if option not in algorithm.options and value != attrgetter(option)(defaults):
            raise ConfigError(f"{name} cannot use {option}={value}. Remove it.")
    if "teacher.*" not in algorithm.own_keys and (config.teacher.path or config.teacher.endpoint.url):
        raise ConfigError(f"{name} has no teacher. Set algorithm=distill, or remove the teacher's keys.")
    algorithm.check(config)


def _check_data(config: Config) -> None:
    data = config.data
    if data.kind == "prompts" and (data.response_key or data.response_dict_keys):
        raise ConfigError("data.response_key names supervised responses, which RL does not read. Add algorithm=sft.")
    samples = config.trainer.val_samples
    can_sample = is_supervised(data) and data.val_files and not trains_reward_model(config)
    if (samples.enable or samples.score) and not can_sample:
        raise ConfigError("trainer.val_samples is for sft, dpo and kto, with data.val_files. Remove it.")


def _check_lora(config: Config) -> None:
    for section, lora, role in (
        ("model", config.model, config.actor),
        ("critic.model", config.critic.model, config.critic),
        ("algorithm.prime.model", config.algorithm.prime.model, config.algorithm.prime),
    ):
        as_string_list(f"{section}.target_modules", lora.target_modules)
        as_string_list(f"{section}.exclude_modules", lora.exclude_modules)
        if has_lora(lora) and role.strategy == "megatron":
            raise ConfigError(f"LoRA runs on FSDP only. Remove {section}.lora_rank, or strategy=megatron.")
        if lora.quantization and not has_lora(lora):
            raise ConfigError(
                f"{section}.quantization={lora.quantization} freezes the weights, so only an adapter can train. "
                f"Set {section}.lora_rank=16, or remove it."
            )


def _is_plain_url(url: str, may_have_query: bool = True) -> bool:
    """Whether `url` is an HTTP address that holds no password or key."""
    query = r"(\?[^\s#]*)?" if may_have_query else ""
    return bool(re.fullmatch(rf"https?://[^\s@?#/]+(/[^\s?#]*)?{query}", url)) and not is_secret((), url)


def check_endpoint(section: str, url: str | None, api_key_env: str, url_key: str = "url") -> None:
    """Check a section's URL, which is under the key `url_key`, and the name of its API key's variable."""
    if url and not _is_plain_url(url, may_have_query=url_key == "url"):
        raise ConfigError(
            f"{section}.{url_key} must look like https://HOST/v1, with no password or key. A key belongs in the "
            f"environment variable that {section}.api_key_env names."
        )
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", api_key_env):
        raise ConfigError(f"{section}.api_key_env must be a variable's name in capitals, and not the key itself.")


def _check_sampling(config: Config) -> None:
    rollout, overlong = config.rollout, config.reward.overlong_buffer
    if rollout.temperature_schedule != "constant" and rollout.final_temperature is None:
        raise ConfigError(
            f"rollout.temperature_schedule={rollout.temperature_schedule} needs rollout.final_temperature."
        )
    if overlong.enable and (overlong.len or 0) > config.data.max_response_length:
        raise ConfigError(f"reward.overlong_buffer.len={overlong.len} must be at most data.max_response_length.")
    if config.data.train_batch_size * rollout.n > _MAX_STEP_SAMPLES:
        raise ConfigError(f"data.train_batch_size times rollout.n must be at most {_MAX_STEP_SAMPLES:,}. Lower one.")
    filter_groups, gen_batch_size = config.algorithm.filter_groups, config.data.gen_batch_size
    num_batches = filter_groups.max_num_gen_batches
    if filter_groups.enable and gen_batch_size and 0 < num_batches * gen_batch_size < config.data.train_batch_size:
        raise ConfigError(
            f"algorithm.filter_groups.max_num_gen_batches={num_batches} of data.gen_batch_size={gen_batch_size} "
            f"can never fill data.train_batch_size={config.data.train_batch_size}. Raise one of them."
        )
    if config.data.val_max_samples == 0:
        raise ConfigError("data.val_max_samples=0 leaves nothing to validate. Set -1 for all rows.")


def _check_servers(config: Config) -> None:
    rollout, remote = config.rollout, config.rollout.remote
    for url in remote.urls or [None]:
        check_endpoint("rollout.remote", url, remote.api_key_env, "urls")
    check_endpoint("serve", None, config.serve.api_key_env)
    if rollout.name == "remote" and not (remote.urls or remote.dns_name):
        raise ConfigError("rollout.name=remote needs rollout.remote.urls or rollout.remote.dns_name.")
    if rollout.name == "remote" and rollout.n_gpus_per_node:
        raise ConfigError("rollout.name=remote takes no devices. Remove rollout.n_gpus_per_node.")
    if rollout.name == "remote" and rollout.quantization:
        raise ConfigError("rollout.quantization cannot change the servers of rollout.remote. Remove it.")
    if rollout.name == "remote" and (rollout.enable_rollout_routing_replay or config.actor.router_replay.mode == "R3"):
        raise ConfigError(
            "rollout.name=remote returns no routed experts. Remove actor.router_replay.mode and "
            "rollout.enable_rollout_routing_replay, or choose another engine."
        )
    if remote.dns_name:
        parse_host_port(remote.dns_name, "rollout.remote.dns_name")
    if remote.nameserver:
        try:
            ipaddress.ip_address(parse_host_port(remote.nameserver, "rollout.remote.nameserver", 53)[0])
        except ValueError:
            raise ConfigError(f"rollout.remote.nameserver={remote.nameserver} must be an IP address.") from None


def _check_rewards(config: Config) -> None:
    model, judge, style = config.reward.reward_model, config.reward.judge, config.reward.style
    if model.enable and not model.model_path:
        raise ConfigError("reward.reward_model.enable=true needs reward.reward_model.model_path.")
    if len({bool(judge.rubric), bool(judge.url), bool(judge.model)}) > 1:
        raise ConfigError("Set reward.judge.rubric, reward.judge.url and reward.judge.model together.")
    check_endpoint("reward.judge", judge.url, judge.api_key_env)
    if (url := config.reward.sandbox_fusion.url) and not _is_plain_url(url):
        raise ConfigError("reward.sandbox_fusion.url must look like http://HOST:8080/run_code, with no password.")
    if style is not None and not set(style.split("+")) <= set(REWARD_STYLES):
        raise ConfigError(f"reward.style={style} must be one of {', '.join(REWARD_STYLES)}, or several with +.")


def _check_trainer(config: Config) -> None:
    trainer = config.trainer
    for name in trainer.logger:
        if name not in _LOGGERS:
            raise ConfigError(f"trainer.logger: there is no logger {name}.{did_you_mean(name, _LOGGERS)}")
    if "wandb" in trainer.logger and not re.fullmatch(r"[^/\\#?%:]{1,128}", trainer.project_name):
        raise ConfigError(
            f"trainer.project_name={trainer.project_name:.200} is refused by W&B, whose names have up to 128 "
            "characters, and none of / \\ # ? % :. Choose another."
        )
    if trainer.launcher == "local":
        for needs_more_workers, name in (
            (trainer.n_gpus_per_node not in (AUTO, 1), "trainer.n_gpus_per_node"),
            (trainer.nnodes > 1, "trainer.nnodes"),
            (config.critic.n_gpus_per_node > 0, "critic.n_gpus_per_node"),
            (config.rollout.n_gpus_per_node > 0, "rollout.n_gpus_per_node"),
        ):
            if needs_more_workers:
                raise ConfigError(f"trainer.launcher=local runs one worker. Remove {name}, or use the ray launcher.")
    for name, role in (("critic", config.critic), ("rollout", config.rollout)):
        if role.nnodes > 1 and not role.n_gpus_per_node:
            raise ConfigError(f"{name}.nnodes is for a pool of its own. Set {name}.n_gpus_per_node too.")
    if trainer.resume_mode == "resume_path" and not trainer.resume_from_path:
        raise ConfigError("trainer.resume_mode=resume_path needs trainer.resume_from_path.")
    if config.eval.after_training and not trainer.final_model:
        raise ConfigError("eval.after_training scores final_model. Remove trainer.final_model=false.")
    if trainer.val_only and not config.data.val_files:
        raise ConfigError("trainer.val_only needs data.val_files.")


def _check_stopping(config: Config) -> None:
    trainer = config.trainer
    parse_time_limit(trainer.time_limit)
    for name in ("early_stopping_patience", "target_score"):
        if getattr(trainer, name) is None or trainer.val_only:
            continue
        if not (config.data.val_files or config.rollout.agent.environments):
            raise ConfigError(f"trainer.{name} judges validations. Set data.val_files.")
        if (trainer.test_freq or 0) <= 0:
            raise ConfigError(f"trainer.{name} needs validations during training. Set trainer.test_freq=STEPS.")
