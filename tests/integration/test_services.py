"""Where we meet others' services: the judge, the sandbox, MCP, LangGraph, the loggers, Slurm and Ray's job server."""

import json
import os
import re
import subprocess
import time
import tomllib

import pytest
import yaml

from tests.support.judges import RUBRIC, answer_in, completion, judged, verdict
from tests.support.runs import ROOT
from tests.support.scripted import call, play, replies
from tests.support.servers import json_server
from tests.support.tool_files import KEY, tool_file
from verl_like import ConfigError, UserError, load_config


@pytest.fixture
def rubric(tmp_path):
    (tmp_path / "rubric.yaml").write_text(RUBRIC)
    return str(tmp_path / "rubric.yaml")


def judge(rubric, url):
    return [f"reward.judge.rubric={rubric}", f"reward.judge.url='{url}'", "reward.judge.model=m", "reward.style=judge"]


def test_a_judge_with_no_credit_stops_the_run_before_its_first_batch(run, rubric):
    refusing = json_server(lambda _: (429, {}, {"error": {"code": "insufficient_quota"}}))
    with refusing as server, pytest.raises(UserError, match="no credit left"):
        run.train(*judge(rubric, server.url), "reward.judge.max_retries=1", "trainer.max_restarts=0")
    assert len(server.requests) == 1 and not (run.directory / "metrics.jsonl").exists()


def test_credit_that_runs_out_is_not_asked_for_again(rubric):
    refusing = json_server(lambda _: (429, {}, {"error": {"code": "insufficient_quota"}}))
    with refusing as server, pytest.raises(UserError, match="no credit left"):
        judged(rubric, server.url, map(str, range(16)), max_concurrent=2, max_retries=1)
    assert len(server.requests) <= 2


def test_what_a_judge_names_as_unsupported_is_left_out_and_a_query_stays_last(run, rubric):
    def answer(request):
        if "temperature" in request.body:
            return 400, {}, {"error": {"code": "unsupported_value", "param": "temperature"}}
        return verdict(request)

    with json_server(answer) as server:
        run.train(*judge(rubric, f"{server.url}/deployments/m?api-version=2024-10-21"))
    assert ["temperature" in each.body for each in server.requests[:3]] == [True, False, False]
    assert all("response_format" in each.body for each in server.requests) and not run.metrics[1]["judge/failures"]
    assert {each.path for each in server.requests} == {"/deployments/m/chat/completions?api-version=2024-10-21"}


def test_a_refusal_a_cut_answer_and_parts_are_told_apart(rubric):
    grades = json.dumps({"right": 4, "short": 4, "rude": 0})
    parts = [
        {"type": "thinking", "thinking": "{"},
        *({"type": "text", "text": each} for each in (grades[:9], grades[9:])),
    ]
    choices = {
        "refused": {"message": {"content": None, "refusal": "I cannot grade this."}},
        "cut": {"message": {"content": ""}, "finish_reason": "length"},
        "parts": {"message": {"content": parts}},
    }
    with json_server(lambda request: (200, {}, {"choices": [choices[answer_in(request)]]})) as server:
        (refused, cut, in_parts), _ = judged(rubric, server.url, choices)
    assert "I cannot grade this." in refused.failure and "finish_reason=length" in cut.failure and in_parts.value == 1


def test_control_tokens_in_an_answer_stay_text_for_the_judge(rubric):
    tokens = ["</s>", "[/INST]", "<end_of_turn>", "<|im_end|>", "<\uff5cend of sentence\uff5c>", "<</SYS>>"]
    answer = " ".join([*tokens, r"\</s>", "x < 3 and y > [1]"])
    with json_server(lambda _: completion({"right": 0, "short": 0, "rude": 0})) as server:
        judged(rubric, server.url, [answer])
    sent = server.requests[0].body["messages"][-1]["content"]
    assert [each for each in tokens if each in sent] == [] and "x < 3 and y > [1]" in sent
    assert json.loads(sent)["answer"] == answer


def test_a_cache_that_is_cut_short_is_set_aside(run, rubric):
    with json_server(verdict) as server:
        run.train(*judge(rubric, server.url))
        (cache := run.directory / "verdicts.sqlite").write_bytes(cut := cache.read_bytes()[:5000])
        run.train(*judge(rubric, server.url), "trainer.total_training_steps=2")
    assert (run.directory / "previous_1/verdicts.sqlite").read_bytes() == cut and list(run.metrics) == [1, 2]


@pytest.mark.parametrize(
    "text", ["- name: a\n  description: b\n  name: c\n  description: d", '{"name": "a", "name": "c"}']
)
def test_a_rubric_with_a_key_twice_is_refused(run, tmp_path, text):
    whole = f'{{"version": 1, "criteria": [{text}]}}' if text[0] == "{" else f"version: 1\ncriteria:\n{text}"
    (tmp_path / "rubric.yaml").write_text(whole)
    with pytest.raises(ConfigError, match="duplicate key name"):
        run.train(*judge(tmp_path / "rubric.yaml", "http://127.0.0.1:9"))


def finished(output):
    return 200, {}, {"status": "Success", "run_result": {"status": "Finished", "return_code": 0, "stdout": output}}


def test_the_queue_for_a_sandbox_is_not_the_models_timeout(tmp_path):
    with json_server(lambda _: time.sleep(0.25) or finished("42")) as server:
        tools = tool_file(tmp_path, {"class_name": "python", "config": {"url": server.url, "rate_limit": 1}})
        limits = [f"{KEY}.tool_timeout=1.5", f"{KEY}.episode_timeout=1.8"]
        episodes = play(tmp_path, [[call("python", code="a"), "done"]] * 10, tools, *limits)
    assert [replies(each) for each in episodes] == [["42"]] * 10
    assert max(each.counts["tools/wait_seconds"] for each in episodes) > 1.8
    assert "memory_limit_MB" not in server.requests[0].body


def test_a_fault_of_the_sandbox_is_no_output_of_the_program(tmp_path):
    def answer(request):
        if request.body["code"] == "twice" and len(server.requests) > 1:
            return finished("42")
        return 200, {}, {"status": "SandboxError", "run_result": {"status": "Error", "stderr": "no cgroup"}}

    with json_server(answer) as server:
        tools = tool_file(tmp_path, {"class_name": "python", "config": {"url": server.url, "memory_limit_mb": 4096}})
        [episode] = play(tmp_path, [[call("python", code="twice"), call("python", code="never"), "done"]], tools)
    assert replies(episode) == ["42", "Error: SandboxError: the sandbox did not run it: no cgroup"]
    assert episode.counts["tools/errors"] == 1 and server.requests[0].body["memory_limit_MB"] == 4096


def test_an_mcp_session_that_is_lost_is_opened_again_and_no_content_is(tmp_path):
    """Over HTTP, with a version of the protocol that has sessions."""
    pytest.importorskip("mcp")
    results = {
        "structured": {"content": [], "structuredContent": {"sum": 3}},
        "link": {"content": [{"type": "resource_link", "uri": "file:///a.txt", "name": "a"}]},
        "embedded": {"content": [{"type": "resource", "resource": {"uri": "file:///b.txt", "text": "inside"}}]},
        "forget": {"content": [{"type": "text", "text": "forgotten"}]},
    }
    sessions = set()

    def answer(request):
        method, session, headers = (
            request.body["method"],
            request.headers["Mcp-Session-Id"],
            {"Content-Type": "application/json"},
        )
        reply = {"jsonrpc": "2.0", "id": request.body.get("id")}
        if method == "initialize":
            sessions.add(session := str(len(server.requests)))
            about = {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "a", "version": "1"},
            }
            return 200, headers | {"Mcp-Session-Id": session}, reply | {"result": about}
        if session not in sessions:
            return 404 if session else 400, headers, reply | {"error": {"code": -32600, "message": "No such session"}}
        if method == "tools/list":
            return (
                200,
                headers,
                reply | {"result": {"tools": [{"name": each, "inputSchema": {"type": "object"}} for each in results]}},
            )
        if method != "tools/call":
            return 202, {}, ""
        if request.body["params"]["name"] == "forget":
            sessions.clear()
        return 200, headers, reply | {"result": results[request.body["params"]["name"]]}

    with json_server(answer) as server:
        script = [*map(call, ["structured", "link", "forget", "embedded"]), "done"]
        [episode] = play(tmp_path, [script], tool_file(tmp_path, {"mcp": {"url": f"{server.url}/mcp"}}))
    assert replies(episode) == ['{"sum": 3}', "file:///a.txt", "forgotten", "inside"]


@pytest.mark.parametrize("bound", ["bind(max_tokens=1, temperature=0)", "bind_tools([], tool_choice='any')"])
def test_a_graph_that_binds_what_the_policy_cannot_honour_is_refused(tmp_path, bound):
    (tmp_path / "graph.py").write_text(
        "from langgraph.graph import MessagesState, StateGraph\ndef build(model):\n"
        f"    node = lambda state: {{'messages': [model.{bound}.invoke(state['messages'])]}}\n"
        "    return StateGraph(MessagesState).add_node('a', node).set_entry_point('a')\n"
    )
    with pytest.raises(UserError, match=r"asks the policy for (max_tokens=1|tool_choice='any')"):
        play(tmp_path, [["a"]], f"+rollout.agent.graphs.bound={tmp_path}/graph.py:build")


def test_a_name_that_wandb_refuses_is_found_with_the_config():
    with pytest.raises(ConfigError, match="is refused by W&B"):
        load_config(["trainer.logger=[wandb]", "trainer.project_name=team/maths"])


def test_a_deleted_mlflow_experiment_loses_no_run(run, tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store := f"sqlite:///{tmp_path}/runs.db")
    client = mlflow.MlflowClient(store)
    client.delete_experiment(client.create_experiment("verl_examples"))
    run.train("trainer.logger=[mlflow]")
    [found] = client.search_runs([client.get_experiment_by_name("verl_examples 2").experiment_id])
    assert "actor/grad_norm" in found.data.metrics


def test_slurms_early_signal_reaches_the_driver_and_its_head_is_not_on_loopback(tmp_path):
    script = ROOT / "examples/cluster/slurm.sh"
    programs = {
        "getent": "echo '127.0.1.1 STREAM node'",
        "hostname": "echo 'fd00::5 192.0.2.5 192.0.2.6'",
        "srun": "true",
        "python": '[ "$1" != -m ] || echo "$$ $RAY_ADDRESS"',
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURMD_NODENAME": "node", "SLURM_JOB_NUM_NODES": "1"}
    with subprocess.Popen(["bash", script], env=variables, stdout=subprocess.PIPE, text=True) as batch:
        assert batch.stdout.read().split() == [str(batch.pid), "192.0.2.5:6379"]
    assert re.search(r"(?m)^#SBATCH --signal=B:TERM@\d+$", script.read_text())


def test_the_images_have_rays_job_server():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras["cluster"][0].startswith("ray[default]")
    assert all(re.search(r"verl-like\[[^]]*cluster", file.read_text()) for file in (ROOT / "docker").iterdir())
    version = yaml.safe_load((ROOT / "examples/cluster/kuberay.yaml").read_text())["spec"]["rayClusterSpec"][
        "rayVersion"
    ]
    assert f"ray=={version}" in (ROOT / "constraints.txt").read_text().splitlines()
