"""Bringing FSDP back to rest after a pass that raised halfway."""

from typing import Any

from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState


def reset_iteration(root: Any) -> None:
    """`FSDPModule.reset_iter_state`, which torch 2.11 lacks. There it serves one rank, with no collective open."""
    if hasattr(root, "reset_iter_state"):
        return root.reset_iter_state()
    state = root._get_fsdp_state()
    state._device_handle.synchronize()
    for each in state._state_ctx.all_states:
        each._training_state = TrainingState.IDLE
        each._modules_to_run_forward.clear()
        if group := each._fsdp_param_group:
            group.finalize_backward()
            group._training_state = TrainingState.IDLE
            group._to_sharded()
    state._state_ctx.iter_forward_root, state._state_ctx.post_backward_final_callback_queued = None, False
    state._comm_ctx.all_gather_state = state._comm_ctx.reduce_scatter_state = None
    state._comm_ctx.post_forward_order = []
