"""The files of a vision-language model's processor, for the exports of a run that trains on text and never loads it."""

import json
from pathlib import Path

from transformers.dynamic_module_utils import get_relative_imports

from verl_like.compat.transformers import find_optional_file
from verl_like.models.loading import ModelSource
from verl_like.models.vision.processor import PROCESSOR_FILES, has_vision

_CHAT_TEMPLATE_FILE = "chat_template.json"  # The processor's own. Only it may know how to write an image.


def read_processor_files(source: ModelSource) -> dict[str, bytes]:
    """Return the processor's configs, its chat template and any code of its own, by name. A text model has none."""
    pending = [*PROCESSOR_FILES, _CHAT_TEMPLATE_FILE] if has_vision(source.config()) else []
    files: dict[str, bytes] = {}
    while pending:
        name = pending.pop()
        with source.explain_errors(name):
            if name not in files and (file := find_optional_file(source.path, name, source.revision)):
                files[name] = Path(file).read_bytes()
                pending += [f"{module}.py" for module in _list_needed_modules(Path(file)) if module.isidentifier()]
    return files


def _list_needed_modules(file: Path) -> list[str]:
    """Return the modules of the model's directory that a config names, or that a module imports."""
    if file.suffix == ".py":
        return get_relative_imports(file)
    config = json.loads(file.read_bytes())
    parts = [config, *(value for value in config.values() if isinstance(value, dict))]
    classes = [name for part in parts for name in part.get("auto_map", {}).values() if isinstance(name, str)]
    return [name.rpartition(".")[0] for name in classes]
