"""The model runner: a decode pass, replayed from a CUDA graph where the platform has them."""

import logging
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from verl_like.models.attention import hidden_states
from verl_like.models.network import Network
from verl_like.platforms.attention import round_up
from verl_like.platforms.graphs import NotCapturable
from verl_like.platforms.kernels import BLOCK_SIZE
from verl_like.rollout.hf.blocks import PADDING
from verl_like.rollout.hf.cache import KVCache
from verl_like.rollout.hf.layouts import Decode

logger = logging.getLogger(__name__)

# Every weight update ends the graphs, so there are few: for the powers of two between these, then for multiples.
_FEWEST_TOKENS, _TOKENS_STEP = 8, 256
_PADDING_TOKEN = [[0], [PADDING], [0], [PADDING * BLOCK_SIZE], [0]]


class DecodeRunner:
    def __init__(self, network: Network, cache: KVCache) -> None:
        self._network, self._cache, self._platform = network, cache, network.platform
        self._is_capturable = True
        self.forget_graphs()

    def forget_graphs(self) -> None:
        """A graph holds the addresses of the weights and of the cache, and the shape of the block tables."""
        self._graphs: dict[int, tuple[Tensor, Callable[[], Tensor]]] = {}
        self._pool = self._platform.graph_pool() if self._is_capturable else None
        self._tables: Tensor | None = None

    def __call__(self, tokens: np.ndarray, block_tables: np.ndarray) -> Tensor:
        """The hidden states of the tokens that `Decode` describes. They last until the next call."""
        if self._pool:
            try:
                return self._replay(tokens, block_tables)
            except NotCapturable as error:
                logger.warning("Decoding without CUDA graphs, and so slower, since %s.", error)
                self._is_capturable = False
                self.forget_graphs()
        return self._run(*(torch.from_numpy(each).to(self._platform.device) for each in (tokens, block_tables)))

    def _replay(self, tokens: np.ndarray, block_tables: np.ndarray) -> Tensor:
        assert self._pool
        count, device = tokens.shape[1], self._platform.device
        size = min(max(2 ** (count - 1).bit_length(), _FEWEST_TOKENS), round_up(count, _TOKENS_STEP))
        padded = torch.from_numpy(np.concatenate([tokens, np.repeat(_PADDING_TOKEN, size - count, 1)], 1))
        if self._tables is None:
            self._tables = torch.empty(block_tables.shape, dtype=torch.int32, device=device)
        self._tables.copy_(torch.from_numpy(block_tables), non_blocking=True)
        if size not in self._graphs:
            given = padded.to(device)
            self._graphs[size] = given, self._pool.capture(partial(self._run, given, self._tables))
        given, replay = self._graphs[size]
        given.copy_(padded, non_blocking=True)
        return replay()[:count]

    def _run(self, tokens: Tensor, block_tables: Tensor) -> Tensor:
        layout = Decode(tokens, block_tables, self._cache, self._platform)
        return hidden_states(self._network.model, layout, self._network.vision)
