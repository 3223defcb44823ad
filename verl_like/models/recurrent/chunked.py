"""The chunked scan over a prefix tree in plain torch. It runs anywhere, and is the reference for the faster kernels.

What does not depend on the state is computed for many chunks at once. The state then moves one level of the
`ChunkTree` at a time, through all of that level's chunks together.
"""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from verl_like.models.recurrent.metadata import ChunkTree, ScanMetadata
from verl_like.models.recurrent.recurrence import Recurrence
from verl_like.platforms.attention import select_shared
from verl_like.platforms.transfer import upload

# A scan is cut into stages, each of which has at most about this many float32 intermediates.
_MAX_STAGE_ELEMENTS = 2**27
# Past this many a token, the backward pass recomputes each stage from its inputs and the states before it.
_MAX_ELEMENTS_WITHOUT_RECOMPUTE = 2**12


class _Step(NamedTuple):
    """Chunks of one level that advance together: all of them, unless they are too many for a stage."""

    num_chunks: int
    parents: Tensor | None  # Their rows of the previous level's states, or None if they take those as they are.
    final: Tensor | None  # Those of them that end a segment, if there are any.
    ends_level: bool


class _Plan(NamedTuple):
    stages: list[list[_Step]]
    tokens: Tensor  # [num_chunks * chunk_size]: indices in the row.
    is_padding: Tensor  # [num_chunks * chunk_size]
    slots: Tensor  # [num_tokens]: each token's own index in `tokens`.
    final_order: Tensor  # [num_segments]: each segment's row among the steps' final states.


class ChunkedRecurrence(Recurrence):
    """A recurrence with a chunkwise parallel form, in float32. A token of zeros must leave its state as it is."""

    @abstractmethod
    def get_chunk_size(self, inputs: Sequence[Tensor]) -> int:
        """Return the number of tokens in a chunk."""

    @abstractmethod
    def count_intermediates(self, inputs: Sequence[Tensor]) -> int:
        """Estimate how many numbers `prepare` and `advance` save for the backward pass, per token."""

    @abstractmethod
    def prepare(self, *chunks: Tensor) -> Sequence[Tensor]:
        """Map the inputs, `[num_chunks, chunk_size, num_heads, ...]`, to `advance`'s terms, `[num_chunks, ...]`."""

    @abstractmethod
    def advance(self, states: Tensor, *terms: Tensor) -> tuple[Tensor, Tensor]:
        """Take the states before some chunks. Return the outputs, `[num_chunks, chunk_size, ...]`, and those after."""

    def scan(
        self, inputs: Sequence[Tensor], metadata: ScanMetadata, initial_states: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        has_states, chunk_size = initial_states is not None, self.get_chunk_size(inputs)
        elements_per_token = self.count_intermediates(inputs)
        max_chunks = max(_MAX_STAGE_ELEMENTS // (elements_per_token * chunk_size), 1)
        plan = metadata.plan(_plan_stages, chunk_size, max_chunks, has_states)
        stage_sizes = [sum(step.num_chunks for step in stage) for stage in plan.stages]
        run_stage = self._run_stage
        if torch.is_grad_enabled() and elements_per_token > _MAX_ELEMENTS_WITHOUT_RECOMPUTE:
            run_stage = partial(checkpoint, run_stage, use_reentrant=False, preserve_rng_state=False)

        def split_into_stages(rows: Tensor) -> tuple[Tensor, ...]:
            is_padding = plan.is_padding.view(-1, *[1] * (rows.ndim - 1))
            chunks = select_shared(rows, plan.tokens).masked_fill(is_padding, 0).unflatten(0, (-1, chunk_size))
            return chunks.split(stage_sizes)

        states = self.new_states(inputs, 1) if initial_states is None else initial_states
        outputs, final_states, level_states = [], [], []
        for stage, *chunks in zip(plan.stages, *map(split_into_stages, inputs), strict=True):
            stage_outputs, next_states, stage_final_states = run_stage(stage, states, *chunks)
            outputs.append(stage_outputs)
            final_states += stage_final_states
            level_states.append(next_states)
            if stage[-1].ends_level:
                states, level_states = _concatenate(level_states), []
        output = _concatenate(outputs).flatten(0, 1).index_select(0, plan.slots)
        return output, _concatenate(final_states)[plan.final_order] if has_states else None

    def _run_stage(self, stage: list[_Step], states: Tensor, *chunks: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return the outputs, the last step's states, and the states that end a segment."""
        step_sizes = [step.num_chunks for step in stage]
        all_terms = self.prepare(*(each.float() for each in chunks))
        outputs, final_states = [], []
        for step, *terms in zip(stage, *(term.split(step_sizes) for term in all_terms), strict=True):
            output, states = self.advance(
                states if step.parents is None else states.index_select(0, step.parents), *terms
            )
            outputs.append(output)
            if step.final is not None:
                final_states.append(states[step.final])
        return _concatenate(outputs).to(chunks[0].dtype), states, final_states


def _plan_stages(metadata: ScanMetadata, chunk_size: int, max_chunks: int, has_states: bool) -> _Plan:
    """Group the tree's levels into stages of at most `max_chunks`. A level with more is cut into several stages."""
    tree = ChunkTree(metadata, chunk_size)
    is_final = np.zeros(len(tree.tokens), bool)
    is_final[tree.last_chunks] = has_states
    stages: list[list[tuple[np.ndarray, np.ndarray, bool, bool]]] = []
    room = start = 0
    previous_size = len(metadata.segments) if has_states else 1
    for size in tree.level_sizes:
        parents = (
            tree.parents[start : start + size] - (start - previous_size) if start else np.arange(size) % previous_size
        )
        keeps_rows = size <= max_chunks and np.array_equal(parents, np.arange(previous_size))
        for offset in range(0, size, max_chunks):
            if size > room:
                stages.append([])
                room = max_chunks
            part = slice(offset, offset + max_chunks)
            final = np.flatnonzero(is_final[start : start + size][part])
            stages[-1].append((parents[part], final, keeps_rows, part.stop >= size))
            room -= size
        start, previous_size = start + size, size

    tokens = tree.tokens.flatten()
    is_padding = tokens < 0
    # Padding reads rows all over, since a deterministic backward pass adds up the copies of one row serially.
    tokens[is_padding] = np.flatnonzero(is_padding) % metadata.num_tokens
    arrays = [tokens, is_padding, tree.slots, np.argsort(np.argsort(tree.last_chunks))]
    tensors = upload([*arrays, *(index for stage in stages for step in stage for index in step[:2])], metadata.device)
    indices = iter(tensors[len(arrays) :])

    def build_step(keeps_rows: bool, ends_level: bool) -> _Step:
        parents, final = next(indices), next(indices)
        return _Step(len(parents), None if keeps_rows else parents, final if len(final) else None, ends_level)

    return _Plan([[build_step(*step[2:]) for step in stage] for stage in stages], *tensors[: len(arrays)])


def _concatenate(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
