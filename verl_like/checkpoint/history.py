"""A run's history: the settings and inputs that trained each step, and which of them a resume may change."""

import logging
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

from verl_like.checkpoint.manifest import digest_contents
from verl_like.config import Config, settings
from verl_like.config.algorithms import ALGORITHMS
from verl_like.config.defaults import DEFAULTS
from verl_like.config.files.trees import iter_leaves
from verl_like.config.keys import iter_keys
from verl_like.config.presets import algorithm_label
from verl_like.config.provenance import provenance_of
from verl_like.config.sections.model import LoraSettings
from verl_like.errors import UserError
from verl_like.models.lora.stored import find_adapter_commit
from verl_like.sampling.inputs import Inputs
from verl_like.tracking.metrics import to_jsonable

logger = logging.getLogger(__name__)

RunSetup = dict[str, Any]
"""What a run trains with: its `settings`, by dotted key, and fingerprints of its `inputs` (model, data, rewards)."""

History = list[dict[str, Any]]
"""A run's setups, each with the `first_step` that it trained. An entry after the first has only what changed."""

WEIGHT_FILE_PATTERNS = ("*.safetensors", "*.bin")
_SCRIPT = re.compile(r"(.+\.py)(?::\w+)?")  # As a command's argument, or with the name of a function.
VALIDATED_ROLE_KEY = "validated_role"  # Among a setup's `inputs`.

_UNREPORTED_KEYS = ("trainer.resume_mode", "trainer.resume_from_path", "trainer.val_only")
_DATA_ORDER_KEYS = ("trainer.seed", "data.shuffle")
_OBJECTIVE_KEY = re.compile(
    r"algorithm\.(?!name|prime\.|dataflow$)|actor\.(clip_|policy_loss|loss_|tau_|entropy_|(use_)?kl_)"
)
_ADAPTER_PATH_KEY = "lora_adapter_path"
_COMMIT_SUFFIX = "/commit"
_USE_NEW_DIRECTORY = "use a new trainer.default_local_dir"
START_OVER = f"{_USE_NEW_DIRECTORY}, or set trainer.resume_mode=disable"


@dataclass(frozen=True, kw_only=True)
class StartRules:
    """How a run began to build its models and read its responses. It keeps these, so that a resume changes neither.

    The fields' names are keys among a setup's `inputs`. A run from before one was recorded has it false.
    """

    reference_has_adapter: bool = True  # The reference includes the adapter of `model.lora_adapter_path`.
    unties_stored_head: bool = True  # An LM head that differs from the embeddings is used, whatever the config says.
    keeps_special_tokens: bool = True  # A response's text has them, unless `reward.skip_special_tokens` is set.
    roles_follow_actor_lora: bool = True  # A role that is trained with the actor's settings has its LoRA keys too.
    screens_lora_targets: bool = True  # `all-linear` leaves out routers, and layers that an adapter cannot train.

    @classmethod
    def from_setup(cls, saved: RunSetup) -> Self:
        """Read the rules of a saved run."""
        return cls(**{rule.name: saved["inputs"].get(rule.name, False) for rule in fields(cls)})


def build_setup(config: Config, inputs: Inputs, custom_dataflow: str | None, rules: StartRules) -> RunSetup:
    """Describe what this command trains with. Files are identified by their content, so they may move.

    `custom_dataflow` is the name of a dataflow that a program passed, if any.
    """
    values = {name: value for name, value, _ in iter_keys(config)}
    fingerprints = {
        "model": digest_contents(inputs.source.path, *WEIGHT_FILE_PATTERNS),
        "model_commit": inputs.source.commit(),
        "questions": [len(inputs.order.prompts), inputs.fingerprint.train_questions_checksum],
        "rows": inputs.fingerprint.train_rows_checksum,
        "data_commits": inputs.fingerprint.commits,
        "epoch_size": inputs.order.epoch_size,
        "chat_template": inputs.template.checksum,
        "own_dataflow": custom_dataflow,
        **asdict(rules),
        **digest_reward_files(config, inputs.rewards.digest),
        **select_state_settings(values),
    }
    for name, path in values.items():
        if name.endswith(_ADAPTER_PATH_KEY):
            fingerprints[name] = path and digest_contents(path, "adapter_*")
            fingerprints[f"{name}{_COMMIT_SUFFIX}"] = path and find_adapter_commit(path)
    return to_jsonable({"settings": settings.as_dict(config), "inputs": fingerprints})


def digest_reward_files(config: Config, function_digest: int | None = None) -> dict[str, Any]:
    """Digest the files that score a response: the reward function, the rubric, the reward model and any programs.

    `function_digest` is that of the reward functions that `fit` was given, which are in no file that the config names.
    """
    paths = {
        "reward_function": config.reward.custom_reward_function.path,
        "rubric": config.reward.judge.rubric,
        "reward_model": config.reward.reward_model.model_path,
    }
    digests: dict[str, Any] = {
        name: path and digest_contents(path, *WEIGHT_FILE_PATTERNS) for name, path in paths.items()
    }
    for name, entry in config.rollout.agent.programs.items():  # A program may give the score itself.
        scripts = (_SCRIPT.fullmatch(str(value)) for _, value in iter_leaves({name: entry}))
        digests[f"program {name}"] = [digest_contents(script[1]) for script in scripts if script]
    return digests if function_digest is None else digests | {"reward_function": function_digest}


def select_scoring_settings(config: Config) -> dict[str, Any]:
    """Return the reward's settings that can change a score, without those that only affect how it is run."""
    ignored = ("num_workers", "timeout", "max_concurrent", "max_retries", "max_failure_share", "param_offload")
    # While these have their defaults they are left out, so that stored checksums stay valid.
    optional = ("reward.weights.functions", "reward.code.", "reward.sandbox_fusion.")
    return {
        name: value
        for name, value in settings.as_dict(config).items()
        if name.startswith("reward.")
        and (name == "reward.code.timeout" or not name.endswith((*ignored, "sandbox_fusion.url")))
        and not (name.startswith(optional) and value == DEFAULTS[name])
    }


def select_state_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Select the config values that the saved state depends on: the data order, the dataflow and the LoRA keys.

    They are stored among the `inputs`, since in the `settings` a value from the environment shows only its variable.
    """
    selected = {name: values[name] for name in _DATA_ORDER_KEYS}
    dataflow = values["algorithm.dataflow"]
    selected["algorithm.dataflow"] = dataflow if dataflow in ALGORITHMS else None
    for name, value in values.items():
        section, _, leaf = name.rpartition(".")
        if leaf in vars(LoraSettings()) and leaf != _ADAPTER_PATH_KEY and f"{section}.lora_rank" in values:
            uses_lora = values[f"{section}.lora_rank"] or values[f"{section}.{_ADAPTER_PATH_KEY}"]
            selected[name] = value if uses_lora else None
    return selected


def get_validated_role(setup: RunSetup) -> str:
    """Name the role whose validation metrics have no prefix."""
    return str(setup["inputs"].get(VALIDATED_ROLE_KEY, "actor"))


def get_latest_setup(history: History) -> RunSetup:
    """Merge a history's entries into the full setup of its last step."""
    return {
        part: {name: value for entry in history for name, value in entry[part].items()}
        for part in ("settings", "inputs")
    }


def extend_history(history: History, first_step: int, setup: RunSetup) -> History:
    """Return a history in which `setup` holds from `first_step` on. It gains an entry only if something changed."""
    earlier = [entry for entry in history if entry["first_step"] < first_step]
    previous = get_latest_setup(earlier)
    changes = {
        part: {
            name: value for name, value in values.items() if name not in previous[part] or previous[part][name] != value
        }
        for part, values in setup.items()
    }
    if not any(changes.values()):
        return earlier
    return [*earlier, {"first_step": first_step, **changes}]


def adopt_relocated(saved: RunSetup, current: RunSetup, config: Config) -> RunSetup:
    """Return a saved setup with this command's spelling of each path that was rewritten, which is no change."""
    provenance = provenance_of(config)
    places = [".".join(map(str, place)) + "." for place in provenance.relocated]
    names = [name for name in current["settings"] if any(place.startswith(f"{name}.") for place in places)]
    names += ["trainer.default_local_dir"] if provenance.saved_run else []
    return saved | {"settings": saved["settings"] | {name: current["settings"][name] for name in names}}


def check_same_model(checkpoint: Path, saved: RunSetup, current: RunSetup) -> None:
    """Refuse to validate a checkpoint that was trained from another model or adapter than this command names."""
    changed_inputs = [name for name in _find_changed_inputs(saved, current) if name != "algorithm.dataflow"]
    _check_models(checkpoint, saved, current, changed_inputs, remedy=_USE_NEW_DIRECTORY)


def check_same_objective(checkpoint: Path, saved: RunSetup, current: RunSetup) -> None:
    """Refuse another algorithm or loss for a run with no step left, whose model would pass for that algorithm's."""
    old, new = saved["settings"], current["settings"]
    changed = [name for name in new if _OBJECTIVE_KEY.match(name) and old.get(name, new[name]) != new[name]]
    if algorithm_label(old) != algorithm_label(new):
        trained, requested = algorithm_label(old), algorithm_label(new)
    elif changed:
        key = changed[0]
        trained, requested = f"{key}={old[key]}", f"{key}={new[key]}"
    else:
        return
    raise UserError(
        f"{checkpoint} ends a run of {trained}, so no step is left for {requested}. To train, {START_OVER}."
    )


def check_resume(checkpoint: Path, saved: RunSetup, current: RunSetup, step: int) -> Callable[[int], int]:
    """Log what has changed since a checkpoint, and refuse the changes that would invalidate its state.

    Returns a function that maps a stream's saved position to its position in the current prompt order.
    """
    changed_inputs = _find_changed_inputs(saved, current)
    _check_models(checkpoint, saved, current, changed_inputs, remedy=START_OVER)
    _log_changes(saved, current, changed_inputs)

    causes = _find_data_order_changes(changed_inputs)
    if not causes:
        old_size, new_size = saved["inputs"]["epoch_size"], current["inputs"]["epoch_size"]

        def remap_position(position: int) -> int:
            epoch, offset = divmod(position, old_size or 1)  # A run with no training data has an empty epoch.
            return int(epoch * new_size + min(offset, new_size))

        return remap_position
    if step and current["settings"]["trainer.resume_mode"] != "resume_path":
        commits = current["inputs"]["data_commits"]
        pins = [
            f" (add @{commit} to {name})"
            for name, commit in saved["inputs"].get("data_commits", {}).items()
            if commits.get(name, commit) != commit
        ]
        raise UserError(
            f"{checkpoint} was trained on the data in one order, and that changes with {' and '.join(causes)}. Set it "
            f"back{''.join(pins)}, or {START_OVER}. To keep the models and start the data afresh, set "
            f"trainer.resume_mode=resume_path trainer.resume_from_path={checkpoint}."
        )
    logger.warning("The data starts afresh, since it changes with %s.", " and ".join(causes))
    return lambda _: 0


def _find_changed_inputs(saved: RunSetup, current: RunSetup) -> list[str]:
    """Name the inputs that differ. One that an earlier format did not record counts as unchanged."""
    return [name for name, value in current["inputs"].items() if saved["inputs"].get(name, value) != value]


def _log_changes(saved: RunSetup, current: RunSetup, changed_inputs: list[str]) -> None:
    old, new = saved["settings"], current["settings"]
    changed = [name for name in new if name in old and old[name] != new[name] and name not in _UNREPORTED_KEYS]
    notes = [f"{name}: {old[name]} -> {new[name]}" for name in changed if name != "roles"]
    notes += _describe_changed_overrides(old.get("roles", {}), new["roles"])
    files = ("reward_function", "reward_model", "rubric", "chat_template")
    notes += [f"the content of the {name.replace('_', ' ')}" for name in files if name in changed_inputs]
    if notes:
        logger.warning("Changed since the checkpoint: %s", "; ".join(notes))


def _describe_changed_overrides(saved: dict[str, Any], current: dict[str, Any]) -> list[str]:
    old, new = (dict(iter_leaves(tree, ("roles",))) for tree in (saved, current))
    return [
        f"{'.'.join(map(str, path))}: {old.get(path, 'not set')} -> {new.get(path, 'not set')}"
        for path in old | new
        if old.get(path) != new.get(path)
    ]


def _find_data_order_changes(changed_inputs: list[str]) -> list[str]:
    """Describe the changes after which a saved position no longer points at the same row."""
    if keys := [name for name in _DATA_ORDER_KEYS if name in changed_inputs]:
        return keys
    if "questions" in changed_inputs:
        return ["the prompts of data.train_files"]
    if "rows" in changed_inputs:
        return ["the rows of data.train_files, in a message, a ground truth or another column"]
    return []


def _check_models(
    checkpoint: Path, saved: RunSetup, current: RunSetup, changed_inputs: list[str], *, remedy: str
) -> None:
    """Refuse another base model, Hub commit, built-in dataflow or LoRA setting than the checkpoint's."""
    old, new = saved["settings"], current["settings"]
    if "model" in changed_inputs:
        raise UserError(
            f"{checkpoint} was trained from {old['model.path']}, and model.path={new['model.path']} is another model. "
            f"Set it back, or {remedy}."
        )
    if "model_commit" in changed_inputs and (commit := saved["inputs"]["model_commit"]):
        raise UserError(
            f"{checkpoint} was trained from commit {commit} of {old['model.path']}, and this command gets another. "
            f"Set model.revision={commit}, or {remedy}."
        )
    if "algorithm.dataflow" in changed_inputs and all(
        setup["inputs"]["algorithm.dataflow"] for setup in (saved, current)
    ):
        raise UserError(
            f"{checkpoint} holds the state of algorithm.dataflow={old['algorithm.dataflow']}. Set it back, or {remedy}."
        )
    if lora_keys := [name for name in changed_inputs if name.rpartition(".")[2] in vars(LoraSettings())]:
        name = next((key for key in lora_keys if old[key] != new[key]), lora_keys[0])
        raise UserError(f"{checkpoint} was trained with {name}={old[name]}. Set it back, or {remedy}.")
    for name in changed_inputs:
        if name.endswith(_COMMIT_SUFFIX) and saved["inputs"][name] and current["inputs"][name]:
            key = name.removesuffix(_COMMIT_SUFFIX)
            raise UserError(
                f"{checkpoint} began from commit {saved['inputs'][name]} of {key}={old[key]}, which has since changed "
                f"on the Hub. Restore that commit, or {remedy}."
            )
