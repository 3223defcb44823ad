"""`verl-like doctor`, on a healthy machine and with injected faults."""

import copy
import json
import runpy
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from tests.support import engines
from tests.support.runs import ROOT
from tests.support.sandbox import WHY_NO_SANDBOX
from verl_like.cli.commands import run_doctor
from verl_like.compat.guard import TESTED_VERSIONS
from verl_like.platforms import cuda
from verl_like.platforms.cpu import attention
from verl_like.training.fsdp import FSDPEngine
from verl_like.training.fsdp.optimizer import ShardedOptimizer

LOCAL = "trainer.launcher=local"


@pytest.fixture
def doctor(tmp_path):
    """A function that runs doctor, and returns its exit status and its checks by name."""

    def run(*settings):
        status, output = 0, tmp_path / "doctor.json"
        try:
            run_doctor([f"doctor.output={output}", f"trainer.default_local_dir={tmp_path / 'run'}", *settings])
        except SystemExit as stopped:
            status = stopped.code
        checks = json.loads(output.read_text())["checks"]
        assert all(check.keys() == {"name", "status", "detail"} for check in checks)
        return status, {check["name"]: check for check in checks}

    return run


def names_with_status(status, checks):
    return [name for name, check in checks.items() if check["status"] == status]


def test_a_healthy_machine_passes_and_an_untested_version_is_a_warning(doctor, tmp_path, monkeypatch, capsys):
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "2.15.0+cu130" if name == "torch" else version(name))
    status, checks = doctor(LOCAL)
    assert checks.pop("sandbox")["status"] == ("skipped" if WHY_NO_SANDBOX else "passed")
    assert status == 0 and names_with_status("passed", checks) == list(checks)
    assert {"collective", "kernel (attention)", "weight sync", "train and save", "resume"} < checks.keys()
    assert "Warning: torch 2.15.0+cu130 is outside the tested range, 2.11 to 2.14" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["doctor.json"]


@pytest.mark.cluster
@pytest.mark.parametrize(
    "case",
    [
        engines.case("hf", "actor.strategy=megatron actor.megatron.tensor_model_parallel_size=2", more=True),
        engines.case("hf", "actor.expert_parallel_size=2 rollout.n_gpus_per_node=1", more=True),
        engines.case("vllm", "rollout.tensor_model_parallel_size=2", more=True),
        engines.case("sglang", "actor.param_offload=true", more=True),
    ],
)
def test_it_tests_the_users_own_layout_and_engine(doctor, case):
    if "megatron" in case[1]:
        pytest.importorskip("megatron.core")
    status, checks = doctor("trainer.n_gpus_per_node=2", *engines.settings(case[0]), *case[1].split())
    assert (status, names_with_status("failed", checks)) == (0, []) and "over 2" in checks["collective"]["detail"]
    assert checks["weight sync"]["detail"].startswith(case[0])
    assert ("megatron" in case[1]) == ("on megatron" in checks["train and save"]["detail"])


def test_faults_that_leave_training_possible_are_each_named(doctor, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", str(tmp_path / "none"))
    monkeypatch.setattr(attention, "load_library", attention.load_library.__wrapped__)
    status, checks = doctor(LOCAL, "rollout.name=vllm", f"trainer.default_local_dir={tmp_path / 'file/run'}")
    remedies = {
        "run directory": "Set trainer.default_local_dir",
        "kernel (attention)": "Install g++",
        "weight sync": "Run scripts/install_engine.sh vllm",
    }
    assert status == 1 and {*remedies} <= {*names_with_status("failed", checks)}
    assert all(remedy in checks[name]["detail"] for name, remedy in remedies.items())
    assert checks["resume"]["status"] == "passed"


def test_a_missing_network_interface_stops_it_with_the_remedy(doctor, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nothing0")
    status, checks = doctor(LOCAL)
    assert (status, names_with_status("failed", checks)) == (1, ["workers"]) and "resume" in names_with_status(
        "skipped", checks
    )
    assert "nothing0" in checks["workers"]["detail"] and "Set GLOO_SOCKET_IFNAME" in checks["workers"]["detail"]


def test_a_gpu_that_torch_cannot_use_fails_the_device_check(doctor, tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(cuda, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(cuda.torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    status, checks = doctor(LOCAL)
    assert (status, names_with_status("failed", checks)) == (1, ["device"])
    assert "There is an NVIDIA GPU" in checks["device"]["detail"]


def test_a_stale_weight_sync_and_a_lost_optimizer_state_are_found(doctor, monkeypatch):
    weights, state, first = FSDPEngine.weights, ShardedOptimizer.state, {}

    def stale_in_the_first_job(self, *part):
        is_first = first.setdefault("engine", self) is self and self._optimizer
        return (
            (name, first.setdefault(name, each.clone()) if is_first else each) for name, each in weights(self, *part)
        )

    monkeypatch.setattr(FSDPEngine, "weights", stale_in_the_first_job)
    monkeypatch.setattr(ShardedOptimizer, "state", lambda self: state(self if self._steps else copy.deepcopy(self)))
    status, checks = doctor(LOCAL)
    assert (status, names_with_status("failed", checks)) == (1, ["weight sync", "resume"])
    assert "disagrees with the actor" in checks["weight sync"]["detail"]


def test_an_output_that_cannot_be_written_is_refused_at_once(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_doctor([f"doctor.output={tmp_path}"])
    assert f"doctor.output={tmp_path} cannot be written" in capsys.readouterr().err


def test_dependency_ranges_are_bounded_and_admit_the_tested_versions_and_the_engines_pins():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ranges = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    pins = {"torch": ["2.14.0", "2.15.0"], "transformers": ["5.19.0", "5.25.1"], "ray": []}
    for name, pinned in pins.items():
        assert all(version in ranges[name] for version in (*TESTED_VERSIONS[name], *pinned))
        assert f"{TESTED_VERSIONS[name][1].partition('.')[0]}.99" not in ranges[name]


def test_the_gpu_command_goes_on_after_a_stage_that_fails_or_times_out(tmp_path, monkeypatch):
    main, results = runpy.run_path(str(ROOT / "scripts/check_gpu.py"))["main"], tmp_path / "results.json"
    stages = {
        "bad": ["-c", "1 / 0"],
        "late": ["-c", "import time; time.sleep(99)"],
        "step_time": ["-c", "import json, sys; print(json.load(open(sys.argv[1]))['bad']['status'])", str(results)],
    }
    patches = {"build_commands": lambda *_: stages, "BUNDLE": tmp_path / "none", "UNTIMED_STAGES_FRACTION": 0.04}
    assert patches.keys() <= main.__globals__.keys()  # Or a renamed one would let the real stages run.
    main.__globals__.update(patches)
    monkeypatch.setattr(sys, "argv", ["check_gpu.py", "--output", str(tmp_path), "--minutes", "1"])
    with pytest.raises(SystemExit, match="True"):
        main()
    found = {name: (stage["status"], stage["last_line"]) for name, stage in json.loads(results.read_text()).items()}
    assert found["bad"] == ("failed", "ZeroDivisionError: division by zero") and found["late"][0] == "timed out"
    assert found["step_time"] == ("passed", "failed")
