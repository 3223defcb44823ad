"""When two answers are the same. Each line of a table is a ground truth and an answer."""

import random
from decimal import Decimal, localcontext
from fractions import Fraction

import pytest

from tests.support.matrices import more
from verl_like.rewards import compute_score

EQUAL = {
    "tiny": r"""
        \frac{1}{2^{41}} | 2^{-41}
        0.00000003 | 3\times10^{-8}
        0.00000003 | \frac{3}{10^8}
        1e-05 | 0.00001
        2^{100} | 1267650600228229401496703205376
    """,
    "sequences": r"""
        1, 2, \ldots, n | 1,2,...,n
        1+2+\cdots+n | 1+2+\ldots+n
    """,
    "decimals": r"""
        \frac13 | 0.333333
        \frac13 | 0.\overline{3}
        \pi | 3.14159265
        \sqrt2 | \sqrt{2} \approx 1.41
        0.3 | 0.1+0.2
        0.3 | 0.30000000000000004
        \frac{x}{3} | 0.333333x
        1250,5 | 1250.5
    """,
    "units": r"""
        50\% | 50
        50\% | \frac{1}{2}
        1,\!000 | 1\,000
        \$18.90 | 18.9
        5\text{ cm} | 5 centimeters
        12\pi | 12\pi \text{ cm}^2
        5000000 | 5 \text{ million}
        45^{\circ} | 45 \text{ degrees}
        \text{4:30 p.m.} | 4:30 \text{ pm}
        52_8 | 52_{8}
    """,
    "collections": r"""
        (1,2) | y=2, x=1
        (1,100) | \left( 1, 100 \right)
        -2,1 | x=1 \text{ or } x=-2
        \{(1,2),(3,4)\} | (3,4),(1,2)
        \{1\pm\sqrt5,-2\} | -2, 1+\sqrt5,1-\sqrt5
        (-\infty,1)\cup(2,\infty) | x>2 \text{ or } x<1
        (-\infty,1)\cup(1,\infty) | \mathbb{R}\setminus\{1\}
        \begin{pmatrix}1/2\\3\end{pmatrix} | \begin{bmatrix} 0.5 \\ 3 \end{bmatrix}
    """,
    "relations": r"""
        x=5 | 5
        5 | 2+3=5
        1<x\le2 | (1,2]
        x\in[-2,7] | 7\geq x\geq -2
        x>3 | 2x>6
        y=2x+3 | 2x-y+3=0
    """,
    "formulas": r"""
        6 | 2(3)
        1 | 2(0.5)
        60 | \binom{4}{2}\binom{5}{2}
        1\frac{4}{5} | \frac95
        2i | (1+i)^2
        1+\sqrt2 | \sqrt{3+2\sqrt2}
        \frac{1}{2} | \sin 30^\circ
        3 | \log_2 8
        \binom{n}{2} | \frac{n(n-1)}{2}
        2\sqrt{3} | 2√3
        2e-1 | -1+2e
        xy | yx
    """,
    "words": r"""
        \text{Evelyn} | evelyn
        \text{(C)} | \textbf{(C)}\ 12
        \textbf{(C)}\ 12 | 12
        12 | \textbf{(C)}\ 12
    """,
    "styles": r"""
        5 | \boldsymbol{5}
        5 | \textcolor{red}{5}
        5 | \texttt{5}
        2\sqrt3 | \mathbf{2\sqrt{3}}
        0.5 | \mathbf{\frac{1}{2}}
        60 | 60^{o}
        \begin{pmatrix}1\\2\end{pmatrix} | \begin{pmatrix} 1 \\[6pt] 2 \end{pmatrix}
    """,
    "notations": r"""
        \{x|1<x<2\} | (1,2)
        (-\infty,0)\cup[1,\infty) | \{x \mid x<0 \text{ or } x\ge1\}
        1:2:3 | 2 : 4 : 6
        -2 | \sqrt[3]{-8}
        864\mbox{ inches}^2 | 864 \text{ square inches}
        60 mph | 60 \text{ miles per hour}
        50000 | 5万
    """,
}
UNEQUAL = {
    "tiny": r"""
        \frac{1}{2^{41}} | \frac{1}{2^{40}}
        \frac{1}{2^{61}} | \frac{1}{2^{60}}
        0.00000007 | 3\times10^{-8}
        0.0 | 1e-9
        e^{-100} | e^{-101}
        1 | \sqrt{1+10^{-200}}
        \frac{\pi}{10^{20}} | \frac{\pi}{10^{21}}
        (0.000000001,1) | (0.000000002,1)
        [0,10^{-20}) | [0,10^{-21})
        x=\frac{1}{2^{60}} | x=\frac{1}{2^{61}}
        7 | 10^{2000}(\sin^2 1+\cos^2 1-1)
    """,
    "sequences": r"""
        1, 2, \ldots, n | 2, 4, \ldots, 2n
        1, 2, \ldots, n | 1, 2, n
        2 | 2, 4, \ldots, 2n
        1+2+\cdots+n | 1+2+n
    """,
    "decimals": r"""
        \frac13 | 0.333
        \frac13 | 0.333335
        \pi | \frac{355}{113}
        1000000.0 | 1000001
        123456.7 | 123456.8
        0.5 | 0.500001
        \frac{x}{3} | 0.33x
        1250,5 | 1250
    """,
    "units": r"""
        50\% | 0.5\%
        5\text{ cm} | 5 \text{ m}
        5 | 5 \text{ million}
        5 | 5 \text{ or more}
        2 | 2c
        52_8 | 52_9
        4:30 | 2:15
        12 April | 12 March
        2020-02-01 | 2020-01-02
    """,
    "collections": r"""
        (1,2) | (2,1)
        (1,2) | [1,2]
        1,2 | 1,20
        1 | 1,2
        x=1,y=2 | x=2,y=1
        1\pm\sqrt{19} | 1+\sqrt{19}
        \begin{pmatrix}1&2\\3&4\end{pmatrix} | \begin{pmatrix}1&3\\2&4\end{pmatrix}
    """,
    "relations": r"""
        x=5 | y=5
        1<x\le2 | 1<x<2
        x>3 | -2x>-6
        x>3 | 3
        5x-7y+4=0 | 0
    """,
    "formulas": r"""
        5 | 2(3)
        18 | 5 6 7
        R+r | 2r
        f'(x) | f(x)
        100-x | \lvert x-100\rvert
        1 | \frac{1}{0}
        0.5 | 10^{10^{10}}
    """,
    "words": r"""
        no | on
        C | (C) or (D)
        A. Lincoln | A. Hamilton
        12 | (C) 13
    """,
    "notations": r"""
        \{x|1<x<2\} | (1,2]
        \{x|y>1\} | (1,\infty)
        1:2:3 | 1:3:2
        1:2:3 | 1:6
        R | r
        20\text{ m} | 20\text{ m}^2
        20\text{ m/s} | 20\text{ m/h}
        3 | 3 \text{ fourths}
        5 | 5 \text{ squared}
        5 | 5 \text{ millions}
    """,
}


def score(truth, answer):
    return compute_score("HuggingFaceH4/MATH-500", rf"\boxed{{{answer}}}", truth)


def list_with_score(table, wanted):
    return [line.strip() for line in table.strip().splitlines() if score(*line.strip().split(" | ")) == wanted]


@pytest.mark.parametrize("kind", EQUAL)
def test_other_spellings_of_an_answer_are_right(kind):
    assert list_with_score(EQUAL[kind], 0) == []


@pytest.mark.parametrize("kind", UNEQUAL)
def test_other_answers_are_wrong_however_near(kind):
    assert list_with_score(UNEQUAL[kind], 1) == []


def spell(value, rng):
    """Write a fraction exactly, in one of several ways."""
    top, bottom, factor = value.numerator, value.denominator, rng.randint(2, 9)
    return rng.choice(
        [
            f"{top}/{bottom}",
            rf"\dfrac{{{top * factor}}}{{{bottom * factor}}}",
            rf"{top} \cdot {bottom}^{{-1}}",
            rf"{factor} + \frac{{{top - factor * bottom}}}{{{bottom}}}",
            rf"x = \frac{{{top}}}{{{bottom}}}",
        ]
    )


@pytest.mark.parametrize("count", [25, more(1500)])
def test_exact_numbers_compare_as_fractions_do_and_decimals_by_their_digits(count):
    rng = random.Random(0)
    for _ in range(count):
        value = Fraction(rng.randint(1, 999), rng.randint(1, 999)) * Fraction(10) ** rng.randint(-30, 30)
        value *= rng.choice([1, -1])
        other = rng.choice([value, value, -value, value * 2, value * (1 + Fraction(1, 10 ** rng.randint(1, 40)))])
        truth, answer = spell(value, rng), spell(other, rng)
        assert score(truth, answer) == (value == other), (truth, answer)

        with localcontext(prec=rng.choice([1, 2, 3, 4, 7, 9, 12])) as context:
            rounded = Decimal(value.numerator) / value.denominator
        digits = rounded.normalize().as_tuple().digits
        is_right = Fraction(rounded) == value or len(digits) >= 7
        if is_right or context.prec <= 4:
            assert score(truth, f"{rounded:e}") == is_right, (truth, rounded)
        assert score(truth, f"{rounded * Decimal('1.0001'):.9e}") == 0 or context.prec <= 4, (truth, rounded)
