"""vLLM's internals that its CPU backend needs after a weight sync."""

from typing import Any

from verl_like.compat.guard import Library

VLLM = Library("vllm")


def repack_cpu_experts(model: Any) -> None:
    """Convert newly loaded MoE weights to the layout that vLLM's CPU kernel reads.

    vLLM packs only the weights that it starts with, and has no public call to pack later ones.
    """
    for module in model.modules():
        moe_kernel = getattr(getattr(module, "quant_method", None), "moe_kernel", None)
        if moe_kernel is not None:
            VLLM.get(moe_kernel, "fused_experts.process_weights_after_loading")(module)
