"""Handles to arrays that travel by reference, in a single process."""

import pickle

import numpy as np
import pytest
import torch

from verl_like.batch import Batch
from verl_like.batch.references import Bulk, attachments, join_tensor, split_tensor
from verl_like.batch.routed_experts import ROUTED_EXPERTS, pack_routed_experts, routed_prompt_keys, share_prompt_part


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_handles_follow_their_rows_and_stay_out_of_a_calls_pickle(dtype):
    batch = Batch.from_token_ids([[1]] * 3, [[2], [2, 3, 4], [2, 3]])
    batch["tensor"] = torch.randn(batch.token_count, 4096).to(dtype)
    batch["handles"] = split_tensor(batch["tensor"], batch.lengths.tolist())
    batch = Batch.concat([batch.select([2, 0]), batch.filter([False, True, True])])
    with attachments() as attached:
        sent = pickle.dumps(batch["handles"])
    assert len(sent) < 1000 and len(attached) == 1
    with attachments(attached):
        received = pickle.loads(sent)
    for handles in (received, pickle.loads(pickle.dumps(batch["handles"]))):
        torch.testing.assert_close(join_tensor(handles), batch["tensor"], rtol=0, atol=0)


def test_the_controller_plans_from_digests_as_it_would_from_the_experts(monkeypatch):
    prompt, *responses = np.random.default_rng(0).integers(8, size=(4, 5, 3, 2), dtype=np.uint8)
    rerouted = np.concatenate([prompt[:3], prompt[3:] + 1])
    records = [(prompt, responses[0]), (prompt, responses[1]), (rerouted, responses[2])]
    packed = pack_routed_experts([(record, 6) for record in records])
    for handles, record in zip(packed, records, strict=True):
        np.testing.assert_array_equal(np.concatenate(handles), np.concatenate(record), strict=True)
    assert len(packed[0][0].bulk.load()) == 5 * 5  # Two prompts' parts, and three responses'.

    batch = Batch.from_token_ids([[1, 2, 3, 4]] * 3, [[5] * 7] * 3)  # The request's input had one more token.
    batch[ROUTED_EXPERTS] = records
    expected, seen = routed_prompt_keys(batch), {}
    monkeypatch.delattr(Bulk, "load")
    batch[ROUTED_EXPERTS] = [share_prompt_part(handles, 4, seen) for handles in packed]
    assert routed_prompt_keys(batch) == expected and len(set(expected)) == len(seen) == 2
