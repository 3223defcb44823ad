"""The weights in a model's files that Transformers does not load, such as those for multi-token prediction.

They do not train. An export carries them over, since its config still claims them and inference engines read them.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from verl_like.compat.transformers_weights import StoredKeys
from verl_like.models.loading import ModelSource
from verl_like.models.weights.stored import map_wanted_tensors

_SCALE_SUFFIXES = ("_scale_inv", "_scale")  # Of an FP8 weight's key, in DeepSeek's format and in compressed-tensors.


class UnloadedWeights:
    """A language model's unloaded weights, by their keys in its files.

    They are memory-mapped at once, so that they outlast their files: `model.path` may be a checkpoint that is pruned.
    """

    def __init__(self, source: ModelSource) -> None:
        quantization = source.quantization()
        self._block_size = (quantization or {}).get("weight_block_size")
        # Without the overrides, since a layer that one of them removes is to be gone.
        skeleton = replace(source, overrides={}).build_skeleton()
        rename = StoredKeys(skeleton).rename
        loaded = skeleton.state_dict().keys() | dict(skeleton.named_buffers(remove_duplicate=False)).keys()
        dequantized = _find_weight_owners(skeleton) if quantization else ()  # Their scales are used up in loading.

        def is_unloaded(key: str) -> bool:
            return (name := rename(key)) not in loaded and not name.startswith(dequantized)

        with source.explain_errors("weights"):
            self._tensors = map_wanted_tensors(source, is_unloaded)

    def read(self) -> Iterator[tuple[str, Tensor]]:
        """Yield a copy of each as it is stored. An FP8 weight is dequantized, since an export has no quantization."""
        scale_keys = {
            key: key + suffix
            for key, weight in self._tensors.items()
            for suffix in _SCALE_SUFFIXES
            if weight.dtype == torch.float8_e4m3fn and key + suffix in self._tensors
        }
        for key in sorted(self._tensors.keys() - scale_keys.values()):
            weight = self._tensors[key].clone(memory_format=torch.contiguous_format)
            yield key, self._dequantize(weight, self._tensors[scale_keys[key]]) if key in scale_keys else weight

    def _dequantize(self, weight: Tensor, scale: Tensor) -> Tensor:
        """Multiply `[out_features, in_features]` by its scales: one for each block, for each row, or for all."""
        scale = torch.atleast_2d(scale.float())
        for dim, length in enumerate(weight.shape):
            block = self._block_size[dim] if self._block_size else -(-length // scale.shape[dim])
            scale = scale.repeat_interleave(block, dim).narrow(dim, 0, length)
        return (weight.float() * scale).bfloat16()


def _find_weight_owners(model: Any) -> tuple[str, ...]:
    """Return the name of each module that has parameters of its own, as a prefix."""
    return tuple({name.rpartition(".")[0] + "." for name, _ in model.named_parameters(remove_duplicate=False)})
