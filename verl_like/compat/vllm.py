"""vLLM's internals. The functions here run in vLLM's environment only."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from verl_like.compat.guard import Library

VLLM = Library("vllm")
_RELOAD = "vllm.model_executor.model_loader.reload"


def report_log_probs_before_truncation(worker: Any) -> None:
    """Patch a worker's sampler to report log-probs after the temperature, but before top-k, top-p and min-p.

    Those are the log-probs that the trainer computes. vLLM's `logprobs_mode` offers only the ones before the
    temperature, or after those three, which mask the logits in place. The patch also moves min-p from before top-k and
    top-p to after them, where Transformers and SGLang have it.
    """
    sampler = VLLM.get(worker, "model_runner.sampler")
    sample_random = VLLM.get(sampler, "_sample_random")
    sample, states = VLLM.get(sampler, "sample"), VLLM.get(sampler, "sampling_states")
    apply_min_p, apply_top_k_top_p = VLLM.get(states, "apply_min_p"), VLLM.get(states, "apply_top_k_top_p")
    signature = inspect.signature(sample_random)
    if not {"top_k", "top_p", "expanded_idx_mapping", "idx_mapping_np"} <= signature.parameters.keys():
        raise VLLM.incompatible("Sampler._sample_random that takes top_k and top_p")

    min_p = VLLM.get(states, "min_p_np" if hasattr(states, "min_p_np") else "min_p.np")  # A CPU's, or a GPU's.

    def sample_without_min_p(*arguments: Any, **options: Any) -> Any:
        # Only for this call: the rejection sampler of speculative decoding relies on the method.
        with VLLM.patched(states, "apply_min_p", lambda *_: None):
            return sample(*arguments, **options)

    def sample_from_copy(logits: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
        bound = signature.bind(logits, *arguments, **options).arguments
        rows = bound["expanded_idx_mapping"], bound["idx_mapping_np"]
        if min_p[bound["idx_mapping_np"]].any():
            truncated = apply_top_k_top_p(logits.clone(), *rows)
            apply_min_p(truncated, *rows)
            bound.update(top_k=None, top_p=None, has_topp_only_rows=False, use_fused_sampler=False)
        else:
            truncated = logits if bound["top_k"] is None and bound["top_p"] is None else logits.clone()
        token_ids, _ = sample_random(truncated, **dict(list(bound.items())[1:]))
        return token_ids, logits

    VLLM.replace(sampler, "sample", sample_without_min_p)
    VLLM.replace(sampler, "_sample_random", sample_from_copy)


def add_logits_processor(worker: Any, processor: Any) -> None:
    """Add a logits processor to a worker's sampler. The model runner for CPUs ignores vLLM's option for that."""
    VLLM.get(worker, "model_runner.sampler.logits_processors").append(processor)


def read_request_tokens(worker: Any, slot: int, start: int, stop: int) -> list[int]:
    """Return a span of the prompt and the response of the request in one of a worker's slots."""
    token_ids = VLLM.get(worker, "model_runner.sampler.req_states.all_token_ids")
    on_device = token_ids if isinstance(token_ids, Tensor) else VLLM.get(token_ids, "gpu")
    return on_device[slot, start:stop].tolist()


def start_weight_reload(model: Any) -> None:
    """Restore the checkpoint's layout, so that the model's `load_weights` can be called again.

    A weight transfer backend must open and close this reload session itself, and only vLLM's model loader exposes it.
    """
    VLLM.get(VLLM.import_module(_RELOAD), "start_reload")(model)


def finish_weight_reload(model: Any, model_config: Any, device: Any) -> None:
    """Pack or quantize the new weights, as vLLM did after the model's first load."""
    VLLM.get(VLLM.import_module(_RELOAD), "finish_reload")(model, model_config, device)


class PlannedLoader:
    """Loads buckets by vLLM's load plans, which record where the model's loaders put each tensor.

    That saves the loaders' Python at every update but the first, and lets `copy` do the copying.
    """

    def __init__(self, model: Any, copy: Callable[[Tensor, Tensor], None]) -> None:
        self._model, self._copy = model, copy
        self._reload = VLLM.import_module(_RELOAD)
        self._mark_loaded = VLLM.get(VLLM.import_module(f"{_RELOAD}.direct"), "mark_loaded")
        self._plans: dict[tuple[Any, ...], Any] = {}  # By the metadata of a bucket.
        self._addresses: list[int] | None = None
        self._can_plan = True

    def start_update(self) -> None:
        """Give up planning if a parameter has moved. A plan would go on writing to its old memory."""
        addresses = [parameter.data_ptr() for parameter in self._model.parameters()]
        if self._addresses and addresses != self._addresses:
            self._can_plan, self._plans = False, {}
        self._addresses = addresses

    def load(self, weights: list[tuple[str, Tensor]]) -> None:
        """Load one bucket, between `start_weight_reload` and `finish_weight_reload`."""
        if not (plan := self._get_plan(weights)):
            self._model.load_weights(weights)
            return
        unplanned = []
        for name, tensor in weights:
            if (destinations := plan.get_dest(name)) is None:
                unplanned.append((name, tensor))
                continue
            for box, target in destinations:
                self._copy(target, tensor[tuple(slice(*bounds) for bounds in box)].reshape(target.shape))
            for write in VLLM.get(plan, "entries")[name].writes:
                self._mark_loaded(self._model, ".".join(filter(None, (write.module, write.tensor))))
        if unplanned:
            self._model.load_weights(unplanned)

    def _get_plan(self, weights: list[tuple[str, Tensor]]) -> Any:
        metadata = tuple((name, tensor.dtype, tuple(tensor.shape)) for name, tensor in weights)
        if self._can_plan and metadata not in self._plans:
            describe = VLLM.get(VLLM.import_module("vllm.distributed.weight_transfer.base"), "ParamMeta")
            described = [describe(name=name, dtype=dtype, shape=shape) for name, dtype, shape in metadata]
            plan_loads = VLLM.get(self._reload, "plan_loads")
            try:
                self._plans[metadata] = plan_loads(self._model, described)
            except RuntimeError:  # It quantizes what it loads, or a loader combines several tensors.
                self._can_plan, self._plans = False, {}
        return self._plans.get(metadata)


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
