"""A scan over a prefix tree by a kernel that knows only sequences, each with an initial and a final state.

The `ChunkTree` is cut where it branches, into runs. A wave is one call of the kernel, for all the runs at one depth.
Branches within one chunk, as among responses that begin alike, add no depth. All the leaves wait for the last wave,
since they hold most of the tokens and a wave takes as long as its longest run.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from verl_like.models.recurrent.metadata import ChunkTree, ScanMetadata
from verl_like.platforms.attention import select_shared
from verl_like.platforms.flash_linear_attention import LinearAttentionKernel
from verl_like.platforms.transfer import upload

_CHUNK_SIZE = 64  # The kernels' own, so that a sequence is rounded alike wherever the tree branches.


@dataclass(eq=False)
class _Run:
    """Chunks that follow one another with no branch between them."""

    parent: "_Run | None"
    depth: int
    chunks: list[int] = field(default_factory=list)


class _Wave(NamedTuple):
    cu_seqlens: Tensor
    host_cu_seqlens: Tensor
    parents: Tensor  # [num_runs]: rows of the earlier waves' final states, counted from 1. Row 0 is a state of zeros.


class _Plan(NamedTuple):
    waves: list[_Wave]
    wave_sizes: list[int]
    tokens: Tensor  # The indices in the row of the waves' tokens.
    slots: Tensor  # [num_tokens]: each token's own index in `tokens`.


def scan_in_waves(
    kernel: LinearAttentionKernel, inputs: Sequence[Tensor], metadata: ScanMetadata, initial_states: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Compute `Recurrence.scan` with a kernel."""
    plan = metadata.plan(_plan_waves)
    if initial_states is not None:  # The sequences share nothing, so they are the runs of the only wave.
        (wave,) = plan.waves
        return kernel.scan(inputs, initial_states, wave.cu_seqlens, wave.host_cu_seqlens)
    wave_inputs = (select_shared(each, plan.tokens).split(plan.wave_sizes) for each in inputs)
    outputs: list[Tensor] = []
    states: list[Tensor] = []
    for wave, *rows in zip(plan.waves, *wave_inputs, strict=True):
        starts = torch.cat([torch.zeros_like(states[0][:1]), *states]).index_select(0, wave.parents) if states else None
        output, final_states = kernel.scan(rows, starts, wave.cu_seqlens, wave.host_cu_seqlens)
        outputs.append(output)
        states.append(final_states)
    return torch.cat(outputs).index_select(0, plan.slots), None


def _plan_waves(metadata: ScanMetadata) -> _Plan:
    tree = ChunkTree(metadata, _CHUNK_SIZE)
    waves = _group_runs(tree)
    runs = [run for wave in waves for run in wave]
    state_rows = {run: row for row, run in enumerate([None, *runs])}
    chunk_lengths = (tree.tokens >= 0).sum(1)
    cu_seqlens = [np.cumsum([0, *(chunk_lengths[run.chunks].sum() for run in wave)]) for wave in waves]
    parents = [np.array([state_rows[run.parent] for run in wave]) for wave in waves]

    order = np.concatenate([run.chunks for run in runs])
    tokens = tree.tokens[order]
    chunk_starts = np.empty_like(order)
    chunk_starts[order] = np.cumsum(chunk_lengths[order]) - chunk_lengths[order]
    slots = chunk_starts[tree.slots // _CHUNK_SIZE] + tree.slots % _CHUNK_SIZE
    token_index, slot_index, *tensors = upload([tokens[tokens >= 0], slots, *cu_seqlens, *parents], metadata.device)
    columns = tensors[: len(waves)], map(torch.from_numpy, cu_seqlens), tensors[len(waves) :]
    return _Plan(list(map(_Wave, *columns)), [int(each[-1]) for each in cu_seqlens], token_index, slot_index)


def _group_runs(tree: ChunkTree) -> list[list[_Run]]:
    """Cut the tree into runs, and return those of each wave."""
    num_children = np.bincount(tree.parents + 1, minlength=len(tree.parents) + 1)[1:]
    runs: list[_Run] = []
    run_of_chunk: list[_Run] = []
    for chunk, parent in enumerate(tree.parents.tolist()):
        run = run_of_chunk[parent] if parent >= 0 else None
        if run is None or num_children[parent] > 1:
            run = _Run(run, run.depth + 1 if run else 0)
            runs.append(run)
        run.chunks.append(chunk)
        run_of_chunk.append(run)
    last_wave = max(run.depth for run in runs)
    waves: list[list[_Run]] = [[] for _ in range(last_wave + 1)]
    for run in runs:
        waves[run.depth if num_children[run.chunks[-1]] else last_wave].append(run)
    return waves
