"""RoleFactory: builds a job's models and rollouts on the cluster's resources."""

from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from verl_like.checkpoint.manager import CheckpointManager
from verl_like.config import Config, roles
from verl_like.config.keys import AUTO
from verl_like.config.roles import Role
from verl_like.errors import UserError
from verl_like.fleet import Fleet
from verl_like.fleet.weight_sync import remove_weight_files
from verl_like.job.placement import pool_shape, world_size
from verl_like.job.resources import ClusterResources
from verl_like.job.role_checks import check_role
from verl_like.models.inspection import untie_stored_head
from verl_like.models.loading import ModelSource
from verl_like.platforms import get_platform
from verl_like.roles import Model, Rollout
from verl_like.roles.remote_teacher import RemoteTeacher
from verl_like.roles.specs import (
    engine_spec,
    is_initial_policy,
    is_lora_base,
    parallel_dims,
    role_settings,
    role_source,
)
from verl_like.rollout.engine import REMOTE, RolloutSpec
from verl_like.rollout.selection import build_rollout_spec, select_lora_to_sync
from verl_like.sampling.inputs import Inputs
from verl_like.tracking.metrics import StepMetrics

_PROBE_TEXT = "the sum of two and three is five and the sum of five and four is nine"
_PROBE_TOKENS = 16


def check_actor_dims(config: Config, inputs: Inputs) -> None:
    """Refuse a parallel layout that does not divide the actor, before Ray starts."""
    size = world_size(config, "trainer", get_platform(config.trainer.device))
    parallel_dims(config, roles.actor(), size).check(inputs.source.config())


def choose_rollout_spec(config: Config, inputs: Inputs) -> RolloutSpec:
    """The rollout engine that the config asks for, checked against the actor."""
    platform = get_platform(config.trainer.device)
    shape = pool_shape(config, "rollout", platform)
    return build_rollout_spec(config, inputs.source, platform, shape, inputs.longest_sequence)


class RoleFactory:
    """Places roles on pools, and registers them for checkpoints. A role that is being resumed comes back restored.

    `rollout_spec` is the result of `choose_rollout_spec`, if known. With `is_shared`, other jobs use the resources.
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
        is_shared: bool,
    ) -> None:
        self._config, self._inputs, self._resources = config, inputs, resources
        self._checkpoints, self._metrics, self._run_directory = checkpoints, metrics, run_directory
        self._rollout_spec, self._is_shared = rollout_spec, is_shared
        self._lora_bases: dict[str, Model] = {}
        self._cleanup, self._workers = ExitStack(), ExitStack()

    def model(self, role: Role) -> Model:
        """The model of a role, which is loaded at the first call."""
        if is_lora_base(self._config, role):
            if role.name not in self._lora_bases:
                self._lora_bases[role.name] = self._initial_policy(role.name)
            return self._lora_bases[role.name]
        if role.name not in self._checkpoints.models:
            self._checkpoints.add_model(self._start_model(role))
        return self._checkpoints.models[role.name]

    @cached_property
    def remote_teacher(self) -> RemoteTeacher:
        """The teacher behind `teacher.endpoint`, which is connected to at first use."""
        teacher = RemoteTeacher(self._config.teacher.endpoint, self._resources.loop, self._metrics)
        self._cleanup.enter_context(closing(teacher))
        teacher.check_vocabulary(self._inputs.tokenizer)
        return teacher

    def rollout(self, policy: Model) -> Rollout:
        """Generation with a policy's weights."""
        settings, fleet = self._config.rollout, self._fleet_for(policy)
        weights_directory = None
        if settings.weight_transport == "files" or settings.name == REMOTE:
            weights_directory = self._run_directory / "weights_in_transit"
            self._cleanup.callback(remove_weight_files, weights_directory)
        probe_length = min(_PROBE_TOKENS, self._inputs.longest_sequence - 1)
        rollout = Rollout(
            policy,
            fleet,
            probe_ids=self._inputs.tokenizer.encode(_PROBE_TEXT)[:probe_length],
            probe_tolerance=None if settings.probe_tolerance == AUTO else float(settings.probe_tolerance),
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

    def _initial_policy(self, name: str) -> Model:
        """A LoRA actor as it was before training, as a frozen role on the actor's own workers."""
        has_adapter = self._checkpoints.start_rules.reference_has_adapter
        return self.model(roles.actor()).frozen_view(name, "initial" if has_adapter else "base")

    def _start_model(self, role: Role) -> Model:
        config, source = self._config, self._resolve_source(role)
        size = world_size(config, role.pool, self._resources.platform)
        spec = engine_spec(config, role, source, world_size=size, longest_sequence=self._inputs.longest_sequence)
        model = Model.start(
            role.name,
            self._resources.pool(role.pool),
            replace(spec, shares_base=self._is_shared),
            config=role_settings(config, role),
            total_steps=self._inputs.total_steps,
            metrics=self._metrics,
        )
        self._workers.callback(model.workers.remove_workers)
        if is_initial_policy(role) and config.model.lora_adapter_path:
            model.init_from(self._initial_policy(role.name))
        return model

    def _resolve_source(self, role: Role) -> ModelSource:
        """A role's checked model, at one commit and as its files define it, so that all workers build the same."""
        source, actor = role_source(self._config, role), self._inputs.source
        source = replace(source, revision=actor.revision) if source.path == actor.path else source.pinned()
        if role.head != "score":  # A reward model reads text. The others read the actor's token ids.
            source = self._inputs.align_with_actor(source)
        check_role(self._config, role, source, self._inputs, is_resumed=bool(self._checkpoints.resumed_from))
        unties = role.head == "lm" and self._checkpoints.start_rules.unties_stored_head
        return untie_stored_head(source) if unties else source

    def _fleet_for(self, policy: Model) -> Fleet:
        if fleet := self._resources.shared_fleet:
            if policy.spec.source.images or self._inputs.longest_sequence > fleet.spec.max_model_len:
                raise UserError(
                    f"The engines that the runs share take text of up to {fleet.spec.max_model_len} tokens, and no "
                    "images. Lower data.max_prompt_length or data.max_response_length, or raise the host's."
                )
            return fleet
        self._rollout_spec = self._rollout_spec or choose_rollout_spec(self._config, self._inputs)
        spec = replace(self._rollout_spec, source=policy.spec.source)
        if not self._config.rollout.merge_lora:
            _, per_node = pool_shape(self._config, "rollout", self._resources.platform)
            spec = replace(spec, adapter=select_lora_to_sync(spec, policy.spec.adapter, per_node))
        return self._resources.start_fleet(f"{policy.name}'s rollout", spec, policy.workers.pool)
