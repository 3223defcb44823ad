"""Kills a private Ray's processes once its driver is gone. Ray's agents would outlive a killed driver by a minute.

It runs as a script, so that it imports almost nothing: janitor.py DRIVER_PID DIRECTORY. The driver writes one byte to
the janitor's stdin when Ray has started. When the driver closes that pipe or dies, the janitor kills Ray and removes
the directory.
"""

import os
import select
import shutil
import sys
from contextlib import suppress

import psutil


def find_descendants(ancestors: set[int], candidates: set[int]) -> set[psutil.Process]:
    """Find the candidates that descend from one of the ancestors, directly or through other candidates."""
    parent_of = {}
    for pid in candidates:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            parent_of[process] = process.ppid()
    found: set[psutil.Process] = set()
    while children := {process for process, parent in parent_of.items() if parent in ancestors} - found:
        found |= children
        ancestors = {child.pid for child in children}
    return found


def track_ray_processes(driver_pid: int) -> set[psutil.Process]:
    """Wait until the driver is gone or has closed the pipe, and return the processes of Ray that are left.

    Those are the children that the driver starts until it says that Ray is up, and all their descendants.
    """
    seen = set(psutil.pids())
    ray_processes: set[psutil.Process] = set()
    is_starting = True
    print(flush=True)  # The driver waits for this line before it starts Ray.
    while True:
        has_input = select.select([sys.stdin], [], [], 0.1 if is_starting else 1.0)[0]
        # Only the new processes are read. Reading all of the machine's takes more CPU time than the raylet does.
        current = set(psutil.pids())
        ray_processes = {process for process in ray_processes if process.pid in current}
        parents = {process.pid for process in ray_processes} | ({driver_pid} if is_starting else set())
        ray_processes |= find_descendants(parents, current - seen)
        seen = current
        if os.getppid() != driver_pid or (has_input and not os.read(sys.stdin.fileno(), 1)):
            return ray_processes
        if has_input:
            is_starting = False


if __name__ == "__main__":
    for leftover in track_ray_processes(int(sys.argv[1])):
        with suppress(psutil.Error):
            leftover.kill()
    shutil.rmtree(sys.argv[2], ignore_errors=True)
