"""The names of weights in weight sync and export: Transformers' own, with MoE experts unstacked as on the Hub."""

from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from verl_like.compat.transformers_weights import StoredKeys, revert_weight_conversion

# In memory a layer's experts are two stacked tensors, [num_experts, out_features, in_features]. Each expert's rows
# are these projections, concatenated.
_EXPERT_PROJECTIONS = {"experts.gate_up_proj": ("gate_proj", "up_proj"), "experts.down_proj": ("down_proj",)}
QUANTIZED_SUFFIX = "_quantized"  # Of the parameter that holds a quantized weight's bytes.


def unique_state_dict(model: Any) -> dict[str, Tensor]:
    """Return a model's parameters and persistent buffers, tied ones once. The base keeps its names under LoRA."""
    unique = {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
    return {
        name if is_lora_weight(name) else name.replace(".base_layer", "").removesuffix(QUANTIZED_SUFFIX): value
        for name, value in model.state_dict(keep_vars=True).items()
        if name in unique
    }


def is_lora_weight(name: str) -> bool:
    """Return whether a parameter is a LoRA layer's A or B matrix."""
    return ".lora_A." in name or ".lora_B." in name


def stacked_expert_names(model: Any) -> set[str]:
    """Return the names of the stacked tensors to unstack. A family with another format on the Hub has none."""
    suffixes = tuple(_EXPERT_PROJECTIONS)
    stacks = {name: value for name, value in unique_state_dict(model).items() if name.endswith(suffixes)}
    if not stacks:
        return set()
    name, value = next(iter(stacks.items()))
    stack = torch.empty(value.shape, device="meta")
    hub_names = revert_weight_conversion(model, {name: stack}).keys()
    return set(stacks) if hub_names == dict(unstack_experts(name, stack)).keys() else set()


def expert_weight_names(name: str, expert_id: int) -> list[str]:
    """Return the names of one expert's projections, which split its rows of the stacked tensor `name` equally."""
    prefix, _, leaf = name.rpartition(".")
    return [f"{prefix}.{expert_id}.{projection}.weight" for projection in _EXPERT_PROJECTIONS[f"experts.{leaf}"]]


def unstack_experts(name: str, stack: Tensor, expert_ids: Iterable[int] | None = None) -> Iterator[tuple[str, Tensor]]:
    """Yield named views of each expert's projections. Give `expert_ids` if `stack` holds only some of the experts."""
    for expert_id, expert in zip(expert_ids or range(len(stack)), stack, strict=True):
        names = expert_weight_names(name, expert_id)
        yield from zip(names, expert.chunk(len(names)), strict=True)


def count_active_parameters(model: Any) -> int:
    """Count the parameters that compute one token, which in an MoE layer are those of its top-k experts."""
    top_k = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
    return sum(
        value.numel() // len(value) * top_k if top_k and ".experts." in name and value.ndim == 3 else value.numel()
        for name, value in model.named_parameters()
    )


class WeightIndex:
    """Where each tensor of a model's `unique_state_dict` is, for code that would otherwise walk its modules each step.

    It holds no reference to the model, whose tensors may be replaced, but whose modules must stay.
    """

    def __init__(self, model: Any) -> None:
        self.stacked = stacked_expert_names(model)
        paths = {id(tensor): path for path, tensor in (*model.named_parameters(), *model.named_buffers())}
        self._getters = {name: attrgetter(paths[id(tensor)]) for name, tensor in unique_state_dict(model).items()}

    def get_tensors(self, model: Any) -> dict[str, Tensor]:
        """Return the model's `unique_state_dict`."""
        return {name: get(model) for name, get in self._getters.items()}

    def get_views(self, model: Any) -> dict[str, Tensor]:
        """Return a view of every weight of an unsharded model, under its name in a weight stream."""
        views: dict[str, Tensor] = {}
        for name, value in self.get_tensors(model).items():
            views.update(unstack_experts(name, value.detach()) if name in self.stacked else {name: value.detach()})
        return views


def weight_views(model: Any) -> dict[str, Tensor]:
    """Return `WeightIndex.get_views` of a model that is read only once."""
    return WeightIndex(model).get_views(model)


def weight_shapes(model: Any) -> dict[str, torch.Size]:
    """Return the full shape of every weight, under its name in a weight stream. The model may be sharded."""
    stacked = stacked_expert_names(model)
    shapes: dict[str, torch.Size] = {}
    for name, value in unique_state_dict(model).items():
        views = unstack_experts(name, torch.empty(value.shape, device="meta")) if name in stacked else [(name, value)]
        shapes |= {each: view.shape for each, view in views}
    return shapes


class HubNameConverter:
    """Converts a weight stream to the names in the model's files, which vLLM and SGLang expect.

    They differ from the modules' names in some families, such as Mixtral.
    """

    def __init__(self, skeleton: Any) -> None:
        self._skeleton = skeleton
        stacked = stacked_expert_names(skeleton)
        # On the meta device, since converting a sharded weight would run collectives on the one rank that exports.
        others = {
            name: torch.empty(value.shape, device="meta")
            for name, value in unique_state_dict(skeleton).items()
            if name not in stacked
        }
        stored = revert_weight_conversion(skeleton, others)
        # For each weight that the files hold otherwise, all those that are converted together with it.
        self._groups = {name: {name} for name in others.keys() - stored.keys()}
        for conversion in StoredKeys(skeleton).plan_conversions(stored):
            if conversion.converter or conversion.name not in conversion.patterns:
                group = set(conversion.run(stored.__getitem__))
                self._groups |= dict.fromkeys(group, group)

    def group(self, names: Iterable[str]) -> Iterator[list[str]]:
        """Yield the names in the groups that can only be converted together, each as soon as it is complete."""
        seen = set()
        for name in names:
            seen.add(name)
            if (group := self._groups.get(name, {name})) <= seen:
                yield sorted(group)

    def __call__(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        waiting: dict[str, Tensor] = {}
        for name, tensor in weights:
            if group := self._groups.get(name):
                waiting[name] = tensor
                if group <= waiting.keys():
                    yield from self._convert({each: waiting.pop(each) for each in sorted(group)})
                else:  # The stream may overwrite it.
                    waiting[name] = tensor.clone()
            else:
                yield name, tensor
            del tensor  # Free it before the next one is gathered.

    def _convert(self, weights: dict[str, Tensor]) -> Iterable[tuple[str, Tensor]]:
        return revert_weight_conversion(self._skeleton, weights).items()
