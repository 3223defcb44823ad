"""A model's products and the work between them, in plain torch. A platform can give faster ones, checked by these."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from verl_like.platforms.attention import AttentionOptions, causal_softmax

BLOCK_SIZE = 16  # Tokens in a block of the paged KV cache.


class PagedKV(NamedTuple):
    """One layer of the paged KV cache, and what each token sees of it.

    Position p of a sequence is in slot `block_tables[row, p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE`.
    """

    keys: Tensor  # [key heads, slots, size]
    values: Tensor
    block_tables: Tensor  # [rows, blocks], int32
    rows: Tensor  # [tokens], int64
    lengths: Tensor  # [tokens], int64. A token sees its sequence's first so many, of which it is the last.


class Kernels:
    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(inputs, weight, bias)

    def rms_norm(self, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(inputs, weight.shape, weight, eps)

    def gated_silu(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up

    def rotate(self, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotary positions: [tokens, heads, size] by angles of [tokens, size], whose two halves are the same."""
        first, second = heads.chunk(2, -1)
        return torch.addcmul(heads * cos[:, None], torch.cat([-second, first], -1), sin[:, None])

    def causal_softmax(self, scores: Tensor, own_column: Tensor, window: int | None) -> Tensor:
        return causal_softmax(scores, own_column, window)

    def accumulate(self, total: Tensor, more: Tensor) -> None:
        """`total` is float32."""
        total += more

    def logit_sums(self, logits: Tensor, sharpness: Tensor) -> Tensor:
        """Of z = logits * sharpness, as [3, tokens, 1]: the peak, and the sums of exp(z - peak) and of that times
        (z - peak).
        """
        scaled = logits * sharpness
        peak = scaled.amax(1, keepdim=True)
        mass = scaled.sub_(peak).exp()
        return torch.stack([peak, mass.sum(1, keepdim=True), mass.mul_(scaled).sum(1, keepdim=True)])

    def logit_gradient(self, logits: Tensor, factors: Tensor, targets: Tensor) -> Tensor:
        """`factors` is [tokens, 5]. A target that is no column of these logits lies in another slice."""
        sharpness, normalizer, entropy, by_log_prob, by_entropy = factors.split(1, 1)
        log_probs, column = (logits * sharpness).sub_(normalizer), targets[:, None].clamp(0, logits.shape[1] - 1)
        # d log p(y) / dz = onehot(y) - p, and d entropy / dz = -p (log p + entropy).
        pull = torch.addcmul(-by_log_prob - entropy * by_entropy, log_probs, -by_entropy)
        grad = log_probs.exp_().mul_(pull).scatter_add_(1, column, by_log_prob * (column == targets[:, None]))
        return grad.to(logits.dtype)

    def paged_attention(self, query: Tensor, cache: PagedKV, options: AttentionOptions) -> Tensor | None:
        """Of [tokens, heads, size], reading the cache in place. With None, the decoder gathers the keys."""
        return None
