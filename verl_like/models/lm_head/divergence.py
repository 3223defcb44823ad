"""The generalised Jensen-Shannon divergence to a teacher over the whole vocabulary, a few tokens at a time."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from verl_like.models.lm_head.chunked import LogitTransform, Projection

_FEWEST_TOKENS = 128  # With fewer, the products would spend their time reading the weights.


@dataclass(frozen=True)
class TeacherHead:
    """With it, the teacher's last hidden states stand for its whole distribution, at a fraction of the size."""

    words: Projection
    transform: LogitTransform
    beta: float  # 0 is KL(teacher || student), and 1 is KL(student || teacher).

    @classmethod
    def among(cls, weights: Iterable[tuple[str, Tensor]], skeleton: Any, dtype: torch.dtype, beta: float) -> Self:
        linear = skeleton.get_output_embeddings()
        wanted = {
            name: part for name, p in skeleton.named_parameters() for part, q in linear._parameters.items() if p is q
        }
        found = {wanted[name]: tensor.to(dtype, copy=True) for name, tensor in weights if name in wanted}
        return cls(Projection(found["weight"], found.get("bias")), LogitTransform.of(skeleton.config), beta)


def divergence(
    hidden: Tensor,
    words: Projection,
    transform: LogitTransform,
    taught: Tensor,
    teacher: TeacherHead,
    temperatures: Tensor,
    chunk: int,
) -> Tensor:
    """Per token. Models pad one vocabulary to different sizes, so the rows that only one of them has are left out."""
    count = max(min(len(words.weight), len(teacher.words.weight) - words.first), 0)

    def cut(head: Projection, first: int) -> tuple[Tensor, Tensor | None]:
        return head.weight[first:][:count], None if head.bias is None else head.bias[first:][:count]

    # From the teacher's size, since ranks that split the vocabulary must take the same steps.
    tokens = max(chunk // len(teacher.words.weight), _FEWEST_TOKENS)
    problem = _Problem(transform, taught, *cut(teacher.words, words.first), teacher, temperatures, tokens, words.group)
    return _Divergence.apply(hidden, *cut(words, 0), problem)


@dataclass(frozen=True)
class _Problem:
    transform: LogitTransform
    taught: Tensor
    taught_weight: Tensor
    taught_bias: Tensor | None
    teacher: TeacherHead
    temperatures: Tensor
    tokens_at_once: int
    group: Any

    def pieces(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Iterator[tuple[slice, Any, Tensor, Tensor]]:
        """For each run of tokens: the slope of the student's scaled logits, its log-probs, and the teacher's."""
        for start in range(0, len(hidden), self.tokens_at_once):
            run = slice(start, start + self.tokens_at_once)
            heat, states = self.temperatures[run, None], self.taught[run].to(self.taught_weight)
            own = self.transform(F.linear(hidden[run], weight, bias))
            other = self.teacher.transform(F.linear(states, self.taught_weight, self.taught_bias))
            slope = self.transform.slope(own) / heat
            yield run, slope, self._normalized(own.div_(heat)), self._normalized(other.div_(heat))

    def _normalized(self, logits: Tensor) -> Tensor:
        normalizer = logits.logsumexp(1, keepdim=True)
        if self.group is not None:
            dist.all_reduce(peak := normalizer.clone(), dist.ReduceOp.MAX, self.group)
            normalizer = peak + self.total((normalizer - peak).exp()).log()
        return logits.sub_(normalizer)

    def total(self, terms: Tensor) -> Tensor:
        """Over every rank's words."""
        total = terms.sum(1, keepdim=True)
        if self.group is not None:
            dist.all_reduce(total, group=self.group)
        return total

    def mixture(self, own: Tensor, other: Tensor) -> Tensor:
        return torch.logaddexp(own + math.log1p(-self.teacher.beta), other + math.log(self.teacher.beta))


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, problem: _Problem) -> Tensor:
        beta, values = problem.teacher.beta, []
        for _, _, own, other in problem.pieces(hidden, weight, bias):
            if beta in (0, 1):
                terms = own.exp() * (own - other) if beta else other.exp() * (other - own)
            else:
                mixture = problem.mixture(own, other)
                terms = beta * other.exp() * (other - mixture) + (1 - beta) * own.exp() * (own - mixture)
            values.append(problem.total(terms)[:, 0])
        ctx.save_for_backward(hidden, weight, bias)
        ctx.problem = problem
        return torch.cat(values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight, bias), problem, beta = ctx.saved_tensors, ctx.problem, ctx.problem.teacher.beta
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float) if ctx.needs_input_grad[1] else None
        bias_grad = torch.zeros_like(bias, dtype=torch.float) if bias is not None and ctx.needs_input_grad[2] else None
        for run, slope, own, other in problem.pieces(hidden, weight, bias):
            if beta == 0:
                grad = own.exp_() - other.exp_()
            else:  # Through the softmax: p (g - the mean of g under p), where g is the slope in p.
                by_p = own - other if beta == 1 else (1 - beta) * (own - problem.mixture(own, other))
                grad = own.exp_() * (by_p - problem.total(own * by_p))
            grad = grad.mul_(slope * grads[0][run, None]).to(weight.dtype)
            hidden_grad[run] = grad @ weight
            if weight_grad is not None:
                weight_grad += grad.T @ hidden[run]
            if bias_grad is not None:
                bias_grad += grad.sum(0)
        return hidden_grad, weight_grad, bias_grad, None
