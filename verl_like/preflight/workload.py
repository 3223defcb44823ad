"""Finds a run's roles without loading any: from its algorithm's record, or by a dry run of a user's dataflow."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn, Self, cast

from verl_like.checkpoint.model_resolver import ModelResolver
from verl_like.config import Config, roles
from verl_like.config.algorithms import builtin_algorithm
from verl_like.config.roles import Role
from verl_like.config.schema import scores_samples, uses_rollout
from verl_like.dataflows import load_dataflow
from verl_like.errors import UserError
from verl_like.job import Job
from verl_like.job.job import S
from verl_like.job.role_checks import check_can_generate, check_roles_are_used
from verl_like.roles import Model
from verl_like.roles.specs import model_source, weights_owner
from verl_like.sampling.inputs import Inputs
from verl_like.sampling.stream import group_size

logger = logging.getLogger(__name__)

_ASSUMED_TOTAL_STEPS = 1000  # Where only the data would tell, and it has not been read.


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What a dataflow asks of the cluster."""

    roles: tuple[Role, ...]  # The roles that have weights of their own.
    policies: tuple[Role, ...]  # The roles that generate. A LoRA base is one of these, though it is not in `roles`.
    group_size: int  # The responses sampled for each prompt.


def find_workload(config: Config, inputs: Inputs | None = None) -> Workload:
    """Return the workload of the dataflow that the config names. `inputs` are the run's, if they have been read."""
    if not (algorithm := builtin_algorithm(config)):
        return dry_run(config, load_dataflow(config), inputs)
    declared = list(algorithm.roles(config))
    check_roles_are_used(config, declared)
    return _build_workload(config, declared, [roles.actor()] if uses_rollout(config) else [], config.rollout.n)


def dry_run(config: Config, dataflow: Callable[[Job], None], inputs: Inputs | None = None) -> Workload:
    """Run a dataflow up to its first batch, with stubs for the models, and return what it asked for.

    If it needs real weights before that, it is assumed to go on to train the actor as the config says.
    """
    recorder = _Recorder(config)
    try:
        dataflow(_DryRunJob(config, recorder, inputs))
    except _NeedsWeights as stopped:
        logger.warning(
            "The dataflow uses %s before its first step. Any role that it asks for later is not counted.", stopped
        )
        recorder.assume_defaults()
    except _ReachedLoop:
        check_roles_are_used(config, [model.role for model in recorder.models.values()])
        if inputs and recorder.samples_data:
            inputs.check_is_scorable()
    if not recorder.models:
        raise UserError(f"{config.algorithm.dataflow} asks for no model before job.steps. Call job.actor() first.")
    declared = [model.role for model in recorder.models.values()]
    return _build_workload(config, declared, list(recorder.policies.values()), recorder.group_size)


def _build_workload(config: Config, declared: list[Role], policies: list[Role], group_size: int) -> Workload:
    """Fold a reference that is a policy's LoRA base into that policy, and add the reward model if there is one."""
    resolve = ModelResolver.for_preflight(config).resolve_role
    declared, policies = list(map(resolve, declared)), list(map(resolve, policies))
    with_weights: dict[str, Role] = {}
    for role in declared:
        role = weights_owner(config, role)
        with_weights.setdefault(role.name, role)
    if config.reward.reward_model.enable and policies and scores_samples(config):
        with_weights["scorer"] = roles.scorer(config)
    return Workload(roles=tuple(with_weights.values()), policies=tuple(policies), group_size=group_size)


class _ReachedLoop(BaseException):
    """Ends a dry run at `job.steps`. It is not an Exception, so that a dataflow's own handlers let it through."""


class _NeedsWeights(BaseException):
    """Ends a dry run early. Its message says what the dataflow used."""


class _Stub:
    """Replaces a role or a stream in a dry run. Any use that needs real weights ends the dry run."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __getattr__(self, attribute: str) -> Callable[..., NoReturn]:
        def stop(*_: object, **__: object) -> NoReturn:
            raise _NeedsWeights(f"the {self.name}'s {attribute}")

        return stop if callable(getattr(Model, attribute, None)) else stop()  # A method may be kept for later.


class _ModelStub(_Stub):
    """A Model that allows the calls with which a dataflow sets up its roles."""

    version = 0

    def __init__(self, role: Role) -> None:
        super().__init__(role.name)
        self.role = role

    def copy_from(self, other: object) -> None:
        pass

    def distill_from(
        self, teacher: object, beta: float, top_k: int | None = None, min_log_prob: float | None = None
    ) -> None:
        pass


class _StreamStub(_Stub):
    """A Stream or a SupervisedLoader that reports the group size which it is asked for."""

    def __init__(self, on_sample: Callable[[int | None], None]) -> None:
        super().__init__("stream")
        self._on_sample = on_sample

    def sample(self, n: int | None = None, greedy: bool = False) -> Self:
        self._on_sample(n)
        return self

    def filter(self, keep: object, name: str = "") -> Self:
        return self

    def measured_by(self, measure: object) -> Self:
        return self

    def named(self, name: str) -> Self:
        return self

    def generate(self, *_: object, **__: object) -> NoReturn:
        raise _NeedsWeights("rollout.generate")


class _Recorder:
    """Takes the place of a Job's role factory and stream factory, and notes what they are asked for."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.models: dict[str, _ModelStub] = {}
        self.policies: dict[str, Role] = {}
        self.group_size = 1
        self.samples_data = False

    def model(self, role: Role) -> _ModelStub:
        return self.models.setdefault(role.name, _ModelStub(role))

    def role_of(self, model: _ModelStub) -> Role:
        return model.role

    @property
    def remote_teacher(self) -> _Stub:
        return _Stub("teacher")

    def rollout_stream(self, policy: _ModelStub) -> _StreamStub:
        check_can_generate(policy.name, policy.role.head)
        self.policies.setdefault(policy.name, policy.role)
        return _StreamStub(self._note_group_size)

    def supervised_loader(self, model: _ModelStub) -> _StreamStub:
        if uses_rollout(self._config):
            self.policies.setdefault(model.name, model.role)
        return _StreamStub(self._note_group_size)

    def prompt_loader(self) -> _StreamStub:
        return _StreamStub(self._note_group_size)

    def assume_defaults(self) -> None:
        """Count the actor and its rollout, unless the dataflow has already said what generates."""
        if not self.policies:
            actor = self.model(roles.actor())
            if uses_rollout(self._config):
                self.policies[actor.name] = actor.role
            self._note_group_size(None)

    def _note_group_size(self, n: int | None) -> None:
        self.samples_data = True
        self.group_size = max(self.group_size, group_size(self._config, n))


class _DryRunJob(Job):
    """A Job that reads no data and starts nothing."""

    def __init__(self, config: Config, recorder: Any, inputs: Inputs | None) -> None:
        self.config = config
        self._role_factory = self._stream_factory = recorder
        self.total_steps = inputs.total_steps if inputs else config.trainer.total_training_steps or _ASSUMED_TOTAL_STEPS
        self.val_prompts = inputs.val_prompts if inputs else []
        self._inputs = inputs or cast(Inputs, _Stub("data"))

    @cached_property
    def tokenizer(self) -> Any:
        return model_source(self.config).tokenizer(self.config.model.custom_chat_template)

    @property
    def step(self) -> int:
        return 1

    def steps(self, *streams: object) -> NoReturn:
        raise _ReachedLoop

    def keep(self, name: str, stateful: S) -> S:
        return stateful

    def log(self, metrics: Mapping[str, Any]) -> None:
        pass
