"""A critic and a reward model for any causal LM, also where Transformers has no classification class for its family."""

from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn
from transformers.utils import ModelOutput

from verl_like.compat.transformers import forget_removed_tied_weights

TOKEN_CLASSIFICATION, SEQUENCE_CLASSIFICATION = "TokenClassification", "SequenceClassification"
_EXPORTED_MODULE = "modeling_score_head"
_EXPORTED_SOURCE = '''"""{architecture}, built as Transformers builds that class for other families."""

from transformers.modeling_layers import GenericFor{task}
from {base.__module__} import {base.__name__}


class {architecture}(GenericFor{task}, {base.__name__}):
    base_model_prefix = "{prefix}"
'''


def get_backbone(model: Any) -> Any:
    """Return the model without its head. In Llama 4, `base_model` is the whole model."""
    if model.base_model is not model:
        return model.base_model
    decoder = model.get_decoder()
    return decoder if decoder is model else get_backbone(decoder) if decoder.can_generate() else decoder


class ScoreHead:
    """A mixin for a causal LM's class that puts a linear layer, `score`, in the place of its LM head.

    The weights have the names, and the logits the meaning, that Transformers' own classification classes give them.
    """

    task: ClassVar[str]

    def __init__(self: Any, config: Any) -> None:
        super().__init__(config)  # type: ignore[call-arg]
        hidden_size = self.get_output_embeddings().in_features
        self.set_output_embeddings(nn.Identity())
        forget_removed_tied_weights(self)
        self.score = nn.Linear(hidden_size, config.num_labels, bias=self.task == TOKEN_CLASSIFICATION)

    @classmethod
    def can_generate(cls) -> bool:
        return False

    def forward(self: Any, input_ids: Tensor, **inputs: Any) -> ModelOutput:
        """Return logits of `[batch_size, length, num_labels]`, or of each sequence's last token that is not padding."""
        logits = self.score(get_backbone(self)(input_ids=input_ids, **inputs).last_hidden_state)
        if self.task == SEQUENCE_CLASSIFICATION:
            pad_token_id = self.config.get_text_config().pad_token_id
            columns = torch.arange(input_ids.shape[1], device=input_ids.device).expand_as(input_ids)
            last = (columns if pad_token_id is None else columns * (input_ids != pad_token_id)).argmax(1)
            logits = logits[torch.arange(len(logits), device=logits.device), last]
        return ModelOutput(logits=logits)


@cache
def with_score_head(lm_class: type, task: str) -> Any:
    """Return the subclass of a causal LM's class that has a `ScoreHead` for this task."""
    # Transformers finds a model's weight conversions by its class's name, and its source by the class's module.
    attributes = {"task": task, "_tied_weights_keys": None, "__module__": lm_class.__module__}
    return type(lm_class.__name__, (ScoreHead, lm_class), attributes)


def has_own_class(config: Any, task: str) -> bool:
    """Return whether Transformers, or code that came with the model, has a class for this config and task."""
    auto_class = getattr(transformers, f"AutoModelFor{task}")
    if remote_class := getattr(config, "auto_map", {}).get(auto_class.__name__):
        if not remote_class.startswith(f"{_EXPORTED_MODULE}."):
            return True
    mapping = "TOKEN" if task == TOKEN_CLASSIFICATION else "SEQUENCE"
    return type(config) in getattr(transformers, f"MODEL_FOR_{mapping}_CLASSIFICATION_MAPPING")


def get_architecture(model: Any) -> str:
    """Return the class name for an export's `config.architectures`."""
    name = type(model).__name__.removeprefix("FSDP")
    return f"{name.partition('For')[0]}For{model.task}" if isinstance(model, ScoreHead) else name


def save_score_head_code(model: Any, config: Any, directory: Path) -> None:
    """Write a class with which `AutoModelFor...Classification` loads an export, given `trust_remote_code=True`.

    Nothing is written where Transformers needs no such class, or `AutoModel` could not build the backbone for it.
    """
    if not isinstance(model, ScoreHead) or has_own_class(config, model.task):
        return
    prefixes = [name for name, child in model.named_children() if child is get_backbone(model)]
    base = next(each for each in type(model).__mro__ if each.__name__.endswith("PreTrainedModel"))
    if prefixes and base.__module__.startswith("transformers.models."):
        architecture = get_architecture(model)
        source = _EXPORTED_SOURCE.format(architecture=architecture, task=model.task, base=base, prefix=prefixes[0])
        (directory / f"{_EXPORTED_MODULE}.py").write_text(source)
        config.auto_map = {f"AutoModelFor{model.task}": f"{_EXPORTED_MODULE}.{architecture}"}
