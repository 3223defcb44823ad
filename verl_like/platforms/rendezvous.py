"""The key-value store at which the ranks of a process group meet."""

import socket
from datetime import timedelta

import torch.distributed as dist


def host_store(address: str, timeout: float, port: int = 0) -> dist.TCPStore:
    """It listens on this address alone. Left to itself, torch would listen on every interface."""
    listener = socket.create_server((address, port))
    port, patience = listener.getsockname()[1], timedelta(seconds=timeout)
    return dist.TCPStore(address, port, None, True, patience, False, master_listen_fd=listener.detach())


def join_store(address: str, timeout: float, port: int) -> dist.TCPStore:
    return dist.TCPStore(address, port, timeout=timedelta(seconds=timeout))
