"""Translates verl's `distillation` section into `algorithm.distill` and `teacher`."""

from verl_like.config.sections.training import KL_ESTIMATORS
from verl_like.config.verl_keys.patterns import TEACHER, expand, table_name
from verl_like.config.verl_keys.script import Entry, Script
from verl_like.errors import ConfigError

_LOSS = "distillation.distillation_loss."
_OURS = "algorithm.distill."
_TOP_K_MODE = "forward_kl_topk"
_CLIP_BOUNDS = ("clip_ratio_low", "clip_ratio_high")
_DEFAULT_CLIP_RATIO, _DEFAULT_TOP_K = 0.2, 32
_DEFAULT_TEACHER = "distillation.teacher_models.teacher_model.model_path"
_LOSS_KEYS = expand(
    _LOSS + "{loss_mode,use_policy_gradient,use_task_rewards,distillation_loss_coef,loss_max_clamp}",
    _LOSS + "{topk,log_prob_min_clamp,policy_loss_mode,clip_ratio,clip_ratio_low,clip_ratio_high}",
)
# Without task rewards, verl drops the actor's whole loss, which these keys describe.
_ACTOR_LOSS_KEYS = expand(
    "actor.{use_kl_loss,entropy_coeff,policy_loss.loss_mode,clip_ratio,clip_ratio_low,clip_ratio_high,clip_ratio_c}",
    "algorithm.use_kl_in_reward",
)


def translate_distillation(script: Script) -> None:
    """Replace verl's keys of distillation by native ones if it is enabled, and otherwise ignore them."""
    teachers = {entry.name: entry for entry in script.entries if table_name(entry.name) == f"{TEACHER}.model_path"}
    switch = script.find("distillation.enabled")
    if switch and script.get_flag(switch.name, False):
        script.add(switch, {"algorithm.dataflow": "distill"})
        _translate_teacher(script, switch, teachers)
        _translate_divergence(script, switch)
        _translate_task_rewards(script, switch)
        script.remove(switch.name, *teachers)
    script.ignore("distillation.enabled", *teachers, *_LOSS_KEYS)


def _translate_teacher(script: Script, switch: Entry, teachers: dict[str, Entry]) -> None:
    # As in verl, a teacher of another name replaces the default one.
    named = [entry for name, entry in teachers.items() if name != _DEFAULT_TEACHER] or list(teachers.values())
    if len({str(entry.value) for entry in named}) > 1:
        raise ConfigError(
            f"{' and '.join(map(str, named))} name several teachers, and a run has one. "
            "Keep one, or distill from each in a run of its own, on its own rows."
        )
    if named and named[0].value:
        script.add(named[0], {"teacher.path": named[0].value})
    elif not (script.find("teacher.path") or script.find("teacher.endpoint.url")):
        raise ConfigError(f"{switch} needs {_DEFAULT_TEACHER}.")
    if script.get("rollout.temperature") != 1:
        raise ConfigError(
            f"{switch} is not supported with {script.find('rollout.temperature')}: verl's teacher would stay at "
            "temperature 1, and here it takes the student's. Set the temperature to 1, or use algorithm=distill."
        )


def _translate_divergence(script: Script, switch: Entry) -> None:
    mode = script.get(_LOSS + "loss_mode", "k3")
    is_policy_gradient = script.get_flag(_LOSS + "use_policy_gradient", False)
    if mode == _TOP_K_MODE:
        if is_policy_gradient:
            raise ConfigError(
                f"{script.find(_LOSS + 'loss_mode')} is backpropagated here, and is no advantage. "
                f"Set {_LOSS}use_policy_gradient=false, or a loss_mode such as k1."
            )
        script.rename(_LOSS + "topk", _OURS + "top_k")
        script.rename(_LOSS + "log_prob_min_clamp", _OURS + "min_log_prob")
        script.imply(switch, {_OURS + "over": "vocabulary", _OURS + "beta": 0.0, _OURS + "top_k": _DEFAULT_TOP_K})
    elif mode in KL_ESTIMATORS:
        script.imply(switch, {_OURS + "kl_type": mode, _OURS + "use_policy_gradient": is_policy_gradient})
    else:
        raise ConfigError(
            f"{script.find(_LOSS + 'loss_mode')} is not one of {', '.join([*KL_ESTIMATORS, _TOP_K_MODE])}."
        )
    if script.get(_LOSS + "policy_loss_mode", "vanilla") != "vanilla":
        raise ConfigError(f"{script.find(_LOSS + 'policy_loss_mode')} is not supported, as in verl. Set it to vanilla.")
    script.rename(_LOSS + "loss_max_clamp", _OURS + "max_divergence")
    script.remove(_LOSS + "loss_mode", _LOSS + "use_policy_gradient")


def _translate_task_rewards(script: Script, switch: Entry) -> None:
    is_policy_gradient = script.get(_OURS + "use_policy_gradient") and script.get(_OURS + "over") == "samples"
    if script.get_flag(_LOSS + "use_task_rewards", True):
        script.imply(switch, {_OURS + "reward_coef": 1.0})
        script.rename(_LOSS + "distillation_loss_coef", _OURS + "teacher_coef")
        if is_policy_gradient:
            _check_one_policy_loss(script, switch)
    else:
        script.ignore(*_ACTOR_LOSS_KEYS)
        if script.get("algorithm.adv_estimator") == "gae":  # No advantage is estimated, so no critic is needed.
            script.ignore("algorithm.adv_estimator")
            script.add(switch, {"algorithm.adv_estimator": "grpo"})
        if is_policy_gradient:
            for bound in _CLIP_BOUNDS:
                script.rename(_LOSS + bound, f"actor.{bound}")
    script.remove(_LOSS + "use_task_rewards")


def _check_one_policy_loss(script: Script, switch: Entry) -> None:
    """verl has a policy loss for the reward and another for the teacher. Here one trains on the sum of both."""
    reason = "here one policy loss trains on the sum of the reward's advantage and the teacher's"
    if script.get("actor.policy_loss.loss_mode") != "vanilla":
        raise ConfigError(
            f"{switch} is not supported with the policy loss {script.get('actor.policy_loss.loss_mode')}, which verl "
            f"would apply to the reward alone: {reason}. Set actor.policy_loss.loss_mode=vanilla, or use "
            "algorithm=distill."
        )
    for bound in _CLIP_BOUNDS:
        actors = script.get(f"actor.{bound}")
        actors = script.get("actor.clip_ratio") if isinstance(actors, str) else actors
        teachers = script.get(_LOSS + bound, _DEFAULT_CLIP_RATIO)
        if actors != teachers:
            raise ConfigError(
                f"{_LOSS}{bound}={teachers} differs from actor.{bound}={actors}, and {reason}. Make them equal."
            )
        script.remove(_LOSS + bound)
