"""What programs may rely on."""

import inspect
import subprocess
import sys
from functools import cached_property

import verl_like
from tests.runs import ROOT
from verl_like import algorithms, rewards


def arguments(function):
    """Without their types, whose spelling is no promise."""
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))


def surface():
    # These come from a Job, so only their methods are public.
    handed_out = (verl_like.Model, verl_like.Stream, verl_like.Examples)
    for module in (verl_like, algorithms, rewards):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            is_ours = getattr(value, "__module__", "").startswith("verl_like")
            is_opaque = not is_ours or value in (*handed_out, verl_like.Config, verl_like.Job)
            is_error = inspect.isclass(value) and issubclass(value, Exception)
            yield name if is_opaque or is_error else name + arguments(value)
            if module is verl_like and inspect.isclass(value):
                for member, method in vars(value).items():
                    if isinstance(method, property | cached_property):
                        yield f"{name}.{member}"
                    elif inspect.isroutine(method) and not member.startswith("_"):
                        yield f"{name}.{member}{arguments(getattr(value, member))}"


def test_the_public_names_and_their_arguments_are_those_on_record():
    assert sorted(surface()) == (ROOT / "tests/public_api.txt").read_text().splitlines()


def test_a_config_is_checked_without_torch_or_ray():
    code = "import sys, verl_like; verl_like.load_config([]); sys.exit('torch' in sys.modules or 'ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
