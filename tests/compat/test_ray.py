"""Ray's private API, with no Ray started. tests/integration/test_processes.py inspects a running private Ray."""

import importlib
import inspect
import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
from ray._common.usage import usage_lib
from ray._private import ray_constants, services
from ray._private.node import Node

from verl_like.compat import ray as compat
from verl_like.compat.guard import IncompatibleLibrary


def test_ray_takes_the_loopback_address_here_and_in_its_processes(monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(ray._private.worker, "_global_node", None)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda *_: "the network's")
    with compat.bind_to_loopback() as environment:
        assert ray.util.get_node_ip_address() in ("127.0.0.1", "::1")
    assert ray.util.get_node_ip_address() == "the network's"
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert runpy.run_path(ray_constants.__file__)["ENABLE_RAY_CLUSTER"] is False


def test_a_private_home_keeps_ray_from_asking_which_cloud_it_is_in(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: asked.append(True) or "none")
    config = str(tmp_path / "ray_bootstrap_config.yaml")
    usage_lib.get_cluster_config_to_report(config)
    assert len(asked) == 1
    compat.prepare_private_home(tmp_path)
    usage_lib.get_cluster_config_to_report(config)
    assert len(asked) == 1


def test_ray_reads_each_private_homes_own_token(tmp_path, monkeypatch):
    loader = importlib.import_module("ray._raylet").AuthenticationTokenLoader.instance()
    for name in [name for name in os.environ if name.startswith("RAY_AUTH_TOKEN")]:
        monkeypatch.delenv(name)
    try:
        for home in (tmp_path / "first", tmp_path / "second"):
            home.mkdir()
            monkeypatch.setenv("HOME", str(home))
            compat.prepare_private_home(home)
            compat.reset_auth_token_cache()
            token = (home / ".ray/auth_token").read_text()
            assert token in str(loader.get_token_for_http_header(ignore_auth_mode=True))
    finally:
        compat.reset_auth_token_cache()


def test_the_autoscaler_and_the_job_server_are_off_only_while_ray_starts(monkeypatch):
    signature, originals, seen = inspect.signature(ray.init), (Node.start_monitor, Node.start_api_server), {}

    def init(*arguments, **options):
        signature.bind(*arguments, **options)
        Node.start_monitor(None)  # The real methods need a node.
        Node.start_api_server(None, include_dashboard=False)
        seen.update(options)

    monkeypatch.setattr(ray, "init", init)
    compat.init_minimal_ray({"GPU": 2, "NPU": 1})
    assert (seen["num_gpus"], seen["resources"]) == (2, {"NPU": 1})
    assert (Node.start_monitor, Node.start_api_server) == originals


def test_shutdown_does_not_wait_for_a_graceful_exit(monkeypatch):
    kills = []
    node = SimpleNamespace(all_processes={"raylet": []}, _kill_process_type=lambda _, **options: kills.append(options))
    monkeypatch.setattr(ray, "shutdown", lambda: Node.kill_all_processes(node, allow_graceful=True))
    compat.shut_down_immediately()
    assert kills and not any(options["allow_graceful"] for options in kills)


@pytest.mark.parametrize(
    ("owner", "name", "use"),
    [
        (Node, "start_monitor", lambda: compat.init_minimal_ray({})),
        (Node, "start_api_server", lambda: compat.init_minimal_ray({})),
        (Node, "kill_all_processes", compat.shut_down_immediately),
        (ray_constants, "ENABLE_RAY_CLUSTER", lambda: compat.bind_to_loopback().__enter__()),
    ],
)
def test_a_rename_in_ray_is_an_error_before_ray_is_called(monkeypatch, owner, name, use):
    for entry_point in ("init", "shutdown"):
        monkeypatch.setattr(ray, entry_point, lambda *_, **__: pytest.fail("Ray was called"))
    monkeypatch.delattr(owner, name)
    with pytest.raises(IncompatibleLibrary, match=name):
        use()


def test_ray_still_reads_each_variable_that_lowers_its_overhead():
    """It would ignore a name that it no longer knows."""
    readers = [Path(services.RAYLET_EXECUTABLE), Path(services.__file__).with_name("log_monitor.py")]
    sources = b"".join(reader.read_bytes() for reader in readers)
    assert [name for name in compat.LOW_OVERHEAD_ENVIRONMENT if name.encode() not in sources] == []
