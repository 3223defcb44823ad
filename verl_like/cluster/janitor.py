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


def track_ray_processes(driver: psutil.Process) -> set[psutil.Process]:
    """Wait until the driver is gone or has closed the pipe, and return the processes of Ray that are left.

    Those are the children that the driver starts until it says that Ray is up, and all their descendants.
    """
    earlier_children = set(driver.children())
    ray_processes: set[psutil.Process] = set()
    is_starting = True
    print(flush=True)  # The driver waits for this line before it starts Ray.
    while True:
        has_input = select.select([sys.stdin], [], [], 0.1 if is_starting else 1.0)[0]
        if is_starting:
            with suppress(psutil.Error):
                ray_processes |= set(driver.children()) - earlier_children
        ray_processes = {process for process in ray_processes if process.is_running()}
        pids = {process.pid for process in ray_processes}
        ray_processes |= {process for process in psutil.process_iter(["ppid"]) if process.info["ppid"] in pids}
        if os.getppid() != driver.pid or (has_input and not os.read(sys.stdin.fileno(), 1)):
            return ray_processes
        if has_input:
            is_starting = False


if __name__ == "__main__":
    for leftover in track_ray_processes(psutil.Process(int(sys.argv[1]))):
        with suppress(psutil.Error):
            leftover.kill()
    shutil.rmtree(sys.argv[2], ignore_errors=True)
