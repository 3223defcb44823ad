"""W&B still has the internal setting that keeps the command line out of a run."""

import pytest

from verl_like.compat.guard import IncompatibleLibrary
from verl_like.compat.wandb import build_settings_without_metadata


def test_metadata_is_turned_off():
    wandb = pytest.importorskip("wandb")
    settings = build_settings_without_metadata(wandb.Settings, console="off")
    assert settings.x_disable_meta and settings.console == "off"


def test_a_version_without_the_setting_is_refused():
    with pytest.raises(IncompatibleLibrary, match="x_disable_meta"):
        build_settings_without_metadata(dict)
