"""What the user wrote takes effect: over a preset, a file and a saved config."""

import json
import shutil
from contextlib import redirect_stdout
from functools import cache
from io import StringIO
from operator import attrgetter

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.runs import REWARDS, Run
from verl_like import Config, ConfigError, UserError, load_config, train
from verl_like.cli.commands import show_config
from verl_like.config.keys import iter_keys
from verl_like.config.presets import PRESETS

KEYS = {name: (default, spec) for name, default, spec in iter_keys(Config())}


def printed(*arguments):
    with redirect_stdout(StringIO()) as text:
        show_config(list(arguments))
    return text.getvalue()


def saved(directory, *arguments):
    (directory / "saved.yaml").write_text(printed(*arguments))
    return str(directory / "saved.yaml")


def preset(name):
    return ["algorithm=distill", "teacher.path=teacher"] if name == "distill" else [f"algorithm={name}"]


def values_of(name):
    default, spec = KEYS[name]
    section, _, leaf = name.rpartition(".")
    owner = attrgetter(section)(Config()) if section else Config()
    kind = str(owner.__dataclass_fields__[leaf].type)
    if choices := [each for each in spec.choices if each != "auto"]:
        return choices
    if name.endswith("betas"):
        return [[0.5, 0.6]]
    if isinstance(default, dict):
        return [{"shuffle": False, "_target_": "x", "profiler": {"micro_batch_size": 2}}]
    for word, values in (("list[int]", [[3, 5]]), ("list[str]", [["a"]]), ("bool", [True, False])):
        if word in kind:
            return values
    if "float" in kind:
        return [value for value in (0.0, 0.25, 1.0, 4.0) if not refuses(spec, value)]
    if "int" in kind:
        return [value for value in (-1, 1, 3, 12) if not refuses(spec, value)]
    special = {"name": ["gspo", "rloo"]} if name == "algorithm.name" else {"style": ["model"], "logger": [["wandb"]]}
    special |= {"url": ["http://127.0.0.1:9/v1"], "urls": [["http://127.0.0.1:9"]], "api_key_env": ["OTHER"]}
    special |= {"rollout_is_threshold": ["0.5_3"], "dns_name": ["pool:80"], "nameserver": ["127.0.0.1"]}
    return special.get(name.rpartition(".")[2], [["a", "b"]] if "Any" in kind else ["other"])


def refuses(spec, value):
    try:
        spec.check("", value)
    except ConfigError:
        return True
    return False


def as_override(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{as_override(each)}" for name, each in value.items()) + "}"
    return json.dumps(value)


@pytest.fixture(scope="module")
def saved_preset(tmp_path_factory):
    return cache(lambda name: saved(tmp_path_factory.mktemp("saved"), *preset(name), "--config-name", "quickstart"))


def reaches(name, value, base, saved_file):
    """Check that an override has the same effect over a preset and over its saved config. Return whether it loads."""
    setting, outcomes = f"++{name}={as_override(value)}", []
    for overrides, file in (([*preset(base), setting], "quickstart"), ([setting], saved_file)):
        try:
            outcomes.append(load_config(overrides, file))
        except ConfigError:
            outcomes.append(None)
    assert outcomes[0] == outcomes[1], (setting, base)
    if outcomes[0] and base == "prime" and name.startswith("reward.reward_model.") and not outcomes[0].reward.style:
        return True  # Its scripts name its own model by these keys.
    assert not outcomes[0] or attrgetter(name)(outcomes[0]) == value, (setting, base)
    return outcomes[0] is not None


@pytest.mark.cluster  # It loads over a hundred configs.
@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.sampled_from(sorted(KEYS)), st.sampled_from(sorted(PRESETS)), st.data())
def test_any_key_on_the_command_line_reaches_the_config_over_any_preset_and_a_saved_one(saved_preset, name, base, data):
    reaches(name, data.draw(st.sampled_from(values_of(name))), base, saved_preset(base))


@pytest.mark.exhaustive
@pytest.mark.timeout(900)  # It loads a config twice for each value of each key.
def test_every_key_reaches_the_config_and_few_values_are_refused(saved_preset):
    bases = sorted(PRESETS)
    tried = [
        (name, value, bases[(at + more) % len(bases)])
        for at, name in enumerate(KEYS)
        for more, value in enumerate(values_of(name))
    ]
    assert sum(reaches(name, value, base, saved_preset(base)) for name, value, base in tried) > 0.85 * len(tried)


def test_a_preset_over_a_saved_config_trains_that_algorithm(run, tmp_path):
    twice = ["actor.ppo_mini_batch_size=2", "trainer.rollout_data_dir=null"]
    file = str(run.train(*twice).directory / "config.yaml")
    direct = Run(tmp_path / "direct", run.model).train(*twice, "algorithm=gspo")
    train(load_config(["algorithm=gspo", f"trainer.default_local_dir={tmp_path / 'again'}"], file))
    grpo, gspo, again = (
        path / "final_model/model.safetensors" for path in (run.directory, direct.directory, tmp_path / "again")
    )
    assert again.read_bytes() == gspo.read_bytes() != grpo.read_bytes()
    assert "of `gspo`" in again.with_name("README.md").read_text()
    with pytest.raises(UserError, match="ends a run of grpo, so no step is left for gspo"):
        train(load_config(["algorithm=gspo"], file))
    with pytest.raises(UserError, match=r"no step is left for actor\.clip_ratio=0\.01"):
        train(load_config(["actor.clip_ratio=0.01"], file))
    with pytest.raises(ConfigError, match=r"Give trainer\.default_local_dir too"):
        load_config(["trainer.experiment_name=another"], file)


@pytest.mark.parametrize("is_of_format_1", [False, True])
def test_a_saved_config_freezes_nothing_that_was_derived(tmp_path, format_1, is_of_format_1):
    file = saved(tmp_path, "algorithm=grpo", "rollout.n=3")
    if is_of_format_1:
        text = (format_1 / "lora/config.yaml").read_text()
        (file := tmp_path / "old.yaml").write_text(text.replace("dir: lora", "dir: checkpoints/verl_examples/gsm8k"))
    config = load_config(["actor.clip_ratio=0.3", "trainer.experiment_name=new", "actor.ppo_epochs=3"], str(file))
    assert (config.actor.clip_ratio_low, config.actor.clip_ratio_high, config.critic.ppo_epochs) == (0.3, 0.3, 3)
    assert config.trainer.default_local_dir == "checkpoints/verl_examples/new" and config.trainer.test_freq is None
    actor = (config := load_config(["algorithm=gspo"], str(file))).actor
    assert (actor.policy_loss.loss_mode, actor.clip_ratio_low, actor.loss_agg_mode) == (
        "gspo",
        3e-4,
        "seq-mean-token-mean",
    )
    assert config.rollout.n == 3


def test_an_edit_of_a_saved_config_counts_as_written(tmp_path):
    tree = yaml.safe_load(printed("algorithm=gspo", "--config-name", "quickstart", "actor.optim.lr=0.5"))
    assert tree["sources"]["actor.optim.lr"] == "command line" and tree["sources"]["model.path"] == "file"
    tree["algorithm"]["name"], tree["actor"]["clip_ratio_high"], tree["critic"]["ppo_epochs"] = "grpo", 0.7, 2
    del tree["actor"]["optim"]["lr"]
    (tmp_path / "edited.yaml").write_text(yaml.safe_dump(tree))
    config = load_config([], str(tmp_path / "edited.yaml"))
    assert (config.actor.clip_ratio_low, config.actor.clip_ratio_high, config.critic.ppo_epochs) == (0.2, 0.7, 2)
    assert (config.actor.optim.lr, config.trainer.default_local_dir) == (1e-6, "checkpoints/quickstart/grpo")


def test_a_later_source_wins_where_two_keys_decide_one_thing(tmp_path):
    (file := tmp_path / "mine.yaml").write_text(
        "algorithm: {adv_estimator: grpo}\nrollout: {n: 5}\n"
        "actor: {policy_loss: {loss_mode: gspo}, clip_ratio_high: 0.28, optim: {lr_warmup_steps: 9}}\n"
    )
    config = load_config(["algorithm=rloo", "actor.clip_ratio=0.1", "actor.optim.lr_warmup_steps_ratio=0.5"], str(file))
    assert (config.algorithm.adv_estimator, config.actor.policy_loss.loss_mode) == ("rloo", "vanilla")
    assert (config.rollout.n, config.actor.clip_ratio_low, config.actor.clip_ratio_high) == (5, 0.1, 0.28)
    assert config.actor.optim.lr_warmup_steps == -1
    actor = load_config(["algorithm=dapo", "actor.clip_ratio=0.1"]).actor
    assert actor.clip_ratio_low == actor.clip_ratio_high == 0.1


def test_a_file_is_later_than_those_that_it_starts_from(tmp_path):
    def child(parent, text):
        (tmp_path / "child.yaml").write_text(f"defaults: [{parent}, _self_]\n{text}")
        return load_config([], str(tmp_path / "child.yaml"))

    saved(tmp_path, "algorithm=grpo", "trainer.default_local_dir=old")
    off = "rollout: {multi_turn: {enable: false, tool_config_path: t.yaml}, val_kwargs: {do_sample: false, n: 4}}\n"
    config = child("saved", off + "algorithm: gspo\nactor: {clip_ratio_low: 0.2}")
    assert not config.rollout.multi_turn.enable and not config.rollout.val_kwargs.do_sample
    assert (config.actor.clip_ratio_low, config.actor.clip_ratio_high) == (0.2, 4e-4)
    with pytest.raises(ConfigError, match="names a new run"):
        child("saved", "trainer: {experiment_name: new}")
    (tmp_path / "dr.yaml").write_text(
        "algorithm: {adv_estimator: grpo, norm_adv_by_std_in_grpo: false}\n"
        "actor: {loss_agg_mode: seq-mean-token-sum-norm}"
    )
    assert child("dr", "algorithm: grpo") == load_config(["algorithm=grpo"])


def test_a_saved_config_loads_as_itself_where_a_preset_beat_the_files_clip(tmp_path):
    (tmp_path / "clip.yaml").write_text("actor: {clip_ratio: 0.1}")
    first, file = load_config(["algorithm=gspo"], str(tmp_path / "clip.yaml")), str(tmp_path / "clip.yaml")
    for overrides in (["algorithm=gspo"], []):
        assert load_config([], file := saved(tmp_path, "--config-name", file, *overrides)) == first
    (tmp_path / "saved.yaml").write_text(
        (tmp_path / "saved.yaml").read_text().replace("ratio: 0.1\n", "ratio: 0.3\n", 1)
    )
    assert (first.actor.clip_ratio_low, load_config([], file).actor.clip_ratio_low) == (3e-4, 0.3)


def test_a_config_of_format_1_keeps_its_greedy_validation(format_1):
    tree = yaml.safe_load((file := format_1 / "ppo/config.yaml").read_text())
    tree["rollout"]["val_kwargs"]["n"] = 2
    file.write_text(yaml.safe_dump(tree))
    assert load_config([], str(file)).rollout.val_kwargs.do_sample is False


def test_the_card_names_the_algorithm_that_ran(run):
    card = run.train("algorithm.adv_estimator=rloo").directory / "final_model/README.md"
    assert "1 steps of `rloo`" in card.read_text() and "grpo" not in card.read_text()
    run.train("algorithm=gspo", "trainer.total_training_steps=2")
    assert "`rloo, then gspo from step 2`" in card.read_text()


def test_the_users_own_arguments_arrive_whatever_their_names(run, tmp_path):
    shutil.copy(REWARDS, reward := tmp_path / "reward.py")
    own = ["shuffle=false", "micro_batch_size=2", "use_torch_compile=1", "_target_=mine", "profiler.level=3"]
    given = [f"+custom_reward_function.reward_kwargs.{each}" for each in own]
    run.train(*given, f"custom_reward_function.path={reward}", "custom_reward_function.name=anything")
    assert set(run.samples(1)[0]["seen"]) >= {each.partition("=")[0].partition(".")[0] for each in own}
    for name in ("data.apply_chat_template_kwargs", "rollout.engine_kwargs.vllm", "algorithm.dataflow_kwargs"):
        assert attrgetter(name)(load_config([f"+{name}.shuffle=true"])) == {"shuffle": True}
    for setting, message in (("+reward_kwargs.shuffle=false", "Unknown key"), ("+actor._target_=my.Own", "your own")):
        with pytest.raises(ConfigError, match=message):
            load_config([setting])


@pytest.mark.parametrize(
    ("asks", "switch", "on", "off"),
    [
        ("rollout.multi_turn.tool_config_path=t.yaml", "rollout.multi_turn.enable", True, False),
        ("rollout.multi_turn.interaction_config_path=i.yaml", "rollout.multi_turn.enable", True, False),
        ("rollout.val_kwargs.temperature=1", "rollout.val_kwargs.do_sample", True, False),
        ("rollout.val_kwargs.n=8", "rollout.val_kwargs.do_sample", True, False),
        ("reward.reward_model.model_path=judge", "reward.reward_model.enable", True, False),
        ("rollout.final_temperature=0.5", "rollout.temperature_schedule", "linear", "constant"),
        ("rollout.remote.urls=http://127.0.0.1:9", "rollout.name", "remote", "hf"),
        ("trainer.resume_from_path=step", "trainer.resume_mode", "resume_path", "disable"),
    ],
)
def test_a_key_that_asks_for_a_feature_turns_it_on_unless_it_is_turned_off(asks, switch, on, off):
    assert attrgetter(switch)(load_config([asks])) == on
    assert attrgetter(switch)(load_config([asks, f"{switch}={off}"])) == off


def test_keys_that_tune_an_unused_feature_are_reported_in_one_line(caplog):
    caplog.set_level("INFO")
    idle = ["actor.kl_loss_coef=0.1", "critic.optim.lr=1", "model.lora_alpha=4", "reward.overlong_buffer.len=9"]
    idle += ["actor.megatron.tensor_model_parallel_size=2", "actor_rollout_ref.model.use_liger=true"]
    load_config(["algorithm=grpo", "actor.optim.lr=0.1", *idle])
    [line] = caplog.messages
    assert all(each.partition("=")[0] in line for each in idle) and "actor.optim.lr" not in line
    assert "actor.kl_loss_coef (needs actor.use_kl_loss)" in line
    caplog.clear()
    load_config(["algorithm=grpo", "actor.use_kl_loss=true", idle[0]])
    load_config(["algorithm.dataflow=mine.py:flow", idle[0]])
    assert not caplog.messages
