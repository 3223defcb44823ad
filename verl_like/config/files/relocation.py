"""Rewrites the paths of a saved run's config, so that it works from any working directory and in a copy of the run.

The run's own user gets the original of each file of code, edited or not, and the run's copy only of one that is gone.
A copied run directory uses its copies. A file that the command line names wins over both, if it exists.
"""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from verl_like.config.files.documents import set_relocations
from verl_like.config.files.references import Reference, list_config_references, list_document_references
from verl_like.config.files.run_config import RUN_CONFIG_FILE, find_run_directory, is_made_here
from verl_like.config.files.run_record import CODE_DIR, CodeRecord, read_periods
from verl_like.config.files.trees import KeyPath
from verl_like.config.provenance import (
    is_from_file,
    iter_settings,
    provenance_of,
    source_of,
    with_provenance,
    with_value,
)
from verl_like.config.schema import Config
from verl_like.config.secrets import sanitize_text
from verl_like.config.settings import as_dict
from verl_like.errors import ConfigError
from verl_like.plugins import add_import_roots, list_import_roots

logger = logging.getLogger(__name__)

_INPUT_KEY = re.compile(
    r"(data\.(train|val)_|eval\.)files(\.\d+)?|(?!.*_kwargs\.)(.+\.)?(model\.path|lora_adapter_path)"
    r"|teacher\.path|reward\.reward_model\.model_path|.+\.dist_checkpointing_path|trainer\.resume_from_path"
    r"|rollout\.(agent\.environments\.[^.]+\.)?python|eval\.(checkpoint|against|models\.[^.]+(\.path)?)"
)
_OUTPUTS = {("trainer", "rollout_data_dir"): "rollout_data", ("eval", "output"): "eval"}  # With a folder for each.
_SPLIT_SUFFIX = re.compile(r":\w[\w.-]*(\[.*\])?$")  # As in FOLDER:train[:90%].


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where a config was saved: what its relative paths meant then, and where its run is now."""

    working_directory: Path
    saved_run_directory: str  # `trainer.default_local_dir`, as the file had it.
    run: Path | None  # The run directory that holds the file, if it is in one.

    @property
    def first_location(self) -> Path:
        """Where the run directory was."""
        return _absolute(self.working_directory, self.saved_run_directory)

    def find_moved_run(self, config: Config) -> Path | None:
        """Return the run's present directory, if the config means that run and names another place."""
        key, configured = "trainer.default_local_dir", config.trainer.default_local_dir
        is_unchanged = source_of(config, key) != "command line" and as_dict(config)[key] == self.saved_run_directory
        return self.run if is_unchanged and _absolute(Path.cwd(), configured) != self.run else None

    def list_bases(self) -> list[Path]:
        """List where a relative path may start: the old working directory, or its place if it moved with the run."""
        bases, depth = [self.working_directory], len(self.first_location.parts) - len(self.working_directory.parts)
        if self.run and self.first_location.is_relative_to(self.working_directory) and depth < len(self.run.parts):
            bases.append(Path(*self.run.parts[: len(self.run.parts) - depth]))
        return bases

    def relocate_input(self, text: str) -> str:
        """Return the present path of a file or folder. What is not found, as a Hub name is not, stays as it is."""
        for place in dict.fromkeys((text, _SPLIT_SUFFIX.sub("", text))):
            candidates = [_absolute(base, place) for base in self.list_bases()]
            if self.run and candidates[0].is_relative_to(self.first_location):
                candidates.insert(0, self.run / candidates[0].relative_to(self.first_location))
            if found := next(filter(os.path.exists, candidates), None):
                return text if found == _absolute(Path.cwd(), place) else f"{found}{text.removeprefix(place)}"
        return text


def read_origin(file: Path, entries: list[Any]) -> Origin | None:
    """Read the origin of a config file, given the `origin` entry of each of its layers. Only a run writes one."""
    entry = next(filter(None, entries), None)
    if entry is None:
        return None
    try:
        directory, run = (entry[name].replace("\\${", "${") for name in ("working_directory", "run_directory"))
    except (KeyError, TypeError, AttributeError):
        raise ConfigError(f"`origin` in {file} says where its paths start. Restore it, or remove it.") from None
    folder = _absolute(Path.cwd(), str(file.parent))
    is_in_run = file.name == RUN_CONFIG_FILE and find_run_directory(folder) == folder
    return Origin(working_directory=Path(directory), saved_run_directory=run, run=folder if is_in_run else None)


def relocate_saved_config(config: Config, origin: Origin) -> Config:
    """Rewrite the paths that a saved config gives: its data, models, code and outputs."""
    config = with_provenance(config, saved_run=origin.run)
    for place, value in list(iter_settings(config)):
        if not (isinstance(value, str) and value and is_from_file(config, place)):
            continue
        if place in _OUTPUTS:
            config = _move(config, place, value, _relocate_output(config, origin, place, value))
        elif _INPUT_KEY.fullmatch(".".join(map(str, place))) and not _is_program_on_path(place, value):
            config = _move(config, place, value, origin.relocate_input(value))
    return _CodeLocator(origin.run, origin).relocate(config)


def restore_missing_code(config: Config) -> Config:
    """For a command that resumes a run, find the files that the command names and that are gone."""
    run = Path(config.trainer.default_local_dir).expanduser().absolute()
    resumes = config.trainer.resume_mode != "disable" and os.path.isdir(run) and any(run.glob("global_step_*"))
    return _CodeLocator(run, None).relocate(config) if resumes and provenance_of(config).saved_run != run else config


def is_copy(file: Path | None, run: Path) -> bool:
    """Whether a file is among a run's copies of code, and is no link to one elsewhere."""
    return file is not None and os.path.isfile(file) and file.resolve().is_relative_to(run.resolve() / CODE_DIR)


def _relocate_output(config: Config, origin: Origin, place: KeyPath, text: str) -> str:
    """Return where this command writes an output, so that it never writes among another run's."""
    run, old = _absolute(Path.cwd(), config.trainer.default_local_dir), _absolute(origin.working_directory, text)
    if not origin.run or _absolute(Path.cwd(), text).is_relative_to(run):
        return text
    if old.is_relative_to(origin.first_location):
        return str(run / old.relative_to(origin.first_location))
    if run == origin.run and is_made_here(run):
        return text if old == _absolute(Path.cwd(), text) else str(old)
    return str(run / _OUTPUTS[place])


class _CodeLocator:
    """Chooses between the originals of a run's code and its copies. `origin` is that of a saved config, if any."""

    def __init__(self, run: Path | None, origin: Origin | None) -> None:
        periods = read_periods(run) if run else []
        self._run, self._origin = run or Path(), origin
        self._record = periods[-1].code if periods else CodeRecord()
        self._is_own = bool(run and is_made_here(run))
        self._copies, self._originals = self._run / self._record.copies, Path(self._record.originals)
        self._uses_copies = self._uses_originals = False

    def relocate(self, config: Config) -> Config:
        """Rewrite the config's references, and log the copies that it then uses."""
        for reference in list_config_references(config):
            is_saved = bool(self._origin) and is_from_file(config, reference.place)
            if is_saved or not self._origin:
                config = _move(config, reference.place, reference.text, self._locate(reference, is_saved))
        roots = self._record.import_roots
        if self._uses_originals or (self._uses_copies and self._is_own):
            add_import_roots(self._originals / root for root in roots)
        if self._uses_copies:
            copied = [(self._copies / root).resolve() for root in roots]
            add_import_roots(filter(self._is_among_copies, copied), is_first=not self._is_own)
            self._log_copies()
        return config

    def _is_among_copies(self, path: Path) -> bool:
        return path.resolve().is_relative_to(self._copies.resolve())

    def _log_copies(self) -> None:
        """Name the files that are on disk, whatever the record lists."""
        files = (file for file in self._copies.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
        names = sorted(str(file.relative_to(self._copies)) for file in files)
        if self._is_own:
            names = [name for name in names if not (self._originals / name).exists()]
        reason = "as the originals are gone" if self._is_own else "whose code may run"
        logger.warning("%s", sanitize_text(f"Using the run's copies in {self._copies}, {reason}: {', '.join(names)}"))

    def _locate(self, reference: Reference, is_saved: bool, depth: int = 0) -> str:
        """Return the text that names a reference's file now. Those in a document are located with it."""
        directories = list_import_roots() if reference.is_module_name else [Path.cwd()]
        here = reference.find(*directories)
        file = here if here and not is_saved else self._find_recorded(reference) or self._find_unrecorded(reference)
        if file and reference.kind == "document" and depth < 2:
            inner = list_document_references(file)
            moved = {each.text: self._locate(each, is_saved or file != here, depth + 1) for each in inner}
            set_relocations(file, {old: new for old, new in moved.items() if old != new})
        if not file and self._origin and reference.kind == "argument" and re.search(r"[./]", reference.text):
            return self._origin.relocate_input(reference.text)
        return reference.pointing_at(file) if file and file != here else reference.text

    def _find_recorded(self, reference: Reference) -> Path | None:
        if not (name := self._record.names.get(reference.text)):
            return None
        if self._is_own and os.path.isfile(self._originals / name):
            self._uses_originals = True
            return self._originals / name
        first_location = self._origin.first_location if self._origin else self._run
        if self._is_own and (self._originals / name).is_relative_to(first_location):  # The run has been renamed.
            renamed = self._run / (self._originals / name).relative_to(first_location)
            if os.path.isfile(renamed):
                return renamed
        if self._is_own and not self._originals.is_dir() and (moved := self._find_unrecorded(reference)):
            return moved  # The whole project has moved, with the run in it.
        if is_copy(self._copies / name, self._run) and self._is_among_copies(self._copies / name):
            self._uses_copies = True
            return (self._copies / name).resolve()
        return None

    def _find_unrecorded(self, reference: Reference) -> Path | None:
        for base in self._origin.list_bases() if self._origin else ():
            if file := reference.find(base):
                if reference.is_module_name:
                    add_import_roots([base])
                return file
        return None


def _move(config: Config, place: KeyPath, old: str, new: str) -> Config:
    if new == old:
        return config
    return with_provenance(with_value(config, place, new), relocated=provenance_of(config).relocated | {place})


def _is_program_on_path(place: KeyPath, text: str) -> bool:
    return place[-1] == "python" and "/" not in text


def _absolute(base: Path, text: str) -> Path:
    return Path(os.path.normpath(base / os.path.expanduser(text)))
