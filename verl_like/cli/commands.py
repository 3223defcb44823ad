"""The command line: `python -m main_ppo` and `verl-like COMMAND`.

Each command imports its implementation only after its config has loaded, so that --help and errors come at once.
"""

import argparse
import io
import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from verl_like.cli import sweep
from verl_like.cli.arguments import (
    load,
    load_eval_config,
    load_from_arguments,
    parse_arguments,
    parse_training_arguments,
)
from verl_like.cli.failures import report_errors
from verl_like.config import Config
from verl_like.config.files import saved
from verl_like.config.provenance import is_set_by_user
from verl_like.errors import UserError, did_you_mean
from verl_like.plugins import pause_gc_for_imports
from verl_like.tracking.console import print_message
from verl_like.tracking.report import write_report


def main(dataflow: Callable[..., None] | None = None, arguments: Sequence[str] | None = None) -> None:
    """Train with the config that the command line gives, or with each of a sweep's. A script may pass a dataflow."""

    def train(config: Config) -> None:
        with pause_gc_for_imports():
            from verl_like import api  # Only now, so that a mistyped key fails before torch loads.

        api.train(config, dataflow)

    with report_errors():
        loader, is_multirun = parse_training_arguments("Train a model.", arguments)
        loader = replace(loader, has_custom_dataflow=dataflow is not None)
        if is_multirun:
            return sweep.train_each(loader, train)
        config = load(loader)
        sweep.check_not_a_sweep(config)
        train(config)


def show_config(arguments: Sequence[str]) -> None:
    """Run `verl-like config`: print the resolved config as YAML."""
    with report_errors(logging.WARNING):
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # The output is a YAML file, whatever the locale.
        print(saved.as_yaml(load_from_arguments("Print the config that training would use.", arguments)), end="")


def show_plan(arguments: Sequence[str]) -> None:
    """Run `verl-like plan`: print the estimated memory use, and overrides that fit if it is too much."""
    with report_errors(logging.WARNING):
        config = load_from_arguments(
            "Print the memory that training would take, and a parallel layout that fits.", arguments
        )
        from verl_like.cli.plan import print_plan

        print_plan(config)


def run_bench(arguments: Sequence[str]) -> None:
    """Run `verl-like bench`: train a few steps, and print the time of each phase and of the whole run."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--steps", type=int)
    options, training_arguments = parser.parse_known_args(arguments)
    description = "Time 3 steps of a training command, or with --steps N that many, and project the whole run."
    with report_errors():
        config = parse_arguments(description, training_arguments).load()
        with pause_gc_for_imports():
            from verl_like.cli.bench import bench

        print(bench(config, options.steps))


def run_report(arguments: Sequence[str]) -> None:
    """Run `verl-like report`: write the HTML report of one run, or a comparison of several."""
    parser = argparse.ArgumentParser(description="Write a run's HTML report, or one that compares several runs.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="the directory of a run, or of a sweep")
    parser.add_argument("--output", "-o", type=Path, help="by default RUN/report.html, or comparison.html for several")
    options = parser.parse_args(arguments)
    output = options.output or (options.runs[0] / "report.html" if len(options.runs) == 1 else Path("comparison.html"))
    with report_errors():
        try:
            write_report(options.runs, output.expanduser(), "--output")
        except OSError as error:
            raise UserError(f"{output} could not be written: {error}. Name another file with --output.") from None
        print_message(f"Wrote {output}")


def run_check(arguments: Sequence[str]) -> None:
    """Run `verl-like check`: validate a training command and its data, without loading weights."""

    def print_check(config: Config) -> None:
        from verl_like.preflight.check import check

        for line in check(config):
            print_message(line)

    with report_errors():
        loader, is_multirun = parse_training_arguments(
            "Check a training command, without loading any weights.", arguments
        )
        if is_multirun:
            return sweep.check_each(loader, print_check)
        config = load(loader)
        sweep.check_not_a_sweep(config)
        print_check(config)


def run_doctor(arguments: Sequence[str]) -> None:
    """Run `verl-like doctor`: test the machine or cluster, and exit with status 1 if a check fails."""
    with report_errors(logging.ERROR):
        config = load_from_arguments("Test this machine or cluster with a tiny model.", arguments)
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
    with report_errors():
        config = load_from_arguments("Write a checkpoint as a standalone Hugging Face model.", arguments, trains=False)
        from verl_like.checkpoint.export import export

        print_message(f"Wrote {export(config)}")


def run_eval(arguments: Sequence[str]) -> None:
    """Run `verl-like eval`: score and compare models on prompts."""
    with report_errors():
        config = load_eval_config("Score and compare models, with confidence intervals.", arguments)
        with pause_gc_for_imports():
            from verl_like.evaluation import evaluate

        evaluate(config)


def run_generate(arguments: Sequence[str]) -> None:
    """Run `verl-like generate`: write a model's responses to a file."""
    with report_errors():
        config = load_eval_config("Write a model's responses to Parquet.", arguments)
        with pause_gc_for_imports():
            from verl_like.evaluation import generate

        generate(config)


def run_serve(arguments: Sequence[str]) -> None:
    """Run `verl-like serve`: the inference server."""
    with report_errors():
        config = load_from_arguments(
            "Serve a model over an OpenAI-compatible API, also for remote rollouts.", arguments, trains=False
        )
        with pause_gc_for_imports():
            from verl_like.serving import serve

        serve(config)


def run_host(arguments: Sequence[str]) -> None:
    """Run `verl-like host`: multi-tenant LoRA training on one base model."""
    with report_errors():
        loader = parse_arguments("Train many LoRA runs on one base model.", arguments)
        load(replace(loader, trains=False))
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
    "bench": (run_bench, "time a few steps, phase by phase, and project the whole run"),
    "report": (run_report, "write a run's HTML report, or one that compares several runs"),
    "export": (run_export, "write a checkpoint as a standalone Hugging Face model"),
    "eval": (run_eval, "score and compare models, with confidence intervals"),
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
    if name == "--version":
        return print(f"verl-like {metadata.version('verl-like')}")
    usage = "usage: verl-like COMMAND [--config-name NAME] [key=value ...]\n       verl-like --version\n\n"
    usage += "\n".join(f"  {other:10}{summary}" for other, (_, summary) in _COMMANDS.items())
    if name in ("-h", "--help"):
        return print(usage)
    print(f"Error: there is no command {name}.{did_you_mean(name, _COMMANDS)}\n{usage}", file=sys.stderr)
    sys.exit(2)
