"""The stream of given answers that a supervised dataflow trains on."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch

from verl_like.batch import Batch, host_tensor
from verl_like.checkpoint.run_directory import RunDirectory
from verl_like.config import Config
from verl_like.data.prompts import Prompt
from verl_like.data.supervised import Answer, Example
from verl_like.roles import Rollout
from verl_like.rollout.requests import Generation, SamplingParams
from verl_like.sampling.inputs import Inputs
from verl_like.sampling.samples import dump_samples
from verl_like.sampling.source import Answers, Measure, StreamEnded, evenly_spaced, measured
from verl_like.tracking.metrics import StepMetrics
from verl_like.tracking.summaries import size_metrics


@dataclass(frozen=True)
class Examples:
    """A batch has `group` and `pair`, which number its rows of data, `chosen`, which is a label, and `margin`."""

    config: Config
    inputs: Inputs
    metrics: StepMetrics
    directory: RunDirectory
    loop: asyncio.AbstractEventLoop
    rollout: Rollout | None = None  # For the samples of a validation.
    padding_id: int | None = None  # Of a reward model, which reads a text at its last other token.
    measure: Measure | None = None

    def measured_by(self, measure: Measure) -> "Examples":
        return replace(self, measure=measure)

    def next_batch(self, position: int, step: int, total_steps: int) -> tuple[Batch, int]:
        """An epoch's last batch has the rows that are left."""
        left = self.inputs.order.epoch_size - position % self.inputs.order.epoch_size
        if not (draws := self.inputs.order.draws(position, min(self.config.data.train_batch_size, left))):
            raise StreamEnded("the data ended (trainer.total_epochs)", is_fault=False)
        return self._batch([draw.prompt for draw in draws]), draws[-1].position + 1

    def end_step(self, batch: Batch, step: int) -> None:
        self.metrics.record(size_metrics(batch))
        if self.directory.dumps:
            decode = self.inputs.template.decode
            batch["input"] = list(map(decode, batch["prompt_ids"]))
            batch["output"] = [decode(each.tolist()) for each in batch.split(batch["response_ids"])]
            dump_samples(batch, step, self.inputs, self.directory)

    def validate(self, prompts: Sequence[Prompt], step: int) -> tuple[dict[str, float], Answers]:
        metrics = measured(self.measure, self._batch(prompts))
        if not self.rollout:
            return metrics, []
        shown = [prompts[at] for at in evenly_spaced(self.config.trainer.val_samples.prompts, len(prompts))]
        answers = [
            {"question": prompt.row.question, "output": self.inputs.template.decode(generation.token_ids)}
            for prompt, generation in zip(shown, self._generate(self.rollout, shown), strict=True)
        ]
        lines = "".join(json.dumps(line) + "\n" for line in answers)
        self.directory.write(self.directory.path / "validation_samples" / f"{step}.jsonl", lines.encode())
        return metrics, answers

    def cancel(self) -> None:
        """A step has nothing to cut short."""

    def close(self) -> None:
        if self.rollout:
            self.rollout.abandon()

    def _batch(self, prompts: Sequence[Prompt]) -> Batch:
        examples = cast(Sequence[Example], prompts)
        self.inputs.store.add(picture for example in examples for picture in example.row.pictures)
        rows = [(at, self._as_read(answer)) for at, example in enumerate(examples) for answer in example.answers]
        batch = Batch.of(
            [answer.token_ids[: answer.start] for _, answer in rows],
            [answer.token_ids[answer.start :] for _, answer in rows],
            [answer.mask for _, answer in rows],
        )
        batch["group"] = batch["pair"] = host_tensor([at for at, _ in rows], torch.long)
        batch["chosen"] = host_tensor([answer.label for _, answer in rows], torch.bool)
        margins = [example.row.given.margin if example.row.given else 0 for example in examples]
        batch["margin"] = host_tensor([margins[at] for at, _ in rows], torch.float)
        return batch

    def _as_read(self, answer: Answer) -> Answer:
        """A value comes from the tokens before its own, so a reward is that of one more token."""
        if self.padding_id is None:
            return answer
        token_ids = list(answer.token_ids)
        while len(token_ids) > answer.start and token_ids[-1] == self.padding_id:
            token_ids.pop()
        return Answer([*token_ids, 0], bytes(len(token_ids) - answer.start) + b"\1", answer.label)

    def _generate(self, rollout: Rollout, prompts: Sequence[Prompt]) -> list[Generation]:
        settings, trainer = self.config.rollout.val_kwargs, self.config.trainer
        heat, length = (settings.temperature or 0) if settings.do_sample else 0, trainer.val_samples.max_tokens
        params = SamplingParams(length, heat, settings.top_p, settings.top_k, self.inputs.stop_ids, trainer.seed)

        def for_prompt(at: int, prompt: Prompt) -> SamplingParams:
            room = (self.config.rollout.max_model_len or self.inputs.longest_sequence) - len(prompt.token_ids)
            return params.seeded(at, max_tokens=max(min(length, room), 1))

        rollout.follow()
        engines = rollout.assign([len(prompt.token_ids) for prompt in prompts], [params])
        answers = [
            asyncio.ensure_future(generate(tuple(prompt.token_ids), for_prompt(at, prompt)), loop=self.loop)
            for at, (prompt, [generate]) in enumerate(zip(prompts, engines, strict=True))
        ]
        rollout.follow(answers)
        return [answer.result() for answer in sorted(answers, key=lambda answer: not answer.done())]
