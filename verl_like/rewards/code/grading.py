"""Running one program against a task's tests, in as many runs of the sandbox as that takes."""

import marshal
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from verl_like.rewards.code import driver
from verl_like.rewards.code.driver import wire
from verl_like.rewards.code.driver.supervision import FAILED, FINISHED, STARTED, TIMED_OUT, UNLOADABLE
from verl_like.rewards.code.truths import Tests
from verl_like.rewards.sandbox import Limits, RunResult, Sandbox, SandboxError

_MAX_TIMEOUTS = 3  # An endless loop would otherwise cost the limit of every test.
_DRIVER_SECONDS = 10.0  # For the driver's own work in a run, such as the tests' imports.
_MAX_REPORT_BYTES = 256 << 20
_DRIVER_MODULES = {
    "asserts": ("wire", "supervision", "values", "connection", "asserts"),
    "input_output": ("wire", "supervision", "input_output"),
}
_LOADER = """\
import marshal, sys
for name, source, bytecode in {modules!r}:
    module = sys.modules[name] = type(sys)(name)
    exec(marshal.loads(bytecode) if sys.version == {version!r} else source, vars(module))
module.main()
"""


@dataclass(frozen=True, kw_only=True)
class Grader:
    """Runs tests within the limits of one test and of one answer."""

    sandbox: Sandbox
    test_seconds: float
    total_seconds: float  # Of wall time. The tests that are left after it have failed.
    memory_mb: int | None
    stops_at_failure: bool

    def count_passed(self, program: str, tests: Tests) -> int:
        """Count the tests that a program passes. Raises SandboxError if the sandbox or the tests' own imports fail."""
        deadline = time.monotonic() + self.total_seconds
        num_done = num_passed = num_timeouts = 0
        while num_done < len(tests) and num_timeouts < _MAX_TIMEOUTS:
            seconds_left = deadline - time.monotonic()
            if num_done and seconds_left <= 0:
                break
            for outcome in self._run(program, tests, num_done, seconds_left):
                if outcome == UNLOADABLE or (outcome != FINISHED and self.stops_at_failure):
                    return num_passed
                num_done += 1
                num_passed += outcome == FINISHED
                num_timeouts += outcome == TIMED_OUT
        return num_passed

    def _run(self, program: str, tests: Tests, start: int, seconds_left: float) -> Iterator[str]:
        """Yield the outcome of one or more tests from `start` on. FINISHED here means that the test has passed."""
        request, expected = tests.build_request(program, start)
        request |= {
            "test_seconds": self.test_seconds,
            "total_seconds": seconds_left,
            "stops_at_failure": self.stops_at_failure,
        }
        # The driver keeps the time. The sandbox's limit is for an answer that stops or starves the driver.
        seconds = min((len(expected) + 1) * self.test_seconds + _DRIVER_SECONDS, 1.1 * seconds_left + 0.5)
        stdin = wire.dumps(request.items())
        file_mb = Limits.file_mb + (len(stdin) >> 20)  # A program gets its input as a file.
        limits = Limits(seconds=seconds, memory_mb=self.memory_mb, output_bytes=_MAX_REPORT_BYTES, file_mb=file_mb)
        result = self.sandbox.run(_build_driver(tests.driver), stdin, limits)
        # With little time left, the limit may come before the driver has started.
        lines = [] if start and result.limit == "time" and not result.stdout else _read_report(result)
        if not lines:  # The answer ended the run. After a reported test, the next gets a new sandbox to do that in.
            yield TIMED_OUT if result.limit else FAILED
        for line, wanted in zip(lines, expected, strict=False):
            outcome, _, payload = line.partition(" ")
            yield FAILED if outcome == FINISHED and not tests.is_right(payload, wanted) else outcome


def _read_report(result: RunResult) -> list[str]:
    """Return a report's whole lines after the first, which the driver writes before any code of the answer runs."""
    lines = result.stdout.split("\n")[:-1]
    if not lines or lines[0].strip() != STARTED:
        cause = f"its limit of {result.limit}" if result.limit else result.stderr.strip().rpartition("\n")[2][:300]
        raise SandboxError(f"the tests could not start in the sandbox: {cause or f'exit status {result.exit_code}'}")
    return lines[1:]


@cache
def _build_driver(name: str) -> str:
    """Bundle a driver's modules as one program. A sandbox that has our Python is spared compiling them."""
    modules = []
    for module in _DRIVER_MODULES[name]:
        source = Path(driver.__file__).with_name(f"{module}.py").read_text()
        modules.append((f"{driver.__name__}.{module}", source, marshal.dumps(compile(source, module, "exec"))))
    return _LOADER.format(modules=modules, version=sys.version)
