"""What a language model says of each response token of a micro-batch, on any backend."""

import torch
from torch import Tensor

from verl_like.batch import Batch
from verl_like.models.lm_head.chunked import LogitTransform, Projection, chunked_head, plain_head
from verl_like.models.lm_head.divergence import TeacherHead, divergence
from verl_like.platforms import Platform

LANGUAGE_OUTPUTS = ("log_probs", "entropy", "top_log_probs")
WANTS_HIDDEN = "wants_hidden"
"""A column. A micro-batch that has it gets the output `hidden` too, which a student reads as `teacher_hidden`."""


class LanguageHead:
    def __init__(
        self,
        batch: Batch,
        words: Projection,
        transform: LogitTransform,
        platform: Platform,
        teacher: TeacherHead | None,
    ) -> None:
        self._batch, self._words, self._transform, self._teacher = batch, words, transform, teacher
        self._chunk, self._kernels = platform.head_chunk, platform.kernels
        device, temperatures = words.weight.device, batch.get("temperature", torch.ones_like(batch.lengths))
        self._targets = batch["response_ids"].to(device).clamp(min=0)
        self._temperatures = batch.spread(temperatures).to(device, torch.float)

    def __call__(self, hidden: Tensor, tokens: Tensor) -> dict[str, Tensor]:
        """From the states that come before these of the batch's response tokens."""
        targets, temperatures = self._targets[tokens], self._temperatures[tokens]
        outputs = chunked_head(hidden, self._words, self._transform, targets, temperatures, self._chunk, self._kernels)
        return self._completed(outputs, hidden, tokens)

    def of_logits(self, logits: Tensor, hidden: Tensor) -> dict[str, Tensor]:
        """For all of its tokens, where the model has run its own head."""
        outputs = plain_head(logits, self._targets, self._temperatures)
        return self._completed(outputs, hidden, torch.arange(len(hidden), device=hidden.device))

    def _completed(self, values: tuple[Tensor, ...], hidden: Tensor, tokens: Tensor) -> dict[str, Tensor]:
        # FSDP's hook on an output is lost if that is a view.
        outputs = {name: value.clone() for name, value in zip(LANGUAGE_OUTPUTS, values, strict=True)}
        if WANTS_HIDDEN in self._batch:
            outputs["hidden"] = hidden.detach()
        if self._teacher and "teacher_hidden" in self._batch:
            taught, heat = self._batch["teacher_hidden"].to(hidden.device)[tokens], self._temperatures[tokens]
            outputs["divergence"] = divergence(
                hidden.to(self._words.weight.dtype),
                self._words,
                self._transform,
                taught,
                self._teacher,
                heat,
                self._chunk,
            )
        return outputs
