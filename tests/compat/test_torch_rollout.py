"""The reference count of a tensor's storage."""

import torch

from verl_like.compat.torch_rollout import count_storage_references


def test_each_live_view_is_one_reference_to_the_storage():
    buffer = torch.zeros(8)
    alone = count_storage_references(buffer)
    view = buffer[2:]
    assert count_storage_references(buffer) == alone + 1
    del view
    assert count_storage_references(buffer) == alone
