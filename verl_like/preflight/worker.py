"""The checks that doctor makes on every rank."""

import socket
from pathlib import Path

import torch
import torch.distributed as dist

from verl_like.cluster import broadcast
from verl_like.models.loading import ModelSource
from verl_like.models.wrapper import HFModelWrapper
from verl_like.platforms import Platform
from verl_like.preflight import versions

_ALL_REDUCED_FLOATS = 2**20  # Enough to take the path of a gradient, and not that of a short message.


class DoctorWorker:
    def __init__(self, platform: Platform) -> None:
        self._platform = platform

    @broadcast
    def describe(self, file: Path) -> tuple[str, str, dict[str, str], bool]:
        """Its host, its device, its versions, and whether it sees a file that the driver wrote."""
        device = f"{self._platform.device_name()}, {self._platform.memory() / 2**30:.0f} GiB"
        return socket.gethostname(), device, versions.installed(), file.exists()

    @broadcast
    def check_kernels(self, model: str) -> dict[str, str | None]:
        """Each fast path's fault, or None."""
        faults = dict(self._platform.check_kernels())
        return faults | {
            "sequence packing": HFModelWrapper(ModelSource(model), "lm", self._platform).packing_unsupported_reason
        }

    @broadcast
    def all_reduce(self) -> bool:
        """Whether the sum of the ranks' numbers came out right, on the host and on the device."""
        ranks, sums = dist.get_world_size(), []
        for device in dict.fromkeys((torch.device("cpu"), self._platform.device)):
            sums.append(torch.full([_ALL_REDUCED_FLOATS], dist.get_rank() + 1.0, device=device))
            dist.all_reduce(sums[-1])
        return all(bool((each == ranks * (ranks + 1) / 2).all()) for each in sums)
