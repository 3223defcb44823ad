"""A causal LM with a linear layer, `score`, in the place of its LM head: a critic or a reward model.

This file is copied into exports as their modelling code, so it imports only torch and Transformers.
"""

from functools import cache
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn
from transformers.utils import ModelOutput

TOKEN_CLASSIFICATION, SEQUENCE_CLASSIFICATION = "TokenClassification", "SequenceClassification"


def get_backbone(model: Any) -> Any:
    """Return the model without its head. In Llama 4, `base_model` is the whole model."""
    if model.base_model is not model or model.get_output_embeddings() is None:
        return model.base_model
    if (decoder := model.get_decoder()) is not model:
        return get_backbone(decoder)
    return next((child for child in model.children() if isinstance(child, transformers.PreTrainedModel)), model)


class ScoreHead:
    """A mixin for a causal LM's class. Its weights and logits are those of Transformers' own classification classes."""

    task: ClassVar[str]

    def __init__(self: Any, config: Any) -> None:
        super().__init__(config)  # type: ignore[call-arg]
        hidden_size = self.get_output_embeddings().in_features
        self.set_output_embeddings(nn.Identity())
        self.score = nn.Linear(hidden_size, config.num_labels, bias=self.task == TOKEN_CLASSIFICATION)
        names, tied = self.state_dict().keys(), self.all_tied_weights_keys
        self.all_tied_weights_keys = {name: tied[name] for name in tied if name in names}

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
def with_score_head(lm_class: Any, task: str) -> Any:
    """Return the subclass of a causal LM's class that has a `ScoreHead` for this task."""
    # By a class's name and origin, Transformers decides how to convert its weights and initialize its buffers.
    origin = {"__module__": lm_class.__module__, "is_custom_code": lm_class.is_custom_code}
    return type(lm_class.__name__, (ScoreHead, lm_class), {"task": task, "_tied_weights_keys": None, **origin})
