"""Which rewards score a row, and how they add up."""

from collections.abc import Collection, Mapping

from verl_like.config.files.documents import read_document
from verl_like.config.schema import RewardConfig
from verl_like.config.secrets import safe_text
from verl_like.config.sections.episodes import REWARD_STYLES
from verl_like.data.rows import Row
from verl_like.errors import ConfigError
from verl_like.rewards.function import RewardFunction, Score
from verl_like.rewards.rubric import Rubric


class RewardMix:
    def __init__(self, config: RewardConfig) -> None:
        self._config, self.function = config, RewardFunction(config.custom_reward_function)
        self.rubric = read_document(config.judge.rubric, "reward.judge.rubric", Rubric) if config.judge.rubric else None
        self._models = tuple(name for name, on in (("model", config.reward_model.enable), ("judge", self.rubric)) if on)
        self._unused = set(self._models)

    def parts(self, row: Row, has_environment: bool = False) -> Collection[str]:
        """Those of `rule`, `model` and `judge` that apply. Raises ValueError if one is asked for and missing."""
        if not (self._config.required or self.function.config.path or self._models or self.function.knows(row)):
            return ()
        parts = self._asked_for(row, has_environment)
        return parts if self._config.required or not self.function.lacks_truth(row) else set(parts) - {"rule"}

    def _asked_for(self, row: Row, has_environment: bool) -> Collection[str]:
        if not (style := self._config.style or row.style):
            is_ruled = self.function.config.path or self.function.knows(row) or not (self._models or has_environment)
            return ("rule", *self._models) if is_ruled else self._models
        if style == "rule":
            return ("rule",)
        # Datasets have styles such as rule-lighteval/MATH_v2.
        parts = {name if name in REWARD_STYLES else "rule" for name in style.lower().replace(" ", "").split("+")}
        if "model" in parts and "model" not in self._models:  # A judge is a model too, and a function may call one.
            parts = parts - {"model"} | {"judge" if self._models or not self.function.config.path else "rule"}
        if "judge" in parts and not self.rubric:
            raise ValueError(
                f"its reward_model.style is {style}. Set reward.reward_model.enable or reward.judge.rubric, or "
                "replace the style with reward.style=rule."
            )
        return parts

    def check(self, row: Row, has_environment: bool) -> Collection[str]:
        """Refuse a row that cannot be scored. Returns the columns that its scoring needs."""
        parts = self.parts(row, has_environment)
        self._unused.difference_update(parts)
        return self.function.check(row) if "rule" in parts else ()

    def check_all_are_used(self) -> None:
        for name in self._unused:
            raise ConfigError(
                f"The reward {name} is set up, but no row's reward_model.style asks for it. Set reward.style={name} to "
                f"score every row with it, or reward.style=rule+{name} to add it to the rule."
            )

    def combine(self, scores: Mapping[str, Score]) -> Score:
        """A sample with a part missing has no score. Accuracy stays the rule's, where there is one."""
        if not scores:
            return Score(is_absent=True)
        weights = vars(self._config.weights)
        # By default the tools' rewards are only reported.
        scores = {name: each for name, each in scores.items() if not each.failure or name != "tools" or weights[name]}
        if failure := next((score.failure for score in scores.values() if score.failure), None):
            return Score(failure=safe_text(failure))
        info = {name: value for score in scores.values() for name, value in score.info.items()}
        if list(scores) != ["rule"]:
            info |= {name: score.value for name, score in scores.items()}
        if "rule" in scores and (len(scores) > 1 or weights["rule"] != 1):
            info.setdefault("acc", scores["rule"].value)
        return Score.of(sum(weights[name] * score.value for name, score in scores.items()), info)
