"""The run's reward function: the arguments that it is called with, and how its result becomes a `Score`."""

import asyncio
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from verl_like.chat.images import ImageRef
from verl_like.chat.messages import Messages
from verl_like.config.sections.rewards import CustomRewardConfig
from verl_like.data.rows import UNKNOWN_SOURCE, Row
from verl_like.errors import ConfigError, UserError, describe_error, describe_user_code_error
from verl_like.plugins import load_callable
from verl_like.rewards.scorers import compute_score, get_scorer
from verl_like.rpc.multiplexer import exit_if_forked
from verl_like.tracking.metrics import to_jsonable

_STANDARD_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_OPTIONAL_ARGUMENTS = ("messages", "images")  # Passed only to a function that names them.
_KEY = "reward.custom_reward_function"
_MAX_FLOAT32 = 3.4e38
_MAX_CACHED_TRUTHS = 8192


@dataclass(frozen=True)
class Score:
    """The reward of one sample, or the reason why it has none."""

    value: float = 0.0
    info: dict[str, Any] = field(default_factory=dict)  # The other keys of a dict result.
    failure: str | None = None  # Why scoring failed. The value then means nothing.
    is_absent: bool = False  # No reward applies to the row, and none is required.

    @classmethod
    def from_value(cls, value: Any, info: dict[str, Any] | None = None) -> "Score":
        """Build a score from a value, or a failure if the value is not a finite number."""
        if not isinstance(value, int | float) or not abs(value) <= _MAX_FLOAT32:
            return cls(failure=f"the score is not a finite number: {'None or NaN' if value is None else value!r:.60}")
        return cls(float(value), info or {})


class RewardFunction:
    """The user's reward function, or the built-in `compute_score`. Its signature is checked when it is loaded."""

    def __init__(self, config: CustomRewardConfig) -> None:
        self.config = config
        self._function = load_callable(f"{config.path}:{config.name}", f"{_KEY}.path") if config.path else compute_score
        self.is_built_in = self._function is compute_score
        self.is_async = any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))

        parameters = inspect.signature(self._function).parameters.values()
        takes_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        self._accepted = [name for name in _STANDARD_ARGUMENTS if takes_kwargs or name in named]
        self._accepted += [name for name in _OPTIONAL_ARGUMENTS if name in named]
        self._required = {name for name, parameter in named.items() if parameter.default is parameter.empty}
        if unknown := self._required - {*_STANDARD_ARGUMENTS, *_OPTIONAL_ARGUMENTS, *config.reward_kwargs}:
            raise ConfigError(
                f"{config.name} in {config.path} needs {', '.join(sorted(unknown))}, but it is called by keyword with "
                f"{', '.join(_STANDARD_ARGUMENTS + _OPTIONAL_ARGUMENTS)}. "
                f"Rename the argument, or give it in {_KEY}.reward_kwargs."
            )
        if not takes_kwargs and (unwanted := set(config.reward_kwargs) - set(named)):
            raise ConfigError(
                f"{_KEY}.reward_kwargs has {', '.join(sorted(unwanted))}, which {config.name} does not take."
            )

    def has_built_in_scorer(self, row: Row) -> bool:
        """Tell whether the row has a ground truth and a `data_source` with a built-in scorer."""
        try:
            get_scorer(row.data_source)
        except UserError:
            return False
        return row.ground_truth is not None

    def lacks_ground_truth(self, row: Row) -> bool:
        """Tell whether the function requires a ground truth that the row does not have."""
        return row.ground_truth is None and "ground_truth" in self._required

    def check(self, row: Row) -> set[str]:
        """Refuse a row that the built-in scorer could not score. Returns the function's required arguments."""
        if not self.config.path and row.ground_truth is not None and row.data_source != UNKNOWN_SOURCE:
            check = _check_text_truth if isinstance(row.ground_truth, str) else _check_truth
            check(row.data_source, row.ground_truth)
        return self._required

    def build_arguments(self, row: Row, response: str, messages: Messages | None = None) -> dict[str, Any]:
        """Build the keyword arguments that the function accepts. `messages` is the whole conversation."""
        messages = messages or [*row.messages, {"role": "assistant", "content": response}]
        available = {
            "data_source": row.data_source,
            "solution_str": response,
            "ground_truth": row.ground_truth,
            "extra_info": dict(row.extra_info),
            "messages": [{key: value for key, value in message.items() if key != "images"} for message in messages],
            "images": [image for message in messages for image in message.get("images", ())],
        }
        return {name: available[name] for name in self._accepted} | self.config.reward_kwargs

    def __call__(self, arguments: Mapping[str, Any]) -> Score:
        """Call the function on this thread. An exception of the function's becomes a failed score."""
        try:
            with exit_if_forked():
                result = self._function(**_decode_images(arguments))
                result = asyncio.run(result) if inspect.iscoroutine(result) else result
        except (Exception, SystemExit) as error:
            return Score(failure=describe_user_code_error(error) or describe_error(error))
        return self._parse_result(to_jsonable(result))

    async def call_async(self, arguments: Mapping[str, Any]) -> Score:
        """Await an async function. An exception of the function's becomes a failed score."""
        try:
            with exit_if_forked():
                result = await self._function(**_decode_images(arguments))
        except (Exception, SystemExit) as error:
            return Score(failure=describe_user_code_error(error) or describe_error(error))
        return self._parse_result(to_jsonable(result))

    def _parse_result(self, result: Any) -> Score:
        if not isinstance(result, dict):
            result = {"score": result}
        if "score" not in result:
            raise UserError(
                f"{self.config.name} in {self.config.path} returned a dict with no score key: {list(result)}."
            )
        return Score.from_value(result.pop("score"), result)


def _check_truth(data_source: str, ground_truth: Any) -> None:
    """Raise what the built-in scorer would raise for this ground truth."""
    compute_score(data_source, "", ground_truth)


_check_text_truth = lru_cache(_MAX_CACHED_TRUTHS)(_check_truth)  # A million rows may share a thousand answers.


def _decode_images(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """Turn image references into PIL images. This happens in the process where the function runs."""
    if not isinstance(images := arguments.get("images"), list):
        return arguments
    return {**arguments, "images": [image.open() if isinstance(image, ImageRef) else image for image in images]}
