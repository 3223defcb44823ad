"""The flash-attention kernels, behind our one attention primitive. A response gets a copy of its prompt's keys."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from verl_like.platforms.accelerator import Kernel
from verl_like.platforms.attention import AttentionOptions, Spans, select_shared, sum_of_copies

# Each one's module, and how it spells a window with no limit.
_LIBRARIES = {
    "FlashAttention 4": ("flash_attn.cute", None),
    "FlashAttention 3": ("flash_attn_interface", -1),
    "FlashAttention 2": ("flash_attn", -1),
}


def kernels() -> Iterator[tuple[str, Kernel]]:
    for name, (module, unlimited) in _LIBRARIES.items():
        try:
            function = importlib.import_module(module).flash_attn_varlen_func
        except (ImportError, AttributeError):
            continue
        yield name, partial(_library_attention, function, unlimited)
    yield "torch's flash attention", torch_attention


def _library_attention(
    function: Callable[..., Any],
    unlimited: int | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Spans,
    options: AttentionOptions,
) -> Tensor:
    output = function(
        *_inputs(query, key, value, spans),
        cu_seqlens_q=spans.offsets[0],
        cu_seqlens_k=spans.offsets[1],
        max_seqlen_q=max(spans.queries),
        max_seqlen_k=max(spans.keys),
        softmax_scale=options.scale,
        causal=True,
        window_size=(options.window - 1, 0) if options.window else (unlimited, unlimited),
        softcap=options.softcap or 0.0,
    )
    return (output[0] if isinstance(output, tuple) else output)[..., : value.shape[-1]]


def torch_attention(query: Tensor, key: Tensor, value: Tensor, spans: Spans, options: AttentionOptions) -> Tensor:
    return forward(query, key, value, spans, options)[0]


def forward(
    query: Tensor, key: Tensor, value: Tensor, spans: Spans, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    """Torch's own kernel: the output, and the log of each softmax's sum."""
    if options.softcap:
        raise NotImplementedError("it cannot cap scores")
    output, normalizer, *_ = torch.ops.aten._flash_attention_forward(
        *_inputs(query, key, value, spans), *_layout(spans), 0.0, True, False, **_settings(options)
    )
    return output[..., : value.shape[-1]], normalizer.T


def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Spans,
    options: AttentionOptions,
    output: Tensor,
    normalizer: Tensor,
    grad: Tensor,
) -> tuple[Tensor, ...]:
    no_dropout = torch.zeros(2, dtype=torch.uint64, device=query.device), torch.empty(0, device=query.device)
    by_query, *by_copies = torch.ops.aten._flash_attention_backward(
        _widened(grad, query),
        *_inputs(query, key, value, spans),
        _widened(output, query),
        normalizer.T.contiguous(),
        *_layout(spans),
        0.0,
        True,
        *no_dropout,
        **_settings(options),
    )
    return by_query, *(
        sum_of_copies(copies[..., : like.shape[-1]], spans.key_index, like.shape)
        for like, copies in zip((key, value), by_copies, strict=True)
    )


def _inputs(query: Tensor, key: Tensor, value: Tensor, spans: Spans) -> tuple[Tensor, Tensor, Tensor]:
    return (
        query.contiguous(),
        select_shared(key, spans.key_index),
        select_shared(_widened(value, query), spans.key_index),
    )


def _widened(values: Tensor, query: Tensor) -> Tensor:
    """Latent attention's values are narrower than its queries, which most kernels do not allow."""
    missing = query.shape[-1] - values.shape[-1]
    return F.pad(values, (0, missing)) if missing > 0 else values.contiguous()


def _layout(spans: Spans) -> tuple[Any, ...]:
    return *spans.offsets, max(spans.queries), max(spans.keys)


def _settings(options: AttentionOptions) -> dict[str, Any]:
    left = options.window - 1 if options.window else -1
    return {"scale": options.scale, "window_size_left": left, "window_size_right": 0}
