"""A run from the outside: what it listens on, what it asks for, and what it leaves behind."""

import os
import signal
import socketserver
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest

from tests.support import engines
from tests.support.matrices import more
from tests.support.weight_sync import TWO_STEPS, assert_follows_the_update

BIN = Path(sys.executable).parent


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.2)


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def started(command, log, **options):
    """The process, with a function that lists all it has started so far. All are ended afterwards."""
    family = set()

    def members():
        with suppress(psutil.NoSuchProcess):
            family.update([process, *process.children(recursive=True)])
        return [member for member in family if alive(member)]

    # A test run that was started in the background ignores Ctrl-C, and would pass that on.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with log.open("w") as output:
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, start_new_session=True, **options)
    try:
        yield process, members
    finally:
        for member in members():
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
        print(log.read_text())


@contextmanager
def recording_proxy():
    requests = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            requests.append(self.rfile.readline().decode().strip())
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}", requests
        server.shutdown()


def stuck_in_the_reward(run, *more):
    settings = ["custom_reward_function.name=hangs_and_says_so", "trainer.launcher=ray"]
    return run.command(*settings, f"+custom_reward_function.reward_kwargs.flag={run.directory}/scoring", *more)


@pytest.mark.cluster
def test_embedded_ray_is_private_and_a_killed_driver_leaves_nothing(isolated, run, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    (tmp_path / "busy.py").write_text(
        "import os, pathlib\n"
        "def loss(inputs, flag):\n"
        "    from huggingface_hub.constants import HF_HOME\n"
        "    pathlib.Path(flag).write_text(os.environ['HOME'] + ' ' + HF_HOME)\n"
        "    while True: pass\n"
    )
    flag = tmp_path / "worker_home"
    settings = [f"actor.policy_loss.loss_mode={tmp_path}/busy.py:loss", f"+actor.policy_loss.kwargs.flag={flag}"]
    command = run.command("trainer.launcher=ray", "trainer.n_gpus_per_node=2", *settings)
    with recording_proxy() as (proxy, requests):
        # Nothing that the test's own isolation set may do the product's work for it.
        unset = ("RAY_", "GLOO_", "NCCL_", "NO_PROXY", "DO_NOT_TRACK", "HF_HOME", "XDG_")
        environment = {name: value for name, value in os.environ.items() if not name.upper().startswith(unset)}
        environment |= {"HOME": str(home)} | dict.fromkeys(
            ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), proxy
        )
        with started(command, tmp_path / "log", env=environment) as (driver, members):
            wait_until(lambda: (flag.exists() and flag.read_text()) or not alive(driver))
            assert flag.read_text() == f"{home} {home}/.cache/huggingface"
            sockets = [c for member in members() for c in member.net_connections() if c.status == psutil.CONN_LISTEN]
            assert len(sockets) > 6
            assert [c.laddr for c in sockets if not ip_address(c.laddr.ip.removeprefix("::ffff:")).is_loopback] == []
            assert not any("dashboard.py" in " ".join(member.cmdline()[:3]) for member in members())
            [server] = (member for member in members() if member.name() == "gcs_server")
            assert server.environ()["http_proxy"] == proxy
            scratch = Path(server.environ()["HOME"])
            assert (scratch / "ray_bootstrap_config.yaml").exists()
            assert list(scratch.glob("ray/session_*/sockets/raylet")) and scratch.stat().st_mode & 0o077 == 0
            driver.kill()
            wait_until(lambda: not members(), 15)
        assert not scratch.exists()
        assert requests == [] and not {".ray", "ray_bootstrap_config.yaml"} & set(os.listdir(home))
        urllib.request.urlopen(f"{proxy}/heard")  # The proxy does hear what is sent to it.
        assert requests == ["GET /heard HTTP/1.1"]


@pytest.mark.parametrize("how", [more(signal.SIGINT), signal.SIGKILL])
@pytest.mark.cluster
def test_ctrl_c_or_a_kill_ends_even_a_hung_reward_process(run, tmp_path, how):
    with started(stuck_in_the_reward(run), tmp_path / "log") as (driver, members):
        wait_until(lambda: (run.directory / "scoring").exists() or not alive(driver))
        assert len(members()) > 5
        os.killpg(driver.pid, how) if how == signal.SIGINT else driver.kill()  # A terminal signals the whole group.
        assert driver.wait(60) == (130 if how == signal.SIGINT else -9)
        wait_until(lambda: not members(), 15)
    assert "Traceback" not in (tmp_path / "log").read_text()


@contextmanager
def two_nodes(directory):
    """Gives the environment that joins them, and a function for each that lists its processes."""
    environment = os.environ | {"RAY_AUTH_MODE": "disabled", "PYTHONUNBUFFERED": "1"}
    # Or Ray refuses a second node. Loopback is still the only network, which the `isolated` fixture makes sure of.
    environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
    roles = ["--head", "--port=6390", "--include-dashboard=false"], ["--address=127.0.0.2:6390"]
    with ExitStack() as stack:
        nodes = []
        for number, role in enumerate(roles):
            command = [
                BIN / "ray",
                "start",
                "--block",
                "--num-cpus=1",
                f"--node-ip-address=127.0.0.{2 + number}",
                *role,
            ]
            log = directory / f"node_{number}"
            nodes.append(stack.enter_context(started(command, log, env=environment))[1])
            wait_until(lambda log=log: "Ray runtime started" in log.read_text(), 60)
        yield environment | {"RAY_ADDRESS": "127.0.0.2:6390"}, nodes


@pytest.mark.parametrize("case", [engines.case("hf"), *(engines.case(engine, more=True) for engine in engines.REAL)])
@pytest.mark.cluster
def test_a_run_and_a_replica_span_two_nodes_of_a_cluster_that_is_left_running(
    isolated, run, model_path, tmp_path, case
):
    run.model = model_path("qwen3", **engines.WIDE)
    settings = [*engines.settings(*case), "rollout.tensor_model_parallel_size=2", *TWO_STEPS, "trainer.launcher=ray"]
    with two_nodes(tmp_path) as (environment, nodes):
        with started(run.command(*settings, "trainer.nnodes=2"), tmp_path / "log", env=environment) as (
            driver,
            members,
        ):
            names, used = set(), set()
            while driver.poll() is None:
                with suppress(psutil.Error):
                    names |= {member.name() for member in members()}
                    used |= {node for node in nodes if any("_RankActor" in " ".join(each.cmdline()) for each in node())}
                time.sleep(0.5)
        assert driver.returncode == 0 and used == set(nodes) and "raylet" not in names
        assert all("raylet" in {member.name() for member in node()} for node in nodes)
    assert_follows_the_update(run)


@pytest.mark.cluster
@pytest.mark.exhaustive
def test_one_program_can_start_ray_twice():
    program = (
        "import ray\nfrom verl_like.cluster.ray_session import ray_session\n"
        "for number in range(2):\n"
        "    with ray_session(): print('got', ray.get(ray.remote(lambda: number).remote(), timeout=40))\n"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "got 0\ngot 1" in result.stdout, result.stderr
