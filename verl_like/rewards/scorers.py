"""The built-in scorers, chosen by `data_source`."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from typing import Any

from verl_like.errors import DataError
from verl_like.rewards.symbolic import are_equal

Scorer = Callable[[str, Any], float | dict[str, Any]]

_NUMBER = r"[-\u2212]?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:/\d+)?"
_AFTER_HASHES = re.compile(rf"####[\s*]*\\?\$?\s?({_NUMBER})")
_ANSWER_LINE = re.compile(r"(?im)answer[*\s]{0,4}:[*\s]*(.+)$")
_CODE_BLOCK = re.compile(r"(?s)```(?:json)?(.*?)```")
_LONGEST_ANSWER = 1000  # Characters. Anything longer is wrong, without being parsed.


def compute_score(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> Any:
    """The built-in scorer: a number, or a dict with `score`."""
    return scorer_for(data_source)(solution_str, ground_truth)


def scorer_for(data_source: str) -> Scorer:
    scorer = SCORERS.get("aime" if data_source.lower().startswith("aime") else data_source)
    if scorer is None:
        raise DataError(
            f"there is no built-in scorer for data_source {data_source!r}. The known ones are {', '.join(SCORERS)}. "
            "Use one of them, or set reward.custom_reward_function.path."
        )
    return scorer


def gsm8k(solution: str, truth: Any) -> float:
    """1 if the number after the last #### is right."""
    return _last_is(_AFTER_HASHES.findall(solution), truth)


def last_number(solution: str, truth: Any) -> float:
    """1 if the last number is right. The dash in 7-3 is not a sign."""
    return _last_is(re.findall(rf"(?<![\d.]){_NUMBER}", solution), truth)


def boxed(solution: str, truth: Any) -> float:
    """1 if the last \\boxed{} is equivalent to the truth."""
    return float(_equivalent(last_boxed(solution), truth))


def answer_line(solution: str, truth: Any) -> dict[str, Any]:
    """DAPO's: +1 or -1 for the last 'Answer:' line, or else the last box."""
    lines = _ANSWER_LINE.findall(solution)
    answer = (last_boxed(lines[-1]) or lines[-1].strip(" .$*\r")) if lines else last_boxed(solution)
    right = _equivalent(answer, truth)
    return {"score": 1.0 if right else -1.0, "acc": float(right), "pred": answer}


def final_answer(solution: str, truth: Any) -> str | None:
    """What it answers, for a vote: its JSON, what it has boxed or marked, or else all its words.

    Its last number stands for it only where the truth is a number.
    """
    solution = solution.rpartition("</think>")[2]
    truth = truth[0] if isinstance(truth, list) and len(truth) == 1 else truth
    numbers = _AFTER_HASHES.findall(solution)
    if not numbers and _number(str(truth).rpartition("####")[2]) is not None:
        numbers = re.findall(rf"(?<![\d.]){_NUMBER}", solution)
    answer = last_boxed(solution) or (numbers[-1] if numbers else solution)
    may_be_in_a_block = answer is solution or isinstance(truth, dict | list) or _as_json(str(truth))
    blocks = _CODE_BLOCK.findall(solution)[-1:] if may_be_in_a_block else []
    if whole := next(filter(None, map(_as_json, (solution, *blocks))), None):
        return whole
    return " ".join(answer.casefold().split()) or None if (number := _number(answer)) is None else str(number)


def _as_json(text: str) -> str | None:
    """An object or an array, in one spelling."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict | list):
            return json.dumps(value, sort_keys=True)
    return None


def last_boxed(text: str) -> str | None:
    start = max(text.rfind("\\boxed"), text.rfind("\\fbox"))
    opening = re.match(r"\\(?:boxed|fbox)\s*(\{|[^\s$]+)", text[start:]) if start >= 0 else None
    if opening is None or opening[1] != "{":
        return opening[1] if opening else None
    depth, body = 1, text[start + opening.end() :]
    for brace in re.finditer(r"\\.|[{}]", body):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return body[: brace.start()]
    return None


def _last_is(numbers: list[str], truth: Any) -> float:
    expected = _number(str(truth).rpartition("####")[2])
    if expected is None:
        raise ValueError(f"the ground truth {truth!r:.60} is not a number")
    return float(bool(numbers) and _number(numbers[-1]) == expected)


def _number(text: str) -> Fraction | int | None:
    if (text := text.strip()).isdecimal() and len(text) < _LONGEST_ANSWER:
        return int(text)
    if len(text) > _LONGEST_ANSWER or not re.fullmatch(_NUMBER, text):
        return None
    numerator, _, denominator = re.sub("[$,]", "", text).replace("\u2212", "-").partition("/")
    return Fraction(numerator) / int(denominator or 1) if int(denominator or 1) else None


def _equivalent(answer: str | None, truth: Any) -> bool:
    if not answer or len(answer) > _LONGEST_ANSWER:
        return False
    expected = last_boxed(str(truth)) or str(truth).strip().strip("$")
    if "".join(answer.split()) == "".join(expected.split()):
        return True
    if _number(answer) is not None and _number(expected) is not None:
        return _number(answer) == _number(expected)
    return are_equal(expected, answer)


SCORERS: dict[str, Scorer] = {
    "openai/gsm8k": gsm8k,
    "gsm8k": gsm8k,
    "lighteval/MATH": boxed,
    "DigitalLearningGmbH/MATH-lighteval": boxed,
    "HuggingFaceH4/MATH-500": boxed,
    "hiyouga/geometry3k": boxed,
    "math": boxed,
    "math_dapo": answer_line,
    "aime": answer_line,
    "arithmetic": last_number,
}
