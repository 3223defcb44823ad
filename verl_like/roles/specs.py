"""From a role's declaration and the config to what its workers need. A run and its `plan` both use this."""

import zlib
from collections.abc import Iterable
from dataclasses import fields, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

from verl_like.config import Config, roles
from verl_like.config.keys import AUTO
from verl_like.config.role_overrides import apply_overrides, role_overrides
from verl_like.config.roles import Role
from verl_like.config.schema import uses_rollout
from verl_like.config.sections.model import LoraSettings, has_lora
from verl_like.config.sections.training import ActorConfig, FrozenRoleConfig, TrainedRoleConfig
from verl_like.errors import ConfigError
from verl_like.models.loading import ModelSource
from verl_like.models.lora.adapter import LoraAdapter
from verl_like.models.lora.peft import resolve_lora_adapter
from verl_like.parallel.dims import ParallelDims
from verl_like.rollout.engine import REMOTE
from verl_like.rollout.traits import BUILTIN_ENGINE
from verl_like.training.engine import TrainEngineSpec

_NO_DIST_CHECKPOINT = {"megatron.dist_checkpointing_path": None}


def model_source(config: Config, path: str | None = None, key: str = "model.path") -> ModelSource:
    """The model at `path`, or else at `model.path`. `key` is what its errors blame."""
    settings = config.model
    if not path:
        path, key = settings.path, "model.path"
    if not path:
        raise ConfigError("model.path is not set. Give a model's name on the Hub, or a directory.")
    local = Path(path).expanduser()
    # Absolute, since a worker on another node has another working directory.
    location = str(local.absolute()) if local.exists() else path
    overrides = settings.override_config if key == "model.path" else {}
    revision = settings.revision if path == settings.path else None
    return ModelSource(location, key, settings.trust_remote_code, overrides, revision=revision)


def role_source(config: Config, role: Role) -> ModelSource:
    """The model from which a role starts."""
    source = model_source(config, role.path, role.path_key)
    return replace(source, output=config.reward.reward_model.output) if role.head == "score" else source


def role_settings(config: Config, role: Role) -> FrozenRoleConfig:
    """A role's backend, parallelism and offloading, and if it is trained its optimizer."""
    settings, overrides = _base_settings(config, role), _overrides(config, role)
    if isinstance(settings, ActorConfig) and _has_other_base(config, role):  # That checkpoint holds the actor's model.
        overrides = _NO_DIST_CHECKPOINT | overrides
    return apply_overrides(settings, overrides) if overrides else settings


def is_trained(config: Config, role: Role) -> bool:
    """Whether a role has an optimizer."""
    return isinstance(_base_settings(config, role), TrainedRoleConfig)


def settings_key(config: Config, role: Role) -> str:
    """The section in which a user changes a role's settings, for messages."""
    return f"roles.{role.name}" if _overrides(config, role) else role.section


def _overrides(config: Config, role: Role) -> dict[str, Any]:
    return role_overrides(config, role.name) if role.is_custom else {}


def _base_settings(config: Config, role: Role) -> FrozenRoleConfig:
    if role.initial_of and role.section != "ref":  # It is sharded as its policy is, whose pool and model it has.
        policy = role_settings(config, role.initial_of)
        shared = {entry.name: getattr(policy, entry.name) for entry in fields(FrozenRoleConfig)}
        return replace(FrozenRoleConfig(**shared), param_offload=config.ref.param_offload)
    settings = role.custom_settings or attrgetter(role.section)(config)
    if not isinstance(settings, FrozenRoleConfig):  # The section of the reward model has no parallelism of its own.
        return FrozenRoleConfig(
            fsdp_size=config.actor.fsdp_size,
            param_offload=settings.param_offload,
            use_torch_compile=config.actor.use_torch_compile,
        )
    if role.initial_of and _has_other_base(config, role):
        return apply_overrides(settings, _NO_DIST_CHECKPOINT)
    return settings


def _has_other_base(config: Config, role: Role) -> bool:
    return bool(role.path) and model_source(config, role.path).path != model_source(config).path


def lora_settings(config: Config, role: Role) -> LoraSettings:
    """A role's LoRA keys: those of the section that it is trained with, under its own from `roles.NAME.model`."""
    is_actors = role.follows_actor_lora or role == roles.actor(role.head)
    section = config.model if is_actors else getattr(_base_settings(config, role), "model", LoraSettings())
    names, overrides = vars(LoraSettings()), _overrides(config, role)
    keys = {name: getattr(section, name) for name in names}
    # A stored adapter fits one base, and its settings would replace the role's own rank.
    if "model.lora_rank" in overrides or (role.follows_actor_lora and _has_other_base(config, role)):
        keys["lora_adapter_path"] = None
    return LoraSettings(**{name: overrides.get(f"model.{name}", value) for name, value in keys.items()})


def initial_policy_of(role: Role) -> Role | None:
    """The policy whose starting point a role is, with that policy's `lora_adapter_path` if it has one."""
    is_own_teacher = role.section == "teacher" and not role.path
    is_reference = role in (roles.reference(), roles.reference(own_weights=True))
    return roles.actor() if is_own_teacher or is_reference else role.initial_of


def is_lora_base(config: Config, role: Role) -> bool:
    """Whether a role needs no weights of its own, since it is its policy's base with the initial adapter."""
    policy = initial_policy_of(role)
    return role.can_use_lora_base and policy is not None and has_lora(lora_settings(config, policy))


def weights_owner(config: Config, role: Role) -> Role:
    """The role whose workers hold this role's weights: itself, unless it is a policy's LoRA base."""
    policy = initial_policy_of(role)
    return policy if policy and is_lora_base(config, role) else role


def parallel_dims(config: Config, role: Role, world_size: int) -> ParallelDims:
    """How a role is sharded over a pool of this size."""
    return ParallelDims.from_config(settings_key(config, role), role_settings(config, role), world_size)


def lora_adapter(config: Config, role: Role, source: ModelSource, screens_targets: bool = True) -> LoraAdapter | None:
    """The LoRA adapter that a role trains, if any. A role that a dataflow names draws its own initial weights."""
    seed = config.trainer.seed
    if role.is_custom:
        seed = zlib.crc32(f"{seed} {role.name}".encode())
    keys, section = lora_settings(config, role), settings_key(config, role)
    return resolve_lora_adapter(source, role.head, keys, section, seed, screens_targets=screens_targets)


def holds_same_base(spec: TrainEngineSpec, colocated: Iterable[TrainEngineSpec]) -> bool:
    """Whether a LoRA model's frozen weights are already on its pool, as those of one of the `colocated` models."""

    def describe_base(each: TrainEngineSpec) -> object:
        source, dims = each.source, each.parallel
        if not each.adapter or dims.param_offload:
            return None
        return source.path, source.overrides, each.head, each.adapter.base_quantization, dims.dp_shard, dims.ep

    return describe_base(spec) is not None and describe_base(spec) in map(describe_base, colocated)


def engine_spec(
    config: Config,
    role: Role,
    source: ModelSource,
    *,
    world_size: int,
    longest_sequence: int,
    screens_lora_targets: bool = True,
) -> TrainEngineSpec:
    """What a role's TrainEngine is built from."""
    settings = role_settings(config, role)
    trained = settings if isinstance(settings, TrainedRoleConfig) else None
    spec = TrainEngineSpec(
        source=source,
        head=role.head,
        optim=trained.optim if trained else None,
        dtype=config.model.dtype,
        gradient_checkpointing=config.model.enable_gradient_checkpointing,
        use_torch_compile=settings.use_torch_compile,
        longest_sequence=longest_sequence,
        parallel=parallel_dims(config, role, world_size),
        freeze_vision_tower=bool(trained and trained.freeze_vision_tower),
        adapter=lora_adapter(config, role, source, screens_lora_targets),
        has_remote_reader=role.head == "lm" and _generates_in_other_process(config),
        routed_experts=_use_of_routed_experts(config, role),
    )
    spec.parallel.check_lora(bool(spec.adapter and spec.adapter.adapts_experts))
    return spec


def _generates_in_other_process(config: Config) -> bool:
    rollout = config.rollout
    return (
        uses_rollout(config)
        and rollout.name != REMOTE
        and bool(rollout.n_gpus_per_node or rollout.python or rollout.name not in (AUTO, BUILTIN_ENGINE))
    )


def _use_of_routed_experts(config: Config, role: Role) -> Literal["ignore", "compare", "replay"]:
    if role != roles.actor() or not uses_rollout(config):
        return "ignore"
    if config.actor.router_replay.mode == "R3":
        return "replay"
    return "compare" if config.rollout.enable_rollout_routing_replay else "ignore"
