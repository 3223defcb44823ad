"""A checkpoint's job.json, which holds the driver's state and a manifest of the other files.

This module writes it, verifies it, and upgrades those of earlier formats as it reads them.
"""

import json
import zlib
from pathlib import Path
from typing import Any

from verl_like.checkpoint.history import History, select_state_settings
from verl_like.checkpoint.manifest import build_manifest, find_corrupt_file
from verl_like.config.settings import redact_settings
from verl_like.errors import UserError
from verl_like.output import always_replace, atomic_write
from verl_like.training.digests import FileDigests, fsync

# Version 1 has Megatron's optimizer in a regular grid of shards. Its keys and shapes are 2's, so one loader reads both.
# Version 3 has the run's `history`, with no secret in it, where those before have only the last settings.
# Version 4 has each stream's state under `streams`, where those before have one position for the run.
# Version 5 has the draws that each stream has used ahead of its position, where those before used all in order.
FORMAT_VERSION = 5
UNNAMED_STREAM = "*"  # The one position of an earlier format, from which every stream goes on. It is never saved.
STATE_FILE = "job.json"
TIMED_SAVE_KEY = "saved_by_the_clock"  # Marks a checkpoint that only the timer asked for. Later saves prune those.
_REQUIRED_KEYS = ("progress", "models", "objects", "recoveries", "files", "checksum")


class CorruptCheckpoint(Exception):
    """A checkpoint's file is missing, cannot be read, or does not match its checksum. The message says which."""


def write_state(checkpoint: Path, state: dict[str, Any], from_workers: FileDigests) -> None:
    """Write job.json and flush the checkpoint to disk. All its other files must have been written."""
    state = {"format_version": FORMAT_VERSION, **state, "files": build_manifest(checkpoint, from_workers)}
    _write_with_checksum(checkpoint / STATE_FILE, state)
    fsync(checkpoint)


def exempt_from_pruning(checkpoint: Path) -> None:
    """Remove a checkpoint's mark as a timed save, so that later timed saves do not prune it."""
    state = json.loads((checkpoint / STATE_FILE).read_text())
    if state.pop(TIMED_SAVE_KEY, False):
        del state["checksum"]
        with atomic_write(checkpoint / STATE_FILE, always_replace) as new:
            _write_with_checksum(new, state)


def _write_with_checksum(file: Path, state: dict[str, Any]) -> None:
    file.write_text(json.dumps({**state, "checksum": _compute_checksum(state)}, indent=1))
    fsync(file)


def read_state(checkpoint: Path) -> dict[str, Any]:
    """Read job.json, verify its own checksum, and upgrade it to the current format. Raises CorruptCheckpoint."""
    try:
        state = json.loads((checkpoint / STATE_FILE).read_text())
        version = state["format_version"]
        is_newer = version > FORMAT_VERSION
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise CorruptCheckpoint(f"its {STATE_FILE} cannot be read ({error})") from None
    if is_newer:
        raise UserError(f"{checkpoint} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade.")
    required = [*_REQUIRED_KEYS, "history" if version >= 3 else "identity"]
    if version >= 4:
        required.append("streams")
    if missing := [name for name in required if name not in state]:
        raise CorruptCheckpoint(f"its {STATE_FILE} lacks {', '.join(missing)}")
    if state.pop("checksum") != _compute_checksum(state):
        raise CorruptCheckpoint(f"its {STATE_FILE} has changed")
    if version < 3:
        state["history"] = _migrate_identity(state.pop("identity"))
    if version < 4:
        _migrate_streams(state)
    if version < 5:
        for stream in state["streams"].values():
            stream["used_ahead"] = []
    return state


def verify_checkpoint(checkpoint: Path, *, with_optimizers: bool = True) -> dict[str, Any]:
    """Check a checkpoint's files against its manifest, and return its state. Raises CorruptCheckpoint.

    Without `with_optimizers`, each role's sharded training state is skipped, which only a resume reads.
    """
    state = read_state(checkpoint)
    files = {name: entry for name, entry in state["files"].items() if with_optimizers or "/state/" not in name}
    if reason := find_corrupt_file(checkpoint, files):
        raise CorruptCheckpoint(reason)
    return state


def list_checkpoints(run: Path) -> dict[int, Path]:
    """Return a run directory's committed checkpoints by step, in ascending order."""
    found = {path.name.removeprefix("global_step_"): path for path in run.glob("global_step_*")}
    return dict(sorted((int(step), path) for step, path in found.items() if step.isdecimal()))


def find_checkpoint(path: Path, key: str) -> tuple[Path, dict[str, Any]]:
    """Return the checkpoint at `path`, or the last one of the run there, with its state.

    The files that `from_pretrained` would read are verified. `key` is the config key that gave the path.
    """
    checkpoint = path if (path / STATE_FILE).exists() else next(reversed(list_checkpoints(path).values()), None)
    if checkpoint is None:
        raise UserError(f"{key}={path} is neither a checkpoint nor a run that has one. Name a global_step_N.")
    try:
        return checkpoint, verify_checkpoint(checkpoint, with_optimizers=False)
    except CorruptCheckpoint as error:
        raise UserError(f"{checkpoint} is damaged: {error}. Name another as {key}.") from None


def _migrate_identity(identity: dict[str, Any]) -> History:
    """Turn the `identity` of formats 1 and 2, a run's last settings and inputs, into a history of one entry."""
    settings = identity["settings"]
    inputs = {"model": identity["model"], "questions": identity["data"], "epoch_size": identity["epoch_size"]}
    # Those formats have only an adapter's path and no digest, so all that can be compared is whether there was one.
    inputs |= {name: None for name, path in settings.items() if name.endswith("lora_adapter_path") and not path}
    return [
        {"first_step": 1, "settings": redact_settings(settings), "inputs": inputs | select_state_settings(settings)}
    ]


def _migrate_streams(state: dict[str, Any]) -> None:
    """Move the run's one position, and each policy's caches among the objects, to the states of streams."""
    progress = state["progress"]
    streams: dict[str, dict[str, Any]] = {UNNAMED_STREAM: {}}
    for suffix, field in (("'s hints", "draft_hints"), ("'s worst scores", "worst_scores")):
        for name in [name for name in state["objects"] if name.endswith(suffix)]:
            streams.setdefault(name.removesuffix(suffix), {})[field] = state["objects"].pop(name)
    position = progress.pop("position")
    cursor = {
        "position": position,
        "num_draws": position,
        "seeds_by_row": True,
    }  # The position was also the next group's id.
    state["streams"] = {name: caches | cursor for name, caches in streams.items()}
    for which in ("first", "last"):
        progress[f"{which}_generations"] = progress.pop(f"{which}_answers")


def _compute_checksum(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state).encode())
