"""Everything that a run reads and checks before any model loads, cheapest first: rewards, agents, data, tokenizer."""

import logging
import math
import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from verl_like.agents.registry import AgentRegistry
from verl_like.chat.constraints import Constraint
from verl_like.chat.images import ImageStore
from verl_like.chat.template import ChatTemplate, mark_reads_plain_text
from verl_like.config import Config, roles
from verl_like.config.algorithms import builtin_algorithm, trains_reward_model
from verl_like.config.schema import max_rollout_length, scores_samples
from verl_like.config.sections.agents import SINGLE_TURN
from verl_like.config.sections.data import get_task_weights, is_reasoning_gym, is_supervised
from verl_like.data.dataset import PromptDataset
from verl_like.data.location import RowLocation
from verl_like.data.overlap import Overlap, count_overlap
from verl_like.data.prompts import Prompt, PromptEncoder
from verl_like.data.row_table import RowTable
from verl_like.data.rows import Row
from verl_like.data.sources import open_training_data
from verl_like.data.supervised import DemonstrationEncoder, SupervisedEncoder
from verl_like.errors import ConfigError, DataError
from verl_like.models.loading import ModelSource
from verl_like.models.reward_output import build_logits_to_reward
from verl_like.models.vision.processor import ImageProcessor, ImageSettings, has_vision
from verl_like.rewards.function import Reward
from verl_like.rewards.mix import RewardMix
from verl_like.roles.specs import model_source, role_source
from verl_like.sampling.constraint import read_val_constraint
from verl_like.sampling.input_rows import build_scored_prompts, read_splits
from verl_like.sampling.prompt_order import PromptOrder

logger = logging.getLogger(__name__)

_DEFAULT_RL_EPOCHS, _DEFAULT_SUPERVISED_EPOCHS = 30, 4
MAX_CACHED_ROWS = 50_000  # With more, their tokens are not kept in memory.
_SUPERVISED_ROW_WEIGHT = 5  # A row with its response counts as so many towards that limit.


@dataclass(frozen=True, kw_only=True)
class DataFingerprint:
    """The size and checksums of a run's data, by which a resume tells whether it has changed."""

    num_train_rows: int  # In the files, before long ones are dropped.
    train_questions_checksum: int
    train_rows_checksum: int
    val_rows_checksum: int
    commits: dict[str, str]  # Of each dataset that was read from the Hub, by its name.


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """A run's checked data, tokenizer, rewards, agents and length limits."""

    rewards: RewardMix
    agents: AgentRegistry
    source: ModelSource  # The actor's.
    template: ChatTemplate
    processor: ImageProcessor | None
    image_store: ImageStore
    stop_ids: frozenset[int]
    vocab_size: int | None  # The rows of the actor's embedding, if its config says.
    order: PromptOrder  # Of the training prompts.
    val_prompts: list[Prompt]
    scored_val_prompts: list[Prompt]  # On supervised data: those that are also sampled and scored, as plain prompts.
    val_constraint: Constraint | None  # What validation's responses must fit.
    overlap: Overlap | None  # None unless the run has both training and validation rows.
    total_steps: int
    longest_prompt: int
    longest_sequence: int
    num_identical_pairs: int  # Of the training rows that were dropped.
    fingerprint: DataFingerprint
    unscorable_row: RowLocation | None  # The first, where a dataflow of the user's may score the data itself.
    reread: Callable[[Config], "Inputs"]  # Reads them again under another config, with the program's same arguments.

    @property
    def tokenizer(self) -> Any:
        """The actor's tokenizer."""
        return self.template.tokenizer

    def check_is_scorable(self) -> None:
        """Refuse to sample training data that has a row for which the run has no reward."""
        if self.unscorable_row:
            raise DataError(
                f"{self.unscorable_row}: reward_model.ground_truth is missing, and the dataflow samples the data with "
                "the run's rewards. Give it one, or set data.answer_key or a reward function. If the dataflow assigns "
                "the scores itself, set reward.required=false."
            )

    def align_with_actor(self, source: ModelSource) -> ModelSource:
        """Check that another model can read the actor's token ids and images, and give it the image settings."""
        if source.path != self.source.path:
            if source.tokenizer().get_vocab() != self.tokenizer.get_vocab():
                raise ConfigError(
                    f"{source.key}={source.path} has another vocabulary than model.path. They must share one."
                )
            if self.processor and not has_vision(source.config()):
                raise ConfigError(f"{source.key}={source.path} reads no images, and model.path does.")
        return replace(source, images=self.source.images)


def read_inputs(
    config: Config, cache_tokens: bool = False, *, reward: Reward | None = None, has_custom_dataflow: bool = False
) -> Inputs:
    """Read, check and tokenize the run's inputs. With `cache_tokens`, every prompt's tokens stay in memory.

    `reward` and `has_custom_dataflow` are what a program passes beside the config.
    """
    data, trainer = config.data, config.trainer
    makes_own_prompts = has_custom_dataflow or not builtin_algorithm(config)
    source = model_source(config)
    rewards, agents = RewardMix(config.reward, reward), AgentRegistry(config.rollout)
    train_files, val_files = open_training_data(data)
    train_sources = [*train_files, *agents.tasks("train")]
    if not (train_sources or trainer.val_only or (makes_own_prompts and trainer.total_training_steps)):
        remedy = " A dataflow that needs no data takes trainer.total_training_steps." if makes_own_prompts else ""
        raise ConfigError(
            f"data.train_files is not set. Give a file, a folder, hf:OWNER/NAME or reasoning_gym:TASK.{remedy}"
        )
    train_rows, val_rows, unscorable_row = read_splits(
        config, train_sources, val_files, rewards, agents, makes_own_prompts=makes_own_prompts
    )

    image_store = ImageStore(Path(trainer.default_local_dir, "images_in_use").expanduser().absolute())
    image_sizes = train_rows.image_sizes | val_rows.image_sizes
    may_get_images = bool(agents.used - {SINGLE_TURN})  # A tool's reply may hold one.
    if has_vision(source.config()) and (may_get_images or image_sizes):
        source = replace(source, images=ImageSettings(image_store.directory, data.mm_processor_kwargs))
    tokenizer, processor = source.tokenizer(config.model.custom_chat_template), source.image_processor()
    if processor:
        processor.prepare_expansions(image_sizes)
    if processor and processor.chat_template and not config.model.custom_chat_template:
        tokenizer.chat_template = processor.chat_template
    template = ChatTemplate(
        tokenizer,
        data.apply_chat_template_kwargs,
        processor,
        eos_ids=source.stop_ids(tokenizer),
        name=_name_template(config),
        skip_special_tokens=config.reward.skip_special_tokens,
    )
    vocab_size = getattr(source.config().get_text_config(), "vocab_size", None)
    encoder = _build_encoder(config, template, agents, vocab_size)
    if not is_supervised(data):
        agents.check_template(template)
    if trains_reward_model(config):
        _prepare_reward_model(source, tokenizer, train_rows)

    validation = PromptDataset(val_rows, encoder)
    weight = _SUPERVISED_ROW_WEIGHT if is_supervised(data) else 1
    cache_tokens = cache_tokens or len(train_rows) * weight <= MAX_CACHED_ROWS
    training = PromptDataset(train_rows, encoder, None if cache_tokens else _safe_prompt_length(config, source))
    longest_prompt, longest_sequence = _longest_lengths(config, training, validation, agents.writes_own_prompts)
    if train_sources:
        _check_fills_a_batch(config, training, len(train_rows))
    if val_rows and not len(validation):
        flaw = "is too long, or has identical sides" if validation.num_identical else "is too long"
        raise DataError(f"Every row of {', '.join(data.val_files)} {flaw}. Raise {encoder.limit_description}.")
    val_prompts = list(validation)
    if 0 < data.val_max_samples < len(val_prompts):
        val_prompts = random.Random(trainer.seed).sample(val_prompts, data.val_max_samples)
    scores_examples = is_supervised(data) and scores_samples(config)
    scored_val_prompts = build_scored_prompts(config, val_prompts, rewards, agents) if scores_examples else []
    overlap = None
    if val_prompts and len(training):
        overlap = Overlap(count_overlap((prompt.row for prompt in val_prompts), training.rows()), len(val_prompts))

    order, total_steps = _build_order(config, training, agents)
    eos_ids = () if config.rollout.ignore_eos else template.stop_ids
    longest_example = max(training.longest_sequence, validation.longest_sequence)
    is_example_longest = is_supervised(data) and not (scores_examples and longest_sequence > longest_example)
    _check_positions(source, longest_sequence, "data.max_length" if is_example_longest else "data.max_response_length")
    if makes_own_prompts:
        longest_prompt = max(longest_prompt, _safe_prompt_length(config, source))
        longest_sequence = max(longest_sequence, _longest_generated(config, source, longest_prompt))
    inputs = Inputs(
        rewards=rewards,
        agents=agents,
        source=source,
        template=template,
        processor=processor,
        image_store=image_store,
        stop_ids=frozenset({*config.rollout.stop_token_ids, *eos_ids}),
        vocab_size=vocab_size,
        order=order,
        val_prompts=val_prompts,
        scored_val_prompts=scored_val_prompts,
        val_constraint=read_val_constraint(config, template, agents, val_prompts),
        overlap=overlap,
        total_steps=total_steps,
        longest_prompt=longest_prompt,
        longest_sequence=max(longest_sequence, 3),
        num_identical_pairs=training.num_identical,
        fingerprint=DataFingerprint(
            num_train_rows=len(train_rows),
            train_questions_checksum=train_rows.questions_checksum,
            train_rows_checksum=train_rows.rows_checksum,
            val_rows_checksum=val_rows.rows_checksum,
            commits={each.name: each.commit for each in (*train_files, *val_files) if each.commit},
        ),
        unscorable_row=unscorable_row,
        reread=partial(read_inputs, cache_tokens=cache_tokens, reward=reward, has_custom_dataflow=has_custom_dataflow),
    )
    _check_other_models(config, inputs)
    return inputs


def _name_template(config: Config) -> str:
    custom = config.model.custom_chat_template
    if not custom:
        return f"the chat template of {config.model.path}"
    return "the chat template in model.custom_chat_template" if "{" in custom else f"the chat template {custom}"


def _build_encoder(
    config: Config, template: ChatTemplate, agents: AgentRegistry, vocab_size: int | None
) -> PromptEncoder:
    if config.data.kind == "prompts":
        return PromptEncoder(template, config.data, agents.get_tool_schemas, vocab_size=vocab_size)
    if config.data.kind == "demonstrations":
        teacher_template = config.algorithm.distill.demonstration_template
        return DemonstrationEncoder(
            template, config.data, agents.get_tool_schemas, teacher_template, vocab_size=vocab_size
        )
    return SupervisedEncoder(template, config.data, for_reward_model=trains_reward_model(config), vocab_size=vocab_size)


def _check_fills_a_batch(config: Config, training: PromptDataset, num_rows: int) -> None:
    data, num_usable, has_identical = config.data, len(training), training.num_identical > 0
    if num_usable < data.train_batch_size and not config.trainer.val_only:
        dropped = (
            f" once {num_rows - num_usable} {'long or identical' if has_identical else 'long'} ones are dropped"
            if num_usable < num_rows
            else ""
        )
        raise DataError(
            f"{', '.join(data.train_files) or 'The tasks'}: {num_usable} rows{dropped}, which is fewer than one batch "
            f"of data.train_batch_size={data.train_batch_size}. Lower that, or add rows."
        )


def _build_order(config: Config, prompts: PromptDataset, agents: AgentRegistry) -> tuple[PromptOrder, int]:
    """The order of the training prompts, and the run's number of steps."""
    data, trainer, batch_size = config.data, config.trainer, config.data.train_batch_size
    default_epochs = _DEFAULT_SUPERVISED_EPOCHS if is_supervised(data) else _DEFAULT_RL_EPOCHS
    epochs = trainer.total_epochs or (None if trainer.total_training_steps else default_epochs)
    mixture = _build_mixture(config, prompts, agents)
    # As in verl, every batch of RL is full. The last batch of a supervised epoch need not be.
    multiple_of = 1 if is_supervised(data) else batch_size
    order = PromptOrder(
        prompts, multiple_of, epochs=epochs, seed=trainer.seed if data.shuffle else None, mixture=mixture
    )
    if (left_out := len(prompts) - order.epoch_size) and not (mixture or trainer.val_only):
        is_always_the_same = epochs == 1 or not data.shuffle
        logger.log(
            logging.WARNING if is_always_the_same else logging.INFO,
            "Each epoch leaves out %d of the %d prompts, which would not fill a batch of %d. %s",
            *(left_out, len(prompts), batch_size),
            "They are never trained on." if is_always_the_same else "They are others each time.",
        )
    return order, trainer.total_training_steps or math.ceil(order.epoch_size / batch_size) * (epochs or 0)


def _check_other_models(config: Config, inputs: Inputs) -> None:
    """Raise now what loading the reward model or the teacher would raise later."""
    if config.reward.reward_model.enable and scores_samples(config):
        build_logits_to_reward(role_source(config, roles.scorer(config)))
    if config.teacher.path:
        inputs.align_with_actor(role_source(config, roles.teacher(config)))
    if config.teacher.endpoint.url and inputs.source.images:
        raise ConfigError("teacher.endpoint.url is sent token ids alone, and the data has images. Set teacher.path.")


def _prepare_reward_model(source: ModelSource, tokenizer: Any, rows: RowTable[Row]) -> None:
    if source.images:
        raise ConfigError("algorithm=rm reads text alone, and the data has images.")
    if len(rows) and all(isinstance(response, str) for response in rows[0].supervision.responses):  # type: ignore[union-attr]
        mark_reads_plain_text(tokenizer)


def _safe_prompt_length(config: Config, source: ModelSource) -> int:
    """The length up to which a prompt is within every limit, so that its exact token count does not matter."""
    limits = [config.data.max_prompt_length]
    if max_positions := source.max_positions():
        limits.append(max_positions - config.data.max_response_length)
    if config.rollout.max_model_len:
        limits.append(config.rollout.max_model_len - 1)
    return min(limits)


def _longest_generated(config: Config, source: ModelSource, longest_prompt: int) -> int:
    """The longest sequence that a dataflow's own prompts may lead to."""
    longest = max_rollout_length(config, longest_prompt)
    return min(longest, source.max_positions() or longest)


def _longest_lengths(
    config: Config, training: PromptDataset, validation: PromptDataset, has_own_prompts: bool
) -> tuple[int, int]:
    """The longest prompt, and the longest sequence that any role will meet."""
    prompt = max(training.longest_prompt, validation.longest_prompt)
    if is_supervised(config.data):
        samples = config.trainer.val_samples
        sampled = validation.longest_prompt + samples.max_tokens if samples.enable and len(validation) else 0
        if samples.score:
            _check_room_to_answer(config, validation.longest_prompt, "data.max_length")
            sampled = max(sampled, max_rollout_length(config, validation.longest_prompt))
        return prompt, max(training.longest_sequence, validation.longest_sequence, sampled)
    _check_room_to_answer(config, prompt, "data.max_prompt_length")
    if has_own_prompts:  # Of a graph or a program.
        prompt = config.data.max_prompt_length
    return prompt, max_rollout_length(config, prompt)


def _check_room_to_answer(config: Config, prompt_length: int, limit_key: str) -> None:
    if (max_model_len := config.rollout.max_model_len) and prompt_length >= max_model_len:
        raise ConfigError(
            f"rollout.max_model_len={max_model_len} leaves no room to answer the longest prompt, of {prompt_length} "
            f"tokens. Raise it, or lower {limit_key} and set data.filter_overlong_prompts=true."
        )


def _build_mixture(config: Config, prompts: PromptDataset, agents: AgentRegistry) -> list[tuple[float, list[int]]]:
    """Each environment's and reasoning-gym task's weight and rows, if any has a weight.

    One without has 1, as have all other rows together.
    """
    weights = {name: spec.weight for name, spec in agents.environments.items()} | get_task_weights(config.data)
    if all(weight is None for weight in weights.values()):
        return []
    rows = defaultdict[str, list[int]](list)
    for index, row in enumerate(prompts.rows()):
        name = row.location.file if is_reasoning_gym(row.location.file) else agents.get_agent_name(row)
        rows[name if name in weights else ""].append(index)
    mixture = [(1.0 if (weight := weights.get(name)) is None else weight, rows[name]) for name in sorted(rows)]
    if not any(weight for weight, _ in mixture):
        raise ConfigError("Every environment and reasoning-gym task has weight 0. Raise one.")
    return mixture


def _check_positions(source: ModelSource, longest: int, key: str) -> None:
    """Warn of sequences past the model's context under RoPE, and refuse them under learned position embeddings."""
    if (limit := source.max_positions()) and longest > limit:
        problem = f"The longest prompt and {key} come to {longest} tokens; the model has {limit}."
        if not source.has_rope():
            raise ConfigError(f"{problem} Lower that key or data.max_prompt_length, or set rollout.max_model_len.")
        logger.warning(problem)
