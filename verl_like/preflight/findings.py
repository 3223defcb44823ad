"""The results of doctor's checks, printed and written as they come."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from verl_like.errors import UserError, WorkerError, describe_error
from verl_like.output import replace_if_starts_with, write_text
from verl_like.tracking.console import print_message

Status = Literal["passed", "failed", "skipped"]


class Failure(Exception):
    """A check's fault, whose message also has the remedy."""


@dataclass(frozen=True)
class Finding:
    name: str
    status: Status
    detail: str


class Findings:
    """With an `output`, that file is always whole, and has the checks so far."""

    def __init__(self, output: Path | None) -> None:
        self.checks: list[Finding] = []
        self._output = output
        self._write()

    @property
    def failures(self) -> list[Finding]:
        return [check for check in self.checks if check.status == "failed"]

    def add(self, name: str, status: Status, detail: str) -> None:
        self.checks.append(finding := Finding(name, status, detail))
        print_message(f"{status.upper() if status == 'failed' else status:8}{name}: {detail}", **asdict(finding))
        self._write()

    def run(self, name: str, check: Callable[[], str], remedy: str) -> bool:
        """Whether it passed. `check` returns what it found, and `remedy` is for an error that does not bring one."""
        try:
            status: Status = "passed"
            detail = check()
        except (Failure, UserError) as error:
            status, detail = "failed", str(error)
        except Exception as error:  # Whatever a broken machine raises, the other checks go on.
            is_explained = isinstance(error, WorkerError) and not error.frames
            status, detail = (
                "failed",
                f"{(str(error) if is_explained else describe_error(error)).strip().rstrip('.')}. {remedy}",
            )
        self.add(name, status, detail)
        return status == "passed"

    def _write(self) -> None:
        if not self._output:
            return
        try:
            text = json.dumps({"checks": list(map(asdict, self.checks))}, indent=1) + "\n"
            write_text(self._output, text, replace_if_starts_with('{\n "checks": ['), "doctor.output")
        except OSError as error:
            raise UserError(f"doctor.output={self._output} cannot be written: {error.strerror}.") from None
