"""Doctor's checks of the sandboxes: the local one, and each SandboxFusion service that the config names."""

import os
import socket
import tempfile
from contextlib import closing, suppress
from functools import partial
from itertools import islice

from verl_like.agents.tools.loading import list_python_configs
from verl_like.config import Config
from verl_like.config.secrets import sanitize_text
from verl_like.data.rows import read_rows
from verl_like.data.sources import open_source
from verl_like.errors import ConfigError, UserError
from verl_like.preflight.doctor_report import CheckFailed, DoctorReport
from verl_like.rewards.code.scorer import CODE_SOURCES
from verl_like.rewards.sandbox import Limits, Sandbox, open_sandbox

_ROWS_READ = 1000  # Of each file, to tell whether it holds code problems.
_MAX_PROCESSES = 4
# It prints each thing that it could do, and should not.
_ISOLATION_PROBE = """
import os, socket, time
path, port = input(), int(input())
if os.path.exists(path):
    print("see your files")
try:
    socket.create_connection(("127.0.0.1", port), 5)
    print("reach the network")
except OSError:
    pass
try:
    for _ in range(int(input())):
        if os.fork() == 0:
            time.sleep(5)
            os._exit(0)
    print("pass its limit on processes")
except OSError:
    pass
"""


def report_sandboxes(config: Config, report: DoctorReport) -> None:
    """Test the sandboxes. The local one is skipped if it cannot run here and the config does not need it."""
    try:
        tools = list_python_configs(config.rollout.multi_turn)
    except UserError as error:
        report.add("sandbox", "failed", str(error))
        return
    reward_url = config.reward.sandbox_fusion.url
    try:
        local = open_sandbox()
    except ConfigError as error:
        if any(tool.run_locally for tool in tools) or (not reward_url and _has_code_problems(config)):
            report.add("sandbox", "failed", str(error))
        else:
            report.add("sandbox", "skipped", f"only code rewards and the python tool need one here. {error}")
    else:
        report.run("sandbox", partial(_check_local, local), "Update bubblewrap, or set reward.sandbox_fusion.url.")
    for url in dict.fromkeys(filter(None, [reward_url, *(tool.url for tool in tools)])):
        remedy = "Check that SandboxFusion runs at that address."
        report.run(f"sandbox ({sanitize_text(url)})", partial(_check_remote, open_sandbox(url)), remedy)


def _has_code_problems(config: Config) -> bool:
    """Whether a local data file starts with rows that a code reward scores. Doctor downloads no dataset."""
    for name in (*config.data.train_files, *config.data.val_files):
        if os.path.exists(os.path.expanduser(name)):
            with suppress(UserError):  # The data's faults are for `verl-like check` to report.
                rows = read_rows([islice(open_source(name, "train"), _ROWS_READ)], config.data, keeps_columns=False)
                if any(row.data_source in CODE_SOURCES for row in rows):
                    return True
    return False


def _check_local(sandbox: Sandbox) -> str:
    with closing(sandbox), tempfile.NamedTemporaryFile() as file, socket.create_server(("127.0.0.1", 0)) as server:
        _check_runs_and_stops(sandbox)
        stdin = f"{file.name}\n{server.getsockname()[1]}\n{_MAX_PROCESSES}\n"
        probe = sandbox.run(_ISOLATION_PROBE, stdin, Limits(processes=_MAX_PROCESSES))
        breaches = probe.stdout.splitlines()
        if sandbox.run("bytearray(128 << 20)", limits=Limits(memory_mb=64)).succeeded:
            breaches.append("pass its limit on memory")
        if breaches or not probe.succeeded:
            problem = f"A program could {' and '.join(breaches)}" if breaches else f"Its test ended with {probe}"
            raise CheckFailed(f"{problem}. Do not use this sandbox: set reward.sandbox_fusion.url.")
        has_numpy = sandbox.run("import numpy").succeeded
    detail = "bubblewrap hides the network and your files, and limits time, memory and processes"
    return detail if has_numpy else f"{detail}. Warning: numpy does not import in it"


def _check_remote(sandbox: Sandbox) -> str:
    with closing(sandbox):
        _check_runs_and_stops(sandbox)
    return "it runs a program, and stops one that is out of time"


def _check_runs_and_stops(sandbox: Sandbox) -> None:
    if (result := sandbox.run("print(int(input()) * 7)", "6\n")).stdout != "42\n":
        raise RuntimeError(f"a program that prints 42 gave {result!s:.300}")
    if sandbox.run("import time; time.sleep(5)", limits=Limits(seconds=0.2)).limit != "time":
        raise RuntimeError("a program was not stopped at its time limit")
