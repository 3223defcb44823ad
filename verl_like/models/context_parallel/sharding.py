"""Context parallelism: a packed row, with its shared prompts, dealt out over several ranks."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from verl_like.batch import Batch
from verl_like.models.context_parallel.ring_attention import Block, ring_attention
from verl_like.models.packing import Head, Packed
from verl_like.models.vision.embeddings import Vision
from verl_like.parallel.collectives import exchange, sum_shares
from verl_like.platforms import Platform
from verl_like.platforms.attention import AttentionOptions, Spans, select_shared


@dataclass(frozen=True)
class Context:
    group: Any = None
    mode: str = "ulysses"

    def lay_out(self, batch: Batch, platform: Platform, device: torch.device, multiple: int = 1) -> Packed:
        """This rank's tokens, whose number is a multiple of `multiple`, and the same on every rank."""
        if self.group is None or self.group.size() == 1:
            return Packed(batch, platform, device, multiple)
        return (_Ulysses if self.mode == "ulysses" else _Ring)(batch, platform, device, multiple, self.group)


class _Share(Packed):
    """Each rank runs the head on its own tokens, and then all hold every output, so a loss sees whole sequences."""

    _group: Any

    def _keep(self, places: Tensor, length: int) -> None:
        local = torch.full_like(self.token_ids, -1).index_copy(
            0, places, torch.arange(len(places), device=places.device)
        )
        self.predictors, self._places = local[self.predictors], places
        self.token_ids, self.positions = (
            torch.nn.functional.pad(row[places], (0, length - len(places))) for row in (self.token_ids, self.positions)
        )

    def grid_positions(self, vision: Vision) -> Tensor:
        own = super().grid_positions(vision)[:, self._places]
        return torch.nn.functional.pad(own, (0, len(self.token_ids) - len(self._places)))

    def outputs(self, hidden: Tensor, head: Head) -> dict[str, Tensor]:
        mine = (self.predictors >= 0).nonzero()[:, 0]
        # One more, which is thrown away: a rank that holds only prompt must still take part in the backward pass.
        tokens = torch.cat([mine, mine.new_zeros(1)])
        outputs = head(select_shared(hidden, self.predictors[tokens].clamp(min=0)), tokens)
        wholes = {name: own.new_zeros(len(self.predictors), *own.shape[1:]) for name, own in outputs.items()}
        return {
            name: sum_shares(wholes[name].index_copy(0, mine, own[:-1]), self._group) for name, own in outputs.items()
        }


class _Ulysses(_Share):
    """A rank holds one stretch of the row. For attention it trades that for all the tokens of some heads."""

    def __init__(self, batch: Batch, platform: Platform, device: torch.device, multiple: int, group: Any) -> None:
        super().__init__(batch, platform, device, multiple * group.size())
        self._group, length = group, len(self.token_ids) // group.size()
        self._keep(torch.arange(length, device=device) + length * group.rank(), length)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        ranks = self._group.size()
        if (copies := ranks // math.gcd(ranks, key.shape[1])) > 1:
            key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
        by_head = [exchange(x.unflatten(1, (ranks, -1)).transpose(0, 1), self._group) for x in (query, key, value)]
        query, key, value = (x.flatten(0, 1) for x in by_head)
        output = super().attend(query, key, value, options).unflatten(0, (ranks, -1))
        return exchange(output, self._group).transpose(0, 1).flatten(1, 2)


class _Ring(_Share):
    """Rank r of n holds the tokens at positions r, r + n and so on, and the keys travel round.

    Dealt so, every rank has the same work, and what its queries see of any rank's keys is again plain causal attention.
    """

    def __init__(self, batch: Batch, platform: Platform, device: torch.device, multiple: int, group: Any) -> None:
        super().__init__(batch, platform, device)
        self._group, rank, ranks = group, group.rank(), group.size()
        held: list[list[int]] = [[] for _ in range(ranks)]
        local = []
        for place, position in enumerate(self.positions.tolist()):
            local.append(len(held[position % ranks]))
            held[position % ranks].append(place)
        self._blocks = [self._block(rank, source, ranks, local) for source in range(ranks)]
        longest = max(map(len, held))
        self._keep(self._on_device(held[rank]), longest + -longest % multiple)

    def _block(self, rank: int, source: int, ranks: int, local: list[int]) -> Block | None:
        queries, keys = [], []
        for prefix, own in self._sequences:
            places, first = [*prefix, *own], max(len(prefix), source)
            if positions := range(first + (rank - first) % ranks, len(places), ranks):
                queries.append([local[places[position]] for position in positions])
                keys.append([local[place] for place in places[source : positions[-1] + 1 : ranks]])
        if not queries:
            return None
        query_index, key_index = (self._on_device([at for run in runs for at in run]) for runs in (queries, keys))
        return Block(query_index, Spans(list(map(len, queries)), list(map(len, keys)), key_index))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        return ring_attention(query, key, value, self._blocks, options, self._platform, self._group)
