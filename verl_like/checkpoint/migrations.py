"""Migrations that let a run of an earlier checkpoint format resume as it began.

These depend on the current command's config or data. `state.read_state` applies those that need only job.json.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from verl_like.checkpoint.history import History, RunSetup, get_latest_setup
from verl_like.config import Config, settings
from verl_like.config.keys import iter_keys
from verl_like.config.sections.data import is_supervised
from verl_like.sampling.inputs import Inputs
from verl_like.tracking.metrics import to_jsonable

logger = logging.getLogger(__name__)

_FORMAT_1_MAX_FILTERED_ROWS = 10_000  # Format 1 dropped long rows before the shuffle only in datasets up to this size.
# The keys that decide which rows of supervised data are dropped.
_ROW_FILTER_KEYS = (
    *("data.max_length", "data.max_prompt_length", "data.truncation", "data.filter_overlong_prompts"),
    *("data.apply_chat_template_kwargs", "model.custom_chat_template"),
)


def hide_environment_values(history: History, config: Config) -> None:
    """Replace, in place, the stored values that this command takes from the environment by references to it.

    Formats before version 3 stored the values themselves.
    """
    resolved = to_jsonable({name: value for name, value, _ in iter_keys(config)})
    unresolved = to_jsonable(settings.as_dict(config))
    for name, value in settings.redact_settings(resolved).items():
        for entry in history:
            stored = entry["settings"]
            if name in stored and stored[name] == value:
                stored[name] = unresolved[name]


def restore_epoch_size(config: Config, inputs: Inputs, saved: RunSetup) -> Inputs:
    """Return inputs that drop each epoch's last, smaller batch if the saved run did, so that it keeps its schedule.

    Format 1 dropped that batch of supervised data.
    """
    batch_size, num_rows = config.data.train_batch_size, inputs.order.epoch_size
    if saved["inputs"]["questions"] != [num_rows, inputs.fingerprint.train_questions_checksum]:
        return inputs
    num_left_over = num_rows % batch_size
    if not num_left_over or saved["inputs"]["epoch_size"] != num_rows - num_left_over:
        return inputs
    logger.info("As when this run began, each epoch leaves out the %d rows that do not fill a batch.", num_left_over)
    order = inputs.order.with_full_batches(batch_size)
    total_steps = config.trainer.total_training_steps or (order.size or 0) // batch_size
    return replace(inputs, order=order, total_steps=total_steps)


def restart_epoch_without_long_rows(history: History, inputs: Inputs, streams: dict[str, dict[str, Any]]) -> None:
    """Move the saved `streams` to the start of their epoch, and update `history`, if the order had long rows in it.

    Format 1 left the long rows of a large dataset in its order, and skipped them as they came. Without them the
    shuffle gives another order, so the epoch begins again and no row is missed.
    """
    stored, fingerprint = history[0]["inputs"], inputs.fingerprint
    num_usable = len(inputs.order.prompts)
    if (
        fingerprint.num_train_rows <= _FORMAT_1_MAX_FILTERED_ROWS
        or num_usable == fingerprint.num_train_rows
        or stored["questions"] != [fingerprint.num_train_rows, fingerprint.train_questions_checksum]
    ):
        return
    logger.info("The rows that are too long are now dropped before the shuffle, so this epoch begins again.")
    _restart_epoch(history, inputs, streams)


def restart_epoch_with_other_rows(
    history: History, config: Config, inputs: Inputs, streams: dict[str, dict[str, Any]]
) -> None:
    """Begin the epoch again if the same supervised data and settings gave an earlier release another number of rows.

    Such a release kept preference pairs with identical sides, and counted the tokens after a turn's stop token.
    """
    saved, current = get_latest_setup(history), to_jsonable(settings.as_dict(config))
    num_saved, checksum = saved["inputs"]["questions"]
    num_usable = len(inputs.order.prompts)
    unchanged = {"rows": inputs.fingerprint.train_rows_checksum, "chat_template": inputs.template.checksum}
    if (
        is_supervised(config.data)
        and num_saved != num_usable
        and checksum == inputs.fingerprint.train_questions_checksum
        and all(saved["inputs"].get(name, value) == value for name, value in unchanged.items())
        and all(saved["settings"].get(name, current[name]) == current[name] for name in _ROW_FILTER_KEYS)
    ):
        logger.info("%d rows are now usable, and not %d, so this epoch begins again.", num_usable, num_saved)
        _restart_epoch(history, inputs, streams)


def move_stream(stream: dict[str, Any], remap_position: Callable[[int], int]) -> None:
    """Move a saved stream, in place, to its position in the current prompt order, with the draws used ahead of it."""
    position, used = stream["position"], stream["used_ahead"]
    stream["position"] = remap_position(position)
    stream["used_ahead"] = [
        remap_position(position + offset) - stream["position"]
        for offset in used
        if remap_position(position + offset) < remap_position(position + offset + 1)  # The order still has it.
    ]
    if stream["used_ahead"] != used:  # Or other prompts would get those draws' group ids and seeds.
        stream["num_draws"] += max(used) + 1


def _restart_epoch(history: History, inputs: Inputs, streams: dict[str, dict[str, Any]]) -> None:
    old_size, new_size = get_latest_setup(history)["inputs"]["epoch_size"], inputs.order.epoch_size
    for stream in streams.values():
        stream["position"] = stream["position"] // (old_size or 1) * new_size
    questions = [len(inputs.order.prompts), inputs.fingerprint.train_questions_checksum]
    history[-1]["inputs"] |= {"questions": questions, "epoch_size": new_size}
