"""The built-in calculator tool. It evaluates the syntax tree of an expression, and runs no code."""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

_MAX_CHARACTERS = 500
_MAX_BITS = 4096
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS = {name: getattr(math, name) for name in ("sqrt", "exp", "log", "sin", "cos", "tan", "floor", "ceil")}
_FUNCTIONS |= {"abs": abs, "min": min, "max": max}
_CONSTANTS = {"pi": math.pi, "e": math.e}


# Its docstring is the tool's schema, which the policy reads.
def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Such as (3 + 4) * 2 ** 5 / sqrt(2)
    """
    if len(expression) > _MAX_CHARACTERS:
        raise ValueError(f"the expression has more than {_MAX_CHARACTERS} characters")
    value = _evaluate(ast.parse(expression.strip().replace("^", "**"), mode="eval").body)
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def _evaluate(node: ast.expr) -> int | float:
    match node:
        case ast.Constant(value=int() | float() as number):
            value = number
        case ast.Name(id=name) if name in _CONSTANTS:
            value = _CONSTANTS[name]
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_evaluate(operand))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            first, second = _evaluate(left), _evaluate(right)
            if isinstance(op, ast.Pow) and first and second * math.log2(abs(first)) > _MAX_BITS:
                raise ValueError("the result is too large")
            value = _OPERATORS[type(op)](first, second)
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
            value = _FUNCTIONS[name](*map(_evaluate, arguments))
        case _:
            raise ValueError(f"{ast.unparse(node)} is not arithmetic")
    if isinstance(value, complex) or (value.bit_length() > _MAX_BITS if isinstance(value, int) else math.isinf(value)):
        raise ValueError("the result is too large, or not real")
    return value
