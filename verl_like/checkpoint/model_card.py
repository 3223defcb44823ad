"""The README of an exported model. It is meant to be published, so it names no directory."""

import re
from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import yaml

from verl_like.checkpoint.history import Period, latest
from verl_like.config.presets import algorithm_label
from verl_like.tracking.metrics import read_step_records

_SETTINGS = (
    *("data.train_batch_size", "actor.ppo_mini_batch_size", "actor.optim.lr", "actor.optim.lr_scheduler_type"),
    *("model.lora_rank", "trainer.seed"),
)
_OF_SAMPLING = ("rollout.n", "rollout.temperature", "data.max_response_length")


def model_card(about: dict[str, Any], history: list[Period], step: int, run: Path | None) -> str:
    """`about` is the model's or the adapter's config, and `run` has its held-out scores."""
    settings, inputs = (latest(history)[part] for part in ("settings", "inputs"))
    algorithms = _changes((_algorithm(history[: at + 1]), period["first_step"]) for at, period in enumerate(history))
    base, is_adapter = str(settings["model.path"]), "peft_type" in about
    is_on_the_hub = inputs["model"] == base
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "tags": ["verl-like", *dict.fromkeys(name for name, _ in algorithms)],
    }
    header |= {"base_model": base} if is_on_the_hub else {}
    loader = about["architectures"][0] if about.get("architectures") else "AutoPeftModel"
    is_sampled = settings["data.kind"] in ("prompts", "demonstrations")
    rows = {name: _by_step(history, name) for name in (*_SETTINGS, *_OF_SAMPLING * is_sampled, "data.train_files")}
    lines = [
        f"---\n{yaml.safe_dump(header)}---\n",
        f"# {_code(settings['trainer.experiment_name'])}\n",
        f"{'A LoRA adapter for ' * is_adapter}{_code(base if is_on_the_hub else Path(base).name)}, "
        f"trained for {step} steps of {_code(_in_words(algorithms))} with verl-like.\n",
        f"```python\nfrom {header['library_name']} import {loader}\n\nmodel = {loader}.from_pretrained(path)\n```\n",
        *_table("Setting", rows),
    ]
    if run and (held_out := _held_out(run, step)):
        lines += _table(f"Held out, at step {step}", held_out)
    return "\n".join(lines)


def _algorithm(history: list[Period]) -> str:
    """Of its last period."""
    period = latest(history)
    return str(period["inputs"].get("own_dataflow") or algorithm_label(period["settings"]))


def _changes(texts: Iterable[tuple[str, int]]) -> list[tuple[str, int]]:
    """Of texts with their first steps, those that differ from the one before."""
    return [next(same) for _, same in groupby(texts, itemgetter(0))]


def _in_words(changes: list[tuple[str, int]]) -> str:
    return ", then ".join([changes[0][0], *(f"{text} from step {step}" for text, step in changes[1:])])


def _by_step(history: list[Period], name: str) -> str:
    """A setting's value, and those that it took on later."""
    texts: list[tuple[str, int]] = []
    for period in (each for each in history if name in each["settings"]):
        value = period["settings"][name]
        if name == "data.train_files":
            value = ", ".join(Path(file).name for file in (value if isinstance(value, list) else [value]))
        texts.append((_shown(value), period["first_step"]))
    return _in_words(_changes(texts))


def _shown(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _held_out(run: Path, step: int) -> dict[str, Any]:
    """Only that very step's: any other is another model's."""
    line = next((line for line in read_step_records(run / "metrics.jsonl") if line["step"] == step), {})
    return {name: value for name, value in line.items() if name.startswith(("val-core/", "validation/"))}


def _table(title: str, rows: dict[str, Any]) -> list[str]:
    cells = (f"| {_code(name)} | {_code(_shown(value))} |" for name, value in rows.items())
    return [f"| {title} | Value |", "|---|---|", *cells, ""]


def _code(value: Any) -> str:
    """Text from data and settings must not become markup."""
    text = re.sub(r"[`|\s]+", " ", str(value)).strip()
    return f"`{text}`" if text else ""
