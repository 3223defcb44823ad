"""The `Batch` class: named columns of ragged sequences, and the operations on them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from verl_like.batch.columns import BatchError, as_column, cpu_tensor, find_first_equal, to_numbers, to_token_column
from verl_like.batch.concat import concat_columns
from verl_like.batch.scores import AWAITS_SCORE, columns_for_score, scored_rows
from verl_like.batch.token_selection import TokenSelection

_REQUIRED_COLUMNS = ("length", "prompt_ids", "response_ids", "response_mask")
_PER_TOKEN_COLUMNS = ("response_ids", "response_mask", "rollout_log_probs", "version")  # Even if each has one token.
_NUMPY_DTYPES = (torch.bool, torch.long, torch.float, torch.double)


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
        self._columns = {name: self._checked(name, column) for name, column in columns.items()}

    @classmethod
    def _from_checked(cls, columns: dict[str, Any]) -> Self:
        """Build a batch from parts of another's columns, which need no second check."""
        batch = cls.__new__(cls)
        vars(batch).update(lengths=columns["length"], token_count=len(columns["response_ids"]), _columns=columns)
        return batch

    @classmethod
    def from_token_ids(
        cls,
        prompts: Sequence[Sequence[int]],
        responses: Sequence[Sequence[int]],
        masks: Sequence[Sequence[int]] | None = None,
    ) -> Self:
        """Build a batch from token ids. An empty response is stored as one masked token."""
        masks = masks or [[1] * len(response) for response in responses]
        distinct: dict[tuple[int, ...], tuple[int, ...]] = {}  # Equal prompts become one object, which pickles once.
        return cls(
            {
                "prompt_ids": [distinct.setdefault(prompt, prompt) for prompt in map(tuple, prompts)],
                "length": cpu_tensor([max(len(response), 1) for response in responses], torch.long),
                "response_ids": to_token_column(responses, torch.long),
                "response_mask": to_token_column(masks, torch.bool),
            }
        )

    @classmethod
    def concat(cls, batches: Iterable["Batch"]) -> Self:
        """Concatenate the sequences of batches. Those with the same `group` then form one group.

        A column that only some have is filled where it has a neutral value, such as an unscored `score` or None for
        text, and is otherwise an error. One that is per sequence in some and per token in others becomes per token.
        """
        parts = [batches] if isinstance(batches, Batch) else list(batches)
        return cls(concat_columns(parts)) if parts else cls.from_token_ids([], [])

    def __len__(self) -> int:
        return self.lengths.shape[0]

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def __getitem__(self, name: str) -> Any:
        if name not in self._columns:
            raise KeyError(f"the batch has no column {name!r}; it has {', '.join(self._columns)}")
        return self._columns[name]

    def __setitem__(self, name: str, values: Any) -> None:
        """Set a column from a tensor, a NumPy array or a list. Setting `score` scores the samples that await one."""
        column = self._checked(name, values)
        if name == "score":
            self._columns |= columns_for_score(self, column)
            return
        self._columns[name] = column
        if name == "scored" and AWAITS_SCORE in self:  # The dataflow has decided, and a later score must not undo that.
            self._columns[AWAITS_SCORE] = torch.zeros_like(column)

    def __delitem__(self, name: str) -> None:
        if name in _REQUIRED_COLUMNS:
            raise BatchError(f"column {name!r} cannot be removed: every batch has it.")
        del self._columns[name]

    def _checked(self, name: str, values: Any) -> Any:
        column = as_column(name, values, self.lengths)
        if len(column) != len(self) and not (isinstance(column, Tensor) and len(column) == self.token_count):
            raise BatchError(
                f"column {name!r} has {len(column)} entries; "
                f"it needs one per sequence ({len(self)}), or a tensor with one per token ({self.token_count})"
            )
        return column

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
        return self._count_tokens(self.mask)

    def count_nonzero(self, values: Tensor) -> Tensor:
        """Count each sequence's actions whose value is not 0, giving `[num_seqs]`."""
        return self._count_tokens(self.spread(values).bool() & self.mask)

    def _count_tokens(self, flags: Tensor) -> Tensor:
        if flags.is_cpu and len(self):  # A tenth of the time of torch's cumsum.
            return torch.from_numpy(np.add.reduceat(flags.numpy(), self._token_starts.numpy(), dtype=np.int32)).long()
        totals = flags.cumsum(0, dtype=torch.int)[self._token_starts + self.lengths - 1]
        return totals.diff(prepend=totals.new_zeros(1)).long()

    @cached_property
    def _token_starts(self) -> Tensor:
        return self.lengths.cumsum(0) - self.lengths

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
        wanted = {*_REQUIRED_COLUMNS, *names}
        return self._from_checked({name: column for name, column in self._columns.items() if name in wanted})

    def select(self, rows: Tensor | Sequence[int]) -> Self:
        """Return the sequences at the given indices, in that order, or those where a boolean mask is true."""
        index = rows if isinstance(rows, Tensor) else self.lengths.new_tensor(rows)
        if not isinstance(rows, Tensor) and len(rows) and _is_boolean(rows[0]):
            index = index.bool()
        index = index.nonzero().flatten() if index.dtype == torch.bool else index
        tokens, num_seqs, row_list = self.tokens_of(index), len(self), index.tolist()

        def pick(column: Any) -> Any:
            if isinstance(column, Tensor):
                return column[index] if len(column) == num_seqs else tokens.gather(column)
            return list(map(column.__getitem__, row_list))

        return self._from_checked({name: pick(column) for name, column in self._columns.items()})

    def filter(self, keep: Tensor | Sequence[bool] | Callable[[Any], Any], by: str | None = None) -> Self:
        """Return the sequences where a boolean mask, `[num_seqs]`, is true, or those that a predicate accepts.

        The predicate gets each sequence as `to_dicts` gives it. With `by="group"` it gets each group as a Batch, and
        keeps or drops it whole.
        """
        if not callable(keep):
            if by is not None:
                raise BatchError(f"filter(by={by!r}) needs a predicate, which gets each {by} as a Batch.")
            rows = self._mask_to_rows(keep)
        elif by is None:
            rows = [row for row, sample in enumerate(self.to_dicts()) if keep(sample)]
        else:
            groups = self.rows_by(by) if len(self) else []
            rows = sorted(row for group in groups if keep(self.select(group)) for row in group)
        kept = self.select(rows)
        if "branch" in kept:  # An episode that lost its first branch would otherwise pass for part of the one before.
            episodes = self.episode_ids[rows]
            kept["branch"] = torch.arange(len(kept), device=episodes.device) - torch.searchsorted(episodes, episodes)
        return kept

    def _mask_to_rows(self, mask: Any) -> list[int]:
        flags = mask.tolist() if isinstance(mask, Tensor | np.ndarray) else mask
        flags = list(flags) if isinstance(flags, Iterable) else [flags]
        if len(flags) != len(self) or not all(map(_is_boolean, flags)):
            raise BatchError(
                f"filter needs a predicate, or one boolean for each of the {len(self)} sequences. It got "
                f"{len(flags)} entries: {flags!s:.60}. For indices, use select."
            )
        return [row for row, flag in enumerate(flags) if flag]

    def top_k(self, k: int = 1, by: Any = "score", *, group: str | None = "group", largest: bool = True) -> Self:
        """Return the `k` best samples of each group, best first, or with `group=None` those of the whole batch.

        `by` is a column's name, or `[num_seqs]` values. Of equal samples the earlier wins, and an unscored one never
        does. An episode with several branches is one sample: its first branch ranks it, and all are returned.
        """
        if not isinstance(k, int | np.integer) or k < 0:
            raise BatchError(f"top_k needs a whole number of samples, 0 or more, not k={k!r}.")
        if not len(self):
            return self.select([])
        values, is_ranked = self._per_sequence(by).tolist(), self._comparable_rows(by).tolist()
        branches: dict[int, list[int]] = {}
        for row, episode in enumerate(self.episode_ids.tolist()):
            branches.setdefault(episode, []).append(row)
        episodes = {rows[0]: rows for rows in branches.values()}
        best: list[int] = []
        for rows in self.rows_by(group) if group else [range(len(self))]:
            candidates = [row for row in rows if row in episodes and is_ranked[row] and not math.isnan(values[row])]
            best += sorted(candidates, key=values.__getitem__, reverse=largest)[:k]
        return self.select([row for first in best for row in episodes[first]])

    def to_dicts(self) -> list[dict[str, Any]]:
        """List the sequences as dicts of plain Python values. A per-token column gives each a list."""

        def entries(name: str, column: Any) -> list[Any]:
            if not isinstance(column, Tensor):
                return column
            is_per_token = len(column) != len(self) or name in _PER_TOKEN_COLUMNS
            return [part.tolist() for part in self.split(self.spread(column))] if is_per_token else column.tolist()

        columns = [entries(name, column) for name, column in self._columns.items()] if len(self) else []
        return [dict(zip(self._columns, values, strict=True)) for values in zip(*columns, strict=True)]

    def tokens_of(self, rows: Tensor | Sequence[int]) -> TokenSelection:
        """Locate the tokens of the given sequences, to read or write them in per-token columns."""
        index = rows if isinstance(rows, Tensor) else self.lengths.new_tensor(rows)
        return TokenSelection(self._token_starts[index], self.lengths[index])

    def rows_by(self, name: str) -> list[list[int]]:
        """Group the row indices by their value in a per-sequence column, in order of first appearance."""
        column = self[name]
        rows: dict[Any, list[int]] = {}
        for row, value in enumerate(column.tolist() if isinstance(column, Tensor) else find_first_equal(column)):
            rows.setdefault(value, []).append(row)
        return list(rows.values())

    def spread(self, values: Tensor) -> Tensor:
        """Broadcast `[num_seqs]` values to `[num_tokens]`. A per-token tensor is returned as it is."""
        if len(values) == self.token_count:
            return values
        if values.is_cpu and values.dtype in _NUMPY_DTYPES and not values.requires_grad and len(values) == len(self):
            return torch.from_numpy(values.numpy().repeat(self.lengths.numpy(), axis=0))  # It needs no index.
        return values[self.token_to_sequence]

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

    def group_mean(self, name: str = "score") -> Tensor:
        """Average a per-sequence column over each group's scored samples, giving `[num_groups]`, and NaN for none.

        Groups are in order of first appearance, which for a generated batch is that of its prompts.
        """
        if not len(self):
            return torch.zeros_like(self.lengths, dtype=torch.double)
        values = self._per_sequence(name)
        is_counted = self._comparable_rows(name) & (self.get("branch", 0) == 0)
        return torch.stack([values[rows][is_counted[rows]].mean() for rows in self.rows_by("group")])

    def _per_sequence(self, by: Any) -> Tensor:
        """The `[num_seqs]` values of a column that is named or given, in float64."""
        subject = f"column {by!r}" if isinstance(by, str) else "the ranking"
        values = to_numbers(subject, self[by] if isinstance(by, str) else by, torch.double, allow_none=True)
        if len(values) != len(self):
            raise BatchError(
                f"{subject} has {len(values)} entries; it needs one per sequence ({len(self)}). "
                "Reduce a per-token column with batch.sum or batch.mean."
            )
        return values.to(self.lengths.device)

    def _comparable_rows(self, by: Any) -> Tensor:
        """Mark the samples, `[num_seqs]`, that are scored, or that need no score to be compared by this column."""
        if isinstance(by, str) and by in ("score", "acc"):
            return scored_rows(self)
        return self.get("scored", self.lengths > 0) | self.get(AWAITS_SCORE, False)


def _is_boolean(value: Any) -> bool:
    return isinstance(value, bool | np.bool_) or (isinstance(value, Tensor) and value.dtype == torch.bool)
