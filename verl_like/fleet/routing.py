"""Load balancing: which replica serves a request."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

from verl_like.rollout.requests import SamplingParams


def least_loaded(
    num_replicas: int, prompt_lengths: Sequence[int], sampling_params: Sequence[SamplingParams]
) -> list[list[int]]:
    """Route each sample of each prompt to the replica with the fewest tokens assigned so far.

    A group stays on one replica, which prefills its prompt once, unless there are too few groups to keep all busy.
    """
    loads, routes = [0] * num_replicas, []
    samples_per_replica = min(
        math.ceil(len(sampling_params) * len(prompt_lengths) / num_replicas), len(sampling_params)
    )
    for prompt_length in prompt_lengths:
        group: list[int] = []
        while chunk := sampling_params[len(group) :][:samples_per_replica]:
            replica = loads.index(min(loads))
            loads[replica] += prompt_length + sum(params.max_tokens for params in chunk)
            group += [replica] * len(chunk)
        routes.append(group)
    return routes


@dataclass
class StickyRoute:
    """The replica of one prompt. The route lasts as long as a request holds this object."""

    replica: int


class StickyRouter:
    """Routes requests that arrive one by one: equal prompts to one replica, a new one to that with the fewest."""

    def __init__(self, num_replicas: int) -> None:
        self._num_replicas = num_replicas
        self._routes = WeakValueDictionary[tuple[int, ...], StickyRoute]()

    def route(self, prompt_ids: Sequence[int]) -> StickyRoute:
        """The route of a prompt. Hold it until the request ends."""
        if (route := self._routes.get(prompt := tuple(prompt_ids))) is None:
            in_use = [each.replica for each in self._routes.values()] if self._num_replicas > 1 else []
            route = self._routes[prompt] = StickyRoute(min(range(self._num_replicas), key=in_use.count))
        return route
