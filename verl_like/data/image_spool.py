"""The temporary file that holds a dataset's embedded images, so that they take no memory."""

import os
import sys
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from verl_like.chat.images import ImageRef
from verl_like.errors import DataError


class ImageSpool:
    """Encoded images end to end in a nameless file, which is gone with the process. Equal images are stored once."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ranges: dict[int, tuple[int, int]] = {}
        self._size = 0

    def fileno(self) -> int:
        """The file's descriptor. It is only ever used with an offset, so threads and forked processes can share it."""
        return self._file.fileno()

    def add(self, image: ImageRef) -> tuple[int, int]:
        """Store an image, and return its offset and length."""
        if image.key not in self._ranges:
            content, written = memoryview(image.content()), 0
            try:
                while written < len(content):
                    written += os.pwrite(self.fileno(), content[written:], self._size + written)
            except OSError as error:
                raise DataError(
                    f"its images cannot be kept in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a larger "
                    "disk, or give the images as paths."
                ) from None
            self._ranges[image.key] = self._size, written
            self._size += written
        return self._ranges[image.key]


@dataclass(frozen=True, slots=True)
class SpooledImage:
    """One image's bytes in a spool. It is an `ImageSource`."""

    spool: ImageSpool
    offset: int
    length: int

    def read_bytes(self) -> bytes:
        """Read the encoded image."""
        return os.pread(self.spool.fileno(), self.length, self.offset)

    def copy_to(self, path: Path) -> None:
        """Write the image to a file. On Linux the kernel copies it, so this process never holds it."""
        if sys.platform != "linux":
            path.write_bytes(self.read_bytes())
            return
        with path.open("wb") as file:
            position, end = self.offset, self.offset + self.length
            while position < end:
                position += os.sendfile(file.fileno(), self.spool.fileno(), position, end - position)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (self.read_bytes(),)  # Another process cannot open a nameless file.
