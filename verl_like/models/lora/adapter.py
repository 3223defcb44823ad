"""A LoRA adapter as plain data: what it changes, its files, and its merging. This needs no PEFT."""

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from verl_like.models.weights.names import expert_parts, is_adapter

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"


@dataclass(frozen=True)
class Delta:
    """Adds scale * B @ A to one weight. The factors of stacked experts lie side by side, as PEFT keeps them."""

    a: str
    b: str
    scale: float
    experts: int = 0
    is_transposed: bool = False
    travels_whole: bool = True

    def of(self, tensors: Mapping[str, Tensor], expert: int = 0, part: int = 0, parts: int = 1) -> Tensor:
        a, b, count = tensors[self.a].float(), tensors[self.b].float(), max(self.experts, 1)
        product = self.scale * b[:, expert::count].chunk(parts)[part] @ a.chunk(count)[expert]
        return product.T if self.is_transposed else product


@dataclass(frozen=True)
class Adapter:
    settings: dict[str, Any]  # The content of its config file.
    deltas: dict[str, Delta]  # By the name of the weight.
    shapes: dict[
        str, tuple[int, ...]
    ]  # Of all that is trained: the factors, and a head that is not a language model's.
    seed: int = 0
    start: str | None = None  # The file of its first weights.
    init: str = "kaiming"

    @property
    def adapts_experts(self) -> bool:
        return any(delta.experts for delta in self.deltas.values())

    @property
    def rank(self) -> int:
        return max(self.shapes[delta.a][0] // max(delta.experts, 1) for delta in self.deltas.values())

    def with_first_weights(self, base: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Drawn by name, so that they are the same on any number of ranks."""
        stored = safetensors.torch.load_file(self.start) if self.start else {}
        yield from ((name, stored.get(stored_name(name), tensor)) for name, tensor in base)
        for name in filter(is_adapter, self.shapes):
            fresh = torch.zeros(self.shapes[name], device="cpu")
            if ".lora_A." in name:
                generator = torch.Generator().manual_seed(zlib.crc32(f"{self.seed} {name}".encode()))
                if self.init == "xavier":
                    fresh.normal_(0, (2 / (self.rank + fresh.shape[1])) ** 0.5, generator=generator)
                else:
                    fresh.uniform_(-(bound := fresh.shape[1] ** -0.5), bound, generator=generator)
            yield name, stored.get(stored_name(name), fresh)

    def merged(self, base: Iterable[tuple[str, Tensor]], tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """The base with each delta added, and with a head that was trained in place of its own."""
        pieces = {
            piece: (delta, expert, part, len(parts))
            for name, delta in self.deltas.items()
            for expert in range(0 if delta.travels_whole else delta.experts)
            for parts in [expert_parts(name, expert)]
            for part, piece in enumerate(parts)
        }
        for name, weight in base:
            if name in pieces:
                change = pieces[name][0].of(tensors, *pieces[name][1:])
            elif (delta := self.deltas.get(name)) and delta.experts:
                change = torch.stack([delta.of(tensors, expert) for expert in range(delta.experts)])
            elif delta:
                change = delta.of(tensors)
            else:
                yield name, tensors.get(name, weight)
                continue
            yield name, change + weight.to(change.device)

    def write(self, tensors: Mapping[str, Tensor], directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        stored = {stored_name(name): tensor.contiguous() for name, tensor in tensors.items()}
        safetensors.torch.save_file(stored, directory / WEIGHTS_FILE, {"format": "pt"})
        (directory / CONFIG_FILE).write_text(json.dumps(self.settings, indent=2, sort_keys=True))


def stored_name(name: str) -> str:
    return f"base_model.model.{name.replace('.default.', '.')}"
