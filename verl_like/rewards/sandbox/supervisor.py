"""Process 1 of a local sandbox. It forks the program, holds it to its limits, and reports how it ended.

The program cannot signal, trace or read this process, and the kernel kills the program when this process exits. The
report is one line: `exit STATUS` or `limit NAME`. With none, the sandbox has failed.

This is a script that starts once a run, so it imports only what is quick: `_signal` and `_socket` spare it the
imports of their wrappers, which would take longer than all the rest.
"""

import _signal
import _socket
import ctypes
import errno
import gc
import os
import resource
import select
import site
import struct
import sys
import time

PROGRAM_PATH = "/tmp/main.py"
STDIN_PATH = "/tmp/stdin"

_SAMPLE_SECONDS = 0.02
_MAX_OPEN_FILES = 256
_MAX_PENDING_SIGNALS = 1024
_BYTES_PER_INODE = 4096  # What an empty file is charged, since it takes kernel memory.
_BYTES_PER_SOCKET = 2**19  # What a socket is charged: about the most that its buffer holds by default.
_PR_SET_DUMPABLE = 4
_SYS_PIDFD_OPEN = 434
_SECCOMP_SET_MODE_FILTER, _SECCOMP_FILTER_FLAG_NEW_LISTENER, _SECCOMP_USER_NOTIF_FLAG_CONTINUE = 1, 8, 1
_SECCOMP_IOCTL_NOTIF_RECV, _SECCOMP_IOCTL_NOTIF_SEND, _SECCOMP_NOTIF_BYTES = 0xC0502100, 0xC0182101, 80

_libc = ctypes.CDLL(None, use_errno=True)


class Settings:
    """The script's arguments, each given as `name=value`."""

    def __init__(self, arguments: list[str]) -> None:
        values = dict(argument.split("=", 1) for argument in arguments)
        self.report_fd = int(values["report_fd"])
        self.seconds = float(values["seconds"])
        self.wall_seconds = float(values["wall_seconds"])
        self.memory_bytes = int(values["memory_bytes"])
        self.file_bytes = int(values["file_bytes"])
        self.processes = int(values["processes"])
        self.seccomp_syscall = int(values["seccomp_syscall"])
        self.seccomp_filter = bytes.fromhex(values["seccomp_filter"])
        self.packages = values["packages"]


class Meter:
    """Measures what all the program's processes use together. It needs no cgroup, and is the same for root."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._started_at = self._sampled_at = time.monotonic()
        self._input_bytes = _measure_file_bytes()
        self._ticks_by_process: dict[str, int] = {}
        self._asleep_seconds = 0.0

    def seconds_until_sample(self) -> float:
        """Return how long it is until `sample` is due."""
        return max(0.0, self._sampled_at + _SAMPLE_SECONDS - time.monotonic())

    def sample(self) -> str | None:
        """Measure the program, and return the name of a limit that it is over."""
        tasks = _list_tasks()
        # A process's threads share its memory, but one that has exited shows none.
        statuses = [[_read(f"/proc/{pid}/task/{tid}/status") for tid in tids] for pid, tids in tasks.items()]
        now = time.monotonic()
        # Waiting for a core (R) or for the disk (D) is the machine's doing, and is not charged.
        if not any(_find_field(status, b"State") in (b"R", b"D") for threads in statuses for status in threads):
            self._asleep_seconds += min(now - self._sampled_at, 5 * _SAMPLE_SECONDS)
        self._sampled_at = now

        file_bytes = _measure_file_bytes() - self._input_bytes
        memory_bytes = sum(max(map(_count_memory_bytes, threads), default=0) for threads in statuses)
        memory_bytes += _BYTES_PER_SOCKET * _count_sockets()
        seconds = self._measure_cpu_seconds(list(tasks)) + self._asleep_seconds
        if file_bytes > self._settings.file_bytes:
            return "files"
        if memory_bytes + file_bytes > self._settings.memory_bytes:
            return "memory"
        if seconds > self._settings.seconds or now - self._started_at > self._settings.wall_seconds:
            return "time"
        return None

    def _measure_cpu_seconds(self, pids: list[str]) -> float:
        """Return the larger of two lower bounds. The kernel's sums miss a child that its parent never waits for."""
        ticks_with_children = 0
        for pid in ("1", *pids):
            if fields := _read(f"/proc/{pid}/stat").rpartition(b")")[2].split():
                user, system, children_user, children_system = map(int, fields[11:15])
                self._ticks_by_process[pid] = 0 if pid == "1" else user + system
                ticks_with_children += self._ticks_by_process[pid] + children_user + children_system
        return max(ticks_with_children, sum(self._ticks_by_process.values())) / os.sysconf("SC_CLK_TCK")


def _read(path: str) -> bytes:
    """Read a file of /proc, or return nothing if its process has gone."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except (FileNotFoundError, ProcessLookupError):
        return b""


def _find_field(status: bytes, name: bytes) -> bytes:
    return b"".join(status.partition(b"\n%s:" % name)[2].split(maxsplit=1)[:1])


def _count_memory_bytes(status: bytes) -> int:
    return 1024 * sum(int(_find_field(status, name) or 0) for name in (b"RssAnon", b"VmSwap", b"VmPTE"))


def _count_sockets() -> int:
    """Count the sockets of this network namespace, with those that are closed but whose data is still unread."""
    return int(_read("/proc/net/sockstat").removeprefix(b"sockets: used ").partition(b"\n")[0] or 0)


def _measure_file_bytes() -> int:
    usage = os.statvfs("/tmp")
    return (usage.f_blocks - usage.f_bfree) * usage.f_frsize + (usage.f_files - usage.f_ffree) * _BYTES_PER_INODE


def _list_tasks() -> dict[str, list[str]]:
    """Return the ids of the threads of each of the program's processes."""
    tasks = {}
    for pid in os.listdir("/proc"):
        if pid.isdigit() and pid != "1":
            try:
                tasks[pid] = os.listdir(f"/proc/{pid}/task")
            except (FileNotFoundError, ProcessLookupError):
                continue
    return tasks


def _check(result: int, call: str) -> int:
    if result < 0:
        sys.exit(f"{call}: {os.strerror(ctypes.get_errno())}")
    return result


def _call_kernel(name: str, *arguments: int) -> int:
    return _check(_libc.syscall(*map(ctypes.c_long, arguments)), name)


def _answer_clone(listener: int, max_tasks: int) -> None:
    """Allow or refuse a new process or thread. RLIMIT_NPROC would not hold for root."""
    request = ctypes.create_string_buffer(_SECCOMP_NOTIF_BYTES)
    if _libc.ioctl(listener, ctypes.c_ulong(_SECCOMP_IOCTL_NOTIF_RECV), request) < 0:
        return  # The caller was interrupted.
    has_room = sum(map(len, _list_tasks().values())) < max_tasks
    error, flags = (0, _SECCOMP_USER_NOTIF_FLAG_CONTINUE) if has_room else (-errno.EAGAIN, 0)
    response = struct.pack("8sqiI", request.raw[:8], 0, error, flags)
    result = _libc.ioctl(listener, ctypes.c_ulong(_SECCOMP_IOCTL_NOTIF_SEND), response)
    if ctypes.get_errno() == errno.EINVAL:  # A kernel that cannot let a call continue.
        _check(result, "seccomp")


def _reap(program: int) -> int | None:
    """Reap the children that have ended, orphans among them. Return the program's exit status if it has one."""
    while (child := os.waitpid(-1, os.WNOHANG))[0]:
        if child[0] == program:
            return os.waitstatus_to_exitcode(child[1])
    return None


def supervise(program: int, listener: int, meter: Meter, settings: Settings) -> str:
    """Wait until the program ends or passes a limit, and return the report."""
    poller = select.poll()
    poller.register(listener, select.POLLIN)
    poller.register(_call_kernel("pidfd_open", _SYS_PIDFD_OPEN, program, 0), select.POLLIN)
    poller.register(settings.report_fd, select.POLLERR)
    while True:
        events = dict(poller.poll(1000 * meter.seconds_until_sample()))
        if settings.report_fd in events:  # The caller has cancelled the run, or died.
            os._exit(0)
        status = _reap(program)
        if (status is not None or not meter.seconds_until_sample()) and (limit := meter.sample()):
            return f"limit {limit}"
        if status is not None:
            return f"exit {status}"
        if events.get(listener, 0) & select.POLLIN:
            _answer_clone(listener, settings.processes)


def restrict_self(settings: Settings) -> int:
    """Set this process's resource limits and its seccomp filter. Return the file that gets the filter's questions."""
    for limit, value in {
        resource.RLIMIT_DATA: settings.memory_bytes,
        resource.RLIMIT_FSIZE: settings.file_bytes,
        resource.RLIMIT_NOFILE: _MAX_OPEN_FILES,
        resource.RLIMIT_SIGPENDING: _MAX_PENDING_SIGNALS,
        resource.RLIMIT_CORE: 0,
    }.items():
        inherited = resource.getrlimit(limit)[1]
        lowest = value if inherited == resource.RLIM_INFINITY else min(value, inherited)
        resource.setrlimit(limit, (lowest, lowest))
    instructions = ctypes.create_string_buffer(settings.seccomp_filter)
    header = ctypes.create_string_buffer(
        struct.pack("HP", len(settings.seccomp_filter) // 8, ctypes.addressof(instructions))
    )
    mode = (_SECCOMP_SET_MODE_FILTER, _SECCOMP_FILTER_FLAG_NEW_LISTENER)
    return _call_kernel("seccomp", settings.seccomp_syscall, *mode, ctypes.addressof(header))


def run_program(settings: Settings) -> None:
    """Run the program as `python main.py` would, but in this interpreter, which saves starting another."""
    _signal.signal(_signal.SIGINT, _signal.default_int_handler)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    os.environ["PYTHONPATH"] = settings.packages
    sys.path[:] = [os.path.dirname(PROGRAM_PATH), *sys.path[1:], *settings.packages.split(os.pathsep)]
    sys.argv[:] = [PROGRAM_PATH]
    site.setquit()
    module = sys.modules["__main__"] = type(sys)("__main__")
    vars(module).update(__file__=PROGRAM_PATH, __builtins__=sys.modules["builtins"])
    try:
        exec(compile(_read(PROGRAM_PATH), PROGRAM_PATH, "exec"), vars(module))
    except Exception as error:
        frames = error.__traceback__ and error.__traceback__.tb_next  # Without this function's own.
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


def main() -> None:
    """Fork the program and supervise it. Only the program's process returns from here."""
    settings = Settings(sys.argv[1:])
    _check(_libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0), "prctl")
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)  # Process 1 gets only the signals that it handles.
    with open(STDIN_PATH, "rb") as file:
        os.dup2(file.fileno(), 0)
    os.unlink(STDIN_PATH)
    meter = Meter(settings)
    receiver, sender = _socket.socketpair()
    gc.freeze()  # The program's collections would otherwise copy every page that it shares with this process.

    if (program := os.fork()) == 0:
        listener = restrict_self(settings)
        sender.sendmsg([b"ready"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", listener))])
        receiver.close()
        sender.close()
        os.close(listener)
        os.close(settings.report_fd)
        run_program(settings)
        return

    sender.close()
    _, attachments, _, _ = receiver.recvmsg(8, _socket.CMSG_SPACE(4))
    if attachments:  # Otherwise the child could not restrict itself, and has said why.
        report = supervise(program, struct.unpack("i", attachments[0][2])[0], meter, settings)
        os.write(settings.report_fd, report.encode())
    os._exit(0)


if __name__ == "__main__":
    main()
