"""The frozen base under a LoRA adapter: its quantization (QLoRA), and how the models of one process share it."""

from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from verl_like.config.roles import HeadType
from verl_like.models.loading import ModelSource
from verl_like.models.lora.adapter import LoraAdapter
from verl_like.models.lora.peft import attach_lora_adapter
from verl_like.models.quantization.weights import BASE_FORMATS, QuantizedWeights, find_linear_weights


class SharedBase(dict[str, Tensor]):
    """This rank's shards of the frozen weights that several LoRA models share. A plain dict has no weak references."""


# By the pool's process group, since a later run in this process may find other weights at the same path. An entry
# lasts as long as an engine uses it.
_SHARED_BASES = WeakKeyDictionary[Any, WeakValueDictionary[tuple[Any, ...], SharedBase]]()


def get_shared_base(
    source: ModelSource, head: HeadType, dtype: torch.dtype, adapter: LoraAdapter, *, dp_shard: int = 1, ep: int = 1
) -> SharedBase:
    """Return the base that this process holds in this form. It is empty until a trainer has loaded and added it."""
    if not dist.is_initialized():
        return SharedBase()
    key = (source.path, source.revision, repr(source.overrides), head, dtype, adapter.base_quantization, dp_shard, ep)
    return _SHARED_BASES.setdefault(dist.group.WORLD, WeakValueDictionary()).setdefault(key, SharedBase())


def adapt_meta_model(model: Any, adapter: LoraAdapter, dtype: torch.dtype) -> QuantizedWeights | None:
    """Add LoRA layers to a model with no weights yet. Under QLoRA, also pack its base, and return what was packed."""
    if not adapter.base_quantization:
        attach_lora_adapter(model, adapter)
        return None
    quantized = QuantizedWeights(find_linear_weights(model), BASE_FORMATS[adapter.base_quantization], dtype)
    attach_lora_adapter(model, adapter)  # PEFT reads the shapes of the float weights.
    quantized.replace_parameters()
    return quantized
