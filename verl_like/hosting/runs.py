"""What a run's file may say: its own keys, over the host's."""

from dataclasses import asdict
from fnmatch import fnmatchcase
from pathlib import Path

from verl_like.config import Config, settings
from verl_like.config.keys import leaves
from verl_like.config.load import Origin
from verl_like.config.schema import FrozenConfig, has_lora
from verl_like.errors import ConfigError

RUN_FILE, EVICTED_FILE = "run.yaml", "evicted.txt"

_OF_THE_HOST = (
    *(f"model.{name}" for name in ("path", "revision", "dtype", "override_config", "trust_remote_code")),
    *(f"actor.{name}" for name in asdict(FrozenConfig()) if name != "ppo_max_token_len_per_gpu"),
    *(f"trainer.{name}" for name in ("launcher", "device", "worker_timeout", "heartbeat_timeout")),
    *(f"rollout.{name}" for name in ("name", "python", "max_num_seqs", "gpu_memory_utilization", "free_cache_engine")),
    *(f"rollout.{name}" for name in ("tensor_model_parallel_size", "engine_kwargs.*", "remote.*", "speculation.*")),
    *("*.nnodes", "*.n_gpus_per_node", "host.*"),
)


def run_config(directory: Path, origin: Origin, host: Config) -> Config:
    config = origin.load(directory / RUN_FILE)
    for (name, own, _), (_, shared, _) in zip(leaves(config), leaves(host), strict=True):
        if own != shared and any(fnmatchcase(name, pattern) for pattern in _OF_THE_HOST):
            own, shared = (settings.as_dict(each)[name] for each in (config, host))
            raise ConfigError(f"{name} is the host's, which has {shared}. Remove {name}={own} from {RUN_FILE}.")
    if not has_lora(config.model):
        raise ConfigError("The runs of a host share one base, so each trains an adapter. Set model.lora_rank.")
    if config.eval.after_training:
        raise ConfigError("eval.after_training would start workers of its own. Remove it, and run `verl-like eval`.")
    config.trainer.default_local_dir = str(directory)
    return config
