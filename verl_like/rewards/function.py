"""The reward function of a run: what it is called with, and what its result means."""

import asyncio
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from verl_like.chat.images import Picture
from verl_like.chat.template import Messages
from verl_like.config.schema import CustomRewardConfig
from verl_like.data.rows import UNKNOWN_SOURCE, Row
from verl_like.errors import ConfigError, UserError, blame_user_code, cause_of
from verl_like.plugins import load_callable
from verl_like.rewards.scorers import compute_score, scorer_for
from verl_like.rpc.multiplexer import ending_forks
from verl_like.tracking.metrics import plain

_OFFERED = ("data_source", "solution_str", "ground_truth", "extra_info")
_ON_REQUEST = ("messages", "images")  # Only for a function that names them.
_KEY = "reward.custom_reward_function"
_LARGEST = 3.4e38  # That float32 holds.


@dataclass(frozen=True)
class Score:
    value: float = 0.0
    info: dict[str, Any] = field(default_factory=dict)  # The other keys of a dict result.
    failure: str | None = None
    is_absent: bool = False  # Nothing scores its row, and nothing needs to.

    @classmethod
    def of(cls, value: Any, info: dict[str, Any] | None = None) -> "Score":
        if not isinstance(value, int | float) or not abs(value) <= _LARGEST:
            return cls(failure=f"the score is not a finite number: {'None or NaN' if value is None else value!r:.60}")
        return cls(float(value), info or {})


class RewardFunction:
    def __init__(self, config: CustomRewardConfig) -> None:
        self.config = config
        self._function = load_callable(f"{config.path}:{config.name}", f"{_KEY}.path") if config.path else compute_score
        self.is_built_in = self._function is compute_score
        self.is_async = any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))
        parameters = inspect.signature(self._function).parameters.values()
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        named = {p.name: p.default is p.empty for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        self._accepted = [name for name in _OFFERED if takes_any or name in named]
        self._accepted += [name for name in _ON_REQUEST if name in named]
        self._required = {name for name, is_required in named.items() if is_required}
        if unknown := self._required - {*_OFFERED, *_ON_REQUEST, *config.reward_kwargs}:
            raise ConfigError(
                f"{config.name} in {config.path} needs {', '.join(sorted(unknown))}, but it is called by keyword with "
                f"{', '.join(_OFFERED + _ON_REQUEST)}. Rename the argument, or give it in {_KEY}.reward_kwargs."
            )
        if not takes_any and (unwanted := set(config.reward_kwargs) - set(named)):
            raise ConfigError(
                f"{_KEY}.reward_kwargs has {', '.join(sorted(unwanted))}, which {config.name} does not take."
            )

    def knows(self, row: Row) -> bool:
        """Whether a built-in scorer could score it."""
        try:
            scorer_for(row.data_source)
        except UserError:
            return False
        return row.ground_truth is not None

    def lacks_truth(self, row: Row) -> bool:
        return row.ground_truth is None and "ground_truth" in self._required

    def check(self, row: Row) -> set[str]:
        """Refuse a row that the built-in scorer could not score. Returns the arguments that have no default."""
        if not self.config.path and row.ground_truth is not None and row.data_source != UNKNOWN_SOURCE:
            scorer_for(row.data_source)("", row.ground_truth)
        return self._required

    def arguments(self, row: Row, text: str, messages: Messages | None = None) -> dict[str, Any]:
        messages = messages or [*row.messages, {"role": "assistant", "content": text}]
        values = row.data_source, text, row.ground_truth, dict(row.extra_info)
        offered = dict(zip(_OFFERED, values, strict=True))
        offered["messages"] = [{name: value for name, value in each.items() if name != "images"} for each in messages]
        offered["images"] = [picture for each in messages for picture in each.get("images", ())]
        return {name: offered[name] for name in self._accepted} | self.config.reward_kwargs

    def __call__(self, arguments: Mapping[str, Any]) -> Score:
        try:
            with ending_forks():
                result = self._function(**_opened(arguments))
                result = asyncio.run(result) if inspect.iscoroutine(result) else result
        except (Exception, SystemExit) as error:
            return Score(failure=blame_user_code(error) or cause_of(error))
        return self._read(plain(result))

    async def call_async(self, arguments: Mapping[str, Any]) -> Score:
        try:
            with ending_forks():
                result = await self._function(**_opened(arguments))
        except (Exception, SystemExit) as error:
            return Score(failure=blame_user_code(error) or cause_of(error))
        return self._read(plain(result))

    def _read(self, result: Any) -> Score:
        if not isinstance(result, dict):
            result = {"score": result}
        if "score" not in result:
            raise UserError(
                f"{self.config.name} in {self.config.path} returned a dict with no score key: {list(result)}."
            )
        return Score.of(result.pop("score"), result)


def _opened(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """Images are decoded where the function runs."""
    if not isinstance(images := arguments.get("images"), list):
        return arguments
    return {**arguments, "images": [each.open() if isinstance(each, Picture) else each for each in images]}
