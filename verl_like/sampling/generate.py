"""What `rollout.generate` needs beside a stream: reading a dataflow's own prompts, and numbering them in the run."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from verl_like.batch import Batch
from verl_like.config import Config
from verl_like.data.location import RowLocation
from verl_like.data.prompts import Prompt, PromptEncoder
from verl_like.data.rows import UNKNOWN_SOURCE, Row, check_row, parse_record
from verl_like.errors import DataError, UserError
from verl_like.sampling.inputs import Inputs
from verl_like.sampling.state import Draw

TokenIds = Sequence[int]
PromptLike = str | Sequence[Mapping[str, Any]] | Mapping[str, Any] | TokenIds
"""Text, a list of messages, a row in the data's schema, or token ids."""

_CALLER = "the prompts of rollout.generate"
# Group ids from here on are apart from those of the loop's streams, so concatenating batches never merges groups.
_FIRST_GROUP = 10**12
_GROUPS_PER_PHASE = 10**7


class PromptReader:
    """Turns a dataflow's prompts into checked, tokenized ones, as the run's data is."""

    def __init__(self, config: Config, inputs: Inputs) -> None:
        self._inputs = inputs
        # A batch has a group for each prompt, so none may be dropped.
        self._data = replace(config.data, filter_overlong_prompts=False)
        self._encoder = PromptEncoder(
            inputs.template, self._data, inputs.agents.get_tool_schemas, vocab_size=inputs.vocab_size
        )

    def check_data_is_scorable(self) -> None:
        """Refuse to sample the training data if the run has no reward for it."""
        self._inputs.check_is_scorable()

    def read(self, prompts: Sequence[PromptLike], *, uses_run_rewards: bool) -> list[Prompt]:
        """Parse and tokenize the prompts. With `uses_run_rewards`, a row that those cannot score is refused."""
        parsed = [
            self._parse(prompt, RowLocation(_CALLER, index), uses_run_rewards) for index, prompt in enumerate(prompts)
        ]
        encoded = iter(self._encoder.encode([each for each in parsed if isinstance(each, Row)]))
        read = [each if isinstance(each, Prompt) else next(encoded)[0] for each in parsed]
        return [self._check_fits(prompt) for prompt in read if prompt]

    def read_prefixes(self, prefixes: Iterable[TokenIds], count: int, max_tokens: int) -> list[tuple[int, ...]]:
        """Check that there is a prefix for each of `count` prompts, and that a response can go on from it."""
        read = []
        for index, prefix in enumerate(prefixes):
            place = f"rollout.generate: prefixes[{index}]"
            if (ids := _as_token_ids(prefix)) is None:
                raise UserError(f"{place} must be token ids, such as the start of a response's response_ids.")
            if len(ids) >= max_tokens:
                raise UserError(f"{place} has {len(ids)} tokens, and a whole response may have {max_tokens}. Cut it.")
            if ids and ids[-1] in self._inputs.stop_ids:
                raise UserError(f"{place} ends with a stop token, so its response is over. Cut it.")
            self._check_in_vocabulary(ids, place)
            read.append(ids)
        if len(read) != count:
            raise UserError(f"rollout.generate got {count} prompts and {len(read)} prefixes. Give one for each prompt.")
        return read

    def _parse(self, prompt: PromptLike, location: RowLocation, uses_run_rewards: bool) -> Row | Prompt:
        """A prompt's row, which is still to be tokenized unless it came as token ids."""
        inputs, token_ids = self._inputs, _as_token_ids(prompt)
        if token_ids:
            self._check_in_vocabulary(token_ids, str(location))
            prompt = inputs.template.decode_prompt(token_ids)
        if isinstance(prompt, str):  # It stays text, even if it reads as JSON.
            row = Row(location, prompt, UNKNOWN_SOURCE, ground_truth=None, extra_info={}, columns={"prompt": prompt})
        else:
            row = parse_record(prompt if isinstance(prompt, Mapping) else {"prompt": prompt}, location, self._data)
        if row.prompt == "" and not (token_ids or inputs.tokenizer.chat_template):  # An unconditional sample.
            start = inputs.tokenizer.bos_token_id
            token_ids = (inputs.tokenizer.eos_token_id if start is None else start,)
        try:
            inputs.agents.check(row)
            if uses_run_rewards and isinstance(prompt, Mapping):
                check_row(row, row.columns, inputs.rewards.check(row, inputs.agents.can_score(row)), self._data)
        except (DataError, ValueError) as error:
            raise DataError(f"{location}: {error}") from None
        if row.images and not inputs.processor:
            raise DataError(f"{location}: it has an image, and the run reads images only if its data has some.")
        return Prompt(row, token_ids) if token_ids else row

    def _check_in_vocabulary(self, token_ids: TokenIds, place: str) -> None:
        size = self._inputs.vocab_size or math.inf
        lowest = -math.inf if self._inputs.processor else 0  # An image's tokens have negative ids.
        if not all(lowest <= token < size for token in token_ids):
            raise DataError(f"{place}: it has a token id outside the model's vocabulary of {size}.")

    def _check_fits(self, prompt: Prompt) -> Prompt:
        if (length := len(prompt.token_ids)) > (limit := self._inputs.longest_prompt):
            raise DataError(
                f"{prompt.row.location}: the prompt has {length} tokens, and the run has room for {limit}. That is at "
                "most data.max_prompt_length, and what the model's context leaves beside data.max_response_length."
            )
        return prompt


def list_prompts(prompts: Any) -> list[PromptLike]:
    """The argument of `generate` as a list. One prompt is refused, since iterating over it would give its parts."""
    if hasattr(prompts, "to_dict") and hasattr(prompts, "iloc") and prompts.ndim == 2:  # A DataFrame.
        return prompts.to_dict("records")
    if isinstance(prompts, Batch):
        raise UserError('rollout.generate takes a list of prompts. For those of a batch, pass batch["row"].')
    is_one_prompt = isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable)
    listed = [] if is_one_prompt else list(prompts)
    if is_one_prompt or any(isinstance(each, Mapping) and each.keys() >= {"role", "content"} for each in listed):
        raise UserError("rollout.generate takes a list of prompts, and got a single one. Put it in a list.")
    return listed


def _as_token_ids(value: Any) -> tuple[int, ...] | None:
    """The value as token ids, or None if it is anything else."""
    value = value.tolist() if hasattr(value, "tolist") else value
    is_ids = isinstance(value, list | tuple) and all(type(each) is int for each in value)
    return tuple(value) if is_ids else None


@dataclass(frozen=True, kw_only=True)
class GeneratedBatch:
    """The result of one call of `generate` within a step."""

    policy: str
    name: str | None  # As the dataflow gave it.
    batch: Batch
    sampling_metrics: Mapping[str, float]


class GenerateCalls:
    """A job's calls of `generate`: it numbers their prompts, and keeps a step's batches for the loop to log.

    Prompts are numbered anew in each phase of the run: before the loop, in step 1, after step 1, and so on. Seeds and
    group ids follow from that alone, so a resume repeats them with no saved state, whatever ran before its loop.
    """

    def __init__(self) -> None:
        self.interruptible: Callable[[], AbstractContextManager[None]] = nullcontext  # The loop's, around each call.
        self.temperature: float | None = None  # That of the schedule, once a step has begun.
        self._phase = 0
        self._num_draws = Counter[str]()  # By policy, so that one policy's calls do not change another's seeds.
        self._batches: list[GeneratedBatch] | None = None

    def open_step(self, step: int, temperature: float) -> None:
        """Begin a step's numbering, and keep its batches."""
        self._enter(2 * step - 1)
        self.temperature, self._batches = temperature, []

    def close_step(self) -> list[GeneratedBatch]:
        """Return the step's batches. What is generated until the next step is not logged."""
        batches, self._batches = self._batches or [], None
        self._enter(self._phase + 1)
        return batches

    def _enter(self, phase: int) -> None:
        self._phase, self._num_draws = phase, Counter()

    def draw(
        self, policy: str, prompts: Sequence[Prompt], prefixes: Sequence[tuple[int, ...]], is_scored: Sequence[bool]
    ) -> list[Draw]:
        """Give each prompt its seed, and a group id that no other batch of the run has."""
        first_group = _FIRST_GROUP + self._phase * _GROUPS_PER_PHASE + self._num_draws.total()
        first = self._num_draws[policy]
        self._num_draws[policy] += len(prompts)
        return [
            Draw(
                prompt=prompt,
                number=first_group + index,
                seed_key=(policy, "generate", self._phase, first + index),
                prefix=prefixes[index],
                is_scored=is_scored[index],
            )
            for index, prompt in enumerate(prompts)
        ]

    def add(self, generated: GeneratedBatch) -> None:
        """Keep a batch for the step's log, if a step is open."""
        if self._batches is not None:
            self._batches.append(generated)
