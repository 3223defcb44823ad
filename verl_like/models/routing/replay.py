"""The trainer's side of routing replay (Rollout Routing Replay, or R3)."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from verl_like.batch import Batch
from verl_like.batch.routed_experts import NO_EXPERT, place_routed_experts
from verl_like.errors import UserError
from verl_like.models.routing.routers import RunModel, find_routers
from verl_like.models.routing.topk import Router, TopKOverride
from verl_like.platforms.transfer import upload


class RouterReplay:
    """Makes a model's routers use the experts that a rollout engine chose, and notes where they would choose others.

    With `only_compares`, they keep their own choice. Build it while the model has its dummy weights.
    """

    def __init__(self, run_model: RunModel, decoder_layers: Sequence[nn.Module], only_compares: bool = False) -> None:
        self._routers = find_routers(run_model, decoder_layers)
        self._only_compares = only_compares
        self._experts: Tensor | None = None
        self._differs: dict[int, Tensor] = {}
        for router in self._routers:
            TopKOverride(router, partial(self._choose, router))

    def set_experts(self, experts: Tensor | None) -> None:
        """Take the next pass's experts, `[num_tokens, num_decoder_layers, top_k]`, or None to route as usual.

        They hold until the next call, so that activation recomputation in the backward pass finds them too.
        """
        last = self._routers[-1]
        if experts is not None and (experts.shape[1] <= last.layer or experts.shape[2] != last.top_k):
            raise UserError(
                f"The batch's routed experts, {experts.shape[2]} in each of {experts.shape[1]} layers, are not this "
                "model's. Remove actor.router_replay.mode and rollout.enable_rollout_routing_replay."
            )
        self._experts, self._differs = experts, {}

    def set_padded_experts(self, batch: Batch, token_ids: Tensor) -> None:
        """`set_experts` for a batch whose `token_ids` are padded on the right, to `[batch_size, max_length]`."""
        width = token_ids.shape[1]
        lengths = [
            len(ids) + length - 1 for ids, length in zip(batch["prompt_ids"], batch.lengths.tolist(), strict=True)
        ]
        rows = [slice(row * width, row * width + length) for row, length in enumerate(lengths)]
        experts = place_routed_experts(batch, rows, token_ids.numel())
        self.set_experts(None if experts is None else upload([experts], token_ids.device)[0])

    def compute_mismatch(self) -> Tensor | None:
        """The share of the routers whose own choice differed in the last pass, `[num_tokens]`, if it had experts."""
        return torch.stack(list(self._differs.values())).float().mean(0) if self._differs else None

    def _choose(self, router: Router, own: Tensor) -> Tensor | None:
        if self._experts is None:
            return None
        recorded = self._experts[:, router.layer].long()
        is_recorded = recorded != NO_EXPERT
        self._differs[router.layer] = ((own.sort(-1).values != recorded) & is_recorded).any(-1)
        return None if self._only_compares else torch.where(is_recorded, recorded, own)
