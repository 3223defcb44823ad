"""Streams of the data as it is: the batches that SFT, DPO, KTO and reward models train on, and plain rows."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import torch

from verl_like.batch import Batch, cpu_tensor
from verl_like.config import Config
from verl_like.data.prompts import Prompt
from verl_like.data.supervised import SupervisedExample, SupervisedSequence
from verl_like.roles import Model, Rollout
from verl_like.roles.rollout import collect_results
from verl_like.rollout.requests import Generation
from verl_like.sampling.dump import SampleDumper
from verl_like.sampling.horizon import estimate_last_step
from verl_like.sampling.inputs import Inputs
from verl_like.sampling.source import (
    BatchSource,
    Measure,
    StreamEnded,
    ValGenerations,
    apply_measure,
    check_has_prompts,
    check_stream_name,
    evenly_spaced,
)
from verl_like.sampling.state import StreamState
from verl_like.sampling.validation import build_validation_params
from verl_like.tracking.data_metrics import compute_length_metrics
from verl_like.tracking.metrics import StepMetrics


@dataclass(frozen=True, kw_only=True)
class _Loader:
    """Draws `data.train_batch_size` rows for each step, and fewer at the end of an epoch."""

    config: Config
    state: StreamState
    get_state: Callable[[str], StreamState]

    def named(self, name: str) -> Self:
        """The same stream under another name, with a position in the data of its own."""
        return replace(self, state=self.get_state(check_stream_name(name)))

    def check_has_data(self) -> None:
        if not self.config.trainer.val_only:
            check_has_prompts(self.state)

    def estimate_last_step(self, num_steps: int, total_steps: int) -> float:
        batch_size = self.config.data.train_batch_size
        return estimate_last_step(
            self.state, num_steps=num_steps, total_steps=total_steps, batch_size=batch_size, is_filtered=False
        )

    def _draw(self) -> list[Prompt]:
        draws = self.state.peek(min(self.config.data.train_batch_size, self.state.left_in_epoch))
        if not draws:
            raise StreamEnded("the data ended (trainer.total_epochs)", is_error=False)
        self.state.consume(len(draws))
        return [draw.prompt for draw in draws]


@dataclass(frozen=True, kw_only=True)
class PromptLoader(_Loader):
    """A stream of the data's rows, from `job.prompts()`, for a dataflow to change and pass to `rollout.generate`."""

    def next_batch(self, step: int, total_steps: int) -> list[dict[str, Any]]:
        """The rows of a step, each a dict in the data's schema."""
        return [prompt.row.to_record() for prompt in self._draw()]


@dataclass(frozen=True, kw_only=True)
class SupervisedLoader(_Loader):
    """A BatchSource of the data's own responses, from `job.examples(model)`. An epoch's last batch may be smaller.

    A batch has the columns `group` and `pair`, which number its rows of data, the label `chosen`, and `margin`.
    """

    model: Model
    inputs: Inputs
    metrics: StepMetrics
    dumper: SampleDumper
    loop: asyncio.AbstractEventLoop
    rollout: Rollout | None = None  # For the generations of a validation.
    scorer: BatchSource | None = None  # Validates by the reward of sampled responses.
    reward_pad_id: int | None = None  # A reward model's pad token. It scores a text at the last non-pad token.
    measure: Measure | None = None

    def measured_by(self, measure: Measure) -> "SupervisedLoader":
        """Log `measure` of each validation batch, under `validation/`."""
        return replace(self, measure=measure)

    def next_batch(self, step: int, total_steps: int) -> Batch:
        return self._collate(self._draw())

    def end_step(self, batch: Batch) -> None:
        self.metrics.add_all(compute_length_metrics(batch))

    def validate(self, prompts: Sequence[Prompt], step: int) -> tuple[dict[str, float], ValGenerations]:
        metrics = apply_measure(self.measure, self._collate(prompts))
        generations: ValGenerations = []
        if self.scorer:
            scores, generations = self.scorer.validate(self.inputs.scored_val_prompts, step)
            metrics |= scores
        if not self.rollout:
            return metrics, generations
        shown = [prompts[index] for index in evenly_spaced(self.config.trainer.val_samples.prompts, len(prompts))]
        generations = [
            {"question": prompt.row.question, "output": self.inputs.template.decode(generation.token_ids)}
            for prompt, generation in zip(shown, self._generate(self.rollout, shown), strict=True)
        ]
        self.dumper.dump_val_generations(generations, step)
        return metrics, generations

    def _collate(self, prompts: Sequence[Prompt]) -> Batch:
        examples = cast(Sequence[SupervisedExample], prompts)
        self.inputs.image_store.add(image for example in examples for image in example.row.images)
        rows = [
            (index, self._with_reward_token(sequence))
            for index, example in enumerate(examples)
            for sequence in example.sequences
        ]
        batch = Batch.from_token_ids(
            [sequence.token_ids[: sequence.prompt_length] for _, sequence in rows],
            [sequence.token_ids[sequence.prompt_length :] for _, sequence in rows],
            [sequence.mask for _, sequence in rows],
        )
        batch["group"] = batch["pair"] = cpu_tensor([index for index, _ in rows], torch.long)
        batch["chosen"] = cpu_tensor([sequence.label for _, sequence in rows], torch.bool)
        margins = [example.row.supervision.margin if example.row.supervision else 0 for example in examples]
        batch["margin"] = cpu_tensor([margins[index] for index, _ in rows], torch.float)
        return batch

    def _with_reward_token(self, sequence: SupervisedSequence) -> SupervisedSequence:
        """For a reward model, add one token and train only that: a value is computed from the tokens before its own."""
        if self.reward_pad_id is None:
            return sequence
        token_ids = list(sequence.token_ids)
        while len(token_ids) > sequence.prompt_length and token_ids[-1] == self.reward_pad_id:
            token_ids.pop()
        mask = bytes(len(token_ids) - sequence.prompt_length) + b"\1"  # Only the added token trains.
        return SupervisedSequence([*token_ids, 0], mask, sequence.label)

    def _generate(self, rollout: Rollout, prompts: Sequence[Prompt]) -> list[Generation]:
        """One single-turn response to each prompt."""
        params = build_validation_params(self.config, self.inputs)
        params = replace(params, max_tokens=self.config.trainer.val_samples.max_tokens)
        max_length = self.config.rollout.max_model_len or self.inputs.longest_sequence
        rollout.sync_weights()
        routes = rollout.route([len(prompt.token_ids) for prompt in prompts], [params])
        tasks = []
        for index, (prompt, [generate]) in enumerate(zip(prompts, routes, strict=True)):
            max_tokens = max(min(params.max_tokens, max_length - len(prompt.token_ids)), 1)
            request = generate(tuple(prompt.token_ids), params.with_derived_seed(index, max_tokens=max_tokens))
            tasks.append(asyncio.ensure_future(request, loop=self.loop))
        rollout.sync_and_wait(tasks)
        return collect_results(tasks)
