"""Numbers as people write them, read exactly, and the one rule for when two are equal."""

import re
from fractions import Fraction
from typing import NamedTuple

MAX_ANSWER_CHARACTERS = 1000  # Anything longer is wrong, without being parsed.

_MIN_ROUNDED_DIGITS = 5  # A decimal with fewer significant digits means just what it says.
_MAX_RELATIVE_ERROR = Fraction(1, 10**5)
_FLOAT_RELATIVE_ERROR = Fraction(1, 10**15)  # The last digits of 0.30000000000000004 are noise.

_DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?"
_EXPONENT = r"[eE][-+]?\d{1,3}(?!\d)| ?(?:\\times|\\cdot|[*x\u00d7]) ?10\^(?:\{[-+]?\d{1,3}\}|[-+]?\d{1,3}(?!\d))"
_DECIMAL = rf"{_DIGITS}(?:{_EXPONENT})?"
_MIXED = re.compile(r"(\d+)(?: (\d+/\d+)| ?(\\frac\{\d+\}\{\d+\}))")
_QUOTIENT = re.compile(rf"({_DIGITS}) ?/ ?({_DIGITS})|\\frac\{{(-?{_DIGITS})\}}\{{(-?{_DIGITS})\}}")
_REPEATING = re.compile(r"(\d*)\.(\d*)\\overline\{(\d+)\}")
_WITH_DECIMAL_COMMA = re.compile(r"-?(?:\d+|[1-9]\d{0,2}(?:\.\d{3})+),\d+")

NUMBER_IN_TEXT = rf"[-\u2212]?(?:\\?\$)?(?:\d*\\[dt]?frac\{{-?\d+\}}\{{\d+\}}|{_DECIMAL}(?:/\d+)?)"
"""The pattern of a number within a sentence."""


class Number(NamedTuple):
    """A number that was read from text."""

    value: Fraction
    error: Fraction = Fraction(0)  # It may be a rounding of any value that is less than this far away.

    def matches(self, other: "Number") -> bool:
        """Tell whether the two are equal, or one is a rounding of the other."""
        return self.value == other.value or abs(self.value - other.value) < max(self.error, other.error)

    def times(self, factor: Fraction | int) -> "Number":
        """Multiply by an exact factor."""
        return Number(self.value * factor, abs(self.error * factor))


def parse_number(text: str) -> Number | None:
    """Read normalized text that is one number, such as 1,200, 1e-05, 2\\frac{1}{2} or 0.\\overline{3}."""
    if len(text) > MAX_ANSWER_CHARACTERS:
        return None
    if text.startswith(("-", "+")):
        magnitude = _parse_unsigned(text[1:].lstrip())
        return magnitude.times(-1) if magnitude and text[0] == "-" else magnitude
    return _parse_unsigned(text)


def parse_decimal_comma(text: str) -> Number | None:
    """Read a number such as 1250,5 or 1.250,5. Commas that can separate thousands are not decimal commas."""
    if not _WITH_DECIMAL_COMMA.fullmatch(text) or parse_number(text):
        return None
    return parse_number(text.replace(".", "").replace(",", "."))


def _parse_unsigned(text: str) -> Number | None:
    if text.isdecimal():
        return Number(Fraction(int(text)))
    if decimal := re.fullmatch(rf"({_DIGITS})({_EXPONENT})?", text):
        exponent = re.findall(r"[-+]?\d+", decimal[2] or "0")[-1]
        return _parse_digits(decimal[1]).times(Fraction(10) ** int(exponent))
    if quotient := _QUOTIENT.fullmatch(text):
        numerator, denominator = (_parse_digits(part) for part in quotient.groups() if part)
        return numerator.times(1 / denominator.value) if denominator.value else None
    if mixed := _MIXED.fullmatch(text):
        fraction = _parse_unsigned(mixed[2] or mixed[3])
        return Number(int(mixed[1]) + fraction.value) if fraction else None
    if repeating := _REPEATING.fullmatch(text):
        whole, fixed, period = repeating.groups()
        digits = int(f"0{whole}{fixed}") + Fraction(int(period), 10 ** len(period) - 1)
        return Number(digits / 10 ** len(fixed))
    return None


def _parse_digits(text: str) -> Number:
    """Read a decimal. A long one may have been rounded or cut at its last digit, unless it is a whole number."""
    whole, _, places = text.replace(",", "").partition(".")
    in_last_places = int(whole + places)
    last_place = Fraction(1, 10 ** len(places))
    value = in_last_places * last_place
    if value.denominator == 1 or len(str(abs(in_last_places))) < _MIN_ROUNDED_DIGITS:
        return Number(value)
    return Number(value, min(max(last_place, _FLOAT_RELATIVE_ERROR * abs(value)), _MAX_RELATIVE_ERROR * abs(value)))
