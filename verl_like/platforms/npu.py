"""Huawei's Ascend NPUs, through torch_npu."""

from collections.abc import Iterable, Mapping
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from verl_like.platforms.accelerator import Accelerator, Kernel
from verl_like.platforms.attention import AttentionOptions, Spans, select_shared
from verl_like.platforms.base import Build

_BOTTOM_RIGHT, _BAND = 3, 4  # The kernel's sparse modes.


class NPU(Accelerator):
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

    def attention_kernels(self) -> Iterable[tuple[str, Kernel]]:
        return [("npu_fusion_attention", _fused_attention)]


def _fused_attention(query: Tensor, key: Tensor, value: Tensor, spans: Spans, options: AttentionOptions) -> Tensor:
    import torch_npu

    if options.softcap:
        raise NotImplementedError("it cannot cap scores")
    band = {"pre_tockens": options.window - 1, "next_tockens": 0} if options.window else {}
    return torch_npu.npu_fusion_attention(
        query,
        select_shared(key, spans.key_index),
        select_shared(value, spans.key_index),
        query.shape[1],
        "TND",
        atten_mask=_compressed_mask(query.device),
        scale=options.scale,
        actual_seq_qlen=list(accumulate(spans.queries)),
        actual_seq_kvlen=list(accumulate(spans.keys)),
        sparse_mode=_BAND if band else _BOTTOM_RIGHT,
        **band,
    )[0]


@cache
def _compressed_mask(device: torch.device) -> Tensor:
    """Those modes take this one mask, whatever the lengths."""
    return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)
