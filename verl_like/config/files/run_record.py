"""The format of a run's record.json: the software, data, models and code with which each of its steps was trained."""

import json
import logging
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

logger = logging.getLogger(__name__)

RECORD_FILE = "record.json"
CODE_DIR = "code"


class CodeRecord(BaseModel):
    """The user's own files, as one command read them."""

    copies: str = Field(default="", pattern=rf"^({CODE_DIR}/\d+)?$")  # The folder that holds them.
    originals: str = ""  # The folder that they were copied from. All paths below are relative to these two.
    sha256: dict[str, str] = Field(default_factory=dict)  # Of each copy.
    names: dict[str, str] = Field(default_factory=dict)  # The file that each value of a config or tool config names.
    import_roots: list[str] = Field(default_factory=list)
    script: str | None = None  # The program that passed `objects`.
    objects: dict[str, str] = Field(default_factory=dict)  # The dataflow and the reward, if the config names neither.


class Period(BaseModel):
    """What a run's steps were trained with, from `first_step` until the next period."""

    first_step: int
    verl_like: str
    python: str
    platform: str
    data: dict[str, list[dict[str, Any]]]  # By config key.
    models: dict[str, dict[str, Any]]  # By config key.
    code: CodeRecord
    packages: dict[str, str]
    engine_packages: dict[str, str] | None = None  # Of `rollout.python`.


def read_periods(run: Path) -> list[Period]:
    """Read a run's record. It is empty for a run from before there was one, and for a damaged file."""
    try:
        return [Period.model_validate(entry) for entry in json.loads((run / RECORD_FILE).read_bytes())["periods"]]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        logger.warning("%s is damaged, so it is not used.", run / RECORD_FILE)
        return []


def serialize_periods(periods: list[Period]) -> bytes:
    """Return the content of record.json."""
    record = {"format_version": 1, "periods": [period.model_dump(exclude_none=True) for period in periods]}
    return json.dumps(record, indent=1).encode() + b"\n"
