"""The TCPStore at which the ranks of a process group rendezvous."""

import socket
from datetime import timedelta

import torch.distributed as dist


def start_store(address: str, timeout: float, port: int = 0) -> dist.TCPStore:
    """Start a store that listens on `address` alone. Left to itself, torch would listen on every interface."""
    listener = socket.create_server((address, port))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address,
        port,
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def connect_to_store(address: str, timeout: float, port: int) -> dist.TCPStore:
    """Connect to a store that another process has started."""
    return dist.TCPStore(address, port, timeout=timedelta(seconds=timeout))
