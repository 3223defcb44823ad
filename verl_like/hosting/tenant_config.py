"""A tenant's config: the keys in its run.yaml, applied over the host's."""

from dataclasses import asdict
from fnmatch import fnmatchcase
from pathlib import Path

from verl_like.config import Config, settings
from verl_like.config.files.relocation import restore_missing_code
from verl_like.config.keys import iter_keys
from verl_like.config.load import ConfigLoader
from verl_like.config.role_overrides import role_overrides
from verl_like.config.sections.model import has_lora
from verl_like.config.sections.training import FrozenRoleConfig
from verl_like.errors import ConfigError

RUN_FILE = "run.yaml"

# The keys of what all tenants share (the base model, the workers and the engines), as fnmatch patterns.
_HOST_ONLY_KEYS = (
    *(f"model.{name}" for name in ("path", "revision", "dtype", "override_config", "trust_remote_code")),
    *("model.quantization", "rollout.quantization"),
    *(f"actor.{name}" for name in asdict(FrozenRoleConfig()) if name != "ppo_max_token_len_per_gpu"),
    *(f"trainer.{name}" for name in ("launcher", "device", "worker_timeout", "heartbeat_timeout")),
    *(f"rollout.{name}" for name in ("name", "python", "max_num_seqs", "gpu_memory_utilization", "free_cache_engine")),
    *(f"rollout.{name}" for name in ("tensor_model_parallel_size", "engine_kwargs.*", "remote.*", "speculation.*")),
    *("*.nnodes", "*.n_gpus_per_node", "host.*"),
)


def load_tenant_config(directory: Path, loader: ConfigLoader, host_config: Config) -> Config:
    """Load the config of the run in `directory`, and refuse what a tenant may not set.

    `loader` is the host's command line and config file, and `host_config` is what those load to alone.
    """
    config = loader.load(directory / RUN_FILE)
    for (name, tenant_value, _), (_, host_value, _) in zip(iter_keys(config), iter_keys(host_config), strict=True):
        if tenant_value != host_value and any(fnmatchcase(name, pattern) for pattern in _HOST_ONLY_KEYS):
            # The message shows the values as they were written, so that none from the environment appears in it.
            raise ConfigError(
                f"{name} is the host's, which has {settings.as_dict(host_config)[name]}. "
                f"Remove {name}={settings.as_dict(config)[name]} from {RUN_FILE}."
            )
    for role in config.roles:
        if role_overrides(config, role).get("n_gpus_per_node"):
            raise ConfigError(f"The runs of a host share its workers. Remove roles.{role}.n_gpus_per_node.")
    if not has_lora(config.model):
        raise ConfigError("The runs of a host share one base, so each trains an adapter. Set model.lora_rank.")
    if config.eval.after_training:
        raise ConfigError("eval.after_training would start workers of its own. Remove it, and run `verl-like eval`.")
    config.trainer.default_local_dir = str(directory)
    return restore_missing_code(config)
