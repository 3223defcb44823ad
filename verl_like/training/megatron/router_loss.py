"""The routers' z-loss. Megatron's own averages over a micro-batch, so its gradient would depend on the split."""

from typing import Any

import torch
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor

from verl_like.algorithms.loss import TOKEN_SHARES
from verl_like.training.megatron.stage import Row


class ZLoss:
    """One layer's squared log-sum-exp of router logits, averaged over where the mini-batch's actions are predicted."""

    def __init__(self, layer: Any, rows: list[Row]) -> None:
        self._rows, self._number, self._router = rows, 0, layer.mlp.router
        self._router.apply_z_loss = self._attach
        layer.register_forward_pre_hook(self._note_micro_batch, with_kwargs=True)  # Recomputation calls it too.

    def _note_micro_batch(self, layer: Any, arguments: Any, options: dict[str, Any]) -> None:
        self._number = int(options["attention_mask"])

    def _attach(self, logits: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        row = self._rows[self._number]
        if not torch.is_grad_enabled() or TOKEN_SHARES not in row.batch:
            return logits
        places = row.layout.predictors  # Below 0 where another rank holds the token.
        shares = row.batch[TOKEN_SHARES].to(logits.device) * (places >= 0)
        by_place = shares.new_zeros(len(row.layout.token_ids)).index_add(0, places.clamp(min=0), shares)
        own = by_place.view(-1, len(logits))[self._router.tp_group.rank()]
        loss = self._router.config.moe_z_loss_coeff * (own * logits.float().logsumexp(-1).square()).sum()
        return MoEAuxLossAutoScaler.apply(logits, loss)
