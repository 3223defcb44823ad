"""The algorithms, each a function of a Job."""

from collections.abc import Callable
from functools import partial

from verl_like.config import Config
from verl_like.dataflows.distill import distill
from verl_like.dataflows.ppo import ppo
from verl_like.dataflows.prime import prime
from verl_like.dataflows.spin import spin
from verl_like.dataflows.sppo import sppo
from verl_like.dataflows.supervised import dpo, kto, rm, sft
from verl_like.errors import WorkerLost
from verl_like.evaluation import check_final_evaluation, evaluate_final_model
from verl_like.job import Job
from verl_like.plugins import check_arguments, load_callable
from verl_like.tracking.recoveries import Recoveries

Dataflow = Callable[..., None]

DATAFLOWS: dict[str, Dataflow] = {
    **{"ppo": ppo, "prime": prime, "spin": spin, "sppo": sppo},
    **{"sft": sft, "dpo": dpo, "kto": kto, "rm": rm, "distill": distill, "opsd": distill},
}


def train(config: Config, dataflow: Dataflow | None = None) -> None:
    """Run `dataflow`, or else the one that the config names.

    If a worker is lost, it is run again from the last checkpoint. A new checkpoint renews the restarts that are left.
    """
    dataflow = chosen_dataflow(config, dataflow)
    if evaluates := config.eval.after_training and not config.trainer.val_only:
        check_final_evaluation(config)
    _run(config, dataflow)
    if evaluates:
        evaluate_final_model(config)


def chosen_dataflow(config: Config, dataflow: Dataflow | None = None) -> Dataflow:
    name, kwargs = config.algorithm.dataflow, config.algorithm.dataflow_kwargs
    dataflow = dataflow or DATAFLOWS.get(name) or load_callable(name, "algorithm.dataflow")
    check_arguments(dataflow, 1, kwargs, "algorithm.dataflow_kwargs")
    return partial(dataflow, **kwargs)


def _run(config: Config, dataflow: Dataflow) -> None:
    recoveries, failures, reached = Recoveries(), 0, -1
    while True:
        try:
            with Job(config, recoveries) as job:
                dataflow(job)
            return
        except WorkerLost as error:
            failures, reached = 1 if recoveries.saved_step > reached else failures + 1, recoveries.saved_step
            if failures > config.trainer.max_restarts:
                raise
            tries = f"{failures} of trainer.max_restarts={config.trainer.max_restarts}"
            recoveries.note("restarts", str(error), f"Restarting from the last checkpoint ({tries})")
