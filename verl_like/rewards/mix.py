"""Which reward components score a row, and their weighted sum."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from verl_like.config.files.documents import read_document
from verl_like.config.secrets import sanitize_text
from verl_like.config.sections.rewards import REWARD_STYLES, RewardConfig
from verl_like.data.rows import UNKNOWN_SOURCE, Row
from verl_like.errors import ConfigError, UserError
from verl_like.rewards.callables import compute_digest
from verl_like.rewards.code.scorer import CodeScorer
from verl_like.rewards.function import Reward, SampleFunction
from verl_like.rewards.function_set import FunctionSet
from verl_like.rewards.group_function import get_row_fields
from verl_like.rewards.rubric import Rubric
from verl_like.rewards.score import Score
from verl_like.rewards.scorers import get_scorer

_PROGRAM_WEIGHTS = {"program": 1.0, "turns": 1.0}  # A program scales its own rewards.


class RewardMix:
    """The run's reward components: the reward functions (`rule`), the reward model (`model`) and the `judge`.

    `reward` holds a program's own functions, which take the place of reward.custom_reward_function.
    """

    def __init__(self, config: RewardConfig, reward: Reward | None = None) -> None:
        self.config = config
        self.code = CodeScorer(config)
        self.digest: int | None = None  # Of the program's functions, by which a resume tells that they have changed.
        if reward is None:
            self.rule = FunctionSet.from_config(config.custom_reward_function, config.weights.functions)
        else:
            self.rule = FunctionSet.from_objects(reward, config.weights.functions)
            self.digest = compute_digest(tuple(each.function for each in self.rule.functions))
        self.rubric = read_document(config.judge.rubric, "reward.judge.rubric", Rubric) if config.judge.rubric else None
        self.column_names: tuple[str, ...] = ()  # Of the data, once it is read, if a function is of TRL's kind.
        self._seen_columns: dict[str, None] = {}
        self._seen_fields: set[str] = set()
        self._is_custom = reward is not None or bool(config.custom_reward_function.path)
        self._per_sample, self._per_group = self.rule.per_sample, self.rule.per_group
        self.reads_columns = reward is not None or bool(self._per_group)
        self._models: list[str] = []  # The model-based components that are configured.
        if config.reward_model.enable:
            self._models.append("model")
        if self.rubric:
            self._models.append("judge")
        self._unused = set(self._models)

    def select_components(self, row: Row, agent_can_score: bool = False) -> Collection[str]:
        """Select the components that score a row. Raises ValueError if its style asks for one that is not set up."""
        if not (self.config.required or self._is_custom or self._models or _has_built_in_scorer(row)):
            return ()
        components = self._select_by_style(row, agent_can_score)
        if agent_can_score and not (self._is_custom or _has_built_in_scorer(row)):  # Whatever the row's style says.
            return set(components) - {"rule"}
        has_function = self.config.required or self._per_group or self.select_sample_functions(row)
        return components if has_function else set(components) - {"rule"}

    @property
    def is_built_in(self) -> bool:
        """Whether only the built-in scorers are set up."""
        return not (self._is_custom or self._models)

    def select_sample_functions(self, row: Row) -> list[SampleFunction]:
        """Select the functions of verl's kind for a row. If no reward is required, it need not have a ground truth."""
        return [each for each in self._per_sample if self.config.required or not each.lacks_ground_truth(row)]

    def _select_by_style(self, row: Row, agent_can_score: bool) -> Collection[str]:
        """Select the components that reward.style or the row's style names, or else all that apply."""
        if not (style := self.config.style or row.style):
            uses_rule = self._is_custom or _has_built_in_scorer(row) or not (self._models or agent_can_score)
            return ("rule", *self._models) if uses_rule else tuple(self._models)
        if style == "rule":
            return ("rule",)
        # Datasets have styles such as rule-lighteval/MATH_v2.
        components = {name if name in REWARD_STYLES else "rule" for name in style.lower().replace(" ", "").split("+")}
        if "model" in components and "model" not in self._models:  # A judge is a model, and a function may call one.
            substitute = "judge" if self._models or not self._is_custom else "rule"
            components = (components - {"model"}) | {substitute}
        if "judge" in components and not self.rubric:
            raise ValueError(
                f"its reward_model.style is {style}. Set reward.reward_model.enable or reward.judge.rubric, or "
                "replace the style with reward.style=rule."
            )
        return components

    def check(self, row: Row, agent_can_score: bool) -> Collection[str]:
        """Refuse a row that cannot be scored, and note which components it uses. Returns the fields that it lacks."""
        components = self.select_components(row, agent_can_score)
        self._unused.difference_update(components)
        if "rule" not in components:
            return ()
        if self._per_group:
            self._seen_columns |= dict.fromkeys(row.columns)
            self._seen_fields.update(get_row_fields(row))
        if not self._is_custom:
            self._per_sample[0].check(row, self.code)
        if row.ground_truth is not None and row.data_source != UNKNOWN_SOURCE:
            return ()
        return {name for function in self.select_sample_functions(row) for name in function.list_missing_fields(row)}

    def check_all_are_used(self) -> None:
        """Once every row has been checked, refuse a component that none uses, and a function whose column none has."""
        for name in self._unused:
            raise ConfigError(
                f"The reward {name} is set up, but no row's reward_model.style asks for it. Set reward.style={name} to "
                f"score every row with it, or reward.style=rule+{name} to add it to the rule."
            )
        self.column_names = tuple(self._seen_columns)
        if self.column_names:
            for function in self._per_group:
                function.check_columns(self.column_names, self._seen_fields)

    def combine(self, scores: Mapping[str, Score]) -> Score:
        """Compute the weighted sum of a sample's scores, by component. If any has failed, so has the sum.

        The accuracy, `acc`, stays that of the rule or of a program, where there is one.
        """
        rule = scores.get("rule")
        if rule and len(scores) == 1 and self.config.weights.rule == 1 and not (rule.failure or rule.is_absent):
            return rule
        weights = vars(self.config.weights) | _PROGRAM_WEIGHTS
        if not weights["tools"]:  # By default the tools' reward is only reported, so its failure does not count.
            scores = {name: score for name, score in scores.items() if not (name == "tools" and score.failure)}
        if failure := next((score.failure for score in scores.values() if score.failure), None):
            return Score(failure=sanitize_text(failure))
        info = {name: value for score in scores.values() for name, value in score.info.items()}
        metrics = rule.metrics if rule else {}
        values = {name: score.value for name, score in scores.items() if not score.is_absent}
        if list(values) != ["rule"]:
            info = {f"rule/{key}" if key in values else key: value for key, value in info.items()} | values
        only_reported = len(values) < len(scores) and not any(weights[name] for name in values)
        if not values or only_reported:
            return Score(info=info, is_absent=True, metrics=metrics)
        for name in values.keys() & {"rule", "program"}:
            if len(values) > 1 or weights[name] != 1:
                info.setdefault("acc", values[name])
        total = Score.from_value(sum(weights[name] * value for name, value in values.items()), info)
        return replace(total, metrics=metrics) if metrics else total


def _has_built_in_scorer(row: Row) -> bool:
    """Tell whether the row has a ground truth and a `data_source` with a built-in scorer."""
    try:
        get_scorer(row.data_source)
    except UserError:
        return False
    return row.ground_truth is not None
