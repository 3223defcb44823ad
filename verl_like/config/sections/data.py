"""The keys of the dataset."""

import math
from dataclasses import dataclass, fields
from typing import Any

from verl_like.config.keys import AUTO, MAX_TOKENS, key, section
from verl_like.errors import ConfigError

SUPERVISED_KINDS = ("completions", "pairs", "labels")
DATA_KINDS = ("prompts", "demonstrations", *SUPERVISED_KINDS)

ANSWER_TYPES = ("text", "number", "boolean", "json")

REASONING_GYM_PREFIX = "reasoning_gym:"
TASK_KEYS = ("task", "weight", "size", "val_size", "seed")
"""The keys of an entry of data.reasoning_gym.tasks that are not the task's own settings."""
_MAX_GENERATED_ROWS = 1_000_000


@dataclass
class ReasoningGymConfig:
    """The `data.reasoning_gym` section: the rows that `reasoning_gym:TASK` generates."""

    size: int = key(2048, "The number of training rows of each task.", at_least=1, at_most=_MAX_GENERATED_ROWS)
    val_size: int = key(128, "The number of held-out questions of each task.", at_least=1, at_most=_MAX_GENERATED_ROWS)
    seed: int = key(0, "reasoning-gym's seed for the training rows.", at_least=0, at_most=2**30)
    system_prompt: str | None = key(
        "default", "The name of one of reasoning-gym's system prompts, a text of your own, or null for none."
    )
    tasks: dict[str, Any] = key(
        {}, "By name: a task's own settings, with its weight, size, val_size and seed, and task if the name is yours."
    )


@dataclass
class DataConfig:
    """The `data` section: the dataset files, their columns, the batch size and the length limits."""

    train_files: Any = key(
        None,
        "The training data: a file, FOLDER[:SPLIT], hf:OWNER/NAME[/SUBSET][:SPLIT][@REVISION], reasoning_gym:TASK, or "
        "a list of them.",
    )
    val_files: Any = key(
        None,
        "The validation data, written likewise. A dataset gives its validation or test split. null is the "
        "reasoning-gym tasks of train_files.",
    )
    kind: str = key(
        AUTO,
        "What a row of the dataset holds; auto is the kind that the algorithm trains on.",
        choices=(AUTO, *DATA_KINDS),
    )
    prompt_key: str = key("prompt", "The column that holds the prompt.")
    answer_key: Any = key(
        None,
        "The column that holds the ground truth, in place of reward_model.ground_truth. Dots lead into an object. A "
        "list of columns makes one JSON object.",
    )
    answer_types: dict[str, Any] = key(
        {},
        "By column in the list of data.answer_key: text, number, boolean or json. A CSV or TSV file's others are "
        "inferred from their cells, and saved here.",
    )
    system_prompt: str | None = key(None, "The system message of every prompt, in place of any that a row has.")
    instruction: str | None = key(None, "Text to add to the end of each prompt's last user message.")
    data_source: str | None = key(
        None, "Every row's data_source, which selects its scorer; null is the row's own, or final_answer for an answer."
    )
    ignore_columns: list[str] = key([], "Columns to read the rows without.")
    response_key: str | None = key(
        None, "The column with the supervised response or the demonstration, if its name is not a usual one."
    )
    prompt_dict_keys: list[str] | None = key(
        None, "The path of nested keys that leads to the prompt inside its column."
    )
    response_dict_keys: list[str] | None = key(
        None, "The path of nested keys that leads to the response inside its column."
    )
    messages_key: str = key("messages", "The column that holds a whole conversation.")
    image_key: str = key("images", "The column that holds a row's images.")
    train_batch_size: int = key(1024, "The number of prompts in a training step.", at_least=1)
    gen_batch_size: int | None = key(
        None,
        "Prompts in each of the max_num_gen_batches that a group filter may draw; null is train_batch_size.",
        at_least=1,
    )
    max_prompt_length: int = key(
        512, "The maximum number of tokens in a prompt, chat template included.", at_least=1, at_most=MAX_TOKENS
    )
    max_response_length: int = key(512, "The maximum number of tokens in a response.", at_least=1, at_most=MAX_TOKENS)
    max_length: int = key(
        1024,
        "The maximum number of tokens in a prompt plus its supervised response or demonstration.",
        at_least=2,
        at_most=MAX_TOKENS,
    )
    filter_overlong_prompts: bool = key(False, "Drop the rows whose prompt is over the length limit.")
    truncation: str = key(
        "error",
        "Which part to cut from an overlong row that is not dropped; error refuses the row.",
        choices=("error", "left", "right", "middle"),
    )
    shuffle: bool = key(True, "Shuffle the training rows at each epoch.")
    val_max_samples: int = key(-1, "Validate on a fixed random subset of this many rows; -1 is all rows.", at_least=-1)
    apply_chat_template_kwargs: dict[str, Any] = key({}, "Keyword arguments for the chat template.")
    mm_processor_kwargs: dict[str, Any] = key({}, "Keyword arguments for the model's image processor.")
    reasoning_gym: ReasoningGymConfig = section(ReasoningGymConfig)


def is_supervised(data: DataConfig) -> bool:
    """Whether the rows hold the responses to train on. Otherwise the policy samples them."""
    return data.kind in SUPERVISED_KINDS


def get_answer_columns(data: DataConfig) -> list[str]:
    """Return the columns that data.answer_key joins into one object. There are none if it names a single column."""
    return data.answer_key if isinstance(data.answer_key, list) else []


def check_answer_keys(data: DataConfig) -> None:
    """Check data.answer_key and data.answer_types. A column that is named by a number becomes text, in place."""
    names = data.answer_key if isinstance(data.answer_key, list) else [data.answer_key or ""]
    if not names or not all(type(name) in (str, int) for name in names) or len(set(names)) < len(names):
        raise ConfigError(f"data.answer_key={data.answer_key} must be a column, or a list of different columns.")
    if data.answer_key:
        data.answer_key = list(map(str, names)) if isinstance(data.answer_key, list) else str(data.answer_key)
    for column, type_name in data.answer_types.items():
        if type_name not in ANSWER_TYPES:
            raise ConfigError(f"data.answer_types.{column}={type_name} is not one of {', '.join(ANSWER_TYPES)}.")


def is_reasoning_gym(source: str) -> bool:
    """Whether an entry of data.train_files or data.val_files names a reasoning-gym task."""
    return source.startswith(REASONING_GYM_PREFIX)


def get_task_weights(data: DataConfig) -> dict[str, float | None]:
    """Return the weight of each reasoning-gym task in data.train_files, by its entry there. None if it has none."""
    return {
        source: data.reasoning_gym.tasks.get(source.removeprefix(REASONING_GYM_PREFIX), {}).get("weight")
        for source in filter(is_reasoning_gym, data.train_files)
    }


def check_tasks(config: ReasoningGymConfig) -> None:
    """Check the keys of data.reasoning_gym.tasks that are ours. Only reasoning-gym can check a task's own."""
    specs = {field.name: field.metadata["spec"] for field in fields(config) if field.name in TASK_KEYS}
    for name, given in config.tasks.items():
        prefix = f"data.reasoning_gym.tasks.{name}"
        if not isinstance(given, dict):
            raise ConfigError(f"{prefix}={given} must hold settings, as in +{prefix}.weight=2.")
        if not isinstance(given.get("task", name), str):
            raise ConfigError(f"{prefix}.task must be the name of a task.")
        weight = given.get("weight", 1)
        if type(weight) not in (int, float) or not 0 < weight < math.inf:
            raise ConfigError(f"{prefix}.weight={weight} must be a number above 0.")
        for setting in specs.keys() & given.keys():
            if type(given[setting]) is not int:
                raise ConfigError(f"{prefix}.{setting}={given[setting]} must be a whole number.")
            specs[setting].check(f"{prefix}.{setting}", given[setting])
