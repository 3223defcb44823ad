"""A vendor's platform: its entry point, and the list of what it may override."""

import inspect
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.support.runs import ROOT
from verl_like import ConfigError
from verl_like.platforms import CPU, Accelerator, Platform
from verl_like.platforms.cuda import CUDA, ROCm
from verl_like.platforms.npu import NPU
from verl_like.platforms.vendor import VENDOR_ATTRIBUTES, VENDOR_METHODS, load_vendor_platform

DOCS = (ROOT / "docs/platforms.md").read_text().partition("## Another vendor's")[2].partition("\n## ")[0]
VENDOR = """
from verl_like.platforms import CPU, Build

class Toy(CPU):
    ray_resource = "TOY"
    megatron_environment = {"TOY_QUEUES": "1"}
    builds = {"megatron": Build("toy-megatron", ("toy_megatron", "megatron.core"), {"TOY_KERNELS": "on"})}

    def device_count(self):
        return 2

    def peak_memory(self):
        return 7 * 2**30
"""
ITS_MEGATRON = (
    "import os\nopen(os.environ['TOY_NOTES'], 'a').write(os.environ['TOY_KERNELS'] + os.environ['TOY_QUEUES'])\n"
)
PROJECT = """
[project]
name = "toy"
version = "1"
entry-points."verl_like.platforms".toy = "toy:Toy"
[tool.setuptools]
py-modules = ["toy", "toy_megatron"]
"""


@pytest.mark.cluster
def test_a_vendors_platform_is_found_by_its_entry_point_and_trains_with_its_own_build(run, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for name, text in {"toy.py": VENDOR, "toy_megatron.py": ITS_MEGATRON, "pyproject.toml": PROJECT}.items():
        (source / name).write_text(text)
    offline = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", site, source], check=True)
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "TOY_NOTES": str(tmp_path / "notes")}
    result = run.process("trainer.device=auto", "trainer.launcher=ray", "actor.strategy=megatron", env=environment)
    assert result.returncode == 0, result.stderr
    assert run.metrics[1]["perf/max_memory_allocated_gb"] == 7 and run.metrics[1]["actor/grad_norm"] > 0
    assert (tmp_path / "notes").read_text() == "on1on1"  # A worker for each of its devices.


def load(cls):
    return load_vendor_platform(SimpleNamespace(name="acme", value="acme_verl:Acme", load=lambda: cls))


def test_the_documented_example_loads():
    namespace = {"__name__": "acme_verl"}
    exec(re.search(r"```python\n(.*?)```", DOCS, re.DOTALL)[1], namespace)
    platform = load(namespace["Acme"])
    assert (platform.name, platform.ray_resource, platform.is_cpu) == ("acme", "ACME", False)
    assert platform.device_count() == 0  # Its build of torch is not installed.


def test_the_docs_list_exactly_what_may_be_overridden():
    rows = re.findall(r"(?m)^\| `(\w+)(?:\((.*?)\))?` \|", DOCS)
    assert [name for name, _ in rows] == [*VENDOR_ATTRIBUTES, *VENDOR_METHODS]
    for name, documented in rows[len(VENDOR_ATTRIBUTES) :]:
        _, *parameters = inspect.signature(getattr(Accelerator, name)).parameters
        assert documented == ", ".join(parameters)
    assert all(hasattr(CUDA, name) for name in VENDOR_ATTRIBUTES)


@pytest.mark.parametrize("base", [Accelerator, CPU, CUDA])
def test_everything_listed_may_be_overridden_and_new_names_may_be_added(base):
    members = dict.fromkeys([*VENDOR_ATTRIBUTES, *VENDOR_METHODS, "own_helper", "_own_state"])
    assert load(type("Acme", (base,), members | {"__init__": lambda self: base.__init__(self)})).name == "acme"


class Mixin:
    def synchronize(self):
        pass


class SetsItOnTheInstance(CPU):
    def __init__(self):
        super().__init__()
        self.kernels = None


@pytest.mark.parametrize(
    ("cls", "names"),
    [
        (type("Acme", (Accelerator,), {"attention": None, "saturating_tokens": 1}), "attention, saturating_tokens"),
        (type("Acme", (CUDA,), {"_get_uuid": None}), "_get_uuid"),
        (type("Acme", (Mixin, Accelerator), {}), "synchronize"),
        (SetsItOnTheInstance, "kernels"),
    ],
)
def test_any_other_override_is_refused_by_name_with_the_list(cls, names):
    with pytest.raises(ConfigError, match=rf"acme, from acme_verl:Acme, overrides {names}\. ") as raised:
        load(cls)
    assert all(name in str(raised.value) for name in (*VENDOR_ATTRIBUTES, *VENDOR_METHODS))


@pytest.mark.parametrize(("cls", "message"), [(dict, "is not a platform"), (Platform, "does not load")])
def test_an_entry_point_that_gives_no_platform_is_named(cls, message):
    with pytest.raises(ConfigError, match=f"acme_verl:Acme, {message}"):
        load(cls)


@pytest.mark.parametrize("cls", [CPU, CUDA, ROCm, NPU, Accelerator])
def test_an_unlisted_method_is_final_unless_a_built_in_platform_overrides_it(cls):
    for name in dir(cls):
        member = inspect.getattr_static(cls, name)
        function = member.fget if isinstance(member, property) else member
        if name.startswith("_") or not inspect.isfunction(function):
            continue
        if name in VENDOR_METHODS:
            assert not hasattr(function, "__final__"), name
        elif not hasattr(function, "__final__"):
            assert any(inspect.getattr_static(built_in, name) is not member for built_in in (CPU, CUDA)), name
