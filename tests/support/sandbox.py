"""A mark for tests that need the local sandbox, and a stand-in for SandboxFusion."""

import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.servers import json_server


def _find_why_bwrap_cannot_run():
    """Ask bwrap itself, so that a fault in our own sandbox fails the tests, and does not skip them."""
    command = ["bwrap", "--unshare-all", "--unshare-user", "--ro-bind", "/", "/", "--proc", "/proc", "true"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=False).stderr.strip()
    except FileNotFoundError:
        return "bwrap is not installed"


WHY_NO_SANDBOX = _find_why_bwrap_cannot_run()
needs_sandbox = pytest.mark.skipif(bool(WHY_NO_SANDBOX), reason=f"the local sandbox cannot run here: {WHY_NO_SANDBOX}")


def serve_sandbox_fusion():
    """Serve `/run_code` on loopback as SandboxFusion does with `isolation: none`. Programs run with NO isolation.

    As there, the limit is on wall time, a memory limit is also the stack's, and output is read only after the exit.
    """
    return json_server(_respond)


def _respond(request):
    body = request.body
    if request.path != "/run_code":
        return 404, {}, {"detail": "Not Found"}
    if not isinstance(body.get("code"), str) or body.get("language") != "python":
        return 422, {}, {"detail": [{"type": "missing", "loc": ["body"]}]}
    response = {"message": "", "compile_result": None, "run_result": None, "executor_pod_name": None, "files": {}}
    try:
        result = _run(body["code"], body.get("stdin"), body.get("run_timeout", 10), body.get("memory_limit_MB", -1))
    except Exception as error:
        return 200, {}, response | {"status": "SandboxError", "message": f"exception on running code: {error}"}
    return 200, {}, response | {"status": "Success" if result["return_code"] == 0 else "Failed", "run_result": result}


def _run(code, stdin, seconds, memory_mb):
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile() as stdin_file:
        Path(directory, "main.py").write_text(code)
        stdin_file.write((stdin or "").encode())
        stdin_file.seek(0)
        started_at = time.monotonic()
        with (
            subprocess.Popen(["cat"], stdin=stdin_file, stdout=subprocess.PIPE) as feeder,
            subprocess.Popen(
                [sys.executable, "main.py"],
                stdin=feeder.stdout,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=directory,
                start_new_session=True,
                preexec_fn=(lambda: _limit_memory(memory_mb << 20)) if memory_mb > 0 else None,
                pipesize=2**17,  # What the service's asyncio streams take before the program blocks.
            ) as process,
        ):
            try:
                result = {"status": "Finished", "return_code": process.wait(seconds)}
            except subprocess.TimeoutExpired:
                result = {"status": "TimeLimitExceeded", "return_code": None}
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            output = {"stdout": _read_ready(process.stdout), "stderr": _read_ready(process.stderr)}
        return result | output | {"execution_time": time.monotonic() - started_at}


def _limit_memory(size):
    for limit in (resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_STACK):
        resource.setrlimit(limit, (size, resource.getrlimit(limit)[1]))


def _read_ready(pipe):
    os.set_blocking(pipe.fileno(), False)
    try:
        return (pipe.read() or b"").decode()
    except UnicodeDecodeError as error:
        return f"[DecodeError] {error}"
