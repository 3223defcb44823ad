"""An amount and its unit, as in 5 cm, 50% or 1.5 million dollars."""

import math
import re
from fractions import Fraction
from typing import NamedTuple

from verl_like.rewards.answers.latex import unwrap_text
from verl_like.rewards.answers.numbers import Number, parse_number

# The spellings of each usual unit. Any other word, such as "apples", is a unit with one spelling.
_UNIT_SPELLINGS = (
    "% percent percentage pct",
    "deg degree",
    "rad radian",
    "mm millimeter millimetre",
    "cm centimeter centimetre",
    "m meter metre",
    "km kilometer kilometre",
    "in inch inche",
    "ft foot feet",
    "yd yard",
    "mi mile",
    "mg milligram",
    "g gram",
    "kg kilogram",
    "oz ounce",
    "lb pound",
    "ml milliliter millilitre",
    "l liter litre",
    "s sec second",
    "min minute",
    "h hr hour",
    "day",
    "week",
    "month",
    "yr year",
    "mi/h mph",
    "km/h kph kmh",
    "cent",
    "usd dollar",
    "am",
    "pm",
)
_UNITS = {spelling: line.split()[0] for line in _UNIT_SPELLINGS for spelling in line.split()}
_MAGNITUDES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_MAGNITUDES |= {f"{word}s": factor for word, factor in _MAGNITUDES.items()} | {"万": 10**4, "亿": 10**8}
_POWERS = {"square": 2, "sq": 2, "squared": 2, "cubic": 3, "cu": 3, "cubed": 3}
_NOT_A_UNIT = re.compile(  # Such words change the amount, or make it a date.
    r"or|and|not|plus|minus|factorial|pi|sqrt|sin|cos|tan|log|ln|exp|dozen|bce?"
    r"|halves|(?:third|fourth|fifth|sixth|seventh|eighth|ninth|tenth|hundredth|thousandth)s"
    r"|january|february|march|april|may|june|july|august|september|october|november|december"
)
_AMOUNT_AND_WORDS = re.compile(
    r"(.*?(?:[\d})]|\\pi))( ?(?:%|\^\\circ|\\text\{[^{}\d]*\})|(?: |(?=[a-zA-Z]{2}|[万亿]))[^\W\d_]+)"
    r"((?:\\text\{[^{}\d]*\}|[^\W\d_]|[ ./'-]|\^\{?[23]\}?)*)"
)
_WITH_BASE = re.compile(r"([\dA-F.]*\d[\dA-F]*)_\{?(\d+)\}?")


class Quantity(NamedTuple):
    """An answer that is split before its unit."""

    amount: str
    magnitude: int = 1  # 1000 for "thousand".
    unit: str | None = None  # The first that is known, with its power: cm^2.
    per: str | None = None  # The known unit that it is divided by.
    words: frozenset[str] = frozenset()  # All that follow the amount and its magnitude, in the singular.

    def list_ratios(self, other: "Quantity") -> list[Fraction]:
        """List the ratios of this amount to the other's at which the two quantities are equal."""
        if self.unit and other.unit:
            if self.unit != other.unit or (self.per and other.per and self.per != other.per):
                return []
        elif self.words and other.words and self.words.isdisjoint(other.words):
            return []
        ratios = [Fraction(other.magnitude, self.magnitude)]
        if (self.unit == "%") != (other.unit == "%"):  # A question that asks for a percentage has the answer 50 or 0.5.
            ratios.append(ratios[0] * 100 if self.unit == "%" else ratios[0] / 100)
        return ratios


def parse_quantity(text: str) -> Quantity:
    """Split normalized text before its unit. With no unit, all of it is the amount."""
    if with_base := _WITH_BASE.fullmatch(text):
        return Quantity(with_base[1], unit=f"base {with_base[2]}")
    if not (match := _AMOUNT_AND_WORDS.fullmatch(text)):
        return Quantity(text)
    suffix = unwrap_text(match[2] + " " + match[3]).replace(r"^\circ", "deg ")
    words = re.findall(r"%|[^\W\d_]+", suffix.lower())
    is_argument = re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", match[1])  # The degrees in sin 30 belong to the angle.
    if not words or any(map(_NOT_A_UNIT.fullmatch, words)) or is_argument or not _is_unit(match[2]):
        return Quantity(text)
    if words[0] in ("squared", "cubed"):
        return Quantity(text)
    numerator, *denominators = re.split(r"/|\bper\b", suffix.lower())
    unit, _, per = (_find_unit(numerator) or "").partition("/")
    return Quantity(
        amount=match[1],
        magnitude=math.prod(_MAGNITUDES.get(word, 1) for word in words),
        unit=unit or None,
        per=per or next(map(_find_unit, denominators), None),
        words=frozenset(word.removesuffix("s") for word in words if word not in _MAGNITUDES),
    )


def parse_amount(text: str) -> Number | None:
    """Read normalized text that is one number, with or without a unit."""
    if number := parse_number(text):
        return number
    quantity = parse_quantity(unwrap_text(text))
    number = parse_number(quantity.amount)
    return number.times(quantity.magnitude) if number else None


def _find_unit(text: str) -> str | None:
    """Find the first known unit in lowercase text, and give it its power: "square feet" is ft^2."""
    words = re.findall(r"%|[^\W\d_]+", text)
    unit = next(filter(None, (_UNITS.get(word) or _UNITS.get(word.removesuffix("s")) for word in words)), None)
    powers = [*re.findall(r"\^\{?([23])", text), *(_POWERS[word] for word in words if word in _POWERS)]
    return f"{unit}^{powers[0]}" if unit and powers else unit


def _is_unit(start: str) -> bool:
    """Tell whether what follows an amount starts a unit, and is not a product of variables, as in 2ab."""
    word = start.strip()
    if not word.isalpha() or not word.isascii():
        return True
    if word in ("mm", "mg", "mi", "am", "pm", "in"):
        return start != word
    return word.lower() in _UNITS or word in ("st", "nd", "rd", "th") or (start != word and len(word) > 2)
