"""The plainest layout in which a run fits."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from operator import attrgetter
from typing import Any

from verl_like.config import Config
from verl_like.errors import ConfigError
from verl_like.job.placement import pool_shape
from verl_like.parallel.dims import get_num_experts
from verl_like.preflight.plan import EngineFootprint, make_plan, policy_shape, target, with_workload
from verl_like.preflight.workload import Workload

Overrides = dict[str, Any]

_MOST_DOUBLINGS = 8
_OTHER_ROLES = ("ref", "critic", "algorithm.prime")
_TENSOR, _STAGES = "megatron.tensor_model_parallel_size", "megatron.pipeline_model_parallel_size"
_PLAIN = {
    "strategy": "fsdp",
    "fsdp_size": -1,
    "context_parallel_size": 1,
    "expert_parallel_size": 1,
    _TENSOR: 1,
    _STAGES: 1,
}
_PLAIN["megatron.virtual_pipeline_model_parallel_size"] = None


def suggest(config: Config, workload: Workload) -> Overrides | None:
    """What to change, adding nodes only if nothing else helps."""
    config = with_workload(config, workload)
    platform, memory, width = target(config)
    shape, per_node = policy_shape(config, workload), pool_shape(config, "trainer", platform)[1]
    engine_pool = "rollout" if config.rollout.n_gpus_per_node else "trainer"
    for doublings in range(1 if platform.is_cpu else _MOST_DOUBLINGS):
        nodes = {f"{pool}.nnodes": getattr(config, pool).nnodes * 2**doublings for pool in ("trainer", engine_pool)}
        engines = []
        for size, share in product(_powers(64), dict.fromkeys((config.rollout.gpu_memory_utilization, 0.8))):
            engine = nodes | {"rollout.tensor_model_parallel_size": size, "rollout.gpu_memory_utilization": share}
            with suppress(ConfigError):
                fit = EngineFootprint.of(_changed(config, engine), shape, platform, memory, width, engine_pool)
                engines += [] if fit.shortage else [engine]
        for layout, engine in product(
            _layouts(shape.config, nodes["trainer.nnodes"] * per_node, per_node), engines[:4]
        ):
            shared = {key: value for key, value in layout.items() if "offload" not in key}
            changes = engine | {f"actor.{key}": value for key, value in layout.items()}
            candidate = _changed(
                config, changes | {f"{role}.{key}": value for role in _OTHER_ROLES for key, value in shared.items()}
            )
            offloads = _offloads(candidate, workload, layout)
            with suppress(ConfigError):
                if not make_plan(_changed(candidate, offloads), workload=workload).shortage:
                    return {
                        key: value for key, value in (changes | offloads).items() if attrgetter(key)(config) != value
                    }
    return None


def _layouts(model: Any, ranks: int, per_node: int) -> Iterator[Overrides]:
    """The least communication first."""
    experts = _powers(min(get_num_experts(model) or 1, ranks))
    offloads = [{}, {"param_offload": True}, {"param_offload": True, "optimizer_offload": True}]
    for context, offload, spread in product(_powers(min(per_node, 8)), offloads, experts):
        yield _PLAIN | {"context_parallel_size": context, "expert_parallel_size": spread} | offload
    sizes = product(_powers(min(per_node, 8)), _powers(min(ranks, 32)), experts)
    for offload, (tensor, stages, spread) in product(offloads, sorted(sizes, key=lambda size: size[0] * size[1])):
        yield (
            _PLAIN
            | {"strategy": "megatron", _TENSOR: tensor, _STAGES: stages, "expert_parallel_size": spread}
            | offload
        )


def _offloads(config: Config, workload: Workload, layout: Overrides) -> Overrides:
    """For the other roles that the run has: they do not follow the actor's."""
    sections = [role.section for role in workload.roles if not role.custom_settings]
    wanted = [key for key in layout if "offload" in key]
    return {
        f"{section}.{key}": True for section in sections for key in wanted if hasattr(attrgetter(section)(config), key)
    }


def _powers(most: int) -> list[int]:
    return [2**power for power in range(most.bit_length())]


def _changed(config: Config, overrides: Overrides) -> Config:
    config = copy.deepcopy(config)
    for key, value in overrides.items():
        section, _, leaf = key.rpartition(".")
        setattr(attrgetter(section)(config), leaf, value)
    return config
