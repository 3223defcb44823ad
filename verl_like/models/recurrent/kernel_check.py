"""Chooses flash-linear-attention's kernel for a layer, after comparing it with the chunked scan on a tiny input."""

import logging
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_like.errors import describe_error
from verl_like.models.recurrent.metadata import ScanMetadata, Segment
from verl_like.models.recurrent.recurrence import Recurrence
from verl_like.models.recurrent.waves import scan_in_waves
from verl_like.platforms import flash_linear_attention
from verl_like.platforms.flash_linear_attention import LinearAttentionKernel
from verl_like.platforms.kernels import describe_mismatch, isolated_autograd

logger = logging.getLogger(__name__)

_MAX_RELATIVE_ERROR = 0.05
_warn_once = cache(logger.warning)
_selected: dict[tuple[object, ...], LinearAttentionKernel | None] = {}


def select_kernel(
    recurrence: Recurrence, inputs: Sequence[Tensor], operator: str, options: dict[str, Any], *, has_states: bool
) -> LinearAttentionKernel | None:
    """Return fla's `operator` if it computes a linear attention's `recurrence` for these heads. The choice is cached.

    It is checked as an engine uses it if `has_states`, and otherwise as a trainer does.
    """
    if not flash_linear_attention.supports(inputs[1]):
        return None
    case = recurrence, has_states, inputs[0].device, *((each.shape[1:], each.dtype) for each in inputs)
    if case not in _selected:
        try:
            kernel = flash_linear_attention.load_kernel(operator, options)
            with torch.inference_mode(False), isolated_autograd():
                check = _check_decoding if has_states else _check_training
                failure = check(kernel, recurrence, inputs) if kernel else None
        except torch.OutOfMemoryError:  # That says nothing of the kernel.
            raise
        except Exception as error:  # Its import, Triton's compiler and its own assertions each fail in their own way.
            kernel, failure = None, describe_error(error).splitlines()[0]
        if failure:
            _warn_once("flash-linear-attention's %s failed its check, so this model is slower: %s", operator, failure)
        elif not kernel:
            _warn_once("This model's recurrent layers would be faster with `pip install flash-linear-attention`.")
        _selected[case] = None if failure else kernel
    return _selected[case]


def _check_training(kernel: LinearAttentionKernel, recurrence: Recurrence, like: Sequence[Tensor]) -> str | None:
    """Compare the outputs and gradients of a prompt with two responses, which take over its state."""
    prompt = np.arange(70)
    paths = [np.concatenate([prompt, np.arange(*ends)]) for ends in ((70, 75), (75, 140))]
    metadata = ScanMetadata([Segment(prompt, 0), *(Segment(path, len(prompt)) for path in paths)], like[0].device)
    inputs = _build_inputs(like, metadata.num_tokens)

    def compute_output_and_grads(scan: Any, rows: list[Tensor]) -> list[Tensor]:
        leaves = [each.detach().requires_grad_() for each in rows]
        output = scan(leaves, metadata, None)[0].float()
        # Only of the responses, so that the prompt's first chunk has no gradient but through the state.
        grads = torch.autograd.grad(output[len(prompt) :].square().sum(), leaves)
        return [each.detach().float() for each in (output, *grads)]

    actual = compute_output_and_grads(partial(scan_in_waves, kernel), inputs)
    expected = compute_output_and_grads(recurrence.scan, [each.float() for each in inputs])
    return describe_mismatch(actual, expected, _MAX_RELATIVE_ERROR)


@torch.no_grad()
def _check_decoding(kernel: LinearAttentionKernel, recurrence: Recurrence, like: Sequence[Tensor]) -> str | None:
    """Compare a scan of two sequences from given states, and one more step of each."""
    metadata = ScanMetadata.from_lengths([70, 3], like[0].device)
    inputs = _build_inputs(like, metadata.num_tokens)
    floats = [each.float() for each in inputs]
    states = recurrence.scan(floats, metadata, recurrence.new_states(floats, 2))[1]

    def compute_outputs_and_states(scan: Any, step: Any, rows: list[Tensor]) -> list[Tensor]:
        output, final_states = scan(rows, metadata, states)
        return [output.float(), step([each[:2] for each in rows], final_states).float(), final_states]

    actual = compute_outputs_and_states(partial(scan_in_waves, kernel), kernel.step, inputs)
    expected = compute_outputs_and_states(recurrence.scan, recurrence.step, floats)
    return describe_mismatch(actual, expected, _MAX_RELATIVE_ERROR)


def _build_inputs(like: Sequence[Tensor], num_tokens: int) -> list[Tensor]:
    """Return random inputs with keys of about unit length, and a decay so slow that a wrong state shows."""
    generator = torch.Generator().manual_seed(0)
    value, query, key, log_decay, *beta = (
        torch.randn(num_tokens, *each.shape[1:], generator=generator, device="cpu") for each in like
    )
    inputs = [value, query, key * key.shape[2] ** -0.5, -log_decay.abs() / 64, *map(torch.sigmoid, beta)]
    return [each.to(original) for each, original in zip(inputs, like, strict=True)]
