"""Stand-in workers: the real ones, on a tiny model, whose engines make up their outputs and so take almost no time."""

import asyncio
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch  # noqa: TID251

import torch

from verl_like.batch import Batch
from verl_like.fleet.worker import RolloutWorker
from verl_like.platforms import Platform
from verl_like.roles.worker import ModelWorker
from verl_like.rollout.requests import Generation, SamplingParams
from verl_like.training.engine import Columns, LossFunction, TrainEngineSpec, apply_loss

_SECONDS_PER_TOKEN = 0.005  # So that responses end one by one, as they do on a real engine.
_FIRST_PLAIN_TOKEN, _LAST_PLAIN_TOKEN = 300, 20_000


def make_up_columns(micro_batches: list[Batch], loss: LossFunction | None = None, *_: Any) -> list[Columns]:
    """What a pass of a training engine returns, with the real loss applied to random outputs."""
    results = []
    for batch in micro_batches:
        outputs = {"log_probs": -torch.rand(batch.token_count), "entropy": torch.rand(batch.token_count)}
        results.append(apply_loss(outputs, batch, loss, torch.device("cpu"))[1])
    return results


async def make_up_response(version: int, prompt_ids: Sequence[int], params: SamplingParams) -> Generation:
    """Random tokens, from none to `max_tokens` of them, after the time that they would take."""
    generator = random.Random(params.seed)
    length = generator.randint(1, params.max_tokens)
    await asyncio.sleep(length * _SECONDS_PER_TOKEN)
    token_ids = [*generator.choices(range(_FIRST_PLAIN_TOKEN, _LAST_PLAIN_TOKEN), k=length - 1), min(params.stop_ids)]
    return Generation(token_ids, [-generator.random() for _ in token_ids], "stop", version)


class StandInModelWorker(ModelWorker):
    """Runs only the weight sync's probe on its model."""

    def __init__(self, platform: Platform, spec: TrainEngineSpec) -> None:
        super().__init__(platform, spec)
        real_forward = self.engine.forward

        def forward(micro_batches: list[Batch], *arguments: Any) -> list[Columns]:
            is_probe = all(len(prompt) == 1 for batch in micro_batches for prompt in batch["prompt_ids"])
            return (real_forward if is_probe else make_up_columns)(micro_batches, *arguments)

        vars(self.engine).update(forward=forward, forward_backward=make_up_columns, step=lambda lr: 1.0)


class StandInRolloutWorker(RolloutWorker):
    """Loads and verifies its weights, and then does not use them."""

    async def load_weights(self, weights: Any, version: int) -> Any:
        vars(self.engine)["generate"] = partial(make_up_response, version)
        return await super().load_weights(weights, version)


@contextmanager
def stand_in_workers() -> Iterator[None]:
    """Have the jobs that start in this block use the stand-ins."""
    with (
        patch("verl_like.roles.model.ModelWorker", StandInModelWorker),
        patch("verl_like.fleet.replicas.RolloutWorker", StandInRolloutWorker),
    ):
        yield
