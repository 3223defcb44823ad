"""`Batch`, the container of sequences that moves between roles. It is the counterpart of verl's DataProto."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor


class Batch:
    """A set of responses as named columns, with no padding.

    A column has either one entry per sequence (`[num_seqs]`, a tensor or a list), or one per response token
    (`[num_tokens]`, a flat tensor of the responses end to end, where entry t describes token t). The column's length
    says which. Every response has at least one token, so the lengths are equal only when both readings agree.

    Every batch has `length` and `prompt_ids` per sequence, and `response_ids` and `response_mask` per token. The mask
    marks the actions: the tokens that the policy generated. An image's tokens have negative ids.
    """

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self.lengths: Tensor = columns["length"]
        self.token_count = len(columns["response_ids"])
        self._columns: dict[str, Any] = {}
        for name, column in columns.items():
            self[name] = column

    @classmethod
    def from_token_ids(
        cls,
        prompts: Sequence[Sequence[int]],
        responses: Sequence[Sequence[int]],
        masks: Sequence[Sequence[int]] | None = None,
    ) -> Self:
        """Build a batch from token ids. An empty response is stored as one masked token."""
        masks = masks or [[1] * len(response) for response in responses]
        return cls(
            {
                "prompt_ids": [tuple(prompt) for prompt in prompts],
                "length": cpu_tensor([max(len(response), 1) for response in responses], torch.long),
                "response_ids": to_token_column(responses, torch.long),
                "response_mask": to_token_column(masks, torch.bool),
            }
        )

    @classmethod
    def concat(cls, batches: Sequence["Batch"]) -> Self:
        """Concatenate the sequences of batches that have the same columns."""
        return cls({name: _concat_columns([batch[name] for batch in batches]) for name in batches[0].names})

    def __len__(self) -> int:
        return len(self.lengths)

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def __getitem__(self, name: str) -> Any:
        if name not in self._columns:
            raise KeyError(f"the batch has no column {name!r}; it has {', '.join(self._columns)}")
        return self._columns[name]

    def __setitem__(self, name: str, column: Tensor | list[Any]) -> None:
        if len(column) != len(self) and not (isinstance(column, Tensor) and len(column) == self.token_count):
            raise ValueError(
                f"column {name!r} has {len(column)} entries; "
                f"it needs one per sequence ({len(self)}), or a tensor with one per token ({self.token_count})"
            )
        self._columns[name] = column

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._columns,)

    def __repr__(self) -> str:
        return f"Batch({len(self)} sequences, {self.token_count} tokens: {', '.join(self._columns)})"

    @property
    def names(self) -> list[str]:
        """The names of the columns."""
        return list(self._columns)

    @property
    def mask(self) -> Tensor:
        """The response mask, `[num_tokens]`, which is true at actions."""
        return self["response_mask"]

    @property
    def action_counts(self) -> Tensor:
        """The number of actions (unmasked tokens) in each response, `[num_seqs]`."""
        return self.sum(torch.ones_like(self["response_ids"]))

    @cached_property
    def token_to_sequence(self) -> Tensor:
        """The index of the sequence that each token belongs to, `[num_tokens]`."""
        return torch.repeat_interleave(self.lengths, output_size=self.token_count)

    @property
    def episode_ids(self) -> Tensor:
        """Each sequence's episode index, `[num_seqs]`. A row whose `branch` is above 0 shares the previous row's."""
        return (self.get("branch", torch.zeros_like(self.lengths)) == 0).cumsum(0) - 1

    def get(self, name: str, default: Any = None) -> Any:
        """Return a column, or `default` if the batch has none of that name."""
        return self._columns.get(name, default)

    def select_columns(self, names: Iterable[str]) -> Self:
        """Return a shallow copy with the four columns that every batch has, and those of `names` that exist."""
        wanted = {"length", "prompt_ids", "response_ids", "response_mask", *names}
        return type(self)({name: column for name, column in self._columns.items() if name in wanted})

    def to(self, device: torch.device) -> Self:
        """Return a batch with every tensor column on `device`."""
        return type(self)({k: v.to(device) if isinstance(v, Tensor) else v for k, v in self._columns.items()})

    def select(self, rows: Tensor | Sequence[int]) -> Self:
        """Return the sequences at the given indices, in that order, or those where a boolean tensor is true."""
        index = rows if isinstance(rows, Tensor) else self.lengths.new_tensor(rows)
        index = index.nonzero().flatten() if index.dtype == torch.bool else index
        tokens = self.token_indices(index)

        def pick(column: Any) -> Any:
            if isinstance(column, Tensor):
                return column[index if len(column) == len(self) else tokens]
            return [column[row] for row in index.tolist()]

        return type(self)({name: pick(column) for name, column in self._columns.items()})

    def token_indices(self, rows: Tensor) -> Tensor:
        """Return the positions that the tokens of the given sequences have in a per-token column."""
        lengths = self.lengths[rows]
        offsets = (self.lengths.cumsum(0)[rows] - lengths.cumsum(0)).repeat_interleave(lengths)
        return offsets + torch.arange(len(offsets), device=offsets.device)

    def rows_by(self, name: str) -> list[list[int]]:
        """Group the row indices by their value in a per-sequence column, in order of first appearance."""
        column = self[name]
        rows: dict[Any, list[int]] = {}
        for row, value in enumerate(column.tolist() if isinstance(column, Tensor) else column):
            rows.setdefault(value, []).append(row)
        return list(rows.values())

    def spread(self, values: Tensor) -> Tensor:
        """Broadcast `[num_seqs]` values to `[num_tokens]`. A per-token tensor is returned as it is."""
        return values if len(values) == self.token_count else values[self.token_to_sequence]

    def split(self, values: Tensor) -> tuple[Tensor, ...]:
        """Split a `[num_tokens]` tensor into one tensor per sequence."""
        return values.split(self.lengths.tolist())

    def masked(self, values: Tensor) -> Tensor:
        """Return per-token or per-sequence values as `[num_tokens]`, with 0 at masked tokens."""
        return torch.where(self.mask, self.spread(values), 0)

    def sum(self, values: Tensor) -> Tensor:
        """Sum values over each sequence's actions, giving `[num_seqs]`."""
        masked = self.masked(values)
        return masked.new_zeros(len(self)).index_add(0, self.token_to_sequence, masked)

    def mean(self, values: Tensor) -> Tensor:
        """Average values over each sequence's actions, giving `[num_seqs]`. A sequence with no action gets 0."""
        return self.sum(values) / self.action_counts.clamp(min=1)


def cpu_tensor(values: Any, dtype: torch.dtype) -> Tensor:
    """Build a tensor in CPU memory, whatever torch's default device is."""
    return torch.tensor(values, dtype=dtype, device="cpu")


def to_token_column(rows: Iterable[Sequence[Any]], dtype: torch.dtype) -> Tensor:
    """Build a `[num_tokens]` column from one list per response. An empty list gives one 0, as in a Batch."""
    values = chain.from_iterable(row or (0,) for row in rows)  # NumPy reads lists several times as fast as torch.
    return torch.from_numpy(np.fromiter(values, float if dtype.is_floating_point else np.int64)).to(dtype)


def _concat_columns(columns: list[Any]) -> Any:
    return torch.cat(columns) if isinstance(columns[0], Tensor) else [entry for part in columns for entry in part]
