"""The schema as a whole: every key has an effect and a help text, and stored key orders stay as they are."""

import copy
import json
import subprocess
import sys
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from operator import attrgetter

import pytest

from tests.support.runs import ROOT
from verl_like import Config, load_config
from verl_like.config.checks import check_consistency, check_values
from verl_like.config.keys import iter_keys, key
from verl_like.config.sections.data import DataConfig

# The keys that have an effect, though no code outside config/ reads them as an attribute of a known type.
READ_INDIRECTLY = (
    "actor.clip_ratio",  # The default of clip_ratio_low and clip_ratio_high.
    "algorithm.name",  # Chooses the preset while the config loads.
    "algorithm.rollout_correction.rollout_rs*",  # By `parse_rejection_rules`, which the losses call.
    "critic.nnodes",  # `pool_shape` looks a section up by its pool's name.
    "trainer.n_gpus_per_node",  # Also by `pool_shape`.
    "reward.reward_model.param_offload",  # `role_settings` looks a section up by its role.
    "reward.weights.*",  # Looked up by the reward component's name.
    "rollout.engine_kwargs.*",  # Looked up by the engine's name.
)


@pytest.fixture(scope="module")
def reads():
    command = [sys.executable, "-m", "tests.config.key_reads"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    return {(owner, attribute) for owner, attribute in json.loads(output)}


def unread_keys(config, reads):
    """The keys that are read neither through their own section's class nor through one of its bases."""
    unread = []
    for name, _, _ in iter_keys(config):
        section, _, leaf = name.rpartition(".")
        owners = type(attrgetter(section)(config) if section else config).__mro__
        is_read = any((owner.__name__, leaf) in reads for owner in owners)
        if not is_read and not any(fnmatchcase(name, pattern) for pattern in READ_INDIRECTLY):
            unread.append(name)
    return unread


def test_every_key_is_read(reads):
    assert unread_keys(Config(), reads) == []


def test_an_unread_key_is_found_though_other_sections_read_keys_of_its_name(reads):
    @dataclass
    class Planted(DataConfig):
        enable: bool = key(False, "")
        timeout: float = key(1.0, "")
        fsdp_size: int = key(1, "")
        resume_mode: str = key("", "")

    planted = ["enable", "timeout", "fsdp_size", "resume_mode"]
    assert set(planted) <= {attribute for _, attribute in reads}
    assert unread_keys(Config(data=Planted()), reads) == [f"data.{name}" for name in planted]


def test_every_key_has_help_that_fits_a_table_cell():
    for name, _, spec in iter_keys(Config()):
        assert spec.help.endswith(".") and " " in spec.help and "|" not in spec.help, name


def test_the_reward_keys_keep_the_order_that_stored_checksums_depend_on():
    reward = Config().reward
    first_keys = ["style", "weights", "reward_model", "judge", "custom_reward_function"]
    judge_keys = ["rubric", "url", "model", "api_key_env", "max_concurrent", "max_retries", "timeout", "request"]
    assert [entry.name for entry in fields(reward)][:5] == first_keys
    assert [entry.name for entry in fields(reward.judge)] == judge_keys


def test_values_are_normalized_by_loading_and_never_by_validation():
    config = load_config(["data.train_files=a.json", "rollout.remote.urls=http://127.0.0.1:9/v1/"])
    assert (config.data.train_files, config.rollout.remote.urls) == (["a.json"], ["http://127.0.0.1:9"])
    config.data.train_files, config.rollout.remote.urls = "a.json", ["http://127.0.0.1:9/v1/"]
    before = copy.deepcopy(config)
    check_values(config)
    check_consistency(config)
    assert config == before
