"""Attention as one custom operator, so that `torch.compile` sees neither the sequences' lengths nor the kernel.

The operator runs `AttentionMetadata.attend` eagerly and keeps the autograd graph of that call for its own backward
pass. So every kernel and both forms of context parallelism work inside a compiled layer, as they do outside it.
"""

from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from verl_like.compat.torch import autograd_inside_operator, mark_dynamic
from verl_like.models.attention import AttentionMetadata
from verl_like.platforms.attention import AttentionOptions
from verl_like.platforms.kernels import isolated_autograd

# An operator takes only tensors and scalars, so a small host tensor stands for any other object. The object lives as
# long as that handle, which autograd saves, frees and recomputes like any activation.
_OBJECTS = WeakKeyDictionary[torch.UntypedStorage, Any]()


class OpaqueAttention:
    """Stands in for a pass's `AttentionMetadata` inside a compiled layer."""

    def __init__(self, attn_metadata: AttentionMetadata) -> None:
        self._handle = _create_handle(attn_metadata)
        self.positions = attn_metadata.positions
        mark_dynamic(self.positions, 0)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Compute `AttentionMetadata.attend`."""
        if options.selected_keys is not None:
            raise NotImplementedError("sparse attention is not compiled")
        inputs = [query, key, value] if options.sinks is None else [query, key, value, options.sinks]
        needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        settings = options.scale, options.window, options.softcap, options.chunk_size
        return _attention(inputs, self._handle, *settings, needs_grad)[0]


class _Recording(NamedTuple):
    """One call of attention, with its autograd graph."""

    inputs: list[Tensor]
    output: Tensor


def _create_handle(value: Any) -> Tensor:
    handle = torch.empty(1, dtype=torch.uint8, device="cpu")
    _OBJECTS[handle.untyped_storage()] = value
    return handle


def _attend(attn_metadata: AttentionMetadata, inputs: list[Tensor], options: AttentionOptions) -> Tensor:
    query, key, value, *sinks = inputs
    return attn_metadata.attend(query, key, value, replace(options, sinks=sinks[0] if sinks else None)).contiguous()


def _record(attn_metadata: AttentionMetadata, inputs: list[Tensor], options: AttentionOptions) -> _Recording:
    with autograd_inside_operator(), isolated_autograd():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        return _Recording(leaves, _attend(attn_metadata, leaves, options))


@torch.library.custom_op("verl_like::attention", mutates_args=())
def _attention(
    inputs: list[Tensor],
    metadata_handle: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    chunk_size: int | None,
    needs_grad: bool,
) -> tuple[Tensor, Tensor]:
    """Return the output, and the handle of its `_Recording`. `inputs` are the query, key and value, and any sinks."""
    attn_metadata = _OBJECTS[metadata_handle.untyped_storage()]
    options = AttentionOptions(scale, window, softcap, chunk_size)
    if not needs_grad:
        with torch.no_grad():
            return _attend(attn_metadata, inputs, options), _create_handle(None)
    recording = _record(attn_metadata, inputs, options)
    return recording.output.detach(), _create_handle(recording)


@torch.library.custom_op("verl_like::attention_backward", mutates_args=())
def _attention_backward(
    grad_output: Tensor,
    tensors: list[Tensor],
    metadata_handle: Tensor,
    recording_handle: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    chunk_size: int | None,
) -> list[Tensor]:
    """Return the gradients of `_attention`'s inputs. `tensors` are those inputs and the output."""
    recording = _OBJECTS.pop(recording_handle.untyped_storage(), None)
    # The compiler reuses the memory of what it does not save. If it saved copies, the recorded tensors are stale.
    if not recording or list(map(_locate, tensors)) != list(map(_locate, [*recording.inputs, recording.output])):
        attn_metadata = _OBJECTS[metadata_handle.untyped_storage()]
        recording = _record(attn_metadata, tensors[:-1], AttentionOptions(scale, window, softcap, chunk_size))
    with autograd_inside_operator():
        return [grad.contiguous() for grad in torch.autograd.grad(recording.output, recording.inputs, grad_output)]


def _locate(tensor: Tensor) -> tuple[int, list[int]]:
    """Return where a tensor's elements are in memory."""
    return tensor.data_ptr(), [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


@_attention.register_fake
def _attention_shapes(inputs: list[Tensor], handle: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    query, value = inputs[0], inputs[2]
    return query.new_empty(*query.shape[:2], value.shape[2]), torch.empty_like(handle)


@_attention_backward.register_fake
def _attention_backward_shapes(grad_output: Tensor, tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors[:-1]]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, metadata_handle, *ctx.settings, _ = inputs
    ctx.save_for_backward(*tensors, output[0], metadata_handle, output[1])


def _backward(ctx: Any, grad_output: Tensor, _: Any) -> tuple[list[Tensor] | None, ...]:
    *tensors, metadata_handle, recording_handle = ctx.saved_tensors
    grads = _attention_backward(grad_output, tensors, metadata_handle, recording_handle, *ctx.settings)
    return grads, None, None, None, None, None, None


_attention.register_autograd(_backward, setup_context=_save_for_backward)
