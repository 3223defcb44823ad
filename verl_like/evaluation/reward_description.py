"""Describes which reward scored an evaluation, for people: names and content hashes, with no path and no secret."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from verl_like.checkpoint.history import select_scoring_settings
from verl_like.config.defaults import resolved_defaults
from verl_like.config.settings import as_dict
from verl_like.errors import DataError
from verl_like.evaluation.prompts import EvalPrompts
from verl_like.rewards.callables import find_function, get_name
from verl_like.rewards.scorers import get_scorer
from verl_like.tracking.metrics import to_jsonable

_DESCRIBED_APART = ("reward.custom_reward_function.", "reward.judge.", "reward.reward_model.", "reward.required")


def describe_reward(prompts: EvalPrompts) -> dict[str, Any]:
    """Describe the user's functions, the judge, the reward model, the agents that may score, and other settings."""
    config, values = prompts.config, as_dict(prompts.config)
    settings, agent = config.reward, config.rollout.agent
    description: dict[str, Any] = {}
    path = settings.custom_reward_function.path
    if path or prompts.reward is not None:
        file = path if path and prompts.reward is None and Path(path).expanduser().is_file() else None
        description["functions"] = [
            {"name": function.name, **_describe_file(file or _find_file(function.function))}
            for function in prompts.rewards.rule.functions
        ]
        if prompts.reward is None and (kwargs := values["reward.custom_reward_function.reward_kwargs"]):
            description["kwargs"] = kwargs
    if settings.judge.rubric:
        description["judge"] = {"model": values["reward.judge.model"], **_describe_file(settings.judge.rubric)}
    if settings.reward_model.enable:
        name = str(values["reward.reward_model.model_path"])
        description["reward_model"] = "/".join(Path(name).parts[-2:])
    if agents := [*agent.environments, *agent.programs]:
        description["agents"] = agents
    changed = {
        name: value
        for name, value in select_scoring_settings(config).items()
        if value != resolved_defaults()[name] and not name.startswith(_DESCRIBED_APART)
    }
    return to_jsonable(description | ({"settings": changed} if changed else {}))


def add_built_in_scorers(description: dict[str, Any], data_sources: Iterable[str]) -> dict[str, Any]:
    """Add the name of each data source's built-in scorer, unless the user's functions take their place."""
    style = description.get("settings", {}).get("reward.style", "rule")
    if "functions" in description or "rule" not in style:
        return description
    scorers = {}
    for source in data_sources:
        with suppress(DataError):  # Its rows are scored by something else.
            scorers[source] = get_name(get_scorer(source))
    return {"built_in": scorers, **description} if scorers else description


def _find_file(function: Any) -> str | None:
    return found.__code__.co_filename if (found := find_function(function)) else None


def _describe_file(name: str | None) -> dict[str, str]:
    """Return a file's name and hash, or nothing for code that is in no file, as a notebook's is."""
    if name is None or not (path := Path(name).expanduser()).is_file():
        return {}
    return {"file": path.name, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
