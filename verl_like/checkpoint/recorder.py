"""Writes a run's record.json and its copies of the user's code, and logs how a command differs from an earlier one."""

import hashlib
import importlib.metadata
import json
import logging
import os
import platform
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from itertools import count
from pathlib import Path
from typing import Any

from verl_like.checkpoint.run_files import FileLedger
from verl_like.checkpoint.user_code import collect_user_code
from verl_like.config import Config
from verl_like.config.files.run_record import CODE_DIR, RECORD_FILE, CodeRecord, Period, read_periods, serialize_periods
from verl_like.config.provenance import iter_settings, provenance_of
from verl_like.config.secrets import sanitize_text
from verl_like.config.sections.data import is_reasoning_gym
from verl_like.data.reasoning_gym.request import Use
from verl_like.data.sources import open_source
from verl_like.errors import UserError
from verl_like.models.loading import ModelSource
from verl_like.models.lora.stored import find_adapter_commit
from verl_like.output import atomic_write, never_replace
from verl_like.sampling.inputs import Inputs
from verl_like.training.digests import digest_file

logger = logging.getLogger(__name__)

# Those whose version can change what is computed.
_MAIN_PACKAGES = (
    *("torch", "transformers", "tokenizers", "numpy", "peft", "bitsandbytes", "megatron-core", "triton", "flash-attn"),
    *("vllm", "sglang", "jinja2", "math-verify", "reasoning-gym", "llguidance"),
)
_MODEL_SUFFIXES = (".safetensors", ".bin", ".json", ".jinja", ".model", ".txt", ".py")
_MAX_HASHED_MODEL_BYTES = 2**31  # Some seconds of SHA-256. The weight files of a larger model are sampled.
_SAMPLED_BYTES = 2**24
_LIST_PACKAGES = (
    "import importlib.metadata as m, json; print(json.dumps([[d.name, d.version] for d in m.distributions()]))"
)


class RunRecorder:
    """Describes the command that is training, as one period of the run's record. Nothing is read until it begins."""

    def __init__(self, config: Config, inputs: Inputs, first_step: int) -> None:
        self._config, self._inputs, self._first_step = config, inputs, first_step
        self._sources = {"model.path": inputs.source}

    def add_model(self, source: ModelSource) -> None:
        """Record the model that a role starts from."""
        if all(source.path != other.path for other in self._sources.values()):
            self._sources.setdefault(source.key, source)

    @cached_property
    def _described(self) -> tuple[Period, dict[str, bytes]]:
        config, code = self._config, collect_user_code(self._config)
        models = {key: _describe_model(source.path, source.revision) for key, source in self._sources.items()}
        for place, adapter in iter_settings(config):
            if adapter and place[-1] == "lora_adapter_path":
                models[".".join(place)] = _describe_model(adapter, find_adapter_commit(adapter))
        period = Period(
            first_step=self._first_step,
            verl_like=_list_packages().get("verl-like", "unknown"),
            python=platform.python_version(),
            platform=platform.platform(),
            data={
                "data.train_files": [self._describe_data(name, "train") for name in config.data.train_files],
                "data.val_files": [self._describe_data(name, "validation") for name in config.data.val_files],
            },
            models=models,
            code=code.record,
            packages=_list_packages(),
            engine_packages=_list_packages_of(config.rollout.python) if config.rollout.python else None,
        )
        return period, code.contents

    def _describe_data(self, name: str, use: Use) -> dict[str, Any]:
        if commit := self._inputs.fingerprint.commits.get(name):
            return {"name": name, "commit": commit}
        if not is_reasoning_gym(name):
            with suppress(OSError, UserError):  # It has been read, and may since have moved.
                if files := [Path(file).expanduser() for file in open_source(name, use).files]:
                    return {"sha256": {file.name: _hash_file(file) for file in files if file.is_file()}}
        return {"name": Path(name).name}

    def log_differences(self, resumed_run: Path | None) -> None:
        """Log what differs from the run that this command resumes, or else from the one whose config it was given."""
        current, _ = self._described
        run = resumed_run or provenance_of(self._config).saved_run
        periods = read_periods(run) if run else []
        if resumed_run:
            periods = [period for period in periods if period.first_step < self._first_step] or periods
        if not (run and periods):
            return
        earlier = periods[-1]
        if notes := list(_compare(earlier, current)):
            logger.warning("This command differs from %s in: %s.", run / RECORD_FILE, sanitize_text("; ".join(notes)))
        elif not resumed_run:
            logger.info("The data, models, code and main packages are those of %s.", run / RECORD_FILE)

    def write(self, run: Path, ledger: FileLedger) -> None:
        """Write the copies of the code, unless the run has them already, and add a period if anything has changed."""
        period, contents = self._described
        copies = _write_copies(run, contents, Path(period.code.originals)) if contents else ""
        periods = [each for each in read_periods(run) if each.first_step < period.first_step]
        names = (_carry_over_names(periods[-1].code, period.code) if periods else {}) | period.code.names
        period = period.model_copy(update={"code": period.code.model_copy(update={"copies": copies, "names": names})})
        if not periods or periods[-1].model_copy(update={"first_step": period.first_step}) != period:
            periods.append(period)
        ledger.write(run / RECORD_FILE, serialize_periods(periods))


def _write_copies(run: Path, contents: dict[str, bytes], originals: Path) -> str:
    """Return the first `code/N` that holds these files, which is written if none does. None is ever changed."""
    for number in count(1):
        folder = run / CODE_DIR / str(number)
        if not os.path.lexists(folder):
            with atomic_write(folder, never_replace) as staged:
                for name, content in contents.items():
                    (staged / name).parent.mkdir(parents=True, exist_ok=True)
                    (staged / name).write_bytes(content)
                    if os.access(originals / name, os.X_OK):  # A command may start with it.
                        (staged / name).chmod((staged / name).stat().st_mode | 0o111)
        with suppress(OSError):
            if all((folder / name).read_bytes() == content for name, content in contents.items()):
                break
    return f"{CODE_DIR}/{number}"


def _carry_over_names(old: CodeRecord, new: CodeRecord) -> dict[str, str]:
    """Return the earlier names of the files that are unchanged, by which the first command still finds their copies."""
    by_digest = {digest: name for name, digest in new.sha256.items()}
    digests = {text: old.sha256.get(name, "") for text, name in old.names.items()}
    return {text: by_digest[digest] for text, digest in digests.items() if digest in by_digest}


def _compare(old: Period, new: Period) -> Iterator[str]:
    yield from (f"the content of {key}" for key in new.data if _list_hashes(old, key) != _list_hashes(new, key))
    for key in old.models.keys() & new.models.keys():
        before, after = old.models[key], new.models[key]
        if "commit" in before and before.get("name") == after.get("name") and before != after:
            remedy = f" (set model.revision={before['commit']})" if key == "model.path" else ""
            yield f"the commit of {key}{remedy}"
        elif before != after:
            yield f"the files of {key}"
    if changed := _list_changed_files(old.code, new.code):
        yield f"the code of {', '.join(changed)}"
    for use in old.code.objects.keys() - new.code.objects.keys():
        yield f"the {use}, which was {old.code.objects[use]}"
    versions: list[tuple[str, str | None, str | None]] = [("verl_like", old.verl_like, new.verl_like)]
    versions.append(("Python", old.python, new.python))
    for name in _MAIN_PACKAGES:
        versions.append((name, old.packages.get(name), new.packages.get(name)))
        if old.engine_packages and new.engine_packages:
            versions.append((f"the engine's {name}", old.engine_packages.get(name), new.engine_packages.get(name)))
    yield from (f"{name} {was or 'absent'} -> {now or 'absent'}" for name, was, now in versions if was != now)


def _list_hashes(period: Period, key: str) -> list[Any]:
    """List what identifies each source of data, without the names of local files, which may change."""
    return [list(entry["sha256"].values()) if "sha256" in entry else entry for entry in period.data.get(key, [])]


def _list_changed_files(old: CodeRecord, new: CodeRecord) -> list[str]:
    """Name the files whose content only one of the two has, wherever they lie."""
    differing = set(old.sha256.values()) ^ set(new.sha256.values())
    return sorted({name for record in (old, new) for name, digest in record.sha256.items() if digest in differing})


def _describe_model(location: str, commit: str | None) -> dict[str, Any]:
    folder = Path(location).expanduser()
    if not folder.is_dir():
        return {"name": location, "commit": commit}
    files = sorted(file for file in folder.iterdir() if file.suffix in _MODEL_SUFFIXES and file.is_file())
    is_large = sum(file.stat().st_size for file in files) > _MAX_HASHED_MODEL_BYTES
    sampled = [file for file in files if is_large and file.stat().st_size > _SAMPLED_BYTES]
    description: dict[str, Any] = {"sha256": {file.name: _hash_file(file) for file in files if file not in sampled}}
    if sampled:
        description["size_and_sampled_crc32"] = {file.name: digest_file(file, _SAMPLED_BYTES) for file in sampled}
    return description


def _hash_file(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@cache
def _list_packages() -> dict[str, str]:
    metadata = (distribution.metadata.json for distribution in importlib.metadata.distributions())
    return _by_name([(each.get("name"), each.get("version")) for each in metadata])


def _list_packages_of(python: str) -> dict[str, str] | None:
    with suppress(OSError, ValueError, subprocess.SubprocessError):  # Starting the engine reports a bad interpreter.
        command = [shutil.which(os.path.expanduser(python)) or python, "-P", "-c", _LIST_PACKAGES]
        return _by_name(json.loads(subprocess.run(command, capture_output=True, timeout=60, check=True).stdout))
    return None


def _by_name(versions: list[Any]) -> dict[str, str]:
    """Sort packages by their normalized names. Of two with one name, the first is the one that Python imports."""
    named = {name.lower().replace("_", "-"): version for name, version in reversed(versions) if name and version}
    return dict(sorted(named.items()))
