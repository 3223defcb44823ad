"""StreamFactory: builds a job's streams of batches, with their agents and rewards."""

import asyncio
from contextlib import ExitStack

from verl_like.checkpoint.manager import CheckpointManager
from verl_like.checkpoint.run_directory import RunDirectory
from verl_like.config import Config, roles
from verl_like.config.sections.data import is_supervised
from verl_like.job.role_factory import RoleFactory
from verl_like.roles import Model, Rollout
from verl_like.sampling.dump import SampleDumper
from verl_like.sampling.episode_runner import EpisodeRunner
from verl_like.sampling.generate import GenerateCalls, PromptReader
from verl_like.sampling.inputs import Inputs
from verl_like.sampling.scoring import RewardManager, RewardModel
from verl_like.sampling.stream import Stream
from verl_like.sampling.supervised import PromptLoader, SupervisedLoader
from verl_like.tracking.metrics import StepMetrics


class StreamFactory:
    """Builds a job's rollout streams and loaders. Each policy has one set of engines, and all share the rewards."""

    def __init__(
        self,
        config: Config,
        inputs: Inputs,
        *,
        role_factory: RoleFactory,
        checkpoints: CheckpointManager,
        directory: RunDirectory,
        metrics: StepMetrics,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._config, self._inputs, self._role_factory = config, inputs, role_factory
        self._checkpoints, self._directory, self._metrics, self._loop = checkpoints, directory, metrics, loop
        self.dumper = SampleDumper(directory, inputs.template, inputs.image_store)
        self.generate_calls = GenerateCalls()
        self.rollouts: dict[str, Stream] = {}  # By policy.
        self._engines: dict[str, Rollout] = {}
        self._rewards: RewardManager | None = None
        self._epochs_done = 0.0
        self._cleanup = ExitStack()

    def start_agents(self) -> None:
        """Start the environments' processes."""
        inputs = self._inputs
        self._cleanup.callback(inputs.image_store.clear)
        inputs.agents.start(self._directory.path / "environment_logs", self._metrics.recoveries)
        self._cleanup.callback(lambda: self._loop.run_until_complete(inputs.agents.close()))

    def rollout_stream(self, policy: Model) -> Stream:
        """A stream of the policy's scored rollouts. The first call starts its engines."""
        if policy.name not in self.rollouts:
            self.rollouts[policy.name] = self._start_stream(policy)
        return self.rollouts[policy.name]

    def start_actor_rollout(self) -> None:
        """Start the actor's rollout to validate a dataflow that samples nothing itself, if prompts can validate it."""
        actor = self._checkpoints.models.get("actor")
        if actor and actor.spec.head == "lm" and not is_supervised(self._config.data):
            self.rollout_stream(actor)

    def prompt_loader(self) -> PromptLoader:
        """A stream of the training data's rows."""
        get_state = self._checkpoints.stream_state
        return PromptLoader(config=self._config, state=get_state("prompts"), get_state=get_state)

    def supervised_loader(self, model: Model) -> SupervisedLoader:
        """A stream of supervised data, in the form that this model trains on."""
        reward_pad_id = None
        if model.spec.head == "reward":
            reward_pad_id = model.spec.source.build_skeleton("reward").config.get_text_config().pad_token_id
        return SupervisedLoader(
            config=self._config,
            model=model,
            inputs=self._inputs,
            state=self._checkpoints.stream_state(model.name),
            get_state=self._checkpoints.stream_state,
            metrics=self._metrics,
            dumper=self.dumper,
            loop=self._loop,
            rollout=self._rollout(model) if self._config.trainer.val_samples.enable else None,
            scorer=self.rollout_stream(model) if self._config.trainer.val_samples.score else None,
            reward_pad_id=reward_pad_id,
        )

    def update_trainer_state(self, epochs_done: float) -> None:
        """Tell the reward functions how far the run has come."""
        self._epochs_done = epochs_done
        if self._rewards:
            self._rewards.set_step(self._checkpoints.progress.step + 1, self._inputs.total_steps, epochs_done)

    def expire_prefix_caches(self) -> None:
        """Start a step or a validation with empty prefix caches, as it would in a run that had just resumed.

        With staleness, later steps' episodes are under way and need theirs.
        """
        if not self._config.rollout.max_staleness:
            for rollout in self._engines.values():
                rollout.fleet.expire_prefix_cache()

    def take_metrics(self) -> dict[str, int]:
        """The built-in engine's work for all policies since the last call. Other engines do not report theirs."""
        runners = [stream.episode_runner for stream in self.rollouts.values()]
        counts = [runner.take_prefill_tokens() for runner in runners if runner.rollout.fleet.spec.is_builtin]
        return {"rollout/prefill_tokens": sum(counts)} if counts else {}

    def cancel(self) -> None:
        """Cut all sampling short, since the run is to stop. It may be called while the controller waits."""
        for stream in self.rollouts.values():
            stream.episode_runner.cancel()

    def drop_requests(self) -> None:
        """Drop all work in flight."""
        for stream in self.rollouts.values():
            stream.episode_runner.close()
        for rollout in self._engines.values():
            rollout.drop_requests()

    def close(self) -> None:
        """Cancel all sampling, and end the processes of rewards and environments."""
        self._cleanup.close()

    def _rollout(self, policy: Model) -> Rollout:
        if policy.name not in self._engines:
            self._engines[policy.name] = self._role_factory.rollout(policy)
        return self._engines[policy.name]

    def _start_stream(self, policy: Model) -> Stream:
        self._rewards = self._rewards or self._start_rewards()
        self.update_trainer_state(self._epochs_done)
        state = self._checkpoints.stream_state(policy.name)
        episode_runner = EpisodeRunner(
            self._config,
            self._inputs,
            self._rollout(policy),
            rewards=self._rewards,
            recoveries=self._metrics.recoveries,
            loop=self._loop,
            draft_hints=state.draft_hints if self._config.rollout.speculation.enable else None,
        )
        self._cleanup.callback(episode_runner.close)
        return Stream(
            config=self._config,
            episode_runner=episode_runner,
            state=state,
            get_state=self._checkpoints.stream_state,
            metrics=self._metrics,
            prompt_reader=PromptReader(self._config, self._inputs),
            generate_calls=self.generate_calls,
        )

    def _start_rewards(self) -> RewardManager:
        config, reward_model = self._config, None
        if (settings := config.reward.reward_model).enable:
            reward_model = RewardModel(self._role_factory.model(roles.scorer(config)), settings.max_length)
        rewards = RewardManager(
            config,
            self._inputs.rewards,
            reward_model,
            directory=self._directory.path,
            recoveries=self._metrics.recoveries,
        )
        self._cleanup.callback(lambda: self._loop.run_until_complete(rewards.close()))
        self._loop.run_until_complete(rewards.check_judge())
        return rewards
