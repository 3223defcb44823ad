"""The results of doctor's checks, which are printed and written as they come."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from verl_like.errors import UserError, WorkerError, describe_error
from verl_like.output import replace_if_starts_with, write_text
from verl_like.tracking.console import print_message

Status = Literal["passed", "failed", "skipped"]


class CheckFailed(Exception):
    """A check found a problem. The message has both the cause and the remedy."""


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check. The field names are those in `doctor.output`."""

    name: str
    status: Status
    detail: str


class DoctorReport:
    """Runs checks and collects their results. The `output` file, if any, is always valid JSON of the results so far."""

    def __init__(self, output: Path | None) -> None:
        self._results: list[CheckResult] = []
        self._output = output
        self._write()

    @property
    def failures(self) -> list[CheckResult]:
        """The checks that have failed, in the order in which they ran."""
        return [result for result in self._results if result.status == "failed"]

    def add(self, name: str, status: Status, detail: str) -> None:
        """Record, print and write one result."""
        result = CheckResult(name, status, detail)
        self._results.append(result)
        label = status.upper() if status == "failed" else status
        print_message(f"{label:8}{name}: {detail}", **asdict(result))
        self._write()

    def run(self, name: str, check: Callable[[], str], remedy: str) -> bool:
        """Run a check, record its result, and return whether it passed.

        `check` returns a description of what it found, or raises. `remedy` is added to an error that has none.
        """
        status: Status = "failed"
        try:
            detail = check()
            status = "passed"
        except (CheckFailed, UserError) as error:
            detail = str(error)
        except Exception as error:  # Whatever a broken machine raises, the other checks go on.
            is_explained = isinstance(error, WorkerError) and not error.frames
            cause = str(error) if is_explained else describe_error(error)
            detail = f"{cause.strip().rstrip('.')}. {remedy}"
        self.add(name, status, detail)
        return status == "passed"

    def _write(self) -> None:
        if not self._output:
            return
        try:
            text = json.dumps({"checks": list(map(asdict, self._results))}, indent=1) + "\n"
            write_text(self._output, text, replace_if_starts_with('{\n "checks": ['), "doctor.output")
        except OSError as error:
            raise UserError(f"doctor.output={self._output} cannot be written: {error.strerror}.") from None
