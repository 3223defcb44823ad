"""WeightUploader: one trainer rank's share of the weights, on disk, and its uploads to remote servers."""

import asyncio
import shutil
import threading
import uuid
from collections import deque
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import safetensors
import safetensors.torch
import torch
import torch.distributed as dist

from verl_like.cluster import broadcast
from verl_like.errors import WorkerError
from verl_like.fleet.remote.server_client import ServerClient
from verl_like.fleet.sync_worker import TrainerWorker
from verl_like.parallel.ownership import keep_owned
from verl_like.platforms import Platform
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.transports.buckets import Bucket, BucketPacker, WeightStream
from verl_like.rollout.transports.delta import compute_checksum, encode_delta
from verl_like.rpc.http import ServiceError
from verl_like.training.engine import WeightsPart

T = TypeVar("T")

_MAX_BUCKETS_IN_MEMORY = 2
_STRAGGLER_SECONDS = 1.0  # How long a finished upload's report waits for those of the others.


@dataclass(frozen=True)
class Upload:
    """An order to every rank: send your parts of a snapshot to one server."""

    url: str
    token: str = field(repr=False)  # Empty for a local server, whose token each rank reads for itself.
    timeout: float
    snapshot: int
    is_delta: bool
    update_id: str = field(default_factory=lambda: uuid.uuid4().hex)


class Sent(NamedTuple):
    """What an upload has sent."""

    num_parts: int
    num_bytes: int


UploadReport = dict[str, Sent | ServiceError]
"""The uploads that have ended on one rank, by update id."""


class _Snapshot:
    """One rank's tensors of one weight version, as safetensors files named by their part numbers."""

    def __init__(self, directory: Path, number: int) -> None:
        self.number = number
        self.directory = directory / uuid.uuid4().hex
        self.parts: list[Path] = []
        self.is_superseded = False

    def write(self, weights: WeightStream, bucket_bytes: int, dtype: torch.dtype) -> None:
        """Write a file for each bucket, while the next is filled. No two ranks use the same part number.

        An error is raised only at the stream's end, since the other ranks need this one in their collectives.
        """
        packer, part_numbers = BucketPacker(weights, bucket_bytes, dtype), count(dist.get_rank(), dist.get_world_size())
        writes: deque[Future[None]] = deque()
        error = None
        with ThreadPoolExecutor(1) as writer:
            while num_bytes := packer.next_buffer_bytes():
                if len(writes) == _MAX_BUCKETS_IN_MEMORY:
                    error = writes.popleft().exception() or error
                self.parts.append(self.directory / f"{next(part_numbers)}.safetensors")
                buffer = torch.empty(num_bytes, dtype=torch.uint8)
                writes.append(writer.submit(_write_part, packer.fill(buffer), self.parts[-1]))
        if error:
            raise error
        for write in writes:
            write.result()

    def write_deltas(self, base: "_Snapshot") -> str | None:
        """Write each part's delta, and remove the base's files on the way. Returns why, if it does not finish."""
        try:
            for part, base_part in zip(self.parts, base.parts, strict=True):
                if self.is_superseded:
                    return "newer weights have come"
                _write_delta(base_part, part, part.with_suffix(".delta"))
                base_part.unlink()
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            return str(error)
        finally:
            base.remove()
        return None

    def remove(self) -> None:
        """Delete the files."""
        shutil.rmtree(self.directory, ignore_errors=True)


def _write_part(bucket: Bucket, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(dict(bucket.unpack()), file)


def _write_delta(base_part: Path, part: Path, target: Path) -> None:
    """Each tensor goes under its own name, as a uint8 delta or whole. The metadata has the checksums."""
    tensors, checksums = {}, {}
    with safetensors.safe_open(base_part, "pt") as base, safetensors.safe_open(part, "pt") as reader:
        for name in reader.keys():  # noqa: SIM118
            tensor = reader.get_tensor(name)
            delta = encode_delta(base.get_tensor(name), tensor)
            tensors[name], checksums[name] = tensor if delta is None else delta, compute_checksum(tensor)
        safetensors.torch.save_file(tensors, target, checksums)


class WeightUploader:
    """The sending end of a weight sync to remote servers, on one rank of the trainer.

    Only `write_snapshot` holds up training. Deltas and uploads run on an event loop in a thread of its own, from the
    files, so the rank holds no second copy in memory, and serves a late joiner while it computes.
    """

    def __init__(self, platform: Platform, spec: RolloutSpec, directory: Path) -> None:
        self._dtype, self._bucket_bytes = platform.compute_dtype(spec.dtype), spec.bucket_bytes
        self._directory, self._rank = directory, dist.get_rank()
        # These three change only on the loop.
        self._snapshot: _Snapshot | None = None
        self._deltas: asyncio.Task[str | None] | None = None
        self._uploads: dict[str, tuple[Upload, asyncio.Task[Sent | ServiceError]]] = {}  # The latest, by URL.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="weight uploads", daemon=True)
        self._thread.start()

    @broadcast
    def write_snapshot(self, trainer: TrainerWorker, part: WeightsPart, number: int, with_deltas: bool) -> int:
        """Replace the last snapshot by the trainer's weights, and return the bytes of this rank's share."""
        if not with_deltas:
            self.discard()
        base, snapshot = self._submit(self._withdraw()).result(), _Snapshot(self._directory, number)
        try:
            snapshot.write(keep_owned(trainer.weights(part)), self._bucket_bytes, self._dtype)
        except BaseException as error:
            for each in filter(None, (base, snapshot)):
                each.remove()
            if isinstance(error, OSError | safetensors.SafetensorError):
                raise WorkerError(f"Rank {self._rank} cannot write its weights to {self._directory}: {error}") from None
            raise
        self._submit(self._offer(snapshot, base)).result()
        return sum(file.stat().st_size for file in snapshot.parts)

    def upload(self, uploads: Sequence[Upload]) -> Future[UploadReport]:
        """Start those that are new, and report soon after any has ended. Any thread may call it."""
        return self._submit(self._upload(uploads))

    @broadcast
    def discard(self) -> None:
        """Stop the uploads, and delete the files."""
        if snapshot := self._submit(self._withdraw()).result():
            snapshot.remove()

    def close(self) -> None:
        """As `discard`, and end the thread."""
        self.discard()
        with suppress(OSError):  # Another rank's files are still there.
            self._directory.rmdir()
        self._submit(self._loop.shutdown_default_executor()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _offer(self, snapshot: _Snapshot, base: _Snapshot | None) -> None:
        self._snapshot = snapshot
        self._deltas = asyncio.create_task(asyncio.to_thread(snapshot.write_deltas, base)) if base else None

    async def _withdraw(self) -> _Snapshot | None:
        """Return the snapshot, once nothing reads or writes its files any more."""
        snapshot, self._snapshot = self._snapshot, None
        if snapshot:
            snapshot.is_superseded = True
        while self._uploads:
            self._uploads.popitem()[1][1].cancel()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
        return snapshot

    async def _upload(self, uploads: Sequence[Upload]) -> UploadReport:
        superseded = ServiceError("newer weights have taken the place of these")
        if not self._snapshot or any(upload.snapshot != self._snapshot.number for upload in uploads):
            return dict.fromkeys((upload.update_id for upload in uploads), superseded)
        tasks = {upload.update_id: self._start(upload, self._snapshot) for upload in uploads}
        await asyncio.wait(tasks.values(), return_when=asyncio.FIRST_COMPLETED)
        done, _ = await asyncio.wait(tasks.values(), timeout=_STRAGGLER_SECONDS)
        return {name: superseded if task.cancelled() else task.result() for name, task in tasks.items() if task in done}

    def _start(self, upload: Upload, snapshot: _Snapshot) -> asyncio.Task[Sent | ServiceError]:
        if upload.url in self._uploads:
            latest, task = self._uploads[upload.url]
            if latest == upload:
                return task
            task.cancel()  # A server takes one update at a time, so a part of the old one would discard the new.
        self._uploads[upload.url] = upload, (task := asyncio.create_task(self._send(upload, snapshot)))
        return task

    async def _send(self, upload: Upload, snapshot: _Snapshot) -> Sent | ServiceError:
        files = snapshot.parts
        if upload.is_delta:
            assert self._deltas
            if cause := await asyncio.shield(self._deltas):
                return ServiceError(f"the trainer's rank {self._rank} could not write one: {cause}", 400)
            files = [file.with_suffix(".delta") for file in files]
        client = ServerClient(upload.url, upload.token, upload.timeout)
        try:
            for file in files:
                await client.upload_part(upload.update_id, int(file.stem), file)
            return Sent(len(files), sum(file.stat().st_size for file in files))
        except ServiceError as error:
            return error if error.status else ServiceError(f"the trainer's rank {self._rank} cannot reach it: {error}")
        except OSError as error:
            raise WorkerError(f"Rank {self._rank} cannot read back its weights: {error}") from None
        finally:
            await client.close()
