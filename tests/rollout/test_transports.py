"""Weight sync buckets, and their transports: IPC, broadcast and files."""

import asyncio
import inspect
import os
import shutil
import socket
import tempfile
import threading
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.multiprocessing import reductions

from tests.support.matrices import only
from verl_like.errors import WorkerError
from verl_like.platforms import get_platform
from verl_like.platforms.cpu import weight_copy
from verl_like.platforms.rendezvous import connect_to_store, start_store
from verl_like.platforms.shared_memory import can_open_region, create_region, open_region
from verl_like.rollout.process.replica_placement import ReplicaNode
from verl_like.rollout.transports.broadcast import BroadcastSender, RelayReceiver, Routes, SharedMemoryReceiver
from verl_like.rollout.transports.buckets import BucketPacker
from verl_like.rollout.transports.files import FileReceiver, FileSender
from verl_like.rollout.transports.ipc import IpcWeightReceiver, IpcWeightSender
from verl_like.rollout.transports.link import Link, LinkBroken, abort_link


def some_weights(seed=0):
    generator = torch.Generator().manual_seed(seed)
    weights = {f"w{at}": torch.randn(rows, 16, generator=generator) for at, rows in enumerate([3, 9, 70, 1, 12, 12, 5])}
    return weights | {"steps": torch.tensor(seed), "bias": torch.randn(7, generator=generator)}


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(0, 300), max_size=12), st.integers(1, 2000))
def test_buckets_hold_the_stream_within_their_limit(sizes, limit):
    weights = [(str(at), torch.arange(size * 2.0).view(2, size).T) for at, size in enumerate(sizes)]
    packer, unpacked = BucketPacker(weights, limit, torch.bfloat16), []
    while size := packer.next_buffer_bytes():
        bucket = packer.fill(torch.empty(size, dtype=torch.uint8))
        assert bucket.used_bytes <= max(limit, bucket.metadata[0].end)
        unpacked += bucket.unpack()
    torch.testing.assert_close(dict(unpacked), {name: tensor.bfloat16() for name, tensor in weights}, rtol=0, atol=0)


class CutShort(dict):
    def items(self):
        yield from super().items()
        raise LookupError


def through_shared_memory(*updates, receiver_platform=None):
    """Each update is its weights and a loader. Returns how many buffers were made."""
    platform, made = get_platform("cpu"), []

    class Counting(type(platform)):
        def create_shared_buffer(self, size):
            made.append(size)
            return super().create_shared_buffer(size)

    address = str((scratch := ReplicaNode([]).scratch) / "sender")
    with (
        closing(IpcWeightSender(address, Counting())) as sender,
        ThreadPoolExecutor(1) as engine,
        asyncio.Runner() as runner,
    ):
        receiver = IpcWeightReceiver(address, receiver_platform or platform)
        os.unlink(address)
        scratch.rmdir()
        for weights, load in updates:
            loading = engine.submit(receiver.load_buckets, load)
            loading.add_done_callback(
                lambda done: done.exception() and receiver._connection.close()
            )  # As a crash does.
            with pytest.raises(LookupError) if isinstance(weights, CutShort) else nullcontext():
                runner.run(sender.send(weights.items(), 8192, torch.float32))
            loading.result()
    return len(made)


def test_two_buffers_serve_every_update():
    weights, seen = {f"w{at}": torch.full((32, 32), at * 1.0) for at in range(9)}, {}
    update = weights, lambda bucket: seen.update({name: tensor.clone() for name, tensor in bucket})
    assert through_shared_memory(update, update) == 2
    torch.testing.assert_close(seen, weights)


def test_a_tensor_that_the_loader_keeps_is_never_overwritten():
    weights, kept = {f"w{at}": torch.full((32, 32), at * 1.0) for at in range(9)}, {}
    through_shared_memory((weights, lambda bucket: kept.update({name: tensor[1:] for name, tensor in bucket})))
    torch.testing.assert_close(kept, {name: tensor[1:] for name, tensor in weights.items()})


@pytest.mark.parametrize("keeps_buffers", [True, False], ids=["as a CPU", "as a GPU"])
def test_the_update_after_a_bad_stream_arrives(monkeypatch, keeps_buffers):
    monkeypatch.setattr(type(get_platform("cpu")), "keeps_shared_buffers", keeps_buffers)
    weights, seen = {f"w{at}": torch.full((32, 32), at * 1.0) for at in range(9)}, {}
    update = weights, lambda bucket: seen.update({name: tensor.clone() for name, tensor in bucket})
    through_shared_memory((CutShort(weights), lambda _: None), update)
    torch.testing.assert_close(seen, weights)


def test_the_loaders_error_reaches_the_sender():
    with pytest.raises(WorkerError, match=r"(?s)refused the new weights.*ZeroDivisionError"):
        through_shared_memory((some_weights(), lambda _: 1 / 0))


def test_memory_that_the_engine_cannot_open_is_a_refusal():
    class WithoutPtrace(type(get_platform("cpu"))):
        def open_shared_buffer(self, handle):
            raise RuntimeError("pidfd_getfd: Operation not permitted")

    weights = {f"w{at}": torch.ones(32, 32) for at in range(9)}
    with pytest.raises(WorkerError, match=r"refused the new weights: it cannot open .*pidfd_getfd"):
        through_shared_memory((weights, lambda _: None), receiver_platform=WithoutPtrace())


def test_a_long_tmpdir_leaves_room_for_an_engines_sockets(tmp_path, monkeypatch):
    (long := tmp_path / ("scratch" * 10)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long))
    address = (scratch := ReplicaNode([]).scratch) / str(uuid.uuid4())  # As vLLM names its own.
    with socket.create_server(str(address), family=socket.AF_UNIX):
        assert address.is_socket()
    shutil.rmtree(scratch)


def in_shared_memory(weights):
    region = create_region(2**13 * len(weights), holds_weights=True)
    return {
        name: region.view(2**13 * at, tensor.shape, tensor.dtype).copy_(tensor)
        for at, (name, tensor) in enumerate(weights.items())
    }


def test_an_engine_reads_shared_weights_in_place_and_cannot_change_them():
    weights, seen = in_shared_memory(some_weights()), []

    def scribble(bucket):
        seen.append({name: tensor.clone() for name, tensor in bucket})
        with torch.inference_mode():
            dict(bucket)["w1"].zero_()

    # Their copies would fill both buffers.
    assert through_shared_memory((weights | {"w2 again": weights["w2"]}, scribble), (weights, scribble)) == 1
    torch.testing.assert_close([seen[1], weights], [some_weights()] * 2, rtol=0, atol=0)


def test_a_handle_opens_its_own_region_or_nothing():
    region, other = create_region(8), create_region(8)
    region.view(0, [2], torch.int32).fill_(7)
    handle = region.handle
    assert open_region(handle).view(4, [], torch.int32) == 7
    with pytest.raises(FileNotFoundError):  # As on another machine, where that process has some other file open.
        open_region(handle._replace(path=other.handle.path))
    del region
    assert not can_open_region(handle)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_streaming_copy_has_torchs_bits(dtype):
    if not weight_copy.load_library(dtype).library:
        pytest.skip("no compiler")
    bits = torch.randint(-(2**31), 2**31, [2**17 + 45], generator=torch.Generator().manual_seed(0)).int()
    bits[::3] = bits[::3] & ~0xFFFF | 0x8000  # Ties.
    source = bits.view(torch.float32).nan_to_num(nan=torch.inf)
    padded = torch.zeros(len(source) + 8, dtype=dtype)
    with weight_copy.WeightCopyMode():
        padded[3:-5].copy_(source)
    assert padded._version == 0  # So it was not torch's copy.
    assert torch.equal(padded, torch.nn.functional.pad(source.to(dtype), (3, 5)))


@pytest.fixture
def connect(monkeypatch):
    """A function that gives a new connection to one link's store."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    server, earlier_threads = start_store("127.0.0.1", 60), set(threading.enumerate())
    yield partial(connect_to_store, "127.0.0.1", 60, server.port)
    del server  # Which ends any rendezvous that was left behind.
    for thread in set(threading.enumerate()) - earlier_threads:
        thread.join(60)
        assert not thread.is_alive()


def join(link, routes, rank):
    """Make the end of a rank. The senders' ranks come first."""
    if rank < routes.num_senders:
        return BroadcastSender(link, routes, rank)
    rank -= routes.num_senders
    source = routes.sources[rank]
    return RelayReceiver(link, routes, rank) if source == rank else SharedMemoryReceiver(link, source)


def on_threads(run, count):
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(run, range(count)))


def exchange(end, weights):
    if hasattr(end, "send"):
        return end.send(weights.items(), 1024, torch.bfloat16)
    return {name: (tensor.bfloat16() if tensor.ndim > 1 else tensor).clone() for name, tensor in end.receive()}


def in_bfloat16(weights):
    return {name: tensor.bfloat16() if tensor.ndim > 1 else tensor for name, tensor in weights.items()}


ROUTES = {
    "one machine": Routes(2, (None, None)),
    "two nodes of two": Routes(3, (0, 0, 2, 2)),
    "one to one": Routes(1, (0,)),
    "as under NCCL": Routes(2, (0, 1, 2)),
    "more senders than buckets": Routes(7, (0, 0)),
}


@pytest.mark.parametrize("name", only(["one machine", "two nodes of two"], list(ROUTES)))
def test_each_receiver_gets_each_update_and_each_node_each_byte_once(name, connect):
    routes, sent, received = ROUTES[name], Counter(), Counter()
    updates = [some_weights(1), in_shared_memory(some_weights(2)), some_weights(3)]

    def run(rank):
        class Counting(Link):
            def start_broadcast(self, group, tensor, root):
                (sent if self._groups[group].rank() == root else received)[rank] += len(tensor)
                return super().start_broadcast(group, tensor, root)

        with closing(Counting(get_platform("cpu"), connect(), 60)) as link:
            end, results = join(link, routes, rank), []
            for weights in updates:
                results.append(exchange(end, weights))
                barrier.wait(60)  # As the controller does.
            return results

    barrier = threading.Barrier(routes.num_senders + len(routes.sources))
    for results in on_threads(run, barrier.parties)[routes.num_senders :]:
        torch.testing.assert_close(results, list(map(in_bfloat16, updates)), rtol=0, atol=0)
    total = sum(sent[rank] for rank in range(routes.num_senders))
    assert received == {routes.num_senders + relay: total for relay in routes.relays}
    assert not routes.relays or all(sent[rank] for rank in range(routes.num_senders))


@pytest.mark.parametrize("name", ["one machine", "two nodes of two"])
@pytest.mark.parametrize("when", ["joining", "sending"])
def test_a_receiver_that_goes_silent_holds_up_nobody_once_the_link_is_aborted(name, when, connect):
    routes, ended_streams, links = ROUTES[name], [], []

    class Stream:
        def items(self):
            for seed in range(4):
                yield from some_weights(seed).items()
            ended_streams.append(self)

    def run(rank):
        links.append(link := Link(get_platform("cpu"), connect(), 60))
        if rank == routes.num_senders:  # Its sockets stay open, as those of a node that has lost power seem to.
            if when == "sending":
                next(join(link, routes, rank).receive())
            return abort_link(connect(), "lost")
        with pytest.raises(LinkBroken, match=r"lost|is not the shared memory"):
            exchange(join(link, routes, rank), Stream())
        link.close()

    on_threads(run, routes.num_senders + len(routes.sources))
    assert when == "joining" or len(ended_streams) == routes.num_senders
    for link in links:
        link.close()


def test_every_rank_writes_files_and_each_receiver_reads_them_all(tmp_path):
    def run(rank):
        end = FileSender(tmp_path, rank, 3) if rank < 3 else FileReceiver(tmp_path, 60)
        return [exchange(end, some_weights(seed)) for seed in (1, 2)]

    for results in on_threads(run, 5)[3:]:
        torch.testing.assert_close(results, [in_bfloat16(some_weights(seed)) for seed in (1, 2)], rtol=0, atol=0)
    exchange(FileSender(tmp_path / "alone", 1, 3), some_weights())
    assert sorted(path.stem for path in (tmp_path / "alone").iterdir()) == ["1", "4"]


@pytest.mark.contract
def test_the_platforms_collective_starts_and_broadcasts(platform, monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    group, device = platform.process_group(dist.HashStore(), 0, 1, timedelta(seconds=20))
    payload = torch.arange(9, dtype=torch.uint8, device=device)
    group.broadcast(payload, 0).wait()
    assert payload.tolist() == list(range(9)) and group.size() == 1
    group.shutdown()


def test_an_ipc_handle_is_opened_with_its_fields_in_the_order_that_made_it(monkeypatch):
    """The CUDA platform passes the fields of one call to the other in order. Torch's own round trip must do so too."""
    fields = tuple(f"field {index}" for index in range(8))
    tensor = mock.MagicMock(requires_grad=False, is_nested=False, layout=torch.strided)
    storage = tensor._typed_storage()
    storage._untyped_storage.device.type = "cuda"
    storage._share_cuda_.return_value = fields
    monkeypatch.setattr(reductions, "check_serializing_named_tensor", lambda _: None, raising=False)
    monkeypatch.setattr(reductions, "shared_cache", {})
    monkeypatch.setattr(reductions, "StorageWeakRef", lambda _: None)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    rebuild, arguments = reductions.reduce_tensor(tensor)
    call = inspect.signature(rebuild).bind(*arguments)
    storage_class = call.arguments["storage_cls"] = mock.Mock(**{"_new_shared_cuda.side_effect": LookupError})
    with pytest.raises(LookupError):
        rebuild(*call.args)
    assert storage_class._new_shared_cuda.call_args.args == fields and call.arguments["storage_device"] == fields[0]
