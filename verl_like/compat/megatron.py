"""Megatron-Core's private API, and the patches with which it runs on a CPU. It is imported only when one is used."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from verl_like.compat.guard import Library
from verl_like.compat.torch import TORCH

MEGATRON = Library("megatron-core")
_PARALLEL_STATE = "megatron.core.parallel_state"
_TORCH_STRATEGY = "megatron.core.dist_checkpointing.strategies.torch"
_PARALLEL_LAYERS = "megatron.core.tensor_parallel.layers"
_TENSOR_FACTORIES = ("empty", "zeros", "ones", "tensor")

_is_cuda_redirected = False


def snapshot_parallel_state() -> dict[str, Any]:
    """Return the globals in which `parallel_state` keeps its process groups.

    Its public API holds one set of groups per process, and the roles in a process may each need their own.
    """
    parallel_state = MEGATRON.import_module(_PARALLEL_STATE)
    MEGATRON.get(parallel_state, "_TENSOR_MODEL_PARALLEL_GROUP")  # Fails if the groups are no longer such globals.
    return {name: value for name, value in vars(parallel_state).items() if name.startswith("_") and name.isupper()}


@cache
def _uninitialized_parallel_state() -> dict[str, Any]:
    """Taken at the first `clear_parallel_state`, which comes before any `initialize_model_parallel`."""
    return snapshot_parallel_state()


def restore_parallel_state(snapshot: dict[str, Any]) -> None:
    """Make the process groups of a snapshot the current ones."""
    vars(MEGATRON.import_module(_PARALLEL_STATE)).update(snapshot)


def clear_parallel_state() -> None:
    """Let `initialize_model_parallel` run again. `destroy_model_parallel` would destroy groups still in use."""
    restore_parallel_state(_uninitialized_parallel_state())


def release_process_groups() -> None:
    """Drop all of Megatron's references to process groups, including its private list of those it has created."""
    clear_parallel_state()
    MEGATRON.replace(MEGATRON.import_module(_PARALLEL_STATE), "_global_process_group_list", None)


def release_autograd_graphs(model: nn.Module) -> None:
    """Detach the router probabilities that each MoE layer's token dispatcher keeps from its last forward pass.

    Their graph leads, through DDP's hooks, back to the model. That cycle is partly in C++, so Python would never free
    the model's memory or its process groups.
    """
    for module in model.modules():
        if dispatcher := getattr(module, "token_dispatcher", None):
            kept = vars(dispatcher)
            kept.update({name: value.detach() for name, value in kept.items() if isinstance(value, Tensor)})


def patch_transformer_engine_fallbacks() -> None:
    """Fix the names that Megatron reads even without Transformer Engine. Call it before building layers."""
    moe_utils = MEGATRON.import_module("megatron.core.transformer.moe.moe_utils")
    multi_latent_attention = MEGATRON.import_module("megatron.core.transformer.multi_latent_attention")
    vars(moe_utils).setdefault("te_general_gemm", None)  # Not `replace`: the bug is that the name is missing.
    has_transformer_engine = isinstance(MEGATRON.get(multi_latent_attention, "TELinear"), type)
    MEGATRON.replace(multi_latent_attention, "HAVE_TE", has_transformer_engine)
    if not has_transformer_engine:  # Megatron 0.21 gives it to `isinstance`, which takes a tuple but not None.
        vars(multi_latent_attention)["QuantizedTensor"] = ()


def run_decoder(decoder: nn.Module, hidden: Tensor | None, micro_batch_index: int) -> Tensor:
    """Run a TransformerBlock, with the micro-batch's index in place of the attention mask.

    Megatron has no argument for a caller's own data that reaches core attention and survives activation recomputation,
    which passes on only tensors. It hands the mask on without reading it.
    """
    return decoder(hidden, attention_mask=torch.tensor(micro_batch_index, device="cpu"))


def read_micro_batch_index(attention_mask: Tensor) -> int:
    """Return the index that `run_decoder` passed, from the mask that core attention receives."""
    return int(attention_mask)


def _track_micro_batch(layer: Any) -> Callable[[], int]:
    """Return a function that tells which micro-batch a layer is running. Its router is not told."""
    micro_batch_index = 0

    def record_index(layer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        nonlocal micro_batch_index
        micro_batch_index = read_micro_batch_index(kwargs["attention_mask"])

    layer.register_forward_pre_hook(record_index, with_kwargs=True)  # Activation recomputation calls the hook too.
    return lambda: micro_batch_index


def replace_router_z_loss(layer: Any, apply_z_loss: Callable[[Tensor, int], Tensor]) -> None:
    """Make an MoE layer's router call `apply_z_loss(logits, micro_batch_index)` in place of Megatron's own z-loss."""
    get_index = _track_micro_batch(layer)

    def apply_to_current_micro_batch(logits: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        return apply_z_loss(logits, get_index())

    MEGATRON.replace(layer.mlp.router, "apply_z_loss", apply_to_current_micro_batch)


def replace_router_topk(layer: Any, choose: Callable[[Tensor, int], Tensor]) -> None:
    """Make an MoE layer's router take the experts that `choose(scores, micro_batch_index)` returns.

    This uses the place of Megatron's own routing replay, which keeps its queues in globals.
    """
    get_index, router = _track_micro_batch(layer), layer.mlp.router

    def get_replay_topk(scores: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        experts = choose(scores, get_index())
        return scores.gather(1, experts), experts

    MEGATRON.replace(router, "router_replay", SimpleNamespace(get_replay_topk=get_replay_topk))
    MEGATRON.replace(router.config, "moe_router_fusion", False)  # The fused kernel would not ask.


def disable_mla_rope(attention: nn.Module) -> None:
    """Make an MLA module leave RoPE to its core attention. MLA has no option to skip it.

    With angles of zero it only de-interleaves each head's rotary pairs.
    """
    frequencies = MEGATRON.get(attention, "rotary_pos_emb.inv_freq")
    angles = frequencies.new_zeros(1, 1, 1, 2 * len(frequencies))
    MEGATRON.replace(attention.rotary_pos_emb, "forward", lambda length, **_: angles.expand(length, -1, -1, -1))


def with_norms_from_spec(mla_class: Any) -> Any:
    """Return an MLA class that builds the modules of its spec as they are.

    Megatron 0.21 would put a norm before the query's projection where there is no `q_lora_rank`.
    """
    return type(mla_class.__name__, (mla_class,), {"_resolve_qk_norm_config": lambda _, submodules: vars(submodules)})


def set_latent_norm_eps(attention: Any, eps: float) -> None:
    """Give the norms of an MLA module's latents another epsilon than that of all other norms."""
    for latent in ("q", "kv") if attention.config.q_lora_rank else ("kv",):
        up_projection = MEGATRON.get(attention, f"linear_{latent}_up_proj")
        is_fused = hasattr(up_projection, "layer_norm_weight")  # Under Transformer Engine.
        MEGATRON.replace(up_projection if is_fused else MEGATRON.get(attention, f"{latent}_layernorm"), "eps", eps)


def allow_expert_biases(model: nn.Module) -> None:
    """Copy each ungrouped expert's output, to which Megatron adds the bias in place although autograd forbids that."""
    for module in model.modules():
        for expert in getattr(module, "local_experts", ()):
            expert.linear_fc2.register_forward_hook(lambda _, inputs, outputs: (outputs[0].clone(), outputs[1]))


def mark_expert_parameter(parameter: Tensor) -> None:
    """Have the parameter's gradient reduced over the expert data-parallel group, where its replicas are.

    Megatron sets this attribute only under expert parallelism, but that group also differs when etp is not tp.
    """
    vars(parameter)["allreduce"] = False
    # Megatron would sum a bias's gradient over the tensor-parallel ranks, which may hold different experts.
    mark_sequence_parallel(parameter, False)


def mark_sequence_parallel(parameter: Tensor, sequence_parallel: bool) -> None:
    """Say whether the parameter's gradient is summed over the tensor-parallel ranks. Megatron reads an attribute."""
    vars(parameter)["sequence_parallel"] = sequence_parallel


def has_apex_grad_accumulation() -> bool:
    """Return whether Megatron found Apex's kernel, which its own linear layers need to fuse gradient accumulation."""
    return MEGATRON.get(MEGATRON.import_module(_PARALLEL_LAYERS), "_grad_accum_fusion_available")


def allow_grad_accumulation_without_apex() -> AbstractContextManager[None]:
    """Let GPTModel build its output layer, which asks for Apex even where all others are Transformer Engine's."""
    return MEGATRON.patched(MEGATRON.import_module(_PARALLEL_LAYERS), "_grad_accum_fusion_available", True)


def get_column_parallel_linear(use_te: bool) -> Any:
    """Return the class of a decoder layer's column-parallel linear layers."""
    if use_te:
        extensions = MEGATRON.import_module("megatron.core.extensions.transformer_engine")
        return MEGATRON.get(extensions, "TEColumnParallelLinear")
    return MEGATRON.get(MEGATRON.import_module(_PARALLEL_LAYERS), "ColumnParallelLinear")


def _get_bucket_groups(ddp: Any) -> list[Any]:
    """A DDP's units of communication: the experts' and then the others, each from the last layer to the first."""
    return [*MEGATRON.get(ddp, "expert_parallel_bucket_groups"), *MEGATRON.get(ddp, "bucket_groups")]


def start_param_gather(ddp: Any) -> None:
    """Start a DDP's all-gathers in the order in which a forward pass needs them. Its own method starts at the end."""
    for group in reversed(_get_bucket_groups(ddp)):
        group.start_param_sync()


def wait_for_param_gather(ddp: Any) -> None:
    """Wait for a DDP's open all-gathers. Its own method would repeat those that are complete."""
    for group in _get_bucket_groups(ddp):
        if MEGATRON.get(group, "param_gather_handle") is not None:
            group.finish_param_sync(skip_next_bucket_dispatch=True)


def reopen_grad_buffers(ddp: Any) -> None:
    """Let a DDP with `overlap_grad_reduce` accumulate more gradients after what it took for the last micro-batch.

    The reduce-scatter leaves the sum in this rank's shard, and the rank's own addends in the others. With those zeroed,
    the next one counts everything once.
    """
    for group in _get_bucket_groups(ddp):
        group.finish_grad_sync()
        MEGATRON.replace(group, "param_gather_dispatched", True)  # No step follows, so the parameters stay whole.
        ranks = MEGATRON.get(group, "intra_distributed_optimizer_instance_group")
        for bucket in group.buckets:
            shards = bucket.grad_data.view(ranks.size(), -1)
            shards[: ranks.rank()].zero_()
            shards[ranks.rank() + 1 :].zero_()
        group.reset()


def abandon_grad_reduce(ddp: Any, has_caught_up: bool) -> None:
    """End the overlapped reduce-scatters of a pass that raised. Every rank must call it.

    A rank whose pass did not raise has started some, so each rank starts those that it has not, unless it has already
    caught up with its peers' collectives.
    """
    for group in _get_bucket_groups(ddp):
        if MEGATRON.get(group, "grad_reduce_handle") is None and not has_caught_up:
            group.start_grad_sync()
    for group in _get_bucket_groups(ddp):
        if handle := MEGATRON.replace(group, "grad_reduce_handle", None):
            handle.wait()
        MEGATRON.get(group, "per_param_grad_ready_counts").clear()  # Or they would pass for those of a whole pass.


@dataclass(frozen=True)
class OptimizerShard:
    """This rank's range of one flattened parameter in a DistributedOptimizer."""

    parameter: Tensor  # The model's.
    start: int  # In the flattened parameter.
    tensors: dict[str, Tensor]  # Flat views: "param" (the master weights), "exp_avg" and "exp_avg_sq".


def iter_optimizer_shards(optimizer: Any) -> Iterator[OptimizerShard]:
    """Yield a DistributedOptimizer's shards. Its own state dicts either gather them or tie them to one layout."""
    get_tensors = MEGATRON.get(optimizer, "_get_main_param_and_optimizer_states")
    for buckets_by_dtype in MEGATRON.get(optimizer, "gbuf_ranges"):
        for buckets in buckets_by_dtype.values():
            for bucket in buckets:
                for parameter, ranges in bucket["param_map"].items():
                    yield OptimizerShard(parameter, ranges["param"].start, get_tensors(parameter))


def get_master_weight_copies(optimizer: Any) -> list[Tensor]:
    """Return a DistributedOptimizer's float32 copies of bfloat16 weights. A float32 model has none.

    `get_parameters` also returns views of the model's own float32 weights, which must not be offloaded with these.
    """
    return [shard for group in MEGATRON.get(optimizer, "shard_fp32_from_float16_groups") for shard in group]


def group_by_checkpoint_key(sharded_state_dict: dict[str, Any]) -> dict[str, list[Any]]:
    """Return the shards that this rank saves, without replicas, by their key in the checkpoint.

    Megatron does this only inside its own save strategy, which starts processes.
    """
    torch_strategy = MEGATRON.import_module(_TORCH_STRATEGY)
    return MEGATRON.get(torch_strategy, "_replace_state_dict_keys_with_sharded_keys")(sharded_state_dict, True)[0]


def convert_for_dcp(shards_by_key: dict[str, list[Any]]) -> tuple[dict[str, Any], Any]:
    """Return the state dict and the planner with which `dcp.save` writes what Megatron's own strategy would."""
    torch_strategy = MEGATRON.import_module(_TORCH_STRATEGY)
    state_dict = MEGATRON.get(torch_strategy, "mcore_to_pyt_state_dict")(shards_by_key, False)
    return state_dict, MEGATRON.get(torch_strategy, "MCoreSavePlanner")(flatten_state_dict=False)


@contextmanager
def redirect_cuda_to_cpu() -> Iterator[None]:
    """Patch torch and Megatron so that Megatron's CUDA calls run on the CPU, until the block ends. It may be nested.

    The patches are undone because other roles, and under the local launcher the user's own code, share the process.
    """
    global _is_cuda_redirected
    if _is_cuda_redirected:
        yield
        return
    patches = _build_cpu_patches()
    with ExitStack() as stack:
        # Megatron's `torch.compile`d functions would need a compiler, and minutes.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for library, owner, replacements in patches:
            for name, replacement in replacements.items():
                stack.enter_context(library.patched(owner, name, replacement))
        _is_cuda_redirected = True
        try:
            yield
        finally:
            _is_cuda_redirected = False


def _build_cpu_patches() -> list[tuple[Library, Any, dict[str, Any]]]:
    """Each module or class to patch, with its library's guard and the replacements by attribute name."""
    random = MEGATRON.import_module("megatron.core.tensor_parallel.random")
    token_dispatcher = MEGATRON.import_module("megatron.core.transformer.moe.token_dispatcher")
    factories = {name: _redirect_factory(getattr(torch, name)) for name in _TENSOR_FACTORIES}
    tensor_methods = {"cuda": lambda tensor, *_, **__: tensor, "type": _report_cuda_type(torch.Tensor.type)}
    cuda_functions = {
        "current_device": lambda: torch.device("cpu"),
        "synchronize": lambda *_: None,
        "Stream": _NoOpStream,
        "current_stream": _NoOpStream,
        "stream": lambda _: nullcontext(),
        "is_current_stream_capturing": lambda: False,
        "manual_seed": lambda _: None,
        "get_rng_state": torch.get_rng_state,
    }
    rng_functions = {
        "_get_cuda_rng_state": lambda *_, **__: torch.get_rng_state(),
        "_set_cuda_rng_state": lambda *_, **__: None,
    }
    return [
        (TORCH, torch, factories),
        (TORCH, torch.Tensor, tensor_methods),
        (TORCH, torch.cuda, cuda_functions),
        (MEGATRON, random, rng_functions),
        (MEGATRON, token_dispatcher, {"maybe_move_tensor_to_cpu": _skip_move_to_cpu}),
    ]


class _NoOpStream:
    """A stand-in for a CUDA stream and for its events. On a CPU all work is already done."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self.wait_stream = self.synchronize = lambda *_: None
        self.record_event = lambda: self


def _redirect_factory(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Wrap a tensor factory so that `device="cuda"` means the CPU."""

    def create(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return create


def _report_cuda_type(tensor_type: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `Tensor.type` to name CUDA's types, such as `torch.cuda.FloatTensor`, which Megatron asserts on."""

    def cuda_type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = tensor_type(tensor, *args, **kwargs)
        return "torch.cuda" + result.removeprefix("torch") if isinstance(result, str) else result

    return cuda_type


def _skip_move_to_cpu(value: Any, as_numpy: bool = False, **_: Any) -> Any:
    return value.numpy() if as_numpy and isinstance(value, torch.Tensor) else value
