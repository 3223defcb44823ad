"""Muon: momentum, orthogonalized by Newton-Schulz iteration, on matrices whose rows FSDP has sharded.

No rank gathers every matrix. An all-to-all brings each matrix's rows to one rank, and a second returns the result.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from verl_like.compat.torch import local_shard
from verl_like.config.sections.training import OptimConfig
from verl_like.training.hidden_matrices import HiddenMatrix

# For each iteration, the a, b and c that map a singular value x to a x + b x^3 + c x^5. The last one repeats.
_COEFFICIENTS = {
    "simple": [(3.4445, -4.7750, 2.0315)],
    "quintic": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
    "polar_express": [
        (8.2051, -22.9019, 16.4607),
        (4.0664, -2.8612, 0.5184),
        (3.9096, -2.8234, 0.5250),
        (3.2856, -2.4153, 0.4853),
        (2.2779, -1.6198, 0.3985),
        (1.8726, -1.2307, 0.3585),
        (1.8564, -1.2132, 0.3568),
        (1.8750, -1.2500, 0.3750),
    ],
}
# The square of the update's scale, from a matrix's fan-out and fan-in.
_SQUARED_SCALES: dict[str, Callable[[int, int], float]] = {
    "spectral": max,
    "shape_scaling": lambda fan_out, fan_in: max(fan_out / fan_in, 1),
    "unit_rms_norm": lambda fan_out, fan_in: fan_out / fan_in,
}
_MIN_NORM = 1e-7  # So that a momentum of zero gives no update.
_MAX_BATCH_NUMEL = 2**24  # Of the matrices that a rank orthogonalizes at once, unless a single one is larger.


def newton_schulz(matrices: Tensor, coefficient_type: str, num_steps: int, dtype: torch.dtype) -> Tensor:
    """Bring the singular values of each of `[num_matrices, rows, columns]` near 1, by matmuls in `dtype`."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices  # So that the Gram matrix is the smaller one.
    # Row by row, since one float32 norm over millions of entries would lose digits on a CPU.
    norms = torch.linalg.vector_norm(torch.linalg.vector_norm(matrices, dim=2), dim=1)
    x = (x / norms.clamp_min(_MIN_NORM)[:, None, None]).to(dtype)
    coefficients = _COEFFICIENTS[coefficient_type]
    for step in range(num_steps):
        a, b, c = coefficients[min(step, len(coefficients) - 1)]
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


class _Layout(NamedTuple):
    """What the matrices that are orthogonalized in one batch have in common."""

    num_rows: int
    num_columns: int
    blocks: tuple[int, int]  # As in `HiddenMatrix`.
    group: Any  # The process group over which the rows are sharded, or None if a rank holds whole matrices.


class Muon:
    """Muon's update of this rank's shards of `matrices`. The caller keeps the momentum. `dtype` is Newton-Schulz's."""

    def __init__(self, matrices: Mapping[str, HiddenMatrix], config: OptimConfig, dtype: torch.dtype) -> None:
        self._matrices = matrices
        self._config = config
        self._dtype = dtype

    def update_momentum(self, momentum: Tensor, grad: Tensor) -> None:
        """Average `grad` into `momentum`, and overwrite `grad` with the direction that is to be orthogonalized."""
        beta = self._config.muon_momentum
        momentum.lerp_(grad, 1 - beta)
        if self._config.muon_nesterov:
            grad.lerp_(momentum, beta)
        else:
            grad.copy_(momentum)

    def update_weights(self, directions: Mapping[str, Tensor], lr: float) -> None:
        """Orthogonalize each matrix's direction, of which `directions` has this rank's shard, and step along it."""
        for shards, layout in self._iter_batches(directions):
            for shard, result in zip(shards, self._orthogonalize_shards(torch.stack(shards), layout), strict=True):
                shard.copy_(result)
        for name, matrix in self._matrices.items():
            weight = local_shard(matrix.weight).mul_(1 - lr * self._config.weight_decay)
            weight.add_(directions[name], alpha=-lr * self._compute_scale(matrix))

    def _compute_scale(self, matrix: HiddenMatrix) -> float:
        config = self._config
        squared_scale = _SQUARED_SCALES[config.muon_scale_mode](matrix.fan_out, matrix.fan_in)
        if config.muon_match_adamw_update_rms:  # AdamW's mean square update, where the gradient is noise.
            squared_scale *= (1 - config.betas[0]) / (1 + config.betas[0])
        return math.sqrt(squared_scale) * config.muon_extra_scale_factor

    def _iter_batches(self, directions: Mapping[str, Tensor]) -> Iterator[tuple[list[Tensor], _Layout]]:
        """Yield shards of matrices, each expert apart. A group's ranks get the same matrices in the same order."""
        by_layout: dict[_Layout, list[Tensor]] = {}
        for name, matrix in self._matrices.items():
            *_, num_rows, num_columns = matrix.weight.shape
            layout = _Layout(num_rows, num_columns, matrix.blocks, _find_row_group(matrix.weight))
            direction = directions[name]
            by_layout.setdefault(layout, []).extend(direction.unbind() if direction.ndim == 3 else [direction])
        for layout, shards in by_layout.items():
            per_rank = max(_MAX_BATCH_NUMEL // (layout.num_rows * layout.num_columns), 1)
            batch_size = per_rank * (1 if layout.group is None else layout.group.size())
            for start in range(0, len(shards), batch_size):
                yield shards[start : start + batch_size], layout

    def _orthogonalize_shards(self, shards: Tensor, layout: _Layout) -> Tensor:
        """Return this rank's rows of the orthogonalized matrices. Both are `[num_matrices, local_rows, columns]`."""
        if (group := layout.group) is None:
            return self._orthogonalize(shards, layout.blocks)
        counts, rows = (_chunk_sizes(total, group.size()) for total in (len(shards), layout.num_rows))
        own_matrices_by_rank = [(counts[group.rank()], each, layout.num_columns) for each in rows]
        own_rows_by_rank = [(each, rows[group.rank()], layout.num_columns) for each in counts]
        whole = torch.cat(_all_to_all(shards.split(counts), own_matrices_by_rank, group), 1)
        results = self._orthogonalize(whole, layout.blocks)
        return torch.cat(_all_to_all(results.split(rows, 1), own_rows_by_rank, group))

    def _orthogonalize(self, matrices: Tensor, blocks: tuple[int, int]) -> Tensor:
        """Orthogonalize each block of whole matrices, `[num_matrices, rows, columns]`. There may be none."""
        if not len(matrices):
            return matrices.to(self._dtype)
        # [num_matrices, row_blocks, column_blocks, block_rows, block_columns]
        split = matrices.unflatten(2, (-1, blocks[1])).unflatten(1, (blocks[0], -1)).movedim(4, 2)
        config = self._config
        results = newton_schulz(
            split.flatten(0, 2), config.muon_coefficient_type, config.muon_num_ns_steps, self._dtype
        )
        return results.view(split.shape).movedim(2, 4).reshape(matrices.shape)


def _find_row_group(weight: Tensor) -> Any:
    if isinstance(weight, DTensor):
        for mesh_dim, placement in enumerate(weight.placements):
            if placement.is_shard(weight.ndim - 2) and weight.device_mesh.size(mesh_dim) > 1:
                return weight.device_mesh.get_group(mesh_dim)
    return None


def _chunk_sizes(total: int, num_chunks: int) -> list[int]:
    """Split `total` as FSDP does a dimension: the last chunks may be smaller, or empty."""
    size = math.ceil(total / num_chunks)
    return [min(max(total - index * size, 0), size) for index in range(num_chunks)]


def _all_to_all(tensors: Sequence[Tensor], shapes: Sequence[tuple[int, ...]], group: Any) -> list[Tensor]:
    """Send rank i the i-th of `tensors`, and receive from it a tensor of the i-th of `shapes`."""
    sent = torch.cat([tensor.flatten() for tensor in tensors])
    sizes = [math.prod(shape) for shape in shapes]
    received = sent.new_empty(sum(sizes))
    dist.all_to_all_single(received, sent, sizes, [tensor.numel() for tensor in tensors], group=group)
    return [part.view(shape) for part, shape in zip(received.split(sizes), shapes, strict=True)]
