"""Megatron's DDP, with the gradients' reduce-scatter and the parameters' all-gather overlapped with computation."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from torch import Tensor

from verl_like.compat.megatron import (
    abandon_grad_reduce,
    reopen_grad_buffers,
    start_param_gather,
    wait_for_param_gather,
)

_MIN_BUCKETS = 8  # The last bucket's collective overlaps with nothing, so a small model takes smaller buckets.


class DataParallelStages:
    """A rank's pipeline stages, each in a DDP wrapper that collects its gradients. Run the model through `modules`.

    With several data-parallel ranks, a bucket of gradients is reduce-scattered as soon as the last micro-batch has
    filled it (`overlap_grad_reduce`). The updated parameters are all-gathered in the background, and a module that is
    called waits for its own (`overlap_param_gather`). Whatever else touches one must call `wait_for_params` first.
    """

    def __init__(self, stages: list[Any]) -> None:
        self._model_config = stages[0].config
        dp_size = parallel_state.get_data_parallel_world_size(with_context_parallel=True)
        self._overlaps = dp_size > 1
        num_parameters = sum(parameter.numel() for stage in stages for parameter in stage.parameters())
        megatron_bucket_size = 10**6 * max(40, dp_size)
        config = DistributedDataParallelConfig(
            use_distributed_optimizer=True,
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=self._overlaps,
            overlap_param_gather=self._overlaps,
            align_param_gather=self._overlaps,  # It means that the caller starts the all-gathers, and no module does.
            bucket_size=min(megatron_bucket_size, num_parameters // _MIN_BUCKETS),
        )
        # A later stage's collectives overlap with the earlier stages' computation, and need no buckets for that.
        self.modules = [
            DistributedDataParallel(self._model_config, config, stage, disable_bucketing=index > 0)
            for index, stage in enumerate(stages)
        ]
        self._has_grads = False

    @contextmanager
    def accumulating_grads(self) -> Iterator[None]:
        """Surround a pipeline schedule that has backward passes."""
        if self._overlaps:
            if self._has_grads:
                for module in self.modules:
                    reopen_grad_buffers(module)
            no_sync = [module.no_sync for module in self.modules]
            self._model_config.no_sync_func = no_sync if len(no_sync) > 1 else no_sync[0]
        self._has_grads = True
        try:
            yield
        finally:
            self._model_config.no_sync_func = None  # A forward-only schedule would enter it and never leave.

    def finish_grad_reduce(self) -> None:
        """Complete the sum of the gradients, of which each data-parallel rank gets its shard."""
        if self._has_grads:
            finalize_model_grads(self.modules)
            self._has_grads = False

    def zero_grad(self, has_caught_up: bool = False) -> None:
        """Zero the buffers in which the gradients accumulate, even after a pass that raised halfway."""
        for module in self.modules:
            if self._has_grads and self._overlaps:
                abandon_grad_reduce(module, has_caught_up)
            module.zero_grad_buffer()
        self._has_grads = False

    def grad_buffers(self) -> list[Tensor]:
        """Return the flat float32 buffers in which the gradients accumulate."""
        return [buffer.grad_data for each in self.modules for buffer in each.buffers + each.expert_parallel_buffers]

    def parameters(self) -> list[Tensor]:
        """Return the parameters, once they are whole."""
        self.wait_for_params()
        return [parameter for module in self.modules for parameter in module.parameters()]

    def start_param_gather(self) -> None:
        """Start all-gathering the parameters after an optimizer step. Without the overlap, the step has done it."""
        if self._overlaps:
            for module in self.modules:
                start_param_gather(module)

    def wait_for_params(self) -> None:
        """Wait until every parameter is whole. This starts no collective, so one rank alone may call it."""
        for module in self.modules:
            wait_for_param_gather(module)
