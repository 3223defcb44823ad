"""The M-RoPE positions of a step's tokens. An image takes fewer positions than it has tokens, on three axes."""

from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np

from verl_like.models.vision.embeddings import VisionEmbedder
from verl_like.rollout.hf.prefix_tree import TokenIds
from verl_like.rollout.hf.request import Request
from verl_like.rollout.hf.scheduler import Chunk

_MAX_CACHED_HEADS = 256


class MRopePositions:
    """Computes the M-RoPE positions of chunks, which may start or end inside an image.

    Only a prompt's *head*, which ends just after its last image, needs the model's own rule. A later token's position
    is its index plus a delta, on every axis. So a turn that adds no image reuses the head of the turn before.
    """

    def __init__(self, vision: VisionEmbedder) -> None:
        self._vision = vision
        self._compute_head_cached = lru_cache(_MAX_CACHED_HEADS)(self._compute_head)
        self._heads: WeakKeyDictionary[Request, tuple[np.ndarray, int]] = WeakKeyDictionary()

    def compute(self, chunks: list[Chunk], positions: np.ndarray) -> np.ndarray:
        """Map the chunks' positions in their sequences, `[num_tokens]`, to M-RoPE's, `[3, num_tokens]`."""
        heads = [self._get_head(chunk.request) for chunk in chunks]
        deltas = np.repeat([delta for _, delta in heads], [len(chunk.token_ids) for chunk in chunks])
        result = np.tile(positions + deltas, (3, 1))
        offset = 0
        for chunk, (head, _) in zip(chunks, heads, strict=True):
            if chunk.start < head.shape[1]:
                within_head = head[:, chunk.start : chunk.stop]
                result[:, offset : offset + within_head.shape[1]] = within_head
            offset += len(chunk.token_ids)
        return result

    def _get_head(self, request: Request) -> tuple[np.ndarray, int]:
        if request not in self._heads:
            image_indices = np.flatnonzero(np.array(request.prompt) < 0)
            length = image_indices[-1] + 2 if len(image_indices) else 1
            self._heads[request] = self._compute_head_cached(request.prompt[:length])
        return self._heads[request]

    def _compute_head(self, token_ids: TokenIds) -> tuple[np.ndarray, int]:
        """Return a head's positions, `[3, num_tokens]`, and the delta of the tokens after it."""
        positions = self._vision.positions(token_ids).numpy()
        return positions, int(positions.max()) + 1 - len(token_ids)
