"""Reading a run's training and validation rows, and checking each against its agent and its rewards."""

import logging
from collections.abc import Collection, Sequence
from typing import Any

from verl_like.agents.registry import AgentRegistry
from verl_like.chat.messages import as_messages
from verl_like.config import Config
from verl_like.config.sections.data import DataConfig, get_answer_columns, is_supervised
from verl_like.data.answer_columns import describe_types, infer_types
from verl_like.data.columns import read_columns
from verl_like.data.files import is_csv
from verl_like.data.formats.conversations import is_json_answer
from verl_like.data.formats.standard import choose_answer_source, read_answer, reads_answer_from_reply
from verl_like.data.location import RowLocation
from verl_like.data.prompts import Prompt
from verl_like.data.row_table import RowTable
from verl_like.data.rows import UNKNOWN_SOURCE, Row, check_row, read_rows
from verl_like.data.sources import Source
from verl_like.data.supervised_formats import choose_parser
from verl_like.errors import ConfigError, DataError, did_you_mean
from verl_like.rewards.mix import RewardMix

logger = logging.getLogger(__name__)


def settle_answer_types(data: DataConfig, sources: Sequence[Source]) -> None:
    """Add to data.answer_types what the cells of all CSV files show.

    The run saves them with its config, so a file that is evaluated later is read with the types that it trained on.
    """
    if not (columns := get_answer_columns(data)):
        return
    for name in sorted(data.answer_types.keys() - set(columns)):
        logger.warning("data.answer_types names %s, and data.answer_key does not.%s", name, did_you_mean(name, columns))
    records = (pair for source in sources if any(map(is_csv, source.files)) for pair in source)
    data.answer_types = infer_types(records, columns, data.answer_types, "'+data.answer_types.COLUMN=text'")
    if fields := describe_types(data.answer_types, columns):
        logger.info("The answer's fields: %s", fields)


def read_splits(
    config: Config,
    train_sources: list[Any],
    val_files: list[Source],
    rewards: RewardMix,
    agents: AgentRegistry,
    *,
    makes_own_prompts: bool,
) -> tuple[RowTable[Row], RowTable[Row], RowLocation | None]:
    """The training and validation rows. Each is checked against its agent and its rewards.

    A dataflow that `makes_own_prompts` may need no reward for the training rows. The first without one is returned.
    """
    data, keeps_columns = config.data, rewards.reads_columns or makes_own_prompts
    unscorable_row = None
    if data.kind != "prompts" and (agents.writes_own_prompts or agents.environments):
        raise ConfigError(
            f"{config.algorithm.dataflow} cannot use programs, graphs or environments, which write their own prompts."
        )

    def inspect(row: Row) -> Collection[str]:
        if is_supervised(data):
            return ()
        agents.check(row)
        return rewards.check(row, agents.can_score(row))

    def inspect_training(row: Row) -> Collection[str]:
        nonlocal unscorable_row
        needed = inspect(row)
        if makes_own_prompts and rewards.is_built_in and "ground_truth" in needed and row.ground_truth is None:
            unscorable_row = unscorable_row or row.location
            return ()
        return needed

    settle_answer_types(data, [source for source in (*train_sources, *val_files) if isinstance(source, Source)])
    parse = choose_parser(data)
    train_rows = read_rows(train_sources, data, inspect_training, parse, keeps_columns and not is_supervised(data))
    # Results may be sliced by any column of these.
    val_rows = read_rows([*val_files, *agents.tasks("validation")], data, inspect, parse, keeps_columns=True)
    if not is_supervised(data) and (train_sources or val_rows):
        rewards.check_all_are_used()
    return train_rows, val_rows, unscorable_row


def build_scored_prompts(
    config: Config, examples: Sequence[Prompt], rewards: RewardMix, agents: AgentRegistry
) -> list[Prompt]:
    """Turn supervised validation examples into prompts whose sampled responses the rewards can score.

    An example whose response is undesirable is left out.
    """
    data, prompts = config.data, []
    remedy = "" if config.trainer.val_only else " To validate by the loss alone, set trainer.val_samples.score=false."
    for example in examples:
        assert example.row.supervision
        if not example.row.supervision.labels[0]:
            continue
        try:
            row = _as_prompt_row(example.row, data)
            agents.check(row)
            check_row(row, row.columns, rewards.check(row, agents.can_score(row)), data)
        except (DataError, ValueError) as error:
            raise DataError(f"{example.row.location}: {error}{remedy}") from None
        prompts.append(Prompt(row, example.token_ids))
    if not prompts:
        raise DataError(f"{', '.join(data.val_files)} has no row with a desirable response.{remedy}")
    rewards.check_all_are_used()
    return prompts


def _as_prompt_row(row: Row, data: DataConfig) -> Row:
    """Give a supervised row the ground truth that RL would read from its record, or else its first reply."""
    assert row.supervision
    if not row.prompt:
        raise ValueError("it has no prompt to sample a response to.")
    columns = read_columns(row.columns)
    answer = None if reads_answer_from_reply(data) else read_answer(columns, data)
    if answer is None and row.ground_truth is not None:
        return row._replace(supervision=None)
    if answer is None:
        written = (columns.get(name) for name in (data.response_key or "completion", "chosen"))
        turns = as_messages(row.supervision.responses[0], "assistant")
        reply = next(turn["content"] for turn in turns if turn["role"] == "assistant")
        answer = next(filter(is_json_answer, written), reply.strip() or None)
    source = choose_answer_source(answer, data) if row.data_source == UNKNOWN_SOURCE else row.data_source
    return row._replace(supervision=None, ground_truth=answer, data_source=source)
