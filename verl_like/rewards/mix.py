"""Which reward components score a row, and their weighted sum."""

from collections.abc import Collection, Mapping

from verl_like.config.files.documents import read_document
from verl_like.config.secrets import sanitize_text
from verl_like.config.sections.rewards import REWARD_STYLES, RewardConfig
from verl_like.data.rows import Row
from verl_like.errors import ConfigError
from verl_like.rewards.function import RewardFunction, Score
from verl_like.rewards.rubric import Rubric


class RewardMix:
    """The run's reward components: the reward function (`rule`), the reward model (`model`) and the `judge`."""

    def __init__(self, config: RewardConfig) -> None:
        self._config = config
        self.function = RewardFunction(config.custom_reward_function)
        self.rubric = read_document(config.judge.rubric, "reward.judge.rubric", Rubric) if config.judge.rubric else None
        self._models: list[str] = []  # The model-based components that are configured.
        if config.reward_model.enable:
            self._models.append("model")
        if self.rubric:
            self._models.append("judge")
        self._unused = set(self._models)

    def select_components(self, row: Row, has_environment: bool = False) -> Collection[str]:
        """Select the components that score a row. Raises ValueError if its style asks for one that is not set up."""
        if not (
            self._config.required or self.function.config.path or self._models or self.function.has_built_in_scorer(row)
        ):
            return ()
        components = self._select_by_style(row, has_environment)
        return (
            components
            if self._config.required or not self.function.lacks_ground_truth(row)
            else set(components) - {"rule"}
        )

    def _select_by_style(self, row: Row, has_environment: bool) -> Collection[str]:
        """Select the components that reward.style or the row's style names, or else all that apply."""
        if not (style := self._config.style or row.style):
            uses_rule = (
                self.function.config.path
                or self.function.has_built_in_scorer(row)
                or not (self._models or has_environment)
            )
            return ("rule", *self._models) if uses_rule else tuple(self._models)
        if style == "rule":
            return ("rule",)
        # Datasets have styles such as rule-lighteval/MATH_v2.
        components = {name if name in REWARD_STYLES else "rule" for name in style.lower().replace(" ", "").split("+")}
        if "model" in components and "model" not in self._models:  # A judge is a model, and a function may call one.
            substitute = "judge" if self._models or not self.function.config.path else "rule"
            components = (components - {"model"}) | {substitute}
        if "judge" in components and not self.rubric:
            raise ValueError(
                f"its reward_model.style is {style}. Set reward.reward_model.enable or reward.judge.rubric, or "
                "replace the style with reward.style=rule."
            )
        return components

    def check(self, row: Row, has_environment: bool) -> Collection[str]:
        """Refuse a row that cannot be scored, and note which components it uses. Returns the columns that it needs."""
        components = self.select_components(row, has_environment)
        self._unused.difference_update(components)
        return self.function.check(row) if "rule" in components else ()

    def check_all_are_used(self) -> None:
        """Refuse a reward model or a judge that none of the checked rows uses."""
        for name in self._unused:
            raise ConfigError(
                f"The reward {name} is set up, but no row's reward_model.style asks for it. Set reward.style={name} to "
                f"score every row with it, or reward.style=rule+{name} to add it to the rule."
            )

    def combine(self, scores: Mapping[str, Score]) -> Score:
        """Compute the weighted sum of a sample's scores, by component. If any has failed, so has the sum.

        The accuracy, `acc`, stays that of the rule, where there is one.
        """
        if not scores:
            return Score(is_absent=True)
        weights = vars(self._config.weights)
        if not weights["tools"]:  # By default the tools' reward is only reported, so its failure does not count.
            scores = {name: score for name, score in scores.items() if not (name == "tools" and score.failure)}
        if failure := next((score.failure for score in scores.values() if score.failure), None):
            return Score(failure=sanitize_text(failure))
        info = {name: value for score in scores.values() for name, value in score.info.items()}
        if list(scores) != ["rule"]:
            info |= {name: score.value for name, score in scores.items()}
        if "rule" in scores and (len(scores) > 1 or weights["rule"] != 1):
            info.setdefault("acc", scores["rule"].value)
        return Score.from_value(sum(weights[name] * score.value for name, score in scores.items()), info)
