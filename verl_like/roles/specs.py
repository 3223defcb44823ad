"""From a role's declaration and the config to what its workers need. A run and its `plan` both use this."""

from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from verl_like.config import Config, roles
from verl_like.config.roles import Role
from verl_like.config.sections.model import has_lora
from verl_like.config.sections.training import FrozenRoleConfig, TrainedRoleConfig
from verl_like.errors import ConfigError
from verl_like.models.loading import ModelSource
from verl_like.models.lora.adapter import LoraAdapter
from verl_like.models.lora.peft import resolve_lora_adapter
from verl_like.parallel.dims import ParallelDims
from verl_like.training.engine import TrainEngineSpec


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
    settings = role.custom_settings or attrgetter(role.section)(config)
    if isinstance(settings, FrozenRoleConfig):
        return settings
    # The section of the reward model has no parallelism of its own.
    return FrozenRoleConfig(fsdp_size=config.actor.fsdp_size, param_offload=settings.param_offload)


def is_lora_base(config: Config, role: Role) -> bool:
    """Whether a role needs no weights of its own, since it is the actor's base with the initial adapter."""
    return role.can_use_lora_base and has_lora(config.model)


def is_initial_policy(role: Role) -> bool:
    """Whether a role starts as the actor did, with the adapter of `model.lora_adapter_path` if there is one."""
    is_own_teacher = role.section == "teacher" and not role.path
    return is_own_teacher or role in (roles.reference(), roles.reference(own_weights=True))


def parallel_dims(config: Config, role: Role, world_size: int) -> ParallelDims:
    """How a role is sharded over a pool of this size."""
    return ParallelDims.from_config(role.section, role_settings(config, role), world_size)


def lora_adapter(config: Config, role: Role, source: ModelSource) -> LoraAdapter | None:
    """The LoRA adapter that a role trains, if any."""
    keys = config.model if role == roles.actor(role.head) else getattr(role_settings(config, role), "model", None)
    return resolve_lora_adapter(source, role.head, keys, role.section, config.trainer.seed) if keys else None


def engine_spec(
    config: Config, role: Role, source: ModelSource, *, world_size: int, longest_sequence: int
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
        longest_sequence=longest_sequence,
        parallel=parallel_dims(config, role, world_size),
        freeze_vision_tower=bool(trained and trained.freeze_vision_tower),
        adapter=lora_adapter(config, role, source),
    )
    spec.parallel.check_lora(bool(spec.adapter and spec.adapter.adapts_experts))
    return spec
