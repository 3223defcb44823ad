"""Linear attention with a decay: Mamba-2's state space duality (SSD), and the gated delta rule."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from verl_like.models.recurrent.chunked import ChunkedRecurrence
from verl_like.models.recurrent.kernel_check import select_kernel
from verl_like.models.recurrent.metadata import ScanMetadata
from verl_like.models.recurrent.waves import scan_in_waves

_L2_NORM_EPS = 1e-6


class _LinearAttention(ChunkedRecurrence):
    """A recurrence whose state S is `[num_heads, key_dim, value_dim]`, in float32, and whose output is `query @ S`.

    Its first inputs are the value, `[num_tokens, num_heads, value_dim]`, the query and the key, `[num_tokens,
    num_groups, key_dim]`, and the log of the decay, `[num_tokens, num_heads]`, which is at most 0. A decay for each
    channel of the key has `key_dim` as a third dimension. The output has the value's shape and dtype.
    """

    def new_states(self, inputs: Sequence[Tensor], batch_size: int) -> Tensor:
        value, query = inputs[:2]
        return value.new_zeros(batch_size, value.shape[1], query.shape[2], value.shape[2], dtype=torch.float32)

    def scan(
        self, inputs: Sequence[Tensor], metadata: ScanMetadata, initial_states: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        if kernel := select_kernel(self, inputs, *self._name_operator(inputs), has_states=initial_states is not None):
            return scan_in_waves(kernel, inputs, metadata, initial_states)
        return super().scan(inputs, metadata, initial_states)

    def step(self, inputs: Sequence[Tensor], states: Tensor) -> Tensor:
        if kernel := select_kernel(self, inputs, *self._name_operator(inputs), has_states=True):
            return kernel.step(inputs, states)
        value, query, key, log_decay, *beta = (_heads_first(each.float()[:, None]) for each in inputs)
        query, key = (_repeat_groups(each, value.shape[1]) for each in self._normalize(query, key))
        states.mul_(log_decay.exp().mT)
        states.addcmul_(key.mT, (value - key @ states) * beta[0] if beta else value)
        return (query @ states)[:, :, 0].to(inputs[0].dtype)

    @abstractmethod
    def _name_operator(self, inputs: Sequence[Tensor]) -> tuple[str, dict[str, Any]]:
        """Return the operator of flash-linear-attention that computes this, and the options that it needs."""

    def _normalize(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        return query, key

    def get_chunk_size(self, inputs: Sequence[Tensor]) -> int:
        value, query, _, log_decay = inputs[:4]
        if log_decay.ndim == 3:  # The decays between a chunk's tokens are `[chunk_size, chunk_size, key_dim]`.
            return 16
        # The work within a chunk grows with its size, and should not outweigh the work on the state.
        return min(max(query.shape[2], value.shape[2], 16), 64)

    def count_intermediates(self, inputs: Sequence[Tensor]) -> int:
        value, query, _, log_decay = inputs[:4]
        (_, num_heads, value_dim), key_dim, chunk_size = value.shape, query.shape[2], self.get_chunk_size(inputs)
        pairs = chunk_size * (4 if log_decay.ndim == 2 else 2 * key_dim)
        return num_heads * (6 * key_dim + 3 * value_dim + pairs + key_dim * value_dim // chunk_size)


@dataclass(frozen=True)
class SSD(_LinearAttention):
    """Mamba-2's scan: `S = decay * S + outer(key, value)`. Its paper has C, B and dt * x for query, key and value."""

    def prepare(self, *chunks: Tensor) -> Sequence[Tensor]:
        value, query, key, log_decay = map(_heads_first, chunks)
        cumulative = log_decay.cumsum(2)
        (scores,) = _decayed_scores([query], key, cumulative)
        return scores, value, *_decay_to_edges(query, key, cumulative)

    def advance(self, states: Tensor, *terms: Tensor) -> tuple[Tensor, Tensor]:
        return _read_and_write(states, *terms)

    def _name_operator(self, inputs: Sequence[Tensor]) -> tuple[str, dict[str, Any]]:
        return "simple_gla", {"scale": 1.0}


@dataclass(frozen=True)
class GatedDeltaRule(_LinearAttention):
    """The gated delta rule: `S = decay * S`, then `S += beta * outer(key, value - key @ S)`.

    Its fifth input is beta, `[num_tokens, num_heads]`. The query is scaled by `key_dim ** -0.5`. With a decay for each
    channel, this is Kimi Delta Attention.
    """

    l2_norm: bool = True  # Whether the query and the key are first normalized.

    def prepare(self, *chunks: Tensor) -> Sequence[Tensor]:
        value, query, key, log_decay, beta = map(_heads_first, chunks)
        query, key = self._normalize(query, key)
        cumulative = log_decay.cumsum(2)
        scores, overlaps = _decayed_scores([query, key], key, cumulative)
        # The UT transform: a token's write depends on those of the chunk's earlier tokens, by a triangular system.
        transform = torch.linalg.solve_triangular(
            overlaps * beta, torch.diag_embed(beta[..., 0]), upper=False, unitriangular=True
        )
        erasing_keys = transform @ (_repeat_groups(key, value.shape[1]) * cumulative.exp())
        return erasing_keys, scores, transform @ value, *_decay_to_edges(query, key, cumulative)

    def advance(self, states: Tensor, *terms: Tensor) -> tuple[Tensor, Tensor]:
        erasing_keys, scores, value, *edges = terms
        return _read_and_write(states, scores, value - erasing_keys @ states, *edges)

    def _name_operator(self, inputs: Sequence[Tensor]) -> tuple[str, dict[str, Any]]:
        return "gated_delta_rule" if inputs[3].ndim == 2 else "kda", {"use_qk_l2norm_in_kernel": self.l2_norm}

    def _normalize(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        if self.l2_norm:
            query, key = (x * (x.square().sum(-1, keepdim=True) + _L2_NORM_EPS).rsqrt() for x in (query, key))
        return query * query.shape[-1] ** -0.5, key


def _heads_first(chunks: Tensor) -> Tensor:
    """Return `[num_chunks, num_heads, chunk_size, dim]`, where `dim` is 1 for an input of one number a head."""
    return (chunks if chunks.ndim == 4 else chunks[..., None]).transpose(1, 2).contiguous()


def _repeat_groups(groups: Tensor, num_heads: int) -> Tensor:
    """Map `[n, num_groups, ...]` to `[n, num_heads, ...]`."""
    return groups[:, :, None].expand(-1, -1, num_heads // groups.shape[1], *groups.shape[2:]).flatten(1, 2)


def _decayed_scores(readers: list[Tensor], key: Tensor, cumulative: Tensor) -> Sequence[Tensor]:
    """Return each reader's causal products with the keys, each key decayed from its own token to the reader's.

    `cumulative` is the running sum of the log-decay. The results are `[num_chunks, num_heads, chunk_size, chunk_size]`.
    """
    _, num_heads, chunk_size, num_decays = cumulative.shape
    is_future = torch.ones(chunk_size, chunk_size, dtype=torch.bool, device=key.device).triu(1)
    # Masked before the exponential, which would overflow.
    decay = (cumulative[:, :, :, None] - cumulative[:, :, None]).masked_fill(is_future[..., None], -torch.inf).exp()
    if num_decays == 1:
        return [_repeat_groups(reader @ key.mT, num_heads) * decay[..., 0] for reader in readers]
    decayed_keys = decay * _repeat_groups(key, num_heads)[:, :, None]
    return (decayed_keys @ _repeat_groups(torch.stack(readers, -1), num_heads)).unbind(-1)


def _decay_to_edges(query: Tensor, key: Tensor, cumulative: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the queries decayed from their chunk's start, the keys decayed to its end, and its whole decay."""
    num_heads, total = cumulative.shape[1], cumulative[:, :, -1:]
    query, key = _repeat_groups(query, num_heads), _repeat_groups(key, num_heads)
    return query * cumulative.exp(), key * (total - cumulative).exp(), total.exp().mT


def _read_and_write(
    states: Tensor, scores: Tensor, value: Tensor, query: Tensor, key: Tensor, decay: Tensor
) -> tuple[Tensor, Tensor]:
    return (query @ states + scores @ value).transpose(1, 2), torch.addcmul(key.mT @ value, states, decay)
