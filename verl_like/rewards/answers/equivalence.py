"""Whether two answers say the same: lists, tuples, intervals and relations part by part, down to numbers and formulas.

Every function takes the ground truth and then the answer, both normalized. A call may take any time: see `time_limit`.
"""

import re
from typing import NamedTuple

from verl_like.rewards.answers.formulas import find_ratio_sign, match_formulas
from verl_like.rewards.answers.latex import has_words, split_brackets, split_outside_brackets, unwrap_text
from verl_like.rewards.answers.numbers import parse_decimal_comma, parse_number
from verl_like.rewards.answers.quantities import parse_quantity

_WORD_SEPARATOR = r",? ?(?<![a-zA-Z\\])(?:or|and)(?![a-zA-Z])|;|\\cup(?![a-z])"
_RELATION = r"[=<>]|\\(?:le|ge|ne|in|approx)(?![a-zA-Z])"
_EQUALITIES = {"=", r"\in", r"\approx"}
_REVERSED = {">": "<", r"\ge": r"\le"}
_VARIABLE = r"(?:[a-zA-Z]+|\\(?!pi|infty)[a-zA-Z]+(?: [A-Z]+)?|\\text\{[^{}]*\})(?:_\w|_\{\w+\})?"
_NAME = re.compile(r"(?:_\{[^{}]*\}|_[^{]|(?<=[a-zA-Z])\(\d+\)|[^\d_+-])*")  # x, a_1, f(2), (x, y), |AB| or nothing.
_PRODUCT_OF_VARIABLES = re.compile(
    "[a-c ]+|[mn ]+|[p-r ]+|[x-z ]+"
)  # Other letters alone are a word: "no" is not "on".
# Times, dates and ranges. As arithmetic, 4:30 would equal 2:15, and 2020-01-02 would equal 2020-02-01.
_DIGIT_GROUPS = re.compile(r"\d\d?(?::[0-5]\d)+|\d+(?:-\d+)+|\d+/\d+/\d+")
_ROOT_NUMBER = re.compile(r"(?<=^[a-zA-Z])_\{?\d\}?(?= ?=)")  # Of x_1 = 2, x_2 = 3.
_RATIO = re.compile(r"[^:]+(?::[^:]+){2,}")  # As divisions, 1:2:3 would equal 1:3:2.
_SET_BUILDER = re.compile(r"\\\{ ?([a-z]) ?(?:\||:|\\mid(?![a-z])|\\vert(?![a-z])) ?((?:(?!\\[{}]).)+?) ?\\\}")
_SET_OPERATION = re.compile(r"\\(?:setminus|cap)")


class _Collection(NamedTuple):
    brackets: str  # Such as "[)". A set has "{}", and a bare list has none.
    items: list[str]


class _Relation(NamedTuple):
    sides: list[str]
    signs: list[str]  # One between each two sides.

    @property
    def is_equation(self) -> bool:
        return bool(self.signs) and _EQUALITIES.issuperset(self.signs)

    @property
    def is_assignment(self) -> bool:
        return self.is_equation and bool(_NAME.fullmatch(self.sides[0]))


def match_answers(truth: str, answer: str) -> bool:
    """Tell whether an answer is equivalent to the ground truth."""
    truth, answer = (_open_set_builder(_unwrap(text)) for text in (truth, answer))
    if _squeeze(truth) == _squeeze(answer):
        return True
    # 1250,5 is a decimal beside one number, and otherwise a list of two.
    expected, given = parse_number(truth), parse_number(answer)
    if expected or given:
        expected, given = expected or parse_decimal_comma(truth), given or parse_decimal_comma(answer)
    if expected and given:
        return expected.matches(given)
    if _SET_OPERATION.search(truth + answer) and match_formulas(truth, answer):
        return True
    if len(_split_list(truth)) > 1 or len(_split_list(answer)) > 1:
        return _match_collections(truth, answer)
    if _parse_relation(truth).signs or _parse_relation(answer).signs:
        return _match_relations(truth, answer)
    if _parse_collection(truth).brackets or _parse_collection(answer).brackets:
        return _match_collections(truth, answer)
    has_variable = re.search(r" [a-zA-Z]$", truth) or re.search(r" [a-zA-Z]$", answer)  # The m of 2 m may be no unit.
    return _match_quantities(truth, answer) or bool(has_variable and match_formulas(truth, answer))


def _unwrap(text: str) -> str:
    wrapped = re.fullmatch(r"\\text\{([^{}]*)\}|\{([^{},]*)\}", text)
    return (wrapped[1] or wrapped[2] or "").strip().rstrip(".") if wrapped else text


def _open_set_builder(text: str) -> str:
    """Write {x | x > 1} as its condition, if that only bounds the variable."""
    if not (match := _SET_BUILDER.fullmatch(text)):
        return text
    conditions = split_outside_brackets(match[2], r"(?<![a-zA-Z\\])or(?![a-zA-Z])")[::2]
    relations = [_parse_relation(condition) for condition in conditions]
    return match[2] if all(match[1] in each.sides and _write_as_interval(each) for each in relations) else text


def _squeeze(text: str) -> str:
    """Drop the spaces that mean nothing. Words also lose their case and a leading article."""
    text = unwrap_text(text)
    if re.fullmatch("[K-Zk-z]", text):  # A variable. The letters before K may be options.
        return text
    if text.isalpha() or has_words(text) or re.fullmatch(r"[a-zA-Z]{2,}(?: [a-zA-Z]+)+", text):
        text = re.sub("^(?:the|an?) ", "", text.casefold())
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def _match_quantities(truth: str, answer: str) -> bool:
    expected, given = parse_quantity(truth), parse_quantity(answer)
    amounts = _unwrap(expected.amount), _unwrap(given.amount)
    numbers = parse_number(amounts[0]), parse_number(amounts[1])
    ratios = expected.list_ratios(given)
    if numbers[0] and numbers[1]:
        return any(numbers[0].matches(numbers[1].times(ratio)) for ratio in ratios)
    if all(map(_DIGIT_GROUPS.fullmatch, amounts)):
        return 1 in ratios and len({re.sub(r"\b0+(?=\d)", "", amount) for amount in amounts}) == 1
    if _squeeze(amounts[0]) == _squeeze(amounts[1]):
        return 1 in ratios
    if any(map(_RATIO.fullmatch, amounts)):
        terms = [amount.split(":") for amount in amounts]
        quotients = ([f"({term})/({each[0]})" for term in each[1:]] for each in terms)
        return len(terms[0]) == len(terms[1]) and all(map(match_formulas, *quotients))
    if all(re.fullmatch("[a-zA-Z ]+", amount) and not _PRODUCT_OF_VARIABLES.fullmatch(amount) for amount in amounts):
        return False
    return not any(map(has_words, amounts)) and any(match_formulas(*amounts, ratio) for ratio in ratios)


def _split_list(text: str, is_in_brackets: bool = False) -> list[str]:
    """Split a list or a union into its items. An item with a plus-minus sign stands for two."""
    # The comma in 1,000 separates thousands, except in a tuple such as (1,100), which has no other separator.
    comma = "," if is_in_brackets and ", " not in text else r"(?<!\d),|,(?!\d{3}(?!\d))"
    items = []
    for item in split_outside_brackets(text, f"{_WORD_SEPARATOR}|{comma}")[::2]:
        if re.search(r"\\pm(?![a-z])", item) and not item.startswith(r"\{"):
            items += [item.replace(r"\pm", first).replace(r"\mp", second) for first, second in ("+-", "-+")]
        elif item:
            items.append(item)
    return items


def _parse_collection(text: str) -> _Collection:
    """Read a list, a set, a tuple or an interval, however it is written. Anything else is a list of one."""
    if len(items := _split_list(text)) > 1:
        return _Collection("", items)
    relation = _parse_relation(text)
    text = relation.sides[-1] if relation.is_assignment else _write_as_interval(relation) or text
    if bracketed := split_brackets(text):
        items = _split_list(bracketed[1], is_in_brackets=True)
        if len(items) > 1 or text.startswith(r"\{"):
            return _Collection(bracketed[0], items)
    return _Collection("", _split_list(text))


def _match_collections(truth: str, answer: str) -> bool:
    expected, given = _parse_collection(truth), _parse_collection(answer)
    if len(expected.items) != len(given.items):
        return False
    brackets = {expected.brackets, given.brackets}
    if brackets <= {"", "{}"}:
        has_sequence = any(r"\dots" in item for item in expected.items)
        if not has_sequence and _has_distinct_names(expected.items) == _has_distinct_names(given.items):
            return _match_in_any_order(expected.items, given.items)
    # Square brackets around two items are an interval's, and around more they are a vector's.
    elif len(brackets) > 1 and not brackets <= ({"", "()"} if len(expected.items) == 2 else {"", "()", "[]"}):
        return False
    return all(map(match_answers, _sort_coordinates(expected.items), _sort_coordinates(given.items)))


def _sort_coordinates(items: list[str]) -> list[str]:
    """Put y = 2, x = 1 in the order of a tuple. Any other items stay as they were written."""
    return sorted(items) if _has_distinct_names(items) and all(item[0] in "xyz" for item in items) else items


def _has_distinct_names(items: list[str]) -> bool:
    """Tell whether the items give values to different variables, as in x = 1, y = 2. The roots x_1, x_2 share one."""
    relations = map(_parse_relation, items)
    return len({each.sides[0].partition("_")[0] for each in relations if each.is_assignment}) == len(items) > 1


def _match_in_any_order(expected: list[str], given: list[str]) -> bool:
    expected, unmatched = ([_ROOT_NUMBER.sub("", item) for item in items] for items in (expected, given))
    for item in expected:
        if (match := next((each for each in unmatched if match_answers(item, each)), None)) is None:
            return False
        unmatched.remove(match)
    return True


def _parse_relation(text: str) -> _Relation:
    """Split an equation or an inequality into its sides, with the lesser side first. Anything else has one side."""
    parts = split_outside_brackets(text, _RELATION)
    sides, signs = parts[::2], parts[1::2]
    if signs and all(sign in _REVERSED for sign in signs):
        return _Relation(sides[::-1], [_REVERSED[sign] for sign in reversed(signs)])
    return _Relation(sides, signs)


def _write_as_interval(relation: _Relation) -> str | None:
    """Write bounds on one variable, such as 1 < x <= 2, as an interval. Returns None for any other relation."""
    sides, signs = relation
    is_variable = [bool(re.fullmatch(_VARIABLE, side)) for side in sides]
    if signs == [r"\ne"] and is_variable[0]:
        return rf"(-\infty, {sides[1]}) \cup ({sides[1]}, \infty)"
    if is_variable == [True, False]:
        sides, signs = [r"-\infty", *sides], ["<", *signs]
    elif is_variable == [False, True]:
        sides, signs = [*sides, r"\infty"], [*signs, "<"]
    if len(sides) != 3 or not re.fullmatch(rf"{_VARIABLE}(?:\(\w\))?", sides[1]) or not {"<", r"\le"}.issuperset(signs):
        return None
    return f"{'(' if signs[0] == '<' else '['}{sides[0]}, {sides[2]}{')' if signs[1] == '<' else ']'}"


def _match_relations(truth: str, answer: str) -> bool:
    expected, given = _parse_relation(truth), _parse_relation(answer)
    if given.is_equation and not expected.signs:
        return match_answers(truth, _choose_value(given, truth))
    if expected.is_assignment and not given.is_equation:
        return match_answers(_choose_value(expected, answer), answer)
    if expected.is_assignment and given.is_assignment and _squeeze(expected.sides[0]) == _squeeze(given.sides[0]):
        return match_answers(_choose_value(expected, answer), _choose_value(given, truth))
    if expected.signs != given.signs:
        is_interval = _write_as_interval(expected) or _write_as_interval(given)
        has_brackets = _parse_collection(truth).brackets and _parse_collection(answer).brackets
        return bool(is_interval and has_brackets) and _match_collections(truth, answer)
    if all(map(match_answers, expected.sides, given.sides)):
        return True
    if len(expected.sides) > 2:
        return False
    sign = find_ratio_sign(*("({})-({})".format(*relation.sides) for relation in (expected, given)))
    return sign > 0 or (sign < 0 and expected.signs[0] in ("=", r"\ne"))


def _choose_value(equation: _Relation, other: str) -> str:
    """Choose the one side of x = 1/3 = 0.33 that counts: the last that is a decimal if `other` is, or is none."""
    values = equation.sides[1:] if equation.is_assignment else equation.sides
    if not equation.is_assignment and equation.signs == ["="] and "." not in values[-1]:
        return values[-1]
    return next((value for value in reversed(values) if ("." in value) == ("." in other)), values[-1])
