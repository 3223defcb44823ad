"""Translates the keys of verl's whose meaning here depends on their value or on other keys."""

import math
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from verl_like.config.defaults import DEFAULTS
from verl_like.config.keys import iter_keys
from verl_like.config.schema import Config
from verl_like.config.verl_keys.distillation import translate_distillation
from verl_like.config.verl_keys.engines import translate_engine, translate_schedules, translate_torchtitan_mesh
from verl_like.config.verl_keys.interpolations import translate_interpolations
from verl_like.config.verl_keys.patterns import expand
from verl_like.config.verl_keys.renamed import PREFIX
from verl_like.config.verl_keys.script import Entry, Script
from verl_like.config.verl_keys.unsupported import UNSUPPORTED
from verl_like.errors import ConfigError, did_you_mean

Settings = list[tuple[str, Any]]

_LOSS = "distillation.distillation_loss."
# What the functions of this package do with each pattern of keys.
TRANSLATED = {
    "{model_engine,ROLE.model_engine}": (
        "`strategy`: `megatron` for `megatron`, and `fsdp` for `dp`, `veomni` and `torchtitan`. So are the config "
        "groups `engine=NAME` and `actor@actor_rollout_ref.actor=NAME_actor`"
    ),
    "TORCHTITAN.{data_parallel,data_parallel_shard,data_parallel_replicate,tensor_parallel,pipeline_parallel}_size": (
        "`fsdp_size` is the shard size times the CP, TP and PP sizes, so a rank holds as much of the model. "
        "Its context parallelism is `ring`"
    ),
    "{actor,critic}.optim.{min_lr,lr_min}": "`min_lr_ratio`, as a fraction of `lr`",
    "trainer.v1.{trainer_mode,colocate_async.num_warmup_batches,separate_async.num_warmup_batches}": (
        "In either asynchronous mode, `rollout.max_staleness` is the number of warm-up batches, rounded up"
    ),
    "trainer.v1.sampler.max_off_policy_threshold": "The most that this `rollout.max_staleness` can be",
    "rollout.seed": "`trainer.seed`, unless that or `data.seed` is set",
    "{nccl_timeout,critic.nccl_timeout}": "`trainer.worker_timeout`, which limits a whole call, if it raises that",
    "critic.enable": "There is a critic exactly when the estimator is `gae`, under which `false` is an error",
    "distillation.enabled": "`algorithm.dataflow=distill`. While it is off, its whole section has no effect",
    "TEACHER.model_path": "`teacher.path`. Several different teachers are an error",
    _LOSS + "loss_mode": "`algorithm.distill.kl_type`, by default `k3`",
    _LOSS + "use_policy_gradient": "`algorithm.distill.use_policy_gradient`, by default `false`",
    _LOSS + "loss_max_clamp": "`algorithm.distill.max_divergence`",
    _LOSS + "{use_task_rewards,distillation_loss_coef}": (
        "`algorithm.distill.reward_coef=1` and `teacher_coef`. Without task rewards the actor's own loss keys have no "
        "effect, as in verl"
    ),
    _LOSS + "{policy_loss_mode,clip_ratio,clip_ratio_low,clip_ratio_high}": (
        "The actor's clip range. With task rewards they must equal the actor's own"
    ),
    _LOSS + "{topk,log_prob_min_clamp}": (
        "With `loss_mode=forward_kl_topk`: `algorithm.distill.top_k` and `min_log_prob`, with `over=vocabulary` and "
        "`beta=0`. `topk=null` is the exact forward KL"
    ),
}

_MISSING = "???"  # OmegaConf's mark of a key that has no default.
# verl takes null for these keys, with the meaning of the default here.
_NULL_IS_DEFAULT = frozenset(
    expand(
        "algorithm.filter_groups.{enable,metric,max_num_gen_batches}",
        "algorithm.rollout_correction.rollout_is_threshold",
        "actor.router_replay.mode",
        "{actor,critic}.optim.min_lr_ratio",
        "ROLE.ppo_max_token_len_per_gpu",
        "reward.sandbox_fusion.max_concurrent",
        "rollout.{max_num_seqs,gpu_memory_utilization}",
        "TRANSFORMER.recompute_{method,num_layers,modules}",
    )
)
_LORA_SECTION_DEFAULTS = {"lora_alpha": 32, "lora_init": "xavier"}
_TRAINER_MODES = ("sync", "colocate_async", "separate_async")
_UNSUPPORTED_CHOICES = {
    (name, value): unsupported
    for unsupported in UNSUPPORTED
    for pattern, values in unsupported.choices.items()
    for name in expand(pattern)
    for value in values
}


def translate(layers: list[Settings], files: Collection[int]) -> tuple[list[Settings], list[str]]:
    """Translate the settings of each layer, of which `files` are the indices of those that were read from files.

    Return the new settings, in which the keys that need only a look-up in the tables stay as they were written, and
    the keys that were dropped for having no effect.
    """
    script = Script(layers)
    translate_interpolations(script)
    _drop_unset_values(script)
    _translate_lora_sections(script)
    _drop_defaults_of_synonyms(script, files)
    translate_engine(script)
    translate_torchtitan_mesh(script)
    translate_schedules(script)
    _translate_rollout_pool(script)
    _translate_trainer_mode(script)
    _translate_seed(script)
    _translate_timeout(script)
    _ignore_speculation(script)
    translate_distillation(script)
    _check_critic(script)
    _check_choices(script)
    translated: list[Settings] = [[] for _ in layers]
    for entry in script.entries:
        translated[entry.layer].append((entry.written, entry.value))
    return translated, script.ignored


def _drop_unset_values(script: Script) -> None:
    """Drop the values by which verl's own files say that a key is not set."""
    for entry in list(script.entries):
        if (
            (entry.value is None and entry.name in _NULL_IS_DEFAULT)
            or (entry.value == _MISSING and entry.name == "rollout.name")
            or (entry.name.endswith("checkpoint.load_contents") and "save_contents}" in str(entry.value))
        ):
            script.remove_through(entry)


def _translate_lora_sections(script: Script) -> None:
    """verl has two sets of LoRA keys, whose defaults differ. Those of `lora` count only if its rank is set."""
    for model in expand("MODEL"):
        section = [entry for entry in script.entries if entry.spelling.startswith(f"{model}.lora.")]
        rank = next((entry for entry in reversed(section) if entry.name == f"{model}.lora_rank"), None)
        defaults = {f"{model}.{name}": value for name, value in _LORA_SECTION_DEFAULTS.items()}
        if rank and rank.value:
            script.imply(rank, defaults)
            continue
        for entry in section:
            if entry.name in defaults and entry.value == defaults[entry.name]:
                script.ignored.append(entry.written)
                script.entries.remove(entry)


def _drop_defaults_of_synonyms(script: Script, files: Collection[int]) -> None:
    """Where a file has several spellings of one key, as verl's own do, let the one that was changed win."""
    synonyms: dict[tuple[int, str], list[Entry]] = defaultdict(list)
    for entry in script.entries:
        if entry.layer in files and entry.name in DEFAULTS:
            synonyms[entry.layer, entry.name].append(entry)
    for (_, name), entries in synonyms.items():
        unchanged = [entry for entry in entries if entry.value in (None, DEFAULTS[name]) or "${" in str(entry.value)]
        if len(unchanged) < len(entries):
            for entry in unchanged:
                script.entries.remove(entry)


def _translate_rollout_pool(script: Script) -> None:
    """verl's engines have devices of their own if `nnodes` is above 0, and by default as many a node as the trainer."""
    nnodes, per_node = script.find("rollout.nnodes"), script.find("rollout.n_gpus_per_node")
    if nnodes and nnodes.value == 0:
        script.ignore("rollout.nnodes")
        if per_node and per_node.layer <= nnodes.layer:
            script.ignore("rollout.n_gpus_per_node")
    elif nnodes and nnodes.written.startswith(PREFIX) and isinstance(script.get("trainer.n_gpus_per_node"), int):
        if nnodes.value != 1 or script.get("trainer.v1.trainer_mode") == "separate_async":
            script.imply(nnodes, {"rollout.n_gpus_per_node": script.get("trainer.n_gpus_per_node")})
    elif not nnodes and per_node and "oc.select:trainer.n_gpus_per_node" in str(per_node.value):  # verl's default.
        script.ignore("rollout.n_gpus_per_node")


def _translate_trainer_mode(script: Script) -> None:
    """verl's asynchronous trainers generate as many steps ahead as they have warm-up batches."""
    threshold = "trainer.v1.sampler.max_off_policy_threshold"
    mode = script.find("trainer.v1.trainer_mode")
    if mode and mode.value not in _TRAINER_MODES:
        suggestion = did_you_mean(str(mode.value), _TRAINER_MODES)
        raise ConfigError(f"{mode} is not one of {', '.join(_TRAINER_MODES)}.{suggestion}")
    if mode and mode.value != "sync" and script.get_flag("trainer.use_v1", True):
        warmup = f"trainer.v1.{mode.value}.num_warmup_batches"
        staleness = math.ceil(script.get_number(warmup, 1))
        script.imply(mode, {"rollout.max_staleness": min(staleness, script.get_number(threshold, staleness))})
        script.remove(mode.name, warmup, threshold)
    warmups = expand("trainer.v1.{colocate_async,separate_async}.num_warmup_batches")
    script.ignore("trainer.v1.trainer_mode", threshold, *warmups)


def _translate_seed(script: Script) -> None:
    """One seed here does the work of verl's two."""
    has_seed = any(entry.name == "trainer.seed" and entry.value is not None for entry in script.entries)
    if not has_seed and script.get("rollout.seed") is not None:
        script.rename("rollout.seed", "trainer.seed")
    script.ignore("rollout.seed")


def _translate_timeout(script: Script) -> None:
    """A limit that suits one collective may be too short for a whole update, so it only ever raises ours."""
    limit = DEFAULTS["trainer.worker_timeout"]
    for name in ("critic.nccl_timeout", "nccl_timeout"):
        timeout = script.get(name) or 0
        if not isinstance(timeout, int | float) or timeout > limit:
            script.rename(name, "trainer.worker_timeout")
        script.ignore(name)


def _ignore_speculation(script: Script) -> None:
    """Multi-token prediction changes only speed if its layers draft for the engine and are not trained."""
    if script.get("model.mtp.enable_rollout") and not script.get("model.mtp.enable_train"):
        script.ignore("model.mtp.enable")


def _check_critic(script: Script) -> None:
    has_critic = script.get("algorithm.adv_estimator") == "gae" and script.get("algorithm.dataflow") == "ppo"
    if not script.get_flag("critic.enable", True) and has_critic:
        raise ConfigError(
            f"{script.find('critic.enable')} leaves algorithm.adv_estimator=gae no values. "
            "Remove it, or choose an estimator that needs no critic, such as grpo."
        )
    script.ignore("critic.enable")


def _check_choices(script: Script) -> None:
    """Name the missing feature where a native key has a value that only verl knows."""
    for name, entry in {entry.name: entry for entry in script.entries}.items():
        if isinstance(entry.value, str) and (unsupported := _UNSUPPORTED_CHOICES.get((name, entry.value))):
            choices = next(spec.choices for other, _, spec in iter_keys(Config()) if other == name)
            raise ConfigError(
                f"{entry} is not one of {', '.join(choices)}. This is not supported: {unsupported.feature}."
                f"{unsupported.advice}"
            )
