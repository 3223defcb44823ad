"""Every key of verl 0.10 has a fate, and the tables of those fates stay true."""

import csv
import json
import re
from operator import attrgetter

import pytest
import yaml

from tests.support.matrices import more, only
from tests.support.reference import REFERENCE_DIR
from verl_like import Config, ConfigError, load_config
from verl_like.config import verl_keys
from verl_like.config.defaults import DEFAULTS
from verl_like.config.keys import format_value, iter_keys
from verl_like.config.secrets import sanitize_text
from verl_like.config.verl_keys.patterns import expand
from verl_like.config.verl_keys.renamed import renamed_names


def read_table(name):
    with (REFERENCE_DIR / name).open() as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


VERL_DEFAULTS = {row["key"]: json.loads(row["default"]) for row in read_table("verl-0.10-defaults.tsv")}
PLAIN_DEFAULTS = {key: value for key, value in VERL_DEFAULTS.items() if "${" not in str(value)}
SCRIPT_VALUES = {row["key"]: row["values_seen"].split(" | ") for row in read_table("verl-0.10-script-keys.tsv")}
FEATURES = {unsupported.feature: unsupported for unsupported in verl_keys.UNSUPPORTED}
MAX_RESP_LEN = "reward.reward_kwargs.max_resp_len"


def override(key, value, plus=""):
    """Write a setting in Hydra's grammar, which is JSON's for every default here."""
    return f"{plus}{key}={json.dumps(value)}"


def write_yaml(path, settings):
    tree = {}
    for key, value in settings.items():
        *sections, leaf = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[leaf] = value
    path.write_text(yaml.safe_dump(tree))
    return str(path)


def differences(config, other):
    return {name: value for name, value, _ in iter_keys(config) if value != attrgetter(name)(other)}


def concrete(name):
    """Turn a name from the tables into a key that a user could write."""
    return name.replace(".*", ".any").replace(".NAME.", ".mine.")


@pytest.mark.parametrize("plus", ["", more("+"), more("++")])
def test_all_of_verls_defaults_load_together_and_leave_the_objective_alone(plus):
    config = load_config([override(key, value, plus) for key, value in PLAIN_DEFAULTS.items()])
    changed = differences(config, load_config([]))
    not_the_objective = (
        r".*(path|files|token_len_per_gpu|parallel_size|override_transformer_config|checkpointing|dtype|megabytes)"
        r"|trainer\.(logger|device|n_gpus_per_node|save_freq|test_freq|total_epochs|seed)"
        r"|reward\.num_workers|rollout\.(agent\.default_agent_loop|multi_turn\.format)|.*\.use_torch_compile"
    )
    assert len(PLAIN_DEFAULTS) > 850 and [name for name in changed if not re.fullmatch(not_the_objective, name)] == []


@pytest.mark.exhaustive
@pytest.mark.timeout(1200)
def test_each_default_loads_alone():
    for index, (key, value) in enumerate(VERL_DEFAULTS.items()):
        load_config([override(key, value, ("", "+", "++")[index % 3])])


def test_verls_whole_config_as_a_file_keeps_what_was_changed_in_it(tmp_path):
    """It has several spellings of one key, and interpolations of keys that have other names here or none."""
    changes = {
        "actor_rollout_ref.actor.grad_clip": 0.5,
        "actor_rollout_ref.actor.loss_agg_mode": "seq-mean-token-sum",
        "actor_rollout_ref.actor.ppo_mini_batch_size": 32,
        "actor_rollout_ref.actor.fsdp_config.param_offload": True,
        "actor_rollout_ref.model.lora_rank": 8,
        "actor_rollout_ref.model.trust_remote_code": True,
        "actor_rollout_ref.rollout.n": 4,
        "custom_reward_function.path": "mine.py",
        "data.max_response_length": 99,
    }
    config = load_config([], write_yaml(tmp_path / "verl.yaml", VERL_DEFAULTS | changes))
    assert (config.actor.optim.clip_grad, config.actor.param_offload) == (0.5, True)
    assert (config.critic.loss_agg_mode, config.critic.ppo_mini_batch_size) == ("seq-mean-token-sum", 32)
    assert (config.model.lora_rank, config.model.lora_alpha, config.model.lora_init) == (8, 16, "kaiming")
    assert (config.reward.custom_reward_function.path, config.model.trust_remote_code) == ("mine.py", True)
    assert config.rollout.n_gpus_per_node == 0


@pytest.mark.parametrize("index", [0, more(-1)])
def test_the_keys_of_verls_scripts_load_together(index):
    seen = {key: values[index] for key, values in SCRIPT_VALUES.items() if not key.endswith("router_replay.mode")}
    config = load_config(
        [*(f"+{key}={value}" for key, value in seen.items()), f"data.max_response_length={seen[MAX_RESP_LEN]}"]
    )
    assert config.actor.strategy == "megatron" and config.actor.megatron.pipeline_model_parallel_size in (1, 8)
    # Of the overrides that the scripts give, only these are arguments that Megatron-Core needs to see.
    assert config.actor.megatron.override_transformer_config.keys() == {
        "normalization",
        "moe_router_enable_expert_bias",
    }


@pytest.mark.exhaustive
def test_each_value_of_verls_scripts_loads_alone_or_names_the_missing_feature():
    for key, values in SCRIPT_VALUES.items():
        for value in values:
            companions = (
                [f"data.max_response_length={value}"] if key == MAX_RESP_LEN else ["data.max_response_length=8192"]
            )
            if key.endswith("router_replay.mode") and value == "R2":
                with pytest.raises(ConfigError, match="not supported: Router replay"):
                    load_config([f"{key}={value}"])
            else:
                load_config([*companions, f"{key}={value}"])


@pytest.mark.parametrize("value", [7, more(True), more("other"), more(None)])
def test_a_key_of_no_effect_loads_at_any_value_and_is_reported(tmp_path, value, caplog):
    keys = [concrete(name) for patterns in verl_keys.NO_EFFECT.values() for name in expand(*patterns)]
    keys = [key for key in keys if not key.startswith("hydra.")]  # A file's `hydra` section is for Hydra.
    (tmp_path / "ignored.yaml").write_text("".join(f"{key}: {json.dumps(value)}\n" for key in keys))
    with caplog.at_level("INFO", "verl_like"):
        assert load_config([], str(tmp_path / "ignored.yaml")) == load_config([])
    (line,) = caplog.messages
    assert set(line.removeprefix("No effect here: ").split(", ")) == set(keys)


def test_an_unsupported_feature_loads_while_it_is_off():
    settings = []
    for unsupported in verl_keys.UNSUPPORTED:
        settings += [override(concrete(name), 1) for name in expand(*unsupported.details)]
        for pattern, off_values in unsupported.switches.items():
            settings += [override(concrete(expand(pattern)[0]), value) for value in off_values]
    assert load_config(settings) == load_config([])


@pytest.mark.parametrize("feature", only(["Router replay other than the actor's R3", "GDPO"], list(FEATURES)))
def test_an_unsupported_feature_is_refused_by_its_key_and_name(feature):
    unsupported = FEATURES[feature]
    decays = [f"{role}.optim.lr_scheduler_type=cosine" for role in ("actor", "critic")]
    settings = [f"{concrete(expand(pattern)[0])}=7" for pattern in unsupported.switches]
    settings += [f"{expand(pattern)[0]}={values[0]}" for pattern, values in unsupported.choices.items()]
    for setting in settings:
        with pytest.raises(ConfigError, match=f"{re.escape(setting)} is not .*{re.escape(unsupported.feature)}"):
            load_config([*decays, setting])


@pytest.mark.parametrize(
    "key",
    [
        "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu",
        more("actor_rollout_ref.actor.veomni.moe_implementation"),
        more("actor_rollout_ref.model.mtp.detach_encoder"),
        more("distillation.teacher_models.teacher_model.inference.max_num_seqs"),
        "distillation.distillation_loss.loss_max_clamp",
        "global_profiler.save_path",
        more("model_engine"),
    ],
)
def test_a_slip_in_a_key_of_verls_is_not_swallowed(key):
    with pytest.raises(ConfigError, match=re.escape(f"Did you mean {key}?")):
        load_config([f"{key[:-2]}{key[-1]}=1"])


def test_a_slip_in_a_section_is_not_swallowed_and_a_users_arguments_are_kept():
    with pytest.raises(ConfigError, match=r"Did you mean actor_rollout_ref\.actor\.use_dynamic_bsz"):
        load_config(["actor_rollout_ref.acotr.use_dynamic_bsz=true"])
    arguments = {"use_dynamic_bsz": 1, "micro_batch_size": 2, "_target_": "mine", "seed": 3}
    config = load_config([f"+custom_reward_function.reward_kwargs.{name}={value}" for name, value in arguments.items()])
    assert config.reward.custom_reward_function.reward_kwargs == arguments


def test_a_key_of_verls_that_is_named_like_a_secret_hides_no_data_source():
    load_config(
        [
            "+distillation.teacher_models.gsm8k.key=openai/gsm8k",
            "distillation.teacher_key=data_source",
            "+ray_kwargs.ray_init.runtime_env.env_vars.WANDB_API_KEY=w4ndb-0123",
        ]
    )
    assert sanitize_text("data_source openai/gsm8k w4ndb-0123") == "data_source openai/gsm8k <redacted>"


def test_each_key_has_one_fate_and_none_is_a_native_key():
    """A native key is looked up first, so its row in a table would be dead, and the manual would be wrong."""
    patterns = [*verl_keys.TRANSLATED, *(each for group in verl_keys.NO_EFFECT.values() for each in group)]
    for unsupported in verl_keys.UNSUPPORTED:
        patterns += [*unsupported.switches, *unsupported.details]
    names = [name for pattern in patterns for name in expand(pattern)] + list(verl_keys.DUPLICATES)
    assert len(set(names)) == len(names), sorted(name for name in set(names) if names.count(name) > 1)
    assert [name for name in names if verl_keys.native_name(name) != name] == []
    assert {name.removesuffix(".*") for name in [*names, *renamed_names()]} & DEFAULTS.keys() == set()
    open_sections = tuple(name.removesuffix("*") for name in names if name.endswith(".*"))
    assert [name for name in DEFAULTS if name.startswith(open_sections)] == []


def test_every_rename_leads_to_a_key_of_the_schema_or_of_a_table():
    known = {*DEFAULTS, *verl_keys.known_names()} - set(renamed_names())
    known |= {name.rpartition(".")[0] for name in known}
    assert {verl_keys.native_name(name) for name in renamed_names()} - known == set()


# Words that a native key or choice would have if the feature arrived under a name other than verl's.
SIGNS_OF_ARRIVAL = {
    "GDPO": "gdpo",
    "MaxRL": "maxrl",
    "The optimal token baseline": "optimal_token",
    "The DPPO, DRO, Clip-Cov and KL-Cov losses": r"dppo|\bdro\b|_cov\b",
    "Shuffling mini-batches": r"^actor\..*shuffle",
    "Optimizers other than AdamW and Muon": r"\bsgd\b|\blion\b|optimizer_impl",
    "Adapters other than LoRA, and LoRA dropout": "dora|dropout",
    "Multi-token prediction": "mtp",
    "Quantization-aware training": r"\bqat\b",
    "Penalties in sampling": r"^rollout\.\w+_penalty",
    "Video and audio inputs": "video|audio",
    "Custom datasets, subsets and other names for these columns": "train_max_samples|tools_key",
    "Prompt samplers": "sampler",
}


def test_no_unsupported_feature_has_arrived():
    """When this fails, move the feature's keys from UNSUPPORTED to RENAMED, and run scripts/write_migrating.py."""
    assert SIGNS_OF_ARRIVAL.keys() <= FEATURES.keys()
    native = [
        *DEFAULTS,
        *(f"{name}={format_value(each)}" for name, _, spec in iter_keys(Config()) for each in spec.choices),
    ]
    for unsupported in verl_keys.UNSUPPORTED:
        refused = {
            f"{name}={value}" for key, values in unsupported.choices.items() for name in expand(key) for value in values
        }
        sign = SIGNS_OF_ARRIVAL.get(unsupported.feature)
        arrived = [setting for setting in native if setting in refused or (sign and re.search(sign, setting))]
        assert arrived == [], unsupported.feature
