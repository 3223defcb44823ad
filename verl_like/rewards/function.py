"""Reward functions: what both kinds share, and verl's kind, which scores one sample at a time."""

import asyncio
import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Generic, TypeVar

from verl_like.chat.images import ImageRef
from verl_like.chat.messages import Messages
from verl_like.data.columns import read_columns
from verl_like.data.formats.values import is_nan
from verl_like.data.reasoning_gym import SOURCE_PREFIX, get_entry
from verl_like.data.rows import UNKNOWN_SOURCE, Row
from verl_like.errors import ConfigError, UserError, describe_error, describe_user_code_error
from verl_like.rewards.callables import Parameters, describe_definition, is_async
from verl_like.rewards.code.scorer import CODE_SOURCES, CodeScorer
from verl_like.rewards.score import Score
from verl_like.rewards.scorers import compute_score
from verl_like.rpc.multiplexer import exit_if_forked
from verl_like.tracking.metrics import to_jsonable

Reward = Callable[..., Any] | str | Sequence[Callable[..., Any] | str]
"""A reward function of verl's kind or of TRL's, or a list of them. For a whole run, a string is a reward model."""

STANDARD_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
OPTIONAL_ARGUMENTS = ("messages", "images")  # Passed only to a function that names them.
CONFIG_KEY = "reward.custom_reward_function"
_ANSWER_COLUMNS = ("ground_truth", "answer", "solution")
_MAX_CACHED_TRUTHS = 8192

Inputs = TypeVar("Inputs")


class RewardFunction(ABC, Generic[Inputs]):
    """A callable that gives rewards, with the name under which it is logged.

    `kwargs` are passed at every call. `index` is its place among the functions that the config names, by which a reward
    process finds it. An object that a program gave has none, and runs in the driver.
    """

    def __init__(
        self, function: Callable[..., Any], name: str, kwargs: Mapping[str, Any], index: int | None = None
    ) -> None:
        self.function, self.name, self.kwargs, self.index = function, name, kwargs, index
        self.parameters = Parameters.of(function)
        self.required = self.parameters.required.difference(kwargs)
        self.is_async = is_async(function)

    def __call__(self, inputs: Inputs) -> list[Score] | Awaitable[list[Score]]:
        """Call the function on this thread. An exception of the function's becomes a failed score for each sample.

        If the function returns an awaitable, so does this.
        """
        try:
            arguments, parse = self._prepare(inputs)
            with exit_if_forked():
                result = self.function(**arguments)
                result = list(result) if inspect.isgenerator(result) else result
        except (Exception, SystemExit) as error:
            return self.fail(inputs, self._explain(error, inputs))
        return self._await_result(result, parse, inputs) if inspect.isawaitable(result) else parse(result)

    async def _await_result(
        self, pending: Awaitable[Any], parse: Callable[[Any], list[Score]], inputs: Inputs
    ) -> list[Score]:
        try:
            with exit_if_forked():
                result = await pending
        except (Exception, SystemExit) as error:
            return self.fail(inputs, self._explain(error, inputs))
        return parse(result)

    def call_and_wait(self, inputs: Inputs) -> list[Score]:
        """Call the function on a thread that runs no event loop."""
        scores = self(inputs)
        return asyncio.run(scores) if inspect.iscoroutine(scores) else scores  # type: ignore[return-value]

    def fail(self, inputs: Inputs, reason: str) -> list[Score]:
        """Build a failed score for each sample of a call."""
        return [Score(failure=reason)] * self.count_samples(inputs)

    def describe_mistake(self, problem: str) -> str:
        """Begin a message with the line that defines the function, and with its name."""
        return f"{describe_definition(self.function)}The reward function {self.name} {problem}"

    @abstractmethod
    def count_samples(self, inputs: Inputs) -> int:
        """Count the samples that a call scores."""

    @abstractmethod
    def _prepare(self, inputs: Inputs) -> tuple[Mapping[str, Any], Callable[[Any], list[Score]]]:
        """Return a call's keyword arguments, and the function that reads its result."""

    def _explain(self, error: BaseException, inputs: Inputs) -> str:
        return describe_user_code_error(error) or describe_error(error)


class SampleFunction(RewardFunction[Mapping[str, Any]]):
    """A function of verl's kind, or the built-in `compute_score`. Its signature is checked when it is loaded."""

    def __init__(
        self, function: Callable[..., Any], name: str, kwargs: Mapping[str, Any], index: int | None = None
    ) -> None:
        super().__init__(function, name, kwargs, index)
        self.is_built_in = function is compute_score
        self._accepted = [name for name in STANDARD_ARGUMENTS if self.parameters.accepts(name)]
        self._accepted += [name for name in OPTIONAL_ARGUMENTS if name in self.parameters.named]
        if unknown := self.required.difference(STANDARD_ARGUMENTS, OPTIONAL_ARGUMENTS):
            remedy = "bind it with functools.partial" if index is None else f"give it in {CONFIG_KEY}.reward_kwargs"
            raise ConfigError(
                self.describe_mistake(
                    f"needs {', '.join(sorted(unknown))}, but it is called by keyword with "
                    f"{', '.join(STANDARD_ARGUMENTS + OPTIONAL_ARGUMENTS)}. Rename the argument, or {remedy}. "
                    "A function that names completions or completion_ids gets whole groups and the data's columns."
                )
            )

    def lacks_ground_truth(self, row: Row) -> bool:
        """Tell whether the function requires a ground truth that the row does not have."""
        return "ground_truth" in self.required and self._get_ground_truth(row) is None

    def list_missing_fields(self, row: Row) -> set[str]:
        """Name those of `ground_truth` and `data_source` without which the function cannot score the row."""
        missing = {"ground_truth"} if self.lacks_ground_truth(row) else set()
        is_configured = self.index is not None or self.is_built_in
        if is_configured and "data_source" in self.required and row.data_source == UNKNOWN_SOURCE:
            missing.add("data_source")
        return missing

    def _get_ground_truth(self, row: Row) -> Any:
        """A program's own function needs no data.answer_key for a column with a usual name."""
        return find_ground_truth(row) if self.index is None and "ground_truth" in self._accepted else row.ground_truth

    def check(self, row: Row, code: CodeScorer) -> None:
        """Refuse a row that the built-in scorer could not score. `code` has the run's sandbox."""
        if not self.is_built_in:
            return
        if row.data_source.startswith(SOURCE_PREFIX):
            get_entry(row.extra_info)
        elif row.ground_truth is None or row.data_source == UNKNOWN_SOURCE:
            return
        elif row.data_source in CODE_SOURCES:
            code.check(row.data_source, row.ground_truth)
        else:
            check = _check_text_truth if isinstance(row.ground_truth, str) else _check_truth
            check(row.data_source, row.ground_truth)

    def build_arguments(self, row: Row, response: str, messages: Messages | None = None) -> dict[str, Any]:
        """Build the keyword arguments that the function accepts. `messages` is the whole conversation."""
        messages = messages or [*row.messages, {"role": "assistant", "content": response}]
        available = {
            "data_source": row.data_source,
            "solution_str": response,
            "ground_truth": self._get_ground_truth(row),
            "extra_info": dict(row.extra_info),
        }
        if "messages" in self._accepted:
            available["messages"] = [
                {key: value for key, value in each.items() if key != "images"} for each in messages
            ]
        if "images" in self._accepted:
            available["images"] = [image for message in messages for image in message.get("images", ())]
        return {name: available[name] for name in self._accepted}

    def count_samples(self, inputs: Mapping[str, Any]) -> int:
        return 1

    def _prepare(self, inputs: Mapping[str, Any]) -> tuple[Mapping[str, Any], Callable[[Any], list[Score]]]:
        arguments = dict(inputs)
        if "images" in arguments:  # They are decoded in the process where the function runs.
            arguments["images"] = [each.open() if isinstance(each, ImageRef) else each for each in inputs["images"]]
        return {**arguments, **self.kwargs}, self._parse_result

    def _parse_result(self, result: Any) -> list[Score]:
        if callable(result):
            raise UserError(
                self.describe_mistake(
                    "returned a function, and not a score. If it builds the reward function, pass its result, or for "
                    f"{CONFIG_KEY}.name annotate it with -> Callable."
                )
            )
        result = to_jsonable(result)
        if not isinstance(result, dict):
            result = {"score": result}
        if "score" not in result:
            raise UserError(self.describe_mistake(f"returned a dict with no score key: {list(result)}."))
        return [Score.from_value(result.pop("score"), result)]


def find_ground_truth(row: Row) -> Any:
    """Return a row's ground truth, or else the value of a column that usually holds one."""
    if row.ground_truth is not None:
        return row.ground_truth
    values = map(read_columns(row.columns).get, _ANSWER_COLUMNS)
    return next((value for value in values if value is not None and not is_nan(value)), None)


def _check_truth(data_source: str, ground_truth: Any) -> None:
    """Raise what the built-in scorer would raise for this ground truth."""
    compute_score(data_source, "", ground_truth)


_check_text_truth = lru_cache(_MAX_CACHED_TRUTHS)(_check_truth)  # A million rows may share a thousand answers.
