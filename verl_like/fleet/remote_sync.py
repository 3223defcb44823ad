"""Weight sync to remote servers."""

import uuid
from collections.abc import Callable
from pathlib import Path

from verl_like.cluster import WorkerGroup
from verl_like.errors import ConfigError
from verl_like.fleet.weight_sync import WeightSync, remove_weight_files
from verl_like.rollout.engine import RolloutSpec
from verl_like.training.engine import WeightsPart


class FileWeightSync(WeightSync):
    """Weight sync to remote servers: it writes files for the fleet to upload. The latest stay, for late joiners.

    `on_new_folder` is told where the next version will be, before the last one's files are removed.
    """

    def __init__(
        self, trainer: WorkerGroup, spec: RolloutSpec, directory: Path, on_new_folder: Callable[[Path], None]
    ) -> None:
        super().__init__(trainer, trainer.name, spec)
        self._directory, self._on_new_folder = directory, on_new_folder

    def send(self, version: int, part: WeightsPart = "merged") -> None:
        self._on_new_folder(folder := self._directory / uuid.uuid4().hex)
        remove_weight_files(self._directory)
        self.trainer.pool.run(self.trainer.take_device())
        self._senders.use_files(folder)
        self._senders.send(self.trainer, part)
        if not folder.is_dir():
            raise ConfigError(f"{folder} did not appear. The driver and the trainer must both see the run directory.")
