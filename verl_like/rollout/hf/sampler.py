"""The sampler: temperature, top-k, top-p, min-p and inverse-CDF sampling.

Each request spends one random number of its own on each token, so its sample does not depend on the rest of the batch.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from verl_like.rollout.requests import SamplingParams

_VOCAB_CHUNK = 128  # Most vocabulary sizes are a multiple of it.
_INITIAL_CANDIDATES = 128


def sample(logits: Tensor, params: list[SamplingParams], uniforms: list[float]) -> tuple[list[int], list[float]]:
    """Sample a token from each row of `[num_rows, vocab_size]` logits, given each row's settings and uniform number.

    Returns the token ids and their log-probs. As in the trainer, those are at the temperature, before any truncation.
    """
    vocab_size = logits.shape[1]

    def to_device(values: Sequence[float], dtype: torch.dtype | None = None) -> Tensor:
        """Copy one value for each row to the device, as `[num_rows, 1]`."""
        # A blocking copy would wait for the model's pass, and the launches below would no longer hide behind that.
        return torch.tensor(values, dtype=dtype, device="cpu").to(logits.device, non_blocking=True)[:, None]

    if any(row.temperature not in (0, 1) for row in params):
        logits = logits / to_device([row.temperature or 1.0 for row in params])
    probs = logits.softmax(-1)
    truncated_probs = probs
    if truncating := [row for row in params if row.temperature and (row.top_k > 0 or row.top_p < 1)]:
        top_k = to_device([row.top_k if row.temperature and row.top_k > 0 else vocab_size for row in params])
        top_p = to_device([row.top_p if row.temperature and row.top_p < 1 else torch.inf for row in params])
        max_top_k = min(max(row.top_k if row.top_k > 0 else vocab_size for row in truncating), vocab_size)
        truncated_probs = _apply_top_k_top_p(probs, top_k, top_p, max_top_k)
    if any(row.min_p for row in params):
        threshold = to_device([row.min_p for row in params], probs.dtype) * probs.amax(-1, keepdim=True)
        truncated_probs = truncated_probs * (probs >= threshold)
    tokens = _sample_inverse_cdf(truncated_probs, to_device(uniforms, dtype=torch.double)).clamp(max=vocab_size - 1)
    if any(row.temperature == 0 for row in params):
        is_greedy = to_device([row.temperature == 0 for row in params])
        tokens = torch.where(is_greedy, logits.argmax(-1, keepdim=True), tokens)
    # Both results come back in one copy from the device.
    token_ids, log_probs = torch.cat([tokens.double(), probs.gather(1, tokens).log().double()], 1).T.tolist()
    return list(map(int, token_ids)), log_probs


def _apply_top_k_top_p(
    probs: Tensor, top_k: Tensor, top_p: Tensor, max_top_k: int, num_candidates: int = _INITIAL_CANDIDATES
) -> Tensor:
    """Zero the `[num_rows, vocab_size]` probabilities outside top-k, and then outside top-p. It does not renormalize.

    `top_k` and `top_p` are `[num_rows, 1]`, and are the vocabulary size and infinity where they are off. No row that
    has either keeps more than `max_top_k`. To avoid a full sort, a CPU ranks only the top `num_candidates`, and retries
    with more for the rows in which those are too few. On an accelerator, finding those rows would be a host sync.
    """
    vocab_size = probs.shape[1]
    num_candidates = min(num_candidates, max_top_k) if probs.is_cpu else max_top_k
    is_full_sort = num_candidates == vocab_size
    sorted_probs, sorted_ids = probs.sort(descending=True, stable=True) if is_full_sort else probs.topk(num_candidates)
    sorted_probs = sorted_probs * (torch.arange(num_candidates, device=probs.device) < top_k)
    cumulative = sorted_probs.cumsum(-1)
    covers_top_k = top_k.clamp(max=vocab_size) <= num_candidates
    threshold = top_p * torch.where(covers_top_k, cumulative[:, -1:], 1.0)  # Top-p is of what top-k leaves.
    kept = torch.zeros_like(probs).scatter_(1, sorted_ids, sorted_probs * (cumulative - sorted_probs < threshold))

    has_no_top_k = top_k >= vocab_size
    is_untruncated = has_no_top_k & top_p.isinf()
    if num_candidates < max_top_k:
        is_done = covers_top_k | is_untruncated | (has_no_top_k & (cumulative[:, -1:] >= threshold))
        if len(rows := (~is_done[:, 0]).nonzero()[:, 0]):
            kept[rows] = _apply_top_k_top_p(probs[rows], top_k[rows], top_p[rows], max_top_k, num_candidates * 16)
    return torch.where(is_untruncated, probs, kept)


def _sample_inverse_cdf(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Sample `[num_rows, 1]` indices in proportion to `[num_rows, vocab_size]` weights.

    It picks a chunk of the vocabulary and then a token in it, since one cumulative sum over all is slow and inexact.
    """
    if padding := -weights.shape[1] % _VOCAB_CHUNK:
        weights = F.pad(weights, (0, padding))
    chunks = weights.unflatten(1, (-1, _VOCAB_CHUNK))
    chunk_index, inner_uniforms = _invert_cdf(chunks.sum(-1), uniforms)
    chosen_chunk = chunks.gather(1, chunk_index[:, :, None].expand(-1, 1, _VOCAB_CHUNK))[:, 0]
    offset, _ = _invert_cdf(chosen_chunk, inner_uniforms)
    return chunk_index * _VOCAB_CHUNK + offset


def _invert_cdf(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Return the bin in which each row's uniform number falls, and how far into the bin, which is again uniform."""
    cumulative = weights.double().cumsum(-1)
    target = uniforms.clamp(0, 1 - 1e-12) * cumulative[:, -1:]
    index = (cumulative <= target).sum(-1, keepdim=True).clamp(max=weights.shape[1] - 1)
    return index, 1 - (cumulative.gather(1, index) - target) / weights.gather(1, index)
