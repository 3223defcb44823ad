"""A LoRA adapter as plain data: the weights it adapts, its initialization, merging and files. This needs no PEFT."""

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from verl_like.models.weights.names import expert_weight_names, is_lora_weight
from verl_like.models.weights.stored import map_tensors

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"


@dataclass(frozen=True, kw_only=True)
class LoraDelta:
    """The low-rank update of one weight, scaling * B @ A.

    For stacked experts, PEFT concatenates the experts' A along the rows and interleaves their B along the columns.
    """

    a_name: str
    b_name: str
    scaling: float
    num_experts: int = 0  # 0 unless the weight is a stack of experts.
    is_transposed: bool = False  # The weight is [in_features, out_features].
    is_unstacked: bool = False  # Weight streams carry its experts one by one.

    def compute(self, tensors: Mapping[str, Tensor], expert: int = 0, chunk: int = 0, num_chunks: int = 1) -> Tensor:
        """Compute the update in float32, for one expert and one of `num_chunks` equal runs of output features."""
        a, b = tensors[self.a_name].float(), tensors[self.b_name].float()
        stack_size = max(self.num_experts, 1)
        update = self.scaling * b[:, expert::stack_size].chunk(num_chunks)[chunk] @ a.chunk(stack_size)[expert]
        return update.T if self.is_transposed else update


@dataclass(frozen=True, kw_only=True)
class LoraAdapter:
    """The description of a LoRA adapter, without its weights."""

    peft_config: dict[str, Any]  # The content of adapter_config.json.
    deltas: dict[str, LoraDelta]  # By the name of the adapted weight.
    shapes: dict[str, tuple[int, ...]]  # Of every trained tensor: the A and B matrices, and any value head.
    seed: int = 0
    initial_weights_file: str | None = None
    init: str = "kaiming"  # How A is drawn if there is no such file: "kaiming" or "xavier".
    base_quantization: str | None = None  # QLoRA: the format of the frozen base's linear layers.

    @property
    def adapts_experts(self) -> bool:
        """Whether any adapted weight is a stack of MoE experts."""
        return any(delta.num_experts for delta in self.deltas.values())

    @property
    def rank(self) -> int:
        """The highest LoRA rank of any layer."""
        return max(self.shapes[delta.a_name][0] // max(delta.num_experts, 1) for delta in self.deltas.values())

    def add_initial_weights(self, base: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Yield the base weights, then the adapter's initial ones. Those in `initial_weights_file` take precedence."""
        stored = map_tensors(self.initial_weights_file) if self.initial_weights_file else {}
        yield from ((name, stored.get(peft_file_key(name), tensor)) for name, tensor in base)
        for name in filter(is_lora_weight, self.shapes):
            yield name, stored.get(peft_file_key(name), self._initialize(name))

    def merge_into(
        self, base: Iterable[tuple[str, Tensor]], tensors: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the base weights with the adapter's `tensors` merged in. A trained value head replaces the base's."""
        unstacked: dict[str, tuple[LoraDelta, int, int, int]] = {}
        for stack_name, stack_delta in self.deltas.items():
            for expert in range(stack_delta.num_experts if stack_delta.is_unstacked else 0):
                names = expert_weight_names(stack_name, expert)
                unstacked |= {name: (stack_delta, expert, chunk, len(names)) for chunk, name in enumerate(names)}
        for name, weight in base:
            if name in unstacked:
                stack_delta, expert, chunk, num_chunks = unstacked[name]
                update = stack_delta.compute(tensors, expert, chunk, num_chunks)
            elif (delta := self.deltas.get(name)) and delta.num_experts:
                update = torch.stack([delta.compute(tensors, expert) for expert in range(delta.num_experts)])
            elif delta:
                update = delta.compute(tensors)
            else:
                yield name, tensors.get(name, weight)
                continue
            yield name, update + weight.to(update.device)

    def write(self, tensors: Mapping[str, Tensor], directory: Path) -> None:
        """Write the adapter's `tensors` and config in the format that `PeftModel.from_pretrained` loads."""
        directory.mkdir(parents=True, exist_ok=True)
        stored = {peft_file_key(name): tensor.contiguous() for name, tensor in tensors.items()}
        safetensors.torch.save_file(stored, directory / WEIGHTS_FILE, {"format": "pt"})
        (directory / CONFIG_FILE).write_text(json.dumps(self.peft_config, indent=2, sort_keys=True))

    def _initialize(self, name: str) -> Tensor:
        """Return a zero B or a random A. A is seeded by its name, so it is the same on any number of ranks."""
        weight = torch.zeros(self.shapes[name], device="cpu")
        if ".lora_A." not in name:
            return weight
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self.seed} {name}".encode()))
        fan_in = weight.shape[1]
        if self.init == "xavier":
            return weight.normal_(0, (2 / (self.rank + fan_in)) ** 0.5, generator=generator)
        bound = fan_in**-0.5
        return weight.uniform_(-bound, bound, generator=generator)


def peft_file_key(name: str) -> str:
    """Return the key under which PEFT's adapter file stores a parameter."""
    return f"base_model.model.{name.replace('.default.', '.')}"
