"""The model card (README.md) of an exported model, rendered from its lineage. It is meant to be published."""

import re
from collections.abc import Mapping
from typing import Any

from huggingface_hub import EvalResult, ModelCardData

from verl_like.checkpoint.card_snippets import can_generate, is_local_base, render_python, render_request
from verl_like.checkpoint.lineage import LINEAGE_FILE, Artifact, AutoClass, Lineage, PromptNote, Stage
from verl_like.checkpoint.stages import format_timeline, format_value

CARD_FILE = "README.md"

_PIPELINE_TAGS: dict[AutoClass, str] = {
    "AutoModelForCausalLM": "text-generation",
    "AutoModelForImageTextToText": "image-text-to-text",
    "AutoModelForSequenceClassification": "text-classification",
    "AutoModelForTokenClassification": "token-classification",
}
_NOTES: dict[PromptNote, str] = {
    "several_system_prompts": "The training rows had several system prompts, so none is shown. Add the one for your "
    "task.",
    "earlier_turns": "The training rows had other turns of their own, which are not shown.",
    "withheld": "The training prompts had more in common than is shown, which may be private. Add it to the prompt.",
    "several_formats": "Some training rows had another form than this.",
    "several_options": "The training rows had several sets of tools or of template arguments, which are not shown.",
    "own_prompts": "A custom dataflow or agent trained the model, and may have given it other prompts.",
}


def render_model_card(lineage: Lineage, adapter_config: dict[str, Any] | None) -> str:
    """Return the Markdown of a model card, with the YAML header that the Hub reads.

    `adapter_config` is given for the export of an adapter without its model.
    """
    paragraphs = [
        f"---\n{_build_metadata(lineage, bool(adapter_config)).to_yaml()}\n---",
        f"# {_format_code(lineage.name)}",
        _summarize(lineage, bool(adapter_config)),
        "## Use",
        *_describe_use(lineage, adapter_config),
        "## Training",
        f"Each stage's scores are those of its own last weights. `{LINEAGE_FILE}` has all this for programs.",
    ]
    for number, stage in enumerate(lineage.stages, 1):
        paragraphs += _describe_stage(number, stage)
    return "\n\n".join(paragraphs) + "\n"


def _build_metadata(lineage: Lineage, is_adapter: bool) -> ModelCardData:
    """Fill in the Hub's own fields. The licence is not among them, since no run knows it."""
    last, ancestor, task = lineage.stages[-1], lineage.hub_ancestor, _PIPELINE_TAGS[lineage.loader.auto_class]
    relation = "adapter" if is_adapter and ancestor == lineage.adapter_base else "finetune"
    algorithms = [_to_one_line(name) for stage in lineage.stages for name, _ in stage.algorithms]
    datasets = [each.name for stage in lineage.stages for each in stage.data if each.is_on_hub]
    # One set of scores may be of several datasets, so only a single one is named by its id and commit.
    held_out = last.validation_data[0] if len(last.validation_data) == 1 else Artifact(name="held-out")
    results = [
        EvalResult(
            task_type=task,
            dataset_type=held_out.name if held_out.is_on_hub else "custom",
            dataset_name=_to_one_line(", ".join(f"{each.name} {each.part}".strip() for each in last.validation_data))
            or held_out.name,
            dataset_revision=held_out.commit,
            metric_type=_to_one_line(name),
            metric_value=value,
        )
        for name, value in last.scores.items()
    ]
    return ModelCardData(
        base_model=ancestor.name if ancestor else None,
        base_model_relation=relation if ancestor else None,
        datasets=list(dict.fromkeys(datasets)) or None,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag=task,
        tags=["verl-like", *algorithms, *(["lora"] if is_adapter else [])],
        model_name=_to_one_line(lineage.name) if results else None,
        eval_results=results or None,
    )


def _summarize(lineage: Lineage, is_adapter: bool) -> str:
    start = lineage.stages[0].start
    base = _format_artifact(start) if start else "a model"
    trainings = ", then ".join(
        f"{'trained for' if stage.role == 'actor' else f'as the {_format_code(stage.role)} after'} "
        f"{stage.steps} steps of {_format_code(format_timeline(stage.algorithms))}"
        for stage in lineage.stages
    )
    subject = base if start else "A model"
    if is_adapter:
        subject = f"A LoRA adapter {'for' if len(lineage.stages) == 1 else 'that descends from'} {base}"
    return f"{subject}, {trainings} with verl-like."


def _describe_use(lineage: Lineage, adapter_config: dict[str, Any] | None) -> list[str]:
    prompt, loader = lineage.prompt, lineage.loader
    if adapter_config and loader.has_own_head_class:
        return ["Transformers has no class for the base model with this head. Use the merged export, which brings one."]
    paragraphs = []
    if not prompt:
        paragraphs.append("The training prompt is not recorded. The model works best when it is prompted as it was.")
    elif can_generate(loader):
        paragraphs.append("This is the prompt of training. With another, the model may answer far worse.")
    else:
        paragraphs.append("This model scores a response, and generates no text. This is the form that it trained on.")
    if prompt and prompt.notes:
        paragraphs.append("\n".join(f"- {_NOTES[note]}" for note in prompt.notes))
    lacks_base = adapter_config is not None and is_local_base(adapter_config)
    if lacks_base:
        paragraphs.append(_describe_local_base(lineage))
    paragraphs.append(f"```python\n{render_python(lineage, adapter_config)}\n```")
    if prompt and can_generate(loader) and not (prompt.has_images or lacks_base):  # The server reads no images.
        trust = " It needs `model.trust_remote_code=true`." if loader.needs_remote_code else ""
        paragraphs.append(f"A server adds nothing to a request, so send it the same prompt, from another shell.{trust}")
        paragraphs.append(f"```bash\n{render_request(prompt)}\n```")
    return paragraphs


def _describe_local_base(lineage: Lineage) -> str:
    stage = lineage.stages[-1]
    base = _format_artifact(stage.start) if stage.start else "the model that it was trained on"
    if stage.merges_initial_adapter and stage.initial_adapter:
        base += f" with the adapter {_format_artifact(stage.initial_adapter)} merged into it"
    elif len(lineage.stages) > 1 and not stage.initial_adapter:
        base += f", which is the result of stage {len(lineage.stages) - 1}"
    return (
        f"The adapter applies only to {base}, and the run did not get that from the Hub. Set `base_path` to its "
        "folder. For tools that load the base themselves, set `base_model_name_or_path` in `adapter_config.json` too."
    )


def _describe_stage(number: int, stage: Stage) -> list[str]:
    facts = {
        "Began from": stage.start and _format_artifact(stage.start),
        "With the adapter": stage.initial_adapter and _format_artifact(stage.initial_adapter),
        "Role": stage.role != "actor" and _format_code(stage.role),
        "Steps": str(stage.steps),
        "Data": ", ".join(map(_format_artifact, stage.data)),
        "Reward": _format_code(stage.reward),
        "Validation data": ", ".join(map(_format_artifact, stage.validation_data)),
    }
    return [
        f"### Stage {number}: {_format_code(format_timeline(stage.algorithms))}",
        "\n".join(f"- {name}: {text}" for name, text in facts.items() if text),
        *([_format_table(f"Held out, at step {stage.steps}", stage.scores)] if stage.scores else []),
        _format_table("Setting", stage.settings),
    ]


def _format_artifact(artifact: Artifact) -> str:
    text = _format_code(artifact.name)
    if artifact.part:
        text += f" ({_format_code(artifact.part)})"
    return f"{text} at commit {_format_code(artifact.commit)}" if artifact.commit else text


def _format_table(title: str, rows: Mapping[str, Any]) -> str:
    lines = (f"| {_format_code(name)} | {_format_code(format_value(value))} |" for name, value in rows.items())
    return "\n".join([f"| {title} | Value |", "|---|---|", *lines])


def _format_code(text: str) -> str:
    """Return a Markdown code span, so that text from data and settings cannot become markup."""
    line = _to_one_line(text)
    return f"`{line}`" if line else ""


def _to_one_line(text: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return re.sub(r"[`|\s]+", " ", printable).strip()
