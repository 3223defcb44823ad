"""StreamFactory: builds a job's streams of batches, with their agents and rewards."""

import asyncio
from contextlib import ExitStack

from verl_like.checkpoint.manager import CheckpointManager
from verl_like.checkpoint.run_directory import RunDirectory
from verl_like.config import Config, roles
from verl_like.job.role_factory import RoleFactory
from verl_like.roles import Model
from verl_like.sampling.dump import SampleDumper
from verl_like.sampling.episode_runner import EpisodeRunner
from verl_like.sampling.inputs import Inputs
from verl_like.sampling.scoring import RewardManager, RewardModel
from verl_like.sampling.stream import Stream
from verl_like.sampling.supervised import SupervisedLoader
from verl_like.tracking.metrics import StepMetrics


class StreamFactory:
    """Builds a job's rollout streams and supervised loaders. Those of one model share one position in the data."""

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
        self._dumper = SampleDumper(directory, inputs.template, inputs.image_store)
        self._cleanup = ExitStack()

    def start_agents(self) -> None:
        """Start the environments' processes."""
        inputs = self._inputs
        self._cleanup.callback(inputs.image_store.clear)
        inputs.agents.start(self._directory.path / "environment_logs", self._metrics.recoveries)
        self._cleanup.callback(lambda: self._loop.run_until_complete(inputs.agents.close()))

    def rollout_stream(self, policy: Model) -> Stream:
        """A stream of the policy's scored rollouts."""
        rewards, state = self._start_rewards(), self._checkpoints.stream_state(policy.name)
        episode_runner = EpisodeRunner(
            self._config,
            self._inputs,
            self._role_factory.rollout(policy),
            rewards=rewards,
            recoveries=self._metrics.recoveries,
            loop=self._loop,
            draft_hints=state.draft_hints if self._config.rollout.speculation.enable else None,
        )
        self._cleanup.callback(episode_runner.close)
        return Stream(
            config=self._config, episode_runner=episode_runner, state=state, metrics=self._metrics, dumper=self._dumper
        )

    def supervised_loader(self, model: Model) -> SupervisedLoader:
        """A stream of supervised data, in the form that this model trains on."""
        reward_pad_id = None
        if model.spec.head == "reward":
            reward_pad_id = model.spec.source.build_skeleton("reward").config.get_text_config().pad_token_id
        return SupervisedLoader(
            config=self._config,
            inputs=self._inputs,
            state=self._checkpoints.stream_state(model.name),
            metrics=self._metrics,
            dumper=self._dumper,
            loop=self._loop,
            rollout=self._role_factory.rollout(model) if self._config.trainer.val_samples.enable else None,
            reward_pad_id=reward_pad_id,
        )

    def close(self) -> None:
        """Cancel all sampling, and end the processes of rewards and environments."""
        self._cleanup.close()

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
