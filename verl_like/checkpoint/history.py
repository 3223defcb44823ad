"""What a run was trained on and with, by step, and which changes a resume may make to that."""

import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from verl_like.checkpoint.manifest import contents
from verl_like.config import Config, settings
from verl_like.config.algorithms import ALGORITHMS
from verl_like.config.keys import leaves
from verl_like.config.presets import algorithm_label
from verl_like.config.schema import LoraKeys
from verl_like.errors import UserError
from verl_like.sampling.inputs import Inputs
from verl_like.tracking.metrics import to_jsonable

logger = logging.getLogger(__name__)

Period = dict[str, Any]
"""`first_step`, and the `settings` and `inputs` that hold from it on. A later period has only those that changed."""

_UNREPORTED = ("trainer.resume_mode", "trainer.resume_from_path", "trainer.val_only")
_OF_THE_ORDER = ("trainer.seed", "data.shuffle")
_OF_THE_OBJECTIVE = re.compile(
    r"algorithm\.(?!name|prime\.|dataflow$)|actor\.(clip_|policy_loss|loss_|tau_|entropy_|(use_)?kl_)"
)
_ADAPTER = "lora_adapter_path"
_ELSEWHERE = "use a new trainer.default_local_dir"
_START_OVER = f"{_ELSEWHERE}, or set trainer.resume_mode=disable"


def this_period(config: Config, inputs: Inputs, custom_dataflow: str | None) -> Period:
    """Files are known by their content, so they may move. `custom_dataflow` names one that a program passed."""
    values, model = {name: value for name, value, _ in leaves(config)}, inputs.source
    found = {
        "model": contents(model.path, "*.safetensors", "*.bin"),
        "model_commit": model.commit(),
        "questions": [len(inputs.order.prompts), inputs.fingerprint.train_questions],
        "rows": inputs.fingerprint.train_rows,
        "epoch_size": inputs.order.epoch_size,
        "chat_template": inputs.template.checksum,
        "own_dataflow": custom_dataflow,
        **reward_inputs(config),
        **state_settings(values),
    }
    for name, path in values.items():
        if name.endswith(_ADAPTER):
            found[name] = path and contents(path, "adapter_*")
    return to_jsonable({"settings": settings.as_dict(config), "inputs": found})


def reward_inputs(config: Config) -> dict[str, Any]:
    """The files that score an answer."""
    reward = config.reward
    files = {"reward_function": reward.custom_reward_function.path, "rubric": reward.judge.rubric}
    files["reward_model"] = reward.reward_model.model_path
    return {name: path and contents(path, "*.safetensors", "*.bin") for name, path in files.items()}


def scoring_settings(config: Config) -> dict[str, Any]:
    """The reward's keys that change a score."""
    ignored = ("num_workers", "timeout", "max_concurrent", "max_retries", "max_failure_share", "param_offload")
    return {k: v for k, v in settings.as_dict(config).items() if k.startswith("reward.") and not k.endswith(ignored)}


def state_settings(values: dict[str, Any]) -> dict[str, Any]:
    """The values that the saved state depends on. Among the settings, one from the environment shows only its name."""
    kept = {name: values[name] for name in _OF_THE_ORDER}
    kept["algorithm.dataflow"] = values["algorithm.dataflow"] if values["algorithm.dataflow"] in ALGORITHMS else None
    for name, value in values.items():
        section, _, leaf = name.rpartition(".")
        if leaf in vars(LoraKeys()) and leaf != _ADAPTER:
            kept[name] = value if values[f"{section}.lora_rank"] or values[f"{section}.{_ADAPTER}"] else None
    return kept


def latest(periods: list[Period]) -> Period:
    return {part: {k: v for each in periods for k, v in each[part].items()} for part in ("settings", "inputs")}


def extended(periods: list[Period], first_step: int, now: Period) -> list[Period]:
    then = latest(periods := [each for each in periods if each["first_step"] < first_step])
    changes = {part: {k: v for k, v in now[part].items() if k not in then[part] or then[part][k] != v} for part in now}
    return [*periods, {"first_step": first_step, **changes}] if any(changes.values()) else periods


def check_same_model(checkpoint: Path, then: Period, now: Period) -> None:
    """Before a checkpoint is validated in the name of `model.path`."""
    differing = [name for name in _differing(then, now) if name != "algorithm.dataflow"]
    _check_models(checkpoint, then, now, differing, _ELSEWHERE)


def check_same_objective(checkpoint: Path, then: Period, now: Period) -> None:
    """Of a run with no step left, whose model would pass for the other algorithm's."""
    old, new = then["settings"], now["settings"]
    changed = [name for name in new if _OF_THE_OBJECTIVE.match(name) and old.get(name, new[name]) != new[name]]
    if algorithm_label(old) != algorithm_label(new):
        had, asked = algorithm_label(old), algorithm_label(new)
    elif changed:
        had, asked = (f"{changed[0]}={each[changed[0]]}" for each in (old, new))
    else:
        return
    raise UserError(f"{checkpoint} ends a run of {had}, so no step is left for {asked}. To train, {_START_OVER}.")


def _differing(then: Period, now: Period) -> list[str]:
    """An earlier format lacks some inputs."""
    return [name for name, value in now["inputs"].items() if then["inputs"].get(name, value) != value]


def check_resume(checkpoint: Path, then: Period, now: Period, step: int) -> Callable[[int], int]:
    """Report what has changed since a checkpoint, and refuse what would leave its state no meaning.

    Returns the map from a stream's saved position to where it goes on in today's prompt order.
    """
    old, new = then["settings"], now["settings"]
    _check_models(checkpoint, then, now, differing := _differing(then, now), _START_OVER)
    changed = [name for name in new if name in old and old[name] != new[name] and name not in _UNREPORTED]
    notes = [f"{name}: {old[name]} -> {new[name]}" for name in changed]
    files = ("reward_function", "reward_model", "rubric", "chat_template")
    notes += [f"the content of the {name.replace('_', ' ')}" for name in files if name in differing]
    if notes:
        logger.warning("Changed since the checkpoint: %s", "; ".join(notes))

    causes = [name for name in _OF_THE_ORDER if name in differing]
    if not causes and "questions" in differing:
        causes = ["the prompts of data.train_files"]
    if not causes and "rows" in differing:
        causes = ["the rows of data.train_files, in a message, a ground truth or another column"]
    if not causes:
        old_size, new_size = then["inputs"]["epoch_size"], now["inputs"]["epoch_size"]
        return lambda position: position // old_size * new_size + min(position % old_size, new_size)
    if step and new["trainer.resume_mode"] != "resume_path":
        raise UserError(
            f"{checkpoint} was trained on the data in one order, and that changes with {' and '.join(causes)}. Set it "
            f"back, or {_START_OVER}. To keep the models and start the data afresh, set "
            f"trainer.resume_mode=resume_path trainer.resume_from_path={checkpoint}."
        )
    logger.warning("The data starts afresh, since it changes with %s.", " and ".join(causes))
    return lambda _: 0


def _check_models(checkpoint: Path, then: Period, now: Period, differing: list[str], remedy: str) -> None:
    old, new = then["settings"], now["settings"]
    if "model" in differing:
        raise UserError(
            f"{checkpoint} was trained from {old['model.path']}, and model.path={new['model.path']} is another model. "
            f"Set it back, or {remedy}."
        )
    if "model_commit" in differing and (commit := then["inputs"]["model_commit"]):
        raise UserError(
            f"{checkpoint} was trained from commit {commit} of {old['model.path']}, and this command gets another. "
            f"Set model.revision={commit}, or {remedy}."
        )
    if "algorithm.dataflow" in differing and all(side["inputs"]["algorithm.dataflow"] for side in (then, now)):
        raise UserError(
            f"{checkpoint} holds the state of algorithm.dataflow={old['algorithm.dataflow']}. Set it back, or {remedy}."
        )
    if adapted := [name for name in differing if name.rpartition(".")[2] in vars(LoraKeys())]:
        name = next((each for each in adapted if old[each] != new[each]), adapted[0])
        raise UserError(f"{checkpoint} was trained with {name}={old[name]}. Set it back, or {remedy}.")
