"""What a Python program calls."""

from verl_like.config import Config
from verl_like.dataflows import Dataflow, chosen_dataflow
from verl_like.evaluation import check_final_evaluation, evaluate_final_model
from verl_like.job.restarts import run_with_restarts


def train(config: Config, dataflow: Dataflow | None = None) -> None:
    """Run `dataflow`, or else the one that the config names. If a worker is lost, it goes on from a checkpoint."""
    own = getattr(dataflow, "__name__", "a dataflow of its own") if dataflow else None
    dataflow = chosen_dataflow(config, dataflow)
    if evaluates := config.eval.after_training and not config.trainer.val_only:
        check_final_evaluation(config)
    run_with_restarts(config, dataflow, own)
    if evaluates:
        evaluate_final_model(config)
