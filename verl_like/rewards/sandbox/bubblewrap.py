"""The local sandbox: each run gets new namespaces from bubblewrap, with supervisor.py as their first process."""

import marshal
import os
import platform
import selectors
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from typing import IO, cast

from verl_like.errors import ConfigError
from verl_like.rewards.sandbox import mounts, seccomp
from verl_like.rewards.sandbox.base import LimitName, Limits, RunResult, Sandbox, SandboxError
from verl_like.rpc.child_streams import open_input

_DEFAULT_MEMORY_MB = 1024
_SUPERVISOR_PATH = "/supervisor.pyc"
_POLL_SECONDS = 0.1
_START_SECONDS = 60.0
_STOP_SECONDS = 5.0
_ISOLATION = (
    *("--unshare-all", "--unshare-user", "--uid", "65534", "--gid", "65534", "--cap-drop", "ALL"),
    *("--hostname", "sandbox", "--as-pid-1", "--new-session", "--die-with-parent"),
)
_ENVIRONMENT = {
    "HOME": "/tmp",
    "PATH": "/usr/bin:/bin",
    "LANG": "C.UTF-8",
    "PYTHONUTF8": "1",
    "PYTHONHASHSEED": "0",  # The same program then gets the same score.
    "PYTHONDONTWRITEBYTECODE": "1",
    "OMP_NUM_THREADS": "1",
}
# It starts a thread because some kernels install the seccomp filter, but cannot then let a call continue.
_PROBE = "import _thread; _thread.start_new_thread(int, ())"


class BubblewrapSandbox(Sandbox):
    """Runs programs on this machine, at most one for each core."""

    def __init__(self, max_concurrent: int | None = None) -> None:
        cores = len(os.sched_getaffinity(0))
        super().__init__(min(max_concurrent or cores, cores))
        self._launcher = _Launcher()

    def reset_threads(self) -> None:
        self._lock = threading.Lock()
        self._threads: ThreadPoolExecutor | None = None
        self._unfinished: set[Future[RunResult]] = set()

    def _submit(self, code: str, stdin: str, limits: Limits) -> Future[RunResult]:
        future = Future[RunResult]()  # The executor's own future could not be cancelled once it runs.
        with self._lock:
            self._unfinished.add(future)
            future.add_done_callback(self._unfinished.discard)
            self._threads = self._threads or ThreadPoolExecutor(self.max_concurrent, "sandbox")
            self._threads.submit(self._run_into, future, code, stdin, limits)
        return future

    def _run_into(self, future: Future[RunResult], code: str, stdin: str, limits: Limits) -> None:
        with suppress(InvalidStateError):  # It has been cancelled.
            try:
                if not future.cancelled():
                    future.set_result(self._launcher.run(code, stdin, limits, future.cancelled))
            except Exception as error:
                future.set_exception(error)

    def close(self) -> None:
        with self._lock:
            threads, self._threads = self._threads, None
            unfinished = self._unfinished.copy()
        for future in unfinished:
            future.cancel()
        if threads:
            threads.shutdown()


class _Launcher:
    """Starts bwrap for one run, and collects the result."""

    def __init__(self) -> None:
        self._bwrap = shutil.which("bwrap") or "bwrap"
        self._mounts = mounts.build_mount_arguments()
        self._environment = _ENVIRONMENT | mounts.build_python_environment()
        self._interpreter = str(mounts.find_interpreter())
        self._fixed_settings = {
            "seccomp_syscall": seccomp.get_syscall_number("seccomp", platform.machine()),
            "seccomp_filter": seccomp.build_filter(platform.machine()).hex(),
            "packages": os.pathsep.join(map(str, mounts.find_package_directories())),
        }

    def run(self, code: str, stdin: str, limits: Limits, is_cancelled: Callable[[], bool]) -> RunResult:
        """Run a program. When this returns or raises, all its processes have ended."""
        try:
            with ExitStack() as stack:
                process, report_pipe = self._start(code, stdin, limits, stack)
                try:
                    return _collect_result(process, report_pipe, limits, is_cancelled)
                finally:
                    report_pipe.close()  # That tells the supervisor to exit.
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(_STOP_SECONDS)
                    process.kill()
        except OSError as error:
            raise SandboxError(f"the sandbox could not start: {error}") from None

    def _start(
        self, code: str, stdin: str, limits: Limits, stack: ExitStack
    ) -> tuple[subprocess.Popen[bytes], IO[bytes]]:
        """Start a run, and return its process and the pipe of its report. `stack` closes them."""
        read_fd, write_fd = os.pipe()
        report_pipe = stack.enter_context(open(read_fd, "rb", buffering=0))  # noqa: SIM115
        contents = {
            _SUPERVISOR_PATH: _compile_supervisor(),
            "/tmp/main.py": code.encode(errors="replace"),
            "/tmp/stdin": stdin.encode(errors="replace"),
        }
        with ExitStack() as passed_files:
            passed_files.callback(os.close, write_fd)
            fds = {path: passed_files.enter_context(open_input(data)).fileno() for path, data in contents.items()}
            # The supervisor enforces the limit on files. The size only bounds what is written between two samples.
            tmpfs_bytes = sum(map(len, contents.values())) + 2 * (limits.file_mb << 20)
            command = [
                *(self._bwrap, *_ISOLATION),
                *(("--size", str(tmpfs_bytes)) if _can_size_tmpfs(self._bwrap) else ()),
                *("--tmpfs", "/tmp", *self._mounts),
                *(argument for path, fd in fds.items() for argument in ("--file", str(fd), path)),
                *("--remount-ro", "/", "--chdir", "/tmp"),
                *(self._interpreter, "-S", _SUPERVISOR_PATH, *self._build_settings(limits, write_fd)),
            ]
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=(write_fd, *fds.values()),
                env=self._environment,
                cwd="/",
                start_new_session=True,  # Ctrl-C is for the caller, which cancels the run.
            )
        return stack.enter_context(process), report_pipe

    def _build_settings(self, limits: Limits, report_fd: int) -> list[str]:
        settings = self._fixed_settings | {
            "report_fd": report_fd,
            "seconds": limits.seconds,
            "wall_seconds": _compute_wall_seconds(limits),
            "memory_bytes": (limits.memory_mb or _DEFAULT_MEMORY_MB) << 20,
            "file_bytes": limits.file_mb << 20,
            "processes": limits.processes,
        }
        return [f"{name}={value}" for name, value in settings.items()]


def _compute_wall_seconds(limits: Limits) -> float:
    """The wall time after which a run is out of time, however little of it the machine gave to the program."""
    return 20 * limits.seconds + 10


@cache
def _compile_supervisor() -> bytes:
    """Return supervisor.py as a .pyc file. Compiling it for each run would add a tenth to a short program's cost."""
    source = Path(__file__).with_name("supervisor.py").read_text()
    return MAGIC_NUMBER + bytes(12) + marshal.dumps(compile(source, "supervisor.py", "exec"))


@cache
def _can_size_tmpfs(bwrap: str) -> bool:
    """Whether bwrap has `--size`. That of Ubuntu 22.04 does not."""
    return b"--size" in subprocess.run([bwrap, "--help"], capture_output=True, check=False).stdout


def _collect_result(
    process: subprocess.Popen[bytes], report_pipe: IO[bytes], limits: Limits, is_cancelled: Callable[[], bool]
) -> RunResult:
    """Read the program's output and the supervisor's report, until the run ends or has printed too much."""
    stdout, stderr, report = bytearray(), bytearray(), bytearray()
    deadline = time.monotonic() + _START_SECONDS + _compute_wall_seconds(limits)
    with selectors.PollSelector() as selector:
        for pipe, buffer in ((process.stdout, stdout), (process.stderr, stderr), (report_pipe, report)):
            selector.register(cast(IO[bytes], pipe), selectors.EVENT_READ, buffer)
        while selector.get_map() and len(stdout) + len(stderr) <= limits.output_bytes:
            if is_cancelled():
                raise CancelledError
            has_exited = process.poll() is not None
            ready = selector.select(_POLL_SECONDS)
            if not ready and has_exited:  # A fork of this process may hold the pipes open.
                break
            if not ready and time.monotonic() > deadline:
                raise SandboxError("the sandbox stopped responding")
            for key, _ in ready:
                key.data.extend(chunk := os.read(key.fd, 2**16))
                if not chunk:
                    selector.unregister(key.fd)

    ending: int | LimitName
    match report.decode().split():
        case ["exit", status]:
            ending = int(status)
        case ["limit", name]:
            ending = cast(LimitName, name)
        case _ if len(stdout) + len(stderr) > limits.output_bytes:
            ending = "output"
        case _:
            raise SandboxError(_get_last_line(stderr.decode(errors="replace")) or "the sandbox was killed")
    return RunResult.from_output(bytes(stdout), bytes(stderr), ending, limits.output_bytes)


def _get_last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:300]


def check_bubblewrap(url_key: str) -> None:
    """Raise ConfigError unless the local sandbox runs here. The message offers `url_key` as the other way."""
    try:
        _probe()
    except SandboxError as error:
        raise ConfigError(
            f"The model's code runs only in a sandbox, and {error} Or run a SandboxFusion service, and set {url_key} "
            "to its address."
        ) from None


@cache
def _probe() -> None:
    """Run a program, or raise SandboxError with the cause and the remedy. Only success is remembered."""
    if sys.platform != "linux" or platform.machine() not in seccomp.MACHINES:
        raise SandboxError(
            f"the local one needs Linux on {' or '.join(seccomp.MACHINES)}, not {platform.system()} on "
            f"{platform.machine()}. Train in a Linux container or virtual machine."
        )
    if not shutil.which("bwrap"):
        raise SandboxError("bwrap is not installed. Run apt-get install bubblewrap, or dnf install bubblewrap.")
    try:
        result = _Launcher().run(_PROBE, "", Limits(), lambda: False)
        if not result.succeeded:
            raise SandboxError(_get_last_line(result.stderr) or f"it reached its {result.limit} limit")
    except SandboxError as error:
        raise SandboxError(f"bubblewrap cannot run here ({error}). {_suggest_remedy(str(error))}") from None


def _suggest_remedy(cause: str) -> str:
    if cause.startswith(("seccomp", "pidfd_open")):
        return "It needs Linux 5.5 or newer, with seccomp notifications that no container runtime already uses."
    if not cause.startswith("bwrap:"):
        return f"{sys.executable} must start with only its own and the system's libraries. Try another Python."
    return (
        "It needs user namespaces. In Docker, add --security-opt seccomp=unconfined --security-opt apparmor=unconfined "
        "--security-opt systempaths=unconfined. On Ubuntu 23.10 or newer, give bwrap an AppArmor profile that allows "
        "userns. Elsewhere, set the sysctl user.max_user_namespaces above 0."
    )
