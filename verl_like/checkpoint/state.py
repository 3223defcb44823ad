"""A checkpoint's job.json: writing it, checking it, and reading those of earlier formats."""

import json
import zlib
from pathlib import Path
from typing import Any

from verl_like.checkpoint.history import state_settings
from verl_like.checkpoint.manifest import damaged_file, manifest, sync
from verl_like.config.settings import redacted
from verl_like.errors import UserError
from verl_like.output import always_replace, atomic_write

# Version 1 has Megatron's optimizer in a regular grid of shards. Its keys and shapes are 2's, so one loader reads both.
# Version 3 has the run's `history`, with no secret in it, where those before have only the last settings.
# Version 4 has each stream's state under `streams`, where those before have one position for the run.
FORMAT_VERSION = 4
UNNAMED_STREAM = "*"  # The one stream of an earlier format. The first stream that a dataflow asks for takes its state.
STATE = "job.json"
BY_THE_CLOCK = "saved_by_the_clock"
_FIELDS = ("progress", "models", "objects", "recoveries", "files", "checksum")


class Damaged(Exception):
    pass


def write_state(checkpoint: Path, state: dict[str, Any]) -> None:
    """Once all its other files are written."""
    state = {"format_version": FORMAT_VERSION, **state, "files": manifest(checkpoint)}
    _write(checkpoint / STATE, state)
    sync(checkpoint)


def exempt_from_pruning(checkpoint: Path) -> None:
    """Take away the mark that lets a later save prune it."""
    state = json.loads((checkpoint / STATE).read_text())
    if state.pop(BY_THE_CLOCK, False):
        del state["checksum"]
        with atomic_write(checkpoint / STATE, always_replace) as new:
            _write(new, state)


def _write(file: Path, state: dict[str, Any]) -> None:
    file.write_text(json.dumps({**state, "checksum": _checksum(state)}, indent=1))
    sync(file)


def read_state(checkpoint: Path) -> dict[str, Any]:
    """In the form of this release."""
    try:
        state = json.loads((checkpoint / STATE).read_text())
        is_newer = (version := state["format_version"]) > FORMAT_VERSION
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise Damaged(f"its {STATE} cannot be read ({error})") from None
    if is_newer:
        raise UserError(f"{checkpoint} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade.")
    required = [*_FIELDS, "history" if version >= 3 else "identity"]
    if version >= 4:
        required.append("streams")
    if missing := [name for name in required if name not in state]:
        raise Damaged(f"its {STATE} lacks {', '.join(missing)}")
    if state.pop("checksum") != _checksum(state):
        raise Damaged(f"its {STATE} has changed")
    if version < 3:
        state["history"] = [_period_of(state.pop("identity"))]
    if version < 4:
        _migrate_streams(state)
    return state


def verified_state(checkpoint: Path, with_optimizers: bool = True) -> dict[str, Any]:
    state = read_state(checkpoint)
    files = {name: known for name, known in state["files"].items() if with_optimizers or "/state/" not in name}
    if fault := damaged_file(checkpoint, files):
        raise Damaged(fault)
    return state


def checkpoints_in(run: Path) -> dict[int, Path]:
    found = {path.name.removeprefix("global_step_"): path for path in run.glob("global_step_*")}
    return dict(sorted((int(step), path) for step, path in found.items() if step.isdecimal()))


def find_checkpoint(path: Path, key: str) -> tuple[Path, dict[str, Any]]:
    """A checkpoint, or a run's last, with its state. What `from_pretrained` would read of it is verified."""
    checkpoint = path if (path / STATE).exists() else next(reversed(checkpoints_in(path).values()), None)
    if checkpoint is None:
        raise UserError(f"{key}={path} is neither a checkpoint nor a run that has one. Name a global_step_N.")
    try:
        return checkpoint, verified_state(checkpoint, with_optimizers=False)
    except Damaged as fault:
        raise UserError(f"{checkpoint} is damaged: {fault}. Name another as {key}.") from None


def _period_of(identity: dict[str, Any]) -> dict[str, Any]:
    settings = identity["settings"]
    inputs = {"model": identity["model"], "questions": identity["data"], "epoch_size": identity["epoch_size"]}
    # It knew an adapter only by its path, so all that is known is whether there was one.
    inputs |= {name: None for name, path in settings.items() if name.endswith("lora_adapter_path") and not path}
    return {"first_step": 1, "settings": redacted(settings), "inputs": inputs | state_settings(settings)}


def _migrate_streams(state: dict[str, Any]) -> None:
    """Move the run's one position, and each policy's caches among the objects, to the states of streams."""
    progress, streams = state["progress"], dict[str, dict[str, Any]]()
    for suffix, field in (("'s hints", "draft_hints"), ("'s worst scores", "worst_scores")):
        for name in [name for name in state["objects"] if name.endswith(suffix)]:
            streams.setdefault(name.removesuffix(suffix), {})[field] = state["objects"].pop(name)
    position = progress.pop("position")
    cursor = {"position": position, "num_draws": position}  # The position was also the next group's id.
    state["streams"] = {name: caches | cursor for name, caches in (streams or {UNNAMED_STREAM: {}}).items()}
    for which in ("first", "last"):
        progress[f"{which}_generations"] = progress.pop(f"{which}_answers")


def _checksum(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state).encode())
