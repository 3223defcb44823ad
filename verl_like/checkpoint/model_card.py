"""The model card (README.md) of an exported model. It is meant to be published, so it names no local directory."""

import re
from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import yaml

from verl_like.checkpoint.history import History, get_latest_setup
from verl_like.config.files.run_config import METRICS_FILE
from verl_like.config.presets import algorithm_label
from verl_like.tracking.metrics import read_step_records

_TRAINING_KEYS = (
    "data.train_batch_size",
    "actor.ppo_mini_batch_size",
    "actor.optim.lr",
    "actor.optim.lr_scheduler_type",
    "model.lora_rank",
    "trainer.seed",
)
_SAMPLING_KEYS = ("rollout.n", "rollout.temperature", "data.max_response_length")

_Timeline = list[tuple[str, int]]  # The values that something took, each with its first step.


def render_model_card(model_config: dict[str, Any], history: History, step: int, run: Path | None) -> str:
    """Return the Markdown of a model card, with the YAML header that the Hub reads.

    `model_config` is the model's or the adapter's config, and `run` is the directory with its validation scores.
    """
    setup = get_latest_setup(history)
    settings = setup["settings"]
    algorithms = _build_algorithm_timeline(history)
    base_model = str(settings["model.path"])
    is_on_hub = setup["inputs"]["model"] == base_model  # A local model is recorded by its digests.
    is_adapter = "peft_type" in model_config

    library = "peft" if is_adapter else "transformers"
    header = {"library_name": library, "tags": ["verl-like", *dict.fromkeys(name for name, _ in algorithms)]}
    if is_on_hub:
        header["base_model"] = base_model
    subject = _format_code(base_model if is_on_hub else Path(base_model).name)
    if commit := setup["inputs"].get("model_commit"):
        subject += f" at commit {_format_code(commit)}"
    if is_adapter:
        subject = f"A LoRA adapter for {subject}"
    model_class = model_config["architectures"][0] if model_config.get("architectures") else "AutoPeftModel"
    keys = list(_TRAINING_KEYS)
    if settings["data.kind"] in ("prompts", "demonstrations"):
        keys += _SAMPLING_KEYS
    keys.append("data.train_files")

    lines = [
        f"---\n{yaml.safe_dump(header)}---\n",
        f"# {_format_code(settings['trainer.experiment_name'])}\n",
        f"{subject}, trained for {step} steps of {_format_code(_format_timeline(algorithms))} with verl-like.\n",
        f"```python\nfrom {library} import {model_class}\n\nmodel = {model_class}.from_pretrained(path)\n```\n",
        *_format_table("Setting", {key: _format_timeline(_build_setting_timeline(history, key)) for key in keys}),
    ]
    if run and (scores := _read_validation_metrics(run, step)):
        lines += _format_table(f"Held out, at step {step}", scores)
    return "\n".join(lines)


def _build_algorithm_timeline(history: History) -> _Timeline:
    timeline = []
    for index, entry in enumerate(history):
        setup = get_latest_setup(history[: index + 1])
        name = setup["inputs"].get("own_dataflow") or algorithm_label(setup["settings"])
        timeline.append((str(name), entry["first_step"]))
    return _drop_repeats(timeline)


def _build_setting_timeline(history: History, key: str) -> _Timeline:
    timeline = []
    for index, entry in enumerate(history):
        if key not in entry["settings"]:
            continue
        value = entry["settings"][key]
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


def _read_validation_metrics(run: Path, step: int) -> dict[str, Any]:
    """Return the validation metrics of exactly this step, since those of any other describe other weights."""
    line = next((line for line in read_step_records(run / METRICS_FILE) if line["step"] == step), {})
    return {name: value for name, value in line.items() if name.startswith(("val-core/", "validation/"))}


def _format_timeline(timeline: _Timeline) -> str:
    """Return text such as "0.01, then 0.5 from step 3"."""
    (first, _), *later = timeline
    return ", then ".join([first, *(f"{value} from step {step}" for value, step in later)])


def _format_value(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _format_table(title: str, rows: dict[str, Any]) -> list[str]:
    lines = (f"| {_format_code(name)} | {_format_code(_format_value(value))} |" for name, value in rows.items())
    return [f"| {title} | Value |", "|---|---|", *lines, ""]


def _format_code(value: Any) -> str:
    """Return a Markdown code span, so that text from data and settings cannot become markup."""
    text = re.sub(r"[`|\s]+", " ", str(value)).strip()
    return f"`{text}`" if text else ""
