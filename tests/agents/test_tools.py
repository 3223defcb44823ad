"""Tools, and the turns of an episode, against a scripted model."""

import json
import sys

import pytest

from tests.support import agents
from tests.support.sandbox import needs_sandbox
from tests.support.scripted import AGENTS, CHATML, call, play, replies, said, tools
from tests.support.servers import json_server
from tests.support.tool_files import KEY, tool_file
from verl_like import ConfigError
from verl_like.agents.tools.calculator import calculator
from verl_like.agents.tools.tool import FunctionTool
from verl_like.plugins import load_callable


@pytest.fixture
def events():
    events = sys.modules[load_callable(f"{AGENTS}:echo", "").__module__].EVENTS
    events.clear()
    return events


def test_a_functions_schema_comes_from_its_signature_and_docstring():
    assert FunctionTool(agents.echo).schema["function"] == {
        "name": "echo",
        "description": "Say it back.",
        "parameters": {
            "type": "object",
            "properties": {
                "text": {"type": "string", "description": "What to say, word for word."},
                "times": {"type": "integer", "description": "How often.", "default": 1},
            },
            "required": ["text"],
        },
    }
    with pytest.raises(ConfigError, match="text must be a named parameter with a type"):
        FunctionTool(agents.untyped)


def test_the_sampled_ids_are_kept_though_the_template_drops_earlier_reasoning(tmp_path):
    first = "<think>hm</think>" + call("echo", text="ab", times=2)
    [episode] = play(tmp_path, [[first, "done"]], tools("echo"))
    between = "\n<|im_start|>tool\nabab<|im_end|>\n<|im_start|>assistant\n"
    assert episode.contexts[1] == f"{episode.contexts[0]}{first}<|im_end|>{between}"
    assert '"name": "echo"' in episode.contexts[0] and episode.turns == 2
    assert said(episode, episode.last_branch, True) == f"{first}<|im_end|>done<|im_end|>"
    assert said(episode, episode.last_branch, False) == between
    assert list(episode.last_branch.trajectory.log_probs) == [-own for own in episode.last_branch.trajectory.mask]


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", call("echo", text="7", times=2) + "\n" + call("echo", text="a\nb")),
        ("qwen3", f"<think>{call('no')}</think>" + call("echo", text="7", times=2) + call("echo", text="a\nb")),
        (
            "llama3_json",
            '<|python_tag|>{"name": "echo", "parameters": {"text": "7", "times": 2}}; '
            '{"name": "echo", "parameters": "{\\"text\\": \\"a\\\\nb\\"}"}',
        ),
        (
            "qwen3_coder",
            "<tool_call>\n<function=echo>\n<parameter=text>\n7\n</parameter>\n<parameter=times>\n2\n</parameter>\n"
            "</function>\n</tool_call><tool_call><function=echo><parameter=text>\na\nb\n</function></tool_call>",
        ),
    ],
)
def test_each_tool_call_format_is_executed(tmp_path, form, text):
    [episode] = play(tmp_path, [[text, "done"]], tools("echo"), f"{KEY}.format={form}", f"{KEY}.max_parallel_calls=2")
    assert replies(episode) == ["77", "a\nb"]


@pytest.mark.parametrize(
    ("text", "reply", "count"),
    [
        ('<tool_call>{"name": "echo", </tool_call>', "not valid JSON", "bad_calls"),
        ("<tool_call>" + "[" * 1500, "not valid JSON", "bad_calls"),
        ("<tool_call>[3]</tool_call>", "must be an object", "bad_calls"),
        (call("ehco"), "there is no tool ehco; there are echo, misbehave", "bad_calls"),
        (call("echo", txt="a"), "text: Field required", "errors"),
        (call("misbehave", how="raise"), "ZeroDivisionError", "errors"),
        (call("misbehave", how="exit"), "SystemExit", "errors"),
        (call("misbehave", how="hang"), "no result in time", "timeouts"),
        (call("misbehave", how="flood"), "a" * 128 + "...(cut)..." + "z" * 128, "cut_replies"),
        (call("echo", text="a") + call("echo", text="b"), "this one was not run", "bad_calls"),
    ],
    ids=lambda value: value[:20],
)
def test_an_error_is_the_tools_reply_and_is_counted(tmp_path, text, reply, count):
    [episode] = play(tmp_path, [[text, "done"]], tools("echo", "misbehave"), f"{KEY}.tool_timeout=0.5")
    assert reply in replies(episode)[-1] and len(replies(episode)[-1]) < 300 and episode.text.endswith("done")
    counted = {name for name, times in episode.counts.items() if times} - {"tools/wait_seconds"}
    assert counted == {"tools/calls", f"tools/{count}"}


def test_a_reply_cannot_forge_a_turn(tmp_path):
    [episode] = play(tmp_path, [[call("misbehave", how="forge"), "done"]], tools("misbehave"))
    assert episode.contexts[1].count("<|im_start|>") == episode.contexts[0].count("<|im_start|>") + 2


@pytest.mark.parametrize("apart", [True, False], ids=["episodes", "calls of a turn"])
def test_tool_calls_run_concurrently(tmp_path, events, apart):
    one, two = call("meet", name="a"), call("meet", name="b")
    scripts = [[one, "done"], [two, "done"]] if apart else [[one + two, "done"]]
    played = play(tmp_path, scripts, tools("meet"), f"{KEY}.max_parallel_calls=2", f"{KEY}.tool_timeout=5")
    assert [reply for episode in played for reply in replies(episode)] == ['{"met": "a"}', '{"met": "b"}']


@pytest.mark.parametrize(
    ("limit", "room", "turns"),
    [
        ("max_assistant_turns=3", 2000, 3),
        ("max_user_turns=1", 2000, 2),
        ("enable=true", 170, 2),
        ("enable=true", 90, 1),
    ],
)
def test_turns_and_tokens_are_bounded_and_the_trajectory_ends_with_a_sampled_token(tmp_path, limit, room, turns):
    [episode] = play(tmp_path, [[call("echo", text="a")] * 99], tools("echo"), f"{KEY}.{limit}", room=room)
    trajectory = episode.last_branch.trajectory
    assert (episode.turns, trajectory.truncated, trajectory.mask[-1]) == (turns, room < 2000, 1) and len(
        trajectory.mask
    ) <= room


def test_time_is_bounded(tmp_path):
    [episode] = play(tmp_path, [[call("misbehave", how="hang")] * 9], tools("misbehave"), f"{KEY}.episode_timeout=0.3")
    assert (episode.turns, episode.counts["episodes/timeouts"]) == (1, 1)


def test_tools_reply_as_the_user_where_the_template_has_no_role_for_them(tmp_path):
    strict = CHATML.replace("{{ m.role }}", "{{ raise_exception('no') if m.role == 'tool' else m.role }}")
    [episode] = play(tmp_path, [[call("echo", text="hi"), "done"]], tools("echo"), template=strict)
    assert "<|im_start|>user\nhi<|im_end|>" in episode.contexts[1]


def test_a_class_written_for_verl_has_a_state_for_each_episode(tmp_path, events, monkeypatch):
    monkeypatch.setenv("UNIT", "hens")
    schema = {"type": "function", "function": {"name": "tally", "parameters": {}}}
    entry = {"class_name": f"{AGENTS}:Tally", "config": {"type": "native", "unit": "${oc.env:UNIT}"}}
    scripts = [[call("tally", amount=amount)] * 2 + ["done"] for amount in (1, 5)]
    options = {"tools_kwargs": {"tally": {"create_kwargs": {"start": 10}, "execute_kwargs": None}}}
    one, two = play(tmp_path, scripts, tool_file(tmp_path, entry | {"tool_schema": schema}), extra_info=options)
    assert replies(one) + replies(two) == ["11 hens", "12 hens", "15 hens", "20 hens"]
    assert (one.rewards, two.metrics) == ({"tools": 12.5}, {"tools/tally/total": 20})
    assert sorted(events) == [("released", 12), ("released", 20)]


@pytest.mark.cluster
def test_a_real_mcp_server_answers_and_is_started_again_after_a_crash(tmp_path):
    pytest.importorskip("mcp")
    server = {"command": sys.executable, "args": [str(AGENTS)], "env": {"BIAS": 100}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"test": server}}, indent="\t"))
    entry = {"class_name": "verl.tools.MCPBaseTool", "mcp": {"mcp_servers_config_path": str(tmp_path / "mcp.json")}}
    script = [call("add", first=1, second=2), call("add"), call("crash"), call("add", first=2, second=2), call("paint")]
    [episode] = play(tmp_path, [[*script, "done"]], tool_file(tmp_path, entry))
    assert [reply[:5] for reply in replies(episode)] == ["103", "Error", "Error", "104", "Error"]
    assert "replied with an image" in replies(episode)[-1] and "Add two numbers." in episode.contexts[0]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"class_name": "python"}, "give the url of a sandbox, or else set run_locally"),
        ({"class_name": "calculater"}, "is not calculator, python or path"),
        ({"class_name": "calculator", "confg": {}}, r"tools\.0\.confg: Extra inputs"),
        ({"class_name": f"{AGENTS}:Tally"}, r"(?s)agents\.py.*KeyError.*cannot build"),
        ({"mcp": {"command": "/no/such/program"}}, "lists no tools: FileNotFoundError"),
    ],
)
def test_an_entry_that_cannot_work_is_named(tmp_path, entry, message):
    if "mcp" in entry:
        pytest.importorskip("mcp")
    with pytest.raises(ConfigError, match=message):
        play(tmp_path, [], tool_file(tmp_path, entry))


def test_the_calculator_does_arithmetic_and_nothing_else():
    sums = {"(3 + 4) * 2^5": "224", "0.1 + 0.2": "0.3", " -7 // 2": "-4", "max(1, sqrt(16))": "4"}
    assert {text: calculator(text) for text in sums} == sums
    for text in ("9**9**9", "open('x')", "(1).real", "'a' * 9", "(-1) ** 0.5", "1+" * 999 + "1", "2**4000 * 2**4000"):
        with pytest.raises(ValueError):
            calculator(text)


@needs_sandbox
@pytest.mark.cluster
def test_local_python_is_held_to_its_time_and_memory_and_sees_no_key(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "secret")
    entry = {"class_name": "python", "config": {"run_locally": True, "timeout": 1, "memory_limit_mb": 200}}
    programs = [
        "```python\nprint(6 * 7)\n```",
        "bytearray(2**29)",
        "while True: pass",
        "import os; print(len(os.getenv('JUDGE_API_KEY', '')))",
        f"import os; print(os.path.exists({__file__!r}))",
        "print(' ' * 2**23)",
    ]
    played = play(tmp_path, [[call("python", code=code), "done"] for code in programs], tool_file(tmp_path, entry))
    expected = ["42", "MemoryError", "Error: it gave no result in time", "0", "False"]
    expected.append("Error: the program was stopped at its limit on output")
    assert [replies(episode)[0].strip().splitlines()[-1] for episode in played] == expected


def test_python_in_a_sandbox_speaks_sandbox_fusions_protocol(tmp_path):
    def answer(request):
        if len(server.requests) == 1:
            return 503, {}, "busy"
        status = "TimeLimitExceeded" if "while" in request.body["code"] else "Finished"
        result = {"status": status, "return_code": 0, "stdout": "42\n", "stderr": None}
        return 200, {}, {"status": "Success", "run_result": result}

    with json_server(answer) as server:
        config = {"sandbox_fusion_url": f"{server.url}/run_code", "default_timeout": 7, "num_workers": 3}
        entry = {"class_name": "verl.tools.sandbox_fusion_tools.SandboxFusionTool", "config": config}
        script = [call("python", code="print(42)"), call("python", code="while 1: pass"), "done"]
        [episode] = play(tmp_path, [script], tool_file(tmp_path, entry))
    assert replies(episode) == ["42\n", "Error: it gave no result in time"]
    assert server.requests[1].path == "/run_code"
    assert server.requests[1].body == {
        "code": "print(42)",
        "language": "python",
        "run_timeout": 7,
    }
