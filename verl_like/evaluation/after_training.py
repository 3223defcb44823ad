"""`eval.after_training`: the evaluation with which a training command ends, and its check at the start."""

import copy
from pathlib import Path

from verl_like.checkpoint.model_resolver import ModelResolver
from verl_like.config import Config
from verl_like.config.algorithms import trains_reward_model
from verl_like.config.files.run_config import FINAL_MODEL_DIR, METRICS_FILE
from verl_like.errors import ConfigError
from verl_like.evaluation.responses import build_eval_config
from verl_like.evaluation.scores import Evaluation, evaluate
from verl_like.rewards.function import Reward
from verl_like.sampling.inputs import read_inputs
from verl_like.tracking.metrics import read_step_records


def check_final_evaluation(config: Config, reward: Reward | None = None) -> None:
    """Raise now, and not after days of training, if `eval.after_training` could not run."""
    if trains_reward_model(config):
        raise ConfigError("eval.after_training samples responses, which a reward model cannot give. Remove it.")
    run = Path(config.trainer.default_local_dir).expanduser().absolute()
    resolved = ModelResolver.for_preflight(config).config
    read_inputs(build_eval_config(resolved, None, run / "eval"), reward=reward)
    Evaluation(_point_at_final_model(config), reward, run / "eval", unfinished_run=run).check()


def evaluate_final_model(config: Config, reward: Reward | None = None) -> None:
    """Score the model that a finished run exported, beside any that `eval.models` and `eval.against` name."""
    config = _point_at_final_model(config)
    metrics = Path(config.trainer.default_local_dir, METRICS_FILE)
    if records := read_step_records(metrics):  # For `trainer_state`, if epochs set the length.
        config.trainer.total_training_steps = config.trainer.total_training_steps or records[-1]["step"] or None
    evaluate(config, reward)


def _point_at_final_model(config: Config) -> Config:
    config = copy.deepcopy(config)
    config.eval.checkpoint = str(Path(config.trainer.default_local_dir, FINAL_MODEL_DIR).expanduser().absolute())
    config.eval.watch = False
    return config
