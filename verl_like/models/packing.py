"""Prompts and responses as one row of tokens, in which a beginning that several share lies once."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from verl_like.batch import Batch
from verl_like.chat.template import shared_length
from verl_like.models.vision.embeddings import Vision
from verl_like.platforms import Platform
from verl_like.platforms.attention import AttentionOptions, Spans, select_shared

_FILLER_RUN = 64

Head = Callable[[Tensor, Tensor], dict[str, Tensor]]
"""From hidden states, and which of the batch's response tokens they come before, to a value for each."""


class Packed:
    """Each sequence but for its last token, which predicts nothing. Filler rounds the length up."""

    may_have_images = True

    def __init__(self, batch: Batch, platform: Platform, device: torch.device, multiple: int = 1) -> None:
        self._platform = platform
        self._on_device = partial(torch.tensor, dtype=torch.long, device=device)
        # Where each sequence lies: the tokens that it goes on from, and its own.
        self._sequences: list[tuple[list[int], range]] = []
        token_ids: list[int] = []
        positions: list[int] = []

        def append(ids: tuple[int, ...], prefix: list[int]) -> list[int]:
            place = range(len(token_ids), len(token_ids) + len(ids))
            if ids:
                token_ids.extend(ids)
                positions.extend(range(len(prefix), len(prefix) + len(ids)))
                self._sequences.append((prefix, place))
            return [*prefix, *place]

        prompts, responses = batch["prompt_ids"], batch.split(batch["response_ids"])
        wholes = [(*prompt, *response.tolist()[:-1]) for prompt, response in zip(prompts, responses, strict=True)]
        # In sorted order, none shares more with an earlier sequence than with the one just before it.
        self._places_of: dict[tuple[int, ...], list[int]] = {(): []}
        for before, ids in pairwise([(), *sorted({*prompts, *wholes})]):
            shared = shared_length(before, ids)
            self._places_of[ids] = append(ids[shared:], self._places_of[before][:shared])
        predictors = [
            place
            for prompt, ids in zip(prompts, wholes, strict=True)
            for place in self._places_of[ids][len(prompt) - 1 :]
        ]
        while filler := min(-len(token_ids) % multiple, _FILLER_RUN):
            append((0,) * filler, [])

        self._row = token_ids
        self.token_ids, self.positions = self._on_device(token_ids), self._on_device(positions)
        # For each response token, where the token before it lies.
        self.predictors = self._on_device(predictors)
        self._spans = Spans(
            [len(own) for _, own in self._sequences],
            [len(prefix) + len(own) for prefix, own in self._sequences],
            self._on_device([place for prefix, own in self._sequences for place in (*prefix, *own)]),
        )

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        return self._platform.attention(query, key, value, self._spans, options)

    def grid_positions(self, vision: Vision) -> Tensor:
        rows = [
            vision.positions([self._row[at] for at in (*prefix, *own)])[:, len(prefix) :]
            for prefix, own in self._sequences
        ]
        return torch.cat(rows, 1).to(self.token_ids.device)

    def outputs(self, hidden: Tensor, head: Head) -> dict[str, Tensor]:
        """For every response token of the batch."""
        return head(select_shared(hidden, self.predictors), torch.arange(len(self.predictors), device=hidden.device))


def padded(batch: Batch, device: torch.device) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """For a model that cannot be packed: plain rows, and the row and column before each response token.

    Padding is on the right, where no causal model looks, so it needs no mask.
    """
    responses = [response.tolist() for response in batch.split(batch["response_ids"])]
    rows = [[*prompt, *response[:-1]] for prompt, response in zip(batch["prompt_ids"], responses, strict=True)]
    width = max(map(len, rows))
    columns = [len(row) - back for row, ids in zip(rows, responses, strict=True) for back in range(len(ids), 0, -1)]
    token_ids = torch.tensor([row + [0] * (width - len(row)) for row in rows], device=device)
    return token_ids, (batch.sequence_of_token.to(device), torch.tensor(columns, device=device))
