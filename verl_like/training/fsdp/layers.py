"""How a model's decoder layers run: under activation recomputation (gradient checkpointing), compiled, or both."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.module_tracker import ModuleTracker

from verl_like.batch import Batch
from verl_like.compat.transformers_mixers import bypass_kernel_dispatch
from verl_like.models.attention_layers import find_sparse_attention
from verl_like.models.recurrent.context import capture_for_recomputation
from verl_like.models.recurrent.mixers import find_mixers
from verl_like.models.routing.routers import find_moe_blocks
from verl_like.models.wrapper import find_decoder_layers
from verl_like.platforms import Platform
from verl_like.training.fsdp.compiler import LayerCall, LayerCompiler

logger = logging.getLogger(__name__)

_AUTOGRAD = ModuleTracker()
_MIN_COMPILED_TOKENS = 4  # One token would take a graph of its own, and three could pass for M-RoPE's three axes.
_PROBE_LENGTH = 16
_PROBES_PER_MICRO_BATCH = 16


class Probe(NamedTuple):
    """A forward pass without gradients, in which each layer is checked. That compiles the graphs that it will need."""

    run: Callable[[], object]
    recompute_choices: list[bool]  # The settings with which a trained layer's gradients are checked too.


def build_probe_batch(platform: Platform) -> Batch:
    """Build many short sequences, since the compiler sizes its kernels for the first input that it sees.

    Being the same in every run, they also give a resumed run the same kernels.
    """
    num_sequences = platform.saturating_tokens // _PROBES_PER_MICRO_BATCH // _PROBE_LENGTH
    generator = torch.Generator().manual_seed(0)
    prompts = torch.randint(3, 10, (num_sequences, _PROBE_LENGTH), generator=generator, device="cpu").tolist()
    return Batch.from_token_ids(prompts, [[0]] * num_sequences)


class DecoderLayers:
    """Replaces the `forward` of a model's decoder layers. FSDP's hooks stay outside it, and so outside the compiler."""

    def __init__(self, model: nn.Module, platform: Platform) -> None:
        self._platform = platform
        self._layers = find_decoder_layers(model)
        self._forwards: dict[nn.Module, Callable[..., Any]] = {layer: layer.forward for layer in self._layers}

    def set_recompute(self, num_layers: int) -> None:
        """Make the first layers save only their input, and run again in the backward pass.

        The first, because by the time that they are recomputed, the others' activations are freed.
        """
        for index, layer in enumerate(self._layers):
            forward = self._forwards[layer]
            if index >= num_layers:
                layer.forward = forward
            elif isinstance(forward, _CompiledForward):
                layer.forward = partial(forward.run, True)
            else:
                layer.forward = partial(checkpoint, forward, use_reentrant=False, context_fn=capture_for_recomputation)

    def compile(self, probes: list[Probe]) -> None:
        """Compile the layers, if on every rank each of them then computes in the probes what it does eagerly."""
        modules = [part for layer in self._layers for part in _find_compilable(layer)]
        for part in (part for module in modules for part in module.modules()):
            bypass_kernel_dispatch(part)
        eager = {module: module.forward for module in modules}
        compiler = LayerCompiler(self._platform)
        for probe in probes:
            for module in modules:
                choices = probe.recompute_choices
                if choices and module not in self._forwards:  # An MoE layer is recomputed from outside its graph.
                    choices = [False]
                module.forward = partial(_check_and_run, compiler, eager[module], choices)
            probe.run()
        for module in modules:
            module.forward = eager[module]

        failures = torch.tensor(float(bool(compiler.failure)), device=self._platform.device)
        if dist.get_world_size() > 1:
            dist.all_reduce(failures)
        if compiler.failure:
            _warn_of_failure(compiler.failure)
        if failures.item():
            return
        for module in modules:
            module.forward = _CompiledForward(compiler, eager[module])
        self._forwards = {layer: layer.forward for layer in self._layers}
        if dist.get_rank() == 0:
            num_whole = len(set(modules) & set(self._layers))
            num_parts = len(modules) - num_whole
            parts = f", and the attention blocks of {num_parts} others" if num_parts else ""
            logger.info("Compiled %d whole decoder layers%s.", num_whole, parts)


class _CompiledForward:
    """A module's `forward` that runs compiled, until compilation fails for any module of the model."""

    def __init__(self, compiler: LayerCompiler, forward: Callable[..., Any]) -> None:
        self._compiler = compiler
        self._forward = forward
        self._is_compiled = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(False, *args, **kwargs)

    def run(self, recompute: bool, /, *args: Any, **kwargs: Any) -> Any:
        """Run the module, saving only its input if `recompute`."""
        call = LayerCall.bind(self._forward, args, kwargs)
        # In a backward pass an MoE layer is being recomputed, which must save the same tensors as the first time.
        if not _AUTOGRAD.is_bw:
            self._is_compiled = not self._compiler.failure and call.num_tokens >= _MIN_COMPILED_TOKENS
        if self._is_compiled:
            if (output := self._compiler.try_run(call, recompute)) is not None:
                return output
            self._is_compiled = False
            _warn_of_failure(self._compiler.failure)
        return call.run(recompute)


def _find_compilable(layer: nn.Module) -> list[nn.Module]:
    """Return a dense layer itself, or an MoE layer's attention block.

    Routing has shapes that depend on the data, and the experts may be an FSDP module, with hooks of its own. A scan
    has steps that depend on the sequences, so a layer with a mixer is treated as an MoE layer is.
    """
    if find_sparse_attention(layer):  # Its indexer selects keys by the sequences too, inside the attention block.
        return []
    if not find_moe_blocks(layer) and not find_mixers(layer):
        return [layer]
    blocks = [child for child in layer.children() if type(child).__name__.endswith(("Attention", "MLA"))]
    return [block for block in blocks if not find_mixers(block)]


def _check_and_run(
    compiler: LayerCompiler, forward: Callable[..., Any], recompute_choices: list[bool], /, *args: Any, **kwargs: Any
) -> Any:
    if not compiler.failure:
        compiler.check(LayerCall.bind(forward, args, kwargs), recompute_choices)
    return forward(*args, **kwargs)


def _warn_of_failure(failure: str | None) -> None:
    logger.warning("The decoder layers run without torch.compile, which failed: %s", failure)
