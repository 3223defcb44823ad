"""The flat shards of Megatron's distributed optimizer, as slices of whole tensors."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.data())
def test_megatrons_flat_range_is_a_few_boxes(shape, data):
    pytest.importorskip("megatron.core")
    from verl_like.training.megatron.optimizer_state import split_flat_range

    start, stop = sorted(data.draw(st.integers(0, math.prod(shape))) for _ in range(2))
    whole, found = torch.arange(math.prod(shape)).view(shape), list(split_flat_range(shape, start, stop))
    pieces = [whole[tuple(slice(at, at + size) for at, size in zip(*box, strict=True))] for box in found]
    assert [tuple(piece.shape) for piece in pieces] == [size for _, size in found] and len(found) < 2 * len(shape)
    assert [entry for piece in pieces for entry in piece.flatten().tolist()] == list(range(start, stop))
