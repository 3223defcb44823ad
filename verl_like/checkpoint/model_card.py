"""The model card (README.md) of an exported model. It is meant to be published, so it names no local directory."""

import re
from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from verl_like.checkpoint.history import History, RunSetup, get_latest_setup, get_validated_role
from verl_like.checkpoint.role_record import read_role_record
from verl_like.config.files.run_config import METRICS_FILE
from verl_like.config.presets import algorithm_label
from verl_like.tracking.metrics import read_step_records

# Each role has its own of these. Its record names them without `actor.`.
_ROLE_KEYS = (
    "actor.ppo_mini_batch_size",
    "actor.optim.optimizer",
    "actor.optim.lr",
    "actor.optim.lr_scheduler_type",
    "model.lora_rank",
)
_SAMPLING_KEYS = ("rollout.n", "rollout.temperature", "data.max_response_length")

_Timeline = list[tuple[str, int]]  # The values that something took, each with its first step.


class _BaseModel(NamedTuple):
    name: str  # On the Hub, or that of its directory.
    is_on_hub: bool
    commit: str | None


def render_model_card(model_config: dict[str, Any], history: History, step: int, run: Path, role: str) -> str:
    """Return the Markdown of a model card, with the YAML header that the Hub reads.

    `model_config` is the model's or the adapter's config, and `run` is the directory with its validation scores.
    """
    setup = get_latest_setup(history)
    settings = setup["settings"]
    algorithms = _build_algorithm_timeline(history)
    base = _find_base_model(setup, role)
    is_adapter = "peft_type" in model_config

    library = "peft" if is_adapter else "transformers"
    header = {"library_name": library, "tags": ["verl-like", *dict.fromkeys(name for name, _ in algorithms)]}
    if base and base.is_on_hub:
        header["base_model"] = base.name
    model_class = model_config["architectures"][0] if model_config.get("architectures") else "AutoPeftModel"
    training = f"{step} steps of {_format_code(_format_timeline(algorithms))} with verl-like"
    timelines = _build_timelines(history, role)

    lines = [
        f"---\n{yaml.safe_dump(header)}---\n",
        f"# {_format_code(settings['trainer.experiment_name'])}\n",
        _describe_model(base, role, training, is_adapter),
        f"```python\nfrom {library} import {model_class}\n\nmodel = {model_class}.from_pretrained(path)\n```\n",
        *_format_table("Setting", {key: _format_timeline(timeline) for key, timeline in timelines.items()}),
    ]
    stream = "" if role == get_validated_role(setup) else f"{role}/"
    if scores := _read_validation_metrics(run, step, stream):
        lines += _format_table(f"Held out, at step {step}", scores)
    return "\n".join(lines)


def _find_base_model(setup: RunSetup, role: str) -> _BaseModel | None:
    """The model that a role started from, if the run recorded it. A local model is recorded by its digests."""
    if role == "actor":
        path = str(setup["settings"]["model.path"])
        is_on_hub = setup["inputs"]["model"] == path
        return _BaseModel(path if is_on_hub else Path(path).name, is_on_hub, setup["inputs"].get("model_commit"))
    if record := read_role_record(setup, role):
        return _BaseModel(record["base_name"], record["base"] == record["base_name"], record["base_commit"])
    return None


def _describe_model(base: _BaseModel | None, role: str, training: str, is_adapter: bool) -> str:
    subject = "a model" if is_adapter else "A model"
    if base:
        subject = _format_code(base.name) + (f" at commit {_format_code(base.commit)}" if base.commit else "")
    if is_adapter:
        subject = f"A LoRA adapter for {subject}"
    if role == "actor":
        return f"{subject}, trained for {training}.\n"
    return f"{subject}, as the {_format_code(role)} after {training}.\n"


def _build_timelines(history: History, role: str) -> dict[str, _Timeline]:
    """The settings to show, each with the values that it took."""
    timelines = {"data.train_batch_size": _build_setting_timeline(history, "data.train_batch_size")}
    for key in _ROLE_KEYS:
        if role == "actor":
            timelines[key] = _build_setting_timeline(history, key)
        else:
            key = key.removeprefix("actor.")
            timelines[key] = _build_setting_timeline(history, f"roles.{role}.{key}", part="inputs")
    keys = ["trainer.seed"]
    # Only the actor's sampling is known: a dataflow gives another role samples and prompts as it likes.
    if role == "actor" and get_latest_setup(history)["settings"]["data.kind"] in ("prompts", "demonstrations"):
        keys += _SAMPLING_KEYS
    timelines |= {key: _build_setting_timeline(history, key) for key in (*keys, "data.train_files")}
    return {key: timeline for key, timeline in timelines.items() if timeline}


def _build_algorithm_timeline(history: History) -> _Timeline:
    timeline = []
    for index, entry in enumerate(history):
        setup = get_latest_setup(history[: index + 1])
        name = setup["inputs"].get("own_dataflow") or algorithm_label(setup["settings"])
        timeline.append((str(name), entry["first_step"]))
    return _drop_repeats(timeline)


def _build_setting_timeline(history: History, key: str, part: str = "settings") -> _Timeline:
    timeline = []
    for index, entry in enumerate(history):
        if key not in entry[part]:
            continue
        value = entry[part][key]
        if key == "data.train_files":
            commits = get_latest_setup(history[: index + 1])["inputs"].get("data_commits", {})
            value = ", ".join(_name_data(file, commits) for file in (value if isinstance(value, list) else [value]))
        timeline.append((_format_value(value), entry["first_step"]))
    return _drop_repeats(timeline)


def _name_data(location: str, commits: dict[str, str]) -> str:
    """Return a Hub dataset's name with its commit, or a local file's name without its directory."""
    return f"{location.partition('@')[0]}@{commits[location]}" if location in commits else Path(location).name


def _drop_repeats(timeline: Iterable[tuple[str, int]]) -> _Timeline:
    return [next(repeats) for _, repeats in groupby(timeline, itemgetter(0))]


def _read_validation_metrics(run: Path, step: int, stream: str) -> dict[str, Any]:
    """Return a stream's validation metrics of exactly this step, since those of any other describe other weights."""
    line = next((line for line in read_step_records(run / METRICS_FILE) if line["step"] == step), {})
    prefixes = (f"{stream}val-core/", f"{stream}validation/")
    return {name: value for name, value in line.items() if name.startswith(prefixes)}


def _format_timeline(timeline: _Timeline) -> str:
    """Return text such as "0.01, then 0.5 from step 3"."""
    return ", then ".join(value if step == 1 else f"{value} from step {step}" for value, step in timeline)


def _format_value(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _format_table(title: str, rows: dict[str, Any]) -> list[str]:
    lines = (f"| {_format_code(name)} | {_format_code(_format_value(value))} |" for name, value in rows.items())
    return [f"| {title} | Value |", "|---|---|", *lines, ""]


def _format_code(value: Any) -> str:
    """Return a Markdown code span, so that text from data and settings cannot become markup."""
    text = re.sub(r"[`|\s]+", " ", str(value)).strip()
    return f"`{text}`" if text else ""
