"""The driver of tests that are Python code. It runs them itself, and calls the answer through a proxy."""

from __future__ import annotations

import os

from verl_like.rewards.code.driver.connection import ANSWER_OPERATIONS, CALLBACK_OPERATIONS, Connection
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
    from typing import Any


def main() -> None:
    """Run a request's steps in order. A test that passes is reported with its token, which nobody else knows."""
    supervisor = Supervisor()
    pid, connection = _start_answer(supervisor)  # Before the tests are read, so that its memory never holds them.
    request = supervisor.read_request()

    def stop(outcome: str) -> None:
        supervisor.report(outcome)
        kill_answer(pid)
        os._exit(0)

    task: dict[str, Any] = {"__name__": "__main__"}
    for source in (request["preamble"], request["imports"]):
        exec(compile(source, "<task>", "exec", dont_inherit=True), task)
    connection.shared_classes = _find_classes(task, request["classes"])
    supervisor.report(STARTED)

    names = [name for name in request["names"] if name not in task or name == request["entry_point"]]
    names = names or request["names"]  # An `import *` of the task's brought in the name of the function under test.
    supervisor.start_timer(pid, lambda: stop(UNLOADABLE))
    try:
        found = connection.request("load", request["preamble"], request["code"], request["classes"], names)
        task.update({name: found[name] for name in names})
    except BaseException:
        stop(UNLOADABLE)

    namespace = dict(task)  # A variable of the tests must not hide a name from the prompt's helpers.
    seed_if_used("".join(source for source, _ in request["steps"]))
    for source, token in request["steps"]:
        supervisor.start_timer(pid, (lambda: stop(TIMED_OUT)) if token else (lambda: stop(UNLOADABLE)))
        has_passed = _run_step(source, namespace) and not connection.is_lost
        supervisor.stop_timer()
        if not has_passed and (not token or connection.is_lost or request["stops_at_failure"]):
            stop(FAILED if token else UNLOADABLE)
        if token:
            supervisor.report(*((FINISHED, token) if has_passed else (FAILED,)))
    kill_answer(pid)
    os._exit(0)


def _run_step(source: str, namespace: dict[str, Any]) -> bool:
    try:
        exec(compile(source, "<tests>", "exec", dont_inherit=True, optimize=0), namespace)
    except BaseException:
        return False
    return True


def _start_answer(supervisor: Supervisor) -> tuple[int, Connection]:
    """Fork the process that will load the answer. It serves requests until the driver ends."""
    (request_reader, request_writer), (reply_reader, reply_writer) = os.pipe(), os.pipe()
    if pid := supervisor.fork_answer(stdin=request_reader, stdout=reply_writer):
        os.close(request_reader)
        os.close(reply_writer)
        return pid, Connection(os.fdopen(reply_reader, "rb"), os.fdopen(request_writer, "wb"), CALLBACK_OPERATIONS)

    def load(preamble: str, code: str, classes: list[str], names: list[str]) -> dict[str, Any]:
        namespace = create_module("solution")  # Not "__main__", so that a main block does not run.
        seed_if_used(preamble + code)
        for source in (preamble, code):
            exec(compile(source, "<answer>", "exec", dont_inherit=True), namespace)
        connection.shared_classes = _find_classes(namespace, classes)
        return {name: namespace[name] for name in names}

    try:
        reader, writer = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        for standard in (0, 1):
            os.dup2(2, standard)  # The answer reads and prints to /dev/null.
        connection = Connection(reader, writer, {**ANSWER_OPERATIONS, "load": load})
        connection.serve()
    finally:
        os._exit(0)


def _find_classes(namespace: dict[str, Any], names: list[str]) -> dict[str, type]:
    return {name: namespace[name] for name in names if isinstance(namespace.get(name), type)}
