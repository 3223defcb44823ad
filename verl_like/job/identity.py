"""Whether a command continues the run that a checkpoint came from, and what it changes."""

import logging
from pathlib import Path
from typing import Any

from verl_like.config import Config
from verl_like.config.keys import leaves
from verl_like.config.schema import DATAFLOWS, LoraKeys
from verl_like.errors import UserError
from verl_like.job.inputs import Inputs
from verl_like.job.manifest import digest
from verl_like.tracking.metrics import plain

logger = logging.getLogger(__name__)

_UNREPORTED = ("trainer.resume_mode", "trainer.resume_from_path", "trainer.val_only")
_OF_AN_ADAPTER = vars(LoraKeys())
_START_OVER = "use a new trainer.default_local_dir, or set trainer.resume_mode=disable"


def identity(config: Config, inputs: Inputs) -> dict[str, Any]:
    """Files are known by their content, so they may move."""
    model = Path(inputs.source.path)
    weights = sorted(file for pattern in ("*.safetensors", "*.bin") for file in model.glob(pattern))
    return plain(
        {
            "settings": {name: value for name, value, _ in leaves(config)},
            "model": [digest(file, 2**22) for file in weights] if model.is_dir() else inputs.source.path,
            "data": [len(inputs.order.prompts), inputs.data_checksum],
            "epoch_size": inputs.order.epoch_size,
        }
    )


def resumed_position(checkpoint: Path, then: dict[str, Any], now: dict[str, Any], position: int) -> int:
    """Where in the data to go on. It reports what has changed, and refuses what leaves the saved state no meaning."""
    old, new = then["settings"], now["settings"]
    changed = [name for name in new if name in old and old[name] != new[name] and name not in _UNREPORTED]
    if then["model"] != now["model"]:
        raise UserError(
            f"{checkpoint} was trained from {old['model.path']}, and model.path={new['model.path']} is another model. "
            f"Set it back, or {_START_OVER}."
        )
    if "algorithm.dataflow" in changed and all(side["algorithm.dataflow"] in DATAFLOWS for side in (old, new)):
        raise UserError(
            f"{checkpoint} holds the state of algorithm.dataflow={old['algorithm.dataflow']}. "
            f"Set it back, or {_START_OVER}."
        )
    if adapted := [name for name in changed if name.rpartition(".")[2] in _OF_AN_ADAPTER and _has_lora(name, old, new)]:
        raise UserError(f"{checkpoint} was trained with {adapted[0]}={old[adapted[0]]}. Set it back, or {_START_OVER}.")
    if changed:
        logger.warning(
            "Changed since the checkpoint: %s", "; ".join(f"{name}: {old[name]} -> {new[name]}" for name in changed)
        )
    reordered = [name for name in ("trainer.seed", "data.shuffle") if name in changed]
    if then["data"] == now["data"] and not reordered:
        epoch, place = divmod(position, then["epoch_size"])
        return epoch * now["epoch_size"] + min(place, now["epoch_size"])
    cause = " and ".join(reordered) or "the prompts of data.train_files"
    if new["trainer.resume_mode"] != "resume_path":
        raise UserError(
            f"{checkpoint} marks a place in the order of the data, and that changes with {cause}. Set it back, or "
            f"{_START_OVER}. To keep the models and start the data afresh, set trainer.resume_mode=resume_path "
            f"trainer.resume_from_path={checkpoint}."
        )
    logger.warning("The data starts afresh, since its order changes with %s.", cause)
    return 0


def _has_lora(key: str, *sides: dict[str, Any]) -> bool:
    section = key.rpartition(".")[0]
    return any(side.get(f"{section}.{leaf}") for side in sides for leaf in ("lora_rank", "lora_adapter_path"))
