"""The scorer of answers that are a JSON object or array."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from verl_like.data.formats.standard import JSON_SOURCE, is_object_answer
from verl_like.data.formats.values import normalize_number, to_json_text
from verl_like.rewards.answers.reasoning import cut_reasoning

_OPENING = re.compile(r"\[|(?<!\\boxed)\{")
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|[\[\]{}]')
_LIKE_AN_OBJECT = re.compile(r"""\{\s*["']""")


def score_json(solution: str, ground_truth: Any) -> dict[str, Any]:
    """Compare the JSON in a response with the ground truth, as values. The score is the share of right fields.

    A field that only one side has counts as wrong, so only an exact match scores 1.
    """
    truth = read_json_truth(ground_truth)
    answer = find_json_answer(solution, type(truth))
    fields = 0.0 if answer is None else _compare_fields(answer, truth)
    return {
        "score": fields,
        "acc": float(fields == 1),
        "valid_json": float(answer is not None),
        "fields": fields,
        "pred": None if answer is None else json.dumps(answer, sort_keys=True),
    }


def read_json_truth(ground_truth: Any) -> dict[str, Any] | list[Any]:
    """Return a ground truth that is an object, an array, or the JSON text of one. Raises ValueError."""
    text = ground_truth if isinstance(ground_truth, str) else to_json_text(ground_truth, "the ground truth")
    if not isinstance(truth := _parse(text), dict | list):
        raise ValueError(
            f"the ground truth {ground_truth!r:.60} is not a JSON object or array with each key once. Mend it, or use "
            "the data_source final_answer, which takes text and numbers."
        )
    return truth


def format_json_truth(ground_truth: Any, data_source: str) -> str | None:
    """Return the JSON text that answers a row whose ground truth is structured, or None for any other row."""
    with suppress(ValueError):
        if is_object_answer(ground_truth) or data_source == JSON_SOURCE:
            return to_json_text(read_json_truth(ground_truth), "the ground truth")
    return None


def find_json_answer(response: str, expected: type) -> Any:
    """Return the one JSON value of the expected type outside a response's reasoning, or None.

    It may stand among prose or in a code block, and may be repeated. Several that differ are no answer.
    """
    # Markers of reasoning inside the strings of a bare answer are its text.
    text = response if _parse(response) is not None else cut_reasoning(response)
    answer = None
    for span in _find_bracketed(text):
        value = _parse(span)
        if not isinstance(value, expected):
            if _LIKE_AN_OBJECT.search(span):  # A broken attempt, or a list of attempts.
                return None
        elif answer is None:
            answer = value
        elif not _are_equal(value, answer):
            return None
    return answer


def _find_bracketed(text: str) -> Iterator[str]:
    """Yield each outermost pair of brackets with what it holds. One that is never closed runs to the end."""
    position = 0
    while opening := _OPENING.search(text, position):
        depth, position = 0, len(text)
        for token in _STRING_OR_BRACKET.finditer(text, opening.start()):
            depth += (token[0] in "[{") - (token[0] in "]}")
            if not depth:
                position = token.end()
                break
        yield text[opening.start() : position]


def _parse(text: str) -> Any:
    """Parse strict JSON: no NaN, and no key twice. Anything else gives None."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, object_pairs_hook=_build_object, parse_float=_parse_float, parse_constant=_refuse)
    return None


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return value if len(value := dict(pairs)) == len(pairs) else _refuse("a repeated key")


def _parse_float(text: str) -> float:
    return normalize_number(float(text))


def _refuse(what: str) -> Any:
    raise ValueError(f"JSON has no {what}")


def _compare_fields(answer: Any, truth: Any) -> float:
    """Return the share of equal fields among those that either side has. An array's fields are its positions."""
    given, wanted = (value if isinstance(value, dict) else dict(enumerate(value)) for value in (answer, truth))
    num_right = sum(name in given and _are_equal(given[name], value) for name, value in wanted.items())
    return num_right / len(given | wanted) if given or wanted else 1.0


def _are_equal(first: Any, second: Any) -> bool:
    """Compare as JSON, where true is not 1 as it is in Python."""
    with suppress(RecursionError):
        return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)
    return False
