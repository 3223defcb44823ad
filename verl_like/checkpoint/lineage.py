"""lineage.json: how an exported model was trained, from its base model on, and how to prompt it.

The file travels with the model, and the model card is rendered from it. One that is read may be a stranger's, so every
field has a type and a size limit.
"""

from pathlib import Path
from typing import Annotated, Literal, Self

from huggingface_hub.utils import validate_repo_id
from pydantic import BaseModel, Field, FiniteFloat, JsonValue, ValidationError, model_validator

LINEAGE_FILE = "lineage.json"
MAX_FILE_BYTES = 2**22
MAX_STAGES = 32
MAX_ENTRIES = 64  # In each list or table of a stage.
MAX_TEXT_CHARACTERS = 500

Text = Annotated[str, Field(max_length=MAX_TEXT_CHARACTERS)]
AutoClass = Literal[
    "AutoModelForCausalLM",
    "AutoModelForImageTextToText",
    "AutoModelForSequenceClassification",
    "AutoModelForTokenClassification",
]
PromptNote = Literal[
    "several_system_prompts", "earlier_turns", "withheld", "several_formats", "several_options", "own_prompts"
]
"""A way in which the prompts of training were not all as a `TrainingPrompt` shows."""


class InvalidLineage(Exception):
    """A lineage.json cannot be used. The message says why."""


class Artifact(BaseModel):
    """A model, an adapter or a dataset: a repository on the Hub, or else the last part of a local path."""

    name: Text
    is_on_hub: bool = False
    commit: Annotated[str, Field(pattern=r"^[0-9a-f]{7,64}$")] | None = None
    part: Text = ""  # Of a dataset on the Hub: its subset, split or file.

    @model_validator(mode="after")
    def _check_hub_name(self) -> Self:
        if self.is_on_hub:
            validate_repo_id(self.name)
        return self


class Stage(BaseModel):
    """One run's training of one role, up to the step whose weights were exported or trained further."""

    role: Text
    start: Artifact | None  # The model that it began from. Early checkpoints record only the actor's.
    initial_adapter: Artifact | None = None
    merges_initial_adapter: bool = False  # Into the model before training. Otherwise that adapter was trained further.
    algorithms: list[tuple[Text, int]] = Field(min_length=1, max_length=MAX_ENTRIES)  # Each with its first step.
    steps: int = Field(ge=0, lt=2**63)
    data: list[Artifact] = Field(max_length=MAX_ENTRIES)
    reward: Text = ""
    settings: dict[Text, Text] = Field(max_length=MAX_ENTRIES)
    validation_data: list[Artifact] = Field(max_length=MAX_ENTRIES)
    scores: dict[Text, FiniteFloat] = Field(max_length=MAX_ENTRIES)  # Of the weights after `steps`.


class TrainingPrompt(BaseModel):
    """What the prompts of training have in common. The user's own text goes between `before` and `after`."""

    is_chat: bool  # Otherwise it is plain text, which no chat template wraps.
    leading_messages: list[dict[str, JsonValue]] = []
    before: str = ""  # It and `after` have an IMAGE_TAG for each image.
    after: str = ""
    trailing_messages: list[dict[str, JsonValue]] = []
    takes_text: bool = True  # False if the rows differ only in their images.
    has_images: bool = False
    has_content_parts: bool = False  # The chat template reads a message's content only as a list of parts.
    tools: list[dict[str, JsonValue]] = []
    template_kwargs: dict[str, JsonValue] = {}
    processor_kwargs: dict[str, JsonValue] = {}
    start_ids: list[int] | None = None  # Those before plain text, if the tokenizer would add others by itself.
    max_new_tokens: int
    stop: list[str] = []
    notes: list[PromptNote] = []


class Loader(BaseModel):
    """How Transformers loads the model, or the base of its adapter."""

    auto_class: AutoClass = "AutoModelForCausalLM"
    needs_remote_code: bool = False
    has_own_head_class: bool = False  # Transformers has no class for this head, so only a full export has one.
    has_repetition_penalty: bool = False  # In its generation config. Training applied none.
    base_config: dict[str, JsonValue] = {}  # What training changed in the config of the model that it began from.


class Lineage(BaseModel):
    """The content of lineage.json. The last stage is the model's own."""

    format_version: Literal[1] = 1
    name: Text
    stages: list[Stage] = Field(min_length=1, max_length=MAX_STAGES)
    prompt: TrainingPrompt | None = None  # Of the last stage. Early checkpoints do not record it.
    loader: Loader = Loader()
    base_checksum: int | None = None  # Of the local weights on which the adapter was trained, if the export has one.
    files: list[str] = []  # All that the export wrote, so that a user's own files beside them are never published.

    @property
    def adapter_base(self) -> Artifact | None:
        """The model to which the last stage's adapter applies, if it trained one."""
        stage = self.stages[-1]
        if stage.merges_initial_adapter and stage.initial_adapter:
            return Artifact(name=f"{stage.initial_adapter.name.rpartition('/')[2]:.400}-merged")
        return stage.start

    @property
    def hub_ancestor(self) -> Artifact | None:
        """The last model on the Hub from which this one descends."""
        return next((stage.start for stage in reversed(self.stages) if stage.start and stage.start.is_on_hub), None)


def read_lineage(file: Path) -> Lineage:
    """Read and check a lineage.json. Raises InvalidLineage."""
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidLineage(f"it cannot be read ({error.strerror})") from None
    if len(content) > MAX_FILE_BYTES:
        raise InvalidLineage(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
    try:
        return Lineage.model_validate_json(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InvalidLineage("it is not UTF-8") from None
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise InvalidLineage(f"{field!r:.100}: {first['msg']:.200}" if field else f"{first['msg']:.200}") from None


def write_lineage(model_dir: Path, lineage: Lineage) -> None:
    """Write the lineage.json of a model directory."""
    (model_dir / LINEAGE_FILE).write_text(lineage.model_dump_json(indent=1) + "\n", encoding="utf-8")
