"""Scoring a response with the scorer of its reasoning-gym task, which never gets text that it would execute."""

import ast
import copy
import inspect
import json
import math
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from verl_like.data.reasoning_gym import Entry, get_entry
from verl_like.data.reasoning_gym.tasks import create_dataset
from verl_like.rewards.answers.extraction import find_final_answer, find_marked_answer
from verl_like.rewards.answers.formula_screen import is_plain_formula
from verl_like.rewards.answers.reasoning import strip_reasoning

_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_WORD = re.compile(r"[^\W\d_]+(?:-[^\W\d_]+)*")
_CODE_FENCE = re.compile(r"^```.*\n?", re.MULTILINE)
_EXECUTES_TEXT = re.compile(r"\b(?:eval|exec|parse_expr|sympify)\(")
_MAX_CACHED_SCORERS = 256


def score_reasoning_gym(solution: str, ground_truth: Any, extra_info: Any = None) -> dict[str, Any]:
    """Score a response from 0 to 1, as its task does. `acc` is 1 only for full credit."""
    from reasoning_gym.utils import extract_answer

    entry = get_entry(extra_info)
    tagged = extract_answer(solution)
    answer = _find_untagged_answer(solution, str(ground_truth)) if tagged is None else tagged
    score = _score_answer(answer, entry)
    result = {"score": score, "acc": float(score >= 1), "tagged": float(tagged is not None), "pred": answer}
    if extra_info.get("split") == "train":  # Validation reports each data source by itself, and training does not.
        result[f"{entry['name']}/acc"] = result["acc"]
    return result


def _find_untagged_answer(solution: str, example: str) -> str | None:
    """Find the one final answer of a response without tags. `example` is a right one, of which only the form counts."""
    text = strip_reasoning(solution).strip()
    lines = _CODE_FENCE.sub("", text).strip().splitlines()
    if (num_lines := len(example.strip().splitlines())) > 1:
        return "\n".join(lines[-num_lines:]) or None
    if _NUMBER.fullmatch(example):
        return text if text.isalnum() else find_final_answer(text, is_numeric=True)
    answer = find_marked_answer(text, is_numeric=False) or (lines[-1].strip() if lines else None)
    if answer and _WORD.fullmatch(example):
        words = _WORD.findall(answer)
        return words[-1] if words and "or" not in words[-3:-1] else answer
    return answer


def _score_answer(answer: str | None, entry: Entry) -> float:
    task = entry["task"]
    scorer = _load_scorer(task, json.dumps(entry["settings"]))
    answer = answer and answer.strip()  # A scorer may strip it too, and must then have the text that was screened.
    if answer is not None and answer != entry["answer"] and task in _SCREENS and not _SCREENS[task](answer, entry):
        answer = None
    try:
        score = float(scorer(answer, copy.deepcopy(entry)))  # A scorer may write to the entry.
    except Exception:  # Several raise on an answer that they cannot parse, which is a wrong answer.
        return 0.0
    return 0.0 if answer and _is_credit_for_containing(score, answer, entry["answer"]) else score


@lru_cache(_MAX_CACHED_SCORERS)
def _load_scorer(task: str, settings: str) -> Callable[[str | None, Entry], float]:
    scorer = create_dataset(task, json.loads(settings)).score_answer
    if task not in _SCREENS and _EXECUTES_TEXT.search(inspect.getsource(scorer)):
        raise ValueError(
            f"in this version of reasoning-gym, the scorer of {task} may execute a model's answer. Install "
            "reasoning-gym==0.1.25, or choose another task."
        )
    return scorer


def _is_credit_for_containing(score: float, answer: str, oracle: str | None) -> bool:
    """Tell whether a score is the share of the answer that the right one takes up.

    Most tasks give that to any text that contains the right answer, so a list of all answers would beat a wrong guess.
    """
    if not oracle or not 0 < score < 1:
        return False
    spellings = ((oracle, answer), (oracle.replace(",", ""), answer.replace(",", "")))
    return any(part in whole and math.isclose(score * len(whole), len(part)) for part, whole in spellings)


def _is_inert(answer: str, entry: Entry) -> bool:
    """Tell whether `eval` would run nothing: the answer is a literal, or not Python at all."""
    try:
        ast.literal_eval(answer)
    except SyntaxError:
        return True
    except (ValueError, TypeError, MemoryError, RecursionError):
        return False
    return True


def _is_formula(answer: str, entry: Entry) -> bool:
    return is_plain_formula(answer)


def _uses_the_given_numbers(answer: str, entry: Entry) -> bool:
    used = sorted(re.findall(r"\d+", answer))
    return is_plain_formula(answer) and used == sorted(map(str, entry["metadata"]["numbers"]))


def _has_no_nan(answer: str, entry: Entry) -> bool:
    return "nan" not in answer.lower()


# By task: what an answer, unless it is the entry's own, must satisfy to reach the scorer.
# One that does not counts as no answer.
_SCREENS: dict[str, Callable[[str, Entry], bool]] = {
    # These call eval on the answer.
    **dict.fromkeys(("binary_matrix", "n_queens", "spiral_matrix", "string_insertion"), _is_inert),
    # These call SymPy's parser, which calls eval.
    **dict.fromkeys(("countdown", "intermediate_integration", "polynomial_multiplication"), _is_formula),
    "simple_integration": _is_formula,
    "puzzle24": _uses_the_given_numbers,  # Its scorer also accepts any four numbers.
    # These give full credit to NaN.
    **dict.fromkeys(("complex_arithmetic", "number_sorting"), _has_no_nan),
    # Its scorer gives full credit to any text.
    "game_of_life_halting": lambda answer, entry: answer.lower() == entry["answer"].lower(),
    # These would write out 1e999999999, or the moves of R999999999, which fills the memory and cannot be interrupted.
    "rubiks_cube": lambda answer, _: not re.search(r"\d{3}", answer),
    "coin_flip": lambda answer, _: not re.search(r"(?i)e[-+]?[\d_]{5}", answer),
}
