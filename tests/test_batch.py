"""Batch's columns and reductions, and the planning of its micro-batches."""

import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from verl_like import Batch
from verl_like.cluster.micro_batches import MicroBatchSpec, plan_micro_batches


def example():
    batch = Batch.from_token_ids([[1], [1], [2, 3]], [[4, 5, 6], [], [7, 8]], [[1, 0, 1], [], [1, 1]])
    batch["score"], batch["text"] = torch.tensor([10.0, 20, 30]), ["a", "b", "c"]
    batch["values"] = torch.arange(6.0)
    return batch


def test_columns_follow_their_rows():
    picked = pickle.loads(pickle.dumps(example().select([2, 0])))
    assert picked["response_ids"].tolist() == [7, 8, 4, 5, 6]
    assert picked["values"].tolist() == [4, 5, 0, 1, 2]
    assert (picked["score"].tolist(), picked["text"]) == ([30, 10], ["c", "a"])
    assert Batch.concat([picked, example().select([1])])["score"].tolist() == [30, 10, 20]


@pytest.mark.parametrize("rows", [[0, 1, 2, 3], [3, 1, 2], [-1, 0], [2, 2], [1], []])
@pytest.mark.parametrize("scale", [1, 400], ids=["indexed", "sliced"])
def test_short_and_long_runs_of_tokens_are_read_and_written_alike(rows, scale):
    lengths = [2 * scale, scale, 3 * scale + 1, 2 * scale]
    batch = Batch.from_token_ids([[1]] * 4, [[7] * length for length in lengths])
    batch["hidden"] = hidden = torch.rand(batch.token_count, 2) + 1
    parts = hidden.split(lengths)
    picked = batch.select(rows)["hidden"]
    assert torch.equal(picked, torch.cat([hidden[:0], *(parts[row] for row in rows)]))
    assert picked.untyped_storage() is not hidden.untyped_storage()
    restored = batch.tokens_of(rows).scatter(picked, torch.zeros_like(hidden))
    assert torch.equal(restored, torch.cat([part * (row in rows or row - 4 in rows) for row, part in enumerate(parts)]))


def test_planning_hashes_each_prompt_once():
    hashed = []

    class Prompt(tuple):
        def __hash__(self):
            hashed.append(self)
            return super().__hash__()

    batch = Batch.from_token_ids([[]] * 64, [[7]] * 64)
    batch["prompt_ids"] = [Prompt([row % 2] * 9) for row in range(64)]
    plan = plan_micro_batches(batch, 4, MicroBatchSpec(1000, pp_size=2))
    assert sorted(row for rank in plan for rows in rank for row in rows) == list(range(64)) and len(hashed) == 64


def test_sums_and_means_cover_actions_only():
    batch = example()
    assert batch.sum(batch["values"]).tolist() == [2, 0, 9]
    assert batch.mean(batch["values"]).tolist() == [1, 0, 4.5]
    assert batch.masked(batch["score"]).tolist() == [10, 0, 10, 0, 30, 30]


def test_a_column_of_the_wrong_length_is_refused():
    with pytest.raises(ValueError, match=r"one per sequence \(3\), or a tensor with one per token \(6\)"):
        example()["odd"] = torch.zeros(4)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    pairs=st.lists(st.tuples(st.integers(1, 5), st.integers(1, 40), st.integers(1, 40)), min_size=1, max_size=12),
    ranks=st.integers(1, 5),
    budget=st.integers(1, 200),
)
def test_a_plan_runs_each_row_once_within_the_budget(pairs, ranks, budget):
    prompts = [[prompt] * prompt * 3 for prompt, *_ in pairs for _ in range(2)]
    batch = Batch.from_token_ids(prompts, [[0] * length for _, *lengths in pairs for length in lengths])
    batch["pair"] = torch.arange(len(batch)) // 2
    schedule = plan_micro_batches(batch, ranks, MicroBatchSpec(budget, "pair"))
    micro_batches = [batch.select(rows) for rank in schedule for rows in rank]
    assert len(schedule) == ranks and len({len(rank) for rank in schedule}) == 1
    assert sorted(row for rank in schedule for rows in rank for row in rows) == list(range(len(batch)))
    for micro in micro_batches:
        assert all(len(rows) == 2 for rows in micro.rows_by("pair"))
        assert len(micro) <= 2 or micro.token_count + sum(map(len, set(micro["prompt_ids"]))) <= budget


def test_groups_stay_whole_unless_a_rank_would_idle():
    batch = Batch.from_token_ids([[group] * 50 for group in range(4) for _ in range(4)], [[0] * 10] * 16)
    assert sorted(rows for rank in plan_micro_batches(batch, 2, MicroBatchSpec(100)) for rows in rank) == [
        list(range(n, n + 4)) for n in (0, 4, 8, 12)
    ]
    assert all(rank[0] for rank in plan_micro_batches(batch.select(range(4)), 2, MicroBatchSpec(100)))


def test_groups_with_a_common_prefix_share_a_micro_batch():
    systems = [[1] * 200, [2] * 200] * 2
    batch = Batch.from_token_ids([[*system, n] for n, system in enumerate(systems) for _ in range(2)], [[0] * 10] * 8)
    assert sorted(plan_micro_batches(batch, 1, MicroBatchSpec(250))[0]) == [[0, 1, 4, 5], [2, 3, 6, 7]]


def test_a_rank_with_a_long_sequence_gets_fewer_tokens():
    batch = Batch.from_token_ids([[n] for n in range(21)], [[0] * 999] + [[0] * 99] * 20)
    for linear_to_attention_flops, beside_it in ((1e9, 5), (500, 1)):
        first, _ = plan_micro_batches(
            batch, 2, MicroBatchSpec(10**4, linear_to_attention_flops=linear_to_attention_flops)
        )
        assert first[0][0] == 0 and len(first[0]) == 1 + beside_it


def test_counts_and_spread_values_follow_the_mask_and_the_lengths():
    batch = example()
    assert batch.action_counts.tolist() == [2, 0, 2]
    assert batch.count_nonzero(torch.tensor([0, 1, 0, 1, torch.nan, -1])).tolist() == [0, 0, 2]
    assert batch.count_nonzero(torch.tensor([0.5, 1, 0])).tolist() == [2, 0, 0]
    assert batch.select([]).action_counts.tolist() == []
    for values in (batch["score"], batch["score"].bfloat16(), batch["score"].clone().requires_grad_()):
        spread = batch.spread(values)
        assert spread.tolist() == [10, 10, 10, 20, 30, 30]
        assert (spread.dtype, spread.requires_grad) == (values.dtype, values.requires_grad)
