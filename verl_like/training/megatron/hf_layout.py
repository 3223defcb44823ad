"""Cuts a Transformers model's weights into the matrices that `mapping` knows, and joins those again.

Families name, stack and interleave the same matrices in several ways. Their *parts* have one form: Llama's names, with
DeepSeek's for an MoE layer, a matrix `[out_features, in_features]` for each projection of each expert, and a vector for
each bias. This module does not import Megatron.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from verl_like.models.score_head import get_backbone
from verl_like.models.weights.names import weight_shapes

_HEAD_PREFIXES = ("lm_head.", "score.")
_RENAMED_MODULES = {"mlp.router.": "mlp.gate.", "mlp.shared_expert.": "mlp.shared_experts."}


def get_text_decoder(skeleton: Any) -> Any:
    """Return the module that has the token embeddings and the decoder layers, also in a vision-language model."""
    backbone = get_backbone(skeleton)
    return getattr(backbone, "language_model", backbone)


def has_output_gate(hf_attention: Any) -> bool:
    """Return whether an attention module's `q_proj` also computes a gate for each head's output."""
    has_plain_heads = hasattr(hf_attention, "k_proj")
    return has_plain_heads and hf_attention.q_proj.out_features == 2 * hf_attention.o_proj.in_features


class HfLayout:
    """The parts of each weight in a model's weight stream.

    `part_shapes` and `weight_of` are by a part's name. `vision_shapes` has the weights that are outside the text
    decoder and its head, and so have no parts.
    """

    def __init__(self, skeleton: Any) -> None:
        self._decoder = get_text_decoder(skeleton)
        self._prefix = next(f"{name}." for name, module in skeleton.named_modules() if module is self._decoder)
        self._weight_shapes = weight_shapes(skeleton)
        self._part_names: dict[str, list[str]] = {}
        self._only_renamed: set[str] = set()
        self.part_shapes: dict[str, torch.Size] = {}
        self.weight_of: dict[str, str] = {}
        self.vision_shapes: dict[str, torch.Size] = {}
        for name, shape in self._weight_shapes.items():
            if not name.startswith((self._prefix, *_HEAD_PREFIXES)):
                self.vision_shapes[name] = shape
                continue
            weight = torch.empty(shape, device="meta")
            views = self._view_parts(name, weight)
            self._part_names[name] = list(views)
            for part, view in views.items():
                self.weight_of[part] = name
                self.part_shapes[part] = _as_matrix(view).shape
                if view is weight and weight.ndim <= 2:
                    self._only_renamed.add(part)

    def part_names(self, names: Iterable[str]) -> list[str]:
        """Return the names of these weights' parts."""
        return [part for name in names for part in self._part_names[name]]

    def split(self, name: str, weight: Tensor) -> dict[str, Tensor]:
        """Return a weight's parts by name. An expert's are views, so only those that are copied get read from disk."""
        return {part: _as_matrix(view) for part, view in self._view_parts(name, weight).items()}

    def join(self, parts: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Yield each weight as soon as all its parts have come."""
        unfinished: dict[str, tuple[Tensor, dict[str, Tensor]]] = {}  # With the views that are still to be filled.
        for part, tensor in parts:
            name = self.weight_of[part]
            if part in self._only_renamed:
                yield name, tensor
                continue
            if name not in unfinished:
                weight = tensor.new_empty(self._weight_shapes[name])
                unfinished[name] = weight, self._view_parts(name, weight)
            view = unfinished[name][1].pop(part)
            view.copy_(tensor.reshape(view.shape))
            if not unfinished[name][1]:
                yield name, unfinished.pop(name)[0]

    def _view_parts(self, name: str, weight: Tensor) -> dict[str, Tensor]:
        """Return views that cover a weight, by part. Flattening all but its last dimension makes a view the part."""
        if name.startswith(_HEAD_PREFIXES):
            return {name: weight}
        name = name.removeprefix(self._prefix)
        if not (match := re.fullmatch(r"layers\.(\d+)\.(.+)", name)):
            return {f"model.{name}": weight}
        views = _view_layer_parts(self._decoder.layers[int(match[1])], match[2], weight)
        return {f"model.layers.{match[1]}.{part}": view for part, view in views.items()}


def _as_matrix(view: Tensor) -> Tensor:
    return view.flatten(0, -2) if view.ndim > 2 else view


def _view_layer_parts(layer: Any, name: str, weight: Tensor) -> dict[str, Tensor]:
    if stack := re.fullmatch(r"mlp\.experts\.(gate_up_proj|down_proj)(_bias)?", name):
        return _view_experts(layer.mlp.experts, stack[1], "bias" if stack[2] else "weight", weight)
    if name.startswith("linear_attn."):
        views = _view_gated_delta_net(layer.linear_attn, name.removeprefix("linear_attn."), weight)
        return {f"linear_attn.{part}": view for part, view in views.items()}
    if name == "self_attn.q_proj.weight" and has_output_gate(layer.self_attn):
        # Each query head is followed by its gate. Megatron has all the queries of a KV head, and then their gates.
        attention = layer.self_attn
        return {name: weight.unflatten(0, (-1, attention.num_key_value_groups, 2, attention.head_dim)).transpose(1, 2)}
    for module, renamed in _RENAMED_MODULES.items():
        name = name.replace(module, renamed)
    return {name: weight}


def _view_experts(experts: Any, projection: str, kind: str, stack: Tensor) -> dict[str, Tensor]:
    """Cut one of the tensors that stack a layer's experts along dimension 0."""
    if kind == "weight" and experts.is_transposed:
        stack = stack.mT
    if projection == "down_proj":
        stacks = {projection: stack}
    else:
        gate, up = stack.chunk(2, 1) if experts.is_concatenated else (stack[:, 0::2], stack[:, 1::2])
        stacks = {"gate_proj": gate, "up_proj": up}
    return {
        f"mlp.experts.{expert}.{name}.{kind}": each[expert]
        for expert in range(len(stack))
        for name, each in stacks.items()
    }


def _view_gated_delta_net(mixer: Any, name: str, weight: Tensor) -> dict[str, Tensor]:
    """Cut a gated delta net's projections and its convolution into one part for each thing that they compute."""
    qkv = {"q": mixer.key_dim, "k": mixer.key_dim, "v": mixer.value_dim}
    # The rows of each part, and the number of groups in which the parts take turns.
    fused: dict[str, tuple[str, dict[str, int], int]] = {
        "conv1d.weight": ("conv1d", qkv, 1),
        "in_proj_qkv.weight": ("in_proj", qkv, 1),
        "in_proj_qkvz.weight": ("in_proj", qkv | {"z": mixer.value_dim}, mixer.num_k_heads),
        "in_proj_ba.weight": ("in_proj", dict.fromkeys("ba", mixer.num_v_heads), mixer.num_k_heads),
    }
    if name not in fused:
        return {name: weight}
    module, rows, num_groups = fused[name]
    views = weight.unflatten(0, (num_groups, -1)).split([count // num_groups for count in rows.values()], 1)
    return {f"{module}_{part}.weight": view for part, view in zip(rows, views, strict=True)}
