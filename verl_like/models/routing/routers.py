"""Finding a model's routers by watching a forward pass, and proving that their choice can be replaced."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from verl_like.batch import Batch
from verl_like.errors import ConfigError
from verl_like.models.routing.topk import Choose, Router, TopKObserver, TopKOverride
from verl_like.platforms.precision import ieee_float32

_PROBE_PROMPT = (3, 7, 4, 9, 5)
_PROBE_RESPONSE = (6, 3, 8)
_NUM_PROBE_TOKENS = len(_PROBE_PROMPT) + len(_PROBE_RESPONSE) - 1
_TOLERANCE = 1e-4

RunModel = Callable[[Batch], dict[str, Tensor]]


class _CannotReplay(Exception):
    """The message says why."""


def find_moe_blocks(module: nn.Module) -> list[Any]:
    """Return the modules that have `experts`. Each either chooses among them itself, or has a router that does."""
    return [each for each in module.modules() if isinstance(getattr(each, "experts", None), nn.Module)]


@torch.no_grad()
@ieee_float32()
def find_routers(run_model: RunModel, decoder_layers: Sequence[nn.Module]) -> list[Router]:
    """Return the routers of a model with float32 dummy weights. Raises ConfigError unless all of them can be replayed.

    An MoE layer that calls no `topk` among others that do, such as one that routes by token id, has no router.
    """
    run = partial(run_model, Batch.from_token_ids([_PROBE_PROMPT], [_PROBE_RESPONSE]))
    try:
        routers = _trace_routers(run, decoder_layers)
        _check_replay(run, routers, [find_moe_blocks(decoder_layers[each.layer])[0].experts for each in routers])
    except _CannotReplay as reason:
        raise ConfigError(
            f"Routing replay cannot work with this model, since {reason}. Remove actor.router_replay.mode and "
            "rollout.enable_rollout_routing_replay. algorithm.rollout_correction also corrects for a mismatch."
        ) from None
    return routers


class _RouterTracer:
    """The hooks that find each router: the last `topk` that an MoE block calls before its experts run."""

    def __init__(self) -> None:
        self.routers: list[Router] = []
        self._open_calls: list[tuple[nn.Module, int]] = []  # The running modules, each with the `topk` count before it.
        self._num_topk_calls = 0
        self._candidate: Router | None = None

    def enter_module(self, module: nn.Module, _: Any) -> None:
        self._open_calls.append((module, self._num_topk_calls))

    def exit_module(self, *_: Any) -> None:
        self._open_calls.pop()

    def observe_topk(self, scores: Tensor, indices: Tensor) -> None:
        self._candidate = None
        if self._open_calls and indices.shape[:-1].numel() == _NUM_PROBE_TOKENS:
            module, num_earlier = self._open_calls[-1]
            call_index = self._num_topk_calls - num_earlier
            self._candidate = Router(module, call_index, -1, num_experts=scores.shape[-1], top_k=indices.shape[-1])
        self._num_topk_calls += 1

    def enter_experts(self, layer: int, block: nn.Module, *_: Any) -> None:
        if self._candidate and self._candidate.module in set(block.modules()):
            self.routers.append(self._candidate._replace(layer=layer))
        self._candidate = None


def _trace_routers(run: Callable[[], object], decoder_layers: Sequence[nn.Module]) -> list[Router]:
    blocks = [(index, block) for index, layer in enumerate(decoder_layers) for block in find_moe_blocks(layer)]
    if not blocks:
        raise _CannotReplay("it has no mixture-of-experts layer of a known kind")
    tracer = _RouterTracer()
    with ExitStack() as hooks:
        for index, block in blocks:
            hooks.enter_context(block.experts.register_forward_pre_hook(partial(tracer.enter_experts, index, block)))
            for module in block.modules():
                hooks.enter_context(module.register_forward_pre_hook(tracer.enter_module))
                hooks.enter_context(module.register_forward_hook(tracer.exit_module))
        with TopKObserver(tracer.observe_topk):
            run()
    routers = tracer.routers
    if not routers:
        raise _CannotReplay("none of its layers has a router that chooses its experts by top-k")
    if len({each.layer for each in routers}) < len(routers) or len({each.module for each in routers}) < len(routers):
        raise _CannotReplay("a decoder layer routes more than once, or shares its router")
    if len({each.top_k for each in routers}) > 1:
        raise _CannotReplay("its layers differ in the number of experts for each token")
    return routers


def _check_replay(run: Callable[[], dict[str, Tensor]], routers: list[Router], experts: list[nn.Module]) -> None:
    """Prove that the order of a token's experts does not matter, and that other experts really take their place."""

    def run_choosing(choose: Callable[[Router, Tensor], Tensor]) -> Tensor:
        with ExitStack() as hooks:
            for router, module in zip(routers, experts, strict=True):
                check = _ExpertInputCheck(partial(choose, router))
                hooks.callback(TopKOverride(router, check.choose).remove)
                hooks.enter_context(module.register_forward_pre_hook(check, with_kwargs=True))
            return run()["log_probs"]

    expected = run()["log_probs"]
    if not (run_choosing(lambda _, own: own.flip(-1)) - expected).abs().max() < _TOLERANCE:
        raise _CannotReplay("its output changes when a router is given its own choice in another order")
    if not run_choosing(lambda router, own: (own + 1) % router.num_experts).isfinite().all():
        raise _CannotReplay("its output is not finite when a router is given other experts")


class _ExpertInputCheck:
    """A pre-hook of a layer's experts, which checks that they get the ids that `choose` gave, with nonzero weights.

    Experts that take no ids are run on every token, which the router's dense gate weights have scaled.
    """

    def __init__(self, choose: Choose) -> None:
        self._choose = choose
        self._chosen: Any = None

    def choose(self, own: Tensor) -> Tensor:
        self._chosen = self._choose(own)
        return self._chosen

    def __call__(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for value in [*args[1:], *kwargs.values()]:
            if not isinstance(value, Tensor):
                continue
            if not value.is_floating_point() and not torch.equal(value.flatten().long(), self._chosen.flatten()):
                raise _CannotReplay("its experts are not simply those of the router's top-k")
            if value.is_floating_point() and value.numel() == self._chosen.numel() and not value.all():
                raise _CannotReplay("a router gives no weight to experts that it did not choose itself")
