"""RoleFactory: builds a job's models and rollouts on the cluster's resources."""

from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from verl_like.checkpoint.manager import CheckpointManager
from verl_like.config import Config, roles
from verl_like.config.keys import AUTO
from verl_like.config.roles import Role
from verl_like.config.sections.model import LoraSettings, has_lora
from verl_like.config.sections.rollout import RolloutConfig
from verl_like.fleet.weight_sync import remove_weight_files
from verl_like.job.fleet_factory import FleetFactory
from verl_like.job.placement import world_size
from verl_like.job.resources import ClusterResources
from verl_like.job.role_checks import check_can_generate, check_role, check_roles_are_used
from verl_like.models.inspection import untie_stored_head
from verl_like.models.loading import ModelSource
from verl_like.platforms import get_platform
from verl_like.roles import Model, Rollout
from verl_like.roles.remote_teacher import RemoteTeacher
from verl_like.roles.specs import (
    engine_spec,
    holds_same_base,
    initial_policy_of,
    is_lora_base,
    lora_settings,
    parallel_dims,
    role_settings,
    role_source,
    weights_owner,
)
from verl_like.rollout.engine import REMOTE, RolloutSpec
from verl_like.sampling.inputs import Inputs
from verl_like.tracking.metrics import StepMetrics

_PROBE_TEXT = "the sum of two and three is five and the sum of five and four is nine"
_PROBE_TOKENS = 16
_QUANTIZED_PROBE_TOLERANCE = 0.6


def check_actor_dims(config: Config, inputs: Inputs) -> None:
    """Refuse a parallel layout that does not divide the actor, before Ray starts."""
    size = world_size(config, "trainer", get_platform(config.trainer.device))
    parallel_dims(config, roles.actor(), size).check(inputs.source.config())


class RoleFactory:
    """Places roles on pools, and registers them for checkpoints. A role that is being resumed comes back restored.

    `rollout_spec` is the result of `choose_rollout_spec`, if known.
    """

    def __init__(
        self,
        config: Config,
        inputs: Inputs,
        *,
        resources: ClusterResources,
        checkpoints: CheckpointManager,
        metrics: StepMetrics,
        run_directory: Path,
        rollout_spec: RolloutSpec | None,
    ) -> None:
        self._config, self._inputs, self._resources = config, inputs, resources
        self._checkpoints, self._metrics, self._run_directory = checkpoints, metrics, run_directory
        self._fleets = FleetFactory(config, inputs, resources, rollout_spec)
        self._roles: dict[str, Role] = {}
        self._lora_bases: dict[str, Model] = {}
        self._cleanup, self._workers = ExitStack(), ExitStack()

    def model(self, role: Role) -> Model:
        """The model of a role, which is loaded at the first call."""
        role = self._checkpoints.resolver.resolve_role(role)
        if not self._checkpoints.start_rules.roles_follow_actor_lora:
            role = replace(role, follows_actor_lora=False)
        self._roles.setdefault(role.name, role)
        if is_lora_base(self._config, role):
            if role.name not in self._lora_bases:
                self._lora_bases[role.name] = self._frozen_view(role, weights_owner(self._config, role))
            return self._lora_bases[role.name]
        if role.name not in self._checkpoints.models:
            self._checkpoints.add_model(self._start_model(role))
        return self._checkpoints.models[role.name]

    def role_of(self, model: Model) -> Role:
        """The declaration from which a model was built."""
        return self._roles[model.name]

    def finish_setup(self) -> None:
        """Once the dataflow has asked for its roles: refuse the keys of any other, and start the engines that wait."""
        check_roles_are_used(self._config, self._roles.values())
        self._fleets.start_engines()

    @cached_property
    def remote_teacher(self) -> RemoteTeacher:
        """The teacher behind `teacher.endpoint`, which is connected to at first use."""
        teacher = RemoteTeacher(self._config.teacher.endpoint, self._resources.loop, self._metrics)
        self._cleanup.enter_context(closing(teacher))
        teacher.check_vocabulary(self._inputs.tokenizer)
        return teacher

    def rollout(self, policy: Model) -> Rollout:
        """Generation with a policy's weights."""
        check_can_generate(policy.name, policy.spec.head)
        settings, fleet = self._config.rollout, self._fleets.fleet_for(policy, self.role_of(policy).pool)
        weights_directory = None
        if settings.weight_transport == "files" or settings.name == REMOTE:
            weights_directory = self._run_directory / "weights_in_transit"
            self._cleanup.callback(remove_weight_files, weights_directory)
        probe_length = min(_PROBE_TOKENS, self._inputs.longest_sequence - 1)
        rollout = Rollout(
            policy,
            fleet,
            probe_ids=self._inputs.tokenizer.encode(_PROBE_TEXT)[:probe_length],
            probe_tolerance=_choose_probe_tolerance(settings),
            metrics=self._metrics,
            weights_directory=weights_directory,
            max_restarts=self._config.trainer.max_restarts,
        )
        self._workers.callback(rollout.close)
        return rollout

    def close(self) -> None:
        """Close connections and remove files in transit."""
        self._cleanup.close()

    def free_workers(self) -> None:
        """Remove this job's workers from pools that outlive it."""
        self._workers.close()

    def _frozen_view(self, role: Role, policy: Role) -> Model:
        """A LoRA policy as it was before training, as a frozen role on the policy's own workers."""
        has_adapter = self._checkpoints.start_rules.reference_has_adapter or role.is_custom
        return self.model(policy).frozen_view(role.name, "initial" if has_adapter else "base")

    def _start_model(self, role: Role) -> Model:
        config, source = self._config, self._resolve_source(role)
        self._checkpoints.declare_role(role, source)
        size = world_size(config, role.pool, self._resources.platform)
        spec = engine_spec(
            config,
            role,
            source,
            world_size=size,
            longest_sequence=self._inputs.longest_sequence,
            screens_lora_targets=self._checkpoints.start_rules.screens_lora_targets,
        )
        pool = self._resources.pool(role.pool)
        colocated = [each.spec for each in self._checkpoints.models.values() if each.workers.pool is pool]
        is_hosted = self._resources.shared_fleet is not None
        model = Model.start(
            role.name,
            pool,
            replace(spec, shares_base=is_hosted or holds_same_base(spec, colocated)),
            config=role_settings(config, role),
            total_steps=self._inputs.total_steps,
            metrics=self._metrics,
        )
        self._workers.callback(model.workers.remove_workers)
        if (policy := initial_policy_of(role)) and _starts_unlike_its_files(lora_settings(config, policy)):
            model.init_from(self._frozen_view(role, policy))
        return model

    def _resolve_source(self, role: Role) -> ModelSource:
        """A role's checked model, at one commit and as its files define it, so that all workers build the same."""
        source, actor = role_source(self._config, role), self._inputs.source
        if source.path == actor.path:
            source = replace(source, revision=actor.revision)
        else:
            source = self._checkpoints.pin_source(role.initial_of or role, source)
        if role.head != "score":  # A reward model reads text. The others read the actor's token ids.
            source = self._inputs.align_with_actor(source)
        check_role(self._config, role, source, self._inputs, is_resumed=bool(self._checkpoints.resumed_from))
        unties = role.head == "lm" and self._checkpoints.start_rules.unties_stored_head
        return untie_stored_head(source) if unties else source


def _starts_unlike_its_files(policy: LoraSettings) -> bool:
    """Whether a policy starts as another model than its base's files hold: with a stored adapter, or quantized."""
    return has_lora(policy) and bool(policy.lora_adapter_path or policy.quantization)


def _choose_probe_tolerance(settings: RolloutConfig) -> float | None:
    """The largest gap between the engine and the trainer after a weight sync, or None to go by their dtypes."""
    if settings.probe_tolerance != AUTO:
        return float(settings.probe_tolerance)
    return _QUANTIZED_PROBE_TOLERANCE if settings.quantization else None
