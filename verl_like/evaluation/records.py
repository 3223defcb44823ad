"""The output directory of `verl-like eval`: `results.jsonl`, the files beside it, and what identifies a result."""

import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

from verl_like.checkpoint.history import digest_reward_files, select_scoring_settings
from verl_like.checkpoint.manifest import digest_contents
from verl_like.config import Config
from verl_like.config.sections.data import is_reasoning_gym
from verl_like.config.settings import as_dict, redact_settings
from verl_like.data.sources import open_source
from verl_like.errors import UserError
from verl_like.evaluation.eval_model import EvalModel
from verl_like.evaluation.responses import PromptResult, build_eval_config
from verl_like.output import append_line, describe_disk_error, never_replace, write_text
from verl_like.rewards.callables import compute_digest
from verl_like.rewards.function import Reward
from verl_like.rewards.function_set import list_rewards
from verl_like.tracking.metrics import to_jsonable

EvalRecord = dict[str, Any]  # One line of `results.jsonl`: a model, the settings, and the metrics by data source.

_RESULTS_FILE = "results.jsonl"
_MAX_STEM_BYTES = 200
# These change a prompt, a response or its score. They are recorded only where they are set.
_OPTIONAL_SETTINGS = (
    "data.answer_key",
    "data.answer_types",
    "data.instruction",
    "data.system_prompt",
    "data.data_source",
    "rollout.min_p",
    "rollout.stop",
)
_REWARD_FILE_KEYS = ("reward.custom_reward_function.path", "reward.judge.rubric")


def identify_evaluation(config: Config, reward: Reward | None, model: EvalModel) -> EvalRecord:
    """Return the fields of a record that say what was scored and how.

    They cover the files' contents too, since a run that starts over writes other weights under the same names.
    """
    eval_config = build_eval_config(config, None, Path())
    is_local = not model.endpoint and Path(model.path).is_dir()
    identity: EvalRecord = {
        "name": model.name,
        "model": model.path,
        "weights": digest_contents(model.path, "*.safetensors") if is_local else [],
    }
    if adapter := model.adapter or model.merged_adapter:
        identity["adapter"] = adapter
    if model.adapter and model.merged_adapter:
        identity["merged_adapter"] = model.merged_adapter
    if model.endpoint:
        identity["endpoint"] = redact_settings({"url": model.endpoint.url, "request": model.endpoint.request})
    identity["settings"] = _describe_settings(config, eval_config, model)
    stored = [open_source(name, "validation") for name in eval_config.data.val_files if not is_reasoning_gym(name)]
    scoring = select_scoring_settings(eval_config)
    identity["inputs"] = {
        "data": [digest_contents(file) for source in stored for file in source.files],
        **digest_reward_files(eval_config),
        "reward": _checksum(scoring | dict.fromkeys(_REWARD_FILE_KEYS)),  # Those files count by their content.
    }
    if reward is not None:
        identity["inputs"]["reward_function"] = compute_digest(tuple(list_rewards(reward)))
    return to_jsonable(identity)


def _describe_settings(config: Config, eval_config: Config, model: EvalModel) -> dict[str, Any]:
    data, sampling, values = eval_config.data, eval_config.rollout.val_kwargs, as_dict(config)
    settings = {
        "files": values["eval.files"] or values["data.val_files"],
        **{name: getattr(sampling, name) for name in ("n", "do_sample", "temperature", "top_p", "top_k")},
        "max_tokens": data.max_response_length,
        **{name.partition(".")[2]: values[name] for name in _OPTIONAL_SETTINGS if values.get(name)},
    }
    if model.constraint:
        settings[model.constraint.kind] = model.constraint.value
    if any(map(is_reasoning_gym, data.val_files)):
        settings["reasoning_gym"] = vars(data.reasoning_gym)
    return settings


def _checksum(settings: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(to_jsonable(settings)).encode())


def is_recorded(records: Iterable[EvalRecord], config: Config, reward: Reward | None, model: EvalModel) -> bool:
    """Whether a record stands for this evaluation of this model, wherever the run and its files now are."""
    identity = identify_evaluation(config, reward, model)
    # A record with no `version` has a checksum that also covers the paths of the reward's files.
    with_paths = _checksum(select_scoring_settings(build_eval_config(config, None, Path())))
    unversioned = identity | {"inputs": identity["inputs"] | {"reward": with_paths}}
    return any(
        _without_paths(record) == _without_paths(identity if "version" in record else unversioned) for record in records
    )


def _without_paths(record: EvalRecord) -> list[Any]:
    settings = dict(record.get("settings", {}))
    settings["files"] = [Path(name).name for name in settings.get("files", ())]
    return [record.get("name"), record.get("weights"), record.get("inputs"), settings]


def append_record(record: EvalRecord, output: Path) -> None:
    """Append a line to `results.jsonl`."""
    with explain_write_errors(output / _RESULTS_FILE):
        append_line(output / _RESULTS_FILE, record)


def read_records(output: Path) -> list[EvalRecord]:
    """Read `results.jsonl`, skipping any line that is not a whole record."""
    file = output / _RESULTS_FILE
    values = []
    for line in file.read_bytes().splitlines() if file.exists() else ():
        with suppress(ValueError):
            values.append(json.loads(line))
    return [value for value in values if isinstance(value, dict)]


def write_samples(results: Iterable[PromptResult], label: str, output: Path) -> Path:
    """Write one line for each prompt to a new file that is named after the model, and return its path."""
    lines = (
        {
            "place": str(result.row.location),
            "data_source": result.row.data_source,
            "question": result.row.question,
            "gts": to_jsonable(result.row.ground_truth),
            "samples": result.samples,
        }
        for result in results
    )
    return write_new_lines(output, label, lines)


def write_new_lines(output: Path, stem: str, lines: Iterable[dict[str, Any]]) -> Path:
    """Write a JSON Lines file by `write_new_file`."""
    return write_new_file(output, stem, ".jsonl", "".join(json.dumps(line) + "\n" for line in lines))


def write_new_file(output: Path, stem: str, suffix: str, text: str) -> Path:
    """Write a file in `output`, with a number after its stem if the name is taken, and return its path."""
    stem = re.sub(r"[^\w.+@-]|^\.", "_", stem).encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
    names = chain([f"{stem}{suffix}"], (f"{stem}_{number}{suffix}" for number in count(1)))
    file = next(output / name for name in names if name != _RESULTS_FILE and not (output / name).exists())
    with explain_write_errors(file):
        write_text(file, text, never_replace)
    return file


@contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    """Turn an OSError into a message that names `path`, and the free space on its disk."""
    try:
        yield
    except OSError as error:
        raise UserError(f"{path} cannot be written: {describe_disk_error(path, error)}.") from None
