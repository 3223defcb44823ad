"""Choosing a sandbox: SandboxFusion's client, verl's keys, the refusal when there is none, and doctor's check."""

import asyncio
import json
import threading
from contextlib import closing

import pytest

from tests.support.sandbox import needs_sandbox, serve_sandbox_fusion
from tests.support.servers import json_server
from tests.support.tool_files import tool_file
from verl_like import ConfigError, load_config
from verl_like.agents.tools.loading import load_tools
from verl_like.checkpoint.history import select_scoring_settings
from verl_like.preflight.doctor_report import DoctorReport
from verl_like.preflight.sandbox import report_sandboxes
from verl_like.rewards.sandbox import Limits, RunResult, SandboxError, bubblewrap, fusion, open_sandbox

LOCAL_TOOL = {"class_name": "python", "config": {"run_locally": True}}
FINISHED = {"status": "Success", "run_result": {"status": "Finished", "return_code": 0, "stdout": "42\n"}}


@pytest.fixture
def path_without_bwrap(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    bubblewrap._probe.cache_clear()
    return tmp_path


@pytest.fixture
def doctor(tmp_path):
    def run(*settings):
        report_sandboxes(load_config(list(settings)), DoctorReport(output := tmp_path / "doctor.json"))
        return [(check["status"], check["detail"]) for check in json.loads(output.read_text())["checks"]]

    return run


@pytest.mark.cluster
def test_sandbox_fusion_runs_programs_for_threads_and_loops():
    with serve_sandbox_fusion() as server, closing(open_sandbox(server.url)) as sandbox:
        echo = "import sys; print(input()); sys.exit('no')  # \ud800"
        assert sandbox.run(echo, "a\n") == RunResult("a\n", "no\n", 1)
        sandbox.close()
        assert asyncio.run(sandbox.run_async("import time; time.sleep(9)", limits=Limits(0.1))).limit == "time"
        assert sandbox.run("print('abcd')", limits=Limits(output_bytes=3)) == RunResult("abc", "", None, "output")
        assert "MemoryError" in sandbox.run("bytearray(2**31)", limits=Limits(memory_mb=256)).stderr
    assert ["memory_limit_MB" in request.body for request in server.requests] == [False, False, False, True]


@pytest.mark.parametrize(
    ("status", "response", "cause"),
    [
        (200, {"status": "SandboxError", "message": "no cgroup", "run_result": None}, "did not run it: no cgroup"),
        (200, {"status": "SandboxError", "run_result": {"status": "Error", "stderr": "no netns"}}, "it: no netns"),
        (200, [], r"its response is \[\]"),
        (404, "Not Found", "answered 404"),
    ],
)
def test_a_fault_of_sandbox_fusion_is_no_result(monkeypatch, status, response, cause):
    monkeypatch.setattr(fusion, "_MAX_RETRIES", 0)
    with (
        json_server(lambda _: (status, {}, response)) as server,
        closing(open_sandbox(server.url)) as sandbox,
        pytest.raises(SandboxError, match=cause),
    ):
        sandbox.run("pass")


def test_sandbox_fusion_gets_max_concurrent_requests_at_once():
    pair, in_flight, most = threading.Barrier(2), [], []

    def answer(request):
        in_flight.append(request.body["code"])
        pair.wait(30)
        most.append(len(in_flight))
        in_flight.remove(request.body["code"])
        return 200, {}, FINISHED

    async def run_all():
        return await asyncio.gather(*(sandbox.run_async(str(number)) for number in range(8)))

    with json_server(answer) as server, closing(open_sandbox(server.url, max_concurrent=2)) as sandbox:
        assert asyncio.run(run_all()) == [RunResult("42\n", "", 0)] * 8
    assert max(most) == 2


@pytest.mark.parametrize("section", ["sandbox_fusion", "reward_model.sandbox_fusion", "reward.sandbox_fusion"])
def test_each_of_verls_spellings_sets_the_keys(section):
    settings = ["url=http://127.0.0.1:8080/run_code", "max_concurrent=null", "memory_limit_mb=2048"]
    remote = load_config([f"{section}.{setting}" for setting in settings]).reward.sandbox_fusion
    assert (remote.url, remote.max_concurrent, remote.memory_limit_mb) == ("http://127.0.0.1:8080/run_code", 64, 2048)


def test_an_address_that_is_no_url_is_refused():
    with pytest.raises(ConfigError, match=r"reward\.sandbox_fusion\.url must look like"):
        load_config(["reward.sandbox_fusion.url=127.0.0.1:8080"])


def test_only_a_changed_limit_is_a_change_of_scoring():
    changed = ["url=http://127.0.0.1:8080", "max_concurrent=2", "memory_limit_mb=99"]
    config = load_config(["reward.code.timeout=1", *(f"reward.sandbox_fusion.{each}" for each in changed)])
    added = select_scoring_settings(config).keys() - select_scoring_settings(load_config([])).keys()
    assert added == {"reward.code.timeout", "reward.sandbox_fusion.memory_limit_mb"}


def test_with_no_sandbox_the_refusal_says_what_to_install_or_enable(path_without_bwrap, monkeypatch):
    monkeypatch.setattr(bubblewrap.sys, "platform", "linux")
    with pytest.raises(ConfigError, match=r"apt-get install bubblewrap.*reward\.sandbox_fusion\.url"):
        open_sandbox()
    with pytest.raises(ConfigError, match=r"apt-get install bubblewrap.*the python tool's url"):
        load_tools(load_config([tool_file(path_without_bwrap, LOCAL_TOOL)]).rollout.multi_turn)

    refusing = path_without_bwrap / "bwrap"
    refusing.write_text("#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2\nexit 1\n")
    refusing.chmod(0o755)
    with pytest.raises(ConfigError, match=r"uid map: Permission denied.*user namespaces.*Docker.*AppArmor"):
        open_sandbox()

    monkeypatch.setattr(bubblewrap.sys, "platform", "darwin")
    with pytest.raises(ConfigError, match=r"needs Linux.*SandboxFusion"):
        open_sandbox()


def test_doctor_fails_for_want_of_a_sandbox_only_if_the_config_needs_one(path_without_bwrap, doctor):
    def data(source):
        row = {"prompt": "Add.", "data_source": source, "reward_model": {"ground_truth": "assert True"}}
        (path := path_without_bwrap / f"{source}.jsonl").write_text(json.dumps(row))
        return f"data.train_files={path}"

    configs = [data("gsm8k"), data("mbpp"), tool_file(path_without_bwrap, LOCAL_TOOL)]
    checks = [check for setting in configs for check in doctor(setting)]
    assert [status for status, _ in checks] == ["skipped", "failed", "failed"]
    assert all("SandboxFusion" in detail for _, detail in checks)
    with json_server(lambda _: (200, {}, FINISHED)) as server:
        local, remote = doctor(data("mbpp"), f"reward.sandbox_fusion.url={server.url}")
    assert (local[0], remote[0]) == ("skipped", "failed") and "not stopped at its time limit" in remote[1]


@needs_sandbox
@pytest.mark.cluster
def test_doctor_passes_both_sandboxes_and_finds_one_that_does_not_isolate(doctor, monkeypatch):
    with serve_sandbox_fusion() as server:
        assert [status for status, _ in doctor(f"reward.sandbox_fusion.url={server.url}")] == ["passed", "passed"]
        monkeypatch.setattr("verl_like.preflight.sandbox.open_sandbox", lambda: open_sandbox(server.url))
        [(status, detail)] = doctor()
    assert status == "failed" and "see your files and reach the network and pass its limit on processes" in detail
