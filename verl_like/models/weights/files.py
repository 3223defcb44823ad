"""A model's weights where they lie, so that each rank reads only the part that it keeps."""

import copy
import json
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor
from transformers.dynamic_module_utils import custom_object_save

from verl_like.errors import ConfigError
from verl_like.models.loading import NEW_HEADS, VALUE_HEADS, Head, ModelSource, drop_quantization
from verl_like.models.weights.dtypes import travelling_dtype
from verl_like.models.weights.names import HubNames, weight_shapes, weight_views

logger = logging.getLogger(__name__)

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
EXPORT_FILE_BYTES = 2**32


class WeightFiles:
    """A head that the files lack starts at 0: a random one would drown the first rewards in noise."""

    def __init__(self, source: ModelSource, head: Head, skeleton: Any) -> None:
        self._source, self._head, self._shapes = source, head, weight_shapes(skeleton)
        with source.reading("weights"):
            stored = _stored(source)
        # By the files, since a model that was converted to floats often keeps its `quantization_config`.
        if quantized := _first_quantized(stored):
            if not source.quantization():
                raise ConfigError(source.lacks_scales(quantized))
            source.check_quantization()
            stored = {}
        self._places: dict[str, tuple[str, str]] = {}
        self.are_usable = True
        # Of the matrices, as safetensors names them.
        self.stored_dtypes = {dtype for _, shape, dtype in stored.values() if len(shape) > 1}
        for name, shape in self._shapes.items():
            key = name if name in stored else name.removeprefix(f"{skeleton.base_model_prefix}.")
            if key in stored and stored[key][1] == list(shape):
                self._places[name] = stored[key][0], key
            elif key in stored or not (head in VALUE_HEADS and name.startswith(NEW_HEADS)):
                self.are_usable = False

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """Tensors that are mapped from the files: only the rows that are copied get read."""
        if not self.are_usable:
            logger.info("%s needs converting, so each worker loads all of it.", self._source.path)
            model, new = self._source.load(self._head)
            model._weight_conversions = None  # Names must not depend on those that these files had.
            views = weight_views(model)
            yield from ((name, views[name].zero_() if name in new else views[name]) for name in names)
            return
        for name in names:
            if name not in self._places:
                yield name, torch.zeros(self._shapes[name], device="cpu")
                continue
            file, key = self._places[name]
            with self._source.reading("weights"), safetensors.safe_open(file, "pt") as opened:
                tensor = opened.get_tensor(key)
            yield name, tensor


def without_quantization(source: ModelSource, directory: Path) -> str:
    """A path for an engine that is sent float weights. Given a quantized model's, it would build quantized layers."""
    if not source.quantization():
        return source.path
    directory.mkdir()
    for file in Path(source.file("config.json")).absolute().parent.iterdir():
        if file.name != "config.json" and "quant" not in file.name and "safetensors" not in file.name:
            (directory / file.name).symlink_to(file)
    drop_quantization(config := source.config())
    config.to_json_file(directory / "config.json")
    return str(directory)


def needs_dequantizing(source: ModelSource) -> bool:
    """By the files if they are on this disk, and else by the config. Nothing is downloaded."""
    if not source.quantization():
        return False
    with source.reading("weights"):
        stored = _stored(source) if Path(source.path).is_dir() else {}
    return not stored or _first_quantized(stored) is not None


def _first_quantized(stored: dict[str, tuple[str, list[int], str]]) -> str | None:
    """Integers may also be a buffer, such as positions or a mask."""
    for key, (_, shape, dtype) in stored.items():
        is_weight = len(shape) > 1 and any(word in key.rpartition(".")[2] for word in ("weight", "blocks", "_proj"))
        if is_weight and dtype not in ("BF16", "F16", "F32", "F64"):
            return key
    return None


def _stored(source: ModelSource) -> dict[str, tuple[str, list[int], str]]:
    """Each tensor's file, shape and dtype. Nothing, if the model is not stored as safetensors."""

    def find(name: str) -> Any:
        return source.file(name, is_needed=name not in (_SINGLE, _INDEX))

    files = [find(_SINGLE)]
    if not files[0]:
        index = find(_INDEX)
        files = list(map(find, set(json.loads(Path(index).read_text())["weight_map"].values()))) if index else []
    found: dict[str, tuple[str, list[int], str]] = {}
    for file in files:
        with safetensors.safe_open(file, "pt") as opened:
            slices = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
            found |= {key: (file, each.get_shape(), each.get_dtype()) for key, each in slices.items()}
    return found


def for_export(
    skeleton: Any, weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Copies on the host, under the names that the model's files have."""
    for name, tensor in HubNames(skeleton)(weights):
        yield name, tensor.to("cpu", travelling_dtype(tensor, dtype), memory_format=torch.contiguous_format, copy=True)


def export(skeleton: Any, weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype, directory: Path) -> None:
    """Write what from_pretrained loads, from `for_export`, one file's worth of tensors at a time."""
    directory.mkdir(parents=True, exist_ok=True)
    files: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = size = 0

    def flush() -> None:
        safetensors.torch.save_file(held, directory / str(len(files)), {"format": "pt"})
        files.append(list(held))
        held.clear()

    for name, tensor in weights:
        if held and size + tensor.nbytes > EXPORT_FILE_BYTES:
            flush()
            size = 0
        held[name], size, total = tensor, size + tensor.nbytes, total + tensor.nbytes
    flush()

    weight_map: dict[str, str] = {}
    for number, names in enumerate(files):
        file = f"model-{number + 1:05}-of-{len(files):05}.safetensors" if len(files) > 1 else _SINGLE
        (directory / str(number)).rename(directory / file)
        weight_map |= dict.fromkeys(names, file)
    if len(files) > 1:
        (directory / _INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}))
    config = copy.deepcopy(skeleton.config)
    config.dtype, config.architectures = dtype, [type(skeleton).__name__.removeprefix("FSDP")]
    if skeleton._auto_class:
        custom_object_save(skeleton, directory, config)
    config.save_pretrained(directory)
    if skeleton.can_generate():
        skeleton.generation_config.to_json_file(directory / "generation_config.json")
