"""Sinks, chunks and selected keys in the varlen and paged kernels, against the formula under a dense mask."""

from dataclasses import replace

import pytest
import torch

from tests.support.gradients import gradients
from tests.support.matrices import only
from verl_like.platforms import attention
from verl_like.platforms.attention import AttentionOptions, BlockSizes, VarlenMetadata
from verl_like.platforms.kernels import BLOCK_SIZE, PagedKVCache
from verl_like.platforms.sparse_attention import Indexer, select_paged_keys, select_varlen_keys

pytestmark = pytest.mark.contract

KINDS = ["sinks", "sinks window softcap", "chunks", "chunks sinks", "sparse", "sparse sinks"]
WINDOW, CHUNK_SIZE, TOP_K, SCALE, SOFTCAP = 9, 14, 11, 0.3, 2.0
# A prompt, two responses to it, one that goes on from a part of the first, and a sequence of one token.
PROMPT = list(range(37))
PATHS = [PROMPT, [*PROMPT, *range(37, 60)], [*PROMPT, 60], [*PROMPT, 37, 38, *range(61, 70)], [70]]
SEQLENS_Q = [37, 23, 1, 9, 1]
CONTEXTS = [path[: len(path) - back] for path, n in zip(PATHS, SEQLENS_Q, strict=True) for back in reversed(range(n))]
NUM_TOKENS = len(CONTEXTS)


def build_varlen(device):
    return VarlenMetadata(SEQLENS_Q, list(map(len, PATHS)), torch.tensor([at for path in PATHS for at in path]), device)


def build_case(kind, v_head_dim, device, dtype):
    """Return float64 leaves (query, key, value, sinks), the first three for a kernel, its options, and the result."""
    torch.manual_seed(0)
    shapes = (NUM_TOKENS, 6, 16), (NUM_TOKENS, 2, 16), (NUM_TOKENS, 2, v_head_dim), (6,)
    query, key, value, sinks = leaves = [torch.randn(shape).to(dtype).double().requires_grad_() for shape in shapes]
    seen, selected = torch.zeros(NUM_TOKENS, NUM_TOKENS, dtype=torch.bool), torch.full((NUM_TOKENS, TOP_K), -1)
    for token, context in enumerate(CONTEXTS):
        positions = torch.arange(len(context))
        if "window" in kind:
            positions = positions[-WINDOW:]
        if "chunks" in kind:
            positions = positions[positions // CHUNK_SIZE == positions[-1] // CHUNK_SIZE]
        if "sparse" in kind:
            positions = selected[token, : len(context)] = torch.randperm(len(context))[:TOP_K]
        seen[token, torch.tensor(context)[positions]] = True
    scores = torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(3, 1)) * SCALE
    weights = (SOFTCAP * (scores / SOFTCAP).tanh() if "softcap" in kind else scores).exp() * seen
    total = weights.sum(-1, keepdim=True) + sinks.exp()[:, None, None] * ("sinks" in kind)
    expected = torch.einsum("hqk,khd->qhd", weights / total, value.repeat_interleave(3, 1))
    *qkv, sinks = (leaf.to(dtype).to(device) for leaf in leaves)
    options = AttentionOptions(
        SCALE,
        window=WINDOW if "window" in kind else None,
        softcap=SOFTCAP if "softcap" in kind else None,
        chunk_size=CHUNK_SIZE if "chunks" in kind else None,
        sinks=sinks if "sinks" in kind else None,
        selected_keys=selected.int().to(device) if "sparse" in kind else None,
    )
    return leaves[: 3 + ("sinks" in kind)], qkv, options, expected


def to_paged(rows, device):
    """Put `[NUM_TOKENS, ...]` in a cache whose unwritten slots hold NaN. Also return the tables, rows and lengths."""
    tables = torch.randperm(4 * len(PATHS), generator=torch.Generator().manual_seed(0)).view(-1, 4).int()
    cached = rows.new_full((tables.numel() * BLOCK_SIZE, *rows.shape[1:]), torch.nan)
    for path, blocks in zip(PATHS, tables, strict=True):
        cached[(blocks[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)).flatten()[: len(path)]] = rows[path]
    seq_indices = torch.arange(len(PATHS)).repeat_interleave(torch.tensor(SEQLENS_Q))
    return [each.to(device) for each in (cached, tables, seq_indices, torch.tensor(list(map(len, CONTEXTS))))]


def assert_close(actual, expected, dtype):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.cpu().double() - theirs).norm() < (1e-5 if dtype == torch.float32 else 0.03) * theirs.norm()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "v_head_dim"), [(torch.float32, 8), (torch.bfloat16, 8), (torch.bfloat16, 24)])
def test_varlen_attention_and_its_gradients(platform, monkeypatch, caplog, kind, dtype, v_head_dim):
    monkeypatch.setattr(platform, "attention_blocks", BlockSizes(16, 16))
    monkeypatch.setattr(attention, "_MAX_KEYS_WITHOUT_RECOMPUTE", 32)
    leaves, qkv, options, expected = build_case(kind, v_head_dim, platform.device, dtype)
    actual = platform.attention(*qkv, build_varlen(platform.device), options).cpu().double()
    assert_close([actual, *gradients(actual, leaves)], [expected, *gradients(expected, leaves)], dtype)
    assert "softcap" in kind or "failed their check" not in caplog.text  # Torch's own flash kernel has no soft cap.


@pytest.mark.triton
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", only([torch.float32], [torch.float32, torch.bfloat16]))
@torch.no_grad()
def test_paged_attention(platform, caplog, kind, dtype):
    _, qkv, options, expected = build_case(kind, 8, platform.device, dtype)
    (keys, *_), (values, tables, rows, lengths) = (to_paged(each.cpu(), platform.device) for each in qkv[1:])
    tokens = torch.tensor([0, 5, 13, 14, 36, 59, 60, 69, 70], device=platform.device)
    if options.selected_keys is not None:
        options = replace(options, selected_keys=options.selected_keys[tokens])
    heads_first = (each.transpose(0, 1).contiguous() for each in (keys, values))
    cache = PagedKVCache(*heads_first, tables, rows[tokens], lengths[tokens])
    actual = platform.kernels.paged_attention(qkv[0][tokens], cache, options)
    if actual is None and platform.device.type not in ("cpu", "cuda"):
        pytest.skip("this platform has no such kernel")
    assert_close(actual, expected[tokens.cpu()], dtype)


def test_the_best_keys_of_a_tokens_own_sequence_are_selected_and_the_earliest_of_equals(platform):
    torch.manual_seed(0)
    device, sizes, pairs = platform.device, BlockSizes(8, 8, max_pairs=512, bucket_multiples=(8, 16)), []
    queries, keys = torch.randint(-1, 2, (2, NUM_TOKENS, 4)).float()
    expected = []
    for query, context in zip(queries, CONTEXTS, strict=True):
        scores = (keys[context] @ query).tolist()
        best = sorted(range(len(context)), key=lambda position: -scores[position])[:TOP_K]
        expected.append(best + [-1] * (TOP_K - len(best)))

    def score(tokens, block_keys):
        pairs.append(tokens.numel() * block_keys.shape[1])
        return queries.to(device)[tokens] @ block_keys.mT

    indexer, varlen = Indexer(None, score, TOP_K), build_varlen(device)
    assert select_varlen_keys(indexer, keys.to(device), varlen, sizes).tolist() == expected
    part = select_varlen_keys(indexer, keys.to(device), varlen.slice_queries(30, 65), sizes, first_token=30)
    assert part.tolist() == expected[30:65]
    cached, tables, rows, lengths = to_paged(keys, device)
    assert select_paged_keys(indexer, cached, tables[rows], lengths, sizes).tolist() == expected
    assert max(pairs) < 2 * sizes.max_pairs
