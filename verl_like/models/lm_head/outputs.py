"""A language model's per-token outputs for a micro-batch, shared by the FSDP and Megatron backends."""

import torch
from torch import Tensor

from verl_like.batch import Batch
from verl_like.batch.references import TEACHER_HIDDEN, join_tensor
from verl_like.models.lm_head.chunked import LMHeadShard, LogitTransform, chunked_lm_head, log_probs_from_logits
from verl_like.models.lm_head.divergence import TeacherHead, compute_divergence
from verl_like.platforms import Platform
from verl_like.platforms.transfer import upload

LM_OUTPUTS = ("log_probs", "entropy", "top_log_probs")


class LMHead:
    """The LM head, bound to one micro-batch's targets and temperatures. It is a `HeadFunction`.

    It returns `LM_OUTPUTS`, and also `divergence` if there is a teacher and the batch has `teacher_hidden`. With
    `return_hidden`, it also returns its own input as `hidden`.
    """

    def __init__(
        self,
        batch: Batch,
        shard: LMHeadShard,
        transform: LogitTransform,
        *,
        platform: Platform,
        teacher: TeacherHead | None,
        return_hidden: bool,
    ) -> None:
        self._batch = batch
        self._shard = shard
        self._transform = transform
        self._teacher = teacher
        self._return_hidden = return_hidden
        self._chunk_numel = platform.lm_head_chunk_numel
        self._kernels = platform.kernels
        targets = batch["response_ids"].clamp(min=0)  # Image tokens have negative ids.
        temperatures = batch.spread(batch.get("temperature", torch.ones_like(batch.lengths)).float())
        self._targets, self._temperatures = upload([targets, temperatures], shard.weight.device)

    def __call__(self, hidden: Tensor, tokens: Tensor) -> dict[str, Tensor]:
        """Compute the outputs of the response tokens at indices `tokens`, from the hidden states that predict them."""
        values = chunked_lm_head(
            hidden,
            self._shard,
            self._transform,
            targets=self._targets[tokens],
            temperatures=self._temperatures[tokens],
            chunk_numel=self._chunk_numel,
            kernels=self._kernels,
        )
        return self._build_outputs(values, hidden, tokens)

    def outputs_from_logits(self, logits: Tensor, hidden: Tensor) -> dict[str, Tensor]:
        """Compute every response token's outputs from the model's own logits, `[num_response_tokens, vocab_size]`."""
        values = log_probs_from_logits(logits, self._targets, self._temperatures)
        return self._build_outputs(values, hidden, torch.arange(len(hidden), device=hidden.device))

    def _build_outputs(self, values: tuple[Tensor, ...], hidden: Tensor, tokens: Tensor) -> dict[str, Tensor]:
        # Cloned, because FSDP's hook on an output is lost if the output is a view.
        outputs = {name: value.clone() for name, value in zip(LM_OUTPUTS, values, strict=True)}
        if self._return_hidden:
            outputs["hidden"] = hidden.detach()
        if self._teacher and TEACHER_HIDDEN in self._batch:
            column = self._batch[TEACHER_HIDDEN]
            teacher_hidden = column if isinstance(column, Tensor) else join_tensor(column)
            outputs["divergence"] = compute_divergence(
                hidden.to(self._shard.weight.dtype),
                self._shard,
                self._transform,
                teacher_hidden=upload([teacher_hidden], hidden.device)[0][tokens],
                teacher=self._teacher,
                temperatures=self._temperatures[tokens],
                chunk_numel=self._chunk_numel,
            )
        return outputs
