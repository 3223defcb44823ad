"""From a command's arguments to its config."""

import argparse
import importlib.metadata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from verl_like.config import Config
from verl_like.config.files.run_config import RUN_CONFIG_FILE, find_run_directory
from verl_like.config.files.trust import check_trusted
from verl_like.config.keys import iter_keys
from verl_like.config.load import ConfigLoader, peek_override
from verl_like.config.presets import PRESETS
from verl_like.errors import ConfigError
from verl_like.tracking.console import set_json_output

# What one evaluation compares and where it writes, which a run's config must not decide for another.
_KEYS_OF_ONE_EVALUATION = ("output", "against", "models", "candidate", "min_value", "max_drop")


def load(loader: ConfigLoader) -> Config:
    """Load the config, and switch the console to its log format."""
    config = loader.load()
    set_json_output(config.trainer.log_format == "json")
    return config


def load_from_arguments(description: str, arguments: Sequence[str] | None, trains: bool = True) -> Config:
    """Parse a command's arguments, and load its config."""
    return load(replace(parse_arguments(description, arguments), trains=trains))


def load_eval_config(description: str, arguments: Sequence[str]) -> Config:
    """Load the config of eval or generate. Without --config-name, that of `eval.checkpoint`'s run is the base."""
    loader = replace(parse_arguments(description, arguments, default_config_name=""), trains=False)
    if loader.config_name:
        return load(loader)
    checkpoint = peek_override(loader.overrides, "eval.checkpoint")
    run = find_run_directory(Path(str(checkpoint)).expanduser().absolute()) if checkpoint else None
    if run is None:
        return load(replace(loader, config_name=ConfigLoader.config_name))
    overrides = (*(f"eval.{name}=null" for name in _KEYS_OF_ONE_EVALUATION), *loader.overrides)
    config = load(replace(loader, overrides=overrides, config_name=str(run / RUN_CONFIG_FILE)))
    check_trusted(config, run)
    return config


def parse_arguments(
    description: str, arguments: Sequence[str] | None, default_config_name: str = ConfigLoader.config_name
) -> ConfigLoader:
    """Parse `[--config-name NAME] [key=value ...]`, or print the help and exit."""
    options = _parse(description, arguments, multirun_help=argparse.SUPPRESS)
    if options.multirun:
        raise ConfigError("Only `verl-like train` and `verl-like check` take --multirun. Give each key one value.")
    return _build_loader(options, default_config_name)


def parse_training_arguments(description: str, arguments: Sequence[str] | None) -> tuple[ConfigLoader, bool]:
    """Parse the arguments of a command that can sweep. The second result is whether --multirun is among them."""
    options = _parse(description, arguments, multirun_help="one run for each combination of key=a,b and key=range(N)")
    return _build_loader(options, ConfigLoader.config_name), options.multirun


def _parse(description: str, arguments: Sequence[str] | None, multirun_help: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=description, epilog=_describe_keys(), formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--config-name", "-cn", help="a built-in config, or a YAML file")
    parser.add_argument("--config-path", "--config-dir", "-cp", "-cd", help="a directory to look for it in first")
    parser.add_argument("--multirun", "-m", action="store_true", help=multirun_help)
    parser.add_argument("--version", action="version", version=f"verl-like {importlib.metadata.version('verl-like')}")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    options = parser.parse_intermixed_args(arguments)
    # Set the log format now, so that errors in the config itself are printed in it.
    set_json_output(peek_override(options.overrides, "trainer.log_format") == "json")
    return options


def _build_loader(options: argparse.Namespace, default_config_name: str) -> ConfigLoader:
    name = options.config_name or default_config_name
    if options.config_path and name:
        path = Path(options.config_path, name).expanduser().absolute()
        if path.is_file() or path.with_name(f"{path.name}.yaml").is_file():
            name = str(path)
    return ConfigLoader(tuple(options.overrides), name)


def _describe_keys() -> str:
    """List the presets, and every key with its default and help, for --help."""
    lines = ["presets:", f"  algorithm={', '.join(PRESETS)}", "", "keys, with their defaults:"]
    for name, default, spec in iter_keys(Config()):
        choices = f" [{', '.join(map(str, spec.choices))}]" if len(spec.choices) > 1 else ""
        lines += [f"  {name}={'null' if default is None else default}", f"      {spec.help}{choices}"]
    return "\n".join(lines)
