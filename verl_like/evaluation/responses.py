"""Samples and scores a model's responses to the prompts of `eval.files`, with the agents and rewards of training."""

import copy
import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from verl_like.batch import Batch
from verl_like.checkpoint.model_resolver import ModelResolver
from verl_like.checkpoint.run_directory import read_base_commit
from verl_like.config import Config
from verl_like.config.files.run_config import find_run_directory
from verl_like.config.sections.algorithm import AlgorithmConfig
from verl_like.config.sections.distillation import TeacherConfig
from verl_like.config.sections.model import ModelConfig
from verl_like.config.sections.training import FrozenRoleConfig
from verl_like.data.prompts import Prompt
from verl_like.data.rows import Row
from verl_like.errors import ConfigError, UserError
from verl_like.evaluation.eval_model import EvalModel
from verl_like.evaluation.files import has_supervised_examples, prefer_test_split
from verl_like.job import Job
from verl_like.rewards.function import Reward
from verl_like.roles.specs import model_source
from verl_like.sampling.inputs import read_inputs
from verl_like.sampling.scoring import RewardManager
from verl_like.sampling.validation import sample_validation
from verl_like.tracking.metrics import to_jsonable

logger = logging.getLogger(__name__)

UNSCORED = "unscored"  # The key that marks a sample to which no reward applies.
_MIN_PROMPTS_PER_BATCH = 64
_SAMPLE_COLUMNS = ("output", "score", "acc", "scored", "truncated", "length", "num_turns")
# Every key of a sample that is not one of the reward's own.
SAMPLE_FIELDS = frozenset({*_SAMPLE_COLUMNS, UNSCORED, "failure", "own_output"})


@dataclass(frozen=True, kw_only=True)
class PromptResult:
    """One prompt's `eval.n` scored responses."""

    row: Row
    samples: list[dict[str, Any]]  # Each response's text, score and length, as they are written to JSON.
    failures: list[str]  # The reason for each sample whose scoring failed.


def build_eval_config(config: Config, model: EvalModel | None, directory: Path, require_rewards: bool = True) -> Config:
    """Build the config of a validation-only job, with the same data format, agents, rewards and engine.

    `directory` is that job's run directory. With `model=None` it samples from the config's own model, with no
    constraint.
    """
    config = copy.deepcopy(config)
    data, trainer = config.data, config.trainer
    if model and model.endpoint:
        config.model = ModelConfig(dtype=config.model.dtype, trust_remote_code=config.model.trust_remote_code)
    elif model and not model.is_configured:
        _replace_model(config, model)
    elif model and config.model.path and model_source(config).path != (model.merged_adapter or model.path):
        # It names a run, which may save another checkpoint before this one is loaded.
        config.model.path = model.merged_adapter or model.path
        config.actor.megatron.use_dist_checkpointing = False

    if config.eval.files:
        data.val_files = list(map(prefer_test_split, config.eval.files))
        data.val_max_samples = -1
    if not data.val_files and not config.rollout.agent.environments:
        raise ConfigError("eval.files is not set. Give a Parquet, JSON or JSON Lines file of prompts.")
    data.train_files = []
    trainer.val_samples.score = require_rewards and has_supervised_examples(data)
    if not trainer.val_samples.score:
        data.kind = "prompts"
        data.response_key = None

    config.algorithm = AlgorithmConfig()
    config.teacher = TeacherConfig()
    # The policy is loaded as a frozen model, which takes the settings of `ref`. It gets the actor's parallel layout.
    config.ref = FrozenRoleConfig(**{name: getattr(config.actor, name) for name in vars(FrozenRoleConfig())})
    config.ref.param_offload = True
    config.reward.required = require_rewards

    sampling = config.rollout.val_kwargs
    sampling.n = config.eval.n
    sampling.do_sample = True
    sampling.temperature = config.rollout.temperature if config.eval.temperature is None else config.eval.temperature
    sampling.top_p = config.rollout.top_p
    sampling.top_k = config.rollout.top_k
    sampling.min_p = config.rollout.min_p
    sampling.json_schema = sampling.regex = sampling.choice = None
    if model and model.constraint:
        setattr(sampling, model.constraint.kind, model.constraint.value)

    trainer.default_local_dir = str(directory)
    trainer.val_only = True
    trainer.val_samples.enable = False
    trainer.resume_mode = "disable"
    trainer.resume_from_path = None
    return config


def _replace_model(config: Config, model: EvalModel) -> None:
    """Point the config at another model, and drop the settings that described the old one."""
    config.model.lora_rank = 0
    config.model.lora_adapter_path = None
    config.actor.megatron.use_dist_checkpointing = False
    is_base_model = config.model.path and model.path == model_source(config).path
    if not is_base_model:
        config.model.override_config = {}  # A saved model's files already reflect it.
    if model.merged_adapter:
        config.model.path, config.model.revision = model.merged_adapter, model.merged_adapter_revision
    elif not is_base_model:
        config.model.path, config.model.revision = model.path, model.revision
    elif config.eval.checkpoint and (run := find_run_directory(Path(config.eval.checkpoint).expanduser().absolute())):
        config.model.revision = read_base_commit(run, model.path) or config.model.revision  # The Hub's may have moved.


def sample_responses(
    eval_config: Config, reward: Reward | None = None, fail_fast: bool = False, model_key: str = "model.path"
) -> Iterator[PromptResult]:
    """Yield each prompt's scored responses. A prompt's seeds are the same for every model.

    `eval_config` comes from `build_eval_config`. With `fail_fast`, sampling ends once so many samples have failed that
    `check_failures` is sure to raise. `reward` takes the place of the config's reward functions. `model_key` is the
    key that named the model, for errors.
    """
    with _resolve_models(eval_config, reward, model_key) as resolved, Job(resolved, reward=reward) as job:
        policy = job.actor() if eval_config.model.lora_adapter_path else job.model("policy")
        episode_runner = job.rollout(policy).episode_runner

        def sample(prompts: Sequence[Prompt], first_index: int) -> Batch:
            return sample_validation(
                eval_config, episode_runner, prompts, first_index=first_index, limit_failures=False
            )[0]

        yield from sample_in_batches(eval_config, job.scored_val_prompts, episode_runner.rewards, sample, fail_fast)


@contextmanager
def _resolve_models(eval_config: Config, reward: Reward | None, model_key: str) -> Iterator[Config]:
    """Yield the config with its models resolved. An adapter that is given as a model is merged for that long."""
    # In the job's directory, since workers on other nodes can read that, and the temporary directory may be small.
    scratch = Path(eval_config.trainer.default_local_dir).expanduser().absolute() / f".merged-{uuid4().hex}"
    try:
        resolver = ModelResolver.for_evaluation(eval_config, scratch, model_key)
        resolver.start_merging(partial(read_inputs, reward=reward))
        yield resolver.config
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def sample_in_batches(
    eval_config: Config,
    prompts: Sequence[Prompt],
    rewards: RewardManager,
    sample: Callable[[Sequence[Prompt], int], Batch],
    fail_fast: bool,
) -> Iterator[PromptResult]:
    """Yield each prompt's results. `sample` gets a batch of prompts and the first one's index, and scores them."""
    last_step = eval_config.trainer.total_training_steps or 1
    rewards.set_step(last_step + 1, last_step, epoch=eval_config.trainer.total_epochs or 0)
    batch_size = max(eval_config.data.train_batch_size, _MIN_PROMPTS_PER_BATCH)
    max_failures = eval_config.reward.max_failure_share * len(prompts) * eval_config.eval.n
    num_failures = 0
    for start in range(0, len(prompts), batch_size):
        chunk = prompts[start : start + batch_size]
        batch = sample(chunk, start)
        for prompt, indices in zip(chunk, batch.rows_by("group"), strict=True):
            samples = [_extract_sample(batch, index) for index in indices]
            failures = [failure for index in indices if (failure := batch["failure"][index])]
            num_failures += len(failures)
            yield PromptResult(row=prompt.row, samples=to_jsonable(samples), failures=failures)
        logger.info("Sampled responses to %d of %d prompts", start + len(chunk), len(prompts))
        if fail_fast and num_failures > max_failures:
            return


def _extract_sample(batch: Batch, index: int) -> dict[str, Any]:
    """Return one response's columns, with whatever else its reward function reported."""
    columns = {name: batch[name][index] for name in _SAMPLE_COLUMNS}
    if "reply_length" in batch:  # A hosted model's, by the endpoint's count.
        columns["length"] = batch["reply_length"][index]
    clashes = SAMPLE_FIELDS - {"acc"}  # The function's own `acc` is that column.
    sample = {f"reward/{key}" if key in clashes else key: value for key, value in batch["reward_info"][index].items()}
    sample |= columns
    if failure := batch["failure"][index]:
        sample["failure"] = failure
    elif not batch["scored"][index]:
        sample[UNSCORED] = True
    if (own_output := batch["own_output"][index]) != sample["output"]:  # The policy's text, without tools' results.
        sample["own_output"] = own_output
    return sample


def check_failures(results: list[PromptResult], config: Config, samples_file: Path) -> None:
    """Raise if scoring failed on more than `reward.max_failure_share` of all samples, however they were batched."""
    failed = [result for result in results if result.failures]
    num_failures = sum(len(result.failures) for result in failed)
    num_samples = sum(len(result.samples) for result in results)
    if num_failures > config.reward.max_failure_share * num_samples:
        raise UserError(
            f"{failed[0].failures[0]}\nScoring failed on {num_failures} of {num_samples} samples; that was the first, "
            f"for {failed[0].row.location}. Fix it, or raise reward.max_failure_share. "
            f"{samples_file} has the responses."
        )
