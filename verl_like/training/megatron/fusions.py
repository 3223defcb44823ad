"""Megatron's optional fused kernels. Each is used where its library is installed and it matches the unfused result."""

import copy
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core.transformer.moe import moe_utils
from torch import Tensor

from verl_like.compat.megatron import get_column_parallel_linear, has_apex_grad_accumulation
from verl_like.errors import describe_error
from verl_like.platforms import Platform
from verl_like.platforms.kernels import describe_mismatch, isolated_autograd

logger = logging.getLogger(__name__)

_MAX_RELATIVE_ERROR = 0.05
_WIDTH = 64


def enable_fusions(config: Any, platform: Platform, *, overridden: set[str], use_te: bool, trainable: bool) -> None:
    """Turn on the fusions of a TransformerConfig that work here, before the model is built. Overridden ones stay."""
    checks: dict[str, Callable[..., list[Tensor]]] = {}
    # Under FP8, Transformer Engine's fused kernel overwrites the gradient at the start of each schedule.
    if trainable and not config.fp8 and (use_te or has_apex_grad_accumulation()):
        checks["gradient_accumulation_fusion"] = partial(_accumulate_weight_grad, config, use_te)
    if use_te and config.num_moe_experts:
        checks["moe_permute_fusion"] = partial(_permute_and_restore, config.params_dtype)
    for name, compute in checks.items():
        if name in overridden:
            continue
        try:
            with isolated_autograd():
                actual, expected = ([x.float() for x in compute(platform.device, fused=on)] for on in (True, False))
            failure = describe_mismatch(actual, expected, _MAX_RELATIVE_ERROR)
        except Exception as error:  # Each library has its own way to say that it lacks this device or case.
            if platform.is_out_of_memory(error):
                raise
            failure = describe_error(error).splitlines()[0]
        if failure:
            logger.warning("Megatron's %s failed its check, so training is slower: %s", name, failure)
        setattr(config, name, not failure)


def _draw(*shape: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(device, dtype)


def _accumulate_weight_grad(config: Any, use_te: bool, device: torch.device, *, fused: bool) -> list[Tensor]:
    """Run a linear layer's backward pass twice, and return the float32 gradient that its weight has gathered."""
    config = copy.copy(config)
    config.gradient_accumulation_fusion, config.sequence_parallel, config.fp8 = fused, False, None
    # As an expert's, since that layer runs no collectives, which one rank's failure would leave open.
    linear = get_column_parallel_linear(use_te)(
        _WIDTH,
        _WIDTH * config.expert_tensor_parallel_size,
        config=config,
        init_method=torch.nn.init.ones_,
        gather_output=False,
        bias=False,
        skip_bias_add=False,
        is_expert=True,
    )
    weight = linear.weight
    weight.main_grad = torch.zeros_like(weight, dtype=torch.float)
    for _ in range(2):
        inputs = _draw(_WIDTH, 1, _WIDTH, device=device, dtype=config.params_dtype).requires_grad_()
        linear(inputs)[0].float().square().sum().backward()
    return [weight.main_grad if fused else weight.grad]


def _permute_and_restore(dtype: torch.dtype, device: torch.device, *, fused: bool) -> list[Tensor]:
    """Sort tokens by expert, reorder and weigh them, and sum them back, as the token dispatcher does."""
    num_tokens, num_experts, top_k = 16, 4, 2
    tokens = _draw(num_tokens, _WIDTH, device=device, dtype=dtype).requires_grad_()
    probs = _draw(num_tokens, num_experts, device=device, dtype=torch.float).requires_grad_()
    routing_map = torch.zeros_like(probs, dtype=torch.bool).scatter_(1, probs.topk(top_k).indices, True)
    rows, weights, row_map = moe_utils.permute(tokens, routing_map, probs, num_tokens * top_k, fused=fused)[:3]
    counts, order = routing_map.sum(0), torch.arange(num_experts, device=device).flip(0)
    reordered, reordered_weights = moe_utils.sort_chunks_by_idxs(rows, counts, order, weights, fused=fused)
    weighted = (reordered * reordered_weights[:, None]).to(dtype)
    rows, _ = moe_utils.sort_chunks_by_idxs(weighted, counts.flip(0), order, fused=fused)
    output = moe_utils.unpermute(rows, row_map, tokens.shape, routing_map=routing_map, fused=fused)
    return [reordered, output, *torch.autograd.grad(output.float().square().sum(), (tokens, probs))]
