"""Finds the run directory that a path belongs to, and decides whether that run's config may run code.

`eval` and `generate` load a run's config implicitly. A downloaded folder can look like a run, so a config is trusted
only in the directory that training wrote it to.
"""

import json
import os
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from verl_like.config.keys import iter_keys
from verl_like.config.provenance import source_of
from verl_like.config.schema import Config
from verl_like.errors import ConfigError
from verl_like.output import always_replace, write_text

# Names in a run directory.
RUN_CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.jsonl"
FINAL_MODEL_DIR = "final_model"
BEST_MODEL_DIR = "best_model"
TRUST_MARKER = ".made_here"

_MODEL_FILES = ("config.json", "adapter_config.json")
_REWARD_FILE_KEY = "reward.custom_reward_function.path"
# A reward function of verl's kind takes the first, and one of TRL's kind either of the others.
_REWARD_PARAMETER = re.compile(rb"solution_str|\bdef \w+\([^)]*\b(completions|completion_ids)\b")
# The keys that generation reads and that name code to run, or a server that is sent a key from the environment.
_UNSAFE_KEY_PATTERNS = (
    "model.trust_remote_code",
    "rollout.python",
    "rollout.engine_kwargs.*",
    "rollout.agent.environments",
    "rollout.agent.graphs",
    "rollout.agent.programs",
    "rollout.agent.gateway.*",
    "rollout.multi_turn.*_config_path",
    "rollout.multi_turn.tools",
    _REWARD_FILE_KEY,
    "rollout.remote.urls",
    "rollout.remote.dns_name",
    "reward.judge.url",
    "reward.sandbox_fusion.url",
)


def find_run_directory(path: Path) -> Path | None:
    """Return the run directory that `path` is, or is a checkpoint, final model or best model of.

    A downloaded model's folder is no run directory, whatever files it holds.
    """
    for run in (path, *path.parents[:3]):
        top = path.relative_to(run).parts[:1]
        belongs_to_run = not top or top[0] == BEST_MODEL_DIR or top[0].startswith(("final_", "global_step_"))
        if belongs_to_run and (run / RUN_CONFIG_FILE).is_file() and (run / METRICS_FILE).is_file():
            is_model_folder = any((run / name).exists() for name in _MODEL_FILES)
            return None if is_model_folder and not _has_valid_trust_marker(run) else run
    return None


def write_trust_marker(run: Path) -> None:
    """Write the trust marker, which records that this user trains in this very directory."""
    write_text(run / TRUST_MARKER, json.dumps(_directory_identity(run)), always_replace)


def _directory_identity(run: Path) -> list[int]:
    """Identify a run directory by its lock file's inode. A rename keeps that, and no copy or download can."""
    lock = (run / ".lock").stat()
    return [lock.st_ino, lock.st_ctime_ns, lock.st_uid]


def _has_valid_trust_marker(run: Path) -> bool:
    with suppress(OSError, ValueError), (run / TRUST_MARKER).open() as file:
        identity = _directory_identity(run)
        owner = identity[-1]
        return json.loads(file.read(200)) == identity and owner == os.getuid()
    return False


def check_trusted(config: Config, run: Path) -> None:
    """Refuse an untrusted run's config if it names code or a server. `config` includes the user's overrides."""
    if _has_valid_trust_marker(run):
        return
    for name, value, _ in iter_keys(config):
        is_harmless = not value or value == ["calculator"] or (name == _REWARD_FILE_KEY and _is_own_reward(config, run))
        is_unsafe_key = any(fnmatchcase(name, pattern) for pattern in _UNSAFE_KEY_PATTERNS)
        if is_unsafe_key and not is_harmless and source_of(config, name) == "file":
            file = run / RUN_CONFIG_FILE
            raise ConfigError(
                f"{file} sets {name}, and nothing shows that you trained this run here. It could run code, "
                f"or send a key to a server. If you trust it, add --config-name {file}."
            )


def _is_own_reward(config: Config, run: Path) -> bool:
    """Whether the reward file is the user's own.

    It must not have come with the run, nor be a library whose functions the config's `reward_kwargs` could misuse.
    """
    settings = config.reward.custom_reward_function
    configured_file = Path(str(settings.path))
    configured_run = Path(config.trainer.default_local_dir)
    file = configured_file.expanduser().resolve()
    run = run.resolve()
    # Either of these shows that the file and the run were not downloaded together. A download cannot know its own
    # absolute path, and it is a folder that the user is not working in.
    is_at_saved_path = (
        configured_file.is_absolute() and configured_run.is_absolute() and configured_run.resolve() == run
    )
    is_in_working_tree = Path.cwd().is_relative_to(os.path.commonpath([file, run]))
    if file.suffix != ".py" or file.is_relative_to(run) or not (is_in_working_tree or is_at_saved_path):
        return False
    with suppress(OSError):
        return not settings.reward_kwargs or bool(_REWARD_PARAMETER.search(file.read_bytes()))
    return False
