"""Loading a config: verl's key names, overrides, files, presets and error messages."""

import re
from operator import attrgetter

import pytest

from tests.support.reference import VERL_KEYS
from verl_like import ConfigError, load_config
from verl_like.config.keys import iter_keys
from verl_like.config.verl_keys import native_name


def test_verl_spellings_mean_the_native_keys():
    verl = load_config(
        [
            "algorithm.adv_estimator=grpo",
            "actor_rollout_ref.rollout.n=5",
            "actor_rollout_ref.actor.optim.lr=3e-6",
            "actor_rollout_ref.actor.grad_clip=0.5",
            "actor_rollout_ref.actor.strategy=fsdp2",
            "actor_rollout_ref.actor.use_kl_loss=True",
            "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4",
            "actor_rollout_ref.actor.fsdp_config.param_offload=False",
            "+custom_reward_function.reward_kwargs.strict=true",
            "++custom_reward_function.path=my.py",
            "trainer.logger=[console]",
            "data.train_batch_size=${actor_rollout_ref.rollout.n}",
        ]
    )
    assert (verl.rollout.n, verl.actor.optim.lr, verl.actor.optim.clip_grad) == (5, 3e-6, 0.5)
    assert verl.actor.use_kl_loss and verl.data.train_batch_size == 5
    assert verl.reward.custom_reward_function.path == "my.py"
    assert verl.reward.custom_reward_function.reward_kwargs == {"strict": True}


def test_ordinary_paths_and_ranges_need_no_quotes():
    for path in ("~/data/train.parquet", "donn\u00e9es (1)/lr=3.jsonl"):
        assert load_config([f"data.train_files={path}"]).data.train_files == [path]
    key = "algorithm.rollout_correction.rollout_is_threshold"
    assert attrgetter(key)(load_config([f"{key}=0.5_5"])) == "0.5_5"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_file_as_an_editor_may_save_it(tmp_path, encoding):
    text = "trainer:\r\ncustom_reward_function:\r\n  reward_kwargs: {tolerance: 1e-5}\r\n"
    (tmp_path / "MINE.YAML").write_bytes(text.encode(encoding))
    assert load_config([], str(tmp_path / "MINE.YAML")).reward.custom_reward_function.reward_kwargs == {
        "tolerance": 1e-5
    }


def test_a_choice_may_be_in_any_letter_case():
    written = ["algorithm=GRPO", "actor_rollout_ref.rollout.name=vLLM", "model.dtype=Float32", "actor.strategy=FSDP2"]
    assert load_config([*written, "model.path=Mine"]) == load_config([*map(str.lower, written), "model.path=Mine"])
    assert load_config(["model.path=Mine"]).model.path == "Mine"


def test_defaults_that_change_the_mathematics_are_verls():
    config, checked = load_config([]), 0
    ours = {name for name, _, _ in iter_keys(config)}
    speed_or_place = r"path|files|token_len|checkpointing|trainer\.(logger|n_gpus|save|total_ep|device|default)|nccl"
    speed_or_place += "|test_freq|tensor_model|expert_tensor|megabytes|workers|name$|multi_turn.format|torch_compile"
    for line in VERL_KEYS.read_text().splitlines()[1:]:
        key, _, default = line.split("\t")[:3]
        if native_name(key) in ours and not re.search(speed_or_place, key) and not re.match(r"absent|not |\$", default):
            value = attrgetter(native_name(key))
            section = ["model.lora.rank=8"] if ".lora." in key and not key.endswith("rank") else []
            unset = load_config(section) if section else config
            assert value(unset) == value(load_config([*section, f"{key}={default}"])), key
            checked += 1
    assert checked > 50


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("actor.optim.lrr=1", "Did you mean actor.optim.lr?"),
        ("actor_rollout_ref.rollout.temprature=1", "Did you mean actor_rollout_ref.rollout.temperature?"),
        ("trainer.max_prompt_length=5", "Did you mean data.max_prompt_length?"),
        ("+made.up=1", "Unknown key made.up"),
        ("algorithm=grop", "Did you mean grpo?"),
        ("actor.loss_agg_mode=token_mean", "Did you mean token-mean?"),
        ("rollout.n=many", "rollout.n=many has the wrong type"),
        ("rollout.n=1,2", "several values"),
        ("rollout.n", "Write key=value"),
        ("rollout=vllm", "is a section"),
        ("algorithm=grpo rollout.n=1", "rollout.n=1 leaves grpo no group"),
        ("algorithm=spin rollout.n=1", "rollout.n=1 leaves spin no group"),
        ("rollout.temperature=0", "rollout.temperature=0.0 must be above 0"),
        ("rollout.temperature_schedule=linear", "rollout.final_temperature"),
        ("actor.optim.lr=nan", "must be a number"),
        ("actor.optim.betas=[0.9]", "two numbers"),
        ("actor.ppo_max_token_len_per_gpu=big", "auto, a number"),
        ("trainer.launcher=local trainer.n_gpus_per_node=2", "runs one worker"),
        ("actor_rollout_ref.model.lora.dropout=0.1", "is not supported"),
        ("algorithm=sppo algorithm.use_kl_in_reward=true", "sppo cannot use algorithm.use_kl_in_reward"),
        ("algorithm=gspo algorithm.rollout_correction.bypass_mode=true", "cannot be used with actor.policy_loss"),
        ("algorithm.rollout_correction.rollout_is_threshold=2_1", "rollout_is_threshold"),
        ("+reward_model.reward_kwargs.max_resp_len=7", "differs from data.max_response_length"),
        ("trainer.experiment_name=${nowhere}", "nowhere"),
    ],
)
def test_a_mistake_names_its_key(overrides, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load_config(overrides.split())


def test_overrides_beat_the_file_which_beats_the_preset(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "defaults: [quickstart, _self_]\nalgorithm: {name: dapo}\n"
        "actor_rollout_ref: {actor: {clip_ratio_high: 0.3, clip_ratio_low: 0.1}}\n"
    )
    config = load_config(["actor.clip_ratio_low=0.15"], str(tmp_path / "mine.yaml"))
    assert (config.actor.clip_ratio_low, config.actor.clip_ratio_high, config.actor.clip_ratio_c) == (0.15, 0.3, 10)
    assert config.data.max_response_length == 24
    assert load_config(["algorithm=rloo"], "quickstart.yaml").algorithm.adv_estimator == "rloo"
