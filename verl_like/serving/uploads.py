"""Weights as they arrive: safetensors files, which are checked before an engine sees them."""

import asyncio
import math
import re
import shutil
import uuid
from collections.abc import AsyncIterable, Mapping, Sequence
from pathlib import Path

import safetensors

from verl_like.serving.messages import Refusal

_MOST_PARTS, _HEADER_BYTES = 100_000, 2**24


class Uploads:
    """One at a time: the first part of a new update discards an unfinished one."""

    def __init__(self, directory: Path, shapes: Mapping[str, Sequence[int]]) -> None:
        self._directory, self._shapes = directory, shapes
        self.most_bytes = 4 * sum(map(math.prod, shapes.values())) + _HEADER_BYTES
        self._update, self._arriving, self._bytes = "", directory / "none", 0

    async def add(self, update: str, part: int, content: AsyncIterable[bytes]) -> None:
        if not re.fullmatch(r"[\w-]{1,64}", update) or part >= _MOST_PARTS:
            raise Refusal(f"An update's name is up to 64 letters and digits, and its parts are below {_MOST_PARTS}.")
        if update != self._update:
            self._discard()
            self._update, self._arriving = update, self._directory / uuid.uuid4().hex
            self._arriving.mkdir()
        with (self._arriving / f"{part}.safetensors").open("wb") as file:
            async for chunk in content:
                if update != self._update:
                    raise Refusal("Another update has begun.", 503)
                self._bytes += len(chunk)
                if self._bytes > self.most_bytes:
                    self._discard()
                    raise Refusal(f"An update may have {self.most_bytes} bytes, the model in float32.", 413)
                await asyncio.to_thread(file.write, chunk)

    def take(self, update: str) -> Path:
        """Its directory, which is then the caller's to remove."""
        if update != self._update:
            raise Refusal("No part of that update is here. Another may have taken its place.", 503)
        try:
            self._check()
        except Refusal:
            self._discard()
            raise
        directory, self._update, self._arriving, self._bytes = self._arriving, "", self._directory / "none", 0
        return directory

    def _check(self) -> None:
        missing = dict(self._shapes)
        for file in self._arriving.iterdir():
            try:
                with safetensors.safe_open(file, "pt") as opened:
                    slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
                    found = {name: (each.get_shape(), each.get_dtype()) for name, each in slices.items()}
            except safetensors.SafetensorError as error:
                raise Refusal(f"Part {file.stem} is not a safetensors file: {error}.") from None
            for name, (shape, dtype) in found.items():
                if name not in missing or list(missing.pop(name)) != shape or dtype not in ("F32", "BF16", "F16"):
                    raise Refusal(f"The served model has no place for {name:.200} of shape {shape} in {dtype}.")
        if missing:
            raise Refusal(f"No weights came for {next(iter(missing))} and {len(missing) - 1} more.")

    def _discard(self) -> None:
        shutil.rmtree(self._arriving, ignore_errors=True)
        self._update, self._bytes = "", 0
