"""An amount and its unit, as in 5 cm, 50% or 1.5 million dollars."""

import re
from fractions import Fraction
from typing import NamedTuple

from verl_like.rewards.answers.latex import unwrap_text
from verl_like.rewards.answers.numbers import Number, parse_number

# The spellings of each unit that can be told from the others. Any other word, such as "apples", says nothing.
_UNIT_SPELLINGS = (
    "% percent pct",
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
    "cent",
    "usd dollar",
    "am",
    "pm",
)
_UNITS = {spelling: line.split()[0] for line in _UNIT_SPELLINGS for spelling in line.split()}
_MAGNITUDES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_NOT_UNITS = {"or", "and", "not", "to", "plus", "minus", "times", "squared", "cubed", "factorial", "pi", "sqrt"}
_AMOUNT_AND_WORDS = re.compile(
    r"(.*?(?:[\d})]|\\pi))( ?(?:%|\^\\circ|\\text\{[^{}\d]*\})|(?: |(?=[a-zA-Z]{2}))[^\W\d_]+)"
    r"((?:\\text\{[^{}\d]*\}|[^\W\d_]|[ ./'-]|\^\{?[23]\}?)*)"
)
_WITH_BASE = re.compile(r"([\dA-F.]*\d[\dA-F]*)_\{?(\d+)\}?")


class Quantity(NamedTuple):
    """An answer that is split before its unit."""

    amount: str
    magnitude: int = 1  # 1000 for "thousand".
    unit: str | None = None  # None if it has no unit that is known.

    def list_ratios(self, other: "Quantity") -> list[Fraction]:
        """List the ratios of this amount to the other's at which the two quantities are equal."""
        if self.unit and other.unit and self.unit != other.unit:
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
    words = re.findall(r"%|[^\W\d_]+", re.sub(r"\b([ap]) ?\.m\b", r"\1m", suffix.lower()))
    if not words or not _NOT_UNITS.isdisjoint(words) or not _is_unit(match[2]):
        return Quantity(text)
    units = (_UNITS.get(word) or _UNITS.get(word.removesuffix("s")) for word in words)
    return Quantity(match[1], _MAGNITUDES.get(words[0], 1), next(filter(None, units), None))


def parse_amount(text: str) -> Number | None:
    """Read normalized text that is one number, with or without a unit."""
    if number := parse_number(text):
        return number
    quantity = parse_quantity(unwrap_text(text))
    number = parse_number(quantity.amount)
    return number.times(quantity.magnitude) if number else None


def _is_unit(start: str) -> bool:
    """Tell whether what follows an amount starts a unit, and is not a product of variables, as in 2ab."""
    word = start.strip()
    if not word.isalpha() or not word.isascii():
        return True
    if word in ("mm", "mg", "mi", "am", "pm", "in"):
        return start != word
    return word.lower() in _UNITS or word in ("st", "nd", "rd", "th") or (start != word and len(word) > 2)
