"""`Kernels`: a model's matmuls, RMSNorm, SwiGLU, RoPE and LM head in plain torch, and how faster ones are checked."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from verl_like.platforms.attention import AttentionOptions, causal_softmax

BLOCK_SIZE = 16  # Tokens in a block of the paged KV cache.


class PagedKVCache(NamedTuple):
    """One layer of the paged KV cache, and the part of it that each query token attends to.

    Position p of a sequence is in slot `block_tables[seq_index, p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE`.
    """

    keys: Tensor  # [num_kv_heads, num_slots, head_dim]
    values: Tensor  # [num_kv_heads, num_slots, v_head_dim]
    block_tables: Tensor  # [num_sequences, max_blocks], int32
    seq_indices: Tensor  # [num_tokens], int64: each token's row of `block_tables`.
    context_lens: Tensor  # [num_tokens], int64: each token's context length, itself included.


class Kernels:
    """The reference implementations. A platform's subclass replaces some by fused kernels, checked against these."""

    def traceable(self) -> "Kernels":
        """Return the kernels for a layer that `torch.compile` traces: these if it can trace them, or the reference."""
        return _REFERENCE

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Compute `inputs @ weight.T + bias`, as `F.linear` does."""
        return F.linear(inputs, weight, bias)

    def rms_norm(self, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Compute RMSNorm over the last dimension."""
        return F.rms_norm(inputs, weight.shape, weight, eps)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        """Compute the SwiGLU activation, `silu(gate) * up`."""
        return F.silu(gate) * up

    def apply_rope(self, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Apply RoPE to `heads`, `[num_tokens, num_heads, head_dim]`.

        `cos` and `sin` are `[num_tokens, head_dim]`, and the two halves of each are the same.
        """
        first, second = heads.chunk(2, -1)
        return torch.addcmul(heads * cos[:, None], torch.cat([-second, first], -1), sin[:, None])

    def causal_softmax(self, scores: Tensor, diagonal: Tensor, window: int | None) -> Tensor:
        """Compute the masked softmax of `blocked_attention`. attention.py's `causal_softmax` has the shapes."""
        return causal_softmax(scores, diagonal, window)

    def accumulate(self, total: Tensor, addend: Tensor) -> None:
        """Add `addend`, of any floating dtype, to the float32 `total` in place."""
        total += addend

    def logsumexp_stats(self, logits: Tensor, inv_temperature: Tensor) -> Tensor:
        """Compute one vocab chunk's statistics for the online log-sum-exp, as `[3, num_tokens, 1]`.

        `logits` is `[num_tokens, chunk_size]` and `inv_temperature` is `[num_tokens, 1]`. With z their product, the
        three are max(z), the sum of exp(z - max), and the sum of exp(z - max) * (z - max), which the entropy needs.
        """
        scaled = logits * inv_temperature
        max_logit = scaled.amax(1, keepdim=True)
        shifted = scaled.sub_(max_logit)
        exp = shifted.exp()
        sum_exp = exp.sum(1, keepdim=True)
        weighted_sum_exp = exp.mul_(shifted).sum(1, keepdim=True)
        return torch.stack([max_logit, sum_exp, weighted_sum_exp])

    def logit_gradient(self, logits: Tensor, token_stats: Tensor, targets: Tensor) -> Tensor:
        """Compute the gradient of one vocab chunk's `logits`, `[num_tokens, chunk_size]`, from log-probs and entropy.

        The columns of `token_stats`, `[num_tokens, 5]`, are the inverse temperature, the log-sum-exp, the entropy, and
        the upstream gradients of the log-prob and of the entropy, both already times the inverse temperature.
        `targets`, `[num_tokens]`, counts from the chunk's start: a target that is out of range lies in another chunk.
        """
        inv_temperature, lse, entropy, grad_log_prob, grad_entropy = token_stats.split(1, 1)
        log_probs = (logits * inv_temperature).sub_(lse)
        column = targets[:, None].clamp(0, logits.shape[1] - 1)
        is_in_chunk = column == targets[:, None]
        # d log p(y) / dz = onehot(y) - p, and d entropy / dz = -p (log p + entropy).
        coefficient = torch.addcmul(-grad_log_prob - entropy * grad_entropy, log_probs, -grad_entropy)
        grad = log_probs.exp_().mul_(coefficient).scatter_add_(1, column, grad_log_prob * is_in_chunk)
        return grad.to(logits.dtype)

    def paged_attention(self, query: Tensor, cache: PagedKVCache, options: AttentionOptions) -> Tensor | None:
        """Compute the attention of `query`, `[num_tokens, num_heads, head_dim]`, reading the KV cache in place.

        Returns None if there is no such kernel. The caller then gathers the keys and values.
        """
        return None


_REFERENCE = Kernels()


def supports_fused_rope(heads: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Whether a fused RoPE kernel can take these: each token has its own angles, which need no gradient."""
    return cos.shape == sin.shape == heads.shape[::2] and heads.shape[2] % 2 == 0 and not cos.requires_grad


@contextmanager
def isolated_autograd() -> Iterator[None]:
    """Enable gradients for a kernel's check, and hide what it saves from the caller's saved-tensor hooks.

    Otherwise a layer under activation recomputation would count the check's tensors, and miss them the second time.
    """
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        yield


@torch.no_grad()  # Or a layer under recomputation would count what this saves.
def describe_mismatch(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> str | None:
    """Describe the largest relative error of a kernel's results, or return None if it is within `tolerance`."""
    errors = (((a - e).norm() / e.norm()).nan_to_num(1).item() for a, e in zip(actual, expected, strict=True))
    largest = max(errors)
    return f"off by {largest:.0%}" if largest > tolerance else None
