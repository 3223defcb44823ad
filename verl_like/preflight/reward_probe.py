"""What `verl-like check` says of the reward functions: their scores for a right answer and for a wrong one."""

import json
import math
from itertools import cycle, islice
from typing import Any

from verl_like.data.rows import Row
from verl_like.errors import UserError
from verl_like.rewards.answers.truths import read_answers
from verl_like.rewards.code.scorer import CODE_SOURCES
from verl_like.rewards.function import find_ground_truth
from verl_like.rewards.group_function import Completion, TrainerState
from verl_like.rewards.json_answers import format_json_truth
from verl_like.rewards.pool import RewardPool
from verl_like.rewards.score import Score
from verl_like.sampling.inputs import Inputs
from verl_like.tracking.console import sanitize_line

# A response with a final answer in each form that the built-in scorers, and most others, look for.
_RESPONSE_TEMPLATE = "Answer: {0}\n\\boxed{{{0}}}\n<answer>{0}</answer>\n#### {0}"
_WRONG_ANSWER = "-987654321"


class RewardProbe:
    """Tries a run's reward functions on responses that it writes itself."""

    def __init__(self, inputs: Inputs, pool: RewardPool, group_size: int) -> None:
        self._inputs, self._mix, self._pool, self._group_size = inputs, inputs.rewards, pool, max(group_size, 1)

    async def report(self, row: Row) -> list[str]:
        """Score a row's ground truth, both formatted and bare, and a wrong answer. Return the report's lines."""
        if self._mix.is_built_in and row.data_source in CODE_SOURCES:
            return [await self._report_code(row)]
        truth = find_ground_truth(row) if self._mix.rule.per_group else row.ground_truth
        as_json = format_json_truth(truth, row.data_source)
        responses = _write_json_responses(as_json) if as_json else _write_responses(truth)
        by_function = await self._score(row, responses)
        *correct, wrong = scores = [self._mix.rule.sum_scores(each) for each in by_function]
        failures = [score.failure for score in scores if score.failure]
        if len(failures) == len(scores):
            raise UserError(
                f"{wrong.failure}\nThe reward function failed on every response that was tried, for {row.location}."
            )
        source = sanitize_line(row.data_source)
        is_compared = truth is not None or not self._mix.rule.per_group
        best = max((score.value for score in correct if not (score.failure or score.is_absent)), default=math.nan)
        if is_compared and not all(score.is_absent for score in scores):
            lines = [
                f"Reward, {source}: {best:g} for its ground truth ({sanitize_line(as_json or str(truth))}), "
                f"{wrong.value:g} for a wrong answer"
            ]
        else:
            lines = [f"Reward, {source}: {_format(wrong)} for a trial response"]
        if len(self._mix.rule.functions) > 1:
            shown = (by_function[0], by_function[-1]) if is_compared else by_function[-1:]
            lines += [f"  {name}: {', '.join(_format(each[name]) for each in shown)}" for name in by_function[0]]
        if failures:
            lines.append(f"Warning: it failed on one response: {sanitize_line(failures[0])}")
        elif is_compared and best <= wrong.value:
            lines.append(
                "Warning: the ground truth scored no higher. That is a bug, unless it expects another form of answer."
            )
        return lines

    async def _report_code(self, row: Row) -> str:
        """Tests are no answer, so a program that solves nothing is run instead. That tries the sandbox."""
        [scores] = await self._score(row, ["pass"])
        if (score := self._mix.rule.sum_scores(scores)).failure:
            raise UserError(f"{score.failure}\nThe tests of {row.location} could not be run.")
        return f"Reward, {sanitize_line(row.data_source)}: {score.value:g} for an empty program, run in the sandbox"

    async def _score(self, row: Row, responses: list[str]) -> list[dict[str, Score]]:
        """Return each response's scores, by function. TRL's kind gets groups of the run's size, filled by repeats."""
        scores: list[dict[str, Score]] = [{} for _ in responses]
        for function in self._mix.select_sample_functions(row):
            for each, response in zip(scores, responses, strict=True):
                [each[function.name]] = await self._pool.score(function, function.build_arguments(row, response))
        size, state = self._group_size, TrainerState(max_steps=max(self._inputs.total_steps, 1))
        for group_function in self._mix.rule.per_group:
            for start in range(0, len(responses), size):
                group = [self._complete(row, text) for text in islice(cycle(responses), start, start + size)]
                inputs = group_function.build_inputs(row, group, self._mix.column_names, state)
                for each, score in zip(scores[start:], await self._pool.score(group_function, inputs), strict=False):
                    each[group_function.name] = score
        return scores

    def _complete(self, row: Row, text: str) -> Completion:
        content = text if isinstance(row.prompt, str) else [{"role": "assistant", "content": text}]
        return Completion(content=content, token_ids=self._inputs.tokenizer.encode(text, add_special_tokens=False))


def _write_responses(truth: Any) -> list[str]:
    """Write right responses in two forms, and then a wrong one."""
    try:
        answer = read_answers(truth)[0]
    except ValueError:  # Only the user's own function knows how to read it.
        answer = truth
    return [_RESPONSE_TEMPLATE.format(answer), str(truth), _RESPONSE_TEMPLATE.format(_WRONG_ANSWER)]


def _write_json_responses(truth: str) -> list[str]:
    """Write the JSON bare, in a code block and marked as an answer, and then with every field wrong."""
    value = json.loads(truth)
    wrong = dict.fromkeys(value or ["answer"], _WRONG_ANSWER) if isinstance(value, dict) else [_WRONG_ANSWER]
    return [truth, f"```json\n{truth}\n```", _RESPONSE_TEMPLATE.format(truth), json.dumps(wrong)]


def _format(score: Score) -> str:
    return "a failure" if score.failure else "no score" if score.is_absent else f"{score.value:g}"
