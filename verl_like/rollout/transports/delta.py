"""Delta compression of weights: the bits that changed since a base version, and a checksum of the result.

A tensor's delta is a row of bytes with one record for each block of its values. A record has the number of changed
values, the length of its payload, and the payload: the gaps between the changed positions, then each change as the XOR
of the old bits and the new, compressed by Zstandard. Nothing is computed in floating point, so NaN and -0 are exact.
"""

import struct
import zlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

DELTA_FORMAT = 1
"""Servers report it, and a trainer sends whole weights to one that reports another."""

_BLOCK_VALUES = 2**22  # Bounds the temporary arrays, and what a payload may expand to.
_RECORD_HEADER = struct.Struct("<II")
_GAP = np.dtype("<u4")


def compute_checksum(tensor: Tensor) -> str:
    """The CRC-32 of a tensor's bytes, as eight hexadecimal digits."""
    return f"{zlib.crc32(_view_bits(tensor).data):08x}"


def encode_delta(base: Tensor, tensor: Tensor) -> Tensor | None:
    """The uint8 delta that turns `base` into `tensor`, or None if the tensor is better sent whole."""
    if (base.dtype, base.shape) != (tensor.dtype, tensor.shape):
        return None
    blocks = list(zip(_split_into_blocks(base), _split_into_blocks(tensor), strict=True))
    # With most values changed, as in float32, coding them would take longer than sending what it saves.
    if 2 * sum(np.count_nonzero(old != new) for old, new in blocks) > tensor.numel():
        return None
    codec, delta = pa.Codec("zstd", 1), bytearray()
    for old, new in blocks:
        positions = np.flatnonzero(old != new)
        gaps = (np.diff(positions, prepend=-1) - 1).astype(_GAP)
        planes = _to_byte_planes(gaps) + _to_byte_planes(old[positions] ^ new[positions])
        payload = codec.compress(planes, asbytes=True) if planes else b""
        delta += _RECORD_HEADER.pack(len(positions), len(payload)) + payload
    return torch.frombuffer(delta, dtype=torch.uint8) if len(delta) < tensor.nbytes else None


def apply_delta(base: Tensor, delta: Tensor) -> Tensor:
    """A copy of `base` with a delta's changes. Raises ValueError, with the cause, if the delta is malformed."""
    tensor = torch.from_numpy(_view_bits(base).copy()).view(base.dtype).view(base.shape)
    codec, rest = pa.Codec("zstd"), delta.numpy().data
    for block in _split_into_blocks(tensor):
        if len(rest) < _RECORD_HEADER.size:
            raise ValueError("it ends before the tensor does")
        num_changed, num_bytes = _RECORD_HEADER.unpack_from(rest)
        payload, rest = rest[_RECORD_HEADER.size :][:num_bytes], rest[_RECORD_HEADER.size + num_bytes :]
        if len(payload) < num_bytes:
            raise ValueError("it ends before the tensor does")
        if num_changed > len(block):
            raise ValueError(f"it changes {num_changed} values of {len(block)}")
        try:
            planes = codec.decompress(payload, num_changed * (_GAP.itemsize + block.itemsize), asbytes=True)
        except OSError:
            raise ValueError(f"a block is not Zstandard data for {num_changed} changed values") from None
        gaps_end = num_changed * _GAP.itemsize
        positions = np.cumsum(_from_byte_planes(planes[:gaps_end], _GAP).astype(np.int64) + 1) - 1
        if num_changed and positions[-1] >= len(block):
            raise ValueError("it changes a position past the end of its block")
        block[positions] ^= _from_byte_planes(planes[gaps_end:], block.dtype)
    if len(rest):
        raise ValueError("it goes on after the tensor ends")
    return tensor


def _view_bits(tensor: Tensor) -> np.ndarray:
    """A contiguous tensor's values as a flat array of unsigned integers, which shares its memory."""
    return tensor.view(-1).view(torch.uint8).numpy().view(f"<u{tensor.itemsize}")


def _split_into_blocks(tensor: Tensor) -> Iterator[np.ndarray]:
    bits = _view_bits(tensor)
    return (bits[start : start + _BLOCK_VALUES] for start in range(0, len(bits), _BLOCK_VALUES))


def _to_byte_planes(values: np.ndarray) -> bytes:
    """Every value's first byte, then every second byte, and so on. The high ones are runs of zeros."""
    return values.view(np.uint8).reshape(-1, values.itemsize).T.tobytes()


def _from_byte_planes(planes: bytes, dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(planes, np.uint8).reshape(dtype.itemsize, -1).T.copy().view(dtype).reshape(-1)
