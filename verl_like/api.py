"""The Python API: `train` runs a training job from a config."""

from verl_like.config import Config
from verl_like.dataflows import Dataflow, load_dataflow
from verl_like.evaluation import check_final_evaluation, evaluate_final_model
from verl_like.job.restarts import run_with_restarts


def train(config: Config, dataflow: Dataflow | None = None) -> None:
    """Train with `dataflow`, or by default with the dataflow that the config names.

    If a worker is lost, training restarts from the last checkpoint.
    """
    custom_name = getattr(dataflow, "__name__", "a dataflow of its own") if dataflow else None
    dataflow = load_dataflow(config, dataflow)
    evaluates = config.eval.after_training and not config.trainer.val_only
    if evaluates:
        check_final_evaluation(config)
    run_with_restarts(config, dataflow, custom_name)
    if evaluates:
        evaluate_final_model(config)
