"""Intercepting a router's `topk`, which is the one step that all of Transformers' MoE routers have in common."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_TOPK = (torch.topk, Tensor.topk)
_MASKED_FILL = (torch.masked_fill, Tensor.masked_fill)

Choose = Callable[[Tensor], Tensor | None]
"""Gets the experts that a router chose, `[num_tokens, top_k]`. Returns those to use instead, or None to keep them."""


class Router(NamedTuple):
    """The `topk` call that chooses the experts of one MoE layer."""

    module: nn.Module  # The innermost module that makes the call.
    call_index: int  # Among the `topk` calls of its forward pass. A router with expert groups first ranks those.
    layer: int  # The index of its decoder layer.
    num_experts: int
    top_k: int


class TopKObserver(TorchFunctionMode):
    """Passes the scores and the indices of every `topk` call to a function."""

    def __init__(self, observe: Callable[[Tensor, Tensor], None]) -> None:
        super().__init__()
        self._observe = observe

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in _TOPK:
            self._observe(args[0], result.indices)
        return result


class TopKOverride(TorchFunctionMode):
    """Lets a function see and replace a router's choice, in each of its forward passes until `remove`.

    The router gets its own scores at the new experts, and goes on to compute the gate weights as it always does. So it
    still has a gradient.
    """

    def __init__(self, router: Router, choose: Choose) -> None:
        super().__init__()
        self._router, self._choose = router, choose
        self._num_calls = 0
        self._last_fill: tuple[Tensor, Tensor] | None = None  # The input and the result of a `masked_fill`.
        self._hooks = [
            router.module.register_forward_pre_hook(self._start),
            # Activation recomputation ends a forward pass early, by an exception.
            router.module.register_forward_hook(self._stop, always_call=True),
        ]

    def remove(self) -> None:
        """Leave the router as it was."""
        for hook in self._hooks:
            hook.remove()

    def _start(self, *_: Any) -> None:
        self._num_calls = 0
        self.__enter__()

    def _stop(self, *_: Any) -> None:
        self.__exit__(None, None, None)
        self._last_fill = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in _MASKED_FILL:
            self._last_fill = args[0], result
        elif func in _TOPK:
            self._num_calls += 1
            if self._num_calls == self._router.call_index + 1:
                return self._override(args[0], result)
        return result

    def _override(self, scores: Tensor, own: Any) -> Any:
        chosen = self._choose(own.indices.reshape(-1, self._router.top_k))
        if chosen is None:
            return own
        # Group-limited routing masks the experts outside its own best groups, where the new ones may be.
        if self._last_fill and self._last_fill[1] is scores:
            scores = self._last_fill[0]
        indices = chosen.view(own.indices.shape)
        return type(own)((scores.gather(-1, indices), indices))
