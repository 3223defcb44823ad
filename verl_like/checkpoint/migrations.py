"""What a run that an earlier format stored needs, to go on as it began."""

import logging
from dataclasses import replace
from typing import Any

from verl_like.checkpoint.history import Period
from verl_like.config import Config, settings
from verl_like.config.keys import leaves
from verl_like.sampling.inputs import Inputs
from verl_like.tracking.metrics import to_jsonable

logger = logging.getLogger(__name__)


def hide_environment(periods: list[Period], config: Config) -> None:
    """Formats before version 3 have the environment's values. Hide those that this command takes from there."""
    values, written = (
        to_jsonable({name: value for name, value, _ in leaves(config)}),
        to_jsonable(settings.as_dict(config)),
    )
    for name, value in settings.redacted(values).items():
        for stored in (each["settings"] for each in periods):
            if name in stored and stored[name] == value:
                stored[name] = written[name]


def with_stored_epoch_size(config: Config, inputs: Inputs, then: Period) -> Inputs:
    """Format 1 left out an epoch's last, smaller batch of given answers. A run that began so keeps its schedule."""
    stored, size, rows = then["inputs"], config.data.train_batch_size, inputs.order.epoch_size
    if (
        stored["questions"] != [rows, inputs.fingerprint.train_questions]
        or not stored["epoch_size"] == rows // size * size < rows
    ):
        return inputs
    logger.info("As when this run began, each epoch leaves out the %d rows that do not fill a batch.", rows % size)
    order = inputs.order.with_full_batches(size)
    return replace(inputs, order=order, total_steps=config.trainer.total_training_steps or (order.size or 0) // size)


def skip_to_usable_rows(periods: list[Period], inputs: Inputs, streams: dict[str, dict[str, Any]]) -> None:
    """Format 1 left the long rows of a large dataset in its order, and passed over them as they came.

    Without them the order is another, so the epoch begins again and no row is missed.
    """
    stored, usable = periods[0]["inputs"], len(inputs.order.prompts)
    if (
        inputs.fingerprint.num_train_rows <= 10_000
        or usable == inputs.fingerprint.num_train_rows
        or stored["questions"] != [inputs.fingerprint.num_train_rows, inputs.fingerprint.train_questions]
    ):
        return
    logger.info("The rows that are too long are now dropped before the shuffle, so this epoch begins again.")
    for stream in streams.values():
        stream["position"] = stream["position"] // stored["epoch_size"] * inputs.order.epoch_size
    stored |= {"questions": [usable, inputs.fingerprint.train_questions], "epoch_size": inputs.order.epoch_size}
