"""The records of `reasoning_gym:NAME`, in verl's schema. A process of its own generates their entries."""

import importlib.util
import json
import logging
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from verl_like.config.sections.data import REASONING_GYM_PREFIX, DataConfig, is_supervised
from verl_like.data.location import RowLocation
from verl_like.data.reasoning_gym.entry import ENTRY_KEY, SOURCE_PREFIX, Entry
from verl_like.data.reasoning_gym.request import Request, Use, build_request
from verl_like.errors import ConfigError, DataError, UserError, did_you_mean

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 30
_EXAMPLE_KEYS = ("possible_answer", "example_answer", "example_correct_answer")  # Of tasks with many right answers.

# The last call's entries, by request. `fit` and a restart read the same data again.
_latest: dict[str, list[Entry]] = {}


@dataclass(frozen=True)
class GeneratedRecords:
    """One split of one task. Each iteration builds its records again, with their locations."""

    request: Request
    entries: list[Entry]
    system_prompt: str | None
    has_completion: bool

    def __iter__(self) -> Iterator[tuple[RowLocation, dict[str, Any]]]:
        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        for index, entry in enumerate(self.entries):
            answer = _find_right_answer(entry)
            record = {
                "data_source": SOURCE_PREFIX + self.request.name,
                "prompt": [*system, {"role": "user", "content": entry["question"]}],
                "reward_model": {"ground_truth": answer},
                "extra_info": {"split": self.request.use, "index": index, ENTRY_KEY: entry},
            }
            if self.has_completion:
                if not answer:
                    raise DataError(f"{self.request.label} has no right answer to train on. Use it for RL only.")
                record["completion"] = [{"role": "assistant", "content": f"<answer>{answer}</answer>"}]
            yield RowLocation(self.request.label, index), record


def generate_records(sources: Sequence[tuple[str, Use]], config: DataConfig) -> list[GeneratedRecords]:
    """Generate each `reasoning_gym:NAME` for its use."""
    if not importlib.util.find_spec("reasoning_gym"):
        raise ConfigError(f"{sources[0][0]} needs the reasoning-gym extra: pip install '.[reasoning-gym]'")
    settings = config.reasoning_gym
    system_prompt = _resolve_system_prompt(settings.system_prompt)
    requests = [build_request(source, use, settings) for source, use in sources]
    entries = {key: _latest[key] for key in map(repr, requests) if key in _latest}
    if missing := {repr(request): request for request in requests if repr(request) not in entries}:
        # A task that has settings and is not in use is checked too, since its name may be a typo.
        configured = [build_request(REASONING_GYM_PREFIX + name, "train", settings) for name in settings.tasks]
        entries |= zip(missing, _run_generators(configured, list(missing.values())), strict=True)
    _latest.clear()
    _latest.update(entries)
    for request in missing.values():
        _report(request, len(entries[repr(request)]))
    return [GeneratedRecords(each, entries[repr(each)], system_prompt, is_supervised(config)) for each in requests]


def _run_generators(to_check: list[Request], to_generate: list[Request]) -> list[list[Entry]]:
    # With one hash seed, a set has the same order in every run.
    environment = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        [sys.executable, "-m", f"{__package__}.process", str(os.getpid())],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | environment,
        start_new_session=True,  # Ctrl-C is this process's to handle.
    ) as process:
        try:
            output = _wait_for_output(process, pickle.dumps((to_check, to_generate)))
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    if process.returncode:
        labels = ", ".join(dict.fromkeys(request.label for request in to_generate))
        raise DataError(
            f"The process that generates {labels} ended with status {process.returncode}. If it printed no error "
            "above, it may have run out of memory: lower data.reasoning_gym.size."
        )
    if isinstance(result := pickle.loads(output), UserError):
        raise result
    return result


def _wait_for_output(process: subprocess.Popen[bytes], job: bytes | None) -> bytes:
    while True:
        try:
            return process.communicate(job, timeout=_PROGRESS_SECONDS)[0]
        except subprocess.TimeoutExpired:
            job = None
            logger.info("reasoning-gym is still generating. A lower data.reasoning_gym.size or val_size is faster.")


def _report(request: Request, num_rows: int) -> None:
    what = "training rows" if request.use == "train" else "held-out questions"
    if num_rows < request.size:
        logger.warning("%s gives only %d of the %d %s that were asked for", request.label, num_rows, request.size, what)
    else:
        logger.info("Generated %d %s of %s", num_rows, what, request.label)


def _resolve_system_prompt(value: str | None) -> str | None:
    """Return the system prompt of reasoning-gym's that `value` names, or else `value` as the prompt's own text."""
    if not value or len(value.split()) > 1:
        return value
    from reasoning_gym.utils import SYSTEM_PROMPTS

    if value not in SYSTEM_PROMPTS:
        raise ConfigError(
            f"data.reasoning_gym.system_prompt={value} is not one of {', '.join(SYSTEM_PROMPTS)}, null, or a sentence."
            f"{did_you_mean(value, SYSTEM_PROMPTS)}"
        )
    return SYSTEM_PROMPTS[value]


def _find_right_answer(entry: Entry) -> str:
    """Return the entry's answer, or else the example of one that it has, or else no text."""
    answers = (entry["answer"], *map(entry["metadata"].get, _EXAMPLE_KEYS))
    answer = next((each for each in answers if each is not None), "")
    return json.dumps(answer) if isinstance(answer, dict) else str(answer)
