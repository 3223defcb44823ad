"""Running the scripts of examples/data_preprocess."""

import io
import runpy
import subprocess
import sys
from contextlib import redirect_stderr

import pytest

from tests.support.runs import ROOT

SCRIPTS = ROOT / "examples/data_preprocess"


def run_script(script, source, output, *options):
    """Run a script as `__main__` in this process, which has already imported pandas."""
    command = [str(SCRIPTS / f"{script}.py"), "--source", str(source), "--output", str(output), *options]
    status = 0
    with pytest.MonkeyPatch.context() as patch, redirect_stderr(io.StringIO()) as stderr:
        patch.setattr(sys, "argv", command)
        try:
            runpy.run_path(command[0], run_name="__main__")
        except SystemExit as error:
            status = error.code or 0
    return subprocess.CompletedProcess(command, status, stderr=stderr.getvalue())
