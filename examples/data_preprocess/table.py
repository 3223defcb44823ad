"""Any table (Parquet, JSON, JSON Lines, CSV, TSV or a Hub dataset), by the names of its columns."""

import argparse
from pathlib import Path

from verl_like.config.sections.data import ANSWER_TYPES
from verl_like.data.answer_columns import build_answer, describe_types, infer_types
from verl_like.data.files import is_csv
from verl_like.data.formats.standard import is_object_answer
from verl_like.data.prepare import Record, arguments, exit_on_error, make_row, match_column, run
from verl_like.data.sources.preparation import open_splits

SPLITS = {"train": "train", "validation": "validation", "test": "test"}


def parse_type(text: str) -> tuple[str, str]:
    column, _, type_name = text.rpartition("=")
    if not column or type_name not in ANSWER_TYPES:
        raise argparse.ArgumentTypeError(f"{text} must be COLUMN=TYPE, with one of {', '.join(ANSWER_TYPES)}")
    return column, type_name


parser = arguments(__doc__, "table", None)
parser.add_argument("--prompt_column", default="question")
parser.add_argument("--answer_column", nargs="+", default=["answer"], help="several make one JSON object")
parser.add_argument(
    "--answer_types",
    nargs="+",
    action="extend",
    default=[],
    type=parse_type,
    metavar="COLUMN=TYPE",
    help=f"one of {', '.join(ANSWER_TYPES)} for a field of that object (default: inferred from all of a CSV's cells)",
)
parser.add_argument(
    "--data_source", help="chooses a built-in scorer, and names validation metrics (default: json or custom)"
)
parser.add_argument("--instruction", default="", help="text to add after each prompt")
parser.add_argument("--system", help="a system message for each prompt")
parser.add_argument("--keep", nargs="+", default=[], metavar="COLUMN", help="columns to pass on in extra_info")
parser.add_argument("--subset", help="the dataset's configuration on the Hub")


def select(record: Record, columns: list[str]) -> Record:
    return {column: record[match_column(record, column)] for column in columns}


def choose_types() -> dict[str, str]:
    """Read the cells of all splits first, so that a field has one type in all of them."""
    columns, given = options.answer_column, dict(options.answer_types)
    if unknown := [name for name in given if name not in columns or len(columns) == 1]:
        parser.error(f"--answer_types names {unknown[0]}, which is not one of several in --answer_column")
    if len(columns) == 1 or not Path(options.source).expanduser().exists():
        return given
    splits = open_splits(options.source, SPLITS, options.subset, Path(options.output).expanduser()).values()
    cells = (
        (location, {column: record[name] for column in columns if (name := match_column(record, column)) in record})
        for split in splits
        if any(is_csv(file.name) for file in split.files)
        for location, record in split.records
    )
    return infer_types(cells, columns, given, "--answer_types COLUMN=text")


def convert(record: Record) -> Record:
    question, cells = record[match_column(record, options.prompt_column)], select(record, options.answer_column)
    [answer] = [build_answer(cells, list(cells), types, "--answer_types")] if len(cells) > 1 else cells.values()
    is_object = isinstance(answer, dict) and is_object_answer(answer)
    data_source = options.data_source or ("json" if is_object else "custom")
    row = make_row(data_source, question, answer, "custom")
    row["extra_info"] = select(record, [*options.keep, *options.group_by])
    if options.instruction:
        row["prompt"][0]["content"] += f" {options.instruction}"
    if options.system:
        row["prompt"].insert(0, {"role": "system", "content": options.system})
    return row


if __name__ == "__main__":
    options = parser.parse_args()
    with exit_on_error(parser):
        types = choose_types()
    if types:
        print(f"The answer's fields: {describe_types(types, options.answer_column)}")
    run(parser, convert, SPLITS, options.subset)
