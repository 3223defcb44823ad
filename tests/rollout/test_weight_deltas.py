"""The coding of weight deltas."""

import struct

import pyarrow as pa
import pytest
import torch

from verl_like.rollout.transports import delta as deltas
from verl_like.rollout.transports.delta import apply_delta, compute_checksum, encode_delta


def bits(tensor):
    return tensor.reshape(-1).view(torch.uint8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_delta_gives_the_same_bits_across_blocks_and_for_nan_and_minus_zero(dtype, monkeypatch):
    monkeypatch.setattr(deltas, "_BLOCK_VALUES", 1000)
    base = torch.randn(50, 70, generator=torch.Generator().manual_seed(0)).to(dtype)
    base.view(-1)[:3] = torch.tensor([0.0, torch.nan, torch.nan])
    tensor, before = base.clone(), base.clone()
    tensor.view(-1)[[0, 999, 1000, 3499]] = torch.tensor([-0.0, torch.nan, torch.inf, 7], dtype=dtype)
    bits(tensor)[dtype.itemsize] ^= 1  # Another NaN.
    rebuilt = apply_delta(base, encode_delta(base, tensor))
    assert (rebuilt.dtype, rebuilt.shape) == (dtype, base.shape) and torch.equal(bits(rebuilt), bits(tensor))
    assert torch.equal(bits(base), bits(before))
    assert compute_checksum(rebuilt) == compute_checksum(tensor) != compute_checksum(base)
    assert len(encode_delta(base, base)) == 4 * 8


def test_a_tensor_goes_whole_if_most_of_it_changed_or_it_is_tiny_or_of_another_type():
    base = torch.linspace(1, 2, 1000)
    assert encode_delta(base, base + 1e-6) is None
    assert encode_delta(base[0], base[0]) is None
    assert encode_delta(base.bfloat16(), base.half()) is None


def test_adamw_at_a_learning_rate_of_1e_6_changes_at_most_a_fifth_of_the_bytes():
    """Weights as small as a large model's, since the smaller a weight is, the sooner its bfloat16 bits change."""
    generator = torch.Generator().manual_seed(0)
    master = (0.01 * torch.randn(256, 256, generator=generator)).requires_grad_()
    optimizer = torch.optim.AdamW([master], lr=1e-6)
    master.grad = torch.randn(256, 256, generator=generator)  # With one gradient, every step has the full length.
    served = master.detach().bfloat16()
    for _ in range(5):
        optimizer.step()
        delta = encode_delta(served, trained := master.detach().bfloat16())
        assert (served != trained).any() and len(delta) <= trained.nbytes / 5
        served = apply_delta(served, delta)
        assert torch.equal(bits(served), bits(trained))


def record(num_changed, planes):
    payload = pa.compress(planes, "zstd", asbytes=True)
    return struct.pack("<II", num_changed, len(payload)) + payload


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\0", "ends before"),
        (record(1, bytes(6))[:-1], "ends before"),
        (record(1, bytes(6)) + b"\0", "goes on after"),
        (record(2**32 - 1, bytes(6)), "4294967295 values of 10"),
        (record(1, bytes(2**20)), "not Zstandard data for 1"),
        (record(2, bytes(6)), "not Zstandard data for 2"),
        (record(1, struct.pack("<IH", 10, 1)), "past the end"),
    ],
    ids=range(7),
)
def test_a_malformed_delta_is_told_why(content, cause):
    with pytest.raises(ValueError, match=cause):
        apply_delta(torch.zeros(10, dtype=torch.bfloat16), torch.frombuffer(bytearray(content), dtype=torch.uint8))
