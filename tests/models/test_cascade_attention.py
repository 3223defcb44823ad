"""The packed row of any prefix tree, and cascade attention over it on stand-ins for the flash kernels."""

import random
from types import SimpleNamespace

import pytest
import torch

from tests.support import flash_stand_ins
from tests.support.gradients import gradients
from tests.support.matrices import more
from verl_like import Batch
from verl_like.models.context_parallel.sharding import ContextParallel
from verl_like.models.packing import PrefixTree
from verl_like.platforms import flash, get_platform
from verl_like.platforms.attention import AttentionOptions
from verl_like.platforms.flash import cascade

CPU = torch.device("cpu")


def random_batch(seed):
    """Prompts that continue parts of earlier sequences, from so few ids that responses often begin alike."""
    rng, prompts, responses = random.Random(seed), [], []

    def ids(most):
        return [rng.choice([-(2**40), 1, 256]) for _ in range(rng.randint(1, most))]

    for _ in range(rng.randint(1, 6)):
        earlier = rng.choice([[], *(prompt + response for prompt, response in zip(prompts, responses, strict=True))])
        prompt = earlier[: rng.randint(len(earlier) // 2, len(earlier))] + ids(8)
        for _ in range(rng.randint(1, 3)):
            prompts.append(prompt)
            responses.append(ids(8))
    return Batch.from_token_ids(prompts, responses)


def list_prefixes(batch):
    """Every distinct prefix of the rows' inputs, sorted. Each ends in one token of the packed row."""
    rows = [(*row["prompt_ids"], *row["response_ids"][:-1]) for row in batch.to_dicts()]
    return sorted({ids[:length] for ids in rows for length in range(1, len(ids) + 1)})


def attend_under_a_mask(query, key, value, prefixes, options):
    window = options.window or 10**6
    mask = torch.tensor([[q[: len(k)] == k and len(q) - len(k) < window for k in prefixes] for q in prefixes])
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * options.scale
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~mask, -torch.inf).softmax(-1), value)


def count_keys_of_each_call(monkeypatch, prompts, responses, window=None):
    calls = flash_stand_ins.install(monkeypatch, 3)
    tree = PrefixTree(Batch.from_token_ids(prompts, responses))
    heads = torch.zeros(tree.num_tokens, 1, 8)
    next(flash.find_kernels())[1](heads, heads, heads, tree.build_varlen_metadata(CPU), AttentionOptions(1.0, window))
    return calls


def test_the_packed_row_has_each_distinct_prefix_once_in_sorted_order():
    for batch in map(random_batch, range(30)):
        tree, prefixes = PrefixTree(batch), list_prefixes(batch)
        assert tree.token_ids.tolist() == [prefix[-1] for prefix in prefixes]
        assert tree.positions.tolist() == [len(prefix) - 1 for prefix in prefixes]
        rows = [(tuple(row["prompt_ids"]), row["response_ids"]) for row in batch.to_dicts()]
        contexts = [(*prompt, *response[:length]) for prompt, response in rows for length in range(len(response))]
        assert [prefixes[index] for index in tree.logit_indices] == contexts


@pytest.mark.parametrize(
    ("version", "window", "softcap"), [(4, None, None), (3, 12, 2.0), (2, 1, None), more(4, 12, 2.0), more(2, 12, 2.0)]
)
@pytest.mark.parametrize("seeds", [range(15), more(range(15, 300))])
def test_cascade_attention_equals_attention_under_the_trees_mask(monkeypatch, version, window, softcap, seeds):
    """The heads are GQA's, and the values narrower than the keys as under MLA."""
    monkeypatch.setattr(cascade, "_MIN_SHARED_KEYS", 3)
    calls, options = flash_stand_ins.install(monkeypatch, version), AttentionOptions(0.4, window, softcap)
    (_, kernel), most_calls = next(flash.find_kernels()), 0
    torch.manual_seed(0)
    for batch in map(random_batch, seeds):
        prefixes, varlen = list_prefixes(batch), PrefixTree(batch).build_varlen_metadata(CPU)
        inputs = [torch.randn(len(prefixes), *shape, requires_grad=True) for shape in ((4, 8), (2, 8), (2, 6))]
        calls.clear()
        actual, expected = kernel(*inputs, varlen, options), attend_under_a_mask(*inputs, prefixes, options)
        pairs = (actual, gradients(actual, inputs)), (expected, gradients(expected, inputs))
        torch.testing.assert_close(*pairs, atol=1e-4, rtol=1e-4)
        most_calls = max(most_calls, len(calls))
    assert most_calls >= {None: 4, 12: 2, 1: 1}[window]


def test_the_rings_kv_blocks_share_their_keys_too(monkeypatch):
    monkeypatch.setattr(cascade, "_MIN_SHARED_KEYS", 2)
    calls, options, reference = flash_stand_ins.install(monkeypatch, 4), AttentionOptions(0.4), get_platform("cpu")
    (_, kernel), num_blocks = next(flash.find_kernels()), 0
    ring = ContextParallel(SimpleNamespace(rank=lambda: 1, size=lambda: 3), "ring")
    torch.manual_seed(0)
    for batch in map(random_batch, range(6)):
        shard = ring.pack_and_shard(batch, reference, CPU)
        for rows, varlen in filter(None, (shard._build_block_metadata(kv_rank, None) for kv_rank in range(3))):
            inputs = torch.randn(len(rows), 4, 8), *torch.randn(2, len(shard.token_ids), 2, 8), varlen, options
            expected = reference.attention_with_lse(*inputs)
            torch.testing.assert_close(kernel.forward(*inputs), expected)
            merged = torch.randn_like(expected[0]), expected[1] + 0.5, torch.randn_like(expected[0])
            expected_grads = reference.attention_with_lse_backward(*inputs, *merged)
            torch.testing.assert_close(kernel.backward(*inputs, *merged), expected_grads)
            num_blocks += 1
    assert len(calls) > 1.5 * num_blocks


@pytest.mark.parametrize("window", [None, 200])
def test_each_shared_key_is_read_once_however_many_responses_there_are(monkeypatch, window):
    system_prompt = [1] * 60
    for samples in (2, 6):
        prompts = [system_prompt + [number] * 20 for number in (2, 3, 4) for _ in range(samples)]
        responses = [[number] * 11 for number in range(len(prompts))]
        num_tokens, num_fillers = 60 + 3 * 20 + len(prompts) * 10, 2
        calls = count_keys_of_each_call(monkeypatch, prompts, responses, window)
        assert calls == [num_tokens, 60, 3 * 20 + num_fillers]


def test_a_sequence_that_outgrows_the_window_copies_only_what_it_sees_of_its_prompt(monkeypatch):
    responses = [[number] * 11 for number in range(4)]
    assert count_keys_of_each_call(monkeypatch, [[9] * 100] * 4, responses, window=8) == [100 + 4 * 10 + 3 * 7]


def test_unshared_sequences_take_one_call_with_no_gather():
    tree = PrefixTree(Batch.from_token_ids([[1] * 30, [2] * 20], [[3] * 9, [4] * 5]))
    (only,) = cascade.plan_cascade(tree.build_varlen_metadata(CPU), None)
    assert only.key_index is None and [each.tolist() for each in only.cu_seqlens] == [[0, 38, 62]] * 2


def test_responses_that_begin_alike_take_no_further_pass(monkeypatch):
    responses = [[5] * number + [6] * 20 for number in range(8)]
    assert count_keys_of_each_call(monkeypatch, [[1] * 100] * 8, responses)[1:] == [100]


def test_a_short_system_prompt_is_copied_for_each_prompt_and_saves_its_pass(monkeypatch):
    prompts = [[1] * 16 + [number] * 100 for number in (2, 3) for _ in range(4)]
    responses = [[number] * 150 for number in range(8)]
    assert count_keys_of_each_call(monkeypatch, prompts, responses)[1:] == [2 * 116 + 1]


def test_a_deep_tree_takes_a_bounded_number_of_passes():
    prompts = [[2] * 20 * turn for turn in range(1, 200)]
    tree = PrefixTree(Batch.from_token_ids(prompts, [[1] * 20] * len(prompts)))
    passes = cascade.plan_cascade(varlen := tree.build_varlen_metadata(CPU), None)
    assert len(passes) == 5 and sum(each.num_keys for each in passes) < sum(varlen.seqlens_k) / 4


def test_the_newest_library_that_is_installed_comes_first(monkeypatch):
    flash_stand_ins.install(monkeypatch, 2, 3)
    assert list(dict(flash.find_kernels()))[:3] == ["FlashAttention 3", "FlashAttention 2", "torch's flash attention"]


@pytest.mark.parametrize("window", [None, 4096])
@pytest.mark.parametrize("broken", [None, "forward", "backward"])
def test_the_check_covers_the_shared_passes(monkeypatch, window, broken):
    flash_stand_ins.install(monkeypatch, 3)
    _, kernel = next(flash.find_kernels())
    if broken:
        original = getattr(kernel.library, broken)

        def without_scores_if_shared(*given):
            *tensors, arguments = given
            return original(*tensors, arguments if arguments.causal else arguments._replace(scale=0.0))

        setattr(kernel.library, broken, without_scores_if_shared)
    like = [torch.zeros(1, heads, 16, dtype=torch.bfloat16) for heads in (4, 2, 2)]
    error = get_platform("cuda").check_attention_kernel(kernel, *like, AttentionOptions(1.0, window))
    assert "off by" in error if broken else error is None
