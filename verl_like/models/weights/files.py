"""Reads a Hugging Face model's safetensors files lazily, so that each rank reads only its own shard."""

import logging
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor

from verl_like.compat.transformers_weights import forget_weight_conversions
from verl_like.config.roles import HeadType
from verl_like.errors import ConfigError
from verl_like.models.loading import VALUE_HEAD_PREFIXES, VALUE_HEAD_TYPES, ModelSource, drop_quantization
from verl_like.models.weights.converted import ConvertedWeights
from verl_like.models.weights.names import weight_shapes, weight_views
from verl_like.models.weights.stored import find_weight_files

logger = logging.getLogger(__name__)


class _TensorHeader(NamedTuple):
    file: str
    key: str
    shape: list[int]
    dtype: str  # As safetensors names it, such as "BF16".


class WeightFiles:
    """A model's weights on disk, by the names of `weight_views`.

    `needs_no_conversion` is true if each can be memory-mapped as it is. Weights that are named or laid out
    otherwise are converted one at a time. If the files are quantized or pickled, Transformers loads the whole model.
    A value head that the files lack starts at zero, since a random one would drown the first rewards in noise.
    """

    def __init__(self, source: ModelSource, head: HeadType, skeleton: Any) -> None:
        self._source = source
        self._head = head
        self._shapes = weight_shapes(skeleton)
        with source.explain_errors("weights"):
            stored = _read_headers(source)
        # The files decide, since a model that was converted to floats often keeps its `quantization_config`.
        if quantized := _find_quantized_weight(stored):
            if not source.quantization():
                raise source.cannot_dequantize_error(quantized)
            source.check_quantization()
            stored = {}
        self.stored_dtypes = {header.dtype for header in stored.values() if len(header.shape) > 1}  # Of the matrices.
        self.needs_no_conversion = True
        self._headers: dict[str, _TensorHeader] = {}
        self._missing: list[str] = []
        self._misshapen: dict[str, _TensorHeader] = {}
        buffers = dict(skeleton.named_buffers())
        for name, shape in self._shapes.items():
            header = stored.get(name) or stored.get(name.removeprefix(f"{skeleton.base_model_prefix}."))
            if header and header.shape == list(shape):
                self._headers[name] = header
            elif header or not self._may_be_missing(name):
                self.needs_no_conversion = False
                if header:
                    self._misshapen[name] = header
                elif name not in buffers:  # Transformers may compute a buffer that the files lack.
                    self._missing.append(name)
        # Transformers may find a weight under another name, but not in files with too few numbers.
        stored_numel = sum(math.prod(header.shape) for header in stored.values())
        needed_numel = sum(self._shapes[name].numel() for name in (*self._headers, *self._missing))
        self._is_too_small = 0 < stored_numel < needed_numel
        self._stored = stored
        self._converted = None if self.needs_no_conversion else self._plan_conversions(skeleton)

    def _plan_conversions(self, skeleton: Any) -> ConvertedWeights | None:
        """Return the conversions of the stored tensors, if they give every weight."""
        try:
            converted = ConvertedWeights(skeleton, {key: header.shape for key, header in self._stored.items()})
        except (RuntimeError, ValueError):  # The shapes do not fit together. Loading the whole model will say how.
            return None
        needed = [name for name in self._shapes if name in converted.shapes or not self._may_be_missing(name)]
        return converted if all(converted.shapes.get(name) == self._shapes[name] for name in needed) else None

    def _may_be_missing(self, name: str) -> bool:
        return self._head in VALUE_HEAD_TYPES and name.startswith(VALUE_HEAD_PREFIXES)

    def check_complete(self) -> None:
        """Raise ConfigError if the headers show that a weight is absent or has another size than the config's."""
        model = f"{self._source.key}={self._source.path}"
        for name, header in self._misshapen.items():
            if math.prod(header.shape) != self._shapes[name].numel():  # Otherwise a conversion may transpose it.
                raise ConfigError(
                    f"{model} has {name} of shape {header.shape}, and its config needs {list(self._shapes[name])}. "
                    "Correct config.json or model.override_config."
                )
        if self._missing and self._is_too_small:
            raise ConfigError(
                f"{model} lacks {len(self._missing)} weights, such as {self._missing[0]}. Save the whole model again, "
                "or correct its config.json."
            )

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield the named weights on the CPU. They are memory-mapped, so only the rows that are copied get read."""
        if not (self.needs_no_conversion or self._converted):
            logger.info("%s needs converting, so each worker loads all of it.", self._source.path)
            model, new_head = self._source.load(self._head)
            forget_weight_conversions(model)  # The names must not depend on those that these files had.
            views = weight_views(model)
            yield from ((name, views[name].zero_() if name in new_head else views[name]) for name in names)
            return
        present = self._converted.shapes if self._converted else self._headers
        read = self._converted.build_reader(self._map_tensor) if self._converted else self._map_weight
        for name in names:
            yield name, read(name) if name in present else torch.zeros(self._shapes[name], device="cpu")

    def _map_weight(self, name: str) -> Tensor:
        return self._map_tensor(self._headers[name].key)

    def _map_tensor(self, key: str) -> Tensor:
        with self._source.explain_errors("weights"), safetensors.safe_open(self._stored[key].file, "pt") as opened:
            return opened.get_tensor(key)


def prepare_unquantized_path(source: ModelSource, directory: Path) -> str:
    """Return a model path from which a rollout engine builds float layers, ready for weight sync.

    For a quantized model this creates `directory`, with no weights and with a config that has no quantization.
    """
    if not source.quantization():
        return source.path
    directory.mkdir()
    for file in Path(source.resolve_file("config.json")).absolute().parent.iterdir():
        if file.name != "config.json" and "quant" not in file.name and "safetensors" not in file.name:
            (directory / file.name).symlink_to(file)
    config = source.config()
    drop_quantization(config)
    config.to_json_file(directory / "config.json")
    return str(directory)


def needs_dequantizing(source: ModelSource) -> bool:
    """Return whether the weights are quantized, by the files if they are local, and otherwise by the config alone."""
    if not source.quantization():
        return False
    with source.explain_errors("weights"):
        stored = _read_headers(source) if Path(source.path).is_dir() else {}
    return not stored or _find_quantized_weight(stored) is not None


def _find_quantized_weight(stored: dict[str, _TensorHeader]) -> str | None:
    """Return the key of a quantized weight, if any. Integer buffers, such as positions or masks, do not count."""
    for key, header in stored.items():
        is_named_as_weight = any(part in key.rpartition(".")[2] for part in ("weight", "blocks", "_proj"))
        if is_named_as_weight and len(header.shape) > 1 and header.dtype not in ("BF16", "F16", "F32", "F64"):
            return key
    return None


def _read_headers(source: ModelSource) -> dict[str, _TensorHeader]:
    """Return the header of every stored tensor by its key, or nothing if the model is not stored as safetensors."""
    headers = {}
    for file in find_weight_files(source):
        if not file.endswith(".safetensors"):
            return {}
        with safetensors.safe_open(file, "pt") as opened:
            for key in opened.keys():  # noqa: SIM118
                tensor = opened.get_slice(key)
                headers[key] = _TensorHeader(file, key, tensor.get_shape(), tensor.get_dtype())
    return headers
