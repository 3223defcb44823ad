"""HumanEval as test.parquet. The ground truth is the prompt with its tests, which run in the sandbox."""

from verl_like.data.prepare import Record, arguments, make_row, run

INSTRUCTION = "Complete this function. Write all of it in one Python code block."


def convert(record: Record) -> Record:
    question = f"{INSTRUCTION}\n\n```python\n{record['prompt'].strip()}\n```"
    tests = {name: record[name] for name in ("prompt", "test", "entry_point")}
    return make_row("humaneval", question, tests, "code", task_id=record["task_id"])


if __name__ == "__main__":
    run(arguments(__doc__, "humaneval", "openai/openai_humaneval"), convert, {"test": "test"})
