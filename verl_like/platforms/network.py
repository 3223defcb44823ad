"""The interfaces, ports and socket directories by which a run's processes reach each other."""

import os
import random
import socket
import sys
import tempfile
from contextlib import suppress

import psutil

LOOPBACK = "127.0.0.1"

_COLLECTIVE_PREFIXES = ("NCCL_", "GLOO_", "TORCH_NCCL_", "HCCL_")
# Above the ports of Ray's workers, and below Kubernetes' node ports and the kernel's ephemeral ports.
_RENDEZVOUS_PORTS = range(20000, 30000)
# A Unix socket's path has at most 107 bytes, of which Ray's take about 70 below the temporary directory.
_MAX_SOCKET_DIRECTORY_BYTES = 32


def build_interface_env(address: str) -> dict[str, str]:
    """Return the environment variables that bind collectives to this machine's network interface with `address`.

    Left alone, gloo binds to whatever the host's name resolves to, which is often 127.0.1.1. Between machines NCCL
    chooses better for itself, since it knows of InfiniBand.
    """
    if address == LOOPBACK:
        return dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo")
    interfaces = (
        name for name, links in psutil.net_if_addrs().items() if any(link.address == address for link in links)
    )
    interface = os.environ.get("GLOO_SOCKET_IFNAME") or next(interfaces, None)
    return {"GLOO_SOCKET_IFNAME": interface} if interface else {}


def read_collective_env() -> dict[str, str]:
    """Return this process's environment variables for NCCL, gloo and HCCL."""
    return {name: value for name, value in os.environ.items() if name.startswith(_COLLECTIVE_PREFIXES)}


def is_interface_variable(variable: str) -> bool:
    """Whether a variable names a network interface, so that its value may have to differ from node to node."""
    return variable.endswith(("_SOCKET_IFNAME", "_IB_HCA"))


def find_free_port() -> int:
    """Find a port that is free on every interface, and that no outgoing connection will take before it is bound."""
    for port in random.SystemRandom().sample(_RENDEZVOUS_PORTS, 100):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("", port))  # The probe never listens.
            return port
    raise OSError(f"no port from {_RENDEZVOUS_PORTS[0]} to {_RENDEZVOUS_PORTS[-1]} is free")


def choose_socket_directory(name_length: int = 0) -> str:
    """Return the directory for Unix sockets: the temporary directory, or /tmp if that path is too long.

    `name_length` is the length of a subdirectory's name that the caller will add.
    """
    default = tempfile.gettempdir()
    return default if len(os.fsencode(default)) + name_length <= _MAX_SOCKET_DIRECTORY_BYTES else "/tmp"
