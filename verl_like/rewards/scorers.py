"""The built-in rule-based scorers, chosen by a row's `data_source`."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from typing import Any

from verl_like.errors import DataError
from verl_like.rewards.symbolic import verify_equivalent

Scorer = Callable[[str, Any], float | dict[str, Any]]

_NUMBER = r"[-\u2212]?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:/\d+)?"
_AFTER_HASHES = re.compile(rf"####[\s*]*\\?\$?\s?({_NUMBER})")
_ANSWER_LINE = re.compile(r"(?im)answer[*\s]{0,4}:[*\s]*(.+)$")
_CODE_BLOCK = re.compile(r"(?s)```(?:json)?(.*?)```")
_MAX_ANSWER_CHARACTERS = 1000  # Anything longer is wrong, without being parsed.


def compute_score(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> Any:
    """Score a response with the built-in scorer of `data_source`. Returns a number, or a dict with `score`."""
    return get_scorer(data_source)(solution_str, ground_truth)


def get_scorer(data_source: str) -> Scorer:
    """Look up the built-in scorer of a data source. Raises DataError if there is none."""
    scorer = SCORERS.get("aime" if data_source.lower().startswith("aime") else data_source)
    if scorer is None:
        raise DataError(
            f"there is no built-in scorer for data_source {data_source!r}. The known ones are {', '.join(SCORERS)}. "
            "Use one of them, or set reward.custom_reward_function.path."
        )
    return scorer


def score_gsm8k(solution: str, ground_truth: Any) -> float:
    """Score 1 if the number after the last #### is correct, and 0 otherwise."""
    return _score_last_match(_AFTER_HASHES.findall(solution), ground_truth)


def score_last_number(solution: str, ground_truth: Any) -> float:
    """Score 1 if the last number is correct, and 0 otherwise. The dash in 7-3 is not a sign."""
    return _score_last_match(re.findall(rf"(?<![\d.]){_NUMBER}", solution), ground_truth)


def score_boxed(solution: str, ground_truth: Any) -> float:
    """Score 1 if the last \\boxed{} is equivalent to the ground truth, and 0 otherwise."""
    return float(_is_equivalent(last_boxed(solution), ground_truth))


def score_answer_line(solution: str, ground_truth: Any) -> dict[str, Any]:
    """Score +1 or -1, as DAPO does, by the last 'Answer:' line, or else by the last box."""
    lines = _ANSWER_LINE.findall(solution)
    answer = (last_boxed(lines[-1]) or lines[-1].strip(" .$*\r")) if lines else last_boxed(solution)
    is_correct = _is_equivalent(answer, ground_truth)
    return {"score": 1.0 if is_correct else -1.0, "acc": float(is_correct), "pred": answer}


def extract_final_answer(solution: str, ground_truth: Any) -> str | None:
    """Extract a response's final answer in a normal form, for majority voting.

    That is its JSON, or what it has boxed or marked with ####, or else all its words. Its last number is taken only
    where the ground truth is a number.
    """
    solution = solution.rpartition("</think>")[2]
    ground_truth = ground_truth[0] if isinstance(ground_truth, list) and len(ground_truth) == 1 else ground_truth
    numbers = _AFTER_HASHES.findall(solution)
    if not numbers and _parse_number(str(ground_truth).rpartition("####")[2]) is not None:
        numbers = re.findall(rf"(?<![\d.]){_NUMBER}", solution)
    answer = last_boxed(solution) or (numbers[-1] if numbers else solution)
    may_be_in_a_block = (
        answer is solution or isinstance(ground_truth, dict | list) or _canonicalize_json(str(ground_truth))
    )
    blocks = _CODE_BLOCK.findall(solution)[-1:] if may_be_in_a_block else []
    if as_json := next(filter(None, map(_canonicalize_json, (solution, *blocks))), None):
        return as_json
    if (number := _parse_number(answer)) is not None:
        return str(number)
    return " ".join(answer.casefold().split()) or None


def _canonicalize_json(text: str) -> str | None:
    """Respell a JSON object or array canonically. Returns None for any other text."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict | list):
            return json.dumps(value, sort_keys=True)
    return None


def last_boxed(text: str) -> str | None:
    """Return the content of the last \\boxed{} or \\fbox{}, or None if there is none or it is not closed."""
    start = max(text.rfind("\\boxed"), text.rfind("\\fbox"))
    opening = re.match(r"\\(?:boxed|fbox)\s*(\{|[^\s$]+)", text[start:]) if start >= 0 else None
    if opening is None:
        return None
    if opening[1] != "{":
        return opening[1]
    depth = 1
    body = text[start + opening.end() :]
    for brace in re.finditer(r"\\.|[{}]", body):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return body[: brace.start()]
    return None


def _score_last_match(numbers: list[str], ground_truth: Any) -> float:
    expected = _parse_number(str(ground_truth).rpartition("####")[2])
    if expected is None:
        raise ValueError(f"the ground truth {ground_truth!r:.60} is not a number")
    return float(bool(numbers) and _parse_number(numbers[-1]) == expected)


def _parse_number(text: str) -> Fraction | int | None:
    if (text := text.strip()).isdecimal() and len(text) < _MAX_ANSWER_CHARACTERS:
        return int(text)
    if len(text) > _MAX_ANSWER_CHARACTERS or not re.fullmatch(_NUMBER, text):
        return None
    numerator, _, denominator = re.sub("[$,]", "", text).replace("\u2212", "-").partition("/")
    return Fraction(numerator) / int(denominator or 1) if int(denominator or 1) else None


def _is_equivalent(answer: str | None, ground_truth: Any) -> bool:
    """Compare as text, then as numbers, and only then symbolically, which is slow."""
    if not answer or len(answer) > _MAX_ANSWER_CHARACTERS:
        return False
    expected = last_boxed(str(ground_truth)) or str(ground_truth).strip().strip("$")
    if "".join(answer.split()) == "".join(expected.split()):
        return True
    if _parse_number(answer) is not None and _parse_number(expected) is not None:
        return _parse_number(answer) == _parse_number(expected)
    return verify_equivalent(expected, answer)


SCORERS: dict[str, Scorer] = {
    "openai/gsm8k": score_gsm8k,
    "gsm8k": score_gsm8k,
    "lighteval/MATH": score_boxed,
    "DigitalLearningGmbH/MATH-lighteval": score_boxed,
    "HuggingFaceH4/MATH-500": score_boxed,
    "hiyouga/geometry3k": score_boxed,
    "math": score_boxed,
    "math_dapo": score_answer_line,
    "aime": score_answer_line,
    "arithmetic": score_last_number,
}
