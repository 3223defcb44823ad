"""What a dataflow is given: it builds the roles, and gives their batches from the training loop."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache
from typing import Any, Self, TypeVar

from verl_like.batch import Batch
from verl_like.checkpoint.manager import Checkpoints, Stateful
from verl_like.checkpoint.run_directory import RunDirectory
from verl_like.config import Config
from verl_like.config.keys import AUTO
from verl_like.config.schema import FrozenConfig, LoraKeys, TrainedConfig, gives_answers, has_lora
from verl_like.errors import UserError, WorkerLost
from verl_like.fleet.base import Probe
from verl_like.fleet.weight_sync import remove_weight_files
from verl_like.job.loop import TrainingLoop
from verl_like.job.placement import pool_shape
from verl_like.job.resources import Site
from verl_like.models.loading import Head, ModelSource
from verl_like.models.lora.peft import describe
from verl_like.parallel.dims import Layout
from verl_like.platforms import get_platform
from verl_like.preflight.plan import generates
from verl_like.roles import Model, Rollout
from verl_like.roles.remote_teacher import RemoteTeacher
from verl_like.rollout.choice import adapter_to_send, rollout_spec
from verl_like.rollout.engine import REMOTE
from verl_like.sampling.draft_hints import Hints
from verl_like.sampling.inputs import model_source, read_inputs, reward_model_role
from verl_like.sampling.sampler import Sampler
from verl_like.sampling.scoring import RewardModel, Scoring
from verl_like.sampling.source import Source
from verl_like.sampling.stream import Stream
from verl_like.sampling.supervised import Examples
from verl_like.sampling.validation import WorstScores
from verl_like.tracking.console import copied_to
from verl_like.tracking.metrics import StepMetrics
from verl_like.tracking.monitor import Monitor
from verl_like.tracking.recoveries import Recoveries
from verl_like.training.engine import EngineSpec

S = TypeVar("S", bound=Stateful)

_PROBE_TEXT = "the sum of two and three is five and the sum of five and four is nine"
_PROBE_TOKENS = 16


class Job:
    """Use it as a context manager, which ends every process that it started.

    On a `site` that it shares with others, `give_way` gets each step's metrics. It returns when it is this job's turn
    again, and says whether to save and stop. `own_dataflow` names one that the config does not, for the model card.
    """

    def __init__(
        self,
        config: Config,
        recoveries: Recoveries | None = None,
        site: Site | None = None,
        give_way: Callable[[Mapping[str, Any]], bool] = lambda _: False,
        monitor: Monitor | None = None,
        own_dataflow: str | None = None,
    ) -> None:
        self._is_guest, self._leaving = site is not None, ExitStack()
        self.config, self._inputs, self._metrics = config, read_inputs(config), StepMetrics(recoveries)
        self._recoveries = self._metrics.recoveries
        self.tokenizer, self.held_out = self._inputs.tokenizer, self._inputs.held_out
        self._platform = get_platform(config.trainer.device)
        self._longest_sequence = self._inputs.longest_sequence
        self._rollout_spec = cache(
            lambda: rollout_spec(
                config,
                self._inputs.source,
                self._platform,
                pool_shape(config, "rollout", self._platform),
                self._longest_sequence,
            )
        )
        if not site and generates(config):
            self._rollout_spec()  # For its errors.
        self._layout("actor", config.actor, "trainer").check(self._inputs.source.config())  # Before Ray starts.
        with ExitStack() as stack:
            self._directory = stack.enter_context(closing(RunDirectory(config)))
            self._checkpoints = Checkpoints(config, self._directory, self._inputs, self._recoveries, own_dataflow)
            self._inputs = self._checkpoints.inputs
            self.total_steps = self._inputs.total_steps
            stack.enter_context(copied_to(self._directory.path / "logs" / "driver.log"))
            self._progress = self._checkpoints.progress
            self._site = site or stack.enter_context(closing(Site(config)))
            self._loop = self._site.loop
            stack.callback(self._inputs.store.clear)
            self._inputs.roster.start(self._directory.path / "environment_logs", self._recoveries)
            stack.callback(lambda: self._loop.run_until_complete(self._inputs.roster.close()))
            if (rubric := self._inputs.rewards.rubric) and self._checkpoints.resumed_from:
                rubric.check_version(self._directory.path / "rubrics.json")
            self._training = TrainingLoop(
                config,
                self._inputs,
                directory=self._directory,
                checkpoints=self._checkpoints,
                metrics=self._metrics,
                site=self._site,
                monitor=monitor,
                give_way=give_way,
            )
            self._cleanup = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._leaving, self._cleanup:
            try:
                self._training.close(error)
            except BaseException as later:
                error = later
                raise
            finally:
                if isinstance(error, WorkerLost) or not self._is_guest:  # The workers end with their pool.
                    self._leaving.pop_all()
                self._checkpoints.close(error)

    @property
    def step(self) -> int:
        """The step in progress, from 1."""
        return self._progress.step + 1

    def actor(self, head: Head = "lm") -> Model:
        """With the head `reward`, it is a reward model in training."""
        return self._model("actor", self._inputs.source, self.config.actor, "actor", head, lora=self.config.model)

    def reference(self, own_weights: bool = False) -> Model:
        """The actor as it started, frozen. Under LoRA it is the actor's base, unless `copy_from` is to change it."""
        return self._frozen_actor("reference", self.config.ref, "ref", own_weights)

    def teacher(self) -> Any:
        """A frozen Model, or an endpoint that has only `log_probs`."""
        settings = self.config.teacher
        if settings.endpoint.url:
            remote = self._cleanup.enter_context(closing(RemoteTeacher(settings.endpoint, self._loop, self._metrics)))
            remote.check_vocabulary(self.tokenizer)
            return remote
        if settings.path:
            return self._model("teacher", model_source(self.config, settings.path, "teacher.path"), settings, "teacher")
        return self._frozen_actor("teacher", settings, "teacher", self.config.algorithm.distill.refresh_freq > 0)

    def _frozen_actor(self, name: str, role: FrozenConfig, section: str, own_weights: bool) -> Model:
        if has_lora(self.config.model) and not own_weights:
            return self.actor().without_adapter(name)
        return self._model(name, self._inputs.source, role, section)

    def critic(self) -> Model:
        critic = self.config.critic
        source = model_source(self.config, critic.model.path, "critic.model.path")
        pool = "critic" if critic.n_gpus_per_node else "trainer"
        return self._model("critic", source, critic, "critic", "value", pool, critic.model)

    def model(self, name: str, path: str | None = None, train: TrainedConfig | None = None, head: Head = "lm") -> Model:
        """A role of the dataflow's own, on the actor's pool and vocabulary. It is frozen unless `train` is given."""
        if not name.isidentifier():
            raise UserError(f"job.model({name!r}): a role's name is also a directory's, so it must be an identifier.")
        source = model_source(self.config, path, f"the {name}'s path")
        return self._model(
            name, source, train or self.config.ref, name if train else "ref", head, lora=getattr(train, "model", None)
        )

    def rollout(self, policy: Model) -> Stream:
        """Generation that follows the policy's weights. Call `.sample()` on it."""
        if gives_answers(self.config.data):
            raise UserError(
                f"data.kind={self.config.data.kind} gives the answers. Use job.examples, or data.kind=prompts."
            )
        scoring = self._scoring()
        if hints := Hints() if self.config.rollout.speculation.enable else None:
            self._checkpoints.add_object(f"{policy.name}'s hints", hints, is_cache=True)
        rollout = self._rollout(policy)
        sampler = Sampler(self.config, self._inputs, rollout, scoring, self._recoveries, self._loop, hints)
        self._cleanup.callback(sampler.close)
        self._checkpoints.add_object(f"{policy.name}'s worst scores", worst := WorstScores(), is_cache=True)
        return Stream(self.config, sampler, self._inputs, self._metrics, self._directory, worst)

    def examples(self, model: Model) -> Examples:
        """The given answers, in the form that this model trains on."""
        if not gives_answers(self.config.data):
            raise UserError("job.examples needs given answers. Set data.kind to completions, pairs or labels.")
        rollout = self._rollout(model) if self.config.trainer.val_samples.enable else None
        is_reward = model.spec.head == "reward"
        padding = model.spec.source.skeleton("reward").config.get_text_config().pad_token_id if is_reward else None
        return Examples(self.config, self._inputs, self._metrics, self._directory, self._loop, rollout, padding)

    def _rollout(self, policy: Model) -> Rollout:
        config, settings = self.config, self.config.rollout
        engines = self._site.shared_engines
        if engines is None:
            spec = replace(self._rollout_spec(), source=policy.spec.source)
            if not settings.merge_lora:
                per_node = pool_shape(config, "rollout", self._platform)[1]
                spec = replace(spec, adapter=adapter_to_send(spec, policy.spec.adapter, per_node))
            engines = self._site.start_engines(f"{policy.name}'s rollout", spec, policy.workers.pool)
        elif policy.spec.source.images or self._longest_sequence > engines.spec.longest_sequence:
            raise UserError(
                f"The engines that the runs share take text of up to {engines.spec.longest_sequence} tokens, and no "
                "images. Lower data.max_prompt_length or data.max_response_length, or raise the host's."
            )
        tolerance = None if settings.probe_tolerance == AUTO else float(settings.probe_tolerance)
        token_ids = self.tokenizer.encode(_PROBE_TEXT)[: min(_PROBE_TOKENS, self._longest_sequence - 1)]
        files = None
        if settings.weight_transport == "files" or settings.name == REMOTE:
            self._cleanup.callback(remove_weight_files, files := self._directory.path / "weights_in_transit")
        rollout = Rollout(policy, engines, Probe(token_ids, tolerance), self._metrics, files)
        rollout.max_restarts = config.trainer.max_restarts
        self._leaving.callback(rollout.sync.close)
        self._leaving.callback(rollout.abandon)
        return rollout

    def _scoring(self) -> Scoring:
        config, model = self.config, None
        if config.reward.reward_model.enable:
            source, role = reward_model_role(config)
            reader = self._model("scorer", source, role, "reward.reward_model", "score")
            model = RewardModel(reader, config.reward.reward_model.max_length)
        scoring = Scoring(config, self._inputs.rewards, model, self._directory.path, self._recoveries)
        self._cleanup.callback(lambda: self._loop.run_until_complete(scoring.close()))
        self._loop.run_until_complete(scoring.check_judge())
        return scoring

    def keep(self, name: str, stateful: S) -> S:
        """Save an object with every checkpoint. If the run is being resumed, it is restored now."""
        self._checkpoints.add_object(name, stateful)
        return stateful

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Add numbers to this step's line of metrics.jsonl."""
        self._metrics.record(metrics)

    def steps(self, stream: Source) -> Iterator[Batch]:
        """The batch of each step. Between two, it logs, validates and saves. A `break` ends the run."""
        return self._training.steps(stream)

    def _model(
        self,
        name: str,
        source: ModelSource,
        role: FrozenConfig,
        section: str,
        head: Head = "lm",
        pool: str = "trainer",
        lora: LoraKeys | None = None,
    ) -> Model:
        if name not in self._checkpoints.models:
            config = self.config
            if head != "score":  # The others read the actor's tokens.
                source = self._inputs.beside_the_actor(source)
            spec = EngineSpec(
                source,
                head,
                role.optim if isinstance(role, TrainedConfig) else None,
                config.model.dtype,
                config.model.enable_gradient_checkpointing,
                self._longest_sequence,
                self._layout(section, role, pool),
                isinstance(role, TrainedConfig) and role.freeze_vision_tower,
                describe(source, head, lora, section, config.trainer.seed) if lora else None,
                shares_base=self._is_guest,
            )
            spec.layout.check_lora(bool(spec.adapter and spec.adapter.adapts_experts))
            model = Model(name, self._site.pool(pool), spec, role, self.total_steps, self._metrics)
            self._leaving.callback(model.workers.dissolve)
            self._checkpoints.add_model(model)
        return self._checkpoints.models[name]

    def _layout(self, section: str, role: FrozenConfig, pool: str) -> Layout:
        return Layout.of(section, role, math.prod(pool_shape(self.config, pool, self._platform)))
