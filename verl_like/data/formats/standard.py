"""Rewriting a record of any format in the columns of verl and TRL, as the `data` keys direct."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from verl_like.chat.messages import Messages, as_messages
from verl_like.config.sections.data import DataConfig, get_answer_columns, is_supervised
from verl_like.data.answer_columns import build_answer
from verl_like.data.formats import alpaca, openai
from verl_like.data.formats.conversations import is_json_answer, is_list, parse_conversation
from verl_like.data.formats.template_inputs import parse_tools, wrap_functions
from verl_like.data.formats.unsupported import refuse_unsupported
from verl_like.data.formats.values import Record, find_column, get_dict, is_empty, is_nan, parse_json, parse_text
from verl_like.data.location import RowLocation
from verl_like.prefix import common_prefix_length

logger = logging.getLogger(__name__)

ANSWER_SOURCE = "final_answer"
"""The data_source, and so the scorer, of a row that has an answer column and no data_source."""
JSON_SOURCE = "json"
"""The same, if that answer is an object."""

_DEFAULT_PROMPT_KEY, _DEFAULT_IMAGE_KEY = DataConfig.prompt_key, DataConfig.image_key
_SHAREGPT_COLUMNS = ("conversations", "conversation")
# These act on a row by their names alone, unless data.answer_key says that they hold its answer.
_SPECIAL_COLUMNS = (
    *("tools", "functions", "images", "image", "system", "enable_thinking", "chat_template_kwargs"),
    *("agent_name", "data_source", "reward_model", "extra_info"),
)
_SET_ASIDE = "{} (answer)"


def select_columns(record: Record, config: DataConfig) -> Record:
    """Return a record without data.ignore_columns."""
    if not config.ignore_columns:
        return record
    return {name: value for name, value in record.items() if name not in config.ignore_columns}


def standardize(columns: Record, config: DataConfig) -> Record:
    """Return a record with its prompt, responses, ground truth and images in the columns that rows are read from."""
    record = {name: None if is_nan(value) else value for name, value in columns.items()}
    answer_columns = get_answer_columns(config) or [config.answer_key]
    refuse_unsupported(record, config.kind, (config.prompt_key, config.response_key, *answer_columns))
    _set_aside_answer(record, answer_columns, config)
    if "image" in record and config.image_key == _DEFAULT_IMAGE_KEY and is_empty(record.get(config.image_key)):
        record[config.image_key] = record["image"]  # TRL's and LLaVA's column for one image.
    if config.prompt_key == alpaca.INSTRUCTION or record.keys().isdisjoint((config.prompt_key, config.messages_key)):
        record = alpaca.fold_case(record)
    if "kto_tag" in record:  # LLaMA-Factory's.
        record["label"] = record["kto_tag"]

    record = _standardize_supervised(record, config) if is_supervised(config) else _standardize_prompt(record, config)
    if config.data_source:
        record["data_source"] = config.data_source
    return record


def _set_aside_answer(record: Record, answer_columns: list[str], config: DataConfig) -> None:
    """Rename, in place, the answer's columns that would be taken for a row's tools, images and the like."""
    for name in answer_columns:
        if name in _SPECIAL_COLUMNS and name in record:
            record[_SET_ASIDE.format(name)] = record[name]
            is_chosen_for_images = name == config.image_key != _DEFAULT_IMAGE_KEY
            if name not in (config.prompt_key, config.response_key) and not is_chosen_for_images:
                del record[name]


def locate_answer_column(record: Mapping[str, Any], name: str) -> str:
    """Return the name under which a record, standardized or not, has a column of data.answer_key."""
    return aside if name in _SPECIAL_COLUMNS and (aside := _SET_ASIDE.format(name)) in record else name


def reads_answer_from_reply(config: DataConfig) -> bool:
    """Tell whether data.answer_key names a conversation, whose last reply is then the ground truth."""
    return config.answer_key in (config.messages_key, *_SHAREGPT_COLUMNS)


def read_answer(record: Record, config: DataConfig) -> Any:
    """Read what data.answer_key names: a column, a field of one, or several as an object. None if there is none."""
    if not (columns := get_answer_columns(config)):
        return read_field(record, locate_answer_column(record, config.answer_key)) if config.answer_key else None
    record = record | {name: record[found] for name in columns if (found := locate_answer_column(record, name)) != name}
    if record.keys().isdisjoint(columns):
        return None
    return build_answer(record, columns, config.answer_types, "data.answer_types")


def read_field(record: Record, name: str) -> Any:
    """Read a column, or the field of one that is named with dots. None if the record has none."""
    if name in record:
        return record[name]
    value: Any = record
    for key in name.split("."):
        value = parse_json(value, name)
        value = value.get(key) if isinstance(value, dict) else None
    return value


def warn_of_padded_answer(location: RowLocation, columns: Record, config: DataConfig) -> bool:
    """Warn if an answer from a Parquet or Arrow struct has a null, which may be another row's key. Tell whether."""
    if not location.file.endswith((".parquet", ".arrow")):
        return False
    reward = columns.get("reward_model")
    answers = [reward.get("ground_truth") if isinstance(reward, dict) else None, columns.get("completion")]
    answers += [columns.get(key) for key in (config.answer_key, config.response_key) if isinstance(key, str)]
    objects: Iterator[Any] = filter(is_json_answer, answers)
    if not any(value is None for answer in objects for value in answer.values()):
        return False
    logger.warning(
        "%s: its answer has a null field, which is trained and scored as such. A struct column adds those for the keys "
        "of other rows. If it is one of them, store the answers as JSON text.",
        location,
    )
    return True


def choose_answer_source(answer: Any, config: DataConfig) -> str:
    """Choose the data_source, and so the scorer, of a row that has this answer and names none."""
    return JSON_SOURCE if get_answer_columns(config) or is_object_answer(answer) else ANSWER_SOURCE


def is_object_answer(answer: Any) -> bool:
    """Tell whether a ground truth is an object, or its JSON text. {"target": [...]} lists several answers instead."""
    if isinstance(answer, str) and answer.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            answer = json.loads(answer)
    return isinstance(answer, dict) and answer.keys() != {"target"}


def _standardize_prompt(record: Record, config: DataConfig) -> Record:
    """Fill in the prompt of a row that the policy answers, and its ground truth."""
    prompt_key, answer_key = config.prompt_key, config.answer_key
    answer = read_answer(record, config)
    reply = None
    may_detect = prompt_key == _DEFAULT_PROMPT_KEY and record.get(prompt_key) is None
    if may_detect:
        record = openai.unwrap(record, config.messages_key, needs_reply=False)
    column = _find_conversation(record, config) if may_detect else prompt_key

    if column in (config.messages_key, *_SHAREGPT_COLUMNS) and is_list(record.get(column)):
        messages = _read_conversation(record, column)
        continues = config.apply_chat_template_kwargs.get("continue_final_message")
        while len(messages) > 1 and messages[-1]["role"] == "assistant" and not continues:
            reply = messages.pop()["content"] + (reply or "")
        record[prompt_key] = messages
        if answer_key == column:
            answer = reply
    elif (may_detect or prompt_key == alpaca.INSTRUCTION) and _is_alpaca(record):
        record[prompt_key] = _read_alpaca_prompt(record, keeps_text=not may_detect)
        reply = record[output] if (output := alpaca.find_output(record)) else None

    if prompt_key not in record:  # It is about to be refused, with a list of the columns that it came with.
        return record
    if config.kind == "demonstrations" and reply and not find_column(record, "demonstration", "solution", "completion"):
        record["demonstration"] = reply
    if answer is not None and not (isinstance(answer, str) and not answer.strip()):
        record["reward_model"] = get_dict(record, "reward_model") | {"ground_truth": answer}
        record["data_source"] = record.get("data_source") or choose_answer_source(answer, config)
    return record


def _standardize_supervised(record: Record, config: DataConfig) -> Record:
    """Turn ShareGPT's, Alpaca's and OpenAI's records into a transcript, or into the prompt of the responses."""
    prompt_key, messages_key = config.prompt_key, config.messages_key
    has_prompt = record.get(prompt_key) is not None
    if not (config.response_key or config.answer_key or config.prompt_dict_keys or "completion" in record):
        record = openai.unwrap(record, messages_key, needs_reply=True)
    is_pair = config.kind != "completions" and record.get("chosen") is not None
    has_responses = is_pair or config.response_key or config.answer_key or record.get("completion") is not None
    if has_prompt and has_responses and (prompt_key not in (alpaca.INSTRUCTION, *_SHAREGPT_COLUMNS)):
        return record

    if column := _find_conversation(record, config):
        if column == messages_key and not has_responses and is_empty(record.get("system")):
            return record
        messages = record[messages_key] = _read_conversation(record, column)
        if has_responses and messages[-1]["role"] != "assistant":
            record[prompt_key] = messages
        elif is_pair and not has_prompt and messages[-1]["content"] == record["chosen"]:
            record[prompt_key] = messages[:-1]
    elif prompt_key in (_DEFAULT_PROMPT_KEY, alpaca.INSTRUCTION) and _is_alpaca(record):
        if is_pair and prompt_key != alpaca.INSTRUCTION and _repeats_instruction(record):
            return record
        if has_responses:
            record[prompt_key] = _read_alpaca_prompt(record, keeps_text=prompt_key == alpaca.INSTRUCTION)
        elif output := alpaca.find_output(record):
            reply = {"role": "assistant", "content": parse_text(record[output], output)}
            record[messages_key] = [*as_messages(_read_alpaca_prompt(record, keeps_text=False)), reply]
    return record


def _find_conversation(record: Record, config: DataConfig) -> str | None:
    if record.get(config.messages_key) is not None:
        return config.messages_key
    return next((name for name in _SHAREGPT_COLUMNS if is_list(record.get(name))), None)


def _read_conversation(record: Record, column: str) -> Messages:
    messages = parse_conversation(record[column], column)
    if column in _SHAREGPT_COLUMNS:
        _wrap_tools(record)
    return _add_system(record, messages)


def _is_alpaca(record: Record) -> bool:
    instruction = record.get(alpaca.INSTRUCTION)
    return isinstance(instruction, str | int | float) and not is_list(instruction)


def _repeats_instruction(record: Record) -> bool:
    """Tell whether a pair's texts hold the instruction in the start that they share, which is then their prompt."""
    chosen, rejected = record["chosen"], record.get("rejected")
    if not (isinstance(chosen, str) and isinstance(rejected, str)):
        return False
    shared = chosen[: common_prefix_length(chosen, rejected)]
    return is_empty(record.get("input")) and str(record[alpaca.INSTRUCTION]) in shared


def _read_alpaca_prompt(record: Record, keeps_text: bool) -> str | Messages:
    """Read Alpaca's prompt. With `keeps_text` a lone question stays plain text, as that of any other column does."""
    _wrap_tools(record)
    messages = _add_system(record, alpaca.read_prompt(record))
    return messages[0]["content"] if keeps_text and len(messages) == 1 else messages


def _wrap_tools(record: Record) -> None:
    """Wrap the bare functions that LLaMA-Factory lists as `tools`, in place."""
    if not is_empty(record.get("tools")):
        record["tools"] = json.dumps(wrap_functions(parse_tools(record["tools"], "tools")))


def _add_system(record: Record, messages: Messages) -> Messages:
    if is_empty(record.get("system")) or messages[0]["role"] in ("system", "developer"):
        return messages
    return [{"role": "system", "content": parse_text(record["system"], "system")}, *messages]
