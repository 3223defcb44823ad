"""`verl-like generate`: writes the rows of the input files, each with the model's `responses` added."""

import base64
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from verl_like.config import Config
from verl_like.config.provenance import source_of
from verl_like.data.formats.values import Record
from verl_like.data.parquet import write_parquet
from verl_like.data.sources import Source, open_sources
from verl_like.errors import ConfigError
from verl_like.evaluation.eval_model import EvalModel
from verl_like.evaluation.responses import PromptResult, build_eval_config, check_failures, sample_responses
from verl_like.output import atomic_write, describe_disk_error, never_replace

logger = logging.getLogger(__name__)

# A function and not an iterator, since the Parquet writer passes over the records more than once.
RecordSource = Callable[[], Iterable[Record]]


def generate(config: Config) -> Path:
    """Sample `eval.n` responses to each prompt, write them to `eval.output`, and return that path."""
    files = config.eval.files or config.data.val_files
    if not config.eval.output or not files:
        raise ConfigError("Give eval.files=PROMPTS and eval.output=FILE.parquet.")
    for name in ("models", "min_value", "max_drop"):  # A config file may serve both commands.
        if getattr(config.eval, name) not in (None, {}) and source_of(config, f"eval.{name}") == "command line":
            raise ConfigError(f"eval.{name} is for `verl-like eval`. generate takes one model, and checks no score.")
    output = Path(config.eval.output).expanduser().absolute()
    if output.suffix.lower() in (".csv", ".tsv", ".txt", ".gz"):
        raise ConfigError(f"eval.output={output} must end in .parquet, .jsonl or .json.")
    write = _WRITERS.get(output.suffix.lower(), write_parquet)
    model = EvalModel.from_config(config)
    try:
        with atomic_write(output, never_replace, "eval.output") as temporary:
            eval_config = build_eval_config(config, model, temporary.with_name("run"), require_rewards=False)
            eval_config.data.val_max_samples = -1
            sources = open_sources(
                [(name, "validation") for name in dict.fromkeys(eval_config.data.val_files)], config.data
            )
            results = list(sample_responses(eval_config, model_key=model.key))
            write(temporary, lambda: _join_responses(sources, results))
    except OSError as error:
        raise ConfigError(f"eval.output={output} cannot be written: {describe_disk_error(output, error)}.") from None
    logger.info("Wrote the responses to %d prompts to %s", len(results), output)
    check_failures([result for result in results if result.row.ground_truth is not None], eval_config, output)
    return output


def _join_responses(sources: list[Source], results: list[PromptResult]) -> Iterator[Record]:
    """Yield every record of the input files, with `responses`, `truncated` and, if any sample has one, `scores`."""
    samples_by_location = {result.row.location: result.samples for result in results}
    has_scores = any(sample["scored"] for result in results for sample in result.samples)
    for source in sources:
        for location, record in source:
            samples = samples_by_location.get(location, [])  # A prompt that was too long has none.
            if "responses" in record:  # Its scores belong to the responses that are being replaced.
                record.pop("scores", None)
            record["responses"] = [sample["output"] for sample in samples]
            record["truncated"] = [sample["truncated"] for sample in samples]
            if has_scores:
                record["scores"] = [sample["score"] if sample["scored"] else None for sample in samples]
            yield record


def _to_json(record: Record) -> str:
    """Serialize a record. Bytes become base64, and any other value that JSON lacks becomes its string."""

    def encode(value: Any) -> str:
        return base64.b64encode(value).decode() if type(value) is bytes else str(value)

    return json.dumps(record, default=encode)


def _write_json_lines(path: Path, records: RecordSource) -> None:
    with path.open("w") as file:
        file.writelines(f"{_to_json(record)}\n" for record in records())


def _write_json_array(path: Path, records: RecordSource) -> None:
    with path.open("w") as file:
        file.writelines(f"{',' if index else '['}\n{_to_json(record)}" for index, record in enumerate(records()))
        file.write("\n]\n")


_WRITERS: dict[str, Callable[[Path, RecordSource], None]] = {
    ".jsonl": _write_json_lines,
    ".ndjson": _write_json_lines,
    ".json": _write_json_array,
}
