"""The janitor, with sleeping processes in place of Ray's."""

import os
import subprocess
import sys
from contextlib import ExitStack

import psutil

from verl_like.cluster import janitor

# A shell that prints the process ids of its child and its grandchild.
FAMILY = ["sh", "-c", "sh -c 'sleep 60 & echo $!; exec sleep 60' & echo $!; exec sleep 60"]


def test_it_kills_what_started_with_ray_and_its_descendants_and_nothing_else(tmp_path):
    with ExitStack() as stack:

        def start(*command):
            process = stack.enter_context(psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            stack.callback(lambda: process.poll() is None and process.kill())
            return process

        earlier = start("sleep", "60")
        cleaner = start(sys.executable, "-P", janitor.__file__, str(os.getpid()), str(tmp_path))
        cleaner.stdout.readline()
        ray = start(*FAMILY)
        descendants = [psutil.Process(int(ray.stdout.readline())) for _ in range(2)]
        cleaner.communicate(b"\n", timeout=60)
        assert ray.wait(10) == -9 and earlier.poll() is None and not tmp_path.exists()
        assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(descendants, 1)[1])
