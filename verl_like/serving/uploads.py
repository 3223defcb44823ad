"""Receiving a weight update: safetensors files, which are validated before an engine sees them."""

import asyncio
import math
import re
import shutil
import uuid
from collections.abc import AsyncIterable, Mapping, Sequence
from pathlib import Path

import safetensors

from verl_like.errors import RequestError

_MAX_PARTS = 100_000
_MAX_HEADER_BYTES = 2**24  # For the safetensors headers of all parts.
_FLOAT32_BYTES = 4


class WeightUploads:
    """Stores the parts of one weight update at a time. The first part of a new update discards an unfinished one.

    `shapes` has the name and shape of every weight of the served model.
    """

    def __init__(self, directory: Path, shapes: Mapping[str, Sequence[int]]) -> None:
        self._directory = directory
        self._shapes = shapes
        self.max_bytes = _FLOAT32_BYTES * sum(map(math.prod, shapes.values())) + _MAX_HEADER_BYTES
        self._reset()

    def _reset(self) -> None:
        self._update_id = ""
        self._update_dir = self._directory / "none"  # Never created.
        self._received_bytes = 0

    async def add_part(self, update_id: str, part: int, content: AsyncIterable[bytes]) -> None:
        """Stream one part of an update to disk."""
        if not re.fullmatch(r"[\w-]{1,64}", update_id) or part >= _MAX_PARTS:
            raise RequestError(
                f"An update's name is up to 64 letters and digits, and its parts are below {_MAX_PARTS}."
            )
        if update_id != self._update_id:
            self._discard()
            self._update_id = update_id
            self._update_dir = self._directory / uuid.uuid4().hex
            self._update_dir.mkdir()
        with (self._update_dir / f"{part}.safetensors").open("wb") as file:
            async for chunk in content:
                if update_id != self._update_id:
                    raise RequestError("Another update has begun.", 503)
                self._received_bytes += len(chunk)
                if self._received_bytes > self.max_bytes:
                    self._discard()
                    raise RequestError(f"An update may have {self.max_bytes} bytes, the model in float32.", 413)
                await asyncio.to_thread(file.write, chunk)

    def take(self, update_id: str, num_parts: int | None, is_delta: bool) -> Path:
        """Validate a finished update, and return its directory, which the caller must remove."""
        if update_id != self._update_id:
            raise RequestError("No part of that update is here. Another may have taken its place.", 503)
        try:
            if num_parts and (num_here := len(list(self._update_dir.iterdir()))) < num_parts:
                raise RequestError(
                    f"{num_here} of {num_parts} parts are here. Another update may have come between.", 503
                )
            self._validate_parts(is_delta)
        except RequestError:
            self._discard()
            raise
        directory = self._update_dir
        self._reset()
        return directory

    def _validate_parts(self, is_delta: bool) -> None:
        """Require each weight exactly once: with its shape and a floating-point dtype, or in a delta as bytes."""
        missing = dict(self._shapes)
        for file in self._update_dir.iterdir():
            try:
                with safetensors.safe_open(file, "pt") as reader:
                    slices = {name: reader.get_slice(name) for name in reader.keys()}  # noqa: SIM118
                    headers = {name: (tensor.get_shape(), tensor.get_dtype()) for name, tensor in slices.items()}
            except safetensors.SafetensorError as error:
                raise RequestError(f"Part {file.stem} is not a safetensors file: {error}.") from None
            for name, (shape, dtype) in headers.items():
                is_whole = name in missing and list(missing[name]) == shape and dtype in ("F32", "BF16", "F16")
                if not (is_whole or (is_delta and name in missing and dtype == "U8" and len(shape) == 1)):
                    raise RequestError(f"The served model has no place for {name:.200} of shape {shape} in {dtype}.")
                del missing[name]
        if missing:
            raise RequestError(f"No weights came for {next(iter(missing))} and {len(missing) - 1} more.")

    def _discard(self) -> None:
        shutil.rmtree(self._update_dir, ignore_errors=True)
        self._reset()
