"""The matmul, RMSNorm, SwiGLU, RoPE and attention kernels, against Transformers' layers and torch in float64."""

import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama import modeling_llama

from tests.support import oracle
from tests.support.gradients import gradients
from verl_like.models.fusion import fuse
from verl_like.platforms import CPU
from verl_like.platforms.attention import AttentionOptions, VarlenMetadata, blocked_attention
from verl_like.platforms.cpu import gemm
from verl_like.platforms.cpu import kernels as cpu_kernels
from verl_like.platforms.kernels import BLOCK_SIZE, Kernels, PagedKVCache

pytestmark = pytest.mark.contract
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
# Under one vector, several and a remainder, and enough to start threads.
SHAPES = pytest.mark.parametrize(("rows", "width"), [(1, 6), (5, 70), (150, 256)])


@pytest.fixture(params=["plain", "the platform's"])
def kernels(request, platform, caplog):
    torch.manual_seed(0)
    torch.set_num_threads(2)
    yield Kernels() if request.param == "plain" else platform.kernels
    torch.set_num_threads(1)
    assert not caplog.get_records("call")


def assert_same(ours, theirs, inputs, dtype, platform):
    given = [each.to(platform.device, dtype).requires_grad_() for each in inputs]
    exact = [each.detach().cpu().double().requires_grad_() for each in given]
    actual, expected = ours(*given), theirs(*exact)
    actual, expected = (actual.float(), *gradients(actual.float(), given)), (expected, *gradients(expected, exact))
    for one, other in zip(actual, expected, strict=True):
        tolerance = (1e-5 if dtype == torch.float32 else 0.02) * other.abs().max().item()
        torch.testing.assert_close(one.cpu().double(), other, atol=tolerance, rtol=0)


@DTYPES
@pytest.mark.parametrize(
    ("rows", "out_features", "in_features"),
    [(1, 1, 1), (7, 5, 3), (33, 192, 64), (1601, 70, 35), (150, 200, 1700), (97, 1100, 4100)],
)
@pytest.mark.parametrize("columns", [slice(None), slice(1, None), slice(None, None, 2)])
def test_a_linear_layer(kernels, platform, dtype, rows, out_features, in_features, columns):
    """Its gradients are matmuls of transposed matrices, whose K is `rows` or `out_features`."""
    inputs, bias = torch.randn(1, rows, in_features + 1), torch.randn(out_features, dtype=dtype)
    assert_same(
        lambda inputs, weight: kernels.linear(inputs[..., columns], weight, bias.to(platform.device)),
        lambda inputs, weight: inputs[..., columns] @ weight.T + bias.double(),
        *([inputs, torch.randn(out_features, inputs[..., columns].shape[-1])], dtype, platform),
    )


@DTYPES
@SHAPES
@pytest.mark.triton
def test_rms_norm(kernels, platform, dtype, rows, width):
    """The input is a slice of a wider matrix, as a fused projection gives it."""
    assert_same(
        lambda inputs, weight: kernels.rms_norm(inputs[..., 3:], weight, 0.1),
        lambda inputs, weight: (
            inputs[..., 3:] / (inputs[..., 3:].square().mean(-1, keepdim=True) + 0.1).sqrt() * weight
        ),
        *([torch.randn(1, rows, width + 3), torch.randn(width)], dtype, platform),
    )


@DTYPES
@SHAPES
@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.triton
def test_swiglu(kernels, platform, dtype, rows, width, size):
    assert_same(
        lambda both: kernels.swiglu(*both.chunk(2, -1)),
        lambda both: both[:, :width] * both[:, :width].sigmoid() * both[:, width:],
        *([size * torch.randn(rows, 2 * width)], dtype, platform),
    )


@DTYPES
@SHAPES
@pytest.mark.triton
def test_rope(kernels, platform, dtype, rows, width):
    angles = torch.randn(rows, width // 2).repeat(1, 2)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    assert_same(
        lambda heads: kernels.apply_rope(heads, cos.to(platform.device), sin.to(platform.device)),
        lambda heads: modeling_llama.apply_rotary_pos_emb(heads, heads, cos.double(), sin.double())[0],
        *([torch.randn(rows, 3, width)], dtype, platform),
    )


@DTYPES
@pytest.mark.parametrize(("head_dim", "v_head_dim", "group_size"), [(8, 8, 1), (64, 64, 3), (128, 128, 7), (96, 72, 2)])
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (20, 2.0), (3, None)])
@pytest.mark.parametrize("copies", [1, 40], ids=["split", "whole"])
@pytest.mark.triton
def test_paged_attention(platform, dtype, head_dim, v_head_dim, group_size, window, softcap, copies):
    """Sequences that share blocks, of which one has a draft. Slots that no token sees hold NaN."""
    torch.manual_seed(0)
    tables = torch.randperm(30).view(3, 10).int()
    tables[1, :2] = tables[0, :2]
    rows, lengths = [0, 1, 2, 2, 2, 0, 1], [37, 160, 16, 17, 18, 1, 65]
    slots = (tables[:, :, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)).flatten(1)
    seen = [slots[row, :length] for row, length in zip(rows, lengths, strict=True)]
    cache = [torch.full((2, 30 * BLOCK_SIZE, size), torch.nan, dtype=dtype) for size in (head_dim, v_head_dim)]
    for each in cache:
        each[:, torch.cat(seen)] = torch.randn(each.shape).to(dtype)[:, torch.cat(seen)]
    query = torch.randn(len(rows), 2 * group_size, head_dim).to(dtype)
    given = query.repeat(copies * 2, 1, 1), *cache, tables, *torch.tensor([rows * copies * 2, lengths * copies * 2])
    on_device, *paged = (each.to(platform.device) for each in given)
    actual = platform.kernels.paged_attention(on_device, PagedKVCache(*paged), AttentionOptions(0.2, window, softcap))
    if actual is None and platform.device.type not in ("cpu", "cuda"):
        pytest.skip("this platform has no such kernel")
    actual = actual.cpu()[-len(rows) :]
    for token, places in enumerate(seen):
        keys, values = (each[:, places[-(window or 999) :]].double().repeat_interleave(group_size, 0) for each in cache)
        scores = torch.einsum("hd,hkd->hk", query[token].double(), keys) * 0.2
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        expected = torch.einsum("hk,hkd->hd", scores.softmax(-1), values)
        torch.testing.assert_close(actual[token].double(), expected, atol=1e-5 if dtype.itemsize == 4 else 0.02, rtol=0)


@DTYPES
@pytest.mark.parametrize("attend", [CPU().attention, blocked_attention], ids=["fused", "blocked"])
@pytest.mark.parametrize(("head_dim", "v_head_dim", "group_size"), [(8, 8, 1), (64, 64, 3), (100, 72, 2), (7, 5, 1)])
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (120, 2.0), (3, None)])
def test_attention_over_shared_prefixes(attend, dtype, head_dim, v_head_dim, group_size, window, softcap, caplog):
    """A prompt, two responses to it, one that goes on from a part of the first, and a sequence of one token."""
    torch.manual_seed(0)
    prompt = list(range(210))
    rows = [prompt, [*prompt, *range(210, 260)], [*prompt, 260], [*prompt, 210, 211, *range(261, 270)], [270]]
    varlen = VarlenMetadata([210, 50, 1, 9, 1], list(map(len, rows)), torch.tensor([at for row in rows for at in row]))
    seen = torch.zeros(271, 271, dtype=torch.bool)
    for row in rows:
        for at, token in enumerate(row):
            seen[token, row[: at + 1][-(window or 999) :]] = True

    def dense(query, key, value):
        scores = torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(group_size, 1)) * 0.2
        scores = (softcap * (scores / softcap).tanh() if softcap else scores).masked_fill(~seen, -torch.inf)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value.repeat_interleave(group_size, 1))

    inputs = [torch.randn(271, *shape) for shape in ((2 * group_size, head_dim), (2, head_dim), (2, v_head_dim))]
    options = AttentionOptions(0.2, window, softcap)
    assert_same(lambda *given: attend(*given, varlen, options), dense, inputs, dtype, CPU())
    assert "is not used" not in caplog.text


@DTYPES
@pytest.mark.parametrize(
    ("rows", "out_features", "in_features"),
    [(1, 5, 3), (13, 192, 64), (64, 200, 1700), (20, 300, 256), (200, 1100, 4100)],
)
@pytest.mark.parametrize("kernels", ["the platform's"], indirect=True)  # For its two threads.
def test_the_gemm_with_packed_weights_is_batch_invariant(kernels, dtype, rows, out_features, in_features):
    if not gemm.is_enabled(dtype):
        pytest.skip("oneDNN packs the weights on this processor")
    inputs = torch.randn(1, rows, in_features + 2, dtype=dtype)[..., 2:]
    weight, bias = torch.randn(out_features, in_features, dtype=dtype), torch.randn(out_features, dtype=dtype)
    linear = gemm.prepack_linear(weight, bias)
    expected = F.linear(inputs.double(), weight.double(), bias.double())
    tolerance = (1e-5 if dtype == torch.float32 else 0.01) * expected.abs().max().item()
    torch.testing.assert_close(linear(inputs).double(), expected, atol=tolerance, rtol=0)
    assert torch.equal(linear(inputs[0, -1]), linear(inputs)[0, -1])


@DTYPES
def test_a_nan_propagates(kernels, platform, dtype):
    """Or a model that has diverged would go on training."""
    broken = torch.tensor([[1.0, torch.nan, 2.0]], dtype=dtype, device=platform.device)
    ones = torch.ones(3, dtype=dtype, device=platform.device)
    sums = kernels.logsumexp_stats(broken, ones[:1, None].float())
    for result in (kernels.rms_norm(broken, ones, 1e-6), kernels.swiglu(broken, ones[None]), sums):
        assert result.isnan().any()


def test_only_the_layers_that_compute_the_same_are_fused(model_path):
    def fused(model):
        return {type(module).__name__ for module in fuse(model, Kernels())} - {"Linear"}

    assert fused(oracle.load(model_path("qwen3"))) == {"Qwen3RMSNorm", "Qwen3MLP", "Qwen3Attention"}
    assert fused(oracle.load(model_path("gemma2"))) == {"Gemma2Attention"}  # Another activation, and 1 + weight.
    assert fused(oracle.load(model_path(hidden_act="gelu"))) == {"LlamaRMSNorm", "LlamaAttention"}


def test_with_no_compiler_it_says_so_and_uses_torch(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", str(tmp_path / "none"))
    monkeypatch.setattr(cpu_kernels, "load_library", cpu_kernels.load_library.__wrapped__)
    gate = torch.linspace(-2, 2, 9)[None]
    torch.testing.assert_close(cpu_kernels.CPUKernels().swiglu(gate, gate), F.silu(gate) * gate)
    assert "need g++" in caplog.text
