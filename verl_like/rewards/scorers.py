"""The built-in rule-based scorers, chosen by a row's `data_source`."""

import json
import re
import string
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from verl_like.errors import DataError
from verl_like.rewards.answers.choices import match_choice
from verl_like.rewards.answers.extraction import (
    find_final_answer,
    find_labeled_answer,
    find_marked_answer,
    join_last_boxes,
    last_boxed,
    last_number,
    last_number_after_hashes,
    last_tagged,
)
from verl_like.rewards.answers.latex import normalize, unwrap_text
from verl_like.rewards.answers.numbers import MAX_ANSWER_CHARACTERS
from verl_like.rewards.answers.quantities import parse_amount
from verl_like.rewards.answers.reasoning import strip_control_tokens, strip_reasoning, to_think_tags
from verl_like.rewards.answers.time_limit import is_equivalent
from verl_like.rewards.answers.truths import describe_unmarked_solution, is_numeric, read_answers, read_targets
from verl_like.rewards.code.scorer import CODE_SOURCES, score_code
from verl_like.rewards.json_answers import score_json
from verl_like.rewards.reasoning_gym import score_reasoning_gym

Scorer = Callable[[str, Any], float | dict[str, Any]]
"""Scores a response against a ground truth. It raises ValueError for a ground truth that no response could match."""

_CODE_BLOCK = re.compile(r"(?s)```(?:json)?(.*?)```")
_MAX_ANSWER_WORDS = 25  # A ground truth with more is a solution or an essay.
_MAX_ANSWER_TAGS = 10  # Search-R1 gives a response with more a quarter of its score.
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def compute_score(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> Any:
    """Score a response with the built-in scorer of `data_source`. Returns a number, or a dict with `score`."""
    scorer = get_scorer(data_source)
    if scorer is score_reasoning_gym:
        return score_reasoning_gym(solution_str, ground_truth, extra_info)
    return scorer(solution_str, ground_truth)


def get_scorer(data_source: str) -> Scorer:
    """Look up the built-in scorer of a data source. Raises DataError if there is none."""
    if data_source in SCORERS:
        return SCORERS[data_source]
    for name, scorer in SCORERS.items():
        if name.endswith("*") and data_source.lower().startswith(name[:-1].lower()):
            return scorer
    raise DataError(
        f"there is no built-in scorer for data_source {data_source!r}. The known ones are {', '.join(SCORERS)}. "
        "Use one of them, or set reward.custom_reward_function.path."
    )


def score_final_answer(solution: str, ground_truth: Any) -> float:
    """Score 1 if the one final answer after the reasoning is right, in whichever usual form it has, and 0 otherwise."""
    answers = read_answers(ground_truth)
    if min(len(re.findall(r"(?<![\\\w])[^\W\d]{2,}", answer)) for answer in answers) > _MAX_ANSWER_WORDS:
        raise ValueError(describe_unmarked_solution(answers[0]))
    conclusion = strip_reasoning(solution)
    if conclusion.strip() in answers:  # An answer of several lines or sentences is not cut down to one.
        return 1.0
    is_json = any(map(_canonicalize_json, answers))
    return float(_is_right(find_final_answer(conclusion, is_numeric(answers), is_json), answers))


def score_gsm8k(solution: str, ground_truth: Any) -> float:
    """Score 1 if the number after the last #### is right, and 0 otherwise."""
    return _score_number(last_number_after_hashes(_select_answer_text(solution)), ground_truth)


def score_last_number(solution: str, ground_truth: Any) -> float:
    """Score 1 if the last number is right, and 0 otherwise."""
    return _score_number(last_number(strip_reasoning(solution)), ground_truth)


def score_boxed(solution: str, ground_truth: Any) -> float:
    """Score 1 if the last \\boxed{} is right, alone or with those that it is listed with, and 0 otherwise."""
    answers, text = read_answers(ground_truth), _select_answer_text(solution)
    return float(any(_is_right(boxed, answers) for boxed in {last_boxed(text), join_last_boxes(text)}))


def score_dapo(solution: str, ground_truth: Any) -> dict[str, Any]:
    """Score +1 or -1, as DAPO does, by the last 'Answer:' or the last box."""
    answers = read_answers(ground_truth)
    answer = find_labeled_answer(_select_answer_text(solution), is_numeric(answers))
    is_right = _is_right(answer, answers)
    return {"score": 1.0 if is_right else -1.0, "acc": float(is_right), "pred": answer}


def score_math(solution: str, ground_truth: Any) -> float:
    """Score 1 if the last 'Answer:' or the last box is right, and 0 otherwise."""
    return score_dapo(solution, ground_truth)["acc"]


def score_numina(solution: str, ground_truth: Any) -> float:
    """Score 1 if the final answer is right, in whichever usual form it has, and 0 otherwise."""
    answers = read_answers(ground_truth)
    return float(_is_right(find_final_answer(_select_answer_text(solution), is_numeric(answers)), answers))


def score_exact_match(solution: str, ground_truth: Any) -> float:
    """Score 1 if the last <answer> is one of the targets, but for case, punctuation and articles, as Search-R1 does."""
    targets = set(map(_normalize_words, read_targets(ground_truth)))
    answer = last_tagged(_select_answer_text(solution))
    if not answer or _normalize_words(answer) not in targets:
        return 0.0
    return 0.25 if max(solution.count("<answer>"), solution.count("</answer>")) > _MAX_ANSWER_TAGS else 1.0


def extract_final_answer(solution: str, ground_truth: Any) -> str | None:
    """Extract a response's final answer in a normal form, for majority voting.

    That is its JSON, or the answer that it marks, or else all its words. Its last number is taken only where the
    ground truth is a number.
    """
    solution = strip_reasoning(solution)
    try:
        expects_number = is_numeric(read_answers(ground_truth))
    except ValueError:  # A user's reward function may take any ground truth.
        expects_number = False
    answer = join_last_boxes(solution) or (last_number_after_hashes(solution) if expects_number else None)
    answer = answer or (find_final_answer if expects_number else find_marked_answer)(solution, expects_number)
    expects_json = isinstance(ground_truth, dict | list) or _canonicalize_json(str(ground_truth))
    blocks = _CODE_BLOCK.findall(solution)[-1:] if answer is None or (expects_json and not expects_number) else []
    as_json = next(filter(None, map(_canonicalize_json, (solution, *blocks))), None)
    return as_json or normalize_vote(answer or solution)


def normalize_vote(answer: str) -> str | None:
    """Respell an answer so that its usual spellings, such as 0.5 and \\frac{1}{2}, vote together."""
    if as_json := _canonicalize_json(answer):
        return as_json
    if len(answer) <= MAX_ANSWER_CHARACTERS:
        answer = normalize(answer)
        if number := parse_amount(answer):
            return str(number.value)
        answer = re.sub(r" (?!\w)|(?<!\w) ", "", unwrap_text(answer))
    return " ".join(answer.casefold().split()) or None


def _select_answer_text(solution: str) -> str:
    """Return what follows the reasoning. verl's scorers read all of a response, so if that marks no answer, all."""
    conclusion = strip_reasoning(solution)
    if conclusion == solution or find_marked_answer(conclusion, is_numeric=False) is not None:
        return conclusion
    return strip_control_tokens(to_think_tags(solution).replace("</think>", "\n"))


def _is_right(answer: str | None, truths: list[str]) -> bool:
    if not answer or len(answer) > MAX_ANSWER_CHARACTERS:
        return False
    return any(match_choice(truth, answer) or is_equivalent(truth, answer) for truth in truths)


def _score_number(answer: str | None, ground_truth: Any) -> float:
    expected = [parse_amount(normalize(truth)) for truth in read_answers(ground_truth)]
    if not all(expected):
        raise ValueError(
            f"the ground truth {ground_truth!r:.60} is not a number. Write it as in 1250.5, or use the data_source "
            "final_answer, which takes any answer."
        )
    given = parse_amount(normalize(answer)) if answer else None
    return float(any(number and given and number.matches(given) for number in expected))


def _normalize_words(text: str) -> str:
    """Normalize as SQuAD's exact match does. Text that would be left empty, such as "The The", is only lowered."""
    words = re.sub(r"\b(?:an?|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()
    return " ".join(words) or text.lower()


def _canonicalize_json(text: str) -> str | None:
    """Respell a JSON object or array canonically. Returns None for any other text."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict | list):
            return json.dumps(value, sort_keys=True)
    return None


SCORERS: dict[str, Scorer] = {  # A name that ends in * stands for all that start with it.
    "final_answer": score_final_answer,
    "json": score_json,
    "openai/gsm8k": score_gsm8k,
    "gsm8k": score_gsm8k,
    "lighteval/MATH": score_boxed,
    "DigitalLearningGmbH/MATH-lighteval": score_boxed,
    "HuggingFaceH4/MATH-500": score_boxed,
    "hiyouga/geometry3k": score_boxed,
    "math": score_math,
    "math_dapo": score_dapo,
    "math_dapo_reasoning": score_dapo,
    "aime*": score_dapo,
    "numina_*": score_numina,
    "searchR1_*": score_exact_match,
    "arithmetic": score_last_number,
    "reasoning_gym/*": score_reasoning_gym,
    **{source: partial(score_code, source) for source in CODE_SOURCES},
}
