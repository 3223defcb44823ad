"""`train`: a training job from a config."""

import logging
from pathlib import Path

from verl_like.api.calling_process import borrow_process, release_frames
from verl_like.api.result import TrainResult
from verl_like.checkpoint.run_directory import has_stopped
from verl_like.checkpoint.user_code import check_objects_are_given, note_objects
from verl_like.config import Config
from verl_like.config.algorithms import builtin_algorithm
from verl_like.config.files.relocation import restore_missing_code
from verl_like.config.files.run_config import FINAL_MODEL_DIR
from verl_like.dataflows import Dataflow, load_dataflow
from verl_like.errors import ConfigError
from verl_like.evaluation import check_final_evaluation, evaluate_final_model
from verl_like.job.restarts import run_with_restarts
from verl_like.job.role_checks import check_roles_are_used
from verl_like.rewards.function import Reward
from verl_like.rewards.function_set import list_rewards, move_reward_model_to_config

logger = logging.getLogger(__name__)


def train(config: Config, dataflow: Dataflow | None = None, *, reward: Reward | None = None) -> TrainResult:
    """Train with `dataflow`, or by default with the dataflow that the config names.

    `reward` is a reward function, or a list of them, in place of `reward.custom_reward_function`. If a worker is lost,
    training restarts from the last checkpoint.
    """
    if not isinstance(config, Config):
        raise ConfigError(
            f"train takes a config from verl_like.load_config, not {type(config).__name__}. verl_like.fit takes a "
            "dict of keys."
        )
    with borrow_process(config):
        try:
            _train_and_evaluate(config, dataflow, reward)
        except BaseException as error:
            release_frames(error)
            raise
    return TrainResult.read(config)


def _train_and_evaluate(config: Config, dataflow: Dataflow | None, reward: Reward | None) -> None:
    config, reward = move_reward_model_to_config(restore_missing_code(config), reward)
    objects = {"dataflow": [dataflow] if dataflow else [], "reward": [] if reward is None else list_rewards(reward)}
    config = note_objects(config, objects)
    check_objects_are_given(config)
    if dataflow is None and (algorithm := builtin_algorithm(config)):
        check_roles_are_used(config, algorithm.roles(config))
    custom_name = getattr(dataflow, "__name__", "a dataflow of its own") if dataflow else None
    dataflow = load_dataflow(config, dataflow)
    evaluates = config.eval.after_training and not config.trainer.val_only
    if evaluates:
        check_final_evaluation(config, reward=reward)
    run_with_restarts(config, dataflow, custom_dataflow=custom_name, reward=reward)
    if not evaluates:
        return
    run = Path(config.trainer.default_local_dir).expanduser()
    if has_stopped(run):
        logger.info("eval.after_training is left to the command that finishes the run.")
    elif (run / FINAL_MODEL_DIR).is_dir():
        evaluate_final_model(config, reward=reward)
    else:  # A dataflow need not train the actor.
        logger.warning("eval.after_training has no final_model to score. Name another model to `verl-like eval`.")
