"""Ending a pass that one rank cannot finish, without losing the process groups.

Gloo cannot abort a collective, and a NCCL group that was aborted cannot be used again. So none is aborted: every rank
stops before its next collective, and then makes, with zeros, the calls that its peers have begun and it has not.
"""

import gc
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from verl_like.compat.torch_collectives import (
    find_process_group,
    get_collective_method,
    intercept_collectives,
    is_native_thread,
)
from verl_like.errors import WorkerLost
from verl_like.parallel.catch_up import POINT_TO_POINT, Call, Channel, RankHistory, TensorShape

# A host runs ahead of its device by no more than the queue of kernel launches, which holds about a thousand.
_MAX_LOGGED_CALLS = 1024
_OPTION_FIELDS = ("reduceOp", "rootRank", "rootTensor")


class PassStopped(RuntimeError):
    """A collective was refused, since another rank has left the pass."""


class _Options(NamedTuple):
    """The options of a collective, which do not pickle as they are."""

    kind: type
    fields: dict[str, Any]


class _LocalChannel(NamedTuple):
    """A `Channel` as a rank knows it at once. Global ranks are looked up only after a failure."""

    group: str
    transfer: tuple[int, int, int] | None  # The sender's and the receiver's rank in the group, and the tag.


class CollectiveLog:
    """The collectives that this process has begun in its latest pass. Logging needs no communication and no device."""

    def __init__(self) -> None:
        self.is_stopped = False
        self.pass_number = 0  # The same on every rank that has begun the pass.
        self._lock = threading.Lock()
        self._thread = 0
        self._counts = Counter[_LocalChannel]()
        self._latest = deque[tuple[_LocalChannel, int, str, list[Any], bool]](maxlen=_MAX_LOGGED_CALLS)
        self._open_transfers: list[Any] = []  # Gloo breaks the connection of a transfer that is freed unfinished.
        self._is_in_batch = False
        self._unsound_reason: str | None = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Surround a pass that every rank makes. After `stop`, its next collective raises PassStopped."""
        if dist.get_world_size() == 1:
            yield
            return
        with self._lock:
            self.pass_number += 1
            self._thread, self._unsound_reason = threading.get_ident(), None
            self._counts.clear()
            self._latest.clear()
        with intercept_collectives(self._call, self._call_batch):
            yield
        self._forget_finished_transfers()

    def stop(self) -> RankHistory:
        """Let the pass begin no further collective, and return those that it has begun. Any thread may call this."""
        with self._lock:
            self.is_stopped = True
            self._check_is_sound()
            channels = {local: _resolve_channel(local) for local in self._counts}
            latest = [
                Call(
                    channels[local],
                    number,
                    method,
                    tuple(map(_make_picklable, arguments)),
                    group_rank=find_process_group(local.group).rank(),
                    is_batched=is_batched,
                )
                for local, number, method, arguments, is_batched in self._latest
            ]
            return RankHistory(self.pass_number, {channels[each]: n for each, n in self._counts.items()}, latest)

    def catch_up(self, calls: Sequence[Call]) -> None:
        """Make this rank's calls of `plan_catch_up`, once it has left the pass. Its groups are then in step again."""
        self._check_is_sound()
        gc.collect()  # What is left of the pass holds memory, and contexts that only its end would have closed.
        self._forget_finished_transfers()
        transfers, self._open_transfers = self._open_transfers, []
        for call in calls:
            group, arguments = find_process_group(call.channel.group), list(map(_materialize, call.arguments))
            if call.is_batched:
                [tensor], peer, tag = arguments
                function = dist.isend if call.method == "send" else dist.irecv
                transfers += dist.batch_isend_irecv([dist.P2POp(function, tensor, None, group, tag, peer)])
            elif call.method in POINT_TO_POINT:
                transfers.append(get_collective_method(group, call.method)(*arguments))
            else:
                get_collective_method(group, call.method)(*arguments).wait()
        for transfer in transfers:
            transfer.wait()
        self.is_stopped = False

    def _check_is_sound(self) -> None:
        if self._unsound_reason:
            raise WorkerLost(f"Rank {dist.get_rank()} cannot tell what its peers wait for: {self._unsound_reason}.")

    def _call(self, name: str, method: Callable[..., Any], group: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if threading.get_ident() != self._thread and not is_native_thread():  # A checkpoint is being written.
            return method(group, *arguments, **keywords)
        if not self._is_in_batch:
            self._log([(group, name, arguments)])
            if name == "start_coalescing":
                self._unsound_reason = "its collectives are coalesced"
        work = self._begin(method, group, *arguments, **keywords)
        if name in POINT_TO_POINT and arguments[0][0].is_cpu:
            self._forget_finished_transfers()
            self._open_transfers.append(work)
        return work

    def _call_batch(self, function: Callable[..., Any], operations: list[Any]) -> Any:
        """Log all the transfers of a batch at once, since NCCL cannot leave one half begun."""
        calls = [
            (each.group, "send" if each.op is dist.isend else "recv", ([each.tensor], each.group_peer, each.tag))
            for each in operations
        ]
        self._log(calls, is_batched=True)
        self._is_in_batch = True
        try:
            return self._begin(function, operations)
        finally:
            self._is_in_batch = False

    def _begin(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except Exception:
            self._unsound_reason = "a collective failed as it began"
            raise

    def _log(self, calls: Sequence[tuple[Any, str, tuple[Any, ...]]], is_batched: bool = False) -> None:
        with self._lock:
            if self.is_stopped:
                raise PassStopped("Another rank has left this pass.")
            for group, name, arguments in calls:
                transfer = None
                if name in POINT_TO_POINT:
                    _, peer, tag = arguments
                    transfer = (group.rank(), peer, tag) if name == "send" else (peer, group.rank(), tag)
                elif name == "all_to_all_single":  # Its splits may be arrays.
                    output, input_, *splits, options = arguments
                    arguments = (output, input_, *([int(rows) for rows in each] for each in splits), options)
                channel = _LocalChannel(group.group_name, transfer)
                self._latest.append((channel, self._counts[channel], name, _describe(list(arguments)), is_batched))
                self._counts[channel] += 1

    def _forget_finished_transfers(self) -> None:
        self._open_transfers = [work for work in self._open_transfers if not work.is_completed()]


collective_log = CollectiveLog()
"""This process's log. Its roles take turns, so one serves them all."""


def _resolve_channel(local: _LocalChannel) -> Channel:
    ranks = dist.get_process_group_ranks(find_process_group(local.group))
    if not local.transfer:
        return Channel(local.group, tuple(ranks))
    sender, receiver, tag = local.transfer
    return Channel(local.group, (ranks[sender], ranks[receiver]), tag)


def _describe(value: Any) -> Any:
    """Replace the tensors in a call's arguments by their shapes, so that the log keeps no memory alive."""
    if isinstance(value, Tensor):
        return TensorShape(value.shape, value.dtype, value.device.type)
    return [_describe(each) for each in value] if isinstance(value, list) else value


def _make_picklable(argument: Any) -> Any:
    if isinstance(argument, list | TensorShape | int):
        return argument
    fields = {name: getattr(argument, name) for name in _OPTION_FIELDS if hasattr(argument, name)}
    return _Options(type(argument), fields)


def _materialize(value: Any) -> Any:
    if isinstance(value, TensorShape):  # Zeros, since a peer may read them as counts or indices.
        return torch.zeros(value.shape, dtype=value.dtype, device=value.device_type)
    if isinstance(value, _Options):
        options = value.kind()
        for name, setting in value.fields.items():
            setattr(options, name, setting)
        return options
    return [_materialize(each) for each in value] if isinstance(value, list) else value
