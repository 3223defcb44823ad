"""Weight sync buckets, and their transports: IPC, broadcast and files."""

import asyncio
import inspect
import os
import shutil
import socket
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.multiprocessing import reductions

from verl_like.errors import WorkerError
from verl_like.platforms import get_platform
from verl_like.platforms.rendezvous import connect_to_store, start_store
from verl_like.rollout.process.replica_placement import ReplicaNode
from verl_like.rollout.transports.buckets import BucketPacker
from verl_like.rollout.transports.disaggregated import BroadcastTransport, FileTransport
from verl_like.rollout.transports.ipc import IpcWeightReceiver, IpcWeightSender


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


@pytest.mark.parametrize("kind", ["broadcast", "files"])
def test_each_receiver_gets_each_update(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    server = start_store("127.0.0.1", 20)  # As in a run. A HashStore may wake the wrong one of two readers.

    def rank(number):
        store = connect_to_store("127.0.0.1", 20, server.port)
        end = (
            FileTransport(tmp_path, 20)
            if kind == "files"
            else BroadcastTransport(get_platform("cpu"), store, number, 3, 20)
        )
        if number == 0:
            return [end.send(BucketPacker(some_weights(seed).items(), 1024, torch.float32)) for seed in (1, 2)]
        return [{name: tensor.clone() for name, tensor in end.receive()} for _ in range(2)]

    with ThreadPoolExecutor(3) as threads:
        for received in list(threads.map(rank, range(3)))[1:]:
            torch.testing.assert_close(received, [some_weights(1), some_weights(2)], rtol=0, atol=0)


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
