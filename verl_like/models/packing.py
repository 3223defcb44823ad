"""Prefix-tree sequence packing: a batch becomes one row of tokens, in which each shared prefix appears once.

This does the job of verl's `use_remove_padding`, and also computes a group's prompt once instead of once per response.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from verl_like.batch import Batch
from verl_like.models.vision.embeddings import VisionEmbedder
from verl_like.platforms import Platform
from verl_like.platforms.attention import AttentionOptions, VarlenMetadata, select_shared
from verl_like.prefix import common_prefix_length

_MAX_PADDING_SEGMENT = 64

HeadFunction = Callable[[Tensor, Tensor], dict[str, Tensor]]
"""Maps hidden states `[n, hidden_size]`, and the indices `[n]` of the response tokens they predict, to outputs."""


class PackedBatch:
    """A batch after sequence packing, which is also the `AttentionMetadata` of its forward pass.

    A sequence's last token is left out, since it predicts nothing. The row is padded to a multiple of `multiple`.
    `token_ids` and `positions` are `[num_tokens]`. `logit_indices`, `[num_response_tokens]`, gives for each response
    token the index of the token before it, whose hidden state predicts it.
    """

    may_have_images = True

    def __init__(self, batch: Batch, platform: Platform, device: torch.device, multiple: int = 1) -> None:
        self._platform = platform
        self._index_tensor = partial(torch.tensor, dtype=torch.long, device=device)
        # The edges of the prefix tree, as indices into the row: the prefix that a segment continues, and its tokens.
        self._segments: list[tuple[list[int], range]] = []
        token_ids: list[int] = []
        positions: list[int] = []

        def append_segment(ids: tuple[int, ...], prefix: list[int]) -> list[int]:
            suffix = range(len(token_ids), len(token_ids) + len(ids))
            if ids:
                token_ids.extend(ids)
                positions.extend(range(len(prefix), len(prefix) + len(ids)))
                self._segments.append((prefix, suffix))
            return [*prefix, *suffix]

        prompts, responses = batch["prompt_ids"], batch.split(batch["response_ids"])
        sequences = [(*prompt, *response.tolist()[:-1]) for prompt, response in zip(prompts, responses, strict=True)]
        self._indices_of: dict[tuple[int, ...], list[int]] = {(): []}
        # In sorted order, a sequence shares its longest prefix with the one just before it.
        for previous, ids in pairwise([(), *sorted({*prompts, *sequences})]):
            prefix_length = common_prefix_length(previous, ids)
            self._indices_of[ids] = append_segment(ids[prefix_length:], self._indices_of[previous][:prefix_length])
        indices_before_responses = [
            index
            for prompt, ids in zip(prompts, sequences, strict=True)
            for index in self._indices_of[ids][len(prompt) - 1 :]
        ]
        while padding := min(-len(token_ids) % multiple, _MAX_PADDING_SEGMENT):
            append_segment((0,) * padding, [])

        self._all_token_ids = token_ids
        self.token_ids = self._index_tensor(token_ids)
        self.positions = self._index_tensor(positions)
        self.logit_indices = self._index_tensor(indices_before_responses)
        query_lengths = [len(suffix) for _, suffix in self._segments]
        key_lengths = [len(prefix) + len(suffix) for prefix, suffix in self._segments]
        key_indices = self._index_tensor([index for prefix, suffix in self._segments for index in (*prefix, *suffix)])
        self._varlen_metadata = VarlenMetadata(query_lengths, key_lengths, key_indices)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Compute variable-length causal attention, in which each segment also sees its prefix."""
        return self._platform.attention(query, key, value, self._varlen_metadata, options)

    def mrope_positions(self, vision: VisionEmbedder) -> Tensor:
        """Return the M-RoPE positions, `[3, num_tokens]`."""
        segments = [
            vision.positions([self._all_token_ids[index] for index in (*prefix, *suffix)])[:, len(prefix) :]
            for prefix, suffix in self._segments
        ]
        return torch.cat(segments, 1).to(self.token_ids.device)

    def apply_head(self, hidden: Tensor, head: HeadFunction) -> dict[str, Tensor]:
        """Run a head on the row's hidden states, `[num_tokens, hidden_size]`. Outputs are `[num_response_tokens]`."""
        tokens = torch.arange(len(self.logit_indices), device=hidden.device)
        return head(select_shared(hidden, self.logit_indices), tokens)


def pad_batch(batch: Batch, device: torch.device) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Pad a batch for a model that does not support sequence packing.

    Returns the token ids, `[batch_size, max_length]`, and the row and column that predict each response token. Padding
    is on the right, where a causal model never looks, so no attention mask is needed.
    """
    responses = [response.tolist() for response in batch.split(batch["response_ids"])]
    rows = [[*prompt, *response[:-1]] for prompt, response in zip(batch["prompt_ids"], responses, strict=True)]
    max_length = max(map(len, rows))
    columns = [
        column
        for row, response in zip(rows, responses, strict=True)
        for column in range(len(row) - len(response), len(row))
    ]
    token_ids = torch.tensor([row + [0] * (max_length - len(row)) for row in rows], device=device)
    return token_ids, (batch.token_to_sequence.to(device), torch.tensor(columns, device=device))
