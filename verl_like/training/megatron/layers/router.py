"""What we change in Megatron's MoE router: its z-loss, its choice among expert groups, and routing replay."""

import logging
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor

from verl_like.batch.routed_experts import NO_EXPERT
from verl_like.compat.megatron import replace_router_topk, replace_router_z_loss
from verl_like.errors import ConfigError, UserError
from verl_like.models.expert_parallel import RouterLoad
from verl_like.models.packing import PackedBatch
from verl_like.platforms.transfer import upload
from verl_like.training.engine import AUX_LOSS_WEIGHTS, TrainEngineSpec
from verl_like.training.megatron.micro_batches import MicroBatchTable

logger = logging.getLogger(__name__)

_REPLAY_KEYS = "actor.router_replay.mode and rollout.enable_rollout_routing_replay"
_GROUP_SCORE_EXPERTS = 2  # DeepSeek-V3 ranks a group by the sum of its best two scores.


def hook_routers(stages: list[Any], spec: TrainEngineSpec, micro_batches: MicroBatchTable, load: RouterLoad) -> None:
    """Count the tokens that each MoE router sends to each expert, and add any z-loss and routing replay."""
    config, reads_routed_experts = stages[0].config, spec.routed_experts != "ignore"
    if reads_routed_experts:
        _check_routing_replay(config, spec)

    # A hook that held the engine would close a cycle through autograd's C++ nodes, which is never collected.
    def count_tokens(layer_number: int, router: Any, inputs: Any, outputs: tuple[Tensor, Tensor]) -> None:
        _, routing_map = outputs  # [num_tokens, num_experts]
        if routing_map.dtype == torch.bool:  # Some fused dispatchers of Megatron 0.21 get indices in its place.
            load.add(layer_number, routing_map.sum(0))

    for layer in (layer for stage in stages for layer in stage.decoder.layers if hasattr(layer.mlp, "router")):
        layer.mlp.router.register_forward_hook(partial(count_tokens, layer.layer_number))
        if spec.parallel.has_router_loss:
            _add_z_loss(layer, micro_batches)
        if reads_routed_experts or _ranks_groups_differently(config):
            _take_over_expert_choice(layer, micro_batches, replays=spec.routed_experts == "replay")


def upload_routed_experts(packed: PackedBatch, config: Any) -> Tensor | None:
    """Return the experts that generation chose for a packed row, `[num_tokens, num_layers, top_k]`, if it has any."""
    experts = packed.upload_routed_experts()
    if experts is not None and experts.shape[1:] != (config.num_layers, config.moe_router_topk):
        raise UserError(
            f"The batch's routed experts, {experts.shape[2]} in each of {experts.shape[1]} layers, are not this "
            f"model's. Remove {_REPLAY_KEYS}."
        )
    return experts


def _check_routing_replay(config: Any, spec: TrainEngineSpec) -> None:
    parallel = spec.parallel
    if not config.num_moe_experts:
        raise ConfigError(f"The model has no mixture-of-experts layer. Remove {_REPLAY_KEYS}.")
    if parallel.recomputes_moe_alone:
        raise ConfigError(
            f"{parallel.role}.megatron: routing replay needs whole layers recomputed. Take moe from recompute_modules."
        )
    if parallel.pp > 1 and dist.get_rank() == 0:
        logger.warning("Under pipeline parallelism, the share of tokens whose routing differs is not logged.")


def _add_z_loss(layer: Any, micro_batches: MicroBatchTable) -> None:
    """Give an MoE layer a z-loss: the squared log-sum-exp of its router logits, `[num_tokens, num_experts]`.

    It is averaged over the positions that predict the unmasked response tokens of the whole mini-batch. Megatron's
    own averages over each micro-batch, so its gradient would depend on the split.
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


def _ranks_groups_differently(config: Any) -> bool:
    """Return whether Megatron, which sums `top_k // topk_group` scores of a group, would choose other groups."""
    groups_taken = config.moe_router_group_topk
    return bool(groups_taken) and config.moe_router_topk // groups_taken != _GROUP_SCORE_EXPERTS


def _take_over_expert_choice(layer: Any, micro_batches: MicroBatchTable, replays: bool) -> None:
    """Make an MoE layer choose its experts as Transformers does, and compare them with a micro-batch's recorded ones.

    With `replays` it takes the recorded ones. Either way the router computes the gate weights from its own scores.
    """
    config, tp_rank, layer_index = layer.config, layer.mlp.router.tp_group.rank(), layer.layer_number - 1

    def choose(scores: Tensor, index: int) -> Tensor:
        own, micro_batch = _group_limited_topk(scores.detach(), config), micro_batches[index]
        if micro_batch.routed_experts is None:
            return own
        by_tp_rank = micro_batch.routed_experts[:, layer_index].unflatten(0, (-1, len(own)))  # Sequence parallelism.
        recorded = by_tp_rank[tp_rank].long()
        is_recorded = recorded != NO_EXPERT
        micro_batch.routing_differs[layer_index] = ((own.sort(-1).values != recorded) & is_recorded).any(-1)
        return torch.where(is_recorded, recorded, own) if replays else own

    replace_router_topk(layer, choose)


def _group_limited_topk(scores: Tensor, config: Any) -> Tensor:
    """Map `[num_tokens, num_experts]` to the best experts, `[num_tokens, top_k]`, within each token's best groups."""
    if config.moe_router_group_topk:
        groups = scores.unflatten(1, (config.moe_router_num_groups, -1))
        best = groups.topk(_GROUP_SCORE_EXPERTS).values.sum(-1).topk(config.moe_router_group_topk).indices
        is_left_out = groups.new_ones(groups.shape[:2], dtype=torch.bool).scatter_(1, best, False)
        scores = groups.masked_fill(is_left_out[..., None], -torch.inf).flatten(1)
    return scores.topk(config.moe_router_topk).indices
