"""Planning how ranks that left a pass early catch up with the collectives that their peers have already begun."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from verl_like.errors import WorkerLost

POINT_TO_POINT = {"send": "recv", "recv": "send"}
"""Each method of a transfer between two ranks, with the one that the other rank calls."""
# Every rank calls these with tensors of the same shapes.
_SYMMETRIC = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce"),
    *("all_gather_single", "all_gather_single_coalesced", "reduce_scatter_single", "reduce_scatter_single_coalesced"),
)


class TensorShape(NamedTuple):
    """What stands for a tensor among the arguments of a logged call."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device_type: str


class Channel(NamedTuple):
    """Calls that match across ranks by their order: a group's collectives, or its transfers in one direction."""

    group: str
    ranks: tuple[int, ...]  # Global ranks: the group's, or the sender's and the receiver's.
    tag: int | None = None  # Only transfers have one.


@dataclass(frozen=True)
class Call:
    """One rank's part in a collective or a transfer: a method of a process group, and its arguments."""

    channel: Channel
    number: int  # Of the calls on this channel, since the pass began.
    method: str
    arguments: tuple[Any, ...]
    group_rank: int
    is_batched: bool = False  # NCCL has another communicator for the transfers of `batch_isend_irecv`.


@dataclass(frozen=True)
class RankHistory:
    """The calls that one rank has begun in a pass."""

    pass_number: int
    counts: Mapping[Channel, int] = field(default_factory=dict)
    latest: Sequence[Call] = ()  # In their order.


_Step = tuple[Channel, int]  # The calls that match one another.


def plan_catch_up(histories: Sequence[RankHistory]) -> list[list[Call]]:
    """For each rank, the calls that its peers have begun and it has not, in an order that cannot deadlock.

    Raises WorkerLost if one of them cannot be reconstructed.
    """
    number = max(history.pass_number for history in histories)
    histories = [each if each.pass_number == number else RankHistory(number) for each in histories]  # Not yet begun.
    begun: dict[_Step, list[Call]] = defaultdict(list)
    earlier: dict[_Step, list[_Step]] = defaultdict(list)
    for history in histories:
        for call in history.latest:
            begun[call.channel, call.number].append(call)
        for first, second in pairwise(history.latest):
            earlier[second.channel, second.number].append((first.channel, first.number))

    missing: dict[tuple[int, Channel], deque[Call]] = defaultdict(deque)
    late_ranks: dict[_Step, list[int]] = {}
    for channel in dict.fromkeys(channel for history in histories for channel in history.counts):
        counts = {rank: histories[rank].counts.get(channel, 0) for rank in channel.ranks}
        for number in range(min(counts.values()), max(counts.values())):
            late = late_ranks[channel, number] = [rank for rank, count in counts.items() if count <= number]
            if len(late) + len(begun[channel, number]) < len(counts):
                raise WorkerLost("A rank is further ahead of its peers than its log of collectives reaches.")
            for rank in late:
                missing[rank, channel].append(_counterpart(begun[channel, number], channel.ranks.index(rank)))
                earlier[channel, number] += [(last.channel, last.number) for last in histories[rank].latest[-1:]]

    plans: list[list[Call]] = [[] for _ in histories]
    for step in _sort_topologically(list(late_ranks), earlier):
        for rank in late_ranks.get(step, ()):
            plans[rank].append(missing[rank, step[0]].popleft())
    return plans


def _sort_topologically(steps: list[_Step], earlier: Mapping[_Step, list[_Step]]) -> Iterator[_Step]:
    """Yield the steps, and all that came before them on any rank, the earliest first.

    Unlike graphlib it accepts cycles. Transfers that do not block make them, as when each rank of a ring first sends.
    """
    seen = set[_Step]()
    stack: list[tuple[_Step | None, Iterator[_Step]]] = [(None, iter(steps))]
    while stack:
        step, before = stack[-1]
        if unseen := next((each for each in before if each not in seen), None):
            seen.add(unseen)
            stack.append((unseen, iter(earlier.get(unseen, ()))))
            continue
        stack.pop()
        if step:
            yield step


def _counterpart(begun: list[Call], index: int) -> Call:
    """The call by which the rank at this index of the channel matches those that its peers have begun."""
    call = begun[0]
    if call.method in _SYMMETRIC:
        return call
    if call.method in POINT_TO_POINT:
        tensors, _, tag = call.arguments
        return replace(call, method=POINT_TO_POINT[call.method], arguments=(tensors, call.group_rank, tag))
    if call.method == "allgather":
        outputs, _, options = call.arguments
        return replace(call, arguments=(outputs, [outputs[0][index]], options))
    if call.method == "reduce_scatter":
        _, inputs, options = call.arguments
        return replace(call, arguments=([inputs[0][index]], inputs, options))
    if call.method == "all_to_all_single":
        return _all_to_all_counterpart(begun, index)
    raise WorkerLost(f"A rank waits in {call.method}, which its peers cannot complete for it.")


def _all_to_all_counterpart(begun: list[Call], index: int) -> Call:
    """Exchange with each peer as many rows as it expects, and none with another rank that is late."""
    call = begun[0]
    output, input_, output_splits, input_splits, options = call.arguments
    if not (output_splits or input_splits):
        return call
    size = len(call.channel.ranks)
    received, sent = [0] * size, [0] * size
    for peer in begun:
        peer_output, peer_input, peer_receives, peer_sends, _ = peer.arguments
        received[peer.group_rank] = peer_sends[index] if peer_sends else peer_input.shape[0] // size
        sent[peer.group_rank] = peer_receives[index] if peer_receives else peer_output.shape[0] // size
    output = output._replace(shape=(sum(received), *output.shape[1:]))
    input_ = input_._replace(shape=(sum(sent), *input_.shape[1:]))
    return replace(call, arguments=(output, input_, received, sent, options))
