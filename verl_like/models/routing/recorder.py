"""The engine's side of routing replay: a record of the experts that each forward pass chose."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from verl_like.models.routing.routers import RunModel, find_routers
from verl_like.models.routing.topk import Router, TopKOverride


class RouterRecorder:
    """Keeps the choices of a model's routers in its last forward pass. Build it while the model has dummy weights.

    A pass of up to `max_graph_tokens` writes them to a buffer that never moves, so a CUDA graph can capture it.
    """

    def __init__(
        self, run_model: RunModel, decoder_layers: Sequence[nn.Module], device: torch.device, max_graph_tokens: int
    ) -> None:
        routers = find_routers(run_model, decoder_layers)
        shape = len(decoder_layers), max_graph_tokens, routers[0].top_k
        self._static_buffer = self._long_buffer = torch.zeros(shape, dtype=torch.int16, device=device)
        for router in routers:
            TopKOverride(router, partial(self._record, router))

    def read(self, num_tokens: int) -> np.ndarray:
        """Fetch the experts of the last pass's first tokens, `[num_tokens, num_decoder_layers, top_k]`, in int16."""
        return self._get_buffer(num_tokens)[:, :num_tokens].to("cpu", copy=True).numpy().swapaxes(0, 1)

    def _record(self, router: Router, chosen: Tensor) -> None:
        self._get_buffer(len(chosen))[router.layer, : len(chosen)].copy_(chosen)

    def _get_buffer(self, num_tokens: int) -> Tensor:
        num_layers, max_graph_tokens, top_k = self._static_buffer.shape
        if num_tokens <= max_graph_tokens:
            return self._static_buffer
        if num_tokens > self._long_buffer.shape[1]:
            self._long_buffer = self._static_buffer.new_zeros(num_layers, num_tokens, top_k)
        return self._long_buffer
