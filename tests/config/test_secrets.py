"""No secret reaches a file, a logger or the console, and terminal escapes in untrusted text are neutralized."""

import json
import os

import pytest

from tests.support.faults import files_with, refusal
from tests.support.runs import WORDS, row, write_lines
from tests.support.scripted import play
from verl_like import ConfigError, load_config, main
from verl_like.cli.commands import show_config

FROM_ENVIRONMENT, LITERAL, HOME = "sk-from-the-environment", "sk-written-in-the-config", "a-private-directory"
KWARGS = "reward.custom_reward_function.reward_kwargs"


@pytest.mark.cluster
def test_a_run_with_two_secrets_shows_neither_and_resumes(run, tmp_path):
    """A process of its own, since a logger may record its command line."""
    for module in ("wandb", "tensorboard", "mlflow"):
        pytest.importorskip(module)
    given = [f"+{KWARGS}.api_key=${{oc.env:GRADER}}", f"+{KWARGS}.options.headers.X-API-Key={LITERAL}"]
    given += ["custom_reward_function.name=with_keys", "trainer.logger=[console,wandb,tensorboard,mlflow]"]
    done = run.process(*given, env=os.environ | {"GRADER": FROM_ENVIRONMENT})
    assert done.returncode == 0 and "<redacted> and <redacted> are refused" in done.stdout, done.stderr
    assert f"{KWARGS}.api_key" not in done.stdout and "${oc.env:GRADER}" in (run.directory / "config.yaml").read_text()

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADER", FROM_ENVIRONMENT + "-rotated")
        saved = str(run.directory / "config.yaml")
        with pytest.raises(ConfigError, match=rf"{KWARGS}\.options\.headers\.X-API-Key is a secret.*Give it again"):
            load_config([], saved)
        main(None, ["--config-name", saved, given[1], "trainer.total_training_steps=2", "trainer.logger=[console]"])
    assert list(run.metrics) == [1, 2]
    for secret in (FROM_ENVIRONMENT, LITERAL, "\x1b"):
        assert secret not in done.stdout + done.stderr
        assert len(secret) == 1 or files_with(run.directory, secret.encode()) == []


def test_values_that_are_made_from_the_environment_or_a_secret_stay_unresolved(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("PLACE", HOME)
    monkeypatch.setenv("SAMPLES", "7")
    own = {"password": LITERAL, "header": f"Bearer ${{{KWARGS}.password}}", "url": f"https://me:{LITERAL}@host/"}
    own |= {"token": f"${{oc.env:ABSENT,{LITERAL}}}", "answer_key": "answer", "eos_token": "</s>", "text": "\\${kept}"}
    settings = {"data.train_files": "/${oc.env:PLACE}/a.json", "data.val_files": "${data.train_files}", KWARGS: own}
    (tmp_path / "given.yaml").write_text(json.dumps(settings | {"rollout.n": "${oc.env:SAMPLES}"}))
    show_config(["--config-name", str(tmp_path / "given.yaml")])
    (tmp_path / "shown.yaml").write_text(shown := capsys.readouterr().out)
    assert HOME not in shown and LITERAL not in shown and "${oc.env:SAMPLES}" in shown
    again = [f"+{KWARGS}.{name}='{own[name]}'" for name in ("password", "url", "token")]
    assert load_config(again, str(tmp_path / "shown.yaml")) == load_config([], str(tmp_path / "given.yaml"))


@pytest.mark.parametrize("given", [f"+{KWARGS}.api_key={LITERAL},b", f"+{KWARGS}={{api_key: {LITERAL}"])
def test_a_mistake_beside_a_secret_does_not_quote_it(capsys, given):
    assert LITERAL not in refusal(show_config, [given], capsys)


def test_an_environments_log_has_no_secret_of_its_config(tmp_path):
    (tmp_path / "remote.py").write_text(
        "class Remote:\n    def __init__(self, token):\n        raise PermissionError(token)\n    def step(self): ...\n"
    )
    key = "+rollout.agent.environments.remote"
    play(tmp_path, [["a"]], f"{key}.class_name={tmp_path}/remote.py:Remote", f"{key}.config.token={LITERAL}")
    assert "PermissionError: <redacted>" in (tmp_path / "remote.log").read_text()


def test_terminal_escapes_in_a_data_source_stay_text(run, tmp_path, capsys):
    rows = write_lines(tmp_path / "rows.jsonl", [row(word, data_source="a\x1b]0;title\x07\nstep 9") for word in WORDS])
    main(None, run.overrides(f"data.val_files={rows}"))
    shown = capsys.readouterr().out
    assert "validation: a" in shown and not {"\x1b", "\x07"} & set(shown) and "\nstep 9" not in shown


def test_the_secrets_of_a_first_release_run_go_no_further(format_1, monkeypatch):
    monkeypatch.chdir(format_1)
    assert files_with(format_1 / "lora/global_step_2", b"sk-of-format-1")
    main(None, ["--config-name", "lora/config.yaml"])
    old = [format_1 / "lora" / name for name in ("global_step_2/job.json", "previous_1/config.yaml")]
    assert sorted(files_with(format_1 / "lora", b"sk-of-format-1")) == old
