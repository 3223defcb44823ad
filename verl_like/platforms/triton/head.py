"""The chunked LM head's two passes over its logits, each fused into one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 2048


def logsumexp_stats(logits: Tensor, inv_temperature: Tensor) -> Tensor:
    """Compute `Kernels.logsumexp_stats`."""
    stats = logits.new_empty(3, len(logits), 1, dtype=torch.float)
    _online_logsumexp_kernel[(len(logits),)](
        stats, logits.contiguous(), inv_temperature.float().contiguous(), logits.shape[1], _TILE
    )
    return stats


def logit_gradient(logits: Tensor, token_stats: Tensor, targets: Tensor) -> Tensor:
    """Compute `Kernels.logit_gradient`."""
    num_tokens, chunk_size = logits.shape
    grad = logits.new_empty(logits.shape)
    inputs = (tensor.contiguous() for tensor in (logits, token_stats.float(), targets))
    _logit_gradient_kernel[num_tokens, triton.cdiv(chunk_size, _TILE)](grad, *inputs, chunk_size, _TILE)
    return grad


@triton.jit
def _online_logsumexp_kernel(
    stats: tl.tensor, logits: tl.tensor, inv_temperatures: tl.tensor, chunk_size: int, TILE: tl.constexpr
) -> None:
    """Compute one token's online log-sum-exp, with the weighted sum that the entropy needs."""
    token, num_tokens = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    inv_temperature = tl.load(inv_temperatures + token)
    running_max = -1e30
    sum_exp = 0.0
    weighted_sum_exp = 0.0
    for start in range(0, chunk_size, TILE):
        columns = start + tl.arange(0, TILE)
        scaled = (
            tl.load(logits + token * chunk_size + columns, columns < chunk_size, 0.0).to(tl.float32) * inv_temperature
        )
        scaled = tl.where(columns < chunk_size, scaled, -1e30)
        new_max = tl.maximum(running_max, tl.max(scaled))
        exp = tl.exp(scaled - new_max)
        shift = running_max - new_max
        weighted_sum_exp = tl.exp(shift) * (weighted_sum_exp + shift * sum_exp) + tl.sum(exp * (scaled - new_max))
        running_max = new_max
        sum_exp = tl.exp(shift) * sum_exp + tl.sum(exp)
    tl.store(stats + token, running_max)
    tl.store(stats + num_tokens + token, sum_exp)
    tl.store(stats + 2 * num_tokens + token, weighted_sum_exp)


@triton.jit
def _logit_gradient_kernel(
    grad: tl.tensor, logits: tl.tensor, token_stats: tl.tensor, targets: tl.tensor, chunk_size: int, TILE: tl.constexpr
) -> None:
    """Compute the gradient of one tile of one token's logits."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    stats = token_stats + 5 * token
    offsets = token * chunk_size + columns
    inv_temperature, lse, entropy = tl.load(stats), tl.load(stats + 1), tl.load(stats + 2)
    grad_log_prob, grad_entropy = tl.load(stats + 3), tl.load(stats + 4)
    log_probs = tl.load(logits + offsets, columns < chunk_size, 0.0).to(tl.float32) * inv_temperature - lse
    at_target = tl.where(columns == tl.load(targets + token), grad_log_prob, 0.0)
    tl.store(
        grad + offsets,
        at_target - tl.exp(log_probs) * (grad_log_prob + grad_entropy * (log_probs + entropy)),
        columns < chunk_size,
    )
