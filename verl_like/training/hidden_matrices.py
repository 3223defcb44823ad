"""Which parameters Muon trains: the weights of the linear maps between a model's embeddings and its head."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from verl_like.models.weights.names import is_lora_weight

_HEAD_NAMES = {"lm_head", "score", "classifier"}


class HiddenMatrix(NamedTuple):
    """The weight of a linear map, `[fan_out, fan_in]` or its transpose, or a stack of them with one for each expert."""

    weight: Tensor
    fan_out: int
    fan_in: int
    # LoRA on stacked experts has them all in one matrix: A concatenates their rows, and B interleaves their columns.
    blocks: tuple[int, int] = (1, 1)


def find_hidden_matrices(model: Any) -> dict[str, HiddenMatrix]:
    """Return by name the weights of a Transformers model's projections, MoE routers, experts and LoRA layers."""
    lm_head = model.get_output_embeddings()
    in_lm_head = set() if lm_head is None else set(lm_head.parameters())
    matrices = {}
    for name, weight in model.named_parameters():
        *path, leaf = name.split(".")
        module = model.get_submodule(".".join(path))
        if weight not in in_lm_head and _HEAD_NAMES.isdisjoint(path) and _is_linear_map(module, leaf, weight):
            blocks = _count_blocks(model, name)
            rows, columns = (size // count for size, count in zip(weight.shape[-2:], blocks, strict=True))
            fans = (columns, rows) if _is_transposed(module) else (rows, columns)
            matrices[name] = HiddenMatrix(weight, *fans, blocks)
    return matrices


def _count_blocks(model: nn.Module, name: str) -> tuple[int, int]:
    if not is_lora_weight(name):
        return 1, 1
    lora_layer = model.get_submodule(name.rpartition(".lora_")[0])
    num_experts = getattr(lora_layer, "num_experts", 1)
    return (num_experts, 1) if ".lora_A." in name else (1, num_experts)


def _is_linear_map(module: nn.Module, leaf: str, weight: Tensor) -> bool:
    """Tell matrices from what only has their shape: convolutions, experts' biases, per-head norms and Mamba's A_log."""
    class_name = type(module).__name__.lower()
    if weight.ndim == 3:
        return "expert" in class_name
    return weight.ndim == 2 and leaf == "weight" and not isinstance(module, nn.Embedding) and "norm" not in class_name


def _is_transposed(module: nn.Module) -> bool:
    """Whether a module stores `[fan_in, fan_out]`, as GPT-2's layers and gpt-oss's experts do."""
    gate_up, down = getattr(module, "gate_up_proj", None), getattr(module, "down_proj", None)
    if isinstance(gate_up, Tensor) and isinstance(down, Tensor):
        return gate_up.shape[-1] == 2 * down.shape[-2]
    return isinstance(module, Conv1D)
