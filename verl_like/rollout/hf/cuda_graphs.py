"""The forward pass of a decode step, replayed from a CUDA graph, or from the CPU's counterpart of one."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_like.models.attention import compute_hidden_states
from verl_like.models.wrapper import HFModelWrapper
from verl_like.platforms.graphs import GraphCaptureError
from verl_like.rollout.hf.attention_metadata import DecodeMetadata
from verl_like.rollout.hf.kv_cache import KVCache
from verl_like.rollout.hf.recurrent.metadata import HybridMetadata
from verl_like.rollout.hf.recurrent.state_cache import StateCache

logger = logging.getLogger(__name__)


class DecodeGraphRunner:
    """Runs decode passes by graphs, which it captures for each padded batch size."""

    def __init__(self, wrapper: HFModelWrapper, kv_cache: KVCache, state_cache: StateCache | None) -> None:
        self._wrapper = wrapper
        self._kv_cache = kv_cache
        self._state_cache = state_cache
        self._platform = wrapper.platform
        self._is_capturable = True
        self.reset_graphs()

    def reset_graphs(self) -> None:
        """Drop the graphs. They hold the addresses of the weights and the caches, and the block tables' shape."""
        self._graphs: dict[int, tuple[Tensor, Callable[[], Tensor]]] = {}  # By size: static inputs, and replay.
        self._graph_pool = self._platform.create_graph_pool() if self._is_capturable else None
        self._static_block_tables: Tensor | None = None

    def try_replay(self, inputs: np.ndarray, block_tables: np.ndarray) -> Tensor | None:
        """Return the hidden states, `[num_tokens, hidden_size]`, or None if there can be no graph.

        `inputs` is as `DecodeMetadata` describes it, with a last row of state slots if the model has any. The result
        stays valid until the next call.
        """
        if self._static_block_tables is not None and self._static_block_tables.shape != block_tables.shape:
            self.reset_graphs()
        if self._graph_pool:
            try:
                return self._replay(inputs, block_tables)
            except GraphCaptureError as error:
                logger.warning("Decoding without graphs, and so slower, since %s.", error)
                self._is_capturable = False
                self.reset_graphs()
        return None

    def _replay(self, inputs: np.ndarray, block_tables: np.ndarray) -> Tensor:
        assert self._graph_pool
        device = self._platform.device
        num_tokens = inputs.shape[1]
        graph_size = self._platform.graph_size(num_tokens)
        # Zeros are tokens of the row, the block and the state slot that no sequence has.
        padded_inputs = torch.from_numpy(np.pad(inputs, [(0, 0), (0, graph_size - num_tokens)]))
        if self._static_block_tables is None:
            self._static_block_tables = torch.empty(block_tables.shape, dtype=torch.int32, device=device)
        self._static_block_tables.copy_(torch.from_numpy(block_tables), non_blocking=True)
        if graph_size not in self._graphs:
            static_inputs = padded_inputs.to(device, non_blocking=True)
            forward = partial(self._forward, static_inputs, self._static_block_tables)
            dry_run = self._state_cache.dry_run if self._state_cache else nullcontext
            if self._state_cache and not self._graphs:
                with dry_run():  # If a layer refuses a graph, the layers before it must not have advanced their states.
                    forward()
            self._graphs[graph_size] = static_inputs, self._graph_pool.capture(forward, dry_run)
        static_inputs, replay = self._graphs[graph_size]
        static_inputs.copy_(padded_inputs, non_blocking=True)
        return replay()[:num_tokens]

    def _forward(self, inputs: Tensor, block_tables: Tensor) -> Tensor:
        attention_inputs = inputs[:-1] if self._state_cache else inputs
        metadata: Any = DecodeMetadata(attention_inputs, block_tables, self._kv_cache, self._platform)
        if self._state_cache:
            metadata = HybridMetadata(metadata, self._state_cache, inputs[-1])
        return compute_hidden_states(self._wrapper.model, metadata, self._wrapper.vision)
