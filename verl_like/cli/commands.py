"""The command line: `python -m main_ppo` and `verl-like COMMAND`.

Each command imports its implementation only after its config has loaded, so that --help and errors come at once.
"""

import argparse
import io
import logging
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from verl_like.config import Config
from verl_like.config.files import saved
from verl_like.config.files.run_config import RUN_CONFIG_FILE, check_trusted, find_run_directory
from verl_like.config.keys import iter_keys
from verl_like.config.load import ConfigLoader, peek_override
from verl_like.config.presets import PRESETS
from verl_like.config.provenance import is_set_by_user, source_of
from verl_like.errors import UserError, WorkerError, describe_user_code_error, did_you_mean
from verl_like.plugins import pause_gc_for_imports
from verl_like.tracking.console import LogHandler, print_message, set_json_output


def main(dataflow: Callable[..., None] | None = None, arguments: Sequence[str] | None = None) -> None:
    """Train with the config that the command line gives. A script may pass its own dataflow."""
    with _report_errors():
        loader = _parse_arguments("Train a model.", arguments)
        config = _load(replace(loader, has_custom_dataflow=dataflow is not None))
        with pause_gc_for_imports():
            from verl_like.api import train  # Only now, so that a mistyped key fails before torch loads.

        train(config, dataflow)


def show_config(arguments: Sequence[str]) -> None:
    """Run `verl-like config`: print the resolved config as YAML."""
    with _report_errors(logging.WARNING):
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # The output is a YAML file, whatever the locale.
        print(saved.as_yaml(_load_from_arguments("Print the config that training would use.", arguments)), end="")


def show_plan(arguments: Sequence[str]) -> None:
    """Run `verl-like plan`: print the estimated memory use, and overrides that fit if it is too much."""
    with _report_errors(logging.WARNING):
        config = _load_from_arguments(
            "Print the memory that training would take, and a parallel layout that fits.", arguments
        )
        from verl_like.cli.plan import print_plan

        print_plan(config)


def run_bench(arguments: Sequence[str]) -> None:
    """Run `verl-like bench`: train a few steps, and print the time of each phase."""
    with _report_errors():
        config = _parse_arguments("Time a few steps, phase by phase.", arguments).load()
        with pause_gc_for_imports():
            from verl_like.cli.bench import bench

        has_steps = source_of(config, "trainer.total_training_steps") == "command line"
        print(bench(config, config.trainer.total_training_steps if has_steps else None))


def run_report(arguments: Sequence[str]) -> None:
    """Run `verl-like report`: write the HTML report of one run, or a comparison of several."""
    parser = argparse.ArgumentParser(description="Write a run's HTML report, or one that compares several runs.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run directory")
    parser.add_argument("--output", "-o", type=Path, help="by default RUN/report.html, or comparison.html for several")
    options = parser.parse_args(arguments)
    output = options.output or (options.runs[0] / "report.html" if len(options.runs) == 1 else Path("comparison.html"))
    with _report_errors():
        from verl_like.tracking.report import write_report

        try:
            write_report(options.runs, output.expanduser(), "--output")
        except OSError as error:
            raise UserError(f"{output} could not be written: {error}. Name another file with --output.") from None
        print_message(f"Wrote {output}")


def run_check(arguments: Sequence[str]) -> None:
    """Run `verl-like check`: validate a training command and its data, without loading weights."""
    with _report_errors():
        config = _load_from_arguments("Check a training command, without loading any weights.", arguments)
        from verl_like.preflight.check import check

        for line in check(config):
            print_message(line)


def run_doctor(arguments: Sequence[str]) -> None:
    """Run `verl-like doctor`: test the machine or cluster, and exit with status 1 if a check fails."""
    with _report_errors(logging.ERROR):
        config = _load_from_arguments("Test this machine or cluster with a tiny model.", arguments)
        from verl_like.preflight.doctor import doctor

        is_given = is_set_by_user(config, "trainer.worker_timeout")
        failures = doctor(config, config.trainer.worker_timeout if is_given else None).failures
        print_message(
            f"Failed: {'; '.join(failure.name for failure in failures)}." if failures else "This machine can train."
        )
    if failures:
        sys.exit(1)


def run_export(arguments: Sequence[str]) -> None:
    """Run `verl-like export`: write a checkpoint as a Hugging Face model."""
    with _report_errors():
        config = _load_from_arguments("Write a checkpoint as a standalone Hugging Face model.", arguments, trains=False)
        from verl_like.checkpoint.export import export

        print_message(f"Wrote {export(config)}")


def run_eval(arguments: Sequence[str]) -> None:
    """Run `verl-like eval`: score a model or checkpoint on prompts."""
    with _report_errors():
        config = _load_eval_config("Score a model or checkpoint, with confidence intervals.", arguments)
        with pause_gc_for_imports():
            from verl_like.evaluation import evaluate

        evaluate(config)


def run_generate(arguments: Sequence[str]) -> None:
    """Run `verl-like generate`: write a model's responses to a file."""
    with _report_errors():
        config = _load_eval_config("Write a model's responses to Parquet.", arguments)
        with pause_gc_for_imports():
            from verl_like.evaluation import generate

        generate(config)


def run_serve(arguments: Sequence[str]) -> None:
    """Run `verl-like serve`: the inference server."""
    with _report_errors():
        config = _load_from_arguments(
            "Serve a model over an OpenAI-compatible API, also for remote rollouts.", arguments, trains=False
        )
        with pause_gc_for_imports():
            from verl_like.serving import serve

        serve(config)


def run_host(arguments: Sequence[str]) -> None:
    """Run `verl-like host`: multi-tenant LoRA training on one base model."""
    with _report_errors():
        loader = _parse_arguments("Train many LoRA runs on one base model.", arguments)
        _load(replace(loader, trains=False))
        with pause_gc_for_imports():
            from verl_like.hosting import host

        host(loader)


# Each command's function, and its line in the usage text.
_COMMANDS: dict[str, tuple[Callable[[Sequence[str]], None], str]] = {
    "train": (lambda arguments: main(None, arguments), "train a model, as python -m main_ppo does"),
    "check": (run_check, "check a training command, without loading any weights"),
    "doctor": (run_doctor, "test this machine or cluster with a tiny model"),
    "config": (show_config, "print the config that training would use"),
    "plan": (show_plan, "print the memory that training would take, and a parallel layout that fits"),
    "bench": (run_bench, "time a few steps, phase by phase"),
    "report": (run_report, "write a run's HTML report, or one that compares several runs"),
    "export": (run_export, "write a checkpoint as a standalone Hugging Face model"),
    "eval": (run_eval, "score a model or checkpoint, with confidence intervals"),
    "generate": (run_generate, "write a model's responses to Parquet"),
    "serve": (run_serve, "serve a model over an OpenAI-compatible API, also for remote rollouts"),
    "host": (run_host, "train many LoRA runs on one base model"),
}


def command() -> None:
    """Run `verl-like COMMAND ...`: the entry point of the console script."""
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in _COMMANDS:
        run, _ = _COMMANDS[name]
        return run(arguments)
    usage = "usage: verl-like COMMAND [--config-name NAME] [key=value ...]\n\n"
    usage += "\n".join(f"  {other:10}{summary}" for other, (_, summary) in _COMMANDS.items())
    if name in ("-h", "--help"):
        return print(usage)
    print(f"Error: there is no command {name}.{did_you_mean(name, _COMMANDS)}\n{usage}", file=sys.stderr)
    sys.exit(2)


def _load(loader: ConfigLoader) -> Config:
    """Load the config, and switch the console to its log format."""
    config = loader.load()
    set_json_output(config.trainer.log_format == "json")
    return config


def _load_from_arguments(description: str, arguments: Sequence[str] | None, trains: bool = True) -> Config:
    return _load(replace(_parse_arguments(description, arguments), trains=trains))


def _load_eval_config(description: str, arguments: Sequence[str]) -> Config:
    """Load the config of eval or generate. Without --config-name, that of `eval.checkpoint`'s run is the base."""
    loader = replace(_parse_arguments(description, arguments, default_config_name=""), trains=False)
    if loader.config_name:
        return _load(loader)
    checkpoint = peek_override(loader.overrides, "eval.checkpoint")
    run = find_run_directory(Path(str(checkpoint)).expanduser().absolute()) if checkpoint else None
    if run is None:
        return _load(replace(loader, config_name=ConfigLoader.config_name))
    overrides = ("eval.output=null", "eval.against=null", *loader.overrides)
    config = _load(replace(loader, overrides=overrides, config_name=str(run / RUN_CONFIG_FILE)))
    check_trusted(config, run)
    return config


def _parse_arguments(
    description: str, arguments: Sequence[str] | None, default_config_name: str = ConfigLoader.config_name
) -> ConfigLoader:
    """Parse `[--config-name NAME] [key=value ...]`, or print the help and exit."""
    parser = argparse.ArgumentParser(
        description=description, epilog=_describe_keys(), formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--config-name", "-cn", help="a built-in config, or a YAML file")
    parser.add_argument("--config-path", "--config-dir", "-cp", "-cd", help="a directory to look for it in first")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    options = parser.parse_intermixed_args(arguments)
    # Set the log format now, so that errors in the config itself are printed in it.
    set_json_output(peek_override(options.overrides, "trainer.log_format") == "json")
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


@contextmanager
def _report_errors(level: int = logging.INFO) -> Iterator[None]:
    """Log to the console at `level`, and turn an exception into a message and an exit status.

    The status is 2 for the user's mistake, 128 plus the signal's number for an interrupt, and 1 for anything else.
    """
    logger = logging.getLogger("verl_like")
    handler = LogHandler()
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(level)
    try:
        yield
    except KeyboardInterrupt as error:
        print_message("Interrupted.", "info", sys.stderr)
        sys.exit(128 + getattr(error, "signal", signal.SIGINT))
    except UserError as error:
        print_message(str(error), "error", sys.stderr)
        sys.exit(2)
    except Exception as error:
        if description := describe_user_code_error(error):
            print_message(description, "error", sys.stderr)
            sys.exit(2)
        print_message(str(error) if isinstance(error, WorkerError) else traceback.format_exc(), "error", sys.stderr)
        sys.exit(1)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        set_json_output(False)
