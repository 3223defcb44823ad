"""The passes of the chunked LM head over its logits, each fused into one. `Kernels` says what they compute."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 2048


def logit_sums(logits: Tensor, inv_temperature: Tensor) -> Tensor:
    sums = logits.new_empty(3, len(logits), 1, dtype=torch.float)
    _sums[(len(logits),)](sums, logits.contiguous(), inv_temperature.float().contiguous(), logits.shape[1], _TILE)
    return sums


def logit_gradient(logits: Tensor, factors: Tensor, targets: Tensor) -> Tensor:
    (tokens, width), grad = logits.shape, logits.new_empty(logits.shape)
    given = (each.contiguous() for each in (logits, factors.float(), targets))
    _gradient[tokens, triton.cdiv(width, _TILE)](grad, *given, width, _TILE)
    return grad


@triton.jit
def _sums(sums: tl.tensor, logits: tl.tensor, inv_temperatures: tl.tensor, width: int, TILE: tl.constexpr) -> None:
    """Online log-sum-exp, with the first moment that the entropy needs."""
    token, tokens = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    inv_temperature = tl.load(inv_temperatures + token)
    running_max, sum_exp, moment = -1e30, 0.0, 0.0
    for start in range(0, width, TILE):
        columns = start + tl.arange(0, TILE)
        scaled = tl.load(logits + token * width + columns, columns < width, 0.0).to(tl.float32) * inv_temperature
        scaled = tl.where(columns < width, scaled, -1e30)
        new_max = tl.maximum(running_max, tl.max(scaled))
        weights, shift = tl.exp(scaled - new_max), running_max - new_max
        moment = tl.exp(shift) * (moment + shift * sum_exp) + tl.sum(weights * (scaled - new_max))
        running_max, sum_exp = new_max, tl.exp(shift) * sum_exp + tl.sum(weights)
    tl.store(sums + token, running_max)
    tl.store(sums + tokens + token, sum_exp)
    tl.store(sums + 2 * tokens + token, moment)


@triton.jit
def _gradient(
    grad: tl.tensor, logits: tl.tensor, factors: tl.tensor, targets: tl.tensor, width: int, TILE: tl.constexpr
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    own, at = factors + 5 * token, token * width + columns
    inv_temperature, normalizer, entropy = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    by_log_prob, by_entropy = tl.load(own + 3), tl.load(own + 4)
    log_probs = tl.load(logits + at, columns < width, 0.0).to(tl.float32) * inv_temperature - normalizer
    at_target = tl.where(columns == tl.load(targets + token), by_log_prob, 0.0)
    tl.store(
        grad + at, at_target - tl.exp(log_probs) * (by_log_prob + by_entropy * (log_probs + entropy)), columns < width
    )
