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
from verl_like.plugins import check_arguments, load_callable

Dataflow = Callable[..., None]

DATAFLOWS: dict[str, Dataflow] = {
    **{"ppo": ppo, "prime": prime, "spin": spin, "sppo": sppo},
    **{"sft": sft, "dpo": dpo, "kto": kto, "rm": rm, "distill": distill, "opsd": distill},
}


def chosen_dataflow(config: Config, dataflow: Dataflow | None = None) -> Dataflow:
    name, kwargs = config.algorithm.dataflow, config.algorithm.dataflow_kwargs
    dataflow = dataflow or DATAFLOWS.get(name) or load_callable(name, "algorithm.dataflow")
    check_arguments(dataflow, 1, kwargs, "algorithm.dataflow_kwargs")
    return partial(dataflow, **kwargs)
