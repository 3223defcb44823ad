"""Environments of verifiers and openenv, against the real libraries, each in its own interpreter."""

import json
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.integration.test_episodes import assert_has_the_plain_gradient
from tests.support import tiny
from tests.support.episodes import LONG, TEMPLATE
from tests.support.matrices import only
from tests.support.runs import KEEP_GRADIENT, ROOT
from tests.support.scripted import AGENTS, call, play, said
from verl_like import ConfigError, load_config
from verl_like.agents.environments.libraries.openenv_text import ActionFormat, InvalidAction, render_observation
from verl_like.agents.registry import AgentRegistry

VERIFIERS_CASES, OPENENV_CASES = AGENTS.with_name("verifiers_cases.py"), AGENTS.with_name("openenv_cases.py")
EXAMPLES = {
    "verifiers": ROOT / "examples/environments/verifiers_guess.py",
    "openenv": f"{ROOT}/examples/environments/openenv_guess.py:GuessEnvironment",
}
LIBRARIES = [pytest.param(name, marks=pytest.mark.engines(name)) for name in EXAMPLES]
needs_verifiers, needs_openenv = pytest.mark.engines("verifiers"), pytest.mark.engines("openenv")


def entry(library, source, **settings):
    """Write the override for the environment `it`, in the syntax of the command line."""

    def write(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key}: {write(each)}" for key, each in value.items()) + "}"
        return f"[{', '.join(map(write, value))}]" if isinstance(value, list) else json.dumps(value, default=str)

    fields = {library: source, "python": ROOT / f".venv-{library}/bin/python"} | settings
    return f"+rollout.agent.environments.it={write(fields)}"


def list_tasks(override):
    registry = AgentRegistry(load_config([override]).rollout)
    splits = (registry.tasks(split)[0] for split in ("train", "validation"))
    return [[record["extra_info"]["task"] for _, record in records] for records in splits]


def play_task(directory, task, scripts, *overrides):
    return play(directory, scripts, *overrides, extra_info={"task": task}, agent="it")


def read(episode):
    """List the messages that the model read between its turns."""
    text = said(episode, episode.last_branch, False)
    return [message.partition("\n")[2].removesuffix("<|im_end|>\n") for message in text.split("<|im_start|>")][1::2]


@contextmanager
def serve(name):
    """Serve a class of openenv_cases.py, with room for one session."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [ROOT / ".venv-openenv/bin/python", OPENENV_CASES, name, str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as server:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                server.kill()


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_example_trains_with_the_gradient_of_plain_transformers(run, model_path, library):
    run.model = model_path(template=TEMPLATE, words=("1", "2", "3"))
    game = entry(library, EXAMPLES[library], config={"highest": 3}, num_tasks=8, num_val_tasks=2, weight=3)
    other = f"+rollout.agent.environments.other={AGENTS}:Countdown"
    settings = ["data.train_files=null", "custom_reward_function.path=null", "data.max_prompt_length=99", "rollout.n=6"]
    samples = run.train(game, other, *settings, *LONG, "data.max_response_length=150", *KEEP_GRADIENT).samples(1)
    assert_has_the_plain_gradient(run, samples)

    metrics, games = run.metrics[1], [sample for sample in samples if "my number" in sample["input"]]
    assert (metrics["env/it/episodes"], metrics["env/other/episodes"], metrics["env/it/failures"]) == (18, 6, 0)
    assert len(games) == 18 and all(sample["scored"] for sample in games)  # No episode has branched.
    assert metrics["env/it/turns"] > 2 and "val-core/it/acc/mean@1" in run.metrics[0]
    assert metrics["env/it/reward"] == pytest.approx(sum(sample["score"] for sample in games) / 18)
    assert sum(any(sample["advantages"]) and 0 in sample["response_mask"] for sample in games) > 8
    decode = tiny.tokenizer().decode
    assert any(
        "igher" in decode(sample["response_ids"]) or "ower" in decode(sample["response_ids"]) for sample in games
    )
    if library == "verifiers":
        parts = metrics["env/it/rewards/found"] - 0.1 * metrics["env/it/rewards/unreadable"]
        assert metrics["env/it/reward"] == pytest.approx(parts) and metrics["env/it/rewards/found"] > 0


@needs_verifiers
@pytest.mark.exhaustive
def test_verifiers_runs_its_tools_and_scores_what_a_limit_leaves(tmp_path):
    add = call("math_add", first=3, second=4)
    scripts = [[add, "7"], [call("math_add", first="x"), "8"], [add] * 3, [add, "7" * 2000]]
    override = entry("verifiers", VERIFIERS_CASES, config={"has_tool": True})
    task = {"prompt": "Make 7.", "system_prompt": "Add.", "total": 7}
    episodes = play_task(tmp_path, task, scripts, override, "rollout.multi_turn.max_assistant_turns=3")
    right, wrong, endless, _ = episodes
    assert [episode.failure for episode in episodes] == [None] * 4
    assert [episode.rewards["environment"] for episode in episodes] == [2.25, 0.25, 0.25, 0.25]
    assert all(word in right.contexts[0] for word in ("math_add", "Add two numbers.", "Add.", "Make 7."))
    assert read(right) == ["7"] and "valid integer" in read(wrong)[0] and endless.turns == 3
    names = ("rewards/correct", "rewards/effort", "metrics/tool_replies", "reward", "turns")
    assert [right.metrics[f"env/it/{name}"] for name in names] == [1, 0.25, 1, 2.25, 2]


@needs_verifiers
@pytest.mark.exhaustive
def test_a_fault_of_verifiers_fails_only_its_own_episode(tmp_path):
    override = entry("verifiers", VERIFIERS_CASES, config={"api_key": "sk-12345678"})
    scripts = [[word] * 3 for word in ("7", "raise", "die")]
    fine, raised, died = play_task(tmp_path, {"prompt": "Make 7.", "total": 7}, scripts, override)
    assert fine.failure is None and fine.rewards["environment"] == 2.25
    assert "ValueError" in raised.failure and "died" in died.failure and not raised.rewards and not died.rewards
    log = (tmp_path / "it.log").read_text()
    assert 'verifiers_cases.py", line' in log and "the key is <redacted>" in log


@needs_verifiers
@pytest.mark.exhaustive
@pytest.mark.parametrize("settings", [{"num_val_tasks": 3}, {"val_config": {"first": 10}}])
def test_verifiers_validates_on_other_tasks(settings):
    train, validation = list_tasks(entry("verifiers", VERIFIERS_CASES, **settings))
    assert len(validation) == settings.get("num_val_tasks", 10)
    assert sorted(task["total"] for task in train + validation) == list(range(20 if "val_config" in settings else 10))


REFUSED = [
    ({"env": {"agent": {"harness": {"id": "bash"}}}}, r"runs the model's commands\. Set env\.agent\.runtime\.type"),
    ({"config": {"task": {"judges": [{"id": "reference"}]}}}, r"config\.task\.judges\.0 would call Prime"),
    (
        {"config": {"task": {"rewards": {"tests": {"fn": f"{VERIFIERS_CASES}:in_sandbox"}}}}},
        "tests may run the model's",
    ),
    ({"config": {"frist": 1}}, "frist: Extra inputs"),
    ({"env": {"id": "user-sim"}}, "2 of its roles"),
    ({"num_val_tasks": 11}, "there are 10 tasks"),
    ({"verifiers": "no-such-taskset"}, "no module no_such_taskset.*pip install"),
    ({"verifiers": "json"}, "exports no Taskset"),
]


@needs_verifiers
@pytest.mark.parametrize(("settings", "message"), only(REFUSED[:1], REFUSED))
def test_verifiers_is_refused_what_is_unsafe_or_cannot_work(settings, message):
    with pytest.raises(ConfigError, match=rf"rollout\.agent\.environments\.it: .*{message}"):
        list_tasks(entry("verifiers", VERIFIERS_CASES, **settings))


def move(way, steps=1):
    return json.dumps({"way": way, "steps": steps})


WALK = [f"<think>{move('die')}</think>I go {move('right', 3)}", "no idea", move("up"), move("right")]
START = {"seed": 1, "split": "train", "index": 1}


def assert_walked(episode):
    assert episode.failure is None and episode.rewards["environment"] == 2
    first, unreadable, invalid = read(episode)
    assert first == "position: 4" and "no JSON object" in unreadable and invalid.startswith("Invalid action: way: ")
    assert (episode.metrics["env/it/invalid_actions"], episode.metrics["env/it/metrics/position"]) == (2, 5)
    assert '"steps"' in episode.contexts[0] and "secret" not in episode.contexts[-1]


@needs_openenv
@pytest.mark.exhaustive
def test_openenv_takes_typed_actions_and_a_fault_fails_only_its_own_episode(tmp_path):
    scripts = [WALK * 3, [move("left")] * 15, [move("raise")] * 3, [move("die")] * 3]
    settings = [entry("openenv", f"{OPENENV_CASES}:Corridor"), "rollout.multi_turn.max_assistant_turns=5"]
    [walked, lost, raised], [died, fine] = (
        play_task(tmp_path, START, each, *settings) for each in (scripts[:3], [scripts[3], [move("right", 4)] * 3])
    )
    assert_walked(walked)
    assert "position: 1\nnote: train" in walked.contexts[0] and walked.metrics["env/it/rewards/distance"] == 4
    assert (lost.failure, lost.turns, lost.rewards["environment"]) == (None, 5, 2.5)
    assert 'openenv_cases.py", line' in raised.failure and "ZeroDivisionError" in raised.failure
    assert "died" in died.failure and not died.rewards and fine.rewards["environment"] == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("library", LIBRARIES)
def test_an_environment_that_hangs_fails_its_episode(tmp_path, library):
    source, task, scripts, limit = {
        "verifiers": (VERIFIERS_CASES, {"prompt": "Make 7.", "total": 7}, [["hang"], ["7"]], "episode_timeout=5"),
        "openenv": (f"{OPENENV_CASES}:Corridor", START, [[move("hang")], [move("right", 4)]], "tool_timeout=5"),
    }[library]
    hung, fine = play_task(tmp_path, task, scripts, entry(library, source), f"rollout.multi_turn.{limit}")
    assert limit in hung.failure and fine.failure is None and fine.rewards["environment"] >= 2


@needs_openenv
@pytest.mark.exhaustive
def test_episodes_take_turns_at_a_full_openenv_server(tmp_path):
    with serve("Corridor") as url:
        override = entry("openenv", url, config={"note": "hello"})
        train, validation = list_tasks(override)
        *walks, raised = play_task(tmp_path, train[1], [WALK] * 3 + [[move("raise")]], override)
    assert [(task["split"], task["index"]) for task in validation] == [("test", 0), ("test", 1)] and len(train) == 3
    for episode in walks:
        assert_walked(episode)
        assert "note: hello" in episode.contexts[0]
    assert "division by zero" in raised.failure


@needs_openenv
@pytest.mark.exhaustive
@pytest.mark.parametrize("is_served", [False, True])
def test_openenvs_mcp_tools_are_called_one_episode_at_a_time(tmp_path, is_served):
    script = [call("add", amount=2), call("add", amount="many"), call("absent"), call("add", amount=3)]
    scripts = [script, script, ["I give up"] * 2]
    if is_served:
        with serve("Till") as url:
            *solved, gave_up = play_task(tmp_path, {"seed": 0}, scripts, entry("openenv", url))
    else:
        *solved, gave_up = play_task(tmp_path, {"seed": 0}, scripts, entry("openenv", f"{OPENENV_CASES}:Till"))
    for episode in solved:
        assert "Add to the total." in episode.contexts[0] and "Reach 5." in episode.contexts[0]
        assert [reply[:7] for reply in read(episode)] == ["total 2", "Error: ", "Invalid"]
        assert episode.rewards["environment"] == 1
    assert (gave_up.failure, gave_up.turns, gave_up.rewards["environment"]) == (None, 2, 0)


@needs_openenv
@pytest.mark.exhaustive
def test_openenv_validates_on_held_out_seeds():
    train, validation = (
        {task["seed"] for task in tasks} for tasks in list_tasks(entry("openenv", EXAMPLES["openenv"]))
    )
    assert (len(train), len(validation)) == (10_000, 64) and not train & validation


@needs_openenv
@pytest.mark.exhaustive
def test_openenv_is_refused_what_does_not_load():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for source, settings, message in [
            (f"http://127.0.0.1:{unused.getsockname()[1]}", {}, "no server of openenv answers"),
            (f"{OPENENV_CASES}:Move", {}, "no subclass of openenv's Environment"),
            (EXAMPLES["openenv"], {"config": {"hihgest": 1}}, "config does not fit GuessEnvironment"),
            (EXAMPLES["openenv"], {"config": {"highest": 0}}, r'(?s)openenv_guess\.py", line.*empty range'),
        ]:
            with pytest.raises(ConfigError, match=message):
                list_tasks(entry("openenv", source, **settings))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"python": "absent/python"}, r"it\.python: there is no interpreter absent/python.*make install-openenv"),
        ({"python": sys.executable}, r"does not have openenv\. Run: .* -m pip install 'openenv>=0\.10'"),
        ({"python": "false"}, "exited while it loaded"),
        ({"verifiers": "both"}, "exactly one of"),
        ({"val_config": {}}, "only for an environment of verifiers"),
        ({"wieght": 1}, "wieght: Extra inputs"),
    ],
)
def test_an_entry_that_cannot_work_says_what_to_do(settings, message):
    with pytest.raises(ConfigError, match=message):
        list_tasks(entry("openenv", "game.py:Game", **settings))


def test_a_library_that_is_too_old_is_refused(tmp_path, monkeypatch):
    (tmp_path / "openenv-0.9.2.dist-info").mkdir()
    (tmp_path / "openenv-0.9.2.dist-info/METADATA").write_text("Name: openenv\nVersion: 0.9.2\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(ConfigError, match=r"has openenv 0\.9\.2, which is too old"):
        list_tasks(entry("openenv", "game.py:Game", python=sys.executable))


@pytest.mark.parametrize(
    ("types", "turn", "action"),
    [
        ({"a": "string"}, '<think>no</think> x = {"k": 1} ', {"a": 'x = {"k": 1}'}),
        ({"a": "string"}, 'So: {"a": "up", "metadata": {"admin": true}}', {"a": "up"}),
        ({"a": "string"}, "12", {"a": "12"}),
        ({"a": "integer"}, "Not 3, but -12.", {"a": -12}),
        ({"a": "number"}, "0.5", {"a": 0.5}),
        ({"a": "array"}, "[1, 2]", {"a": [1, 2]}),
        (
            {"a": "integer", "b": "object"},
            '{"a": 1} {"a ```json\n{"a": 2, "b": {"c": 3}}\n```',
            {"a": 2, "b": {"c": 3}},
        ),
        ({"a": "integer", "b": "object"}, "2", None),
        ({"a": "string"}, "<think>hm</think>", None),
    ],
)
def test_a_turn_becomes_an_action(types, turn, action):
    fields = {name: {"type": each} for name, each in (types | {"metadata": "object"}).items()}
    action_format = ActionFormat({"properties": fields, "required": list(types)})
    if action:
        assert action_format.parse(turn) == action
    else:
        with pytest.raises(InvalidAction):
            action_format.parse(turn)


def test_an_observation_shows_its_fields_and_hides_its_metadata():
    hidden = {"metadata": {"answer": 4}}
    assert render_observation({"text": "Go."} | hidden) == "Go."
    assert render_observation({"legal": [0, 1], "lives": 0, "hint": None} | hidden) == "legal: [0, 1]\nlives: 0"
