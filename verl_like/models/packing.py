"""Prefix-tree sequence packing: a batch becomes one row of tokens, in which each shared prefix appears once.

This does the job of verl's `use_remove_padding`, and also computes a group's prompt once instead of once per response.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from verl_like.batch import Batch
from verl_like.batch.routed_experts import ROUTED_EXPERTS, mix_in_routing, place_routed_experts
from verl_like.models.recurrent.metadata import ScanMetadata, Segment
from verl_like.models.recurrent.recurrence import Recurrence
from verl_like.models.vision.embeddings import VisionEmbedder
from verl_like.platforms import Platform
from verl_like.platforms.attention import AttentionOptions, VarlenMetadata, select_shared
from verl_like.platforms.sparse_attention import Indexer, select_varlen_keys
from verl_like.platforms.transfer import upload
from verl_like.prefix import common_array_prefix_length, sort_key

_MAX_PADDING_SEGMENT = 64
_EMPTY = np.empty(0, np.int64)

HeadFunction = Callable[[Tensor, Tensor], dict[str, Tensor]]
"""Maps hidden states `[n, hidden_size]`, and the indices `[n]` of the response tokens they predict, to outputs."""


class PrefixTree:
    """A batch's packed row on the host, in depth-first order. `PackedBatch` describes its arrays."""

    def __init__(self, batch: Batch, multiple: int = 1) -> None:
        self.segments: list[Segment] = []
        self.num_tokens = 0

        def append_segment(length: int, prefix: np.ndarray) -> np.ndarray:
            path = np.concatenate([prefix, np.arange(self.num_tokens, self.num_tokens + length)])
            if length:
                self.segments.append(Segment(path, len(prefix)))
                self.num_tokens += length
            return path

        prompts, sequences = _build_sequences(batch)
        labels = _label_tokens(batch, sequences)
        if ROUTED_EXPERTS in batch:
            prompts = [each[: len(prompt)] for each, prompt in zip(labels, batch["prompt_ids"], strict=True)]
        path_of, path = {b"": _EMPTY}, _EMPTY
        for key, length, prefix_length in _sort_depth_first([*prompts, *labels]):
            path = path_of[key] = append_segment(length - prefix_length, path[:prefix_length])
        while padding := min(-self.num_tokens % multiple, _MAX_PADDING_SEGMENT):
            append_segment(padding, _EMPTY)

        self.paths = [path_of[sort_key(each)] for each in labels]  # The indices in the row of each sequence's tokens.
        self.token_ids = np.zeros(self.num_tokens, np.int64)
        for path, ids in zip(self.paths, sequences, strict=True):
            self.token_ids[path] = ids
        self.positions = np.concatenate([_EMPTY, *(np.arange(start, len(path)) for path, start in self.segments)])
        before_responses = (path[-length:] for path, length in zip(self.paths, batch.lengths.tolist(), strict=True))
        self.logit_indices = np.concatenate([_EMPTY, *before_responses])

    def build_varlen_metadata(self, device: torch.device) -> VarlenMetadata:
        """Describe the segments as sequences, each of which also attends to its prefix."""
        key_lengths = [len(path) for path, _ in self.segments]
        query_lengths = [len(path) - prefix_length for path, prefix_length in self.segments]
        key_index = np.concatenate([_EMPTY, *(path for path, _ in self.segments)])
        return VarlenMetadata(query_lengths, key_lengths, torch.from_numpy(key_index), device)


class PackedBatch:
    """A batch after sequence packing, which is also the `AttentionMetadata` of its forward pass.

    A sequence's last token is left out, since it predicts nothing. The row is padded to a multiple of `multiple`.
    `token_ids` and `positions` are `[num_tokens]`. `logit_indices`, `[num_response_tokens]`, gives for each response
    token the index of the token before it, whose hidden state predicts it.
    """

    def __init__(self, batch: Batch, platform: Platform, device: torch.device, multiple: int = 1) -> None:
        self._platform = platform
        self._tree = tree = PrefixTree(batch, multiple)
        self._varlen_metadata = tree.build_varlen_metadata(device)
        self._scan_metadata = ScanMetadata(tree.segments, device)
        self.may_have_images = bool((tree.token_ids < 0).any())
        self.token_ids, self.positions, self.logit_indices = upload(
            [tree.token_ids, tree.positions, tree.logit_indices], device
        )
        self._routed_experts = place_routed_experts(batch, tree.paths, tree.num_tokens)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Compute variable-length causal attention, in which each segment also sees its prefix."""
        return self._platform.attention(query, key, value, self._varlen_metadata, options)

    def recur(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        """Run a recurrence over the row, in which each segment starts from the state after its prefix."""
        return recurrence.scan(inputs, self._scan_metadata)[0]

    def select_keys(self, indexer: Indexer) -> Tensor | None:
        """Select each token's keys for sparse attention, among those of its segment and its prefix."""
        return self._select_top_k(indexer) if max(self._varlen_metadata.seqlens_k) > indexer.top_k else None

    def _select_top_k(self, indexer: Indexer) -> Tensor:
        sizes = self._platform.attention_blocks
        return select_varlen_keys(indexer, indexer.compute_keys(), self._varlen_metadata, sizes)

    def mrope_positions(self, vision: VisionEmbedder) -> Tensor:
        """Return the M-RoPE positions, `[3, num_tokens]`."""
        tree = self._tree
        if not self.may_have_images:
            return upload([np.tile(tree.positions, (3, 1))], self.token_ids.device)[0]
        segments = [vision.positions(tree.token_ids[path].tolist())[:, start:] for path, start in tree.segments]
        return upload([torch.cat(segments, 1)], self.token_ids.device)[0]

    def upload_routed_experts(self) -> Tensor | None:
        """Return the experts that the engine chose, `[num_tokens, num_decoder_layers, top_k]`, if the batch has any."""
        return None if self._routed_experts is None else upload([self._routed_experts], self.token_ids.device)[0]

    def apply_head(self, hidden: Tensor, head: HeadFunction) -> dict[str, Tensor]:
        """Run a head on the row's hidden states, `[num_tokens, hidden_size]`. Outputs are `[num_response_tokens]`."""
        tokens = torch.arange(len(self.logit_indices), device=hidden.device)
        return head(select_shared(hidden, self.logit_indices), tokens)


def pad_batch(batch: Batch, device: torch.device) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Pad a batch for a model that does not support sequence packing.

    Returns the token ids, `[batch_size, max_length]`, and the row and column that predict each response token. Padding
    is on the right, where a causal model never looks, so no attention mask is needed.
    """
    _, sequences = _build_sequences(batch)
    padded = np.zeros((len(sequences), max(map(len, sequences))), np.int64)
    columns = []
    for row, ids, length in zip(padded, sequences, batch.lengths.tolist(), strict=True):
        row[: len(ids)] = ids
        columns.append(np.arange(len(ids) - length, len(ids)))
    token_ids, row_index, column_index = upload([padded, batch.token_to_sequence, np.concatenate(columns)], device)
    return token_ids, (row_index, column_index)


def count_computed_tokens(batch: Batch, uses_packing: bool) -> int:
    """Count the tokens that a forward pass over a micro-batch runs, without any padding."""
    if uses_packing:
        labels = _label_tokens(batch, _build_sequences(batch)[1])
        return sum(length - prefix_length for _, length, prefix_length in _sort_depth_first(labels))
    return sum(map(len, batch["prompt_ids"])) + batch.token_count - len(batch)


def _build_sequences(batch: Batch) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the distinct prompts, and each row's inputs: its prompt and all but the last token of its response."""
    prompts = {ids: np.fromiter(ids, np.int64, len(ids)) for ids in set(batch["prompt_ids"])}
    rows = zip(batch["prompt_ids"], batch.split(batch["response_ids"]), strict=True)
    return list(prompts.values()), [np.concatenate([prompts[ids], response.numpy()[:-1]]) for ids, response in rows]


def _label_tokens(batch: Batch, sequences: list[np.ndarray]) -> list[np.ndarray]:
    """Return what must be equal for rows to share a token: its id and, under routing replay, its experts."""
    return list(map(mix_in_routing, sequences, batch[ROUTED_EXPERTS])) if ROUTED_EXPERTS in batch else sequences


def _sort_depth_first(sequences: list[np.ndarray]) -> Iterator[tuple[bytes, int, int]]:
    """Yield each distinct sequence's sort key, its length, and the length that it shares with the one before it.

    In sorted order, that is the longest prefix that it shares with any before it.
    """
    ids_of = {sort_key(ids): ids for ids in (_EMPTY, *sequences)}
    for previous, key in pairwise(sorted(ids_of)):
        yield key, len(ids_of[key]), common_array_prefix_length(ids_of[previous], ids_of[key])
