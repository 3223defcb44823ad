"""What the config of a run that was trained elsewhere may ask of `eval` and `generate`, which load it implicitly.

It may run the code that the run holds copies of, which the log names. Anything else that runs code, or sends a key
from the environment to a server, needs `--config-name`.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from verl_like.config.files.documents import parse_document
from verl_like.config.files.references import Reference, follow_documents, list_config_references
from verl_like.config.files.relocation import is_copy
from verl_like.config.files.run_config import RUN_CONFIG_FILE, is_download, is_made_here
from verl_like.config.files.run_record import read_periods
from verl_like.config.files.trees import KeyPath, iter_leaves
from verl_like.config.provenance import is_from_file, iter_settings, provenance_of
from verl_like.config.schema import Config
from verl_like.errors import ConfigError

# The keys that generation reads, and that name an interpreter, a model's code or a server.
_UNSAFE_KEY = re.compile(
    r"model\.trust_remote_code|rollout\.(agent\.environments\..+\.)?python|rollout\.(engine_kwargs|agent\.gateway)\..*"
    r"|rollout\.remote\.(urls(\.\d+)?|dns_name)|reward\.(judge|sandbox_fusion)\.url|eval\.models(\..+)?\.url"
)
_SERVER_ENTRY = re.compile(r"(tools\.\d+\.(mcp|config)|mcpServers\..+)\.\w*url")
_TRAINING_SECTIONS = ("algorithm", "actor")  # Generation loads no code of theirs.
# A reward function of verl's kind takes the first, and one of TRL's kind either of the others.
_REWARD_PARAMETER = re.compile(rb"solution_str|\bdef \w+\([^)]*\b(completions|completion_ids)\b")


def check_trusted(config: Config, run: Path) -> None:
    """Refuse what a run's config may not ask for. `config` includes the user's overrides."""
    if is_made_here(run):
        return
    for place in _find_unsafe_settings(config, run):
        file, name = run / RUN_CONFIG_FILE, ".".join(part for part in place if isinstance(part, str))
        problem = "the run was downloaded from the Hub" if is_download(run) else "you did not train this run here"
        raise ConfigError(
            f"{file} sets {name}, and {problem}. It could run code that is not a local run's own copy, or send a key "
            f"to a server. If you trust it, add --config-name {file}."
        )


def _find_unsafe_settings(config: Config, run: Path) -> Iterator[KeyPath]:
    for place, value in iter_settings(config):
        if value and _UNSAFE_KEY.fullmatch(".".join(map(str, place))) and is_from_file(config, place):
            yield place
    references = [
        each
        for each in list_config_references(config)
        if each.kind != "text" and each.place[0] not in _TRAINING_SECTIONS and is_from_file(config, each.place)
    ]
    for reference in references:
        if reference.kind == "module" and _is_own_reward(config, run):
            continue
        # A command is the run's own if one of its arguments is a copied script.
        command = [each for each in references if _name_command(each) == _name_command(reference)]
        named = list(follow_documents(command if reference.kind == "argument" else [reference]))
        if is_download(run) or not _are_copies(named, run):
            yield reference.place


def _name_command(reference: Reference) -> tuple[Path | None, KeyPath]:
    """Identify the command of which a reference is a part: a program's list, or an MCP server's command and args."""
    place = reference.place[:-1]
    return reference.document, place[:-1] if place[-1:] == ("args",) else place


def _are_copies(references: list[Reference], run: Path) -> bool:
    """Whether all of these name the run's copies, and no document among them names a server."""
    periods = read_periods(run)
    roots = [run / periods[-1].code.copies / root for root in periods[-1].code.import_roots] if periods else []
    files = {each: each.as_read().find(*(roots if each.is_module_name else [Path.cwd()])) for each in references}
    own_commands = {_name_command(each) for each in references if each.kind == "argument" and is_copy(files[each], run)}
    for reference, file in files.items():
        if not (_name_command(reference) in own_commands if reference.kind == "argument" else is_copy(file, run)):
            return False
        leaves = iter_leaves(parse_document(str(file), "a tool config")) if reference.kind == "document" else ()
        if any(value and _SERVER_ENTRY.fullmatch(".".join(map(str, place))) for place, value in leaves):
            return False
    return True


def _is_own_reward(config: Config, run: Path) -> bool:
    """Whether the reward file of a run that has no copies, being of an earlier release, is the user's own.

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
    if provenance_of(config).saved_run or file.suffix != ".py" or file.is_relative_to(run):
        return False
    with suppress(OSError):
        is_reward = not settings.reward_kwargs or bool(_REWARD_PARAMETER.search(file.read_bytes()))
        return is_reward and (is_in_working_tree or is_at_saved_path)
    return False
