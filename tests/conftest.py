import asyncio
import gc
import importlib
import os
import sys
import tarfile
from functools import cache
from pathlib import Path

import omegaconf.base
import psutil
import pytest
import torch

from tests.support import engines, tiny
from tests.support.oracle import PRECISIONS
from tests.support.runs import Run
from verl_like.cluster import Pool
from verl_like.platforms import get_platform
from verl_like.platforms.precision import ieee_float32
from verl_like.platforms.triton import TritonKernels

# Tiny tensors gain nothing from threads, and several workers then share the cores well.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)  # For child processes. This one has `ieee_float32`.
torch.set_num_threads(1)
# Every config has the same few interpolations, and parsing them anew takes a quarter of the time of loading it.
omegaconf.base.parse = cache(omegaconf.base.parse)


def pytest_addoption(parser):
    parser.addoption(
        "--device", default="cpu", help="the platform of the contract suites, or simulated, or Triton's interpreter"
    )
    parser.addoption("--dtype", default="float32", choices=list(PRECISIONS), help="of those that take `precision`")
    parser.addoption("--exhaustive", action="store_true", help="also run the combinations that CI has no time for")
    parser.addoption("--write-docs", action="store_true", help="have the sweep of families write its table")


def pytest_configure(config):
    if config.getoption("--device") == "simulated":
        importlib.import_module("tests.support.simulated_device")
    if config.getoption("--device") == "interpreter":
        os.environ["TRITON_INTERPRET"] = "1"
        get_platform("cpu").kernels = TritonKernels("cpu")


def pytest_collection_modifyitems(config, items):
    is_simulated, is_interpreted = (config.getoption("--device") == name for name in ("simulated", "interpreter"))

    def is_wanted(item):
        if item.get_closest_marker("exhaustive") and not config.getoption("--exhaustive"):
            return False
        if is_interpreted:  # Its `tl.dot` is wrong in bfloat16, and it runs one program at a time.
            given = item.callspec.params if hasattr(item, "callspec") else {}
            is_ours = given.get("dtype") is not torch.bfloat16 and given.get("kernels") != "plain"
            return is_ours and given.get("copies", 1) == 1 and bool(item.get_closest_marker("triton"))
        if item.get_closest_marker("triton") and not item.get_closest_marker("contract"):
            return False
        if not is_simulated:
            return not item.get_closest_marker("simulated")
        # Megatron names CUDA itself, and another process would not have this device.
        return "megatron" not in item.name and "hf-process" not in item.name

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def pytest_runtest_setup(item):
    freeze_heap(item.path, len(sys.modules) // 100)
    if marker := item.get_closest_marker("engines"):  # Its arguments name other virtual environments than theirs.
        for name in marker.args or engines.REAL:
            if not (engines.ROOT / f".venv-{name}/bin/python").exists():
                pytest.skip(f"needs .venv-{name}, which `make test-engines` installs")


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would walk all that has been imported.


def collect_all():
    """A cycle through autograd's nodes becomes garbage only once an earlier collection has freed its tensors."""
    while gc.collect():
        pass


@cache
def freeze_heap(file, hundreds_of_modules):
    """Freeze again for each file and after a large import, since every run ends with a full collection."""
    collect_all()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_idle_pollers():
    """A Megatron model that is garbage keeps its process groups, whose threads poll."""
    yield
    if psutil.Process().num_threads() > 50:
        collect_all()


@pytest.fixture(scope="session")
def platform(request):
    platform = get_platform(
        request.config.getoption("--device").replace("simulated", "cuda").replace("interpreter", "cpu")
    )
    if not platform.device_count():
        pytest.exit(f"There is no {platform.name} device here.", returncode=2)
    platform.compiles_layers = False  # It takes seconds for each model, so a test asks for it.
    with ieee_float32():  # The tolerances leave no room for TF32.
        yield platform


@pytest.fixture(scope="session")
def precision(request):
    return PRECISIONS[request.config.getoption("--dtype")]


@pytest.fixture(scope="session")
def model_path(tmp_path_factory):
    @cache
    def build(family="llama", **changes):
        return tiny.save_model(tmp_path_factory.mktemp(family), family, **changes)

    return build


@pytest.fixture
def run(tmp_path, model_path, platform):
    return Run(tmp_path / "run", model_path(), platform.name)


@pytest.fixture
def local_pool(platform):
    with asyncio.Runner() as runner, Pool(platform, runner.get_loop(), launcher="local") as pool:
        yield pool


@pytest.fixture(scope="session")
def shared():
    path = Path(__file__).parents[2] / "shared"
    if not (path / "data").is_dir():
        pytest.skip("the reference data is not beside this checkout")
    return path


@pytest.fixture
def format_1(tmp_path):
    """What commit db67e7f stored. tests/stored/README.md says what is in it."""
    for file in Path(__file__).with_name("stored").glob("format_1*.tar.xz"):
        with tarfile.open(file) as archive:
            archive.extractall(tmp_path / "format_1", filter="data")
    return tmp_path / "format_1"


@pytest.fixture
def isolated():
    if not os.environ.get("VERL_LIKE_TEST_ISOLATED"):
        pytest.skip("needs loopback as the only network, which .ci/isolated arranges where it can")
