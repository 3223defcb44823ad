"""A question that reasoning-gym generated, as a row carries it to the scorer."""

from typing import Any

SOURCE_PREFIX = "reasoning_gym/"  # Of a row's data_source.
ENTRY_KEY = "entry"  # In a row's extra_info.


class Entry(dict[str, Any]):
    """reasoning-gym's `question`, `answer` and `metadata`, and the `name`, `task` and `settings` of their source.

    Some scorers pass parts of an entry to `eval`. No data file can hold this class, so none can supply those parts.
    """


def get_entry(extra_info: Any) -> Entry:
    """Return the entry in a row's `extra_info`. Raises ValueError if the row was not generated."""
    entry = extra_info.get(ENTRY_KEY) if isinstance(extra_info, dict) else None
    if not isinstance(entry, Entry):
        raise ValueError(
            f"a data_source that starts with {SOURCE_PREFIX} needs the extra_info of a generated row. Name the task, "
            "as in data.train_files=reasoning_gym:TASK, or use another data_source."
        )
    return entry
