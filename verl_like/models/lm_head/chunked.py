"""The chunked, vocab-parallel LM head: log-probs and entropy from hidden states, by online log-sum-exp.

Both passes compute the logits one vocabulary chunk at a time, as a fused linear cross-entropy does.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from verl_like.models.config_fields import get_declared
from verl_like.parallel.collectives import all_gather
from verl_like.platforms.kernels import Kernels

_MAX_UNMERGED_STATS = 32
_MAX_SAVED_LOGITS = 2**27  # The backward pass recomputes any beyond these.
_CHUNK_ALIGNMENT = 256


@dataclass(frozen=True)
class LogitTransform:
    """The scaling and tanh soft-capping that some models apply to their logits after the LM head's matmul."""

    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """Read the transform from a Transformers config."""
        config = config.get_text_config()
        scale = (get_declared(config, "logit_scale") or 1.0) / (get_declared(config, "logits_scaling") or 1.0)
        return cls(scale, get_declared(config, "final_logit_softcapping"))

    @property
    def is_identity(self) -> bool:
        """Whether the logits are left as they are."""
        return self.scale == 1 and self.softcap is None

    def __call__(self, raw_logits: Tensor) -> Tensor:
        """Return the transformed logits in float32. This may overwrite `raw_logits`."""
        logits = raw_logits.float() if self.scale == 1 else raw_logits.float().mul_(self.scale)
        return logits.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else logits

    def derivative(self, logits: Tensor) -> Tensor | float:
        """Return the elementwise derivative of the transform, given its output."""
        return (1 - (logits / self.softcap).square_()).mul_(self.scale) if self.softcap else self.scale


class LMHeadShard(NamedTuple):
    """This rank's rows of a vocab-parallel LM head. Without a `group` it is the whole head."""

    weight: Tensor  # [local_vocab_size, hidden_size]
    bias: Tensor | None = None
    vocab_start: int = 0  # The token id of the first row.
    group: Any = None  # The tensor-parallel group. The caller must sum the hidden states' gradient over it.


def chunked_lm_head(
    hidden: Tensor,
    shard: LMHeadShard,
    transform: LogitTransform,
    targets: Tensor,
    temperatures: Tensor,
    chunk_numel: int,
    kernels: Kernels,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each token's target log-prob, entropy and top log-prob, computing about `chunk_numel` logits at a time.

    `hidden` is `[num_tokens, hidden_size]`; `targets`, `temperatures` and the results are `[num_tokens]`. The top
    log-prob has no gradient.
    """
    chunk_width = max(chunk_numel // len(hidden) // _CHUNK_ALIGNMENT, 1) * _CHUNK_ALIGNMENT
    inv_temperature = 1 / temperatures[:, None]
    if transform.softcap is None:  # A plain scale then needs no float32 pass over the logits.
        inv_temperature, transform = inv_temperature * transform.scale, LogitTransform()
    # A target in another rank's shard becomes negative.
    local_targets = (targets - shard.vocab_start).masked_fill(targets >= shard.vocab_start + len(shard.weight), -1)
    plan = _ChunkPlan(
        transform=transform,
        kernels=kernels,
        group=shard.group,
        width=chunk_width,
        num_saved=_MAX_SAVED_LOGITS // (len(hidden) * chunk_width) if torch.is_grad_enabled() else 0,
    )
    return _ChunkedLMHead.apply(hidden, shard.weight, shard.bias, local_targets, inv_temperature, plan)


def log_probs_from_logits(logits: Tensor, targets: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the same three results as `chunked_lm_head`, from full logits of `[num_tokens, vocab_size]`."""
    log_probs = (logits.float() / temperatures[:, None]).log_softmax(-1)
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    return log_probs.gather(1, targets[:, None])[:, 0], entropy, log_probs.detach().amax(1)


@dataclass(frozen=True, kw_only=True)
class _ChunkPlan:
    """How both passes cut the vocabulary into chunks and compute a chunk's logits."""

    transform: LogitTransform
    kernels: Kernels
    group: Any
    width: int
    num_saved: int  # Chunks whose logits are saved for the backward pass.

    def chunks(self, vocab_size: int) -> list[slice]:
        return [slice(start, start + self.width) for start in range(0, vocab_size, self.width)]

    def compute_logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, chunk: slice) -> Tensor:
        logits = self.kernels.linear(hidden, weight[chunk], None if bias is None else bias[chunk])
        return logits if self.transform.is_identity else self.transform(logits)


def _merge_softmax_stats(stats: list[Tensor]) -> Tensor:
    """Merge the online log-sum-exp statistics of disjoint parts of the vocabulary.

    Each is `[3, num_tokens, 1]`: max(z), sum(exp(z - max)) and sum(exp(z - max) * (z - max)), over scaled logits z.
    """
    maxes, sum_exps, weighted_sum_exps = torch.cat(stats, -1)
    running_max = maxes.amax(1, keepdim=True)
    shifts = maxes - running_max
    sums = (shifts.exp() * torch.stack([sum_exps, weighted_sum_exps + shifts * sum_exps])).sum(-1, keepdim=True)
    return torch.cat([running_max[None], sums])


class _ChunkedLMHead(torch.autograd.Function):
    """Chunking the vocabulary instead of the tokens reads the weight once, and writes its gradient once."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        inv_temperature: Tensor,
        plan: _ChunkPlan,
    ) -> tuple[Tensor, Tensor, Tensor]:
        kernels = plan.kernels
        zeros = torch.zeros_like(inv_temperature)
        stats = [torch.stack([torch.full_like(zeros, -1e30), zeros, zeros])]  # Those of an empty vocabulary.
        chunks = plan.chunks(len(weight))
        target_chunk, target_column = targets[:, None] // plan.width, targets[:, None] % plan.width
        # Each chunk's logit in the target's column. The last row stays 0, for a target in another rank's shard.
        candidates = zeros.new_zeros(len(chunks) + 1, *zeros.shape)
        ctx.saved_logits = {}
        for index, chunk in enumerate(chunks):
            logits = plan.compute_logits(hidden, weight, bias, chunk)
            if index < plan.num_saved:
                ctx.saved_logits[chunk.start] = logits
            if logits.shape[1] < plan.width:
                target_column = target_column.clamp(max=logits.shape[1] - 1)
            candidates[index] = logits.gather(1, target_column)
            stats.append(kernels.logsumexp_stats(logits, inv_temperature))
            if len(stats) > _MAX_UNMERGED_STATS:
                stats = [_merge_softmax_stats(stats)]
        merged = _merge_softmax_stats(stats)
        target_row = target_chunk.masked_fill(target_chunk < 0, len(chunks))
        target_logit = candidates.gather(0, target_row[None])[0] * inv_temperature
        if plan.group is not None:  # The vocab-parallel reduction: ranks exchange four numbers a token, not logits.
            merged = _merge_softmax_stats(all_gather(merged, plan.group))
            target_logit = torch.stack(all_gather(target_logit, plan.group)).sum(0)
        max_logit, sum_exp, weighted_sum_exp = merged
        lse = max_logit + sum_exp.log()
        entropy = (sum_exp.log() - weighted_sum_exp / sum_exp)[:, 0]
        top_log_prob = (max_logit - lse)[:, 0]

        ctx.save_for_backward(hidden, weight, bias, targets, inv_temperature, lse, entropy)
        ctx.plan = plan
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(top_log_prob)
        return (target_logit - lse)[:, 0], entropy, top_log_prob

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, inv_temperature, lse, entropy = ctx.saved_tensors
        plan, kernels = ctx.plan, ctx.plan.kernels
        log_prob_grad, entropy_grad = (
            torch.zeros_like(inv_temperature) if grad is None else grad[:, None] * inv_temperature for grad in grads[:2]
        )
        token_stats = torch.cat([inv_temperature, lse, entropy[:, None], log_prob_grad, entropy_grad], 1)
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float)
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        bias_grad = torch.empty_like(bias) if bias is not None and ctx.needs_input_grad[2] else None
        for chunk in plan.chunks(len(weight)):
            if (logits := ctx.saved_logits.pop(chunk.start, None)) is None:
                logits = plan.compute_logits(hidden, weight, bias, chunk)
            logits_grad = kernels.logit_gradient(logits, token_stats, targets - chunk.start)
            if not plan.transform.is_identity:
                logits_grad = logits_grad.mul_(plan.transform.derivative(logits)).to(weight.dtype)
            kernels.accumulate(hidden_grad, kernels.linear(logits_grad, weight[chunk].T))
            if weight_grad is not None:
                weight_grad[chunk] = kernels.linear(logits_grad.T, hidden.T)
            if bias_grad is not None:
                bias_grad[chunk] = logits_grad.sum(0)
        return hidden_grad.to(hidden.dtype), weight_grad, bias_grad, None, None, None
