"""The variable-length kernels of FlashAttention 4, 3 and 2 and of torch, behind one interface.

Attention that is merged from several calls must give each call's backward pass the merged output and log-sum-exp, which
only the libraries' private functions take. No version guard is needed: a kernel that fails its check is not used.
"""

import importlib
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from verl_like.compat.torch import flash_attention_backward, flash_attention_forward


class FlashArguments(NamedTuple):
    """What both passes take besides the tensors. Each pair holds the queries' value, then the keys'."""

    cu_seqlens: tuple[Tensor, Tensor]
    max_seqlens: tuple[int, int]
    scale: float
    causal: bool
    window_size_left: int  # How many earlier keys a query sees, or -1 for all.
    softcap: float  # 0 for none.


class FlashLibrary(Protocol):
    """A library's kernels. The log-sum-exp is `[num_heads, num_tokens]`, all else `[tokens, heads, head_dim]`."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, arguments: FlashArguments) -> tuple[Tensor, Tensor]:
        """Return the output and its log-sum-exp."""

    def backward(
        self, qkv: tuple[Tensor, ...], output: Tensor, lse: Tensor, grad_output: Tensor, arguments: FlashArguments
    ) -> tuple[Tensor, ...]:
        """Return the gradients of the query, key and value."""


class TorchFlash:
    """Torch's own build of FlashAttention 2."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, arguments: FlashArguments) -> tuple[Tensor, Tensor]:
        """See `FlashLibrary`."""
        return flash_attention_forward(query, key, value, **self._keywords(arguments))

    def backward(
        self, qkv: tuple[Tensor, ...], output: Tensor, lse: Tensor, grad_output: Tensor, arguments: FlashArguments
    ) -> tuple[Tensor, ...]:
        """See `FlashLibrary`."""
        keywords = self._keywords(arguments)
        return flash_attention_backward(*qkv, output=output, lse=lse, grad_output=grad_output, **keywords)

    def _keywords(self, arguments: FlashArguments) -> dict[str, Any]:
        keywords = arguments._asdict()
        if keywords.pop("softcap"):
            raise NotImplementedError("it has no softcap")
        return keywords


class _FlashAttention2:
    module_name = "flash_attn.flash_attn_interface"
    lse_option = "return_attn_probs"

    def __init__(self) -> None:
        self._module = importlib.import_module(self.module_name)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, arguments: FlashArguments) -> tuple[Tensor, Tensor]:
        keywords = _build_keywords(arguments) | {"window_size": self._window(arguments), self.lse_option: True}
        output, lse, *_ = self._module.flash_attn_varlen_func(query, key, value, **keywords)
        return output, lse

    def backward(
        self, qkv: tuple[Tensor, ...], output: Tensor, lse: Tensor, grad_output: Tensor, arguments: FlashArguments
    ) -> tuple[Tensor, ...]:
        function, grads = self._module._flash_attn_varlen_backward, tuple(map(torch.empty_like, qkv))
        dropout_p = 0.0
        function(
            *(grad_output, *qkv, output, lse, *grads, *arguments.cu_seqlens, *arguments.max_seqlens),
            *(dropout_p, arguments.scale, arguments.causal),
            **self._window_keywords(function, arguments),
            softcap=arguments.softcap,
            alibi_slopes=None,
            deterministic=False,
        )
        return grads

    def _window(self, arguments: FlashArguments) -> tuple[int | None, int | None]:
        return (arguments.window_size_left, 0) if arguments.window_size_left >= 0 else (-1, -1)

    def _window_keywords(self, function: Any, arguments: FlashArguments) -> dict[str, Any]:
        """Older releases take the window as one pair."""
        left, right = window = self._window(arguments)
        if "window_size" in inspect.signature(function).parameters:
            return {"window_size": window}
        return {"window_size_left": left, "window_size_right": right}


class _FlashAttention3(_FlashAttention2):
    module_name = "flash_attn_interface"

    def backward(
        self, qkv: tuple[Tensor, ...], output: Tensor, lse: Tensor, grad_output: Tensor, arguments: FlashArguments
    ) -> tuple[Tensor, ...]:
        function, grads = self._module._flash_attn_backward, tuple(map(torch.empty_like, qkv))
        seqused = None, None
        function(
            *(grad_output, *qkv, output, lse, *arguments.cu_seqlens, *seqused, *arguments.max_seqlens, *grads),
            *(arguments.scale, arguments.causal),
            **self._window_keywords(function, arguments),
            softcap=arguments.softcap,
        )
        return grads


class _FlashAttention4(_FlashAttention2):
    module_name = "flash_attn.cute.interface"
    lse_option = "return_lse"

    def backward(
        self, qkv: tuple[Tensor, ...], output: Tensor, lse: Tensor, grad_output: Tensor, arguments: FlashArguments
    ) -> tuple[Tensor, ...]:
        function = self._module._flash_attn_bwd
        keywords = _build_keywords(arguments) | self._window_keywords(function, arguments)
        return function(*qkv, output, grad_output, lse, **keywords)

    def _window(self, arguments: FlashArguments) -> tuple[int | None, int | None]:
        return (arguments.window_size_left, 0) if arguments.window_size_left >= 0 else (None, None)


def find_libraries() -> Iterator[tuple[str, FlashLibrary]]:
    """Yield the installed releases of FlashAttention with their names, the newest first."""
    for version, library_class in ((4, _FlashAttention4), (3, _FlashAttention3), (2, _FlashAttention2)):
        try:
            library = library_class()
        except (ImportError, AttributeError):
            continue
        yield f"FlashAttention {version}", library


def _build_keywords(arguments: FlashArguments) -> dict[str, Any]:
    """The keywords that all three releases spell alike."""
    return {
        "cu_seqlens_q": arguments.cu_seqlens[0],
        "cu_seqlens_k": arguments.cu_seqlens[1],
        "max_seqlen_q": arguments.max_seqlens[0],
        "max_seqlen_k": arguments.max_seqlens[1],
        "softmax_scale": arguments.scale,
        "causal": arguments.causal,
        "softcap": arguments.softcap,
    }
