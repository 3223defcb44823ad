"""How many of the prompts that a model is scored on it is also trained on."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from verl_like.chat.messages import as_messages
from verl_like.config.sections.data import DataConfig
from verl_like.data.prompt_identity import digest_prompt, list_task_fields
from verl_like.data.rows import Row, read_rows
from verl_like.data.sources import open_sources
from verl_like.data.supervised_formats import choose_parser


@dataclass(frozen=True)
class Overlap:
    """The number of a run's validation prompts, and of those among them that it trains on."""

    num_trained: int
    num_prompts: int

    def __str__(self) -> str:
        count = f"{self.num_trained} of {self.num_prompts} validation prompts are also in the training data"
        return f"{count}, so validation may overstate how the model does on new ones." if self.num_trained else count


def count_overlap(rows: Iterable[Row], training_rows: Iterable[Row]) -> int:
    """Count those of `rows` whose prompt is a training row's too. Only the digests of `rows` are held in memory."""
    unseen = Counter(map(_digest_row, rows))
    total = unseen.total()
    for row in training_rows if unseen else ():
        unseen.pop(_digest_row(row), None)
    return total - unseen.total()


def count_trained_prompts(rows: Iterable[Row], data: DataConfig) -> int:
    """Count those of `rows` whose prompt is also in data.train_files, read as a run with this config reads them.

    Raises DataError if those files cannot be read.
    """
    sources = open_sources([(name, "train") for name in data.train_files], data)
    return count_overlap(rows, read_rows(sources, data, parse=choose_parser(data), keeps_columns=False))


def _digest_row(row: Row) -> bytes:
    """Digest what a row asks of the model."""
    prompt = row.prompt
    if row.supervision and not prompt:  # A bare text.
        prompt = row.response_text
    elif row.supervision and row.supervision.is_transcript:  # Many open with the same greeting.
        turns = as_messages(row.supervision.responses[0])
        last_reply = max(index for index, turn in enumerate(turns) if turn["role"] == "assistant")
        prompt = [*row.messages, *turns[:last_reply]]
    images = [image.key for message in as_messages(prompt) for image in message.get("images", ())]
    return digest_prompt(prompt, [*images, *list_task_fields(row.agent, row.extra_info)])
