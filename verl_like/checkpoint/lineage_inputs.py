"""What a run records as it starts, for the lineage of its exports: its parent's stages, its prompt and its reward.

By the time of an export, the parent run and the data may be gone. A resume is never refused or warned for these.
"""

import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from verl_like.checkpoint.history import History, get_latest_setup
from verl_like.checkpoint.lineage import LINEAGE_FILE, Artifact, InvalidLineage, Stage, read_lineage
from verl_like.checkpoint.model_names import ResolvedModel
from verl_like.checkpoint.stages import (
    ORIGIN_KEY,
    PROMPT_KEY,
    REWARD_KEY,
    build_lineage,
    name_cached_repository,
    name_file,
    name_local_model,
)
from verl_like.checkpoint.state import STATE_FILE, CorruptCheckpoint, read_state
from verl_like.checkpoint.training_prompt import PromptSurvey
from verl_like.compat.transformers import find_optional_file
from verl_like.config import Config, roles, settings
from verl_like.config.algorithms import base_algorithm
from verl_like.config.roles import Role
from verl_like.config.secrets import sanitize_text
from verl_like.config.sections.data import is_supervised
from verl_like.data.dataset import PromptDataset
from verl_like.errors import UserError
from verl_like.models.loading import ModelSource
from verl_like.models.lora.stored import find_adapter_commit, locate_adapter
from verl_like.roles.specs import lora_settings
from verl_like.sampling.inputs import Inputs
from verl_like.tracking.metrics import to_jsonable
from verl_like.training.engine import HF_MODEL_DIR, LORA_ADAPTER_DIR

logger = logging.getLogger(__name__)

_MERGED_FROM_FILE = ".verl-like-merged-from.json"


class _MergedFrom(BaseModel):
    base: str
    revision: str | None
    adapter: str | None


def record_training(config: Config, inputs: Inputs, history: History) -> dict[str, Any]:
    """Return the entries of a setup's `inputs` with the training prompt, the reward and the actor's origin."""
    prompts = inputs.order.prompts
    is_scored = not is_supervised(config.data) and base_algorithm(config).trains_on_rewards(config)
    survey = PromptSurvey(config, inputs)
    sources_by_component: dict[str, set[str]] = {}
    for row in prompts.rows() if isinstance(prompts, PromptDataset) else (prompt.row for prompt in prompts):
        survey.add(row)
        if is_scored:
            agent_can_score = inputs.agents.can_score(row)
            for component in inputs.rewards.select_components(row, agent_can_score):
                sources_by_component.setdefault(component, set()).add(row.data_source)
            if agent_can_score:
                sources_by_component.setdefault("agent", set()).add(inputs.agents.get_agent_name(row))
    prompt = survey.build_prompt()
    rewards = [_name_reward(config, inputs, name, sources) for name, sources in sorted(sources_by_component.items())]
    return {
        PROMPT_KEY: prompt and prompt.model_dump(mode="json"),
        REWARD_KEY: " + ".join(rewards) or None,
        **record_origin(config, roles.actor(), inputs.source, history),
    }


def record_origin(config: Config, role: Role, source: ModelSource, history: History) -> dict[str, Any]:
    """Return the entry of a setup's `inputs` with the stages that a role's model and adapter have been through.

    A run that resumes, and so has a `history`, keeps what it recorded when it began.
    """
    key = ORIGIN_KEY.format(role=role.name)
    if saved := get_latest_setup(history)["inputs"].get(key):
        return {key: saved}
    merged_from = Path(source.path, _MERGED_FROM_FILE)
    if is_merged := merged_from.is_file():
        parts = _MergedFrom.model_validate_json(merged_from.read_bytes())
        base, adapter_path = replace(source, path=parts.base, revision=parts.revision), parts.adapter
    else:
        base, adapter_path = source, lora_settings(config, role).lora_adapter_path
    commit = base.commit()
    model, adapter, stages = _name_model(base.path, commit), None, _read_stages(base.path, commit)
    if adapter_path:
        location, commit = locate_adapter(adapter_path), find_adapter_commit(adapter_path)
        adapter = _name_model(location, commit)
        stages = _read_stages(location, commit) or stages  # An adapter's stages begin with those of its base.
    origin = {
        # Otherwise the settings name it, which hold no value from the environment.
        "model": model.model_dump() if model.is_on_hub or is_merged else None,
        "adapter": adapter and adapter.model_dump(),
        "merges_adapter": is_merged,
        "stages": [stage.model_dump() for stage in stages],
        "config_overrides": source.complete_overrides(),
    }
    return {key: to_jsonable(origin)}


def pass_on_lineage(resolved: ResolvedModel, merged_dir: Path) -> None:
    """Note in a temporary merge of an adapter what it was made of, so that a run from it names those."""
    parts = _MergedFrom(base=resolved.path, revision=resolved.revision, adapter=resolved.adapter)
    (merged_dir / _MERGED_FROM_FILE).write_text(parts.model_dump_json(), encoding="utf-8")


def _name_model(location: str, commit: str | None) -> Artifact:
    if commit:
        return Artifact(name=location, is_on_hub=True, commit=commit)
    return name_local_model(str(Path(location).resolve()))


def _read_stages(location: str, commit: str | None) -> list[Stage]:
    """Read the stages of a model or an adapter: from the checkpoint that it is in, or from its lineage.json."""
    directory = Path(location).resolve()
    try:
        if commit:
            file = find_optional_file(location, LINEAGE_FILE, commit)
            return read_lineage(Path(file)).stages if file else []
        if directory.name in (HF_MODEL_DIR, LORA_ADAPTER_DIR) and (directory.parent.parent / STATE_FILE).is_file():
            state = read_state(directory.parent.parent)
            run, role = directory.parents[2], directory.parent.name
            return build_lineage(state["history"], state["progress"]["step"], run, role).stages
        homes = (directory, directory.parent) if directory.name == LORA_ADAPTER_DIR else (directory,)
        return next((read_lineage(home / LINEAGE_FILE).stages for home in homes if (home / LINEAGE_FILE).is_file()), [])
    except (InvalidLineage, CorruptCheckpoint, UserError, OSError, ValueError) as error:
        cause = sanitize_text(str(error).partition("\n")[0])
        logger.warning("The lineage of %s is left out of the model card: %s", location, cause)
        return []


def _name_reward(config: Config, inputs: Inputs, component: str, sources: Collection[str]) -> str:
    """Name one component of the reward. `sources` are the data sources, or the agents, of the rows that it scores."""
    saved = settings.as_dict(config)
    if component == "model":
        location = str(saved["reward.reward_model.model_path"])
        cached = name_cached_repository(location)
        is_local = Path(str(config.reward.reward_model.model_path)).expanduser().exists()
        return f"the reward model {cached.name if cached else name_file(location) if is_local else location}"
    if component == "judge":
        return (
            f"the judge {name_file(str(saved['reward.judge.model'] or ''))}"  # A server may name a model by its path.
        )
    if component == "agent":
        return f"the score from {', '.join(sorted(map(name_file, sources)))}"
    if inputs.rewards.digest is not None or config.reward.custom_reward_function.path:
        return " + ".join(f"the function {function.name}" for function in inputs.rewards.rule.functions)
    return f"the built-in scorer for {', '.join(sorted(sources)[:8])}"
