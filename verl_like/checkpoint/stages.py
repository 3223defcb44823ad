"""From a run's history and validation metrics to the lineage of one of its roles at one step."""

import json
import math
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

from verl_like.checkpoint.history import History, RunSetup, get_latest_setup, get_validated_role
from verl_like.checkpoint.lineage import MAX_ENTRIES, MAX_STAGES, MAX_TEXT_CHARACTERS, Artifact, Lineage, Loader, Stage
from verl_like.checkpoint.role_record import read_role_record
from verl_like.config.defaults import DEFAULTS
from verl_like.config.files.run_config import METRICS_FILE
from verl_like.config.keys import as_string_list
from verl_like.config.presets import algorithm_label
from verl_like.data.sources.names import HUB_PREFIX, parse_hub_name
from verl_like.tracking.metrics import read_step_records

# What lineage_inputs.py adds to a setup's `inputs`. Early checkpoints have none of them.
PROMPT_KEY, REWARD_KEY, ORIGIN_KEY = "training_prompt", "reward_names", "origin of {role}"

# Each role has its own of these. Its record names them without `actor.`.
_ROLE_KEYS = (
    "actor.ppo_mini_batch_size",
    "actor.optim.optimizer",
    "actor.optim.lr",
    "actor.optim.lr_scheduler_type",
    "model.lora_rank",
    "model.quantization",
)
_SAMPLING_KEYS = ("rollout.n", "rollout.temperature", "data.max_response_length")
# A reader must know that the scores needed one. Its value may be a path.
_CONSTRAINT_KEYS = tuple(f"rollout.val_kwargs.{name}" for name in ("json_schema", "regex", "choice"))
_IN_HUB_CACHE = re.compile(r"/(?:models|datasets)--([^/]+)/snapshots/([0-9a-f]{40})(?:/(.*))?$")
_IN_CHECKPOINT = re.compile(r"(global_step_\d+)/[^/]+/(?:huggingface|lora_adapter)/?$")

Timeline = list[tuple[str, int]]
"""The values that something took, each with its first step."""


def build_lineage(history: History, step: int, run: Path, role: str) -> Lineage:
    """Describe a role's weights at `step`. `run` is the directory with the run's validation scores."""
    setup = get_latest_setup(history)
    origin = setup["inputs"].get(ORIGIN_KEY.format(role=role), {})
    stream = "" if role == get_validated_role(setup) else f"{role}/"
    scores = _read_validation_metrics(run, step, stream)
    setups = [get_latest_setup(history[: index + 1]) for index in range(len(history))]
    data = [each for earlier in setups for each in _name_datasets(earlier, "data.train_files")]
    settings = {key: shorten(format_timeline(each)) for key, each in _build_timelines(history, role).items()}
    settings |= {key: "set" for key in _CONSTRAINT_KEYS if scores and setup["settings"].get(key)}
    stage = Stage(
        role=shorten(role),
        start=origin.get("model") or _name_start(setup, role),
        initial_adapter=origin.get("adapter"),
        merges_initial_adapter=origin.get("merges_adapter", False),
        algorithms=_drop_repeats(
            zip(map(_name_algorithm, setups), map(itemgetter("first_step"), history), strict=True)
        ),
        steps=step,
        data=[each for index, each in enumerate(data) if each not in data[:index]][:MAX_ENTRIES],
        reward=shorten(format_timeline(_build_timeline(history, REWARD_KEY, "inputs"))),
        settings=settings,
        validation_data=_name_datasets(setup, "data.val_files")[:MAX_ENTRIES] if scores else [],
        scores=scores,
    )
    stages = [*map(Stage.model_validate, origin.get("stages", ())), stage]
    return Lineage(
        name=_name_model(setup, stages),
        stages=[stages[0], *stages[1:][1 - MAX_STAGES :]],  # The first names the base model.
        prompt=setup["inputs"].get(PROMPT_KEY),
        loader=Loader(base_config=origin.get("config_overrides", {})),
        base_checksum=checksum_start(setup, role),
    )


def checksum_start(setup: RunSetup, role: str) -> int | None:
    """Return the checksum of the weights that a role started from, if they were local and the run recorded them."""
    digests = setup["inputs"]["model"] if role == "actor" else (read_role_record(setup, role) or {}).get("base")
    return checksum_weights(digests) if isinstance(digests, list) else None


def checksum_weights(digests: list[list[int]] | str) -> int:
    """Reduce the digests of a model's weight files to one number, which names no file."""
    return zlib.crc32(json.dumps(digests).encode())


def shorten(text: str) -> str:
    """Cut a text to the length that a lineage allows, and replace what UTF-8 cannot encode."""
    text = text.encode(errors="replace").decode()
    return text if len(text) <= MAX_TEXT_CHARACTERS else text[: MAX_TEXT_CHARACTERS - 3] + "..."


def name_file(location: str) -> str:
    """Return the last part of a path, which says nothing of the machine that it is on."""
    return shorten(Path(location).name or "unnamed")


def name_cached_repository(location: str) -> Artifact | None:
    """Return the Hub's name and commit for a path in a snapshot of the Hub's cache, and None for any other."""
    if match := _IN_HUB_CACHE.search(location):
        with suppress(ValueError):
            return Artifact(name=match[1].replace("--", "/"), is_on_hub=True, commit=match[2], part=match[3] or "")
    return None


def name_local_model(location: str) -> Artifact:
    """Name a model's directory: by the Hub's name if it is in the Hub's cache, and else by its own or its step's."""
    cached = name_cached_repository(location)
    return cached if cached and not cached.part else Artifact(name=name_file(_IN_CHECKPOINT.sub(r"\1", location)))


def format_timeline(timeline: Timeline) -> str:
    """Return text such as "0.01, then 0.5 from step 3"."""
    return ", then ".join(value if step == 1 else f"{value} from step {step}" for value, step in timeline)


def format_value(value: Any) -> str:
    """Return a setting or a score as a card shows it."""
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _name_model(setup: RunSetup, stages: list[Stage]) -> str:
    """The experiment's name if the user gave one, or else one made of the base model's and the algorithms'."""
    if (name := setup["settings"]["trainer.experiment_name"]) != DEFAULTS["trainer.experiment_name"]:
        return name_file(name)
    base = name_file(stages[0].start.name) if stages[0].start else "model"
    return shorten("-".join([base, *dict.fromkeys(stage.algorithms[-1][0] for stage in stages)]))


def _name_start(setup: RunSetup, role: str) -> Artifact | None:
    """The model that a role started from, if the run recorded it. A local model is recorded by its digests."""
    inputs = setup["inputs"]
    if role == "actor":
        location, identity, commit = setup["settings"]["model.path"], inputs["model"], inputs.get("model_commit")
    elif record := read_role_record(setup, role):
        location, identity, commit = record["base_name"], record["base"], record["base_commit"]
    else:
        return None
    if identity == location:
        with suppress(ValueError):
            return Artifact(name=location, is_on_hub=True, commit=commit)
    return name_local_model(str(location))


def _name_algorithm(setup: RunSetup) -> str:
    return name_file(str(setup["inputs"].get("own_dataflow") or algorithm_label(setup["settings"])))


def _name_datasets(setup: RunSetup, key: str) -> list[Artifact]:
    """Name each dataset on the Hub with its commit, and each local file without its directory."""
    commits = setup["inputs"].get("data_commits", {})
    datasets = []
    for location in as_string_list(key, setup["settings"].get(key)):
        if location in commits and location.startswith(HUB_PREFIX):
            name = parse_hub_name(location)
            rows = f"[{name.start or ''}:{name.stop or ''}]" if name.start or name.stop else ""
            part = shorten(":".join(filter(None, (name.subset, name.split))) + rows)
            datasets.append(Artifact(name=name.place, is_on_hub=True, commit=commits[location], part=part))
        else:
            datasets.append(name_cached_repository(location) or Artifact(name=name_file(location)))
    return datasets


def _build_timelines(history: History, role: str) -> dict[str, Timeline]:
    """The settings to show, each with the values that it took."""
    timelines = {"data.train_batch_size": _build_timeline(history, "data.train_batch_size")}
    for key in _ROLE_KEYS:
        if role == "actor":
            timelines[key] = _build_timeline(history, key)
        else:
            key = key.removeprefix("actor.")
            timelines[key] = _build_timeline(history, f"roles.{role}.{key}", "inputs")
    keys = ["trainer.seed"]
    # Only the actor's sampling is known: a dataflow gives another role samples and prompts as it likes.
    if role == "actor" and get_latest_setup(history)["settings"]["data.kind"] in ("prompts", "demonstrations"):
        keys += _SAMPLING_KEYS
    timelines |= {key: _build_timeline(history, key) for key in keys}
    return {
        key: [(name_file(value), step) for value, step in timeline]  # An optimizer may be named by its file.
        for key, timeline in timelines.items()
        if timeline
    }


def _build_timeline(history: History, key: str, part: str = "settings") -> Timeline:
    given = (entry for entry in history if entry[part].get(key) is not None)
    return _drop_repeats((format_value(entry[part][key]), entry["first_step"]) for entry in given)


def _drop_repeats(timeline: Iterable[tuple[str, int]]) -> Timeline:
    return [next(repeats) for _, repeats in groupby(timeline, itemgetter(0))][:MAX_ENTRIES]


def _read_validation_metrics(run: Path, step: int, stream: str) -> dict[str, float]:
    """Return a stream's validation metrics of exactly this step, since those of any other describe other weights."""
    line = next((line for line in read_step_records(run / METRICS_FILE) if line["step"] == step), {})
    scores = (
        (shorten(name), value)
        for name, value in line.items()
        if name.startswith((f"{stream}val-core/", f"{stream}validation/"))
        and isinstance(value, int | float)
        and math.isfinite(value)
    )
    return dict(islice(scores, MAX_ENTRIES))
