"""What the preparation scripts share: converting a dataset from the Hub or from disk, row by row, to Parquet."""

import argparse
import json
import logging
import tempfile
import uuid
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import combinations, zip_longest
from pathlib import Path
from typing import Any

from verl_like.config.secrets import sanitize_text
from verl_like.data.files import read_records
from verl_like.data.formats.standard import JSON_SOURCE
from verl_like.data.formats.values import Record, describe_missing_column, is_nan, normalize_number, to_json_text
from verl_like.data.holdout import HeldOut, assign_splits
from verl_like.data.location import RowLocation
from verl_like.data.parquet import read_mark, write_parquet
from verl_like.data.prompt_identity import digest_prompt, digest_written_prompt
from verl_like.data.row_table import check_nesting
from verl_like.data.sources.preparation import Split, open_splits
from verl_like.data.spooled_rows import SpooledRows, spool_rows
from verl_like.errors import DataError, UserError
from verl_like.output import atomic_write, check_replaceable, move_to_backup, staging_directory

logger = logging.getLogger(__name__)

Convert = Callable[[Record], Record | None]
"""Converts a source record to a row from `make_row`, or returns None to leave it out."""


def make_row(data_source: str, question: Any, answer: Any, ability: str = "math", /, **extra_info: Any) -> Record:
    """Build a row in verl's schema, with one user message and `answer` as the ground truth of a rule-based reward.

    An object stays one. Any other ground truth is text, so that the rows of any datasets fit one column. Tests of code
    become JSON.
    """
    if not isinstance(question, str) or not question.strip() or answer is None or not str(answer).strip():
        raise ValueError("the question or the answer is empty")
    ground_truth: Any
    if ability == "code" and not isinstance(answer, str):
        ground_truth = json.dumps(answer)
    elif isinstance(answer, dict) or (isinstance(answer, list) and data_source == JSON_SOURCE):
        ground_truth = json.loads(to_json_text(answer, "the answer"))
    else:
        ground_truth = str(answer).strip()
    return {
        "data_source": data_source,
        "prompt": [{"role": "user", "content": question}],
        "ability": ability,
        "reward_model": {"style": "rule", "ground_truth": ground_truth},
        "extra_info": extra_info,
    }


def arguments(description: str | None, name: str, hub_name: str | None) -> argparse.ArgumentParser:
    """Build a preparation script's argument parser, with --source, --output and the options that make splits."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        *("--source", "--local_dataset_path"),
        default=hub_name,
        required=hub_name is None,
        help="a file, a directory with a file per split, or a dataset's name on the Hub (default: %(default)s)",
    )
    parser.add_argument(
        *("--output", "--local_save_dir", "--local_dir"),
        default=f"~/data/{name}",
        help="the directory for SPLIT.parquet (default: %(default)s)",
    )
    for option, split in (("--held_out", "test"), ("--held_out_val", "validation")):
        purpose = f"move N random training rows, or a share such as 0.1, to {split}; equal prompts stay together"
        parser.add_argument(option, type=_parse_size, default=0, metavar="N", help=purpose)
    parser.add_argument(
        "--group_by", nargs="+", default=[], metavar="COLUMN", help="rows that share one of these stay together too"
    )
    return parser


def _parse_size(text: str) -> float:
    with suppress(ValueError):
        return share if 0 < (share := float(text)) < 1 else int(text)
    raise argparse.ArgumentTypeError(f"{text} is neither a number of rows nor a share between 0 and 1")


def run(
    parser: argparse.ArgumentParser, convert: Convert, splits: Mapping[str, str], subset: str | None = None
) -> None:
    """Convert the source that the command line names, and print what was written.

    `splits` maps the Hub's split names to ours.
    """
    options = parser.parse_args()
    with exit_on_error(parser):
        output = Path(options.output).expanduser()
        splitting = {name: getattr(options, name) for name in ("held_out", "held_out_val", "group_by")}
        for path, count in prepare(options.source, output, convert, splits, subset, **splitting).items():
            print(f"{path}: {count} rows")


@contextmanager
def exit_on_error(parser: argparse.ArgumentParser) -> Iterator[None]:
    """Print the warnings of a script, and end it with status 2 at a mistake of the user's."""
    logging.basicConfig(format="%(message)s")
    try:
        yield
    except (UserError, OSError) as error:
        parser.exit(2, f"Error: {sanitize_text(str(error))}\n")


def prepare(
    source: str,
    output: Path,
    convert: Convert,
    splits: Mapping[str, str],
    subset: str | None = None,
    held_out: float = 0,
    held_out_val: float = 0,
    group_by: Sequence[str] = (),
) -> dict[Path, int]:
    """Convert a source to one Parquet file per split in `output`, and return each file's number of rows.

    Nothing is written unless every row converts. Only the files of an earlier preparation are replaced.
    """
    found = open_splits(source, splits, subset, output)
    sizes = {"test": HeldOut("--held_out", held_out), "validation": HeldOut("--held_out_val", held_out_val)}
    sizes = {split: asked for split, asked in sizes.items() if asked.size}
    for split in sizes.keys() & found.keys():
        raise DataError(f"The source has a {split} split of its own. Leave out {sizes[split].option}.")
    paths = {split: output / f"{split}.parquet" for split in (*found, *reversed(sizes))}
    sources = {file.resolve() for split in found.values() for file in split.files}
    if clash := next((path for path in paths.values() if path.resolve() in sources), None):
        raise DataError(f"Writing {clash} would replace the source. Choose another --output.")
    for path in paths.values():
        check_replaceable(path, partial(_may_be_prepared, split=path.stem), "--output")

    with ExitStack() as stack:
        existing_parent = next(path for path in (output, *output.absolute().parents) if path.is_dir())
        parts = {}
        for split, source_split in found.items():
            file = stack.enter_context(tempfile.TemporaryFile(dir=existing_parent))
            parts[split] = spool_rows(_convert_split(convert, source_split, group_by), file)
            if not parts[split].count:
                raise DataError(f"{source} has no rows for {split}.")
        _warn_of_shared_rows(parts)
        if sizes:
            parts |= _hold_out(parts.get("train"), sizes, group_by)
        _write_splits(parts, paths, leftovers=_find_leftovers(output, paths.values(), sources))
    return {path: parts[split].count for split, path in paths.items()}


def _hold_out(rows: SpooledRows | None, sizes: dict[str, HeldOut], group_by: Sequence[str]) -> dict[str, SpooledRows]:
    """Split random groups of the training rows off as the splits of `sizes`."""
    if not rows:
        raise DataError(f"The source has no training rows for {next(iter(sizes.values())).option} to hold out.")
    assigned = assign_splits(
        rows.groups.list_groups(), sizes, f"rows with the same {' or '.join(['prompt', *group_by])}"
    )
    return {split: rows.select([each == split for each in assigned]) for split in ("train", *sizes)}


def _warn_of_shared_rows(parts: dict[str, SpooledRows]) -> None:
    """Say what the source's own splits share. They are written as they are."""
    for first, second in combinations(parts, 2):
        shared = parts[first].groups.first_rows.keys() & parts[second].groups.first_rows.keys()
        counts = Counter(f"values of {key[0]}" if isinstance(key, tuple) else "prompts" for key in shared)
        for what, count in sorted(counts.items()):
            logger.warning("The source's splits %s and %s share %d %s.", first, second, count, what)


def _write_splits(parts: dict[str, SpooledRows], paths: dict[str, Path], leftovers: list[Path]) -> None:
    """Write every split to a scratch file, and move the files into place only once all are written."""
    mark = uuid.uuid4().hex  # Tells which files were prepared together.
    output = next(iter(paths.values())).parent
    # As a struct, every object would get the keys of the others, in one order and with one type for each.
    json_columns = ["reward_model"] if any(part.has_object_truths for part in parts.values()) else []
    with ExitStack() as stack:
        staged = {split: stack.enter_context(staging_directory(path)) / path.name for split, path in paths.items()}
        for split, part in parts.items():
            write_parquet(staged[split], partial(part.read_numbered, split), mark, json_columns)
        # A file from the first release has no mark, like a user's own. It is replaced only by the same rows.
        replaced = {path for split, path in paths.items() if read_mark(path) or _have_same_rows(path, staged[split])}
        for path in paths.values():
            check_replaceable(path, replaced.__contains__, "--output")
        move_to_backup(leftovers, output)
        for split, path in paths.items():
            with atomic_write(path, replaced.__contains__, "--output") as destination:
                staged[split].rename(destination)


def _find_leftovers(output: Path, written: Iterable[Path], sources: Container[Path]) -> list[Path]:
    """Find the other splits of an earlier preparation that this one partly replaces.

    Their rows may now be in the new splits.
    """
    replaced = [path for path in written if path.exists()]
    marks = {read_mark(path) for path in replaced}
    others = [
        path for path in sorted(output.glob("*.parquet")) if path not in replaced and path.resolve() not in sources
    ]
    return [path for path in others if read_mark(path) in marks and _may_be_prepared(path, path.stem)]


def _may_be_prepared(path: Path, split: str) -> bool:
    """Tell whether a file looks like a preparation's output for this split."""
    with suppress(DataError, KeyError, TypeError):
        extra_info = next(read_records(str(path)))[1]["extra_info"]
        return extra_info["prepared_split" if "prepared_split" in extra_info else "split"] == split
    return bool(read_mark(path))


def _have_same_rows(old: Path, new: Path) -> bool:
    with suppress(DataError):
        pairs = zip_longest(*((record for _, record in read_records(str(path))) for path in (old, new)))
        return all(one == other for one, other in pairs)
    return False


def _convert_split(convert: Convert, split: Split, group_by: Sequence[str]) -> Iterator[tuple[Record, list[Hashable]]]:
    """Yield each converted row with the keys that link it to others: its prompt's, and those of `group_by`."""
    for location, record in split.records:
        keys: list[Hashable] = []
        for name in group_by:
            if (column := match_column(record, name)) not in record:
                raise DataError(f"{location}: for --group_by, {describe_missing_column(name, record)}")
            value = record[column]
            text = str(normalize_number(value))
            if value is not None and not is_nan(value) and text.strip():  # An empty cell links no rows.
                keys.append((name, digest_prompt(text)))
        if row := _convert_record(convert, location, record):
            yield row, [digest_written_prompt(row), *keys]


def match_column(record: Record, name: str) -> str:
    """Return the record's spelling of a column's name, which may differ in letter case."""
    return name if name in record else next((column for column in record if column.lower() == name.lower()), name)


def _convert_record(convert: Convert, location: RowLocation, record: Record) -> Record | None:
    try:
        if row := convert(record):
            check_nesting(row)
        return row
    except KeyError as error:
        raise DataError(f"{location}: there is no column {error}; there are {', '.join(record)}.") from None
    except (TypeError, ValueError) as error:
        raise DataError(f"{location}: {str(error).removesuffix('.')}.") from None
