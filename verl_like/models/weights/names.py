"""The names under which weights travel: Transformers' own, with a mixture's experts one at a time, as on the Hub."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

# In memory a layer's experts are two tensors, [experts, rows, columns]. The rows of each hold these.
_EXPERT_PARTS = {"experts.gate_up_proj": ("gate_proj", "up_proj"), "experts.down_proj": ("down_proj",)}


def saved_tensors(model: Any) -> dict[str, Tensor]:
    """Parameters and saved buffers as the model holds them; tied ones once. An adapter renames none of them."""
    unique = {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
    return {
        name if is_adapter(name) else name.replace(".base_layer", ""): value
        for name, value in model.state_dict(keep_vars=True).items()
        if name in unique
    }


def is_adapter(name: str) -> bool:
    return ".lora_A." in name or ".lora_B." in name


def stacked_experts(model: Any) -> set[str]:
    """The tensors that travel in pieces. Families that lay their experts out otherwise send them whole."""
    stacks = {name: value for name, value in saved_tensors(model).items() if name.endswith(tuple(_EXPERT_PARTS))}
    if not stacks:
        return set()
    name, value = next(iter(stacks.items()))
    stack = torch.empty(value.shape, device="meta")
    on_the_hub = revert_weight_conversion(model, {name: stack})
    return set(stacks) if on_the_hub.keys() == dict(expert_pieces(name, stack)).keys() else set()


def expert_parts(name: str, number: int) -> list[str]:
    """The names of the equal runs of rows in one expert of a stacked tensor."""
    prefix, _, last = name.rpartition(".")
    return [f"{prefix}.{number}.{part}.weight" for part in _EXPERT_PARTS[f"experts.{last}"]]


def expert_pieces(name: str, experts: Tensor, numbers: Iterable[int] | None = None) -> Iterator[tuple[str, Tensor]]:
    """Views of a stacked tensor, or of the experts from it that have these numbers."""
    for number, expert in zip(numbers or range(len(experts)), experts, strict=True):
        parts = expert_parts(name, number)
        yield from zip(parts, expert.chunk(len(parts)), strict=True)


def active_parameters(model: Any) -> int:
    """Those that take part in computing one token."""
    chosen = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
    return sum(
        value.numel() // len(value) * chosen if chosen and ".experts." in name and value.ndim == 3 else value.numel()
        for name, value in model.named_parameters()
    )


def weight_views(model: Any) -> dict[str, Tensor]:
    """Every weight of an unsharded model, under the name that it travels by."""
    stacked, views = stacked_experts(model), dict[str, Tensor]()
    for name, value in saved_tensors(model).items():
        views.update(expert_pieces(name, value.detach()) if name in stacked else {name: value.detach()})
    return views


def weight_shapes(model: Any) -> dict[str, torch.Size]:
    return {name: view.shape for name, view in weight_views(model).items()}


class HubNames:
    """For the families whose files have other names than their modules, such as Mixtral. Engines read the files'."""

    def __init__(self, skeleton: Any) -> None:
        self._skeleton, stacked = skeleton, stacked_experts(skeleton)
        whole = {name: value for name, value in saved_tensors(skeleton).items() if name not in stacked}
        self._renamed = whole.keys() - revert_weight_conversion(skeleton, whole).keys()

    def __call__(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            if name in self._renamed:
                yield from revert_weight_conversion(self._skeleton, {name: tensor}).items()
            else:
                yield name, tensor
            del tensor
