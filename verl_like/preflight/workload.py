"""Finds a run's roles without loading any: from its algorithm's record, or by a dry run of a user's dataflow."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn, Self

from verl_like.batch import Batch
from verl_like.config import Config, roles
from verl_like.config.algorithms import builtin_algorithm
from verl_like.config.roles import Role
from verl_like.config.schema import is_supervised, uses_rollout
from verl_like.dataflows import chosen_dataflow
from verl_like.job import Job
from verl_like.job.job import S
from verl_like.roles.specs import is_lora_base, model_source
from verl_like.sampling.source import BatchSource
from verl_like.sampling.stream import group_size

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What a dataflow asks of the cluster."""

    roles: tuple[Role, ...]  # The roles that have weights of their own.
    policy: Role | None  # The role whose weights the rollout engines get, if any generates.
    group_size: int  # The responses sampled for each prompt.


def find_workload(config: Config) -> Workload:
    """Return the workload of the dataflow that the config names."""
    if not (algorithm := builtin_algorithm(config)):
        return dry_run(config, chosen_dataflow(config))
    declared = list(algorithm.roles(config))
    return _build_workload(config, declared, roles.actor() if uses_rollout(config) else None, config.rollout.n)


def dry_run(config: Config, dataflow: Callable[[Job], None]) -> Workload:
    """Run a dataflow up to its first batch, with stubs for the models, and return what it asked for."""
    recorder = _Recorder(config)
    with suppress(_EndOfDryRun):
        dataflow(_DryRunJob(config, recorder))
    return _build_workload(config, list(recorder.roles.values()), recorder.policy, recorder.group_size)


def _build_workload(config: Config, declared: list[Role], policy: Role | None, group_size: int) -> Workload:
    """Fold a reference that is the actor's LoRA base into the actor, and add the reward model if there is one."""
    with_weights: dict[str, Role] = {}
    for role in declared:
        role = roles.actor() if is_lora_base(config, role) else role
        with_weights.setdefault(role.name, role)
    if config.reward.reward_model.enable and policy and not is_supervised(config.data):
        with_weights["scorer"] = roles.scorer(config)
    if policy and is_lora_base(config, policy):
        policy = roles.actor()
    return Workload(roles=tuple(with_weights.values()), policy=policy, group_size=group_size)


class _EndOfDryRun(BaseException):
    """Ends a dry run. It is not an Exception, so that a dataflow's own handlers let it through."""


class _Stub:
    """Replaces a role or a stream in a dry run. Any use that needs real weights ends the dry run."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __getattr__(self, attribute: str) -> NoReturn:
        logger.warning(
            "The dataflow uses the %s's %s before its first step. Any role that it asks for later is not counted.",
            self.name,
            attribute,
        )
        raise _EndOfDryRun


class _ModelStub(_Stub):
    """A Model that allows the calls with which a dataflow sets up its roles."""

    def __init__(self, role: Role) -> None:
        super().__init__(role.name)
        self.role = role

    def copy_from(self, other: object) -> None:
        pass

    def distill_from(self, teacher: object, beta: float) -> None:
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


class _Recorder:
    """Takes the place of a Job's role factory and stream factory, and notes what they are asked for."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.roles: dict[str, Role] = {}
        self.policy: Role | None = None
        self.group_size = 1

    def model(self, role: Role) -> _ModelStub:
        return _ModelStub(self.roles.setdefault(role.name, role))

    def remote_teacher(self) -> _Stub:
        return _Stub("teacher")

    def rollout_stream(self, policy: _ModelStub) -> _StreamStub:
        self.policy = self.policy or policy.role
        return _StreamStub(self._note_group_size)

    def supervised_loader(self, model: _ModelStub) -> _StreamStub:
        if self._config.trainer.val_samples.enable:
            self.policy = self.policy or model.role
        return _StreamStub(self._note_group_size)

    def _note_group_size(self, n: int | None) -> None:
        self.group_size = max(self.group_size, group_size(self._config, n))


class _DryRunJob(Job):
    """A Job that reads no data and starts nothing."""

    def __init__(self, config: Config, recorder: Any) -> None:
        self.config = config
        self._roles = self._streams = recorder
        self.total_steps = config.trainer.total_training_steps or 1
        self.val_prompts = []

    @cached_property
    def tokenizer(self) -> Any:
        return model_source(self.config).tokenizer(self.config.model.custom_chat_template)

    @property
    def step(self) -> int:
        return 1

    def steps(self, stream: BatchSource) -> Iterator[Batch]:
        raise _EndOfDryRun

    def keep(self, name: str, stateful: S) -> S:
        return stateful

    def log(self, metrics: Mapping[str, Any]) -> None:
        pass
