"""Routes that need no measurement: a fixed split of a batch, and a server's own routing by prefix."""

import heapq
import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

from verl_like.rollout.requests import SamplingParams

_MAX_REMEMBERED_TURNS = 8192


def count_samples_per_replica(num_replicas: int, num_samples: int, group_size: int) -> int:
    """How many of a group's samples share a replica: all, unless there are too few groups to keep every one busy."""
    return min(math.ceil(num_samples / num_replicas), group_size)


def least_loaded(
    num_replicas: int, prompt_lengths: Sequence[int], sampling_params: Sequence[SamplingParams]
) -> list[list[int]]:
    """Route each sample of each prompt to the replica with the fewest tokens assigned so far, whatever the timing.

    A group stays on one replica, which prefills its prompt once, unless there are too few groups to keep all busy.
    All the turns of a sample go to its replica, which has the earlier ones in its prefix cache.
    """
    size = len(sampling_params)
    together = count_samples_per_replica(num_replicas, size * len(prompt_lengths), size) or 1
    chunks = [sampling_params[start : start + together] for start in range(0, size, together)]
    costs = [(len(chunk), sum(params.max_tokens for params in chunk)) for chunk in chunks]
    loads, routes = [(0, replica) for replica in range(num_replicas)], []  # A heap.
    for prompt_length in prompt_lengths:
        group: list[int] = []
        for num_samples, max_tokens in costs:
            load, replica = loads[0]
            heapq.heapreplace(loads, (load + prompt_length + max_tokens, replica))
            group += [replica] * num_samples
        routes.append(group)
    return routes


@dataclass
class StickyRoute:
    """The replica of one prompt. The route lasts as long as a request holds this object."""

    replica: int


class StickyRouter:
    """Routes requests that arrive one by one to the replica that has their prefix, or else to that with the fewest.

    A replica has the prefix if an equal prompt is in flight there, or if the prompt continues a turn that it sampled.
    """

    def __init__(self, num_replicas: int) -> None:
        self._num_replicas = num_replicas
        self._routes = WeakValueDictionary[tuple[int, ...], StickyRoute]()
        # Each recent turn's replica, by its length and last token, and then by the hash of its prompt and response.
        self._turns = OrderedDict[tuple[int, int], dict[int, int]]()
        self._num_turns = 0

    def route(self, prompt_ids: Sequence[int]) -> StickyRoute:
        """The route of a prompt. Hold it until the request ends."""
        if self._num_replicas == 1:
            return StickyRoute(0)
        if (route := self._routes.get(prompt := tuple(prompt_ids))) is None:
            if (replica := self._find_earlier_turn(prompt)) is None:
                in_use = [each.replica for each in self._routes.values()]
                replica = min(range(self._num_replicas), key=in_use.count)
            route = self._routes[prompt] = StickyRoute(replica)
        return route

    def record_turn(self, route: StickyRoute, prompt_ids: Sequence[int], response_ids: Sequence[int]) -> None:
        """Remember where a response was sampled, for the conversation's next turn."""
        if self._num_replicas == 1 or not response_ids:
            return
        tokens = (*prompt_ids, *response_ids)
        replicas = self._turns.setdefault(end := (len(tokens), tokens[-1]), {})
        self._turns.move_to_end(end)
        self._num_turns += (key := hash(tokens)) not in replicas
        replicas[key] = route.replica
        if self._num_turns > _MAX_REMEMBERED_TURNS:
            oldest_end, oldest = next(iter(self._turns.items()))
            del oldest[next(iter(oldest))]
            self._num_turns -= 1
            if not oldest:
                del self._turns[oldest_end]

    def _find_earlier_turn(self, prompt: tuple[int, ...]) -> int | None:
        """The replica that sampled the longest turn with which this prompt begins."""
        ends = [end for end in enumerate(prompt, 1) if end in self._turns]
        for length, token in reversed(ends):
            if (replica := self._turns[length, token].get(hash(prompt[:length]))) is not None:
                return replica
        return None
