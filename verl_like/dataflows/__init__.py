"""The built-in algorithms, one to a file. Each is a dataflow: a function of a Job that is its training loop."""

from collections.abc import Callable
from functools import partial

from verl_like.config import Config
from verl_like.dataflows.distill import distill
from verl_like.dataflows.dpo import dpo
from verl_like.dataflows.kto import kto
from verl_like.dataflows.ppo import ppo
from verl_like.dataflows.prime import prime
from verl_like.dataflows.reward_model import train_reward_model
from verl_like.dataflows.sft import sft
from verl_like.dataflows.spin import spin
from verl_like.dataflows.sppo import sppo
from verl_like.plugins import check_arguments, load_callable

Dataflow = Callable[..., None]

# By the value of `algorithm.dataflow`. Each also has a record in config/algorithms.py.
DATAFLOWS: dict[str, Dataflow] = {
    "ppo": ppo,
    "prime": prime,
    "spin": spin,
    "sppo": sppo,
    "sft": sft,
    "dpo": dpo,
    "kto": kto,
    "rm": train_reward_model,
    "distill": distill,
    "opsd": distill,
}


def load_dataflow(config: Config, dataflow: Dataflow | None = None) -> Dataflow:
    """Return `dataflow`, or else the one that the config names, with `algorithm.dataflow_kwargs` bound to it."""
    name, kwargs = config.algorithm.dataflow, config.algorithm.dataflow_kwargs
    dataflow = dataflow or DATAFLOWS.get(name) or load_callable(name, "algorithm.dataflow")
    check_arguments(dataflow, 1, kwargs, "algorithm.dataflow_kwargs")
    return partial(dataflow, **kwargs)
