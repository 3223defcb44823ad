"""Drawing the next tokens. Each request spends one random number of its own per token, whatever is batched with it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from verl_like.rollout.requests import SamplingParams

_BLOCK = 128  # Most vocabularies are a multiple of it.
_FIRST_RANKED = 128


def sample(logits: Tensor, params: list[SamplingParams], uniforms: list[float]) -> tuple[list[int], list[float]]:
    """The tokens, and their log-probs at the temperature, before top-k and top-p: those that the trainer computes."""

    def on_device(values: Sequence[float], dtype: torch.dtype | None = None) -> Tensor:
        # A blocking copy would wait for the model's pass, and the launches below would no longer hide behind that.
        return torch.tensor(values, dtype=dtype, device="cpu").to(logits.device, non_blocking=True)

    if any(request.temperature not in (0, 1) for request in params):
        logits = logits / on_device([request.temperature or 1.0 for request in params])[:, None]
    probs = logits.softmax(-1)
    drawn_from = probs
    if any(request.temperature and (request.top_k > 0 or request.top_p < 1) for request in params):
        top_k = on_device([request.top_k if request.top_k > 0 else probs.shape[1] for request in params])
        top_p = on_device([request.top_p if request.top_p < 1 else torch.inf for request in params])
        drawn_from = _truncate(probs, top_k[:, None], top_p[:, None])
    tokens = _draw(drawn_from, on_device(uniforms, dtype=torch.double)[:, None]).clamp(max=probs.shape[1] - 1)
    if not all(request.temperature for request in params):
        greedy = on_device([not request.temperature for request in params])
        tokens = torch.where(greedy[:, None], logits.argmax(-1, keepdim=True), tokens)
    drawn, log_probs = torch.cat([tokens.double(), probs.gather(1, tokens).log().double()], 1).T.tolist()
    return list(map(int, drawn)), log_probs


def _truncate(probs: Tensor, top_k: Tensor, top_p: Tensor, count: int = _FIRST_RANKED) -> Tensor:
    """It ranks the likeliest few, and more only for the rows in which those are not enough."""
    words = probs.shape[1]
    ranked, order = probs.topk(count := min(count, int(top_k.max()), words))
    ranked = ranked * (torch.arange(count, device=probs.device) < top_k)
    ends, is_whole = ranked.cumsum(-1), top_k.clamp(max=words) <= count
    wanted = top_p * torch.where(is_whole, ends[:, -1:], 1.0)
    kept = torch.zeros_like(probs).scatter_(1, order, ranked * (ends - ranked < wanted))
    is_free = (top_k >= words) & top_p.isinf()
    is_done = is_whole | is_free | ((top_k >= words) & (ends[:, -1:] >= wanted))
    if len(rest := (~is_done[:, 0]).nonzero()[:, 0]):
        kept[rest] = _truncate(probs[rest], top_k[rest], top_p[rest], count * 16)
    return torch.where(is_free, probs, kept)


def _draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Invert the cumulative distribution in two levels: a running sum over the vocabulary is slow and inexact."""
    if padding := -weights.shape[1] % _BLOCK:
        weights = F.pad(weights, (0, padding))
    blocks = weights.unflatten(1, (-1, _BLOCK))
    block, rest = _invert(blocks.sum(-1), uniforms)
    place, _ = _invert(blocks.gather(1, block[:, :, None].expand(-1, 1, _BLOCK))[:, 0], rest)
    return block * _BLOCK + place


def _invert(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The entry in which each uniform number falls, and how far into it, which is again uniform."""
    ends = weights.double().cumsum(-1)
    point = uniforms.clamp(0, 1 - 1e-12) * ends[:, -1:]
    entry = (ends <= point).sum(-1, keepdim=True).clamp(max=weights.shape[1] - 1)
    return entry, 1 - (ends.gather(1, entry) - point) / weights.gather(1, entry)
