"""Platforms other than the one that the tests run on, and the networking helpers."""

import socket
import sys
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch

from verl_like import ConfigError, load_config
from verl_like.job.placement import runs_megatron
from verl_like.platforms import Accelerator, Build, get_platform, network
from verl_like.platforms.attention import AttentionOptions, VarlenMetadata, blocked_attention
from verl_like.platforms.engines import EngineRequirements
from verl_like.platforms.precision import ieee_float32


def build_needs(devices, memory_fraction, free_fraction=1.0):
    return EngineRequirements(devices, memory_fraction, True, 1, 1, 1, 1, free_memory_fraction=free_fraction)


def test_only_the_cpu_is_a_cpu():
    assert [name for name in ("cpu", "cuda", "rocm", "npu") if get_platform(name).is_cpu] == ["cpu"]


@pytest.mark.parametrize(
    ("name", "variable", "resource"),
    [
        ("cuda", "CUDA_VISIBLE_DEVICES", "GPU"),
        ("rocm", "HIP_VISIBLE_DEVICES", "GPU"),
        ("npu", "ASCEND_RT_VISIBLE_DEVICES", "NPU"),
    ],
)
def test_an_accelerator_names_its_devices_as_ray_does(monkeypatch, name, variable, resource):
    from ray._private import accelerators

    manager = getattr(accelerators, {"cuda": "NvidiaGPU", "rocm": "AMDGPU", "npu": "NPU"}[name] + "AcceleratorManager")
    platform = get_platform(name)
    assert (manager.get_resource_name(), manager.get_visible_accelerator_ids_env_var()) == (resource, variable)
    monkeypatch.setenv(variable, "5")
    needs = build_needs([platform.visible_device(), "6"], 0.5)
    assert (platform.ray_resource, platform.engine_setup("vllm", needs).environment[variable]) == (resource, "5,6")
    with pytest.raises(ConfigError, match=f"trainer.device={name}, but torch sees none"):
        platform.prepare_worker(1)


@pytest.mark.parametrize(("window", "band"), [(None, {"sparse_mode": 3}), (4, {"sparse_mode": 4, "pre_tockens": 3})])
def test_the_npus_kernel_gets_cumulative_lengths_and_a_copy_of_shared_keys(monkeypatch, window, band):
    calls = []

    def npu_fusion_attention(query, key, value, num_heads, layout, **kwargs):
        calls.append(kwargs | {"inputs": (len(key), len(value), num_heads, layout)})
        return (query,)

    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(npu_fusion_attention=npu_fusion_attention))
    [(_, kernel)] = get_platform("npu").attention_kernels()
    query, key = torch.zeros(3, 4, 8), torch.zeros(3, 2, 8)
    kernel(
        query, key, key, VarlenMetadata([2, 1], [2, 3], torch.tensor([0, 1, 0, 1, 2])), AttentionOptions(0.5, window)
    )
    expected = {"inputs": (5, 5, 4, "TND"), "actual_seq_qlen": [2, 3], "actual_seq_kvlen": [2, 5], "scale": 0.5, **band}
    assert {name: calls[0][name] for name in expected} == expected


class Pretend(Accelerator):
    name, device_type = "pretend", "cpu"
    peak_tflops = {"X1 PCIe": 1, "X1": 2}  # noqa: RUF012
    builds = {"megatron": Build("pretend-megatron", ("not_installed",))}  # noqa: RUF012


def test_a_kernel_that_fails_its_check_falls_back_to_the_next(caplog):
    calls = []

    def ignores_windows(query, key, value, varlen, options):
        calls.append(len(query))
        return blocked_attention(query, key, value, varlen, AttentionOptions(options.scale))

    platform, inputs = Pretend(), torch.randn(3, 6, 2, 16).bfloat16()
    platform.attention_kernels = lambda: [("broken", lambda *_: 1 / 0), ("half", ignores_windows)]
    for options in (AttentionOptions(0.3), AttentionOptions(0.3, window=2)) * 2:
        arguments = *inputs, VarlenMetadata([6], [6], torch.arange(6)), options
        assert torch.equal(platform.attention(*arguments), blocked_attention(*arguments))
    assert calls.count(6) == 2 and "broken (ZeroDivisionError" in caplog.text and "half (off by" in caplog.text


def test_running_out_of_memory_is_not_held_against_a_kernel():
    errors = [torch.OutOfMemoryError("CUDA out of memory")]

    def kernel(*arguments):
        if errors:
            raise errors.pop()
        return blocked_attention(*arguments)

    platform, inputs = Pretend(), torch.randn(3, 6, 2, 16).bfloat16()
    platform.attention_kernels = lambda: [("good", kernel)]
    choose = partial(platform._select_kernel, *inputs, AttentionOptions(0.3))
    with pytest.raises(torch.OutOfMemoryError):
        choose()
    assert choose() is kernel


@pytest.mark.parametrize(("lengths", "max_buckets"), [([16384], 32), (list(range(40, 800, 20)), 6)])
def test_an_accelerators_fallback_attends_in_few_matmuls_of_a_bounded_size(lengths, max_buckets):
    varlen = VarlenMetadata(lengths, lengths, torch.arange(sum(lengths)))
    buckets, _ = varlen.plan_buckets(None, get_platform("cuda").attention_blocks)
    assert (
        len(buckets) <= max_buckets
        and max(each.query_index.numel() * each.key_index.shape[1] for each in buckets) <= 2**24
    )


@pytest.mark.parametrize("switch", ["the older", "the newer"])
def test_ieee_float32_turns_tf32_off_and_restores_it_under_either_api(switch):
    matmul = torch.backends.cuda.matmul
    with ieee_float32():  # It also undoes what this test sets.
        if switch == "the older":
            torch.set_float32_matmul_precision("high")
        else:
            matmul.fp32_precision = "tf32"
        with ieee_float32():
            assert (matmul.fp32_precision, matmul.allow_tf32) == ("ieee", False)
        assert matmul.fp32_precision == "tf32"


@pytest.mark.parametrize(
    ("share", "free", "expected"), [(0.5, 1.0, 0.5), (0.5, 0.625, 0.8), (0.5, 0.4, 0.9), (0.95, 0.99, 0.95)]
)
def test_sglangs_memory_fraction_is_of_the_free_memory(share, free, expected):
    needs, platform = build_needs(["0"], share, free), get_platform("cuda")
    assert platform.engine_setup("sglang", needs).options["mem_fraction_static"] == pytest.approx(expected)
    assert platform.engine_setup("vllm", needs).options["gpu_memory_utilization"] == share


def test_gloo_takes_the_interface_with_the_nodes_address_unless_it_is_told(monkeypatch):
    links = {"lo": "127.0.0.1", "docker0": "192.0.2.1", "ens5": "198.51.100.7"}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {k: [SimpleNamespace(address=v)] for k, v in links.items()})
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    assert network.build_interface_env("198.51.100.7") == {"GLOO_SOCKET_IFNAME": "ens5"}
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "bond0")
    assert network.build_interface_env("198.51.100.7") == {"GLOO_SOCKET_IFNAME": "bond0"}


def test_a_rendezvous_port_is_free_and_not_ephemeral(monkeypatch):
    assert network.find_free_port() < 32768
    with socket.create_server((network.LOOPBACK, network.find_free_port())) as taken:
        monkeypatch.setattr(
            network, "_RENDEZVOUS_PORTS", [taken.getsockname()[1]] * 99 + [other := network.find_free_port()]
        )
        assert network.find_free_port() == other


@pytest.mark.parametrize(
    ("settings", "pools"),
    [
        ("", []),
        ("actor.strategy=megatron rollout.n_gpus_per_node=1", ["trainer"]),
        ("critic.strategy=megatron", ["trainer"]),
        ("critic.strategy=megatron critic.n_gpus_per_node=1", ["critic"]),
    ],
)
def test_only_megatrons_pools_get_its_variables(settings, pools):
    config = load_config(settings.split())
    assert [pool for pool in ("trainer", "critic", "rollout") if runs_megatron(config, pool)] == pools


def test_a_platform_knows_its_peak_flops_and_names_a_missing_build(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_device_name", lambda _: "Pretend X1 SXM", raising=False)
    assert Pretend().peak_flops(torch.bfloat16) == 2e12
    with pytest.raises(ConfigError, match="megatron on pretend needs pretend-megatron"):
        Pretend().load_build("megatron")
