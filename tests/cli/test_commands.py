"""What the commands print."""

import re
import subprocess
import sys

import pytest

from tests.support.matrices import only
from verl_like import Config, load_config
from verl_like.cli import main
from verl_like.config.keys import iter_keys
from verl_like.config.presets import PRESETS


def test_a_mistyped_key_is_reported_without_heavy_imports():
    command = [sys.executable, "-X", "importtime", "-m", "main_ppo", "data.train_file=x"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "Did you mean data.train_files?" in result.stderr and "Traceback" not in result.stderr
    assert not re.search(r"\| +(torch|ray|transformers|pandas)$", result.stderr, re.MULTILINE)


@pytest.mark.parametrize("preset", only(["ppo", "dapo", "prime", "dpo", "distill", "opsd"], list(PRESETS)))
def test_a_printed_config_loads_as_itself(preset, tmp_path, capsys):
    from verl_like.cli.commands import show_config

    overrides = [f"algorithm={preset}"]
    if preset == "distill":
        overrides.append("teacher.path=teacher")
    show_config([*overrides, "--config-name", "quickstart"])
    (tmp_path / "config.yaml").write_text(capsys.readouterr().out)
    assert load_config([], str(tmp_path / "config.yaml")) == load_config(overrides, "quickstart")


def test_help_lists_every_key(capsys):
    with pytest.raises(SystemExit):
        main(arguments=["--help"])
    text = capsys.readouterr().out
    assert all(f"  {name}=" in text for name, _, _ in iter_keys(Config()))
