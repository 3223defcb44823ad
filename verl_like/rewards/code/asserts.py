"""Tests that are Python code: HumanEval's `check` function, and MBPP's list of asserts."""

import ast
import builtins
import secrets
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from verl_like.rewards.code.extraction import extract_program
from verl_like.rewards.code.syntax import list_bound_names, parse, try_parse

_MAX_CACHED_TASKS = 1024  # The responses of a group share one.
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
# Tests may rely on the answer to import these. An answer's own `Counter` could make any two values equal.
_USUAL_IMPORTS = {
    **{name: f"from collections import {name}" for name in ("Counter", "OrderedDict", "defaultdict", "deque")},
    **{name: f"from math import {name}" for name in ("isclose", "inf", "pi")},
    "Decimal": "from decimal import Decimal",
    "Fraction": "from fractions import Fraction",
    "np": "import numpy as np",
    "numpy": "import numpy",
}


class Step(NamedTuple):
    """A piece of the tests' code: a test, or setup for those that follow."""

    source: str
    is_test: bool


@dataclass(frozen=True, kw_only=True)
class AssertTests:
    """A task's tests, as steps that run in order in one namespace."""

    driver = "asserts"

    steps: Sequence[Step]
    names: Sequence[str]  # What the tests take from the answer.
    entry_point: str | None
    prompt: str = ""  # The code that an answer may continue.
    preamble: str  # Runs first on both sides, so it is no secret.
    classes: Sequence[str]  # Those that the preamble defines.
    imports: str  # The tests'. They run before the answer does, so a missing package is not its fault.

    def __len__(self) -> int:
        return sum(step.is_test for step in self.steps)

    def extract_program(self, response: str) -> str | None:
        """Return a response's program, or None if it has none."""
        return extract_program(response, self.prompt, self.entry_point)

    def build_request(self, program: str, start: int) -> tuple[dict[str, Any], Sequence[str]]:
        """Build the driver's request for the tests from `start` on. Also returns what each reports if it passes."""
        steps, num_tests = [], 0
        for step in self.steps:
            num_tests += step.is_test
            if not step.is_test or num_tests > start:
                steps.append((step.source, secrets.token_hex(16) if step.is_test else ""))
        fields = {name: getattr(self, name) for name in ("names", "entry_point", "preamble", "classes", "imports")}
        return fields | {"code": program, "steps": steps}, [token for _, token in steps if token]

    def is_right(self, payload: str, expected: str) -> bool:
        """Tell whether a test that finished has passed."""
        return payload == expected


@lru_cache(_MAX_CACHED_TASKS)
def read_check_function(prompt: str, test: str, entry_point: str, is_split: bool) -> AssertTests:
    """Read HumanEval's form. With `is_split`, each statement of `check` that asserts is a test of its own."""
    preamble = prompt if try_parse(prompt) else f"{prompt.rstrip()}\n    pass\n"
    prompt_tree, tree = parse(preamble, "the ground truth's prompt"), parse(test, "the ground truth's test")
    checks = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == "check"]
    if not checks or not checks[-1].args.args or not _asserts(tree):
        raise ValueError("the ground truth has no tests. Its test must define check(candidate), which asserts.")
    steps = [Step(f"{test}\ncheck({entry_point})", is_test=True)]
    return AssertTests(
        steps=(_split_check(tree, checks[-1], entry_point) if is_split else None) or steps,
        names=[entry_point],
        entry_point=entry_point,
        prompt=prompt if prompt.strip() else "",
        preamble=preamble,
        classes=_list_classes(prompt_tree),
        imports=_unparse(node for node in tree.body if isinstance(node, _IMPORTS)),
    )


@lru_cache(_MAX_CACHED_TASKS)
def read_assert_list(tests: tuple[str, ...], setup: str, entry_point: str | None) -> AssertTests:
    """Read MBPP's form. Without an `entry_point`, the answer must define the names that the tests use and lack."""
    setup_tree = parse(setup, "the ground truth's setup code")
    trees = [parse(test, f"test {number} of the ground truth") for number, test in enumerate(tests, 1)]
    for number, tree in enumerate(trees, 1):
        if not _asserts(tree) or isinstance(tree.body[-1], _DEFINITIONS):
            raise ValueError(f"test {number} of the ground truth asserts nothing. Write it as in assert f(1) == 2.")
    nodes = [node for tree in (setup_tree, *trees) for node in ast.walk(tree)]
    bound = {name for node in nodes for name in list_bound_names(node)}
    free = {node.id for node in nodes if isinstance(node, ast.Name)}.difference(bound, vars(builtins))
    owners = {node.value.id for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)}
    imports = {name: f"import {name}" for name in free & owners & sys.stdlib_module_names}
    imports |= {name: _USUAL_IMPORTS[name] for name in free & _USUAL_IMPORTS.keys()}
    names = free - imports.keys()
    if not (names or entry_point):  # The function has a name that means something else too, as `sum` does.
        called = (node.func for node in ast.walk(trees[0]) if isinstance(node, ast.Call))
        entry_point = next((function.id for function in called if isinstance(function, ast.Name)), None)
        if entry_point is None or entry_point in bound:
            raise ValueError("the ground truth's tests use nothing of the answer. Name its function in entry_point.")
    return AssertTests(
        # The preamble's classes are not defined again, or the tests and the proxy would each have their own.
        steps=[
            Step(_unparse(node for node in setup_tree.body if not _is_shared(node, names)), is_test=False),
            *(Step(test, is_test=True) for test in tests),
        ],
        names=sorted(names.union([entry_point] if entry_point else [])),
        entry_point=entry_point,
        preamble=_unparse(node for node in setup_tree.body if _is_shared(node, names)),
        classes=[node.name for node in setup_tree.body if isinstance(node, ast.ClassDef) and _is_shared(node, names)],
        imports="\n".join(sorted(imports.values())),
    )


def _is_shared(node: ast.stmt, answer_names: set[str]) -> bool:
    """Tell whether a setup statement also runs beside the answer: an import, or a class that can do without it."""
    if isinstance(node, ast.ClassDef):
        return not any(isinstance(each, ast.Name) and each.id in answer_names for each in ast.walk(node))
    return isinstance(node, _IMPORTS)


def _split_check(module: ast.Module, check: ast.FunctionDef, entry_point: str) -> list[Step] | None:
    """Turn the statements of `check` into steps. Returns None if they cannot run outside a function."""
    setup = _unparse(node for node in module.body if not _is_call_of(node, check.name))
    body = [node for node in check.body if not isinstance(node, ast.Assert) or _asserts(node)]  # No `assert True`.
    steps = [Step(ast.unparse(node), _asserts(node) and not isinstance(node, _DEFINITIONS)) for node in body]
    if not steps or not steps[-1].is_test or not all(try_parse(step.source) for step in steps):
        return None
    return [Step(f"{setup}\n{check.args.args[0].arg} = {entry_point}", is_test=False), *steps]


def _asserts(tree: ast.AST) -> bool:
    """Tell whether code has an `assert` that depends on something, a `raise`, or a call such as `assert_allclose`."""
    return any(
        (isinstance(node, ast.Assert) and not (isinstance(node.test, ast.Constant) and node.test.value))
        or isinstance(node, ast.Raise)
        or (
            isinstance(node, ast.Call) and getattr(node.func, "id", getattr(node.func, "attr", "")).startswith("assert")
        )
        for node in ast.walk(tree)
    )


def _is_call_of(node: ast.stmt, name: str) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and ast.unparse(node.value.func) == name


def _list_classes(tree: ast.Module) -> list[str]:
    return [node.name for node in tree.body if isinstance(node, ast.ClassDef)]


def _unparse(statements: Iterable[ast.stmt]) -> str:
    return "\n".join(map(ast.unparse, statements))
