"""FleetFactory: decides which rollout engines serve each policy of a job."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace

from verl_like.config import Config
from verl_like.errors import RolloutWorkerLost, UserError
from verl_like.fleet import Fleet, ReplicaFleet
from verl_like.fleet.sharing import describe_engine_model, split_device_memory
from verl_like.job.placement import pool_shape, rollout_pool
from verl_like.job.resources import ClusterResources
from verl_like.models.loading import ModelSource
from verl_like.platforms import get_platform
from verl_like.roles import Model
from verl_like.rollout.engine import REMOTE, RolloutSpec
from verl_like.rollout.selection import build_rollout_spec, select_lora_to_sync
from verl_like.sampling.inputs import Inputs

logger = logging.getLogger(__name__)


def choose_rollout_spec(
    config: Config, inputs: Inputs, source: ModelSource | None = None, pool: str = "rollout"
) -> RolloutSpec:
    """The rollout engine that the config asks for, checked against a model and a pool: by default the actor's."""
    platform = get_platform(config.trainer.device)
    shape = pool_shape(config, pool, platform)
    return build_rollout_spec(config, source or inputs.source, platform, shape, inputs.longest_sequence)


@dataclass(frozen=True)
class _PlacedFleet:
    fleet: Fleet
    pool: str
    first_policy: str


class FleetFactory:
    """Gives each policy its rollout engines.

    Engines that sleep lose their weights whenever another role has the device, so a second set would save no weight
    sync: policies of one architecture take turns on one. Engines that stay awake keep their weights, so each policy
    has its own, and they split `rollout.gpu_memory_utilization`.

    `actor_spec` is the result of `choose_rollout_spec` for the actor, if known.
    """

    def __init__(
        self, config: Config, inputs: Inputs, resources: ClusterResources, actor_spec: RolloutSpec | None
    ) -> None:
        self._config, self._inputs, self._resources = config, inputs, resources
        self._actor_spec = actor_spec
        self._placed: list[_PlacedFleet] = []

    def fleet_for(self, policy: Model, policy_pool: str) -> Fleet:
        """The engines of a policy that trains on this pool. Call it once for each policy."""
        if fleet := self._resources.shared_fleet:
            return self._borrow_from_host(fleet, policy)
        pool = rollout_pool(self._config, policy_pool)
        spec = self._build_spec(policy, pool)
        if spec.engine == REMOTE and self._placed:
            return self._share_servers(self._placed[0], policy)
        colocated = [each for each in self._placed if each.pool == pool]
        if spec.enable_sleep_mode and colocated:
            for each in colocated:
                each.fleet.is_time_shared = True
            if alike := next((each for each in colocated if _can_serve(each.fleet, spec)), None):
                logger.info("The %s takes turns with the %s on its engines", policy.name, alike.first_policy)
                return alike.fleet

        if self._placed and spec.log_directory:
            spec = replace(spec, log_directory=spec.log_directory / policy.name)
        fleet = self._resources.create_fleet(f"{policy.name}'s rollout", spec, pool)
        self._placed.append(_PlacedFleet(fleet, pool, policy.name))
        if spec.enable_sleep_mode:
            fleet.is_time_shared = bool(colocated)
            fleet.start()
        elif colocated:
            self._split_memory(pool)
        return fleet

    def start_engines(self) -> None:
        """Start the engines that stay awake. They wait until now, since their memory depends on how many they are."""
        for each in self._placed:
            with suppress(RolloutWorkerLost):  # The first weight sync replaces the worker.
                each.fleet.start()

    def _build_spec(self, policy: Model, pool: str) -> RolloutSpec:
        config, source = self._config, policy.spec.source
        if self._actor_spec and source.path == self._inputs.source.path and pool == rollout_pool(config):
            spec = replace(self._actor_spec, source=source)
        else:
            spec = choose_rollout_spec(config, self._inputs, source, pool)
        if config.rollout.merge_lora:
            return spec
        _, per_node = pool_shape(config, pool, self._resources.platform)
        return replace(spec, adapter=select_lora_to_sync(spec, policy.spec.adapter, per_node))

    def _split_memory(self, pool: str) -> None:
        fleets = [each.fleet for each in self._placed if each.pool == pool and isinstance(each.fleet, ReplicaFleet)]
        fractions = split_device_memory(
            float(self._config.rollout.gpu_memory_utilization),
            fleets[0].device_memory,
            [fleet.weight_bytes() for fleet in fleets],
        )
        for fleet, fraction in zip(fleets, fractions, strict=True):
            fleet.set_memory_fraction(fraction)

    def _share_servers(self, servers: _PlacedFleet, policy: Model) -> Fleet:
        if not _can_serve(servers.fleet, replace(servers.fleet.spec, source=policy.spec.source)):
            raise UserError(
                f"The servers of rollout.remote hold one architecture, and the {policy.name}'s differs from the "
                f"{servers.first_policy}'s. Give them the same, or remove rollout.remote to start engines for each."
            )
        servers.fleet.is_time_shared = True
        return servers.fleet

    def _borrow_from_host(self, fleet: Fleet, policy: Model) -> Fleet:
        source = policy.spec.source
        if source.images or self._inputs.longest_sequence > fleet.spec.max_model_len:
            raise UserError(
                f"The engines that the runs share take text of up to {fleet.spec.max_model_len} tokens, and no "
                "images. Lower data.max_prompt_length or data.max_response_length, or raise the host's."
            )
        if source.path != self._inputs.source.path and not _can_serve(fleet, replace(fleet.spec, source=source)):
            raise UserError(
                f"The engines that the runs share hold the architecture of model.path, and the {policy.name} has "
                "another. Train this run by itself."
            )
        if self._placed:
            fleet.is_time_shared = True
        self._placed.append(_PlacedFleet(fleet, rollout_pool(self._config), policy.name))
        return fleet


def _can_serve(fleet: Fleet, spec: RolloutSpec) -> bool:
    """Whether a fleet's engines can load the weights that engines of this spec would."""
    own = fleet.spec
    return describe_engine_model(own.source, own.adapter) == describe_engine_model(spec.source, spec.adapter)
