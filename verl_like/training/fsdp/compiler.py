"""`torch.compile` of one decoder layer at a time, with the number of tokens dynamic, and the check of its results.

Layers of one kind share a graph, since a layer's weights are among the graph's inputs.
"""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from verl_like.compat.torch import allow_graphs, is_compile_error, mark_dynamic, supported_inductor_options
from verl_like.errors import describe_error
from verl_like.platforms import Platform
from verl_like.platforms.kernels import describe_mismatch
from verl_like.training.fsdp.opaque_attention import OpaqueAttention

_BACKEND: Any = "inductor"
_INDUCTOR_OPTIONS = {
    # Kernels that are chosen by timing them would round differently in a resumed run.
    "deterministic": True,
    # Fused kernels round where eager mode does, so that passes with and without gradients agree on a log-prob.
    "emulate_precision_casts": True,
    # It is chosen by the number of tokens, and would recompile when that crosses a threshold.
    "triton.mix_order_reduction": False,
}
# Up to five kinds of layer, each with gradients, with recomputation, without gradients, and without its LoRA adapter.
_MAX_GRAPHS = 20
_MAX_RELATIVE_ERROR = {torch.float32: 0.01, torch.bfloat16: 0.05, torch.float16: 0.05}


@dataclass(frozen=True)
class LayerCall:
    """A call of a decoder layer's `forward`, or its attention block's. `hidden` is `[1, num_tokens, hidden_size]`."""

    function: Callable[..., Any]
    module: nn.Module
    hidden: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def bind(cls, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Self:
        """Describe a call of the bound method `forward`."""
        kwargs = dict(kwargs)
        hidden = args[0] if args else kwargs.pop("hidden_states")
        return cls(forward.__func__, forward.__self__, hidden, args[1:], kwargs)

    @property
    def num_tokens(self) -> int:
        """The length of the packed row."""
        return self.hidden.shape[1]

    def run(self, recompute: bool) -> Any:
        """Make the call eagerly."""
        return _run_layer(self.function, self.module, self.hidden, self.args, self.kwargs, recompute)


def _run_layer(
    function: Callable[..., Any],
    module: nn.Module,
    hidden: Tensor,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    recompute: bool,
) -> Any:
    def forward(hidden: Tensor) -> Any:
        return function(module, hidden, *args, **kwargs)

    # Inside the graph, the compiler recomputes only what the backward pass reads, which leaves out the last matmul.
    return checkpoint(forward, hidden, use_reentrant=False) if recompute else forward(hidden)


class LayerCompiler:
    """The compiled graphs of one model. `failure` says why it must not be used, once it has failed."""

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self.failure: str | None = None
        # Torch keeps and counts graphs by code object, so each model gets a copy of its own.
        own_run_layer = FunctionType(_run_layer.__code__.replace(), _run_layer.__globals__)
        options = supported_inductor_options(_INDUCTOR_OPTIONS)
        self._compiled = torch.compile(own_run_layer, fullgraph=True, dynamic=False, backend=_BACKEND, options=options)

    def try_run(self, call: LayerCall, recompute: bool) -> Any:
        """Make the call compiled. If it needs a new graph that does not compile, set `failure` and return None."""
        try:
            return self._run(call, recompute)
        except Exception as error:
            if not is_compile_error(error) or self._platform.is_out_of_memory(error):
                raise
            self.failure = _summarize(error)
            return None

    def check(self, call: LayerCall, recompute_choices: list[bool]) -> None:
        """Compare a compiled call with the eager one, and set `failure` if they differ or the first one raises.

        The outputs are compared without gradients, and then the gradients with each of `recompute_choices`.
        """
        trained = [parameter for parameter in call.module.parameters() if parameter.requires_grad]

        def compute_grads(run: Callable[[LayerCall], Any]) -> list[Tensor]:
            hidden = call.hidden.detach().requires_grad_()
            with torch.enable_grad():
                output = _first(run(replace(call, hidden=hidden)))
            grad_hidden, *grads = torch.autograd.grad(
                output, [hidden, *trained], call.hidden.flip(-1), materialize_grads=True
            )
            # Together, since some are zero but for rounding, such as that of the keys' bias.
            return [output.detach(), grad_hidden, torch.cat([grad.flatten() for grad in grads])]

        def compare(actual: list[Tensor], expected: list[Tensor]) -> None:
            tolerance = _MAX_RELATIVE_ERROR[call.hidden.dtype]
            if not all(map(torch.equal, actual, expected)):  # All zeros would have no relative error.
                self.failure = self.failure or describe_mismatch(actual, expected, tolerance)

        try:
            # The eager call comes first, since a kernel's first call checks it, which cannot be traced.
            expected = [_first(call.run(recompute=False))]
            compare([_first(self._run(call, recompute=False))], expected)
            if trained and recompute_choices:
                expected = compute_grads(partial(LayerCall.run, recompute=False))
                for recompute in recompute_choices:
                    compare(compute_grads(partial(self._run, recompute=recompute)), expected)
        except Exception as error:  # Inductor may also lack a C compiler, or Triton's support for this device.
            if self._platform.is_out_of_memory(error):  # That says nothing of the compiler.
                raise
            self.failure = _summarize(error)

    def _run(self, call: LayerCall, recompute: bool) -> Any:
        hidden, has_grad = call.hidden, torch.is_grad_enabled()
        if has_grad and not hidden.requires_grad and any(each.requires_grad for each in call.module.parameters()):
            hidden = hidden.detach().requires_grad_()  # So that LoRA's first layer needs no graph of its own.
        kwargs = call.kwargs | {"attn_metadata": OpaqueAttention(call.kwargs["attn_metadata"])}
        _mark_tokens_dynamic([hidden, call.args, list(kwargs.values())], call.num_tokens)
        with allow_graphs(_MAX_GRAPHS):
            return self._compiled(call.function, call.module, hidden, call.args, kwargs, recompute and has_grad)


def _mark_tokens_dynamic(value: Any, num_tokens: int) -> None:
    """Mark the token dimension of each tensor in nested lists and tuples. It is the first of that size."""
    if isinstance(value, list | tuple):
        for each in value:
            _mark_tokens_dynamic(each, num_tokens)
    elif isinstance(value, Tensor) and num_tokens in value.shape:
        mark_dynamic(value, value.shape.index(num_tokens))


def _first(output: Any) -> Tensor:
    """Return the hidden states from what a layer or an attention block returns."""
    return output if isinstance(output, Tensor) else output[0]


def _summarize(error: Exception) -> str:
    """Describe an error in one line. The compiler's run to pages, and their first line seldom has the cause."""
    return textwrap.shorten(describe_error(error), 400)
