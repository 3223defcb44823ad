"""MBPP as train.parquet and test.parquet. A prompt shows the first test, which names the function."""

from verl_like.data.prepare import Record, arguments, make_row, run

INSTRUCTION = "Write it in one Python code block. It must pass tests such as this one:"


def convert(record: Record) -> Record:
    if not len(record["test_list"]):
        raise ValueError("test_list is empty")
    question = f"{record.get('text') or record['prompt']} {INSTRUCTION}\n\n{record['test_list'][0]}"
    tests = {name: record[name] for name in ("test_list", "test_setup_code", "test_imports") if name in record}
    return make_row("mbpp", question, tests, "code", task_id=record["task_id"])


if __name__ == "__main__":
    splits = {"train": "train", "test": "test"}
    run(arguments(__doc__, "mbpp", "google-research-datasets/mbpp"), convert, splits, subset="full")
