"""Finding the run that a path lies in, and whether its config may run code.

`eval` and `generate` take a run's config unasked. A folder that was downloaded can look like a run, so a config is
trusted only in the directory that wrote it.
"""

import json
import os
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from verl_like.config.keys import leaves
from verl_like.config.provenance import source_of
from verl_like.config.schema import Config
from verl_like.errors import ConfigError
from verl_like.output import always_replace, write_text

CONFIG, FINAL, BEST = "config.yaml", "final_model", "best_model"
STAMP = ".made_here"

_OF_A_MODEL = ("config.json", "adapter_config.json")
_REWARD_FILE = "reward.custom_reward_function.path"
# Of the keys that sampling reads, those that name code, or a server that is sent a key from the environment.
_RUN_CODE = (
    *("model.trust_remote_code", "rollout.python", "rollout.engine_kwargs.*", "rollout.agent.environments"),
    *("rollout.agent.graphs", "rollout.multi_turn.*_config_path", "rollout.multi_turn.tools", _REWARD_FILE),
    *("rollout.remote.urls", "rollout.remote.dns_name", "reward.judge.url"),
)


def run_of(path: Path) -> Path | None:
    """The run directory that this is, or whose checkpoint, final or best model it is. A model's folder is none."""
    for run in (path, *path.parents[:3]):
        inside = path.relative_to(run).parts[:1]
        is_its_own = not inside or inside[0] in (FINAL, BEST) or inside[0].startswith("global_step_")
        if is_its_own and (run / CONFIG).is_file() and (run / "metrics.jsonl").is_file():
            return None if any((run / name).exists() for name in _OF_A_MODEL) and not _is_made_here(run) else run
    return None


def stamp(run: Path) -> None:
    """Record that this user trains in this very directory."""
    write_text(run / STAMP, json.dumps(_identity(run)), always_replace)


def _identity(run: Path) -> list[int]:
    """A rename keeps it, and no copy, archive or download can have it."""
    lock = (run / ".lock").stat()
    return [lock.st_ino, lock.st_ctime_ns, lock.st_uid]


def _is_made_here(run: Path) -> bool:
    with suppress(OSError, ValueError), (run / STAMP).open() as file:
        return json.loads(file.read(200)) == (identity := _identity(run)) and identity[-1] == os.getuid()
    return False


def check_trusted(config: Config, run: Path) -> None:
    """Refuse the code that a run from elsewhere names. `config` is that run's, with the user's overrides."""
    if _is_made_here(run):
        return
    for name, value, _ in leaves(config):
        is_harmless = not value or value == ["calculator"] or (name == _REWARD_FILE and _is_own_reward(config, run))
        if not is_harmless and source_of(config, name) == "file" and any(fnmatchcase(name, p) for p in _RUN_CODE):
            raise ConfigError(
                f"{run / CONFIG} sets {name}, and nothing shows that you trained this run here. It could run code, "
                f"or send a key to a server. If you trust it, add --config-name {run / CONFIG}."
            )


def _is_own_reward(config: Config, run: Path) -> bool:
    """A file that did not come with the run, and is no library function that the config's arguments could misuse."""
    settings = config.reward.custom_reward_function
    named, written_to = Path(str(settings.path)), Path(config.trainer.default_local_dir)
    file, run = named.expanduser().resolve(), run.resolve()
    # A download that held both would be a folder that the user is not working in, and could not know its own place.
    is_in_place = named.is_absolute() and written_to.is_absolute() and written_to.resolve() == run
    is_apart = Path.cwd().is_relative_to(os.path.commonpath([file, run]))
    if file.suffix != ".py" or file.is_relative_to(run) or not (is_apart or is_in_place):
        return False
    with suppress(OSError):
        return not settings.reward_kwargs or b"solution_str" in file.read_bytes()
    return False
