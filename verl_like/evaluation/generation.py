"""`verl-like generate`: the rows of the input as Parquet, each with the model's `responses`."""

import json
import logging
import tempfile
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from verl_like.config import Config
from verl_like.data.files import read_records
from verl_like.errors import ConfigError
from verl_like.evaluation.sampling import Subject, answers, sampling_config
from verl_like.tracking.metrics import plain

logger = logging.getLogger(__name__)


def generate(config: Config) -> Path:
    settings = config.eval
    if not settings.output or not (files := settings.files or config.data.val_files):
        raise ConfigError("Give eval.files=PROMPTS and eval.output=FILE.parquet.")
    if (output := Path(settings.output).expanduser().absolute()).exists():
        raise ConfigError(f"eval.output={output} exists already. Name a new file, or remove it.")
    model = Subject.of(settings.checkpoint, "eval.checkpoint").path if settings.checkpoint else None
    records = dict(pair for file in files for pair in read_records(file))
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(".partial", f"{output.name}.", output.parent)
    except OSError as error:
        raise ConfigError(f"eval.output={output} cannot be written: {error.strerror}.") from None
    with scratch:
        own = sampling_config(config, model, Path(scratch.name), rewards=False)
        own.data.val_max_samples = -1
        samples = {each.row.place: each.samples for each in answers(own)}
        names = dict.fromkeys(name for record in records.values() for name in record)
        columns = {name: [record.get(name) for record in records.values()] for name in names}
        by_row = [samples.get(place, []) for place in records]  # One that was too long has none.
        columns["responses"] = [[sample["output"] for sample in each] for each in by_row]
        columns["truncated"] = [[sample["truncated"] for sample in each] for each in by_row]
        if any(sample["scored"] for each in by_row for sample in each):
            columns["scores"] = [[sample["score"] if sample["scored"] else None for sample in each] for each in by_row]
        table = pyarrow.table({name: _column(values) for name, values in columns.items()})
        pyarrow.parquet.write_table(table, partial := Path(scratch.name, "rows.parquet"))
        partial.replace(output)
    logger.info("Wrote %d rows to %s", len(table), output)
    return output


def _column(values: list[Any]) -> Any:
    """JSON allows a column of mixed types, or of empty objects. Parquet takes those as JSON text."""
    try:
        column = pyarrow.array(values)
        pyarrow.parquet.write_table(pyarrow.table({"column": column[:0]}), pyarrow.BufferOutputStream())
        return column
    except (pyarrow.ArrowException, OverflowError, UnicodeError):
        return pyarrow.array([None if value is None else json.dumps(plain(value)) for value in values])
