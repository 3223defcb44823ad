"""How an evaluation reads its files: which split of a folder, and whether as supervised examples or as prompts."""

import os
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from verl_like.config.sections.data import DataConfig, is_reasoning_gym, is_supervised
from verl_like.data.rows import read_rows
from verl_like.data.sources import open_source
from verl_like.data.supervised_formats import choose_parser
from verl_like.errors import DataError


def prefer_test_split(name: str) -> str:
    """Return `FOLDER:test` for a folder that has that split, since its validation split may have chosen the model."""
    if os.path.isdir(os.path.expanduser(name)):
        with suppress(DataError):
            if open_source(with_split := f"{name}:test", "validation").split:
                return with_split
    return name


def has_supervised_examples(data: DataConfig) -> bool:
    """Whether a supervised run's `data.val_files` must be read as its validation read them, judging by the first row.

    That is so if the ground truth is the row's own reply, or if its text is trained with no chat template.
    """
    if not (is_supervised(data) and data.val_files) or is_reasoning_gym(data.val_files[0]):
        return False
    try:
        first = list(islice(open_source(data.val_files[0], "validation"), 1))
        [example] = read_rows([first], data, parse=choose_parser(data))
    except (DataError, ValueError):  # Reading the rows as prompts reports what is wrong with them, if anything.
        return False
    if not (example.prompt and example.supervision):
        return False
    if isinstance(example.supervision.responses[0], str) and not example.supervision.is_chat:
        return True
    with suppress(DataError):
        return read_rows([first], replace(data, kind="prompts", response_key=None))[0].ground_truth is None
    return True
