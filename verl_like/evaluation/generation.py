"""`verl-like generate`: the rows of the input, each with the model's `responses`."""

import base64
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from verl_like.config import Config
from verl_like.data.files import read_records
from verl_like.data.parquet import Record, write_parquet
from verl_like.errors import ConfigError
from verl_like.evaluation.sampling import Subject, answers, check_failures, sampling_config
from verl_like.output import atomic_write, describe_disk_error, never_replace

logger = logging.getLogger(__name__)

Rows = Callable[[], Iterable[Record]]


def generate(config: Config) -> Path:
    settings = config.eval
    if not settings.output or not (files := settings.files or config.data.val_files):
        raise ConfigError("Give eval.files=PROMPTS and eval.output=FILE.parquet.")
    output = Path(settings.output).expanduser().absolute()
    if output.suffix.lower() in (".csv", ".tsv", ".txt", ".gz"):
        raise ConfigError(f"eval.output={output} must end in .parquet, .jsonl or .json.")
    subject = Subject.asked_for(config)
    try:
        with atomic_write(output, never_replace, "eval.output") as new:
            own = sampling_config(config, subject, new.with_name("run"), rewards=False)
            own.data.val_max_samples = -1
            answered = list(answers(own))
            samples = {each.row.location: each.samples for each in answered}
            is_scored = any(sample["scored"] for each in answered for sample in each.samples)

            def rows() -> Iterator[Record]:
                for place, record in (pair for file in dict.fromkeys(files) for pair in read_records(file)):
                    yield _with_answers(record, samples.get(place, []), is_scored)  # One that was too long has none.

            _WRITERS.get(output.suffix.lower(), write_parquet)(new, rows)
    except OSError as error:
        raise ConfigError(f"eval.output={output} cannot be written: {describe_disk_error(output, error)}.") from None
    logger.info("Wrote the answers to %d prompts to %s", len(answered), output)
    check_failures([each for each in answered if each.row.ground_truth is not None], own, f"{output} has the answers.")
    return output


def _with_answers(record: Record, samples: list[dict[str, Any]], is_scored: bool) -> Record:
    if "responses" in record:  # Its scores are of those.
        record.pop("scores", None)
    record |= {"responses": [each["output"] for each in samples], "truncated": [each["truncated"] for each in samples]}
    return record | ({"scores": [each["score"] if each["scored"] else None for each in samples]} if is_scored else {})


def _line(row: Record) -> str:
    return json.dumps(
        row, default=lambda value: base64.b64encode(value).decode() if type(value) is bytes else str(value)
    )


def _write_lines(path: Path, rows: Rows) -> None:
    with path.open("w") as file:
        file.writelines(f"{_line(row)}\n" for row in rows())


def _write_array(path: Path, rows: Rows) -> None:
    with path.open("w") as file:
        file.writelines(f"{',' if number else '['}\n{_line(row)}" for number, row in enumerate(rows()))
        file.write("\n]\n")


_WRITERS: dict[str, Callable[[Path, Rows], None]] = {
    ".jsonl": _write_lines,
    ".ndjson": _write_lines,
    ".json": _write_array,
}
