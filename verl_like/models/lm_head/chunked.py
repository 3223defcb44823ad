"""Log-probs and entropy from hidden states, a slice of the vocabulary at a time, in both directions."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from verl_like.parallel.collectives import gather
from verl_like.platforms.kernels import Kernels

_PARTS_KEPT = 32
_LOGITS_KEPT = 2**26  # For the backward pass, which computes any others again.
_PLAIN_KERNELS = Kernels()


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its logits after the last matrix product."""

    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "LogitTransform":
        config = config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def __call__(self, raw: Tensor) -> Tensor:
        """In float32. It may overwrite `raw`."""
        logits = raw.float() if self.scale == 1 else raw.float().mul_(self.scale)
        return logits.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else logits

    def slope(self, logits: Tensor) -> Tensor | float:
        return (1 - (logits / self.softcap).square_()).mul_(self.scale) if self.softcap else self.scale


class Projection(NamedTuple):
    """The last matrix product, or this rank's rows of it, which begin at the word `first`."""

    weight: Tensor
    bias: Tensor | None = None
    first: int = 0
    group: Any = None  # The ranks that have the other rows. Each gets its own part of the hidden states' gradient.


def chunked_head(
    hidden: Tensor,
    head: Projection,
    transform: LogitTransform,
    targets: Tensor,
    temperatures: Tensor,
    chunk: int,
    kernels: Kernels = _PLAIN_KERNELS,
) -> tuple[Tensor, Tensor, Tensor]:
    """Per token: the target's log-prob, the entropy, and the highest log-prob, which has no gradient.

    It works on about `chunk` logits at once.
    """
    width, sharpness = max(chunk // len(hidden) // 256, 1) * 256, 1 / temperatures[:, None]
    targets = (targets - head.first).masked_fill(targets >= head.first + len(head.weight), -1)
    kept = _LOGITS_KEPT // (len(hidden) * width) if torch.is_grad_enabled() else 0
    given = hidden, head.weight, head.bias, targets, sharpness
    return _ChunkedHead.apply(*given, transform, width, kept, head.group, kernels)


def plain_head(logits: Tensor, targets: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    log_probs = (logits.float() / temperatures[:, None]).log_softmax(-1)
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    return log_probs.gather(1, targets[:, None])[:, 0], entropy, log_probs.detach().amax(1)


def _logits(hidden: Tensor, head: Projection, words: slice, transform: LogitTransform, kernels: Kernels) -> Tensor:
    raw = kernels.linear(hidden, head.weight[words], None if head.bias is None else head.bias[words])
    return raw if transform == LogitTransform() else transform(raw)


def _slices(words: int, width: int) -> list[slice]:
    return [slice(start, start + width) for start in range(0, words, width)]


def _merged(parts: list[Tensor]) -> Tensor:
    """A part holds, for some words: the highest logit, and the sums of exp(z - peak) and of that times (z - peak)."""
    peaks, masses, moments = torch.cat(parts, -1)
    offsets = peaks - (peak := peaks.amax(1, keepdim=True))
    sums = (offsets.exp() * torch.stack([masses, moments + offsets * masses])).sum(-1, keepdim=True)
    return torch.cat([peak[None], sums])


class _ChunkedHead(torch.autograd.Function):
    """Slicing the vocabulary, not the tokens, reads the weight and writes its gradient once."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        sharpness: Tensor,
        transform: LogitTransform,
        width: int,
        kept: int,
        group: Any,
        kernels: Kernels,
    ) -> tuple[Tensor, Tensor, Tensor]:
        target_logit = torch.zeros_like(sharpness)
        parts = [torch.stack([torch.full_like(sharpness, -1e30), *[torch.zeros_like(sharpness)] * 2])]  # No words.
        slice_of_target, column = targets[:, None] // width, targets[:, None] % width
        ctx.logits = {}
        for number, words in enumerate(_slices(len(weight), width)):
            logits = _logits(hidden, Projection(weight, bias), words, transform, kernels)
            if number < kept:
                ctx.logits[words.start] = logits
            chosen = logits.gather(1, column.clamp(max=logits.shape[1] - 1)) * sharpness
            target_logit = torch.where(slice_of_target == number, chosen, target_logit)
            parts.append(kernels.logit_sums(logits, sharpness))
            if len(parts) > _PARTS_KEPT:
                parts = [_merged(parts)]
        totals = _merged(parts)
        if group is not None:
            totals, target_logit = _merged(gather(totals, group)), torch.stack(gather(target_logit, group)).sum(0)
        peak, mass, moment = totals
        normalizer, entropy = peak + mass.log(), (mass.log() - moment / mass)[:, 0]

        ctx.save_for_backward(hidden, weight, bias, targets, sharpness, normalizer, entropy)
        ctx.transform, ctx.width, ctx.kernels = transform, width, kernels
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(highest := (peak - normalizer)[:, 0])
        return (target_logit - normalizer)[:, 0], entropy, highest

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, sharpness, normalizer, entropy = ctx.saved_tensors
        pulls = [torch.zeros_like(sharpness) if grad is None else grad[:, None] * sharpness for grad in grads[:2]]
        factors = torch.cat([sharpness, normalizer, entropy[:, None], *pulls], 1)
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float)
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        bias_grad = torch.empty_like(bias) if bias is not None and ctx.needs_input_grad[2] else None
        for words in _slices(len(weight), ctx.width):
            if (logits := ctx.logits.pop(words.start, None)) is None:
                logits = _logits(hidden, Projection(weight, bias), words, ctx.transform, ctx.kernels)
            grad = ctx.kernels.logit_gradient(logits, factors, targets - words.start)
            if ctx.transform != LogitTransform():
                grad = grad.mul_(ctx.transform.slope(logits)).to(weight.dtype)
            ctx.kernels.accumulate(hidden_grad, ctx.kernels.linear(grad, weight[words].T))
            if weight_grad is not None:
                weight_grad[words] = ctx.kernels.linear(grad.T, hidden.T)
            if bias_grad is not None:
                bias_grad[words] = grad.sum(0)
        return hidden_grad.to(hidden.dtype), weight_grad, bias_grad, *[None] * 7
