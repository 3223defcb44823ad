"""Job: what a dataflow is given. It is a facade over the role factory, the stream factory and the training loop."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Self, TypeVar, overload

from verl_like.batch import Batch
from verl_like.checkpoint.manager import CheckpointManager, Stateful
from verl_like.checkpoint.model_resolver import ModelResolver
from verl_like.checkpoint.run_directory import RUBRICS_FILE, RunDirectory
from verl_like.config import Config, roles
from verl_like.config.roles import HeadType
from verl_like.config.schema import uses_rollout
from verl_like.config.sections.data import is_supervised
from verl_like.config.sections.training import TrainedRoleConfig
from verl_like.errors import UserError, WorkerLost
from verl_like.job.fleet_factory import choose_rollout_spec
from verl_like.job.loop import OnStepEnd, TrainingLoop
from verl_like.job.resources import ClusterResources
from verl_like.job.role_factory import RoleFactory, check_actor_dims
from verl_like.job.stream_factory import StreamFactory
from verl_like.rewards.function import Reward
from verl_like.roles import Model
from verl_like.sampling import transcripts
from verl_like.sampling.inputs import read_inputs
from verl_like.sampling.source import BatchSource
from verl_like.sampling.stream import Stream
from verl_like.sampling.supervised import PromptLoader, SupervisedLoader
from verl_like.tracking.console import tee_to_file
from verl_like.tracking.metrics import StepMetrics
from verl_like.tracking.monitor import Monitor
from verl_like.tracking.recoveries import Recoveries

S = TypeVar("S", bound=Stateful)


class Job:
    """One run of a dataflow. Use it as a context manager, which ends every process that it started.

    `recoveries` and `monitor` outlive a restart. A multi-tenant host passes the `resources` that its jobs share, and
    `on_step_end`. `custom_dataflow` names a dataflow that the config does not, for the model card. `reward` takes the
    place of the config's reward function.
    """

    def __init__(
        self,
        config: Config,
        *,
        recoveries: Recoveries | None = None,
        monitor: Monitor | None = None,
        resources: ClusterResources | None = None,
        on_step_end: OnStepEnd | None = None,
        custom_dataflow: str | None = None,
        reward: Reward | None = None,
    ) -> None:
        self._is_shared = resources is not None
        self._metrics = metrics = StepMetrics(recoveries)
        read = partial(read_inputs, reward=reward, has_custom_dataflow=custom_dataflow is not None)
        resolver = ModelResolver.for_run(config, read, is_restart=metrics.recoveries.has_begun)
        self.config = config = resolver.config
        inputs = read(config)
        rollout_spec = choose_rollout_spec(config, inputs) if uses_rollout(config) and not self._is_shared else None
        check_actor_dims(config, inputs)
        with ExitStack() as stack:
            directory = stack.enter_context(closing(RunDirectory(config)))
            self._checkpoints = CheckpointManager(
                config,
                directory,
                inputs,
                recoveries=metrics.recoveries,
                custom_dataflow=custom_dataflow,
                resolver=resolver,
            )
            inputs = self._checkpoints.inputs  # A resumed run keeps its model's commit, and perhaps its epoch size.
            self.tokenizer, self.total_steps = inputs.tokenizer, inputs.total_steps
            self.val_prompts, self._inputs = inputs.val_prompts, inputs
            self.scored_val_prompts = inputs.scored_val_prompts or inputs.val_prompts
            stack.enter_context(tee_to_file(directory.path / "logs" / "driver.log"))
            resources = resources or stack.enter_context(closing(ClusterResources(config)))
            self._role_factory = RoleFactory(
                config,
                inputs,
                resources=resources,
                checkpoints=self._checkpoints,
                metrics=metrics,
                run_directory=directory.path,
                rollout_spec=rollout_spec,
            )
            stack.callback(self._role_factory.close)
            self._stream_factory = StreamFactory(
                config,
                inputs,
                role_factory=self._role_factory,
                checkpoints=self._checkpoints,
                directory=directory,
                metrics=metrics,
                loop=resources.loop,
            )
            stack.callback(self._stream_factory.close)
            self._stream_factory.start_agents()
            if inputs.rewards.rubric and self._checkpoints.resumed_from:
                inputs.rewards.rubric.check_version(directory.path / RUBRICS_FILE)
            self._training_loop = TrainingLoop(
                config,
                inputs,
                directory=directory,
                checkpoints=self._checkpoints,
                streams=self._stream_factory,
                metrics=metrics,
                resources=resources,
                monitor=monitor,
                on_step_end=on_step_end,
            )
            self._cleanup = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with ExitStack() as afterwards, self._cleanup:
            try:
                self._training_loop.close(error)
            except BaseException as later:
                error = later
                raise
            finally:
                if self._is_shared and not isinstance(error, WorkerLost):  # Otherwise the workers end with their pool.
                    afterwards.callback(self._role_factory.free_workers)
                self._checkpoints.close(error)

    @property
    def step(self) -> int:
        """The number of the step in progress, from 1."""
        return self._checkpoints.progress.step + 1

    def actor(self, head: HeadType = "lm") -> Model:
        """The policy in training. With the head `reward`, it is a reward model in training."""
        return self._role_factory.model(roles.actor(head))

    def reference(self, own_weights: bool = False, *, of: Model | None = None) -> Model:
        """The actor, or the policy `of`, as it started, frozen.

        Under LoRA it shares that policy's base, unless it has `own_weights` for `copy_from` to change.
        """
        if of is None:
            return self._role_factory.model(roles.reference(own_weights))
        return self._role_factory.model(roles.reference_of(self.config, self._role_factory.role_of(of), own_weights))

    def critic(self) -> Model:
        """The value model."""
        return self._role_factory.model(roles.critic(self.config))

    def teacher(self) -> Any:
        """The distillation teacher: a frozen Model, or under `teacher.endpoint` an object with only `log_probs`."""
        if self.config.teacher.endpoint.url:
            return self._role_factory.remote_teacher
        return self._role_factory.model(roles.teacher(self.config))

    def model(
        self, name: str, path: str | None = None, train: TrainedRoleConfig | None = None, head: HeadType = "lm"
    ) -> Model:
        """A role of the dataflow's own, with the actor's vocabulary. It is frozen unless `train` is given.

        `roles.NAME` in the config overrides its path, its settings and its placement.
        """
        if not name.isidentifier():
            raise UserError(f"job.model({name!r}): a role's name is also a directory's, so it must be an identifier.")
        return self._role_factory.model(roles.custom(self.config, name, path, train, head))

    def rollout(self, policy: Model) -> Stream:
        """Generation with the policy's current weights: `sample` streams the data, and `generate` takes any prompts."""
        return self._stream_factory.rollout_stream(policy)

    def prompts(self) -> PromptLoader:
        """A stream of the training data's rows, as dicts that a dataflow may change before it generates from them."""
        return self._stream_factory.prompt_loader()

    def examples(self, model: Model) -> SupervisedLoader:
        """A stream of supervised data, in the form that this model trains on."""
        if not is_supervised(self.config.data):
            raise UserError("job.examples needs supervised data. Set data.kind to completions, pairs or labels.")
        return self._stream_factory.supervised_loader(model)

    @overload
    def steps(self) -> Iterator[int]: ...
    @overload
    def steps(self, stream: BatchSource, /) -> Iterator[Batch]: ...
    @overload
    def steps(self, *streams: BatchSource | PromptLoader) -> Iterator[Any]: ...
    def steps(self, *streams: BatchSource | PromptLoader) -> Iterator[Any]:
        """Yield each step's batch, a tuple of them for several streams, or with no stream the step's number.

        Between two steps, it validates, logs and saves. A `break` ends the run.
        """
        self._role_factory.finish_setup()
        return self._training_loop.steps(streams)

    def decode(self, batch: Batch, *, prompts: bool = False, special_tokens: bool = False) -> list[str]:
        """The text of each response, or with `prompts` of each prompt. `special_tokens` leaves no token out."""
        return transcripts.decode(self._inputs, batch, prompts=prompts, special_tokens=special_tokens)

    def batch_from_messages(self, conversations: Iterable[transcripts.Transcript]) -> Batch:
        """A batch that trains the assistant's turns of these conversations."""
        return transcripts.batch_from_messages(self._inputs, self.config.data, conversations)

    def keep(self, name: str, stateful: S) -> S:
        """Save an object with every checkpoint. If the run is being resumed, it is restored now."""
        self._checkpoints.add_object(name, stateful)
        return stateful

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Add numbers to this step's line of metrics.jsonl."""
        self._metrics.record(metrics)
