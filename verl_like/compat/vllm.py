"""vLLM's internals. The functions here run in vLLM's environment only."""

import inspect
from typing import Any

from torch import Tensor

from verl_like.compat.guard import Library

VLLM = Library("vllm")
_RELOAD = "vllm.model_executor.model_loader.reload"


def report_log_probs_before_truncation(worker: Any) -> None:
    """Patch a worker's sampler to report log-probs after the temperature, but before top-k and top-p.

    Those are the log-probs that the trainer computes. vLLM's `logprobs_mode` offers only the ones before the
    temperature, or after top-k and top-p, which mask the logits in place.
    """
    sampler = VLLM.get(worker, "model_runner.sampler")
    sample_random = VLLM.get(sampler, "_sample_random")
    signature = inspect.signature(sample_random)
    if not {"top_k", "top_p"} <= signature.parameters.keys():
        raise VLLM.incompatible("Sampler._sample_random that takes top_k and top_p")

    def sample_from_copy(logits: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
        bound = signature.bind(logits, *arguments, **options).arguments
        truncates = bound["top_k"] is not None or bound["top_p"] is not None
        token_ids, _ = sample_random(logits.clone() if truncates else logits, *arguments, **options)
        return token_ids, logits

    VLLM.replace(sampler, "_sample_random", sample_from_copy)


def start_weight_reload(model: Any) -> None:
    """Restore the checkpoint's layout, so that the model's `load_weights` can be called again.

    A weight transfer backend must open and close this reload session itself, and only vLLM's model loader exposes it.
    """
    VLLM.get(VLLM.import_module(_RELOAD), "start_reload")(model)


def finish_weight_reload(model: Any, model_config: Any, device: Any) -> None:
    """Pack or quantize the new weights, as vLLM did after the model's first load."""
    VLLM.get(VLLM.import_module(_RELOAD), "finish_reload")(model, model_config, device)


class HeadlessWorkers:
    """The workers on a later node of a multi-node replica, which follow the engine on its first node.

    vLLM starts them only from its command line, `vllm serve --headless`.
    """

    def __init__(self, vllm_config: Any) -> None:
        module = VLLM.import_module("vllm.v1.executor.multiproc_executor")
        self._executor = VLLM.get(module, "MultiprocExecutor")(vllm_config)

    def has_died(self) -> bool:
        """Whether any of the workers has died."""
        return VLLM.get(self._executor, "is_failed")


def repack_cpu_experts(model: Any) -> None:
    """Convert newly loaded MoE weights to the layout that vLLM's CPU kernel reads.

    vLLM packs only the weights that it starts with, and has no public call to pack later ones.
    """
    for module in model.modules():
        moe_kernel = getattr(getattr(module, "quant_method", None), "moe_kernel", None)
        if moe_kernel is not None:
            VLLM.get(moe_kernel, "fused_experts.process_weights_after_loading")(module)
