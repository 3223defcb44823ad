"""Telling a formula in Python's notation from code, before it goes to a parser that calls `eval`."""

import ast
import math
import re

_CHARACTERS = re.compile(r"[0-9A-Za-z\s.+*/()-]{1,4000}", re.ASCII)
_TRIGONOMETRIC = ("sin", "cos", "tan", "cot", "sec", "csc", "sinh", "cosh", "tanh")
_FUNCTIONS = {*_TRIGONOMETRIC, *(f"a{name}" for name in _TRIGONOMETRIC), "exp", "log", "ln", "sqrt", "abs", "Abs"}
_EXPONENTIAL_FUNCTIONS = ("exp", "sinh", "cosh")
_MAX_BITS = 100_000


def is_plain_formula(text: str) -> bool:
    """Tell whether a text has only numbers, letters, arithmetic and elementary functions, and no enormous value.

    Python computes a power such as 9**9**9**9 in compiled code, which no timeout interrupts.
    """
    if not _CHARACTERS.fullmatch(text):
        return False
    try:
        return _bound_bits(ast.parse(text.strip(), mode="eval").body) <= _MAX_BITS
    except (SyntaxError, ValueError, OverflowError, MemoryError, RecursionError):
        return False


def _bound_bits(node: ast.expr) -> float:
    """Estimate from above the bits in a formula's numerator and denominator. Raises ValueError for any other code."""
    match node:
        case ast.Constant(value=int() | float() as value):
            return max(abs(math.log2(value)), 1) if value else 1
        case ast.Name(id=name) if len(name) == 1 or name == "pi":
            return 2
        case ast.UnaryOp(op=ast.UAdd() | ast.USub()):
            return _bound_bits(node.operand)
        case ast.BinOp(op=ast.Pow()):
            return _bound_bits(node.left) * 2 ** _bound_bits(node.right)
        case ast.BinOp():
            return _bound_bits(node.left) + _bound_bits(node.right) + isinstance(node.op, ast.Add | ast.Sub)
        case ast.Call(func=ast.Name(id=name), args=[argument], keywords=[]) if name in _FUNCTIONS:
            return 2 * 2 ** _bound_bits(argument) if name in _EXPONENTIAL_FUNCTIONS else _bound_bits(argument)
    raise ValueError(f"{type(node).__name__} is no part of a formula")
