"""The local sandbox: what a program sees, what it may use, and how its end is reported. Every program is bounded."""

import asyncio
import errno
import json
import multiprocessing
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from textwrap import dedent

import psutil
import pytest

from tests.support.sandbox import needs_sandbox
from verl_like.rewards.sandbox import Limits, RunResult, SandboxError, bubblewrap, open_sandbox, seccomp
from verl_like.rpc.memfd import HAS_MEMFD

pytestmark = [needs_sandbox, pytest.mark.cluster]

ROOT = Path(__file__).parents[2]
# Programs use it to print the errno with which each of several actions fails, or 0.
TRY = """
import ctypes, json, os, sys
def attempt(*actions):
    errors = []
    for action in actions:
        try:
            action()
            errors.append(0)
        except OSError as error:
            errors.append(error.errno)
    print(json.dumps(errors))
def libc(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) < 0:
        raise OSError(ctypes.get_errno(), name)
"""
COUNT_FORKS = """
import os, time
count = 0
for _ in range(500):
    try:
        if os.fork() == 0:
            time.sleep(30)
            os._exit(0)
        count += 1
    except BlockingIOError:
        pass
print(count)
"""


@pytest.fixture(scope="module")
def sandbox():
    with closing(open_sandbox()) as sandbox:
        yield sandbox


@pytest.fixture
def run(sandbox):
    return lambda code, stdin="", **limits: sandbox.run(dedent(code), stdin, Limits(**limits))


@pytest.fixture
def attempt(run):
    def list_errors(*actions, setup=""):
        result = run(f"{TRY}{setup}\nattempt({', '.join(f'lambda: {action}' for action in actions)})")
        assert result.succeeded, result
        return json.loads(result.stdout)

    return list_errors


class Sleeper:
    """A program that leaves a detached process behind, which this machine's process list shows by a unique name."""

    def __init__(self):
        self.name = uuid.uuid4().hex
        self.start = (
            "import subprocess, time\n"
            f"subprocess.Popen([{self.name!r}, '60'], executable='sleep', start_new_session=True)\n"
        )
        self.forever = f"{self.start}time.sleep(60)"

    def find(self):
        return [each for each in psutil.process_iter(["cmdline"]) if (each.info["cmdline"] or [""])[0] == self.name]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return value


def run_in_process(python, code, cwd, **options):
    """Run `code` in a sandbox that another interpreter opens, and return what it prints."""
    host = "import sys; from verl_like.rewards.sandbox import *; print(open_sandbox().run(sys.argv[1]).stdout)"
    environment = {"PATH": os.environ["PATH"], "HOME": str(cwd)}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(Path(psutil.__file__).parents[1])])
    return subprocess.check_output([python, "-c", host, code], cwd=cwd, env=environment, text=True, **options).strip()


def test_a_program_runs_as_it_would_from_a_file(run):
    code = """
        import atexit, os, sys, threading
        atexit.register(print, "last")
        threading.Timer(0.05, print, ["thread"]).start()
        print(__name__, os.fstat(0).st_size, input(), open("/dev/stdin").read().split(), file=sys.stderr)
        exit(3)
    """
    assert run(code, "é\nb\n") == RunResult("thread\nlast\n", "__main__ 5 é ['é', 'b']\n", 3)


def test_an_error_shows_only_the_programs_frames_and_bad_text_is_no_fault(run):
    result = run("import sys\nsys.stdout.buffer.write(b'\\xff')  # \ud800\n1 / 0", "\ud800")
    assert (result.stdout, result.exit_code) == ("\ufffd", 1)
    assert re.findall(r'File "(.*)", line (\d)', result.stderr) == [("/tmp/main.py", "3")]
    assert run("\0").exit_code == 1


def test_numpy_and_the_standard_library_work(run):
    code = """
        import asyncio, hashlib, multiprocessing, numpy, shutil, sqlite3, subprocess, sys
        def square(x):
            return x * x
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(numpy.dot(pool.map(square, [1, 2]), [1, 1]), asyncio.run(asyncio.to_thread(square, 3)))
        shutil.copy("main.py", "copy.py")
        print(subprocess.run([sys.executable, "-S", "-c", "import decimal"]).returncode)
    """
    assert run(code) == RunResult("5 9\n0\n", "", 0)


def test_runs_are_repeatable_and_share_nothing(run):
    code = "import os; print(hash('a'), os.path.exists('left')); open('left', 'w')"
    first, second = run(code), run(code)
    assert first == second and first.stdout.endswith("False\n")


def test_a_fork_of_the_caller_can_go_on_using_it(run):
    assert run("pass").succeeded
    worker = multiprocessing.get_context("fork").Process(target=lambda: os._exit(run("exit(7)").exit_code))
    worker.start()
    worker.join(60)
    worker.kill()
    assert worker.exitcode == 7


def test_a_server_on_loopback_cannot_be_reached(attempt):
    name = f"\0{uuid.uuid4().hex}"
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as abstract:
        abstract.bind(name)
        abstract.listen()
        socket.create_connection(tcp.getsockname()).close()
        errors = attempt(
            f"socket.create_connection({tcp.getsockname()})",
            f"socket.socket(socket.AF_UNIX).connect({name!r})",
            setup="import socket",
        )
    assert errors == [errno.EPERM, errno.ECONNREFUSED]


def test_the_users_files_and_environment_are_not_there(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "hunter2")
    (tmp_path / "tests.json").write_text("[]")
    paths = [tmp_path / "tests.json", ROOT / "pyproject.toml", ROOT / "verl_like", Path("/etc/passwd"), Path("/sys")]
    code = f"""
        import glob, importlib.util, os
        print([os.path.exists(path) for path in {list(map(str, paths))}], importlib.util.find_spec("verl_like"))
        print("hunter2" in str(os.environ), glob.glob("/proc/[0-9]*"), os.listdir("/proc/self/fd"))
    """
    with closing(open_sandbox()) as sandbox:
        lines = sandbox.run(dedent(code)).stdout.splitlines()
    assert lines == [f"{[False] * 5} None", "False ['/proc/1', '/proc/2'] ['0', '1', '2', '3']"]


def test_a_project_around_or_inside_its_packages_is_hidden(tmp_path):
    """The environment is the project's own folder and the home, and the working directory is among the packages."""
    subprocess.run([sys.executable, "-m", "venv", "--copies", "--without-pip", tmp_path], check=True)
    [packages] = tmp_path.glob("lib/python*/site-packages")
    files = [packages / "installed.py", tmp_path / "secret", tmp_path / "src/editable.py", packages / "project/secret"]
    for file in files:
        file.parent.mkdir(exist_ok=True)
        file.touch()
    (packages / "editable.pth").write_text(str(tmp_path / "src"))
    code = f"import installed, os; print([os.path.exists(path) for path in {list(map(str, files))}])"
    assert run_in_process(tmp_path / "bin/python", code, packages / "project") == "[True, False, False, False]"


def test_only_tmp_can_be_written(attempt):
    directories = ["/tmp", "/dev/shm", "/", "/dev", "/usr/lib", sysconfig.get_path("purelib")]
    actions = [f"os.close(os.open({str(Path(path).resolve())!r}, os.O_TMPFILE | os.O_WRONLY))" for path in directories]
    assert attempt(*actions, "open('/proc/self/comm', 'w')") == [0, 0] + [errno.EROFS] * 5


def test_chmod_changes_nothing_since_root_owns_the_machines_devices(run):
    code = "import os; before = os.stat('main.py'); os.chmod('main.py', 0); print(os.stat('main.py') == before)"
    assert run(code).stdout == "True\n"


def test_time_is_cpu_time_over_all_processes_plus_sleep(run):
    spin = "import time\nwhile time.process_time() < {}: pass"
    assert run(f"print('so far', flush=True)\n{spin.format(20)}", seconds=0.3) == RunResult(
        "so far\n", "", None, "time"
    )
    assert run("import time; time.sleep(5)", seconds=0.3).limit == "time"
    assert run("import os, signal; os.kill(os.getpid(), signal.SIGSTOP)", seconds=0.3).limit == "time"
    children = """
        import os, signal, time
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        for _ in range(10):
            if os.fork() == 0:
                while time.process_time() < 0.15: pass
                os._exit(0)
            try:
                os.wait()
            except ChildProcessError:
                pass
    """
    assert run(children, seconds=0.4).limit == "time"


def test_waiting_for_a_core_or_a_slot_is_not_the_programs_time():
    """Four programs share one core, and a fifth waits. Each needs 0.4 of its 0.8 seconds, and takes about 1.6."""
    code, cores = "import time\nwhile time.process_time() < 0.4: pass", os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        sandboxes = [open_sandbox() for _ in range(4)]
        with ThreadPoolExecutor(5) as threads:
            results = list(threads.map(lambda each: each.run(code, limits=Limits(0.8)), [*sandboxes, sandboxes[0]]))
    finally:
        os.sched_setaffinity(0, cores)
    for sandbox in sandboxes:
        sandbox.close()
    assert [sandbox.max_concurrent for sandbox in sandboxes] == [1] * 4
    assert all(result.succeeded for result in results)


def test_memory_is_limited_in_one_process_and_over_all_of_them_and_their_files(run):
    assert run("bytearray(2**31)").stderr.endswith("MemoryError\n")
    hold = "data = b'x' * (40 << 20); time.sleep(1)"
    assert run(f"import time; {hold}", memory_mb=64).succeeded
    assert run(f"import os, time; os.fork(); {hold}", memory_mb=64).limit == "memory"
    in_a_file = "os.posix_fallocate(os.open('/dev/shm/a', os.O_CREAT | os.O_RDWR), 0, 40 << 20)"
    assert run(f"import os, time; {in_a_file}; {hold}", memory_mb=64).limit == "memory"
    in_sockets = """
        import socket, time
        readers = []
        for _ in range(200):
            reader, writer = socket.socketpair()
            with writer:
                writer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**30)
                assert writer.send(bytes(2**20), socket.MSG_DONTWAIT) < 2**19
            readers.append(reader)
        time.sleep(1)
    """
    assert run(in_sockets, memory_mb=32).limit == "memory"


def test_memory_that_no_process_would_be_charged_for_is_refused(attempt):
    actions = ["libc('memfd_create', b'a', 0)", "libc('shmget', 0, 4096, 0o1600)", "libc('msgget', 0, 0o1600)"]
    actions += ["mmap.mmap(-1, 4096)", "mmap.mmap(os.open('/dev/zero', os.O_RDWR), 4096)"]
    actions += ["libc('unshare', 0x10000000)", "mmap.mmap(-1, 4096, mmap.MAP_PRIVATE)"]
    assert attempt(*actions, setup="import mmap") == [*[errno.EPERM] * 4, errno.ENODEV, errno.EPERM, 0]


def test_processes_and_threads_are_limited_while_they_live(run):
    assert run(COUNT_FORKS, processes=8).stdout == "7\n"
    threads = """
        import threading, time
        for _ in range(20):
            thread = threading.Thread()
            thread.start()
            thread.join()
        time.sleep(0.2)
        try:
            for _ in range(500):
                threading.Thread(target=time.sleep, args=[30], daemon=True).start()
        except RuntimeError:
            print(threading.active_count())
    """
    assert run(threads, processes=16).stdout == "16\n"


@pytest.mark.parametrize("can_size_tmpfs", [True, False])
def test_files_are_limited_by_size_and_by_number_and_stdin_is_not_charged(run, monkeypatch, can_size_tmpfs):
    if not can_size_tmpfs:
        monkeypatch.setattr(bubblewrap, "_can_size_tmpfs", lambda _: False)
    assert run("open('a', 'wb').write(bytes(20 << 20))", file_mb=2).limit == "files"
    assert run("for n in range(20): open(str(n), 'wb').write(bytes(1 << 20))", file_mb=2).limit == "files"
    assert run("for n in range(2000): open(str(n), 'w')", file_mb=2).limit == "files"
    assert run("print(len(input())); open('a', 'wb').write(bytes(1 << 20))", "x" * 9_000_000, file_mb=2).succeeded


def test_output_is_cut_at_its_limit(run):
    assert run("print('x' * 99)", output_bytes=100).succeeded
    assert run("for _ in range(10**6): print('x' * 99, end='')", output_bytes=100) == RunResult(
        "x" * 100, "", None, "output"
    )


def test_a_program_cannot_reach_its_supervisor_or_fake_a_fault(run, attempt):
    actions = ["open('/proc/1/mem')", "open('/proc/1/fd/1')", "resource.prlimit(1, resource.RLIMIT_NOFILE, (0, 0))"]
    actions += ["os.setpriority(os.PRIO_PROCESS, 1, 19)", "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"]
    errors = attempt(*actions, setup="import resource")
    assert [bool(error) for error in errors] == [True] * 4 + [False]
    code = """
        import os, signal, sys
        assert os.getppid() == 1 and sorted(p for p in os.listdir("/proc") if p.isdigit()) == ["1", "2"]
        for number in signal.valid_signals():
            os.kill(1, number)
        print("bwrap: No permissions to create new namespace", file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    result = run(code)
    assert (result.exit_code, result.limit) == (-signal.SIGKILL, None)


def test_a_forked_child_cannot_read_its_parents_input_or_memory(run):
    code = f"""{TRY}
parent = os.getpid()
if os.fork() == 0:
    os.close(0)
    paths = [f"/proc/{{parent}}/fd/0", f"/proc/{{parent}}/mem", "/proc/1/fd/0", "stdin"]
    attempt(*(lambda path=path: open(path) for path in paths))
else:
    os.wait()
"""
    assert json.loads(run(code, "the tests").stdout) == [errno.EACCES] * 3 + [errno.ENOENT]


def test_a_sandbox_that_is_killed_is_a_fault(sandbox):
    sleeper = Sleeper()
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(sandbox.run, sleeper.forever, limits=Limits(60))
        wait_until(sleeper.find)[0].parent().parent().kill()
        with pytest.raises(SandboxError, match="killed"):
            running.result()


def test_nothing_outlives_a_run_or_its_cancellation(sandbox):
    sleeper = Sleeper()
    assert sandbox.run(sleeper.start).succeeded and not sleeper.find()

    async def cancel():
        task = asyncio.create_task(sandbox.run_async(sleeper.forever, limits=Limits(60)))
        await asyncio.to_thread(wait_until, sleeper.find)
        task.cancel()

    asyncio.run(cancel())
    wait_until(lambda: not sleeper.find())


def test_nothing_outlives_a_parent_that_is_killed():
    sleeper = Sleeper()
    host = "import sys; from verl_like.rewards.sandbox import *; open_sandbox().run(sys.argv[1], limits=Limits(60))"
    with subprocess.Popen([sys.executable, "-c", host, sleeper.forever]) as parent:
        try:
            wait_until(sleeper.find)
        finally:
            parent.kill()
    wait_until(lambda: not sleeper.find())


@pytest.mark.skipif(os.getuid() != 0, reason="the other tests already run as an ordinary user")
def test_it_works_for_an_ordinary_user():
    user = {"user": 65534, "group": 65534, "extra_groups": []}
    for python in (sys.executable, shutil.which(f"python3.{sys.version_info.minor}", path=os.defpath)):
        with suppress(PermissionError, TypeError):
            check = f"import os; os.listdir({str(ROOT)!r}); os.execlp('bwrap', 'bwrap', '--bind', '/', '/', 'true')"
            if subprocess.run([python, "-c", check], check=False, **user).returncode == 0:
                assert run_in_process(python, f"import numpy{COUNT_FORKS}", "/", **user) == "63"
                return
    pytest.skip("an ordinary user cannot run this Python, read the checkout, or use bwrap")


@pytest.mark.parametrize(
    ("machine", "header"), [("x86_64", "x86_64-linux-gnu/asm/unistd_64.h"), ("aarch64", "asm-generic/unistd.h")]
)
def test_the_system_call_numbers_are_the_kernels(machine, header):
    if not (path := Path("/usr/include", header)).exists():
        pytest.skip(f"{path} is not installed")
    numbers = {name: int(n) for name, n in re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", path.read_text())}
    ours = {name: seccomp.get_syscall_number(name, machine) for name in seccomp.SYSCALLS}
    assert ours == {name: numbers.get(name) for name in ours}


@pytest.mark.skipif(not HAS_MEMFD, reason="This system cannot make a file in memory.")
def test_a_run_needs_no_disk(run, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert run("print(input().upper())", "word").stdout == "WORD\n"
