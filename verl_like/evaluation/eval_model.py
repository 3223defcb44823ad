"""A model to evaluate: local weights or a hosted endpoint, with its label and what its responses must fit."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from verl_like.chat.constraints import Constraint, read_constraint
from verl_like.checkpoint.model_names import ResolvedModel, find_adapter_base, resolve_adapter, resolve_model
from verl_like.config import Config
from verl_like.config.files.run_config import BEST_MODEL_DIR
from verl_like.config.sections.endpoint import HostedModelConfig
from verl_like.roles.specs import model_source


@dataclass(frozen=True, kw_only=True)
class EvalModel:
    """A model to sample from."""

    name: str  # The label of its results and of its file of samples.
    key: str  # The config key that names it, for errors.
    path: str  # What `from_pretrained` loads, or the model's name at its endpoint.
    revision: str | None = None  # Of `path`, on the Hub.
    merged_adapter: str | None = None  # A LoRA adapter that was given as the model. `path` is then its base.
    merged_adapter_revision: str | None = None
    adapter: str | None = None  # That of `model.lora_adapter_path`, which is applied to all of the above.
    endpoint: HostedModelConfig | None = None
    constraint: Constraint | None = None
    is_configured: bool = False  # Whether it is the model that `model.*` describes, and not one that `eval.*` names.
    is_pending: bool = False  # Whether a run has yet to write it.

    @classmethod
    def from_config(cls, config: Config, unfinished_run: Path | None = None) -> Self:
        """Resolve `eval.checkpoint`, or else `model.path` with its adapter."""
        constraint, adapter = read_eval_constraint(config), config.model.lora_adapter_path
        if config.eval.checkpoint:
            return cls.from_name(config.eval.checkpoint, "eval.checkpoint", constraint, unfinished_run)
        adapter = adapter and resolve_adapter(adapter, "model.lora_adapter_path")
        if adapter and not config.model.path:
            named = find_adapter_base(adapter, "model.lora_adapter_path")
            path, revision = named.path, config.model.revision or named.revision
        else:
            path, revision = model_source(config).path, config.model.revision
        base = cls._from_resolved(resolve_model(path, "model.path", revision=revision), "model.path", constraint)
        name = f"{base.name}+{Path(adapter).name}" if adapter else base.name
        return replace(base, name=name, adapter=adapter, is_configured=True)

    @classmethod
    def from_name(cls, name: str, key: str, constraint: Constraint | None, unfinished_run: Path | None = None) -> Self:
        """Resolve the value of the config's `key`: a name on the Hub, a folder, a run, a checkpoint or an adapter."""
        path = Path(name).expanduser().absolute()
        if unfinished_run and _is_written_by(unfinished_run, path):
            return cls(name=path.name, key=key, path=str(path), constraint=constraint, is_pending=True)
        return cls._from_resolved(resolve_model(name, key), key, constraint)

    @classmethod
    def _from_resolved(cls, found: ResolvedModel, key: str, constraint: Constraint | None) -> Self:
        return cls(
            name=found.label,
            key=key,
            path=found.path,
            revision=found.revision,
            merged_adapter=found.adapter,
            merged_adapter_revision=found.adapter_revision,
            constraint=constraint,
        )

    @property
    def parts(self) -> list[str]:
        """The model, and then each adapter that is applied to it. The last is the one that the user named."""
        return [part for part in (self.path, self.merged_adapter, self.adapter) if part]

    def has_weights_of(self, other: "EvalModel") -> bool:
        """Whether both are the same local or Hub model, whatever their labels and constraints."""
        own, others = ([Path(part).resolve() for part in each.parts] for each in (self, other))
        return own == others and not (self.endpoint or other.endpoint)


def _is_written_by(run: Path, path: Path) -> bool:
    """Whether a path is the run, or a place in it where training puts a model."""
    parts = path.relative_to(run).parts if path.is_relative_to(run) else None
    return parts is not None and (not parts or parts[0].startswith((BEST_MODEL_DIR, "final_", "global_step_")))


def read_eval_constraint(config: Config) -> Constraint | None:
    """Read and compile `eval.json_schema`, `eval.regex` or `eval.choice`."""
    return read_constraint(config.eval.json_schema, config.eval.regex, config.eval.choice, "eval")
