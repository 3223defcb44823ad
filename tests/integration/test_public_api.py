"""What programs may rely on: all that the manual, the examples and the recipes show, and nothing else."""

import importlib
import inspect
import re
import subprocess
import sys
from functools import cached_property

import verl_like
from tests.support.runs import ROOT
from verl_like import algorithms, rewards
from verl_like.config.keys import iter_keys


def arguments(function):
    """Without their types, whose spelling is no promise."""
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))


def shown_code():
    """The architecture's page is for those who work on the package."""
    files = [
        ROOT / "README.md",
        *(each for name in ("docs", "examples", "recipe") for each in (ROOT / name).rglob("*")),
    ]
    for file in files:
        if file.suffix == ".py":
            yield file.read_text()
        elif file.suffix == ".md" and file.name != "architecture.md":
            yield from re.findall(r"```.*?```|`[^`]+`", file.read_text(), re.DOTALL)


def surface():
    code = "\n".join(shown_code())
    words, members = set(re.findall(r"\w+", code)), set(re.findall(r"(?:\w\.|\)\.|`\.?)(\w+)(?=\W)", code))
    names = {
        (each.__name__, name) for each in (verl_like, algorithms, rewards) for name in each.__all__ if name in words
    }
    for module, listed in re.findall(r"from (verl_like[\w.]*) import (\([^)]*\)|.*)", code):
        names |= {(module, name) for name in re.findall(r"\w+", listed)}
    # These come from a Job, so only their methods are public.
    handed_out = {"job": verl_like.Job, "role": verl_like.Model, "stream": verl_like.Stream}
    for module, name in names:
        value = getattr(importlib.import_module(module), name)
        is_opaque = not getattr(value, "__module__", "").startswith("verl_like") or value in handed_out.values()
        is_opaque = is_opaque or value is verl_like.Config or (inspect.isclass(value) and issubclass(value, Exception))
        yield f"{module}.{name}" + ("" if is_opaque else arguments(value))
    for name, kind in (handed_out | {"examples": verl_like.SupervisedLoader, "batch": verl_like.Batch}).items():
        receivers = {"role": "role|actor|critic|reference|teacher", "examples": "stream", "stream": r"stream|\)"}.get(
            name
        )
        used = set(re.findall(rf"(?:{receivers or name})\.(\w+)", code)) if name != "batch" else members
        for member, method in vars(kind).items():
            if member in used and isinstance(method, property | cached_property):
                yield f"verl_like.{kind.__name__}.{member}"
            elif member in used and inspect.isroutine(method) and not member.startswith("_"):
                yield f"verl_like.{kind.__name__}.{member}{arguments(getattr(kind, member))}"
    yield from (f"key {name}" for name, _, _ in iter_keys(verl_like.Config()) if name in code)


def test_the_public_names_and_their_arguments_are_those_on_record():
    assert sorted(surface()) == (ROOT / "tests/public_api.txt").read_text().splitlines()


def test_a_config_is_checked_without_torch_or_ray():
    code = "import sys, verl_like; verl_like.load_config([]); sys.exit('torch' in sys.modules or 'ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
