"""Reading a row's ground truth, as people save it, into the answers that count as right."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from verl_like.rewards.answers.extraction import find_marked_answer, join_last_boxes, last_boxed
from verl_like.rewards.answers.latex import has_words, normalize
from verl_like.rewards.answers.numbers import MAX_ANSWER_CHARACTERS, parse_decimal_comma
from verl_like.rewards.answers.quantities import parse_amount
from verl_like.rewards.answers.reasoning import strip_reasoning

_BOOLEANS = {True: ["true", "yes"], False: ["false", "no"]}
_FLOAT32_DIGITS = 6


def read_answers(ground_truth: Any) -> list[str]:
    """Return the answers of which a response must give one. Raises ValueError if no response could be right.

    The ground truth is an answer, a worked solution that marks one, or {"target": [...]} with several.
    """
    value = _to_plain(ground_truth)
    answers = [_read_solution(text) for text in read_targets(value)]
    if isinstance(value, list) and len(answers) > 1 and not any(map(has_words, answers)):
        amounts = {parse_amount(normalize(answer)) or answer for answer in answers}
        if len(amounts) > 1:
            raise ValueError(
                f"the ground truth {value!r:.60} may be one answer with several parts, or several answers. Write the "
                'first as text, such as "1, 2", and the second as {"target": [1, 2]}.'
            )
    return answers


def read_targets(ground_truth: Any) -> list[str]:
    """Return the text of each value in a ground truth. Raises ValueError if there is none."""
    value = _to_plain(ground_truth)
    value = _to_plain(value["target"]) if isinstance(value, Mapping) and "target" in value else value
    entries = value if isinstance(value, list) else [value]
    replies = [entry for entry in entries if isinstance(entry, Mapping) and entry.get("role") == "assistant"]
    if len(replies) == 1:  # A conversation, such as TRL's completion.
        entries = [replies[0].get("content")]
    if not (targets := [text for entry in entries for text in _spell(_to_plain(entry)) if text]):
        raise ValueError(f"the ground truth {ground_truth!r:.60} holds no answer. Fill it in, or remove the row.")
    return targets


def is_numeric(answers: list[str]) -> bool:
    """Tell whether every answer is one number, with or without a unit."""
    return all(parse_amount(text) or parse_decimal_comma(text) for text in map(normalize, answers))


def _to_plain(value: Any) -> Any:
    """Convert NumPy's values and tuples, and open the JSON text of a list of strings or of {"target": ...}."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, str) and re.match(r'\s*(?:\[\s*["\]]|\{\s*"target")', value):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    if isinstance(value, str) and re.fullmatch(r"\['[^']*'\]", value):  # As pandas writes a list of one to CSV.
        return value[2:-2]
    return list(value) if isinstance(value, tuple) else value


def _spell(value: Any) -> list[str]:
    """Return the ways to write one value. A missing value has none."""
    if value is None:
        return []
    if isinstance(value, bool):
        return _BOOLEANS[value]
    if isinstance(value, float):
        value = _spell_float(value)
    if isinstance(value, int) and abs(value) >= 10**MAX_ANSWER_CHARACTERS:
        raise ValueError(f"the ground truth has over {MAX_ANSWER_CHARACTERS} digits. Remove the row.")
    if not isinstance(value, str | int | Decimal | Fraction):
        raise ValueError(
            f"the ground truth {value!r:.60} is not text or a number. Save the answer as text, or score it with "
            "data.data_source=json or reward.custom_reward_function.path."
        )
    text = str(value).strip()
    return [] if text in ("nan", "NaN", "<NA>") else [text]


def _spell_float(value: float) -> str:
    """Write a float as it was typed. A column of float32 turns 0.1 into 0.10000000149011612."""
    if math.isfinite(value) and not value.is_integer():
        short = f"{value:.{_FLOAT32_DIGITS}g}"
        if float(np.float32(short)) == value:
            return short
    return repr(value)


def _read_solution(text: str) -> str:
    """Return the answer that a worked solution marks, or the text itself if it marks none."""
    if text.isdecimal() and len(text) <= MAX_ANSWER_CHARACTERS:
        return text
    solution = strip_reasoning(text)
    _, hashes, ending = solution.rpartition("####")
    if hashes and "\n" not in ending.strip() and last_boxed(ending) is None:
        answer = ending
    elif (boxed := join_last_boxes(solution)) is not None:
        answer = boxed
    else:
        answer = find_marked_answer(solution, is_numeric=False) or solution
    if len(answer) > MAX_ANSWER_CHARACTERS:
        raise ValueError(describe_unmarked_solution(text))
    if not normalize(answer):
        raise ValueError(f"the ground truth {text[-60:]!r} holds no answer. Fill it in, or remove the row.")
    return answer.strip()


def describe_unmarked_solution(text: str) -> str:
    """Say that a ground truth is too long for any response to match, and what to do."""
    return (
        f"the ground truth {text!r:.60} is too long to be an answer, and marks none with #### or \\boxed{{}}. Save the "
        "final answer alone, or score the row with reward.custom_reward_function.path or a judge."
    )
