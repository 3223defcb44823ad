"""The rollout engines under test, and models that all of them can run."""

import os
import subprocess
import sys

import pytest

from tests.support.runs import ROOT
from verl_like.platforms import get_platform
from verl_like.platforms.engines import EngineRequirements

# vLLM's CPU attention supports no head_dim under 32.
WIDE = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 128, "initializer_range": 0.08}
REAL = ("vllm", "sglang")


def python(engine):
    """Return the interpreter of the engine's environment."""
    return str(ROOT / f".venv-{engine}/bin/python") if engine in REAL else sys.executable


def case(engine, *values, more=False):
    """A parameter that `make test-engines` runs if it needs vLLM or SGLang; with `more`, only given --exhaustive."""
    marks = []
    if engine in REAL:
        marks.append(pytest.mark.engines)
    if more:
        marks.append(pytest.mark.exhaustive)
    return pytest.param((engine, *values), marks=marks, id="-".join(map(str, (engine, *values))))


def settings(engine):
    """Return the config overrides that select the engine."""
    return [f"rollout.name={engine}", *([f"rollout.python={python(engine)}"] if engine in REAL else [])]


def run_checks(engine, script):
    """Run a script of tests/support with the engine's own interpreter, on a CPU, and assert that it passes."""
    setup = get_platform("cpu").engine_setup(engine, EngineRequirements(["0"], 0.5, True, 1, 1, 1, 1))
    environment = os.environ | setup.environment | {"PYTHONPATH": str(ROOT)}
    command = [python(engine), "-P", ROOT / "tests/support" / script, engine]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
