"""The one container that moves between roles."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor


class Batch:
    """Named columns over a set of responses, with no padding.

    A column has one entry per sequence (a tensor or a list), or one per response token (a flat tensor, the responses
    end to end, where entry t describes token t). Its length says which. Every response has at least one token, so
    the two lengths are equal only when the two readings are.

    Always present: `length` and `prompt_ids` per sequence; `response_ids` and `response_mask` per token. The mask
    marks the tokens that the policy produced, here called actions. An image's tokens have negative ids.
    """

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self.lengths: Tensor = columns["length"]
        self.token_count = len(columns["response_ids"])
        self._columns: dict[str, Any] = {}
        for name, column in columns.items():
            self[name] = column

    @classmethod
    def of(
        cls,
        prompts: Sequence[Sequence[int]],
        responses: Sequence[Sequence[int]],
        masks: Sequence[Sequence[int]] | None = None,
    ) -> Self:
        """Build a batch from token ids. An empty response is held as one masked token."""
        masks = masks or [[1] * len(response) for response in responses]
        return cls(
            {
                "prompt_ids": [tuple(prompt) for prompt in prompts],
                "length": host_tensor([max(len(response), 1) for response in responses], torch.long),
                "response_ids": flatten(responses, torch.long),
                "response_mask": flatten(masks, torch.bool),
            }
        )

    @classmethod
    def concat(cls, batches: Sequence["Batch"]) -> Self:
        return cls({name: _join([batch[name] for batch in batches]) for name in batches[0].names})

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
        return list(self._columns)

    @property
    def mask(self) -> Tensor:
        return self["response_mask"]

    @property
    def action_counts(self) -> Tensor:
        return self.sum(torch.ones_like(self["response_ids"]))

    @cached_property
    def sequence_of_token(self) -> Tensor:
        return torch.repeat_interleave(self.lengths, output_size=self.token_count)

    @property
    def episodes(self) -> Tensor:
        """Per sequence: the number of its episode. A row whose `branch` is above 0 belongs to the one before it."""
        return (self.get("branch", torch.zeros_like(self.lengths)) == 0).cumsum(0) - 1

    def get(self, name: str, default: Any = None) -> Any:
        return self._columns.get(name, default)

    def only(self, names: Iterable[str]) -> Self:
        """The columns that are always present, and those of `names` that exist."""
        wanted = {"length", "prompt_ids", "response_ids", "response_mask", *names}
        return type(self)({name: column for name, column in self._columns.items() if name in wanted})

    def to(self, device: torch.device) -> Self:
        return type(self)({k: v.to(device) if isinstance(v, Tensor) else v for k, v in self._columns.items()})

    def select(self, rows: Tensor | Sequence[int]) -> Self:
        """The sequences at the given indices, in that order, or where a boolean tensor is true."""
        index = rows if isinstance(rows, Tensor) else self.lengths.new_tensor(rows)
        index = index.nonzero().flatten() if index.dtype == torch.bool else index
        tokens = self.tokens_of(index)

        def pick(column: Any) -> Any:
            if isinstance(column, Tensor):
                return column[index if len(column) == len(self) else tokens]
            return [column[row] for row in index.tolist()]

        return type(self)({name: pick(column) for name, column in self._columns.items()})

    def tokens_of(self, rows: Tensor) -> Tensor:
        """Where the tokens of the given sequences lie in a per-token column."""
        lengths = self.lengths[rows]
        shift = (self.lengths.cumsum(0)[rows] - lengths.cumsum(0)).repeat_interleave(lengths)
        return shift + torch.arange(len(shift), device=shift.device)

    def rows_by(self, name: str) -> list[list[int]]:
        """The rows that share each value of a per-sequence column, in order of first appearance."""
        column, rows = self[name], dict[Any, list[int]]()
        for row, value in enumerate(column.tolist() if isinstance(column, Tensor) else column):
            rows.setdefault(value, []).append(row)
        return list(rows.values())

    def spread(self, values: Tensor) -> Tensor:
        """Give each token its sequence's value. A per-token tensor passes through."""
        return values if len(values) == self.token_count else values[self.sequence_of_token]

    def split(self, values: Tensor) -> tuple[Tensor, ...]:
        """Cut a per-token tensor into one piece per sequence."""
        return values.split(self.lengths.tolist())

    def masked(self, values: Tensor) -> Tensor:
        """Per token: the value at actions, and 0 elsewhere."""
        return torch.where(self.mask, self.spread(values), 0)

    def sum(self, values: Tensor) -> Tensor:
        """Per sequence: the sum over its actions."""
        masked = self.masked(values)
        return masked.new_zeros(len(self)).index_add(0, self.sequence_of_token, masked)

    def mean(self, values: Tensor) -> Tensor:
        """Per sequence: the mean over its actions, or 0 if it has none."""
        return self.sum(values) / self.action_counts.clamp(min=1)


def host_tensor(values: Any, dtype: torch.dtype) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu")


def flatten(rows: Iterable[Sequence[Any]], dtype: torch.dtype) -> Tensor:
    """A per-token column from one list per response."""
    values = chain.from_iterable(row or (0,) for row in rows)  # NumPy reads them several times as fast as torch.
    return torch.from_numpy(np.fromiter(values, float if dtype.is_floating_point else np.int64)).to(dtype)


def _join(columns: list[Any]) -> Any:
    return torch.cat(columns) if isinstance(columns[0], Tensor) else [entry for part in columns for entry in part]
