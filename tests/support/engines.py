"""The engines under test, and models that all of them can run."""

import sys

import pytest

from tests.support.runs import ROOT

# vLLM's CPU attention has no head under 32.
WIDE = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 128, "initializer_range": 0.08}
REAL = ("vllm", "sglang")


def python(engine):
    return str(ROOT / f".venv-{engine}/bin/python") if engine in REAL else sys.executable


def case(engine, *values, more=False):
    """A parameter that `make test-engines` runs if it needs vLLM or SGLang; with `more`, only given --exhaustive."""
    marks = [pytest.mark.engines] * (engine in REAL) + [pytest.mark.exhaustive] * more
    return pytest.param((engine, *values), marks=marks, id="-".join(map(str, (engine, *values))))


def settings(engine):
    return [f"rollout.name={engine}", *([f"rollout.python={python(engine)}"] if engine in REAL else [])]
