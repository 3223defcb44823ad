"""The calculator and the check of an answer that the example agents share."""

import operator
import re

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def evaluate(expression: str) -> str:
    """Work out a sum, difference or product of two whole numbers, or say why not."""
    if not (parts := re.fullmatch(r"\s*(\d{1,99})\s*([-+*])\s*(\d{1,99})\s*", expression)):
        return "Write two whole numbers with +, - or * between them."
    return str(OPERATORS[parts[2]](int(parts[1]), int(parts[3])))


def states(answer: str, result: int) -> bool:
    """Whether the last number of an answer is the result."""
    return re.findall(r"-?\d+", answer)[-1:] == [str(result)]
