"""All that a run reads before any model loads, cheapest first."""

import logging
import math
import random
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from verl_like.agents.roster import Roster
from verl_like.chat.images import ImageStore
from verl_like.chat.template import READS_PLAIN_TEXT, ChatTemplate
from verl_like.config import Config
from verl_like.config.schema import FrozenConfig, gives_answers, longest_sampled
from verl_like.config.sections.episodes import SINGLE_TURN
from verl_like.data.prompt_set import Prompts
from verl_like.data.prompts import Encoder, Prompt
from verl_like.data.rows import Row, read_rows, row_of
from verl_like.data.supervised import DemonstrationEncoder, ExampleEncoder
from verl_like.data.supervised_formats import example_row
from verl_like.data.table import Table
from verl_like.errors import ConfigError, DataError
from verl_like.models.loading import ModelSource
from verl_like.models.reward_output import reward_output
from verl_like.models.vision.processor import ImageProcessor, ImageSettings, has_vision
from verl_like.rewards.mix import RewardMix
from verl_like.sampling.prompt_order import PromptOrder

logger = logging.getLogger(__name__)

_DEFAULT_EPOCHS, _DEFAULT_EPOCHS_GIVEN = 30, 4
MOST_ROWS_KEPT = 50_000  # With more, their tokens are not kept in memory. A row with a given answer counts 5.


@dataclass(frozen=True)
class Inputs:
    rewards: RewardMix
    roster: Roster
    source: ModelSource
    template: ChatTemplate
    processor: ImageProcessor | None
    store: ImageStore
    stop_ids: frozenset[int]
    order: PromptOrder
    held_out: list[Prompt]
    total_steps: int
    longest_prompt: int
    longest_sequence: int
    rows: int  # Of the training files.
    questions_checksum: int
    rows_checksum: int
    held_out_checksum: int

    @property
    def tokenizer(self) -> Any:
        return self.template.tokenizer

    def beside_the_actor(self, source: ModelSource) -> ModelSource:
        """Another model that is to read the actor's tokens and images."""
        if source.path != self.source.path:
            if source.tokenizer().get_vocab() != self.tokenizer.get_vocab():
                raise ConfigError(
                    f"{source.key}={source.path} has another vocabulary than model.path. They must share one."
                )
            if self.processor and not has_vision(source.config()):
                raise ConfigError(f"{source.key}={source.path} reads no images, and model.path does.")
        return replace(source, images=self.source.images)


def model_source(config: Config, path: str | None = None, key: str = "model.path") -> ModelSource:
    path, key = (path, key) if path else (config.model.path, "model.path")
    if not path:
        raise ConfigError("model.path is not set. Give a model's name on the Hub, or a directory.")
    local = Path(path).expanduser()
    # Absolute, since a worker on another node has another working directory.
    place, settings = str(local.absolute()) if local.exists() else path, config.model
    overrides = settings.override_config if key == "model.path" else {}
    revision = settings.revision if path == settings.path else None
    return ModelSource(place, key, settings.trust_remote_code, overrides, revision=revision)


def reward_model_role(config: Config) -> tuple[ModelSource, FrozenConfig]:
    settings = config.reward.reward_model
    role = FrozenConfig(fsdp_size=config.actor.fsdp_size, param_offload=settings.param_offload)
    source = model_source(config, settings.model_path, "reward.reward_model.model_path")
    return replace(source, output=settings.output), role


def read_inputs(config: Config, keeps_tokens: bool = False) -> Inputs:
    data, trainer = config.data, config.trainer
    source = model_source(config)
    rewards, roster = RewardMix(config.reward), Roster(config.rollout)
    if not (sources := [*data.train_files, *roster.tasks("train")]) and not trainer.val_only:
        raise ConfigError("data.train_files is not set. Give a Parquet, JSON or JSON Lines file.")
    is_given = gives_answers(data)
    if data.kind != "prompts" and (roster.graphs or roster.environments):
        raise ConfigError(
            f"{config.algorithm.dataflow} cannot use graphs or environments, which write their own prompts."
        )

    def inspect(row: Row) -> Collection[str]:
        return () if is_given else rewards.check(row, roster.check(row) in roster.environments)

    parse = row_of if data.kind == "prompts" else example_row
    train_rows = read_rows(sources, data, inspect, parse)
    val_rows = read_rows([*data.val_files, *roster.tasks("validation")], data, inspect, parse)
    if not is_given:
        rewards.check_all_are_used()

    store = ImageStore(Path(trainer.default_local_dir, "images_in_use").expanduser().absolute())
    if has_vision(source.config()) and (
        roster.used - {SINGLE_TURN} or any(row.pictures for row in chain(train_rows, val_rows))  # A reply may hold one.
    ):
        source = replace(source, images=ImageSettings(store.directory, data.mm_processor_kwargs))
    tokenizer, processor = source.tokenizer(config.model.custom_chat_template), source.image_processor()
    if processor and processor.chat_template and not config.model.custom_chat_template:
        tokenizer.chat_template = processor.chat_template
    encode = _encoder(config, ChatTemplate(tokenizer, data.apply_chat_template_kwargs, processor), roster)
    if not is_given:
        roster.check_template(encode.template)
    if config.algorithm.dataflow == "rm":
        _prepare_reward_model(source, tokenizer, train_rows)

    validation = Prompts(val_rows, encode)
    keeps_tokens = keeps_tokens or len(train_rows) * (5 if is_given else 1) <= MOST_ROWS_KEPT
    short = None if keeps_tokens else _within_every_limit(config, source)
    prompts, held_out = Prompts(train_rows, encode, short), list(validation)
    usable, (longest, sequence) = len(prompts), _longest(config, prompts, validation, bool(roster.graphs))
    if usable < data.train_batch_size and not trainer.val_only:
        dropped = f" once {len(train_rows) - usable} long ones are dropped" * (usable < len(train_rows))
        raise DataError(
            f"{', '.join(data.train_files) or 'The tasks'}: {usable} rows{dropped}, which is fewer than one batch of "
            f"data.train_batch_size={data.train_batch_size}. Lower that, or add rows."
        )
    if val_rows and not held_out:
        raise DataError(f"Every row of {', '.join(data.val_files)} is too long. Raise {encode.limit}.")
    if 0 < data.val_max_samples < len(held_out):
        held_out = random.Random(trainer.seed).sample(held_out, data.val_max_samples)

    usual = _DEFAULT_EPOCHS_GIVEN if is_given else _DEFAULT_EPOCHS
    epochs = trainer.total_epochs or (None if trainer.total_training_steps else usual)
    seed = trainer.seed if data.shuffle else None
    # As in verl, every batch of RL is full. The last batch of an epoch on given answers need not be.
    size, shares = data.train_batch_size, _shares(prompts, roster)
    order = PromptOrder(prompts, 1 if is_given else size, epochs, seed, shares)
    total_steps = trainer.total_training_steps or math.ceil(order.epoch_size / size) * (epochs or 0)
    if (left := usable - order.epoch_size) and not (shares or trainer.val_only):
        is_for_good = epochs == 1 or not data.shuffle
        logger.log(
            logging.WARNING if is_for_good else logging.INFO,
            "Each epoch leaves out %d of the %d prompts, which would not fill a batch of %d. %s",
            *(left, usable, size, "They are never trained on." if is_for_good else "They are others each time."),
        )
    stop_ids = {*config.rollout.stop_token_ids, *(() if config.rollout.ignore_eos else source.stop_ids(tokenizer))}
    _check_positions(source, sequence, "data.max_length" if is_given else "data.max_response_length")
    inputs = Inputs(
        rewards,
        roster,
        source,
        encode.template,
        processor,
        store,
        frozenset(stop_ids),
        order,
        held_out,
        total_steps,
        longest,
        max(sequence, 3),
        len(train_rows),
        train_rows.questions_checksum,
        train_rows.rows_checksum,
        val_rows.rows_checksum,
    )
    if config.reward.reward_model.enable and not is_given:
        reward_output(reward_model_role(config)[0])
    if config.teacher.path:
        inputs.beside_the_actor(model_source(config, config.teacher.path, "teacher.path"))
    if config.teacher.endpoint.url and source.images:
        raise ConfigError("teacher.endpoint.url is sent token ids alone, and the data has images. Set teacher.path.")
    return inputs


def _encoder(config: Config, template: ChatTemplate, roster: Roster) -> Encoder:
    if config.data.kind == "demonstrations":
        return DemonstrationEncoder(
            template, config.data, roster.tools_of, config.algorithm.distill.demonstration_template
        )
    return (
        Encoder(template, config.data, roster.tools_of)
        if config.data.kind == "prompts"
        else ExampleEncoder(template, config.data)
    )


def _prepare_reward_model(source: ModelSource, tokenizer: Any, rows: Table[Row]) -> None:
    if source.images:
        raise ConfigError("algorithm=rm reads text alone, and the data has images.")
    if len(rows) and all(isinstance(answer, str) for answer in rows[0].given.answers):  # type: ignore[union-attr]
        tokenizer.init_kwargs[READS_PLAIN_TEXT] = True


def _within_every_limit(config: Config, source: ModelSource) -> int:
    """The tokens up to which a prompt's exact length decides nothing."""
    data, positions = config.data, source.max_positions()
    limits = [data.max_prompt_length, *([positions - data.max_response_length] if positions else [])]
    return min(limits + ([config.rollout.max_model_len - 1] if config.rollout.max_model_len else []))


def _longest(config: Config, training: Prompts, held_out: Prompts, has_graphs: bool) -> tuple[int, int]:
    """The longest prompt, and the longest sequence that any role will meet."""
    prompt, most = max(training.longest_prompt, held_out.longest_prompt), config.rollout.max_model_len
    if gives_answers(config.data):
        samples = config.trainer.val_samples
        sampled = held_out.longest_prompt + samples.max_tokens if samples.enable and len(held_out) else 0
        return prompt, max(training.longest_sequence, held_out.longest_sequence, sampled)
    if most and prompt >= most:
        raise ConfigError(
            f"rollout.max_model_len={most} leaves no room to answer the longest prompt, of {prompt} tokens. Raise it, "
            "or lower data.max_prompt_length and set data.filter_overlong_prompts=true."
        )
    prompt = config.data.max_prompt_length if has_graphs else prompt  # A graph writes its own.
    return prompt, longest_sampled(config, prompt)


def _shares(prompts: Prompts, roster: Roster) -> list[tuple[float, list[int]]]:
    """Once any environment has a weight, one without has 1, and so have all other rows together."""
    weights = {name: spec.weight for name, spec in roster.environments.items()}
    if all(weight is None for weight in weights.values()):
        return []
    rows = defaultdict[str, list[int]](list)
    for index, row in enumerate(prompts.rows()):
        rows[name if (name := roster.name_for(row)) in weights else ""].append(index)
    shares = [(1.0 if (weight := weights.get(name)) is None else weight, rows[name]) for name in sorted(rows)]
    if not any(weight for weight, _ in shares):
        raise ConfigError("Every environment of rollout.agent.environments has weight 0. Raise one.")
    return shares


def _check_positions(source: ModelSource, longest: int, key: str) -> None:
    """Rotary positions only degrade past the model's limit. Learned ones do not exist there."""
    if (limit := source.max_positions()) and longest > limit:
        problem = f"The longest prompt and {key} come to {longest} tokens; the model has {limit}."
        if not getattr(source.config().get_text_config(), "rope_parameters", None):
            raise ConfigError(f"{problem} Lower that key or data.max_prompt_length, or set rollout.max_model_len.")
        logger.warning(problem)
