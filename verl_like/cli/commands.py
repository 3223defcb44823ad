"""`python -m main_ppo` and `verl-like COMMAND`."""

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
from verl_like.config.files.run_config import CONFIG, check_trusted, run_of
from verl_like.config.keys import leaves
from verl_like.config.load import Origin, overridden
from verl_like.config.presets import PRESETS
from verl_like.config.provenance import is_written, source_of
from verl_like.errors import UserError, WorkerError, describe_user_code_error, did_you_mean
from verl_like.plugins import pause_gc_for_imports
from verl_like.tracking.console import LogHandler, print_message, set_json_output


def main(dataflow: Callable[..., None] | None = None, arguments: Sequence[str] | None = None) -> None:
    """Train as the command line says. A script passes its own dataflow."""
    with _reporting():
        config = _load(replace(_origin("Train a model.", arguments), has_own_dataflow=dataflow is not None))
        with pause_gc_for_imports():
            from verl_like.api import train  # Only now, so that a mistyped key is answered at once.

        train(config, dataflow)


def show_config(arguments: Sequence[str]) -> None:
    with _reporting(logging.WARNING):
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # It is a file, whatever the locale.
        print(saved.as_yaml(_config("Print the config that training would use.", arguments)), end="")


def show_plan(arguments: Sequence[str]) -> None:
    with _reporting(logging.WARNING):
        config = _config("Print the memory that training would take, and a layout that fits.", arguments)
        from verl_like.cli.plan import print_plan

        print_plan(config)


def run_bench(arguments: Sequence[str]) -> None:
    with _reporting():
        config = _origin("Time a few steps, phase by phase.", arguments).load()
        with pause_gc_for_imports():
            from verl_like.cli.bench import bench

        is_given = source_of(config, "trainer.total_training_steps") == "command line"
        print(bench(config, config.trainer.total_training_steps if is_given else None))


def run_report(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description="Write a run's report anew, or one that compares several runs.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run directory")
    parser.add_argument("--output", "-o", type=Path, help="by default RUN/report.html, or comparison.html for several")
    options = parser.parse_args(arguments)
    output = options.output or (options.runs[0] / "report.html" if len(options.runs) == 1 else Path("comparison.html"))
    with _reporting():
        from verl_like.tracking.report import write_report

        try:
            write_report(options.runs, output.expanduser(), "--output")
        except OSError as error:
            raise UserError(f"{output} could not be written: {error}. Name another file with --output.") from None
        print_message(f"Wrote {output}")


def run_check(arguments: Sequence[str]) -> None:
    with _reporting():
        config = _config("Check a training command, without loading any weights.", arguments)
        from verl_like.preflight.check import check

        for line in check(config):
            print_message(line)


def run_doctor(arguments: Sequence[str]) -> None:
    with _reporting(logging.ERROR):
        config = _config("Test this machine or cluster with a tiny model.", arguments)
        from verl_like.preflight.doctor import doctor

        is_given = is_written(config, "trainer.worker_timeout")
        failures = doctor(config, config.trainer.worker_timeout if is_given else None).failures
        print_message(
            f"Failed: {'; '.join(each.name for each in failures)}." if failures else "This machine can train."
        )
    if failures:
        sys.exit(1)


def run_export(arguments: Sequence[str]) -> None:
    with _reporting():
        config = _config("Write a checkpoint as a model that stands alone.", arguments, trains=False)
        from verl_like.checkpoint.export import export

        print_message(f"Wrote {export(config)}")


def run_eval(arguments: Sequence[str]) -> None:
    with _reporting():
        config = _run_config("Score a model or checkpoint, with confidence intervals.", arguments)
        with pause_gc_for_imports():
            from verl_like.evaluation import evaluate

        evaluate(config)


def run_generate(arguments: Sequence[str]) -> None:
    with _reporting():
        config = _run_config("Write a model's answers to Parquet.", arguments)
        with pause_gc_for_imports():
            from verl_like.evaluation import generate

        generate(config)


def run_serve(arguments: Sequence[str]) -> None:
    with _reporting():
        config = _config("Serve a model to OpenAI's clients and to trainers.", arguments, trains=False)
        with pause_gc_for_imports():
            from verl_like.serving import serve

        serve(config)


def run_host(arguments: Sequence[str]) -> None:
    with _reporting():
        origin = _origin("Train many LoRA runs on one base model.", arguments)
        _load(replace(origin, trains=False))
        with pause_gc_for_imports():
            from verl_like.hosting import host

        host(origin)


_COMMANDS: dict[str, tuple[Callable[[Sequence[str]], None], str]] = {
    "train": (lambda arguments: main(None, arguments), "train a model, as python -m main_ppo does"),
    "check": (run_check, "check a training command, without loading any weights"),
    "doctor": (run_doctor, "test this machine or cluster with a tiny model"),
    "config": (show_config, "print the config that training would use"),
    "plan": (show_plan, "print the memory that training would take, and a layout that fits"),
    "bench": (run_bench, "time a few steps, phase by phase"),
    "report": (run_report, "write a run's report anew, or one that compares several runs"),
    "export": (run_export, "write a checkpoint as a model that stands alone"),
    "eval": (run_eval, "score a model or checkpoint, with confidence intervals"),
    "generate": (run_generate, "write a model's answers to Parquet"),
    "serve": (run_serve, "serve a model to OpenAI's clients and to trainers"),
    "host": (run_host, "train many LoRA runs on one base model"),
}


def command() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in _COMMANDS:
        return _COMMANDS[name][0](arguments)
    usage = "usage: verl-like COMMAND [--config-name NAME] [key=value ...]\n\n"
    usage += "\n".join(f"  {other:10}{summary}" for other, (_, summary) in _COMMANDS.items())
    if name in ("-h", "--help"):
        return print(usage)
    print(f"Error: there is no command {name}.{did_you_mean(name, _COMMANDS)}\n{usage}", file=sys.stderr)
    sys.exit(2)


def _load(origin: Origin) -> Config:
    config = origin.load()
    set_json_output(config.trainer.log_format == "json")
    return config


def _config(description: str, arguments: Sequence[str] | None, trains: bool = True) -> Config:
    return _load(replace(_origin(description, arguments), trains=trains))


def _run_config(description: str, arguments: Sequence[str]) -> Config:
    """The config of the run that `eval.checkpoint` lies in is the default."""
    origin = replace(_origin(description, arguments, default=""), trains=False)
    given = not origin.config_name and overridden(origin.overrides, "eval.checkpoint")
    if not (given and (run := run_of(Path(str(given)).expanduser().absolute()))):
        return _load(replace(origin, config_name=origin.config_name or Origin.config_name))
    overrides = "eval.output=null", "eval.against=null", *origin.overrides
    config = _load(replace(origin, overrides=overrides, config_name=str(run / CONFIG)))
    check_trusted(config, run)
    return config


def _origin(description: str, arguments: Sequence[str] | None, default: str = Origin.config_name) -> Origin:
    keys = "\n".join(
        f"  {name}={'null' if default is None else default}\n      {rule.help}"
        + (f" [{', '.join(map(str, rule.choices))}]" if len(rule.choices) > 1 else "")
        for name, default, rule in leaves(Config())
    )
    parser = argparse.ArgumentParser(
        description=description,
        epilog=f"presets:\n  algorithm={', '.join(PRESETS)}\n\nkeys, with their defaults:\n{keys}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--config-name", "-cn", help="a built-in config, or a YAML file")
    parser.add_argument("--config-path", "--config-dir", "-cp", "-cd", help="a directory to look for it in first")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    options = parser.parse_intermixed_args(arguments)
    set_json_output(overridden(options.overrides, "trainer.log_format") == "json")  # For the config's own errors.
    name = options.config_name or default
    if options.config_path and name:
        path = Path(options.config_path, name).expanduser().absolute()
        name = str(path) if path.is_file() or path.with_name(f"{path.name}.yaml").is_file() else name
    return Origin(tuple(options.overrides), name)


@contextmanager
def _reporting(level: int = logging.INFO) -> Iterator[None]:
    logger, handler = logging.getLogger("verl_like"), LogHandler()
    before = logger.level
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
        if blame := describe_user_code_error(error):
            print_message(blame, "error", sys.stderr)
            sys.exit(2)
        print_message(str(error) if isinstance(error, WorkerError) else traceback.format_exc(), "error", sys.stderr)
        sys.exit(1)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before)
        set_json_output(False)
