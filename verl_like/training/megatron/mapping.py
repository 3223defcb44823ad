"""The mapping between Megatron's weights and Hugging Face's: their names, fusion and tensor-parallel sharding.

One table serves both directions. Its Hugging Face names are those of the parts that `hf_layout` cuts weights into.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from verl_like.parallel.dims import get_num_kv_heads


class Partition(Enum):
    """How a Megatron weight is fused from Hugging Face weights, and split over the tensor-parallel ranks."""

    DIM0 = auto()  # One weight, replicated or split along dimension 0, as in ColumnParallelLinear.
    DIM1 = auto()  # One weight, split along dimension 1, as in RowParallelLinear.
    VOCAB = auto()  # Vocab-parallel: split along dimension 0, after padding with rows of zeros so that it divides.
    QKV = auto()  # Interleaved by GQA group: for each KV head in turn, its query heads, its key and its value.
    KEY_HEADS = auto()  # Interleaved in the same way, by a gated delta net's key heads.
    SWIGLU = auto()  # For each rank in turn: its rows of gate_proj, then its rows of up_proj.

    @property
    def dim(self) -> int:
        """The dimension along which the ranks split the weight."""
        return 1 if self is Partition.DIM1 else 0

    def count_head_groups(self, text_config: Any) -> int | None:
        """Return the number of groups in which a fused weight's parts take turns, or None for one on each rank."""
        if self is Partition.KEY_HEADS:
            return text_config.linear_num_key_heads
        return get_num_kv_heads(text_config) if self is Partition.QKV else None


_ATTENTION = "self_attention."
_EXPERT = "mlp.experts.local_experts.{expert}."
_GROUPED = "mlp.experts."
_SHARED = "mlp.shared_experts."
_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_EXPERT_FC1 = ("mlp.experts.{expert}.gate_proj", "mlp.experts.{expert}.up_proj")
_EXPERT_FC2 = "mlp.experts.{expert}.down_proj"


def _weights(*modules: str) -> tuple[str, ...]:
    return tuple(f"{module}.weight" for module in modules)


def _biases(*modules: str) -> tuple[str, ...]:
    return tuple(f"{module}.bias" for module in modules)


# A rule has Megatron's names for a weight, the Hugging Face weights in it, and how it is split. A second Megatron name
# is Transformer Engine's, which fuses a norm with the GEMM after it, and a layer's experts into a grouped GEMM.
_NON_LAYER_RULES = [
    (["embedding.word_embeddings.weight"], _weights("model.embed_tokens"), Partition.VOCAB),
    (["decoder.final_layernorm.weight"], _weights("model.norm"), Partition.DIM0),
    (["output_layer.weight"], _weights("lm_head"), Partition.VOCAB),
    (["score.weight"], ("score.weight",), Partition.DIM0),
    (["score.bias"], ("score.bias",), Partition.DIM0),
]
_LAYER_RULES = [
    (
        ["input_layernorm.weight", *(f"{_ATTENTION}{name}.layer_norm_weight" for name in ("linear_qkv", "in_proj"))],
        _weights("input_layernorm"),
        Partition.DIM0,
    ),
    ([_ATTENTION + "linear_qkv.weight"], _weights(*_QKV), Partition.QKV),
    ([_ATTENTION + "linear_qkv.bias"], _biases(*_QKV), Partition.QKV),
    ([_ATTENTION + "linear_proj.weight"], _weights("self_attn.o_proj"), Partition.DIM1),
    ([_ATTENTION + "linear_proj.bias"], _biases("self_attn.o_proj"), Partition.DIM0),
    ([_ATTENTION + "core_attention.softmax_offset"], ("self_attn.sinks",), Partition.DIM0),
    ([_ATTENTION + "k_layernorm.weight"], _weights("self_attn.k_norm"), Partition.DIM0),
    (
        ["pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight"],
        _weights("post_attention_layernorm"),
        Partition.DIM0,
    ),
    (["mlp.linear_fc1.weight"], _weights("mlp.gate_proj", "mlp.up_proj"), Partition.SWIGLU),
    (["mlp.linear_fc2.weight"], _weights("mlp.down_proj"), Partition.DIM1),
    (["mlp.router.weight"], _weights("mlp.gate"), Partition.DIM0),
    (["mlp.router.bias"], _biases("mlp.gate"), Partition.DIM0),
    (["mlp.router.expert_bias"], ("mlp.gate.e_score_correction_bias",), Partition.DIM0),
    ([_EXPERT + "linear_fc1.weight", _GROUPED + "linear_fc1.weight{expert}"], _weights(*_EXPERT_FC1), Partition.SWIGLU),
    ([_EXPERT + "linear_fc1.bias", _GROUPED + "linear_fc1.bias{expert}"], _biases(*_EXPERT_FC1), Partition.SWIGLU),
    ([_EXPERT + "linear_fc2.weight", _GROUPED + "linear_fc2.weight{expert}"], _weights(_EXPERT_FC2), Partition.DIM1),
    ([_EXPERT + "linear_fc2.bias", _GROUPED + "linear_fc2.bias{expert}"], _biases(_EXPERT_FC2), Partition.DIM0),
    ([_SHARED + "linear_fc1.weight"], _weights(_SHARED + "gate_proj", _SHARED + "up_proj"), Partition.SWIGLU),
    ([_SHARED + "linear_fc2.weight"], _weights(_SHARED + "down_proj"), Partition.DIM1),
    ([_SHARED + "gate_weight"], _weights("mlp.shared_expert_gate"), Partition.DIM0),
]
_GATED_DELTA_NET_RULES = [
    ([_ATTENTION + "in_proj.weight"], _weights(*(f"linear_attn.in_proj_{x}" for x in "qkvzba")), Partition.KEY_HEADS),
    ([_ATTENTION + "conv_weight"], _weights(*(f"linear_attn.conv1d_{x}" for x in "qkv")), Partition.KEY_HEADS),
    ([_ATTENTION + "dt_bias"], ("linear_attn.dt_bias",), Partition.DIM0),
    ([_ATTENTION + "A_log"], ("linear_attn.A_log",), Partition.DIM0),
    ([_ATTENTION + "norm_weight"], _weights("linear_attn.norm"), Partition.DIM0),
    ([_ATTENTION + "out_proj.weight"], _weights("linear_attn.out_proj"), Partition.DIM1),
]
_GQA_RULES = [([_ATTENTION + "q_layernorm.weight"], _weights("self_attn.q_norm"), Partition.DIM0)]
_MLA_RULES = [
    ([_ATTENTION + "linear_q_proj.weight"], _weights("self_attn.q_proj"), Partition.DIM0),
    ([_ATTENTION + "linear_q_down_proj.weight"], _weights("self_attn.q_a_proj"), Partition.DIM0),
    ([_ATTENTION + "linear_q_up_proj.weight"], _weights("self_attn.q_b_proj"), Partition.DIM0),
    ([_ATTENTION + "linear_kv_down_proj.weight"], _weights("self_attn.kv_a_proj_with_mqa"), Partition.DIM0),
    ([_ATTENTION + "linear_kv_up_proj.weight"], _weights("self_attn.kv_b_proj"), Partition.DIM0),
    (
        [_ATTENTION + "q_layernorm.weight", _ATTENTION + "linear_q_up_proj.layer_norm_weight"],
        _weights("self_attn.q_a_layernorm"),
        Partition.DIM0,
    ),
    (
        [_ATTENTION + "kv_layernorm.weight", _ATTENTION + "linear_kv_up_proj.layer_norm_weight"],
        _weights("self_attn.kv_a_layernorm"),
        Partition.DIM0,
    ),
]


@dataclass(frozen=True)
class WeightMapping:
    """The Hugging Face weights that make up one of Megatron's."""

    hf_templates: tuple[str, ...]  # Names, in which `{expert}` stands for an expert's global index.
    partition: Partition
    local_expert: int | None = None  # The expert's index on its EP rank, or None outside the experts.

    def hf_names(self, first_expert: int = 0) -> list[str]:
        """Return the Hugging Face names on an EP rank whose experts start at the global index `first_expert`."""
        return [template.format(expert=first_expert + (self.local_expert or 0)) for template in self.hf_templates]


def find_mapping(name: str, first_layer: int, is_mla: bool) -> WeightMapping | None:
    """Look up a Megatron weight by its name in a pipeline stage, whose layers start at `first_layer` of the model."""
    rules, prefix = _NON_LAYER_RULES, ""
    if layer := re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", name):
        rules = _LAYER_RULES + _GATED_DELTA_NET_RULES + (_MLA_RULES if is_mla else _GQA_RULES)
        name, prefix = layer[2], f"model.layers.{first_layer + int(layer[1])}."
    local_expert = None
    if expert := re.search(r"(?<=local_experts\.)\d+|(?<=weight)\d+$|(?<=bias)\d+$", name):
        local_expert = int(expert[0])
        name = name[: expert.start()] + "{expert}" + name[expert.end() :]
    for megatron_names, hf_names, partition in rules:
        if name in megatron_names:
            return WeightMapping(tuple(prefix + hf_name for hf_name in hf_names), partition, local_expert)
    return None


def hf_to_megatron(
    partition: Partition, hf_weights: list[Tensor], shape: torch.Size, *, tp_rank: int, tp_size: int, text_config: Any
) -> Tensor:
    """Build one rank's shard, of `shape`, of a Megatron weight. Only the rows that the rank needs are read."""
    if partition is Partition.VOCAB:
        rows = hf_weights[0][tp_rank * shape[0] :][: shape[0]]
        return torch.cat([rows, rows.new_zeros(shape[0] - len(rows), shape[1])])
    shards = [weight.chunk(tp_size, partition.dim)[tp_rank] for weight in hf_weights]
    if len(shards) == 1:
        return shards[0]
    num_groups = (partition.count_head_groups(text_config) or tp_size) // tp_size
    return torch.cat([shard.unflatten(0, (num_groups, -1)) for shard in shards], 1).flatten(0, 1)


def megatron_to_hf(
    partition: Partition, tp_shards: list[Tensor], hf_shapes: list[torch.Size], text_config: Any
) -> list[Tensor]:
    """Rebuild the Hugging Face weights from every tensor-parallel rank's shard of a Megatron weight."""
    full = torch.cat(tp_shards, partition.dim) if len(tp_shards) > 1 else tp_shards[0]
    if len(hf_shapes) == 1:
        return [full[: hf_shapes[0][0]]]  # Without any padding of the vocabulary.
    num_groups = partition.count_head_groups(text_config) or len(tp_shards)
    grouped = full.unflatten(0, (num_groups, -1)).split([shape[0] // num_groups for shape in hf_shapes], 1)
    return [weight.flatten(0, 1) for weight in grouped]
