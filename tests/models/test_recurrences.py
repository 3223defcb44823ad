"""Each recurrence against its formula, applied one token at a time to one sequence at a time."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests.support.matrices import more, only
from verl_like.batch import Batch
from verl_like.models.packing import PrefixTree
from verl_like.models.recurrent import chunked
from verl_like.models.recurrent.conv import CausalConv
from verl_like.models.recurrent.linear_attention import SSD, GatedDeltaRule
from verl_like.models.recurrent.metadata import ScanMetadata
from verl_like.models.recurrent.selective_scan import SelectiveScan

CPU = torch.device("cpu")
KINDS = ["conv", "dilated_conv", "ssd", "delta_rule", "channel_delta_rule", "selective_scan"]


def build_case(kind, num_tokens, num_heads=4, key_dim=8, value_dim=6):
    """Return a recurrence, its inputs and weights, and its formula for one sequence."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    if kind.endswith("conv"):
        dilation, weight, bias = 1 + (kind == "dilated_conv"), normal(num_heads, 4), normal(num_heads)

        def convolve(x):
            padded = F.pad(x.T, (3 * dilation, 0))
            return F.conv1d(padded, weight[:, None], bias, dilation=dilation, groups=num_heads).T

        return CausalConv(weight, bias, dilation), [normal(num_tokens, num_heads)], [weight, bias], convolve

    if kind == "selective_scan":
        rates = -normal(num_heads, key_dim).abs()

        def select(*inputs):
            state, outputs = 0, []
            for x, dt, query, key in zip(*inputs, strict=True):
                state = (dt[:, None] * rates).exp() * state + torch.outer(dt * x, key[0])
                outputs.append(state @ query[0])
            return torch.stack(outputs)

        x, dt = normal(num_tokens, num_heads), normal(num_tokens, num_heads).abs() / 8
        return SelectiveScan(rates), [x, dt, *normal(2, num_tokens, 1, key_dim).clone()], [rates], select

    def attend(*inputs):
        state, outputs = torch.zeros(num_heads, key_dim, value_dim), []
        for value, query, key, log_decay, *beta in zip(*inputs, strict=True):
            query, key = query.repeat_interleave(2, 0), key.repeat_interleave(2, 0)
            state = state * log_decay.exp().view(num_heads, -1, 1)
            if beta:
                query, key = F.normalize(query) / key_dim**0.5, F.normalize(key)
                value = beta[0][:, None] * (value - torch.einsum("hk,hkv->hv", key, state))
            state = state + torch.einsum("hk,hv->hkv", key, value)
            outputs.append(torch.einsum("hk,hkv->hv", query, state))
        return torch.stack(outputs)

    decays = (key_dim,) if kind == "channel_delta_rule" else ()
    inputs = [normal(num_tokens, num_heads, value_dim), *(normal(num_tokens, num_heads // 2, key_dim) for _ in "qk")]
    inputs.append(-normal(num_tokens, num_heads, *decays).abs() / 16)
    if kind == "ssd":
        return SSD(), inputs, [], attend
    return GatedDeltaRule(), [*inputs, normal(num_tokens, num_heads).sigmoid()], [], attend


def build_tree(scale=1):
    """A tree that branches at the first token, inside chunks, at their edges, and many times over."""
    prompt, trunk = [1] * 14 * scale, [2] * 24 * scale
    responses = [[*trunk[: length * scale], 3 + length, 4, 5] for length in (0, 1, 2, 3, 9, 18, 23)]
    prompts = [prompt] * len(responses) + [[1, 6], [7]]
    return ScanMetadata(PrefixTree(Batch.from_token_ids(prompts, [*responses, [8] * 18, [9]])).segments, CPU)


def run_with_gradients(run, inputs, weights):
    leaves = [each.requires_grad_() for each in (*inputs, *weights)]
    output = run(inputs)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return [output, *torch.autograd.grad(output, leaves, upstream.to(output.dtype))]


def apply_formula(formula, inputs, metadata):
    return torch.cat([formula(*(each[path] for each in inputs))[start:] for path, start in metadata.segments])


@pytest.mark.parametrize("kind", only(["conv", "delta_rule", "selective_scan"], KINDS))
def test_a_scan_over_a_prefix_tree_has_the_outputs_and_gradients_of_its_formula(kind, monkeypatch):
    metadata = build_tree()
    recurrence, inputs, weights, formula = build_case(kind, metadata.num_tokens)
    expected = run_with_gradients(lambda inputs: apply_formula(formula, inputs, metadata), inputs, weights)

    def check():
        actual = run_with_gradients(lambda inputs: recurrence.scan(inputs, metadata)[0], inputs, weights)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)

    check()
    if isinstance(recurrence, chunked.ChunkedRecurrence):
        monkeypatch.setattr(chunked, "_MAX_ELEMENTS_WITHOUT_RECOMPUTE", 0)
        for num_chunks in 1, 3, 9:  # Stages of part of a level, of one level, and of several.
            elements = num_chunks * recurrence.get_chunk_size(inputs) * recurrence.count_intermediates(inputs)
            monkeypatch.setattr(chunked, "_MAX_STAGE_ELEMENTS", elements)
            check()


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["ssd", "delta_rule", "channel_delta_rule"])
def test_heads_of_a_real_size_have_the_outputs_and_gradients_of_their_formula(kind):
    """These take chunks of 64 tokens, and are recomputed."""
    metadata = build_tree(scale=4)
    recurrence, inputs, _, formula = build_case(kind, metadata.num_tokens, key_dim=128, value_dim=64)
    expected = run_with_gradients(lambda inputs: apply_formula(formula, inputs, metadata), inputs, [])
    actual = run_with_gradients(lambda inputs: recurrence.scan(inputs, metadata)[0], inputs, [])
    for one, other in zip(actual, expected, strict=True):
        assert (one - other).norm() < 1e-5 * other.norm()


@pytest.mark.parametrize("max_stage_elements", [1, 2**27])
@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_scans_and_steps_continue_from_each_others_states(kind, max_stage_elements, monkeypatch):
    monkeypatch.setattr(chunked, "_MAX_STAGE_ELEMENTS", max_stage_elements)
    pieces = [[20, 1, 16], [1, 1, 1], [2, 33, 1], [1, 1, 1]]  # Each pass's number of tokens of three sequences.
    lengths = [sum(each) for each in zip(*pieces, strict=True)]
    recurrence, inputs, _, formula = build_case(kind, sum(lengths))
    expected = apply_formula(formula, inputs, ScanMetadata.from_lengths(lengths, CPU))
    rows = torch.arange(sum(lengths)).split(lengths)
    rows = [sequence.split(sizes) for sequence, sizes in zip(rows, zip(*pieces, strict=True), strict=True)]

    states = recurrence.new_states(inputs, 3)
    for sizes, *parts in zip(pieces, *rows, strict=True):
        index = torch.cat(parts)
        if len(index) == 3:
            output = recurrence.step([each[index] for each in inputs], states)
        else:
            metadata = ScanMetadata.from_lengths(sizes, CPU)
            output, states = recurrence.scan([each[index] for each in inputs], metadata, states)
        torch.testing.assert_close(output, expected[index], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", [more("ssd"), "delta_rule", more("channel_delta_rule")])
def test_a_decay_that_underflows_leaves_outputs_and_gradients_finite(kind):
    metadata = build_tree()
    recurrence, inputs, _, formula = build_case(kind, metadata.num_tokens)
    inputs[3][::5] = -200.0
    expected = run_with_gradients(lambda inputs: apply_formula(formula, inputs, metadata), inputs, [])
    actual = run_with_gradients(lambda inputs: recurrence.scan(inputs, metadata)[0], inputs, [])
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_an_overflow_in_one_sequence_reaches_no_other(kind):
    metadata = ScanMetadata.from_lengths([5, 20, 3], CPU)
    recurrence, inputs, _, _ = build_case(kind, metadata.num_tokens)
    inputs[0][5:25] = torch.inf
    is_finite = recurrence.scan(inputs, metadata)[0].flatten(1).isfinite().all(1)
    assert is_finite.tolist() == [True] * 5 + [False] * 20 + [True] * 3


def test_the_state_advances_once_for_each_chunk_of_the_longest_sequence_however_often_the_tree_branches():
    responses = [[2] * length + [3] * (65 - length) for length in range(64)]  # Each branches off the one before.
    metadata = ScanMetadata(PrefixTree(Batch.from_token_ids([[1] * 16] * 64, responses)).segments, CPU)
    _, inputs, _, _ = build_case("delta_rule", metadata.num_tokens)
    with mock.patch.object(GatedDeltaRule, "advance", autospec=True, side_effect=GatedDeltaRule.advance) as advance:
        GatedDeltaRule().scan(inputs, metadata)
    assert advance.call_count == (16 + 64) // GatedDeltaRule().get_chunk_size(inputs)


@pytest.mark.exhaustive
def test_a_scan_of_qwen3_5s_size_saves_little_more_than_its_inputs():
    batch = Batch.from_token_ids([[1] * 1000] * 8, [[2 + row] * 1000 for row in range(8)])
    meta = torch.device("meta")
    metadata = ScanMetadata(PrefixTree(batch).segments, meta)
    shapes = [(32, 128), (16, 128), (16, 128), (32,), (32,)]
    inputs = [torch.empty(metadata.num_tokens, *shape, dtype=torch.bfloat16, device=meta) for shape in shapes]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        GatedDeltaRule().scan([each.requires_grad_() for each in inputs], metadata)
    assert 1 < sum(each.nbytes for each in saved) / sum(each.nbytes for each in inputs) < 2.25
