"""Translates verl's choice of a training engine, and the keys of its engines that are not plain renames."""

import logging
import math

from verl_like.config.verl_keys.patterns import ROLES, expand
from verl_like.config.verl_keys.renamed import STRATEGIES
from verl_like.config.verl_keys.script import Entry, Script
from verl_like.errors import ConfigError, did_you_mean

logger = logging.getLogger(__name__)

_ENGINES = ("fsdp", "fsdp2", "megatron", *STRATEGIES)
# verl gives these engines another default schedule than FSDP's, which is constant.
_DEFAULT_DECAYS = {"veomni": "cosine", "torchtitan": "linear"}


def translate_engine(script: Script) -> None:
    """Turn Hydra's config groups into strategies. As in verl, a `strategy` key of the same source overrides them."""
    for entry in list(script.entries):
        role, _, leaf = entry.name.rpartition(".")
        if entry.name in ("model_engine", "actor.engine") or (role in ROLES and leaf == "model_engine"):
            if entry.value is not None:
                _choose_engine(script, entry, role or "actor", str(entry.value).lower())
            script.entries.remove(entry)
        elif entry.name in ROLES and str(entry.value).endswith(f"_{entry.name}"):  # actor@...=megatron_actor
            _choose_engine(script, entry, entry.name, entry.value.rpartition("_")[0])
            script.entries.remove(entry)
        elif entry.written == "optim" and entry.value in _ENGINES:
            script.entries.remove(entry)


def _choose_engine(script: Script, entry: Entry, role: str, engine: str) -> None:
    if engine not in _ENGINES:
        raise ConfigError(f"{entry} is not one of {', '.join(_ENGINES)}.{did_you_mean(engine, _ENGINES)}")
    key = f"{role}.strategy"
    if not any(other.name == key and other.layer == entry.layer and other.is_users for other in script.entries):
        script.add(entry, {key: STRATEGIES.get(engine, engine)})
    schedule = f"{role}.optim.lr_scheduler_type"
    if engine in _DEFAULT_DECAYS and role != "ref" and not script.find(schedule):
        logger.warning(
            "%s runs on FSDP, whose learning rate is constant by default. verl's would have a %s decay: "
            "%s=%s gives that.",
            entry,
            _DEFAULT_DECAYS[engine],
            schedule,
            _DEFAULT_DECAYS[engine],
        )


def translate_torchtitan_mesh(script: Script) -> None:
    """Give FSDP the ranks that hold one replica in torchtitan. FSDP has no TP or PP, so it shards over those too."""
    for section in expand("TORCHTITAN"):
        role = section.partition(".")[0]
        shard, replicate = f"{section}.data_parallel_shard_size", f"{section}.data_parallel_replicate_size"
        model_parallel = [f"{section}.tensor_parallel_size", f"{section}.pipeline_parallel_size"]
        cp_name = f"{role}.context_parallel_size"
        cp = _get_size(script, cp_name, _get_size(script, "actor.context_parallel_size"))
        if cause := script.find(shard) or script.find(replicate):
            dp_shard, dp_replicate = _get_size(script, shard, -1), _get_size(script, replicate)
            world_size = _get_size(script, "trainer.n_gpus_per_node", 0) * _get_size(script, "trainer.nnodes")
            # Both at 1 are verl's defaults, which say nothing of a larger world.
            if dp_shard * dp_replicate > 1:
                size = dp_shard * cp * math.prod(_get_size(script, name) for name in model_parallel)
                script.add(cause, {f"{role}.fsdp_size": size})
            elif world_size >= dp_replicate > 1:
                script.add(cause, {f"{role}.fsdp_size": world_size // dp_replicate})
        if cp > 1 and (entry := script.find(cp_name)) and entry.spelling.startswith(f"{role}.torchtitan."):
            script.imply(entry, {f"{role}.context_parallel_mode": "ring"})
        script.ignore(*model_parallel)
        script.remove(shard, replicate, f"{section}.data_parallel_size")


def _get_size(script: Script, name: str, default: int = 1) -> int:
    """Return a parallel size, or `default` if it is unset, `auto` or an interpolation."""
    size = script.get(name)
    return size if isinstance(size, int) else default


def translate_schedules(script: Script) -> None:
    """Turn a final learning rate into a ratio, and ignore the shape of a decay that is not there."""
    for role in ("actor", "critic"):
        optim = f"{role}.optim"
        final_rates = (f"{optim}.min_lr", f"{optim}.lr_min")
        schedule = script.find(f"{optim}.lr_scheduler_type")
        if schedule and schedule.written.endswith(".decay_type") and script.get(f"{optim}.min_lr_ratio") == 1:
            schedule.value = "constant"  # torchtitan has no other way to say it.
        if script.get(f"{optim}.lr_scheduler_type") == "constant":
            script.ignore(*final_rates, *expand(optim + ".{lr_decay_steps,lr_decay_ratio,num_cycles}"))
        for name in final_rates:
            if (entry := script.find(name)) and script.get_number(name) and (lr := script.get_number(f"{optim}.lr")):
                script.add(entry, {f"{optim}.min_lr_ratio": entry.value / lr})
        script.remove(*final_rates)
