"""Comparing two formulas with SymPy, in exact arithmetic. A call may take any time: see `time_limit`."""

import re
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig

from verl_like.rewards.answers.numbers import parse_number

# With its own handling of units and case, the parser reads 2c as 2, and R as r.
_NORMALIZATION = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, boxed="none")
_CONVERSION = ConversionConfig(lowercase_symbols=False)
_DECIMAL = re.compile(r"\d*\.\d*\\overline\{\d+\}|\d*\.\d+(?:[eE][-+]?\d{1,3})?")
_MIXED_NUMBER = re.compile(r"(?<![\d^_.])\d+ ?\\frac\{\d+\}\{\d+\}")
# The parser takes any two numbers side by side for a mixed number, and so 2(3) for 5.
_OF_INTEGERS = r"\\(?:frac|[dt]?binom)\{\d+\}\{\d+\}"
_FACTOR_BEFORE_NUMBER = re.compile(
    rf"(?:(?<![\d^_])\d+(?!\d)|\)|{_OF_INTEGERS})(?= ?(?:\(+(?:[\d/]+|{_OF_INTEGERS})\)|{_OF_INTEGERS}|\d))"
)
# It skips an ellipsis, a prime, a transpose and a number's base. And 5 6 7 is no one number.
_MISREAD = re.compile(r"\\dots|'|\^\{?T|\d_|(?<![\^_])\d \d")
_BARE_COMMAND = re.compile(r"(?<![a-zA-Z\\])(pi|(?:arc)?(?:sin|cos|tan)|ln|log|exp)(?![a-zA-Z])")
_EULER = re.compile(r"(?<![a-zA-Z\\])e(?![a-zA-Z])")
_MAX_DIGITS = 100_000  # Of a power or a factorial that is computed.
_WORKING_DIGITS = 600


def match_formulas(truth: str, answer: str, ratio: Fraction = Fraction(1)) -> bool:
    """Tell whether `truth` is `ratio` times `answer`. Text that is no formula matches nothing."""
    if _EULER.search(truth) and _EULER.search(answer):  # Beside e, 2e-1 is not 0.2.
        truth, answer = _EULER.sub(" e ", truth), _EULER.sub(" e ", answer)
    expected, given = _parse(truth), _parse(answer)
    if expected is None or given is None:
        return False
    tolerance = _find_tolerance(truth, answer)
    if expected.is_Matrix and given.is_Matrix:
        pairs = zip(expected, given, strict=True)
        return expected.shape == given.shape and all(_are_equal(*pair, tolerance) for pair in pairs)
    if isinstance(expected, sympy.Set) and isinstance(given, sympy.Set):
        return expected == given
    if not all(isinstance(each, sympy.Expr) and not each.is_Matrix for each in (expected, given)):
        return False
    return _are_equal(expected, given * sympy.Rational(ratio), tolerance)


def find_ratio_sign(truth: str, answer: str) -> int:
    """Return 1 or -1 if one formula is a positive or a negative constant times the other, and otherwise 0."""
    expected, given = _parse(truth), _parse(answer)
    if not all(isinstance(each, sympy.Expr) and each.free_symbols for each in (expected, given)):
        return 0
    ratio = sympy.simplify(expected / given)
    return int(sympy.sign(ratio)) if ratio.is_number and ratio.is_real else 0


@lru_cache(maxsize=256)
def _parse(text: str) -> Any:
    """Parse and evaluate a formula, with each decimal as the fraction that it spells. Returns None if that fails."""
    text = _write_as_fraction(text)
    for pattern in (_DECIMAL, _MIXED_NUMBER):
        text = pattern.sub(lambda number: _write_as_fraction(number[0]), text)
    if _MISREAD.search(text):
        return None
    text = _FACTOR_BEFORE_NUMBER.sub(r"\g<0> \\cdot ", text)
    text = _BARE_COMMAND.sub(r"\\\1 ", text).replace(r"\gamma", r"\chi_{0}")  # To the parser, gamma is a function.
    try:
        parsed = latex2sympy(
            text, convert_degrees=True, normalization_config=_NORMALIZATION, conversion_config=_CONVERSION
        )
        return _evaluate(sympy.ImmutableMatrix(parsed.doit()) if parsed.is_Matrix else parsed).doit()
    except Exception:  # The parser raises plain Exceptions.
        return None


def _write_as_fraction(text: str) -> str:
    number = parse_number(text)
    return rf"(\frac{{{number.value.numerator}}}{{{number.value.denominator}}})" if number else text


def _evaluate(formula: Any) -> Any:
    """Evaluate from the leaves up, but no number that would fill the memory."""
    if formula.is_Symbol and re.fullmatch("d[a-zA-Z]", formula.name):  # Outside an integral it is no differential.
        return sympy.Mul(*(_evaluate(sympy.Symbol(letter)) for letter in formula.name))
    if formula.is_Symbol:
        return sympy.I if formula.name == "i" else sympy.Symbol(formula.name, real=True)
    if formula.is_Matrix:
        return formula.applyfunc(_evaluate)
    if not formula.args:
        return formula
    arguments = [_evaluate(argument) for argument in formula.args]
    if formula.is_Pow and all(argument.is_number for argument in arguments):
        base, exponent = arguments
        height = max((max(abs(part.p), part.q) for part in base.atoms(sympy.Rational)), default=1)
        if exponent.is_finite and abs(exponent) * (height.bit_length() - 1) > 3 * _MAX_DIGITS:
            raise OverflowError
    if isinstance(formula, sympy.factorial) and arguments[0].is_Integer and arguments[0] > _MAX_DIGITS // 5:
        raise OverflowError
    return formula.func(*arguments)


def _find_tolerance(*texts: str) -> sympy.Rational:
    """Find the relative error that the decimals in the texts may have. It is 0 if none can be a rounding."""
    numbers = filter(None, (parse_number(decimal) for text in texts for decimal in _DECIMAL.findall(text)))
    return sympy.Rational(max((number.error / number.value for number in numbers if number.error), default=0))


def _are_equal(expected: Any, given: Any, tolerance: sympy.Rational) -> bool:
    if expected.has(sympy.nan, sympy.zoo) or given.has(sympy.nan, sympy.zoo):
        return False
    if expected == given:
        return True
    if expected.is_Integer and given.is_Integer:
        return False
    if not (symbols := sorted(expected.free_symbols | given.free_symbols, key=str)):
        return bool(_compare_constants(expected, given, tolerance))
    # Values at a few points refute most wrong answers at once. They prove nothing, unless rounding is allowed.
    points = (
        {symbol: sympy.Rational(start + 6 * index, 11) for index, symbol in enumerate(symbols)} for start in (7, -17)
    )
    results = [_compare_constants(expected.subs(point), given.subs(point), tolerance) for point in points]
    if False in results:
        return False
    return bool(tolerance and all(results)) or sympy.simplify(expected - given) == 0


def _compare_constants(expected: Any, given: Any, tolerance: sympy.Rational) -> bool | None:
    """Tell whether two constants are equal. Returns None if their difference has no numerical value."""
    difference = expected - given
    if difference == 0:
        return True
    parts = difference.evalf(maxn=_WORKING_DIGITS).as_real_imag()
    if not all(part.is_Number and part.is_finite for part in parts):
        return None
    distance, size = max(map(abs, parts)), abs(expected.evalf())
    if distance < tolerance * size:
        return True
    # SymPy adds precision until a digit is significant. So only a difference that cancels to 0 is left with none.
    has_significant_digit = any(part != 0 and part.is_comparable for part in parts)
    return not has_significant_digit and bool(distance * 10 ** (_WORKING_DIGITS // 2) < (size or 1))
