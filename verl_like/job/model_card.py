"""The README of an exported model. It is meant to be published, so it names no directory."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from verl_like.job.history import Period, latest

_SETTINGS = (
    *("data.train_batch_size", "actor.ppo_mini_batch_size", "actor.optim.lr", "actor.optim.lr_scheduler_type"),
    *("model.lora_rank", "trainer.seed"),
)
_OF_SAMPLING = ("rollout.n", "rollout.temperature", "data.max_response_length")


def model_card(about: dict[str, Any], history: list[Period], step: int, run: Path) -> str:
    """`about` is the model's or the adapter's config."""
    settings, inputs = (latest(history)[part] for part in ("settings", "inputs"))
    algorithm = settings["algorithm.name"] or Path(settings["algorithm.dataflow"]).name
    base, is_adapter = str(settings["model.path"]), "peft_type" in about
    is_on_the_hub = inputs["model"] == base
    header = {"library_name": "peft" if is_adapter else "transformers", "tags": ["verl-like", algorithm]}
    header |= {"base_model": base} if is_on_the_hub else {}
    loader = about["architectures"][0] if about.get("architectures") else "AutoPeftModel"
    is_sampled = settings["data.kind"] in ("prompts", "demonstrations")
    rows = {name: _by_step(history, name) for name in (*_SETTINGS, *_OF_SAMPLING * is_sampled, "data.train_files")}
    lines = [
        f"---\n{yaml.safe_dump(header)}---\n",
        f"# {_code(settings['trainer.experiment_name'])}\n",
        f"{'A LoRA adapter for ' * is_adapter}{_code(base if is_on_the_hub else Path(base).name)}, "
        f"trained for {step} steps of {_code(algorithm)} with verl-like.\n",
        f"```python\nfrom {header['library_name']} import {loader}\n\nmodel = {loader}.from_pretrained(path)\n```\n",
        *_table("Setting", rows),
    ]
    if held_out := _held_out(run, step):
        lines += _table(f"Held out, at step {held_out.pop('step')}", held_out)
    return "\n".join(lines)


def _by_step(history: list[Period], name: str) -> str:
    """A setting's value, and those that it took on later."""
    texts: list[tuple[str, int]] = []
    for period in (each for each in history if name in each["settings"]):
        value = period["settings"][name]
        if name == "data.train_files":
            value = ", ".join(Path(file).name for file in (value if isinstance(value, list) else [value]))
        if not texts or texts[-1][0] != _shown(value):
            texts.append((_shown(value), period["first_step"]))
    return ", then ".join([texts[0][0], *(f"{text} from step {step}" for text, step in texts[1:])])


def _shown(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _held_out(run: Path, step: int) -> dict[str, Any]:
    last: dict[str, Any] = {}
    with suppress(OSError, ValueError), (run / "metrics.jsonl").open() as file:
        for line in map(json.loads, file):
            shown = {name: value for name, value in line.items() if name.startswith(("val-core/", "validation/"))}
            last = {**shown, "step": line["step"]} if shown and line["step"] <= step else last
    return last


def _table(title: str, rows: dict[str, Any]) -> list[str]:
    cells = (f"| {_code(name)} | {_code(_shown(value))} |" for name, value in rows.items())
    return [f"| {title} | Value |", "|---|---|", *cells, ""]


def _code(value: Any) -> str:
    """Text from data and settings must not become markup."""
    text = re.sub(r"[`|\s]+", " ", str(value)).strip()
    return f"`{text}`" if text else ""
