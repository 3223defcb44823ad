"""A run directory records what trained it, holds the user's code, and works from anywhere."""

import hashlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import yaml

from tests.support.faults import refusal
from tests.support.runs import WORDS, read_lines, row, write_lines
from verl_like import UserError, load_config, plugins, train
from verl_like.cli.commands import main, run_eval, run_export
from verl_like.config.settings import redact_document

REWARD = """
import os

from letters import count

def compute_score(solution_str, **_):
    open(os.environ["CALLS"], "a").write(__file__ + "\\n")
    return count(solution_str)
"""
LETTERS = "def count(text): return sum(map(ord, text)) % 7\n"
COMMAND = [
    *("algorithm=grpo", "model.path=model", "model.dtype=float32", "data.train_files=data/train.jsonl"),
    *("data.val_files=data/val.jsonl", "data.train_batch_size=4", "data.max_response_length=6", "rollout.n=4"),
    *("actor.optim.lr=1e-2", "reward.custom_reward_function.path=scoring/reward.py", "trainer.launcher=local"),
    *("trainer.total_training_steps=2", "trainer.default_local_dir=runs/first", "trainer.rollout_data_dir=dumps"),
    *("reward.num_workers=0", "trainer.val_before_train=false", "eval.n=2"),
]
SECRET = "sk-3f9a1c7e55d0"


class Project:
    """A user's folder. Each command forgets the user's modules, as a new process would."""

    def __init__(self, root, model, monkeypatch):
        self.root, self.path, self.monkeypatch = root, root / "project", monkeypatch
        self.run, self.calls, self.elsewhere = self.path / "runs/first", root / "calls.txt", root / "elsewhere"
        shutil.copytree(model, self.path / "model")
        for folder in (self.path / "data", self.elsewhere):
            folder.mkdir()
        write_lines(self.path / "data/train.jsonl", map(row, WORDS[:8]))
        write_lines(self.path / "data/val.jsonl", map(row, WORDS[8:]))
        self.write({"scoring/reward.py": REWARD, "scoring/letters.py": LETTERS, "scoring/unused.py": ""})
        self.sys_path = list(sys.path)
        monkeypatch.setenv("CALLS", str(self.calls))
        monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(self, files):
        for name, text in files.items():
            (self.path / name).parent.mkdir(exist_ok=True)
            (self.path / name).write_text(text)

    def enter(self, directory):
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__")).startswith(str(self.root)):
                del sys.modules[name]
        self.monkeypatch.chdir(directory)
        self.monkeypatch.setattr(sys, "path", [str(directory), *self.sys_path])  # As under `python -m`.
        self.monkeypatch.setattr(plugins, "_user_directories", set())
        self.monkeypatch.setattr(plugins, "_import_roots", {})
        self.calls.unlink(missing_ok=True)

    def train(self, *more):
        self.enter(self.path)
        main(None, [*COMMAND, *more])

    def train_from(self, run, *more):
        self.enter(self.elsewhere)
        main(None, ["--config-name", os.path.relpath(run / "config.yaml"), *more])

    def evaluate(self, run, *more):
        self.enter(self.elsewhere)
        run_eval([f"eval.checkpoint={os.path.relpath(run)}", *more])
        record = read_lines(run / "eval/results.jsonl")[-1]
        return [sample["score"] for line in read_lines(run / "eval" / record["samples"]) for sample in line["samples"]]

    def copy(self, name="copy"):
        return shutil.copytree(self.run, self.root / name)

    def files_that_scored(self):
        return set(map(Path, self.calls.read_text().splitlines())) if self.calls.exists() else set()


@pytest.fixture
def project(tmp_path, model_path, monkeypatch):
    project = Project(tmp_path, model_path(), monkeypatch)
    yield project
    project.enter(tmp_path)


def weights(run):
    return (run / "final_model/model.safetensors").read_bytes()


def periods(run):
    return json.loads((run / "record.json").read_text())["periods"]


def list_files(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_copied_run_gives_the_same_scores_and_the_same_bits_without_the_rewards_file(project, capsys):
    project.train()
    copy, scores = project.copy(), project.evaluate(project.run)
    assert len(set(scores)) > 1 and project.files_that_scored() == {project.path / "scoring/reward.py"}
    project.train("trainer.total_training_steps=3", "trainer.default_local_dir=longer", "trainer.rollout_data_dir=null")
    shutil.rmtree(project.path / "scoring")
    (project.elsewhere / "letters.py").write_text("def count(text): return 0")
    untouched = list_files(project.path)
    capsys.readouterr()

    assert project.evaluate(copy) == scores
    assert project.files_that_scored() == {copy / "code/1/reward.py"}
    assert f"{copy / 'code/1'}, whose code may run: letters.py, reward.py" in "".join(capsys.readouterr())

    project.train_from(copy, "trainer.default_local_dir=new")
    new = project.elsewhere / "new"
    assert weights(new) == weights(project.run) != (project.path / "model/model.safetensors").read_bytes()
    assert "The data, models, code and main packages are those of" in "".join(capsys.readouterr())
    assert list_files(new / "code") == list_files(project.run / "code")

    project.train_from(copy, "trainer.total_training_steps=3", "reward.num_workers=1")
    assert weights(copy) == weights(project.path / "longer")
    log = "".join(capsys.readouterr())
    assert "Resuming from" in log and "data.train_files" not in log and "differs from" not in log
    assert list_files(project.path) == untouched and sorted(os.listdir(project.elsewhere)) == ["letters.py", "new"]


@pytest.mark.cluster
def test_the_record_and_the_copies_follow_the_users_own_edits(project, capsys):
    project.train("trainer.total_training_steps=1")
    [first] = periods(project.run)
    assert first["verl_like"] == importlib.metadata.version("verl-like")
    assert first["packages"]["torch"] == importlib.metadata.version("torch")
    for hashes, file in [
        (first["data"]["data.train_files"][0], "data/train.jsonl"),
        (first["models"]["model.path"], "model/model.safetensors"),
        (first["code"], "scoring/letters.py"),
    ]:
        assert hashes["sha256"][Path(file).name] == hashlib.sha256((project.path / file).read_bytes()).hexdigest()

    copy = project.copy()
    project.write({"scoring/letters.py": "def count(text): return 100 + len(text)\n"})
    assert min(project.evaluate(project.run)) >= 100 > max(project.evaluate(copy))
    record = project.run / "record.json"
    record.write_text(record.read_text().replace(f'"torch": "{first["packages"]["torch"]}"', '"torch": "1.0"'))
    capsys.readouterr()
    project.train_from(project.run, "trainer.total_training_steps=2")
    assert "the code of letters.py; torch 1.0 -> " in "".join(capsys.readouterr())
    assert [(each["first_step"], each["code"]["copies"]) for each in periods(project.run)] == [
        (1, "code/1"),
        (2, "code/2"),
    ]
    assert list_files(project.run / "code/1") == {"reward.py": REWARD.encode(), "letters.py": LETTERS.encode()}
    assert (project.path / "dumps/2.jsonl").exists() and not os.listdir(project.elsewhere)


@pytest.mark.cluster
def test_the_same_command_resumes_with_the_copy_of_a_file_that_is_gone(project, capsys):
    project.train("trainer.total_training_steps=1")
    shutil.rmtree(project.path / "scoring")
    for steps in (2, 3):
        project.train(f"trainer.total_training_steps={steps}")
        assert project.files_that_scored() == {project.run / "code/1/reward.py"}
    assert "as the originals are gone: letters.py, reward.py" in "".join(capsys.readouterr())
    assert "there is no Python file" in refusal(
        lambda arguments: project.train(*arguments), ["trainer.resume_mode=disable"], capsys
    )


@pytest.mark.cluster
def test_a_run_that_is_named_as_a_model_runs_none_of_its_code(project):
    project.train("trainer.total_training_steps=1")
    copy, ran = project.copy(), project.root / "ran"
    for name in ("reward.py", "letters.py"):
        (copy / "code/1" / name).write_text(f"open({str(ran)!r}, 'w')\ndef compute_score(solution_str): return 1")
    project.train(f"model.path={copy}", "trainer.default_local_dir=child", "trainer.total_training_steps=1")
    project.evaluate(project.run, f"eval.against={copy}")
    project.enter(project.path)
    run_eval([*COMMAND, f"eval.models=[{copy}]"])
    run_export([f"export.checkpoint={copy}", "export.output=exported"])
    assert not ran.exists()
    assert not [*(project.path / "exported").rglob("*.py"), *(project.run / "final_model").rglob("*.py")]
    project.evaluate(copy)
    assert ran.exists()


def test_a_copied_run_may_ask_for_nothing_but_its_own_copies(project, capsys):
    project.train("trainer.total_training_steps=1")
    outside = project.path / "scoring/reward.py"

    def set_key(copy, section, value):
        config = yaml.safe_load((copy / "config.yaml").read_text())
        config["rollout"][section] |= value
        (copy / "config.yaml").write_text(yaml.safe_dump(config))

    def link_out(copy):
        (copy / "code/1/reward.py").unlink()
        (copy / "code/1/reward.py").symlink_to(outside)

    def download(copy):
        (copy / ".cache/huggingface/download").mkdir(parents=True)
        (copy / ".cache/huggingface/download/config.yaml.metadata").touch()

    changes = [
        link_out,
        download,
        lambda copy: set_key(copy, "multi_turn", {"tools": [f"{outside}:compute_score"]}),
        lambda copy: set_key(copy, "agent", {"programs": {"shell": ["true"]}}),
        lambda copy: set_key(copy, "engine_kwargs", {"vllm": {"worker_cls": "a.B"}}),
    ]
    for index, change in enumerate(changes):
        change(copy := project.copy(str(index)))
        project.enter(project.elsewhere)
        # An entry of the user's own in a dictionary does not vouch for the file's other entries.
        arguments = [f"eval.checkpoint={copy}", "+rollout.engine_kwargs.vllm.seed=1"]
        assert "add --config-name" in refusal(run_eval, arguments, capsys), index
        assert not project.files_that_scored()


TOOLS = f"""
tools:
  - class_name: tools/search.py:Search  # old key: {SECRET}
    config: {{api_key: {SECRET}, limit: 3}}
    tool_schema:
      type: function
      function: {{name: search, parameters: {{type: object, properties: {{password: {{type: string}}}}}}}}
"""
SEARCH = """
from kit.words import FOUND

class Search:
    def __init__(self, config, tool_schema): pass
    async def execute(self, instance_id, parameters, **_): return FOUND, 0.0, {}
"""


@pytest.mark.cluster
def test_a_tool_config_is_copied_without_its_secrets_and_with_its_code(project, capsys):
    kit = {"kit/__init__.py": "", "kit/words.py": "from .found import FOUND", "kit/found.py": "FOUND = 'ox'"}
    template = (project.path / "model/chat_template.jinja").read_text()
    project.write({"tools.yaml": TOOLS, "tools/search.py": SEARCH, "template.jinja": template, **kit})
    settings = ["rollout.multi_turn.tool_config_path=tools.yaml", "rollout.agent.default_agent_loop=single_turn_agent"]
    project.train(*settings, "model.custom_chat_template=template.jinja", "trainer.total_training_steps=1")
    copies = list_files(project.run / "code/1")
    assert set(copies) == {*kit, "tools.yaml", "tools/search.py", "template.jinja"} | {
        "scoring/reward.py",
        "scoring/letters.py",
    }
    assert not [name for name, content in list_files(project.run).items() if SECRET.encode() in content]
    assert yaml.safe_load(copies["tools.yaml"]) == yaml.safe_load(TOOLS.replace(SECRET, "<redacted>"))

    scores, copy = project.evaluate(project.run), project.copy()
    for name in ("tools.yaml", "tools/search.py", "template.jinja", "kit/found.py"):
        (project.path / name).unlink()
    project.enter(project.elsewhere)
    assert "tools.0.config.api_key is a secret" in refusal(run_eval, [f"eval.checkpoint={copy}"], capsys)
    (copy / "code/1/tools.yaml").write_bytes(copies["tools.yaml"].replace(b"<redacted>", b"${oc.env:CALLS}"))
    assert project.evaluate(copy) == scores


def test_secrets_are_known_by_a_variables_name_and_by_their_form():
    def redact(name, value):
        return redact_document({"tools": [{"config": {name: value}}]})["tools"][0]["config"][name]

    for name in ("PGPASSWORD", "MYSQL_PASS", "AUTHTOKEN", "GITHUB_PAT"):
        assert redact(name, SECRET) == "<redacted>"
    forms = ["Bearer {}", "Authorization: Bearer {}", "host=db user=me password={} port=1", "https://x{}@host/"]
    assert {redact("setting", form.format(SECRET)) for form in forms} == {"<redacted>"}
    harmless = {"first_pass": "yes", "title": "Bearer of bad news", "url": "ssh://git@host/a", "hint": "Say password=x"}
    assert {name: redact(name, value) for name, value in harmless.items()} == harmless


@pytest.mark.exhaustive
def test_a_renamed_run_uses_the_edited_reward_that_lies_inside_it(project):
    project.run.mkdir(parents=True)
    (project.run / "reward.py").write_text("def compute_score(solution_str): return 1")
    project.train("reward.custom_reward_function.path=runs/first/reward.py", "trainer.total_training_steps=1")
    renamed = project.run.rename(project.path / "runs/renamed")
    (renamed / "reward.py").write_text("def compute_score(solution_str): return 7")
    assert set(project.evaluate(renamed)) == {7}


def test_the_secrets_of_an_mcp_server_are_redacted():
    def build(secret, from_environment):
        arguments = ["server.py", "--api-key", secret, "--port", "80", "--no-auth", "--verbose"]
        local = {"command": "python", "args": arguments, "env": {"GITHUB_TOKEN": secret, "A_KEY": from_environment}}
        return {"mcpServers": {"secret_store": local, "web": {"url": "http://a", "headers": {"Authorization": secret}}}}

    assert redact_document(build(SECRET, f"${{oc.env:A,{SECRET}}}")) == build("<redacted>", "${oc.env:A}")
    for argument in (f"--token={SECRET}", f"Authorization: Bearer {SECRET}", f"postgres://me:{SECRET}@host/db"):
        assert SECRET not in str(redact_document({"mcpServers": {"a": {"args": [argument]}}}))


@pytest.mark.exhaustive
def test_a_module_of_the_working_directory_and_changed_data_are_followed(project, capsys):
    project.write({"scoring/__init__.py": "", "scoring/reward.py": REWARD.replace("from letters", "from .letters")})
    project.train("reward.custom_reward_function.path=scoring.reward", "data.train_files='data:train[:4]'")
    copy, scores = project.copy(), project.evaluate(project.run)
    shutil.rmtree(project.path / "scoring")
    assert project.evaluate(copy, "reward.num_workers=1") == scores
    write_lines(project.path / "data/train.jsonl", map(row, WORDS[2:]))
    capsys.readouterr()
    project.train_from(copy, "trainer.default_local_dir=new")
    assert "record.json in: the content of data.train_files." in "".join(capsys.readouterr())


@pytest.mark.exhaustive
def test_a_project_that_moved_with_its_run_uses_its_own_files(project):
    project.train()
    moved = project.path.rename(project.root / "moved")
    project.evaluate(moved / "runs/first")
    assert project.files_that_scored() == {moved / "scoring/reward.py"}


MCP_SERVER = """
from mcp.server import MCPServer
from kit import FOUND

server = MCPServer("search")

@server.tool()
def search() -> str:
    return FOUND

server.run()
"""
AGENT = """
import json, os, sys, kit
from urllib.request import Request, urlopen

body = json.dumps({"model": "policy", "messages": [{"role": "user", "content": "ox"}]}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
urlopen(Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers))
json.dump(len(kit.FOUND), open(sys.argv[1], "w"))
"""


@pytest.mark.exhaustive
@pytest.mark.usefixtures("isolated")
def test_the_scripts_of_an_mcp_server_and_of_a_command_run_from_the_copy(project):
    pytest.importorskip("mcp")
    server = {"command": sys.executable, "args": ["bin/server.py"]}
    files = {"tools.yaml": "tools: [{mcp: {mcp_servers_config_path: servers.json}}]", "bin/kit.py": "FOUND = 'cat'"}
    files |= {"servers.json": json.dumps({"mcpServers": {"a": server}}), "bin/server.py": MCP_SERVER}
    project.write(files | {"bin/agent.py": AGENT})
    project.train(
        "rollout.multi_turn.tool_config_path=tools.yaml",
        f"+rollout.agent.programs.mine=[{sys.executable},bin/agent.py,'{{result_file}}']",
        "trainer.total_training_steps=1",
    )
    copy, scores = project.copy(), project.evaluate(project.run)
    shutil.rmtree(project.path / "bin")
    for name in ("tools.yaml", "servers.json"):
        (project.path / name).unlink()
    assert project.evaluate(copy) == scores == [3] * 8


@pytest.mark.exhaustive
def test_a_large_model_is_sampled_and_the_engines_packages_are_listed(run, monkeypatch):
    monkeypatch.setattr("verl_like.checkpoint.recorder._MAX_HASHED_MODEL_BYTES", 1000)
    monkeypatch.setattr("verl_like.checkpoint.recorder._SAMPLED_BYTES", 20_000)
    [period] = periods(run.train("rollout.name=hf", f"rollout.python={sys.executable}").directory)
    content, model = Path(run.model, "model.safetensors").read_bytes(), period["models"]["model.path"]
    assert model["size_and_sampled_crc32"] == {"model.safetensors": [len(content), zlib.crc32(content)]}
    assert "config.json" in model["sha256"] and "model.safetensors" not in model["sha256"]
    assert period["engine_packages"]["torch"] == importlib.metadata.version("torch")


SCRIPT = """
import verl_like
from verl_like.dataflows import DATAFLOWS

def own_loop(job):
    DATAFLOWS["ppo"](job)

verl_like.main(own_loop)
"""


@pytest.mark.exhaustive
def test_a_script_with_its_own_dataflow_is_copied_and_trains_again(project):
    def python(directory, *arguments):
        done = subprocess.run([sys.executable, *arguments], cwd=directory, capture_output=True, text=True, check=True)
        return done.stdout + done.stderr

    project.write({"train.py": SCRIPT})
    python(project.path, "train.py", *COMMAND)
    copy = project.copy()
    (project.path / "train.py").unlink()
    shutil.rmtree(project.path / "scoring")
    saved = ["--config-name", str(copy / "config.yaml")]
    python(project.elsewhere, copy / "code/1/train.py", *saved, "trainer.default_local_dir=new")
    assert weights(project.elsewhere / "new") == weights(copy)
    with pytest.raises(UserError, match=f"own_loop, was passed by a program.* as {copy / 'code/1/train.py'} does"):
        train(load_config(["trainer.default_local_dir=other"], saved[1]))
    project.train_from(copy, "trainer.default_local_dir=other", "algorithm.dataflow=ppo")
    assert weights(project.elsewhere / "other") == weights(copy)


def test_a_damaged_origin_is_named(tmp_path):
    (tmp_path / "config.yaml").write_text("sources: {}\norigin: here")
    with pytest.raises(UserError, match="`origin` in"):
        train(load_config([], str(tmp_path / "config.yaml")))
