"""The platform of Huawei's Ascend NPUs, through torch_npu."""

from collections.abc import Iterable, Mapping
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from verl_like.platforms.accelerator import Accelerator
from verl_like.platforms.attention import AttentionKernel, AttentionOptions, VarlenMetadata, select_shared
from verl_like.platforms.base import Build

_BOTTOM_RIGHT, _BAND = 3, 4  # `sparse_mode` for a causal mask, and for a sliding window.


class NPU(Accelerator):
    """Ascend NPUs: HCCL, fused attention, and MindSpeed for Megatron."""

    name = device_type = "npu"
    collective_backend = "cpu:gloo,npu:hccl"
    visible_devices_variable = "ASCEND_RT_VISIBLE_DEVICES"
    ray_resource = "NPU"
    peak_tflops: Mapping[str, float] = {"910B": 354}
    has_fused_adamw = False
    builds: Mapping[str, Build] = {
        "torch": Build("torch-npu", ("torch_npu",)),
        "megatron": Build("MindSpeed", ("mindspeed.megatron_adaptor", "megatron.core")),
        "vllm": Build("vllm-ascend"),
    }

    def attention_kernels(self) -> Iterable[tuple[str, AttentionKernel]]:
        return [("npu_fusion_attention", _fused_attention)]


def _fused_attention(
    query: Tensor, key: Tensor, value: Tensor, varlen: VarlenMetadata, options: AttentionOptions
) -> Tensor:
    """Compute `Platform.dense_attention` with `npu_fusion_attention`, in its packed TND layout."""
    import torch_npu

    if options.softcap:
        raise NotImplementedError("it has no softcap")
    band = {"pre_tockens": options.window - 1, "next_tockens": 0} if options.window else {}
    return torch_npu.npu_fusion_attention(
        query,
        select_shared(key, varlen.key_index),
        select_shared(value, varlen.key_index),
        query.shape[1],
        "TND",
        atten_mask=_build_compressed_mask(query.device),
        scale=options.scale,
        actual_seq_qlen=list(accumulate(varlen.seqlens_q)),
        actual_seq_kvlen=list(accumulate(varlen.seqlens_k)),
        sparse_mode=_BAND if band else _BOTTOM_RIGHT,
        **band,
    )[0]


@cache
def _build_compressed_mask(device: torch.device) -> Tensor:
    """Return the fixed-size causal mask that both sparse modes take, whatever the sequences' lengths."""
    return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)
