"""Full-vocabulary distillation: the generalized Jensen-Shannon divergence (JSD) to a teacher, in chunks of tokens."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from verl_like.models.lm_head.chunked import LMHeadShard, LogitTransform
from verl_like.parallel.collectives import all_gather

_MIN_CHUNK_TOKENS = 128  # With fewer, the matmuls would be bound by reading the weights.


@dataclass(frozen=True)
class TopK:
    """A forward KL that sums only over the teacher's `k` likeliest tokens, as verl's `forward_kl_topk` does."""

    k: int
    min_log_prob: float | None = None  # Both models' log-probs are clamped to at least this.


@dataclass(frozen=True)
class TeacherHead:
    """A copy of the teacher's LM head, held by the student.

    With it the teacher sends only its last hidden states, which are a fraction of the size of its logits.
    """

    lm_head: LMHeadShard  # The whole vocabulary.
    transform: LogitTransform
    beta: float  # 0 is KL(teacher || student), and 1 is KL(student || teacher).
    top_k: TopK | None = None  # Only with `beta` 0.

    @classmethod
    def from_weights(
        cls, weights: Iterable[tuple[str, Tensor]], skeleton: Any, dtype: torch.dtype, beta: float, top_k: TopK | None
    ) -> Self:
        """Copy the LM head out of a stream of the teacher's weights, where a tied head has the embedding's name."""
        head_parameters = dict(skeleton.get_output_embeddings().named_parameters(recurse=False))
        local_names = {
            name: local_name
            for name, parameter in skeleton.named_parameters()
            for local_name, head_parameter in head_parameters.items()
            if parameter is head_parameter
        }
        copies = {local_names[name]: tensor.to(dtype, copy=True) for name, tensor in weights if name in local_names}
        lm_head = LMHeadShard(copies["weight"], copies.get("bias"))
        return cls(lm_head, LogitTransform.from_config(skeleton.config), beta, top_k)


def compute_divergence(
    hidden: Tensor,
    shard: LMHeadShard,
    transform: LogitTransform,
    *,
    teacher_hidden: Tensor,
    teacher: TeacherHead,
    temperatures: Tensor,
    chunk_numel: int,
) -> Tensor:
    """Return each token's JSD, `[num_tokens]`, from both models' hidden states, `[num_tokens, their hidden_size]`.

    Models pad the same vocabulary to different sizes, so rows that only one of the two heads has are left out.
    """
    teacher_vocab_size = len(teacher.lm_head.weight)
    num_rows = max(min(len(shard.weight), teacher_vocab_size - shard.vocab_start), 0)

    def common_rows(head: LMHeadShard, start: int) -> tuple[Tensor, Tensor | None]:
        return head.weight[start:][:num_rows], None if head.bias is None else head.bias[start:][:num_rows]

    teacher_weight, teacher_bias = common_rows(teacher.lm_head, shard.vocab_start)
    inputs = _DivergenceInputs(
        student_transform=transform,
        teacher_transform=teacher.transform,
        teacher_hidden=teacher_hidden,
        teacher_weight=teacher_weight,
        teacher_bias=teacher_bias,
        beta=teacher.beta,
        top_k=teacher.top_k,
        temperatures=temperatures,
        # Not from the shard's size, since vocab-parallel ranks must make the same number of collective calls.
        chunk_tokens=max(chunk_numel // teacher_vocab_size, _MIN_CHUNK_TOKENS),
        group=shard.group,
    )
    divergence = _ChunkedDivergence.apply(hidden, *common_rows(shard, 0), inputs)
    return divergence.clamp_min(0) if teacher.top_k else divergence  # A sum over some tokens can be negative.


@dataclass(frozen=True, kw_only=True)
class _DivergenceInputs:
    """The inputs that get no gradient, and the steps that both passes share."""

    student_transform: LogitTransform
    teacher_transform: LogitTransform
    teacher_hidden: Tensor
    teacher_weight: Tensor
    teacher_bias: Tensor | None
    beta: float
    top_k: TopK | None
    temperatures: Tensor
    chunk_tokens: int
    group: Any

    def log_prob_chunks(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Iterator[tuple[slice, Any, Tensor, Tensor]]:
        """Yield each chunk of tokens, d(scaled logits) / d(raw logits), the student's log-probs and the teacher's."""
        for start in range(0, len(hidden), self.chunk_tokens):
            chunk = slice(start, start + self.chunk_tokens)
            temperature = self.temperatures[chunk, None]
            teacher_hidden = self.teacher_hidden[chunk].to(self.teacher_weight)
            student = self.student_transform(F.linear(hidden[chunk], weight, bias))
            teacher = self.teacher_transform(F.linear(teacher_hidden, self.teacher_weight, self.teacher_bias))
            derivative = self.student_transform.derivative(student) / temperature
            student = self._log_softmax_(student.div_(temperature))
            teacher = self._log_softmax_(teacher.div_(temperature))
            yield chunk, derivative, student, teacher

    def sum_over_vocab(self, terms: Tensor) -> Tensor:
        """Sum `[num_tokens, local_vocab_size]` over every rank's vocabulary shard, to `[num_tokens, 1]`."""
        total = terms.sum(1, keepdim=True)
        if self.group is not None:
            dist.all_reduce(total, group=self.group)
        return total

    def truncate(self, student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return both log-probs clamped, and the teacher's probabilities with 0 outside its top k."""
        assert self.top_k
        k, floor = self.top_k.k, self.top_k.min_log_prob
        values, indices = teacher.topk(min(k, teacher.shape[1]))
        is_kept = torch.ones_like(values, dtype=torch.bool)
        if self.group is not None:  # Of each rank's top k, keep those that are among the top k of all.
            candidates = torch.cat(all_gather(F.pad(values, (0, k - values.shape[1]), value=-math.inf), self.group), 1)
            chosen = torch.zeros_like(candidates, dtype=torch.bool).scatter_(1, candidates.topk(k).indices, True)
            is_kept = chosen[:, self.group.rank() * k :][:, : values.shape[1]]
        if floor is not None:
            student, teacher = student.clamp_min(floor), teacher.clamp_min(floor)
        probs = teacher.gather(1, indices).exp() * is_kept
        return student, teacher, torch.zeros_like(teacher).scatter_(1, indices, probs)

    def log_mixture(self, student: Tensor, teacher: Tensor) -> Tensor:
        """Return the log-probs of the mixture (1 - beta) * student + beta * teacher."""
        return torch.logaddexp(student + math.log1p(-self.beta), teacher + math.log(self.beta))

    def _log_softmax_(self, logits: Tensor) -> Tensor:
        """Take a vocab-parallel log-softmax in place."""
        lse = logits.logsumexp(1, keepdim=True)
        if self.group is not None:
            max_lse = lse.clone()
            dist.all_reduce(max_lse, dist.ReduceOp.MAX, self.group)
            lse = max_lse + self.sum_over_vocab((lse - max_lse).exp()).log()
        return logits.sub_(lse)


class _ChunkedDivergence(torch.autograd.Function):
    """The backward pass recomputes each chunk's log-probs, so only one chunk's are ever in memory."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, inputs: _DivergenceInputs) -> Tensor:
        beta = inputs.beta
        divergences = []
        for _, _, student, teacher in inputs.log_prob_chunks(hidden, weight, bias):
            if inputs.top_k:
                student, teacher, weights = inputs.truncate(student, teacher)
                terms = weights * (teacher - student)
            elif beta == 0:
                terms = teacher.exp() * (teacher - student)
            elif beta == 1:
                terms = student.exp() * (student - teacher)
            else:
                mixture = inputs.log_mixture(student, teacher)
                terms = beta * teacher.exp() * (teacher - mixture) + (1 - beta) * student.exp() * (student - mixture)
            divergences.append(inputs.sum_over_vocab(terms)[:, 0])
        ctx.save_for_backward(hidden, weight, bias)
        ctx.inputs = inputs
        return torch.cat(divergences)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias = ctx.saved_tensors
        inputs, beta = ctx.inputs, ctx.inputs.beta
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float) if ctx.needs_input_grad[1] else None
        bias_grad = torch.zeros_like(bias, dtype=torch.float) if bias is not None and ctx.needs_input_grad[2] else None
        for chunk, derivative, student, teacher in inputs.log_prob_chunks(hidden, weight, bias):
            if inputs.top_k:
                clamped, _, weights = inputs.truncate(student, teacher)
                weights *= clamped == student  # A clamped log-prob has no gradient.
                logits_grad = student.exp_() * inputs.sum_over_vocab(weights) - weights
            elif beta == 0:
                logits_grad = student.exp_() - teacher.exp_()
            else:
                if beta == 1:
                    probs_grad = student - teacher
                else:
                    probs_grad = (1 - beta) * (student - inputs.log_mixture(student, teacher))
                student.exp_()  # Now probabilities p. The softmax's backward is p * (g - sum(p * g)).
                logits_grad = student * (probs_grad - inputs.sum_over_vocab(student * probs_grad))
            logits_grad = logits_grad.mul_(derivative * grads[0][chunk, None]).to(weight.dtype)
            hidden_grad[chunk] = logits_grad @ weight
            if weight_grad is not None:
                weight_grad += logits_grad.T @ hidden[chunk]
            if bias_grad is not None:
                bias_grad += logits_grad.sum(0)
        return hidden_grad, weight_grad, bias_grad, None
