"""The worker that runs doctor's checks on every rank."""

import socket
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from verl_like.cluster import broadcast
from verl_like.models.loading import ModelSource
from verl_like.models.wrapper import HFModelWrapper
from verl_like.platforms import Platform
from verl_like.preflight.versions import read_installed_versions

PACKING_CHECK = "sequence packing"
_ALL_REDUCE_NUMEL = 2**20  # Enough to take the path of a gradient, and not that of a short message.


@dataclass(frozen=True, kw_only=True)
class RankEnvironment:
    """What one rank reports about the machine that it runs on."""

    hostname: str
    device: str  # Its name and its memory.
    versions: dict[str, str]
    sees_shared_file: bool


class DoctorWorker:
    """Tests one rank's environment, kernels and collectives."""

    def __init__(self, platform: Platform) -> None:
        self._platform = platform

    @broadcast
    def describe(self, shared_file: Path) -> RankEnvironment:
        """Describe this rank. `shared_file` is one that the driver wrote, to test for a shared file system."""
        return RankEnvironment(
            hostname=socket.gethostname(),
            device=f"{self._platform.device_name()}, {self._platform.memory() / 2**30:.0f} GiB",
            versions=read_installed_versions(),
            sees_shared_file=shared_file.exists(),
        )

    @broadcast
    def check_kernels(self, model_path: str) -> dict[str, str | None]:
        """Test each fast kernel, and sequence packing. Return by name why each is unusable, or None if it works."""
        errors = dict(self._platform.check_kernels())
        errors[PACKING_CHECK] = HFModelWrapper(ModelSource(model_path), "lm", self._platform).packing_unsupported_reason
        return errors

    @broadcast
    def check_all_reduce(self) -> bool:
        """All-reduce each rank's number, on the host and on the device, and return whether both sums are right."""
        world_size = dist.get_world_size()
        expected = world_size * (world_size + 1) / 2
        sums = []
        for device in dict.fromkeys((torch.device("cpu"), self._platform.device)):
            sums.append(torch.full([_ALL_REDUCE_NUMEL], dist.get_rank() + 1.0, device=device))
            dist.all_reduce(sums[-1])
        return all(bool((tensor == expected).all()) for tensor in sums)
