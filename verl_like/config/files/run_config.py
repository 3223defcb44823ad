"""Finds the run directory that a path belongs to, and tells the directory that training wrote from a copy of it."""

import json
import os
from contextlib import suppress
from pathlib import Path

from verl_like.output import always_replace, write_text

# Names in a run directory.
RUN_CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.jsonl"
FINAL_MODEL_DIR = "final_model"
BEST_MODEL_DIR = "best_model"
TRUST_MARKER = ".made_here"

_MODEL_FILES = ("config.json", "adapter_config.json")


def find_run_directory(path: Path) -> Path | None:
    """Return the run directory that `path` is, or is a checkpoint, final model or best model of.

    A downloaded model's folder is no run directory, whatever files it holds.
    """
    for run in (path, *path.parents[:3]):
        top = path.relative_to(run).parts[:1]
        belongs_to_run = not top or top[0] == BEST_MODEL_DIR or top[0].startswith(("final_", "global_step_"))
        if belongs_to_run and (run / RUN_CONFIG_FILE).is_file() and (run / METRICS_FILE).is_file():
            is_model_folder = any((run / name).exists() for name in _MODEL_FILES)
            return None if is_model_folder and not is_made_here(run) else run
    return None


def write_trust_marker(run: Path) -> None:
    """Write the trust marker, which records that this user trains in this very directory."""
    write_text(run / TRUST_MARKER, json.dumps(_directory_identity(run)), always_replace)


def _directory_identity(run: Path) -> list[int]:
    """Identify a run directory by its lock file's inode. A rename keeps that, and no copy or download can."""
    lock = (run / ".lock").stat()
    return [lock.st_ino, lock.st_ctime_ns, lock.st_uid]


def is_made_here(run: Path) -> bool:
    """Whether this user trained the run in this very directory, which its trust marker shows."""
    with suppress(OSError, ValueError), (run / TRUST_MARKER).open() as file:
        identity = _directory_identity(run)
        owner = identity[-1]
        return json.loads(file.read(200)) == identity and owner == os.getuid()
    return False


def is_download(run: Path) -> bool:
    """Whether the Hub's client downloaded a run, to its cache or to a folder of the user's."""
    config = run.resolve() / RUN_CONFIG_FILE
    return any(
        (folder.name == "snapshots" and "--" in folder.parent.name)
        or os.path.exists(folder / ".cache/huggingface/download" / f"{config.relative_to(folder)}.metadata")
        for folder in config.parents
    )
