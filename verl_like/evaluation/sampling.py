"""A model's scored answers to the prompts of `eval.files`, through the episodes and rewards of training."""

import copy
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from verl_like.checkpoint.export import MODEL
from verl_like.checkpoint.state import find_checkpoint
from verl_like.config import Config
from verl_like.config.files.run_config import FINAL, run_of
from verl_like.config.schema import AlgorithmConfig, FrozenConfig, TeacherConfig
from verl_like.data.rows import Row
from verl_like.errors import ConfigError, UserError
from verl_like.job import Job
from verl_like.roles.specs import model_source
from verl_like.sampling.validation import sample_validation
from verl_like.tracking.metrics import to_jsonable

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Subject:
    name: str
    path: str  # What from_pretrained loads.
    adapter: str | None = None
    is_configured: bool = False  # It is the model as the config has it, and not one that `eval` names.

    @classmethod
    def asked_for(cls, config: Config) -> "Subject":
        if config.eval.checkpoint:
            return cls.of(config.eval.checkpoint, "eval.checkpoint")
        path, adapter = model_source(config).path, config.model.lora_adapter_path
        plain = cls.of(path, "model.path")
        name = f"{plain.name}+{Path(adapter).name}" if adapter else plain.name
        return cls(name, plain.path, adapter, is_configured=plain.path == path)

    @classmethod
    def of(cls, given: str, key: str) -> "Subject":
        """A run stands for its last checkpoint, or its final model if it has none."""
        path = Path(given).expanduser().absolute()
        if not path.exists():
            if given.startswith(("/", ".", "~")) or given.count("/") > 1:
                raise ConfigError(f"{key}={given} does not exist.")
            return cls(given.rpartition("/")[2], given)
        if (path / "config.json").is_file():
            is_in_checkpoint = path.name == MODEL and run_of(path) is not None
            return cls(path.parents[1].name if is_in_checkpoint else path.name, str(path))
        if (path / FINAL).is_dir() and not any(path.glob("global_step_*")):
            return cls(FINAL, str(path / FINAL))
        checkpoint, _ = find_checkpoint(path, key)
        return cls(checkpoint.name, str(checkpoint / "actor" / MODEL))


@dataclass(frozen=True)
class Answered:
    row: Row
    samples: list[dict[str, Any]]
    failures: list[str]  # Of the samples whose scoring failed, why.


def sampling_config(config: Config, subject: Subject | None, directory: Path, rewards: bool = True) -> Config:
    """The same data format, episodes, rewards and engine, with nothing to train.

    With no subject, the model is the config's own.
    """
    config = copy.deepcopy(config)
    data, trainer, settings, sampling = config.data, config.trainer, config.eval, config.rollout.val_kwargs
    if subject and not subject.is_configured:
        config.model.lora_rank, config.model.lora_adapter_path = 0, subject.adapter
        config.actor.megatron.use_dist_checkpointing = False
        if not (config.model.path and subject.path == model_source(config).path):  # Its files hold these already.
            config.model.path, config.model.revision, config.model.override_config = subject.path, None, {}
    if settings.files:
        data.val_files, data.val_max_samples = settings.files, -1
    if not data.val_files and not config.rollout.agent.environments:
        raise ConfigError("eval.files is not set. Give a Parquet, JSON or JSON Lines file of prompts.")
    data.train_files, data.kind, data.response_key = [], "prompts", None
    config.algorithm, config.teacher = AlgorithmConfig(), TeacherConfig()
    config.ref = FrozenConfig(**{name: getattr(config.actor, name) for name in vars(FrozenConfig())})
    config.ref.param_offload, config.reward.required = True, rewards
    sampling.n, sampling.do_sample = settings.n, True
    sampling.temperature = config.rollout.temperature if settings.temperature is None else settings.temperature
    sampling.top_p, sampling.top_k = config.rollout.top_p, config.rollout.top_k
    trainer.default_local_dir, trainer.val_only, trainer.val_samples.enable = str(directory), True, False
    trainer.resume_mode, trainer.resume_from_path = "disable", None
    return config


def answers(config: Config, gives_up: bool = False) -> Iterator[Answered]:
    """`config` comes from `sampling_config`. A prompt's seeds are the same for every model.

    With `gives_up`, it ends once so many samples have failed that `check_failures` is sure to refuse them.
    """
    with Job(config) as job:
        policy = job.actor() if config.model.lora_adapter_path else job.model("policy")
        sampler, prompts, done = job.rollout(policy).sampler, job.val_prompts, 0
        allowed = config.reward.max_failure_share * len(prompts) * config.eval.n
        while (allowed >= 0 or not gives_up) and (
            chunk := prompts[done : done + max(config.data.train_batch_size, 64)]
        ):
            batch, _ = sample_validation(config, sampler, chunk, first_index=done, limit_failures=False)
            names = ("output", "score", "acc", "scored", "truncated", "length", "num_turns")
            for prompt, rows in zip(chunk, batch.rows_by("group"), strict=True):
                samples = [batch["reward_info"][row] | {name: batch[name][row] for name in names} for row in rows]
                for row, sample in zip(rows, samples, strict=True):
                    sample |= {"own_output": own} if (own := batch["own_output"][row]) != sample["output"] else {}
                failures = [failure for row in rows if (failure := batch["failure"][row])]
                allowed -= len(failures)
                yield Answered(prompt.row, to_jsonable(samples), failures)
            done += len(chunk)
            logger.info("%d of %d prompts are answered", done, len(prompts))


def check_failures(answered: list[Answered], config: Config, kept: str) -> None:
    """Over all the prompts, however they were batched. `kept` says where the answers are."""
    failed, total = [each for each in answered if each.failures], sum(len(each.samples) for each in answered)
    if (count := sum(len(each.failures) for each in failed)) > config.reward.max_failure_share * total:
        raise UserError(
            f"{failed[0].failures[0]}\nScoring failed on {count} of {total} samples; that was the first, for "
            f"{failed[0].row.location}. Mend it, or raise reward.max_failure_share. {kept}"
        )
