"""verl's scripts and YAML files load unchanged, or name the feature that is unsupported."""

import re

import pytest

from tests.support import formulas, oracle
from tests.support.reference import VERL_KEYS
from tests.support.runs import WORDS, row, write_lines
from verl_like import ConfigError, UserError, load_config
from verl_like.cli.commands import run_check
from verl_like.models.loading import ModelSource

# What a key needs beside it to make sense.
COMPANIONS = ["rollout.n=2", "data.max_response_length=8192", "reward.reward_model.model_path=any"]


@pytest.mark.parametrize("values", [1, pytest.param(99, marks=pytest.mark.exhaustive)])
@pytest.mark.cluster  # It loads hundreds of configs.
def test_every_key_of_verls_examples_loads_or_names_the_feature_that_is_missing(values):
    refused, tried = set(), 0
    for line in VERL_KEYS.read_text().splitlines()[1:]:
        key, _, default, spelling, seen = line.split("\t")
        if key == "trainer.resume_from_path":
            continue
        known_default = not re.match(r"absent|not |\?|\$|$", default)
        for name in filter(None, [key, spelling.split(" ")[0]]):
            # The other spelling has a default of its own.
            defaults = [default] if known_default and name == key else []
            seen_values = seen.split(" | ") if seen else []
            for value in [*seen_values, *defaults][:values] or ["null"]:
                tried += 1
                try:
                    load_config([*COMPANIONS, f"++{name}={value}"])
                except ConfigError as error:
                    assert not str(error).startswith("Unknown key") and value != default, error
                    if value == "null":  # No value was seen, and it is a key of ours that needs one.
                        continue
                    message = str(error).removeprefix("actor_rollout_ref.")  # It has the key as it was written.
                    refused.add(re.sub(r".* missing: (.*)\. Remove.*", r"\1", message).split(" is not one of")[0])
    lacking = {"rollout.name=trtllm", "algorithm.adv_estimator=optimal_token_baseline"}
    lacking |= {"actor.router_replay.mode=R2", "actor.megatron.router_replay.mode=R2"}
    assert tried > 300 and refused <= lacking | {"Multi-token prediction", "PF-PPO"}


def test_max_model_len_bounds_each_sequence(run):
    samples = run.train(
        "actor_rollout_ref.rollout.max_model_len=19", "rollout.ignore_eos=true", "data.train_batch_size=12"
    ).samples(1)
    lengths = {(len(sample["prompt_ids"]), len(sample["response_ids"])) for sample in samples}
    assert all(response == min(10, 19 - prompt) for prompt, response in lengths) and (13, 6) in lengths
    with pytest.raises(ConfigError, match="max_model_len=9 leaves no room"):
        run.train("rollout.max_model_len=9")


def test_gen_batch_size_bounds_the_refills(run):
    settings = [
        "algorithm=dapo",
        "algorithm.filter_groups.max_num_gen_batches=2",
        "custom_reward_function.name=constant",
    ]
    with pytest.raises(UserError, match="only 0 of 22 groups"):
        run.train(*settings, "data.gen_batch_size=11")
    with pytest.raises(ConfigError, match="can never fill"):
        run.train(*settings, "data.gen_batch_size=1")


def test_short_spellings_mean_the_native_keys():
    short = ["trainer.train_batch_size=9", "trainer.ppo_mini_batch_size=3", "trainer.ppo_epochs=2"]
    config = load_config([*short, "algorithm.loss_agg_mode=seq", "actor_rollout_ref.model.torch_dtype=bf16"])
    assert (config.data.train_batch_size, config.actor.ppo_mini_batch_size, config.critic.ppo_epochs) == (9, 3, 2)
    assert (config.actor.loss_agg_mode, config.model.dtype) == ("seq-mean-token-mean", "bfloat16")
    assert load_config(["algorithm.loss_agg_mode=token"]).actor.loss_agg_mode == "token-mean"


@pytest.mark.parametrize("name", ["ppo_megatron_trainer", "ppo_megatron_trainer.yaml"])
def test_a_yaml_file_in_verls_layout(tmp_path, name):
    (tmp_path / "mine.yaml").write_text(
        f"hydra:\n  searchpath: ['file://verl/trainer/config']\ndefaults:\n  - {name}\n  - _self_\n"
        "data: {max_prompt_length: 99, return_raw_chat: True}\n"
        "actor_rollout_ref:\n  hybrid_engine: True\n"
        "  rollout: {_target_: verl.RolloutConfig, prompt_length: '${data.max_prompt_length}'}\n"
        "  actor:\n    optim: {lr: 2e-6}\n"
        "    megatron:\n      expert_model_parallel_size: 4\n"
        "      override_transformer_config: {apply_rope_fusion: true, fp8_margin: 1}\n"
    )
    config = load_config([], str(tmp_path / "mine.yaml"))
    assert (config.critic.strategy, config.ref.expert_parallel_size, config.actor.optim.lr) == ("megatron", 4, 2e-6)
    assert config.actor.megatron.override_transformer_config == {"fp8_margin": 1}
    assert load_config([], name).actor.strategy == "megatron"


def test_verls_switches_for_megatrons_kernels_train(run, model_path):
    run.model = model_path("qwen3_moe")
    switches = [
        "moe_permute_fusion",
        "moe_grouped_gemm",
        "moe_enable_deepep",
        "apply_rope_fusion",
        "bias_dropout_fusion",
    ]
    switches += ["gradient_accumulation_fusion", "bias_activation_fusion", "deallocate_pipeline_outputs"]
    settings = [f"{name}=True" for name in switches] + ["moe_token_dispatcher_type=flex", "recompute_granularity=full"]
    settings += ["recompute_method=uniform", "recompute_num_layers=1"]
    settings += ["use_flash_attn=True", "sequence_parallel=True", "use_fused_swiglu=True", "swiglu=True"]
    prefix = "+actor_rollout_ref.actor.megatron.override_transformer_config."
    tuned = run.train("model_engine=megatron", *(prefix + setting for setting in settings)).metrics[1]
    assert tuned["actor/grad_norm"] == pytest.approx(
        run.train("trainer.resume_mode=disable").metrics[1]["actor/grad_norm"], rel=1e-4
    )


def test_the_models_config_can_be_overridden(run):
    run.train("+actor_rollout_ref.model.override_config.rms_norm_eps=0.5")
    model = oracle.load(run.model, rms_norm_eps=0.5)
    for sample, expected in zip(run.samples(1), formulas.log_probs(model, run.samples(1)), strict=True):
        assert sample["rollout_log_probs"] == pytest.approx(expected.tolist(), abs=1e-4)
    assert oracle.load(run.role(1) / "huggingface").config.rms_norm_eps == 0.5
    with pytest.raises(ConfigError, match=r"override_config\.no_such is not in"):
        run.train("+model.override_config.no_such=1")


def test_check_reports_on_a_command_without_loading_weights(run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(ModelSource, "load", None)
    rows = [row(text, data_source="openai/gsm8k", reward_model={"ground_truth": "72"}) for text in (*WORDS, "z" * 40)]
    settings = [f"data.train_files={write_lines(tmp_path / 'rows.jsonl', rows)}", "custom_reward_function.path=null"]
    settings += ["data.max_prompt_length=30", "data.filter_overlong_prompts=true", "trainer.total_training_steps=null"]
    run_check(run.overrides(*settings, "trainer.total_epochs=2", "trainer.save_freq=2"))
    report = capsys.readouterr().out
    for part in ("12 training prompts, 1 rows dropped", "longest 17", "| <s><user>cat<bot>", "Steps: 6,", "Memory: "):
        assert part in report
    assert "1 for its ground truth (72), 0 for a wrong answer" in report and "for the 3 that exist" in report
    assert "Warning: the" not in report and not (run.directory / "config.yaml").exists()

    run_check(run.overrides("custom_reward_function.name=constant"))
    assert "scored no higher" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        run_check(run.overrides("custom_reward_function.name=always_raises"))
    assert "ZeroDivisionError" in capsys.readouterr().err
