"""The keys of the dataset."""

from dataclasses import dataclass
from typing import Any

from verl_like.config.keys import AUTO, MAX_TOKENS, key

SUPERVISED_KINDS = ("completions", "pairs", "labels")
DATA_KINDS = ("prompts", "demonstrations", *SUPERVISED_KINDS)


@dataclass
class DataConfig:
    """The `data` section: the dataset files, their columns, the batch size and the length limits."""

    train_files: Any = key(
        None, "The training data: a file, FOLDER[:SPLIT], hf:OWNER/NAME[/SUBSET][:SPLIT][@REVISION], or a list of them."
    )
    val_files: Any = key(None, "The validation data, written likewise. A dataset gives its validation or test split.")
    kind: str = key(
        AUTO,
        "What a row of the dataset holds; auto is the kind that the algorithm trains on.",
        choices=(AUTO, *DATA_KINDS),
    )
    prompt_key: str = key("prompt", "The column that holds the prompt.")
    answer_key: str | None = key(
        None, "The column that holds the ground truth, in place of reward_model.ground_truth. Dots lead into an object."
    )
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


def is_supervised(data: DataConfig) -> bool:
    """Whether the rows hold the responses to train on. Otherwise the policy samples them."""
    return data.kind in SUPERVISED_KINDS
