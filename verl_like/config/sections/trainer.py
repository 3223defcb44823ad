"""The keys of the run as a whole: its length, devices, logging, validation and checkpoints."""

import re
from dataclasses import dataclass
from typing import Any

from verl_like.config.keys import AUTO, key, section
from verl_like.config.sections.supervised import ValidationSamplesConfig
from verl_like.errors import ConfigError
from verl_like.plugins import find_vendor_platforms

_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


@dataclass
class MonitorConfig:
    """The `trainer.monitor` section: the HTTP server for Prometheus and health probes."""

    port: int | None = key(
        None,
        "Serve /metrics, /healthz and /readyz on this port; 0 takes a free one, and null serves nothing.",
        at_least=0,
        at_most=65535,
    )
    host: str = key("127.0.0.1", "The address that the monitor listens on. The monitor has no authentication.")
    stall_timeout: float = key(1800.0, "The health probes fail after this many seconds with no finished step.", above=0)


@dataclass
class TrainerConfig:
    """The `trainer` section: the run's length, devices, fault tolerance, logging, validation and checkpoints."""

    project_name: str = key("verl_examples", "The project's name, for the default run directory and the loggers.")
    experiment_name: str = key("gsm8k", "The experiment's name, for the default run directory and the loggers.")
    default_local_dir: str = key(
        "checkpoints/${.project_name}/${.experiment_name}",
        "The run directory, which holds the checkpoints, metrics and logs.",
    )
    total_epochs: int | None = key(
        None,
        "Epochs to train; null is what total_training_steps needs, or else 30, or 4 on supervised data.",
        at_least=1,
    )
    total_training_steps: int | None = key(None, "Steps to train; null is as many as total_epochs holds.", at_least=1)
    time_limit: float | int | str | None = key(
        None, "Save and stop within this time of the command's start: seconds, or as in 90m, 12h, 2d or 11:30:00."
    )
    early_stopping_patience: int | None = key(
        None, "End the run after this many validations in a row with no new best score.", at_least=1
    )
    target_score: float | None = key(
        None, "End the run once a validation's trainer.best_metric is at least this, or for a loss at most this."
    )
    critic_warmup: int = key(
        0, "The first step at which the actor is updated. Earlier steps train only the critic.", at_least=0
    )
    seed: int = key(0, "The random seed of the data order and of sampling.", at_least=0)
    launcher: str = key(
        "ray",
        "How workers start: as Ray actors, or with local as one worker inside this process.",
        choices=("ray", "local"),
    )
    device: str = key(
        AUTO,
        "The hardware platform of the workers.",
        choices=(AUTO, "cpu", "cuda", "rocm", "npu", *find_vendor_platforms()),
    )
    nnodes: int = key(1, "The number of nodes in the trainer's pool.", at_least=1)
    n_gpus_per_node: int | str = key(
        AUTO,
        "Ranks on each node of the trainer's pool; auto is one for each GPU, or 1 on a CPU.",
        choices=(AUTO,),
        at_least=1,
    )
    worker_timeout: float = key(3600.0, "Seconds that a worker may take to finish one call.", above=0)
    heartbeat_timeout: float = key(60.0, "Seconds without a heartbeat after which a worker counts as lost.", above=0)
    max_restarts: int = key(3, "The most consecutive retries after a lost worker, engine or batch.", at_least=0)
    retry_backoff: float = key(
        1.0, "Seconds to wait before a failed batch is drawn again. The wait doubles with each retry.", at_least=0
    )
    logger: Any = key(
        ["console"], "The loggers, in addition to metrics.jsonl: any of console, tensorboard, wandb and mlflow."
    )
    log_format: str = key(
        "text", "The console's format; json writes one object on each line.", choices=("text", "json")
    )
    monitor: MonitorConfig = section(MonitorConfig)
    val_before_train: bool = key(True, "Validate before training, as step 0.")
    val_only: bool = key(False, "Validate once, and stop without training.")
    test_freq: int | None = key(
        None,
        "Steps between validations. The last step is validated too; null is only that, and -1 is not even that.",
        at_least=-1,
    )
    best_metric: str | None = key(
        None, "The metric of best_model and of early stopping; null is the mean of val-core, or validation/loss."
    )
    log_val_generations: int = key(
        0, "The number of validation responses to show at the end, from before and after training.", at_least=0
    )
    val_samples: ValidationSamplesConfig = section(ValidationSamplesConfig)
    rollout_data_dir: str | None = key(None, "A directory to write each step's rollouts to.")
    profile_steps: list[int] | None = key(
        None, "Profile these steps, and write a trace of the driver and all workers for each."
    )
    save_freq: int | None = key(
        None, "Steps between checkpoints; null saves every ten minutes, and -1 never saves.", at_least=-1
    )
    max_actor_ckpt_to_keep: int | None = key(
        None, "Keep this many of the latest checkpoints; null keeps all, but only two of the timed ones.", at_least=1
    )
    max_critic_ckpt_to_keep: int | None = key(
        None, "Raises max_actor_ckpt_to_keep if it is larger, since one checkpoint holds every role.", at_least=1
    )
    keep_every: int | None = key(None, "Also keep the checkpoints whose step is a multiple of this.", at_least=1)
    keep_best: bool = key(True, "Write best_model, and keep the checkpoint with the best validation score.")
    final_model: bool = key(True, "At the end, export the actor to final_model, and other roles to final_ROLE.")
    resume_mode: str = key(
        AUTO,
        "Which checkpoint to resume from; auto takes the latest in the run directory.",
        choices=(AUTO, "disable", "resume_path"),
    )
    resume_from_path: str | None = key(None, "A global_step_N directory to resume from.")


def parse_time_limit(limit: float | str | None) -> float | None:
    """Return the value of `trainer.time_limit` in seconds."""
    if limit is None:
        return None
    seconds = 0.0
    if not isinstance(limit, str):
        seconds = limit
    elif clock := re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,4}):([0-5]\d):([0-5]\d)", limit):  # As Slurm writes it.
        days, hours, minutes, rest = map(int, clock.groups("0"))
        seconds = ((days * 24 + hours) * 60 + minutes) * 60 + rest
    elif amount := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhd]?)", limit):
        seconds = float(amount[1]) * _SECONDS_PER_UNIT[amount[2]]
    if not seconds > 0:
        raise ConfigError(f"trainer.time_limit={limit} must be seconds above 0, or look like 90m, 12h, 2d or 11:30:00.")
    return seconds
