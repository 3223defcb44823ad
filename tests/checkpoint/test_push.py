"""`export.push_to_hub`, through huggingface_hub, against a mock of the Hub on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import oracle
from tests.support.cards import export_to, find_code, read_card, read_metadata, read_stages, run_snippet
from tests.support.model_hub import READ_TOKEN, WRITE_TOKEN, Repository, serve_models
from tests.support.runs import Run
from verl_like import UserError, load_config
from verl_like.checkpoint.export import export

PUSH = "export.push_to_hub=team/model"


@pytest.fixture(scope="module")
def trained(tmp_path_factory, model_path):
    return Run(tmp_path_factory.mktemp("run"), model_path()).train("model.lora_rank=2").directory


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serve_models() as server:
        constants = {  # The library has read its variables by now.
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_TOKEN_PATH": str(tmp_path / "no-token"),
        }
        for name, value in constants.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # Its client keeps the endpoint that it began with.
        monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
        yield server


def push(checkpoint, *settings):
    return export(load_config([f"export.checkpoint={checkpoint}", PUSH, *settings]))


def test_a_push_is_private_and_its_lineage_comes_back_from_the_hub(hub, trained, tmp_path):
    assert push(trained / "final_model") == f"{hub.url}/team/model"
    repository = hub.repositories["team/model"]
    assert repository.private and repository.num_commits == 1
    assert repository.files["model.safetensors"] == (trained / "final_model/model.safetensors").read_bytes()
    assert not [name for name, content in repository.files.items() if str(tmp_path.parent).encode() in content]
    card = repository.files["README.md"].decode()
    assert "verl-like serve model.path=team/model\n" in find_code(card, "bash")
    assert run_snippet(tmp_path, card)["answer"] == run_snippet(trained / "final_model")["answer"]

    final = Run(tmp_path / "child", "team/model").train().directory / "final_model"
    first, second = read_stages(final)
    assert [first] == read_stages(trained / "final_model") and second["start"]["commit"] == repository.commit
    assert read_metadata(final).base_model == "team/model"


def test_a_public_repository_needs_to_be_asked_for(hub, trained, tmp_path):
    repository = hub.repositories["team/model"] = Repository(private=False)
    with pytest.raises(UserError, match=r"is a public repository\. Set export\.private=false"):
        export_to(tmp_path / "out", trained, PUSH)
    assert not repository.files and not (tmp_path / "out").exists()
    assert 'path = "."' in read_card(export_to(tmp_path / "out", trained, PUSH, "export.private=false"))
    assert repository.num_commits == 1
    push(trained, "export.private=false", "export.push_to_hub=team/new")
    assert not hub.repositories["team/new"].private


def test_only_weights_that_would_shadow_the_new_ones_are_deleted(hub, trained, tmp_path):
    own = dict.fromkeys(("LICENSE", "notes.txt", "model.gguf", "old/model.safetensors", "mine.safetensors"), b"mine")
    stale = dict.fromkeys(("model-00001-of-00002.safetensors", "model.safetensors.index.json"), b"old")
    repository = hub.repositories["team/model"] = Repository(private=True, files=own | stale)
    for index, is_adapter in enumerate((False, True, False)):
        local = export_to(tmp_path / str(index), trained, PUSH, f"export.adapter={is_adapter}")
        exported = {file.relative_to(local).as_posix() for file in local.rglob("*") if file.is_file()}
        assert repository.files.keys() == exported | own.keys() and own.items() <= repository.files.items()
        assert not [name for name, content in repository.files.items() if str(tmp_path.parent).encode() in content]


@pytest.mark.parametrize(
    ("name", "token", "message"),
    [
        ("model", WRITE_TOKEN, "must be OWNER/NAME"),
        ("team/../model", WRITE_TOKEN, "must be OWNER/NAME"),
        ("team/model", "", "needs a token that may write"),
        ("team/model", "hf_MadeUpTokenThatIsWrong", r"does not accept the token \(401\)"),
        ("team/model", READ_TOKEN, r"may not write there \(403"),
        ("team/existing", READ_TOKEN, r"may not write there \(403"),
        ("stranger/model", WRITE_TOKEN, r"may not write there \(403"),
    ],
)
def test_name_token_and_access_are_checked_first(hub, trained, tmp_path, monkeypatch, name, token, message):
    hub.repositories["team/existing"] = Repository(private=True)
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(UserError, match=message):
        export_to(tmp_path / "out", trained, f"export.push_to_hub={name}")
    assert not (tmp_path / "out").exists() and list(hub.repositories) == ["team/existing"]


def test_a_hub_that_cannot_be_reached_is_reported(hub, trained, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(UserError, match=r"nothing could be sent to http://127\.0\.0\.1.*Check the network"):
            push(trained)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE is set"):
        push(trained)


def test_an_export_whose_push_fails_is_kept_and_can_be_pushed_later(hub, trained, tmp_path):
    hub.commit_status = 403
    with pytest.raises(UserError, match=f"quota is used up.* push it with export.checkpoint={tmp_path / 'out'}"):
        export_to(tmp_path / "out", trained, PUSH)
    assert oracle.load(tmp_path / "out") and not hub.repositories["team/model"].files
    hub.commit_status = 200
    push(tmp_path / "out")
    assert "model.safetensors" in hub.repositories["team/model"].files


@pytest.mark.exhaustive
def test_the_command_pushes_to_hf_endpoint(trained, tmp_path):
    with serve_models() as hub:
        variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
        command = [Path(sys.executable).with_name("verl-like"), "export", f"export.checkpoint={trained}", PUSH]
        environment = os.environ | variables | {"HF_TOKEN": WRITE_TOKEN}
        result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    output = result.stdout + result.stderr
    assert f"Pushed to {hub.url}/team/model, which is private" in output and WRITE_TOKEN not in output
    assert "lineage.json" in hub.repositories["team/model"].files
