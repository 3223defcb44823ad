"""Installed elsewhere, with no checkout in sight, it trains."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.runs import ROOT


def run_script(directory, script, *arguments, **programs):
    """With these shell programs in place of the real ones. The call of each is logged."""
    (directory / "bin").mkdir(exist_ok=True)
    for name, body in programs.items():
        (program := directory / "bin" / name).write_text(
            f'#!/bin/sh\necho "{name} $* $CPATH" >>{directory}/log\n{body}'
        )
        program.chmod(0o755)
    environment = {"PATH": f"{directory}/bin:/usr/bin:/bin", "PYTHON": str(directory / "bin/python")}
    result = subprocess.run([ROOT / "scripts" / script, *arguments], env=environment, capture_output=True, text=True)
    return result, (directory / "log").read_text().splitlines()


def test_an_engine_is_installed_for_a_gpu_with_its_kernels(tmp_path):
    assert (
        run_script(tmp_path, "install_engine.sh", "vllm", tmp_path, python="", vllm="")[1][-1]
        == "vllm download-kernels "
    )
    result, calls = run_script(tmp_path, "install_engine.sh", "sglang", tmp_path, python='[ "$2" != uv ]')
    assert "sglang==1.0.1 psutil --prerelease=allow" in calls[-1] and "a mirror may lag" in result.stderr


def test_transformer_engine_is_compiled_with_pips_cudnn_or_not_at_all(tmp_path):
    python = f'case "$2" in *torch*) echo 13;; *nvidia*) echo {tmp_path}/nvidia;; esac'
    programs = {"python": python, "nvcc": 'case "$CPATH" in *cudnn*) ;; *) exit 1;; esac'}
    result, calls = run_script(tmp_path, "install_megatron.sh", **programs)
    assert result.returncode == 2 and "nvidia-cudnn-cu13" in result.stderr and "pip install" not in "".join(calls)
    for library in ("cudnn", "nccl"):
        (tmp_path / "nvidia" / library / "include").mkdir(parents=True)
    build = run_script(tmp_path, "install_megatron.sh", **programs)[1][-1]
    assert "transformer-engine[core_cu13" in build and build.endswith(f"nccl/include:{tmp_path}/nvidia/cudnn/include")


@pytest.mark.parametrize(("cuda", "package"), [("12", "flash-attn-4=="), ("13", "flash-attn-4[cu13]=="), ("", None)])
def test_flash_attention_is_installed_for_torchs_cuda_or_not_at_all(tmp_path, cuda, package):
    result, calls = run_script(tmp_path, "install_flash_attention.sh", python=f"echo {cuda}")
    if package:
        assert result.returncode == 0 and f"pip install --no-cache-dir {package}" in calls[-1]
    else:
        assert result.returncode == 2 and "CUDA 12 or 13" in result.stderr and len(calls) == 1


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
@pytest.mark.cluster
def test_an_installed_copy_trains(run, tmp_path, origin):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "verl_like", source / "verl_like", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "main_ppo.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip, offline = [sys.executable, "-m", "pip"], ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    if origin == "wheel":
        subprocess.run([*pip, "wheel", *offline, "--wheel-dir", tmp_path, source], check=True)
        [requirement] = tmp_path.glob("*.whl")
    else:
        for step in (
            ["init", "-q"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=", "commit", "-qm", "all"],
        ):
            subprocess.run(["git", *step], cwd=source, check=True)
        requirement = f"git+{source.as_uri()}"
    subprocess.run([*pip, "install", *offline, "--target", site, requirement], check=True)
    shutil.rmtree(source)

    (tmp_path / "where.py").write_text(
        "def compute_score(solution_str):\n"
        "    import verl_like\n"
        "    return {'score': len(solution_str), 'package': verl_like.__file__}\n"
    )
    settings = [
        f"custom_reward_function.path={tmp_path}/where.py",
        "--config-name",
        "quickstart",
        "data.val_files=null",
    ]
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    result = run.process(*settings, env=os.environ | {"PYTHONPATH": path})
    assert result.returncode == 0, result.stderr
    assert run.samples(1)[0]["package"].startswith(str(site)) and run.metrics[1]["actor/grad_norm"] > 0
