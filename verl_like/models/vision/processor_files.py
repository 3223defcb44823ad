"""Copies a vision-language model's processor to an export, for a run that trained on text and never loaded it."""

import json
import shutil
from pathlib import Path

from transformers.dynamic_module_utils import get_relative_imports

from verl_like.compat.transformers import find_optional_file
from verl_like.models.loading import ModelSource
from verl_like.models.vision.processor import PROCESSOR_FILES, has_vision

_CHAT_TEMPLATE_FILE = "chat_template.json"  # The processor's own. Only it may know how to write an image.


def copy_processor_files(source: ModelSource, directory: Path) -> None:
    """Copy the processor's configs, its chat template and any code of its own. A text model has none."""
    if not has_vision(source.config()):
        return
    pending, seen = [*PROCESSOR_FILES, _CHAT_TEMPLATE_FILE], set()
    while pending:
        name = pending.pop()
        if name not in seen and (file := find_optional_file(source.path, name, source.revision)):
            seen.add(name)
            shutil.copyfile(file, directory / name)
            pending += [f"{module}.py" for module in _list_needed_modules(Path(file)) if module.isidentifier()]


def _list_needed_modules(file: Path) -> list[str]:
    """Return the modules of the model's directory that a config names, or that a module imports."""
    if file.suffix == ".py":
        return get_relative_imports(file)
    config = json.loads(file.read_bytes())
    parts = [config, *(value for value in config.values() if isinstance(value, dict))]
    classes = [name for part in parts for name in part.get("auto_map", {}).values() if isinstance(name, str)]
    return [name.rpartition(".")[0] for name in classes]
