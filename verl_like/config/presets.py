"""The presets of `algorithm=NAME`: the keys that define each algorithm, and its usual hyperparameters."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

DATAFLOW_KEY = "algorithm.dataflow"
ESTIMATOR_KEY = "algorithm.adv_estimator"
LOSS_KEY = "actor.policy_loss.loss_mode"
DEFAULT_DATAFLOW = "ppo"  # It runs every algorithm that is only an advantage estimator and a policy loss.
DEFAULT_LOSS = "vanilla"

# With other values of these keys, a preset would be another algorithm. Its remaining keys are only defaults.
_DEFINING_KEYS = (
    DATAFLOW_KEY,
    ESTIMATOR_KEY,
    LOSS_KEY,
    "algorithm.norm_adv_by_std_in_grpo",
    "actor.loss_agg_mode",
    "algorithm.filter_groups.enable",
    "reward.overlong_buffer.enable",
    "algorithm.distill.over",
)

_GROUPS = {"rollout.n": 8}
_GRPO = {**_GROUPS, "algorithm.adv_estimator": "grpo"}

_DISTILL = {
    "algorithm.adv_estimator": "grpo",
    "rollout.val_kwargs.do_sample": True,  # The KL is an expectation over the actor's own samples.
}


def _supervised(dataflow: str, batch_size: int, lr: float) -> dict[str, Any]:
    """A preset for supervised data, in which a training step is one optimizer step."""
    return {
        "algorithm.dataflow": dataflow,
        "data.train_batch_size": batch_size,
        "actor.ppo_mini_batch_size": "${data.train_batch_size}",
        "actor.optim.lr": lr,
        "trainer.test_freq": 100,
    }


def _clip(low: float, high: float) -> dict[str, float]:
    return {"actor.clip_ratio_low": low, "actor.clip_ratio_high": high}


PRESETS: dict[str, dict[str, Any]] = {
    "ppo": {"algorithm.adv_estimator": "gae"},
    "grpo": _GRPO,
    "drgrpo": {
        **_GRPO,
        "algorithm.norm_adv_by_std_in_grpo": False,
        "actor.loss_agg_mode": "seq-mean-token-sum-norm",
    },
    "dapo": {
        **_GRPO,
        **_clip(0.2, 0.28),
        "actor.clip_ratio_c": 10.0,
        "algorithm.filter_groups.enable": True,
        "algorithm.filter_groups.max_num_gen_batches": 10,
        "reward.overlong_buffer.enable": True,
    },
    "gmpo": {**_GRPO, **_clip(0.4, 0.4), "actor.policy_loss.loss_mode": "geo_mean"},
    "gspo": {**_GRPO, **_clip(3e-4, 4e-4), "actor.policy_loss.loss_mode": "gspo"},
    "cispo": {**_GRPO, **_clip(10.0, 0.2), "actor.policy_loss.loss_mode": "cispo"},
    "sapo": {**_GRPO, "actor.policy_loss.loss_mode": "sapo"},
    "gpg": {**_GROUPS, "algorithm.adv_estimator": "gpg", "actor.policy_loss.loss_mode": "gpg"},
    "rloo": {**_GROUPS, "algorithm.adv_estimator": "rloo"},
    "opo": {**_GROUPS, "algorithm.adv_estimator": "opo"},
    "grpo_passk": {**_GROUPS, "algorithm.adv_estimator": "grpo_passk"},
    "reinforce_pp": {"algorithm.adv_estimator": "reinforce_plus_plus"},
    "reinforce_pp_baseline": {**_GROUPS, "algorithm.adv_estimator": "reinforce_plus_plus_baseline"},
    "remax": {"algorithm.adv_estimator": "remax"},
    "prime": {**_GROUPS, "algorithm.dataflow": "prime", "algorithm.filter_groups.max_num_gen_batches": 20},
    "spin": {**_GROUPS, "algorithm.dataflow": "spin"},
    "sppo": {**_GROUPS, "algorithm.dataflow": "sppo"},
    "sft": _supervised("sft", 256, 1e-5),
    "dpo": _supervised("dpo", 64, 1e-6),
    "kto": _supervised("kto", 64, 1e-6),
    "rm": _supervised("rm", 64, 1e-5),
    "distill": {**_DISTILL, "algorithm.dataflow": "distill"},
    "opsd": {
        **_DISTILL,
        "algorithm.dataflow": "opsd",
        "algorithm.distill.over": "vocabulary",
        "algorithm.distill.beta": 0.5,
        "data.max_length": 4096,
    },
}


def defining_keys(preset: str) -> dict[str, Any]:
    """Return the settings that make a preset its algorithm. They override any source before the one that names it."""
    keys = {name: value for name, value in PRESETS[preset].items() if name in _DEFINING_KEYS}
    if DATAFLOW_KEY not in keys:
        return {DATAFLOW_KEY: DEFAULT_DATAFLOW, LOSS_KEY: DEFAULT_LOSS, **keys}
    keys.pop(ESTIMATOR_KEY, None)  # Distillation works with any estimator.
    return keys


def algorithm_label(settings: Mapping[str, Any]) -> str:
    """Name the algorithm that settings by dotted key amount to, whichever preset they name.

    It is the most specific preset that they match, or else a name made of their estimator and loss, or their dataflow.
    """
    named = [settings["algorithm.name"]] if settings["algorithm.name"] in PRESETS else []
    matching = [name for name in (*named, *PRESETS) if defining_keys(name).items() <= settings.items()]
    if matching:
        return max(matching, key=lambda name: len(defining_keys(name)))
    dataflow = settings[DATAFLOW_KEY]
    parts = [settings[ESTIMATOR_KEY], settings[LOSS_KEY]] if dataflow == DEFAULT_DATAFLOW else [dataflow]
    return "+".join(Path(str(part)).name for part in parts if part != DEFAULT_LOSS)
