"""Alpaca's `instruction`, `input` and `output`, with LLaMA-Factory's `system` and `history`."""

from verl_like.chat.messages import Messages
from verl_like.data.formats.values import Record, find_column, is_empty, parse_json, parse_text

INSTRUCTION = "instruction"
_INPUT_COLUMNS = ("input", "context")  # The second names are Dolly's.
_OUTPUT_COLUMNS = ("output", "response")


def fold_case(record: Record) -> Record:
    """Add, under their own names, those of Alpaca's columns that a spreadsheet's header has in capitals."""
    names = (INSTRUCTION, *_INPUT_COLUMNS, *_OUTPUT_COLUMNS, "system", "history")
    folded = {name.lower(): value for name, value in record.items() if str(name).lower() in names}
    return folded | record if INSTRUCTION in folded else record


def read_prompt(record: Record) -> Messages:
    """Build the earlier exchanges, and the user's message: the instruction, and the input on a line after it."""
    history = parse_json(record.get("history"), "history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ValueError(f"history must be a list of [question, answer] pairs, not {history!r:.60}.")
    messages = [
        {"role": role, "content": parse_text(text, f"history[{index}]")}
        for index, pair in enumerate(history)
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    columns = (INSTRUCTION, find_column(record, *_INPUT_COLUMNS))
    question = "\n".join(parse_text(record[name], name) for name in columns if name and not is_empty(record[name]))
    if not question.strip():
        raise ValueError(f"{INSTRUCTION} is empty.")
    return [*messages, {"role": "user", "content": question}]


def find_output(record: Record) -> str | None:
    """Return the column of the assistant's answer, which may be an empty text."""
    return next((name for name in _OUTPUT_COLUMNS if record.get(name) is not None), None)
