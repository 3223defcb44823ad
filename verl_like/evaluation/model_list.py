"""The models of one table: `eval.models`, `eval.checkpoint` and `eval.against`, resolved and labelled."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pydantic

from verl_like.chat.constraints import Constraint, read_constraint
from verl_like.config import Config
from verl_like.config.checks import check_endpoint
from verl_like.config.files.documents import StrictModel, describe_validation_error, validate_document
from verl_like.config.keys import iter_keys
from verl_like.config.sections.endpoint import HostedModelConfig
from verl_like.errors import ConfigError, did_you_mean
from verl_like.evaluation.eval_model import EvalModel, read_eval_constraint
from verl_like.training.engine import HF_MODEL_DIR, LORA_ADAPTER_DIR

_MAX_LABEL_LENGTH = 100
_CONSTRAINT_KEYS = frozenset({"json_schema", "regex", "choice"})


class _Entry(StrictModel):
    """An entry of `eval.models`, but for the keys of an endpoint."""

    path: str | None = None
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None


@dataclass(frozen=True)
class ModelList:
    """The rows of a table in order, each with its own label. The baseline, if there is one, is among them."""

    models: list[EvalModel]
    baseline: EvalModel | None

    @property
    def baseline_first(self) -> list[EvalModel]:
        """The order of scoring, in which each model's record is complete as soon as the model is done."""
        return sorted(self.models, key=lambda model: model is not self.baseline)


def list_models(config: Config, unfinished_run: Path | None = None) -> ModelList:
    """Resolve the table's rows. Under `eval.watch` the run's checkpoints are not among them.

    `eval.checkpoint` is the last row, unless `eval.models` has that model or one inside that directory.
    """
    settings, entries = config.eval, config.eval.models or {}
    read = partial(_read_entry, constraint=read_eval_constraint(config), unfinished_run=unfinished_run)
    if isinstance(entries, dict):
        listed = [_set_label(read(entry, f"eval.models.{label}"), str(label)) for label, entry in entries.items()]
    else:
        entries = entries if isinstance(entries, list) else [entries]
        listed = [read(entry, f"eval.models[{index}]") for index, entry in enumerate(entries)]
    models, num_labelled = list(listed), len(listed) if isinstance(entries, dict) else 0
    if not settings.watch and (settings.checkpoint or not listed):
        own = EvalModel.from_config(config, unfinished_run)
        if not any(_stands_for(model, own, str(settings.checkpoint)) for model in listed):
            models.append(own)
    models = _make_labels_unique(models, num_labelled)
    if not settings.against:
        return ModelList(models, None)

    rows = models if listed else []  # With no list, eval.against is always a second model.
    baseline = next((model for model in rows if model.name == settings.against), None)
    if baseline is None:
        _check_is_no_mistyped_label(settings.against, [model.name for model in rows])
        named = read(settings.against, "eval.against")
        same = (model for model in rows if model.has_weights_of(named) and model.constraint == named.constraint)
        if (baseline := next(same, None)) is None:
            *models, baseline = _make_labels_unique([*models, named], num_labelled)
            models.insert(0, baseline)
    if len(models) == 1 and not settings.watch:
        raise ConfigError(f"eval.against={settings.against} is the only model. Add another to eval.models.")
    return ModelList(models, baseline)


def _set_label(model: EvalModel, label: str) -> EvalModel:
    if not (label.isprintable() and 0 < len(label) <= _MAX_LABEL_LENGTH):
        raise ConfigError(f"{model.key!r:.140}: a label has 1 to {_MAX_LABEL_LENGTH} printable characters.")
    return replace(model, name=label)


def _read_entry(value: Any, key: str, *, constraint: Constraint | None, unfinished_run: Path | None) -> EvalModel:
    """Read one entry. A constraint of its own, even null, replaces `constraint`."""
    fields = value if isinstance(value, dict) else {"path": value}
    endpoint_keys = vars(HostedModelConfig())
    known = [*_Entry.model_fields, *endpoint_keys]
    if unknown := [str(name) for name in fields if name not in known]:
        raise ConfigError(
            f"Unknown key {key}.{unknown[0]}.{did_you_mean(unknown[0], known)} A label has no dot, and an entry takes "
            f"{', '.join(known)}."
        )
    of_endpoint = {name: entry for name, entry in fields.items() if name in endpoint_keys}
    entry = validate_document({name: fields[name] for name in fields.keys() - endpoint_keys}, key, _Entry)
    if _CONSTRAINT_KEYS & fields.keys():
        constraint = read_constraint(entry.json_schema, entry.regex, entry.choice, key)
    if entry.path and not of_endpoint:
        return EvalModel.from_name(entry.path, key, constraint, unfinished_run)
    if entry.path or not (of_endpoint.get("url") and of_endpoint.get("model")):
        raise ConfigError(f"{key} needs either a path, as in +{key}.path=MODEL, or an endpoint's url and model.")
    endpoint = _read_endpoint(of_endpoint, key)
    name = str(endpoint.model)
    return EvalModel(name=name.rpartition("/")[2], key=key, path=name, endpoint=endpoint, constraint=constraint)


def _read_endpoint(fields: dict[str, Any], key: str) -> HostedModelConfig:
    try:
        endpoint = pydantic.TypeAdapter(HostedModelConfig).validate_python(fields)
    except pydantic.ValidationError as error:
        raise ConfigError(f"{key}.{describe_validation_error(error)}.") from None
    for name, value, spec in iter_keys(endpoint, f"{key}."):
        spec.check(name, value)
    check_endpoint(key, endpoint.url, endpoint.api_key_env or "NO_KEY")
    return endpoint


def _stands_for(model: EvalModel, checkpoint: EvalModel, directory: str) -> bool:
    """Whether a listed model is `eval.checkpoint`'s, or lies inside the directory that this key names."""
    path = Path(model.parts[-1])
    is_inside = path.resolve().is_relative_to(Path(directory).expanduser().resolve())
    return (is_inside and path.is_absolute()) or model.has_weights_of(checkpoint)


def _check_is_no_mistyped_label(name: str, labels: list[str]) -> None:
    """Refuse an `eval.against` that is a bare word, and neither a label nor a folder."""
    if labels and "/" not in name and not Path(name).expanduser().exists():
        raise ConfigError(
            f"eval.against={name} is no label of the table, which has {', '.join(labels)}.{did_you_mean(name, labels)} "
            "Give one of those, a folder, or OWNER/NAME on the Hub."
        )


def _make_labels_unique(models: list[EvalModel], num_labelled: int) -> list[EvalModel]:
    """Tell equal labels apart by the folder above, as in `sft/best_model`, or else by a number.

    The first `num_labelled` models have the user's own labels, and keep them.
    """
    counts = Counter(model.name for model in models)
    unique = models[:num_labelled]
    for model in models[num_labelled:]:
        label = model.name
        if counts[label] > 1:
            path = Path(model.parts[-1])
            is_in_checkpoint = path.name in (HF_MODEL_DIR, LORA_ADAPTER_DIR) and label == path.parent.parent.name
            above = path.parents[2] if is_in_checkpoint else path.parent
            label = f"{above.name}/{label}".removeprefix("/")
        numbered = (label, *(f"{label}_{number}" for number in range(2, len(models) + 2)))
        unique.append(replace(model, name=next(each for each in numbered if all(each != old.name for old in unique))))
    return unique
