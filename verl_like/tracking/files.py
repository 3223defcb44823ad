"""Files that others may read while they are rewritten."""

import os
from pathlib import Path


def replace_file(path: Path, text: str) -> None:
    """A reader, or a crash, meets the old text or the new."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        partial.write_text(text, "utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
