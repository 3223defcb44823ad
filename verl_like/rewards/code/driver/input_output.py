"""The driver of tests that are inputs and outputs. It runs the answer once for each input, and reports the output.

The expected outputs stay outside the sandbox, so nothing here is secret.
"""

from __future__ import annotations

import atexit
import binascii
import os
import resource
import sys

from verl_like.rewards.code.driver.supervision import (
    FAILED,
    FINISHED,
    STARTED,
    TIMED_OUT,
    UNLOADABLE,
    Supervisor,
    create_module,
    kill_answer,
    seed_if_used,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

# verl lets an answer use these modules, and all the names in them, with no import. A later name hides an earlier one.
_IMPLICIT_MODULES = (
    *("string", "re", "datetime", "collections", "heapq", "bisect", "copy", "math", "random", "statistics"),
    *("itertools", "functools", "operator", "io", "sys", "json", "typing"),
)
_RECURSION_LIMIT = 600_000  # As in verl.
_MIN_FILE_BYTES = 1 << 20


def main() -> None:
    """Report an outcome for each input, until the report is as long as it may be."""
    supervisor = Supervisor()
    request = supervisor.read_request()
    supervisor.report(STARTED)
    try:
        program = _Program(request)
    except SyntaxError:
        supervisor.report(UNLOADABLE)
        return
    reported = 0
    for text in request["inputs"]:
        outcome, output = program.run(supervisor, text)
        supervisor.report(outcome, binascii.b2a_base64(output, newline=False).decode())
        reported += len(output)
        is_last = outcome == TIMED_OUT or (outcome == FAILED and request["stops_at_failure"])
        if is_last or reported > request["max_report_bytes"]:
            break
    os._exit(0)


class _Program:
    """An answer's code. With a `function` it is given JSON arguments for that, and its output is the JSON result."""

    def __init__(self, request: dict[str, Any]) -> None:
        self._code = compile(request["code"], "<answer>", "exec", dont_inherit=True)
        self._function, self._max_output_bytes = request["function"], request["max_output_bytes"]
        self._missing_names = request["missing_names"]
        self._implicit = _import_implicit_names() if self._missing_names else {}
        self._source = request["code"]
        if self._function:
            __import__("json")  # Once, and not in every test's process.

    def run(self, supervisor: Supervisor, text: str) -> tuple[str, bytes]:
        """Run it in a new process. Returns the outcome and the output."""
        stdin, stdout = _create_file(), _create_file()  # Not pipes: programs ask for the size of their input.
        os.pwrite(stdin, text.encode(errors="replace"), 0)
        if not (pid := supervisor.fork_answer(stdin, stdout)):
            self._execute_and_exit()
        expired = []

        def expire() -> None:
            expired.append(pid)
            kill_answer(pid)

        supervisor.start_timer(pid, expire)
        _, status = os.waitpid(pid, 0)
        supervisor.stop_timer()
        kill_answer(pid)
        output = os.pread(stdout, self._max_output_bytes + 1, 0)
        os.close(stdin)
        os.close(stdout)
        if status or len(output) > self._max_output_bytes:
            return TIMED_OUT if expired else FAILED, b""
        return FINISHED, output

    def _execute_and_exit(self) -> NoReturn:
        """Exit as Python does, since programs print from threads and from atexit, but skip its slow last stage."""
        namespace, status = create_module("solution" if self._function else "__main__"), 0

        def finish() -> None:
            for stream in (sys.stdout, stdout, sys.__stdout__):
                if stream and not getattr(stream, "closed", False):
                    stream.flush()
            namespace.clear()  # That closes the program's own files.
            os._exit(status)

        sys.stdin = open(0, encoding="utf-8", closefd=False)  # noqa: SIM115
        sys.stdout = stdout = open(1, "w", encoding="utf-8", closefd=False)  # noqa: SIM115
        atexit.register(finish)
        try:
            self._execute(namespace)
        except BaseException as error:
            status = int(not isinstance(error, SystemExit) or bool(error.code))
        sys.exit(status)

    def _execute(self, namespace: dict[str, Any]) -> None:
        limit = max(self._max_output_bytes + 1, _MIN_FILE_BYTES)
        hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
        if hard_limit == resource.RLIM_INFINITY or limit < hard_limit:
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        sys.setrecursionlimit(_RECURSION_LIMIT)
        available = {**self._implicit, "stdin": sys.stdin, "stdout": sys.stdout}
        namespace.update({name: available[name] for name in self._missing_names if name in available})
        seed_if_used("random" if self._implicit else self._source)
        if self._function:
            self._call(self._function, namespace)
        else:
            exec(self._code, namespace)

    def _call(self, name: str, namespace: dict[str, Any]) -> None:
        import json

        arguments = [_restore_int_keys(argument) for argument in json.load(sys.stdin)]
        with open(os.dup(1), "w", encoding="ascii") as result:
            os.dup2(2, 1)  # What the function prints is not its result.
            exec(self._code, namespace)
            solution = namespace.get("Solution")
            function = getattr(solution(), name) if solution and hasattr(solution, name) else namespace[name]
            result.write(json.dumps(function(*arguments), default=_to_json))


def _create_file() -> int:
    path = f"io-{os.urandom(8).hex()}"
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.unlink(path)
    return descriptor


def _import_implicit_names() -> dict[str, Any]:
    names: dict[str, Any] = {}
    for module in _IMPLICIT_MODULES:
        exec(f"from {module} import *", names)
    return {**names, **{module: sys.modules[module] for module in _IMPLICIT_MODULES}}


def _restore_int_keys(argument: Any) -> Any:
    """JSON has only text for keys, so those of a dict that all look like integers are taken to be, as in verl."""
    if isinstance(argument, dict) and all(key.lstrip("-").isdecimal() for key in argument):
        return {int(key): value for key, value in argument.items()}
    return argument


def _to_json(value: Any) -> Any:
    return list(value) if hasattr(value, "__next__") else value.tolist()
