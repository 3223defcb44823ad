"""Weight sync to remote servers: the driver gives the orders, and the trainer's ranks send the bytes."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from verl_like.cluster import WorkerGroup
from verl_like.fleet.remote.uploader import Sent, Upload, WeightUploader
from verl_like.fleet.weight_sync import WeightSync, remove_weight_files
from verl_like.rollout.engine import RolloutSpec
from verl_like.rpc.http import ServiceError
from verl_like.rpc.http_server import is_loopback
from verl_like.training.engine import WeightsPart


class RemoteWeightSync(WeightSync):
    """Has each rank write a snapshot of its share of the weights, and upload it to any server until the next `send`.

    `before_send` is called first, and says whether a server needs a delta against this sync's last snapshot.
    """

    def __init__(
        self,
        trainer: WorkerGroup,
        spec: RolloutSpec,
        directory: Path,
        before_send: Callable[["RemoteWeightSync"], bool],
        before_close: Callable[["RemoteWeightSync"], None],
    ) -> None:
        self.trainer = trainer
        self._uploaders = WorkerGroup(trainer.pool, f"{trainer.name}'s weights", WeightUploader, spec, directory)
        self._directory, self._before_send, self._before_close = directory, before_send, before_close
        self.snapshot = 0  # The number of the latest.
        self.full_bytes = 0
        self._batch: dict[Upload, asyncio.Future[Sent]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def send(self, version: int, part: WeightsPart = "merged") -> None:
        with_deltas = self._before_send(self)
        if not self.snapshot:
            remove_weight_files(self._directory)  # Those of a run that was killed.
        self.snapshot += 1
        self.trainer.pool.run(self.trainer.take_device())
        self.full_bytes = sum(self._uploaders.write_snapshot(self.trainer, part, self.snapshot, with_deltas))

    def discard(self) -> None:
        """Stop the ranks' uploads, and delete their files."""
        self._uploaders.discard()

    def close(self) -> None:
        self._before_close(self)
        for task in self._tasks:
            task.cancel()
        self._uploaders.remove_workers()

    async def upload(self, upload: Upload) -> Sent:
        """Have every rank send its parts to a server. Raises ServiceError if one could not."""
        nodes = {address for address in self.trainer.pool.addresses if not is_loopback(address)}
        if len(nodes) > 1 and is_loopback(urlsplit(upload.url).hostname or ""):
            raise ServiceError("every node of the trainer sends it weights. Give an address that they all reach", 400)
        if not self._batch:
            self._tasks.add(task := asyncio.create_task(self._run_batch()))
            task.add_done_callback(self._tasks.discard)
        self._batch[upload] = outcome = asyncio.get_running_loop().create_future()
        return await outcome

    async def _run_batch(self) -> None:
        """Uploads that begin together share one call to each rank. Only a slow one is asked about again."""
        batch, self._batch = self._batch, {}
        try:
            while batch := {upload: outcome for upload, outcome in batch.items() if not outcome.done()}:
                reports = await self._uploaders.call_in_background("upload", list(batch))
                for upload, outcome in batch.items():
                    _settle(outcome, [report.get(upload.update_id) for report in reports])
        except Exception as error:
            for outcome in batch.values():
                if not outcome.done():
                    outcome.set_exception(error)


def _settle(outcome: asyncio.Future[Sent], by_rank: list[Sent | ServiceError | None]) -> None:
    """End an upload that has failed on one rank, or finished on all."""
    if outcome.done():
        return
    sent = [each for each in by_rank if isinstance(each, Sent)]
    if errors := [each for each in by_rank if isinstance(each, ServiceError)]:
        outcome.set_exception(errors[0])
    elif len(sent) == len(by_rank):
        outcome.set_result(Sent(sum(each.num_parts for each in sent), sum(each.num_bytes for each in sent)))
