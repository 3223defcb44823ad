"""Rebuilding whole weights from an uploaded delta and the files of the weights that are loaded."""

import shutil
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from verl_like.errors import RequestError
from verl_like.rollout.transports.delta import apply_delta, compute_checksum

_THREADS = 4
_FILE_BYTES = 2**27  # What a thread holds before it writes a file.


def rebuild_weights(delta_dir: Path, base_dir: Path) -> Path:
    """Apply a validated delta, and return a new directory of whole weights, beside it. The base is only read.

    Raises RequestError, and leaves no directory, unless every tensor matches its checksum.
    """
    base_files: dict[str, Path] = {}
    for file in base_dir.iterdir():
        with safetensors.safe_open(file, "pt") as reader:
            base_files |= dict.fromkeys(reader.keys(), file)
    directory = delta_dir.with_name(uuid.uuid4().hex)
    directory.mkdir()
    try:
        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(partial(_rebuild_part, base_files, directory), delta_dir.iterdir()))
    except BaseException:
        shutil.rmtree(directory)
        raise
    return directory


def _rebuild_part(base_files: Mapping[str, Path], directory: Path, part: Path) -> None:
    tensors: dict[str, Tensor] = {}
    num_bytes = 0
    for name, tensor in _read_part(part, base_files):
        tensors[name] = tensor
        num_bytes += tensor.nbytes
        if num_bytes >= _FILE_BYTES:
            _write_file(tensors, directory)
            tensors, num_bytes = {}, 0
    if tensors:
        _write_file(tensors, directory)


def _read_part(part: Path, base_files: Mapping[str, Path]) -> Iterator[tuple[str, Tensor]]:
    with safetensors.safe_open(part, "pt") as reader:
        checksums = reader.metadata() or {}
        for name in reader.keys():  # noqa: SIM118
            if name not in checksums:
                raise RequestError(f"The metadata of part {part.stem} has no checksum for {name}.")
            tensor = reader.get_tensor(name)
            if tensor.dtype == torch.uint8:
                with safetensors.safe_open(base_files[name], "pt") as base:
                    try:
                        tensor = apply_delta(base.get_tensor(name), tensor)
                    except ValueError as error:
                        raise RequestError(f"The delta of {name} is malformed: {error}.") from None
            if compute_checksum(tensor) != checksums[name]:
                raise RequestError(
                    f"{name} does not match its checksum: the update is damaged, or was made against other weights. "
                    "Send whole weights."
                )
            yield name, tensor


def _write_file(tensors: dict[str, Tensor], directory: Path) -> None:
    try:
        safetensors.torch.save_file(tensors, directory / f"{uuid.uuid4().hex}.safetensors")
    except safetensors.SafetensorError as error:
        raise RequestError(f"The server cannot store the weights: {error}.", 500) from None
