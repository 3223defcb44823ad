"""The MoE router z-loss. Megatron's own averages over each micro-batch, so its gradient would depend on the split."""

from typing import Any

import torch
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor

from verl_like.compat.megatron import replace_router_z_loss
from verl_like.platforms.transfer import upload
from verl_like.training.engine import AUX_LOSS_WEIGHTS
from verl_like.training.megatron.micro_batches import MicroBatchTable


def add_router_z_loss(layer: Any, micro_batches: MicroBatchTable) -> None:
    """Give an MoE layer a z-loss: the squared log-sum-exp of its router logits, `[num_tokens, num_experts]`.

    It is averaged over the positions that predict the unmasked response tokens of the whole mini-batch.
    """
    router = layer.mlp.router

    def apply_z_loss(logits: Tensor, index: int) -> Tensor:
        batch, packed = micro_batches[index].batch, micro_batches[index].packed
        if not torch.is_grad_enabled() or AUX_LOSS_WEIGHTS not in batch:
            return logits
        indices = packed.logit_indices  # Negative where another context-parallel rank holds the position.
        token_weights = upload([batch[AUX_LOSS_WEIGHTS]], logits.device)[0] * (indices >= 0)
        weights = token_weights.new_zeros(len(packed.token_ids)).index_add(0, indices.clamp(min=0), token_weights)
        local_weights = weights.view(-1, len(logits))[router.tp_group.rank()]  # Sequence parallelism splits them.
        loss = router.config.moe_z_loss_coeff * (local_weights * logits.float().logsumexp(-1).square()).sum()
        return MoEAuxLossAutoScaler.apply(logits, loss)

    replace_router_z_loss(layer, apply_z_loss)
