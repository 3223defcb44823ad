import sys
import types

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.support import oracle
from tests.support.gradients import gradients
from verl_like import Batch, ConfigError
from verl_like.models.lm_head.chunked import LogitTransform, Projection, chunked_head
from verl_like.models.loading import ModelSource
from verl_like.models.network import Network
from verl_like.models.weights import files as weight_files
from verl_like.models.weights.names import weight_shapes
from verl_like.platforms import attention, flash, get_platform
from verl_like.platforms.attention import AttentionOptions, BlockSizes, Spans

pytestmark = pytest.mark.contract


@pytest.mark.parametrize(("scale", "softcap"), [(1.0, None), (0.5, None), (2.0, 3.0)])
@pytest.mark.parametrize("slices_kept", [0, 1, 3])
@pytest.mark.triton
def test_the_chunked_head_equals_the_plain_one(platform, monkeypatch, scale, softcap, slices_kept):
    monkeypatch.setattr("verl_like.models.lm_head.chunked._LOGITS_KEPT", 9 * 256 * slices_kept)
    torch.manual_seed(0)
    head = torch.nn.Linear(8, 700, device=platform.device)
    hidden = (3 * torch.randn(9, 8)).to(platform.device).requires_grad_()
    targets = torch.tensor([0, 255, 256, 511, 512, 699, 3, 3, 400], device=platform.device)
    temperatures = torch.linspace(0.3, 1.5, 9, device=platform.device)
    logits = head(hidden) * scale
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    plain = torch.distributions.Categorical(logits=logits / temperatures[:, None])
    expected = torch.stack([plain.log_prob(targets), plain.entropy()])
    actual = torch.stack(
        chunked_head(
            hidden,
            Projection(head.weight, head.bias),
            LogitTransform(scale, softcap),
            targets,
            temperatures,
            1,
            platform.kernels,
        )[:2]
    )
    inputs = [hidden, head.weight, head.bias]
    torch.testing.assert_close(
        (actual, gradients(actual, inputs)), (expected, gradients(expected, inputs)), atol=5e-5, rtol=1e-4
    )


@pytest.mark.parametrize("window", [None, 3, 9])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_equals_torchs_own_under_a_mask(platform, monkeypatch, caplog, window, dtype):
    monkeypatch.setattr(platform, "attention_blocks", BlockSizes(4, 4, pairs=3 * 32 * 64))
    monkeypatch.setattr(attention, "_KEPT_KEYS", 16)
    torch.manual_seed(0)
    spans = Spans([11, 1, 6], [11, 7, 17], torch.arange(35, device=platform.device))
    inputs = [
        torch.randn(n, heads, 16).to(platform.device).requires_grad_() for n, heads in ((18, 4), (35, 2), (35, 2))
    ]
    rows = []
    for q, k, v in zip(inputs[0].split(spans.queries), *(x.split(spans.keys) for x in inputs[1:]), strict=True):
        distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        mask = ((distance >= 0) & (distance < (window or 99))).to(platform.device)
        heads_first = (x.transpose(0, 1) for x in (q, k, v))
        rows.append(F.scaled_dot_product_attention(*heads_first, mask, scale=0.3, enable_gqa=True).transpose(0, 1))
    expected = torch.cat(rows)
    actual = platform.attention(*(x.to(dtype) for x in inputs), spans, AttentionOptions(0.3, window)).float()
    tolerance = 1e-4 if dtype == torch.float32 else 0.06
    pairs = (actual, gradients(actual, inputs)), (expected, gradients(expected, inputs))
    torch.testing.assert_close(*pairs, atol=tolerance, rtol=tolerance)
    assert "failed their check" not in caplog.text


def test_a_kernel_must_pass_its_check():
    def top_left(query, key, value, spans, options):
        first_keys = Spans(spans.queries, spans.queries, spans.key_index[:8])
        return attention.blocked_attention(query, key, value, first_keys, options)

    fault_of = get_platform("cuda").fault_of
    like = torch.zeros(1, 4, 8), torch.zeros(1, 2, 8), torch.zeros(1, 2, 8)
    assert fault_of(attention.blocked_attention, *like, AttentionOptions(1.0, 9, 2.0)) is None
    assert "off by" in fault_of(top_left, *like, AttentionOptions(1.0))

    def no_gradient_for_keys(query, key, *others):
        return attention.blocked_attention(query, key.detach() + 0 * key, *others)

    assert "off by" in fault_of(no_gradient_for_keys, *like, AttentionOptions(1.0))


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_to_part_of_the_keys_gives_its_share(platform, caplog, window, dtype):
    """With narrower values than keys, as latent attention has."""
    torch.manual_seed(0)
    spans, options = Spans([9], [12], torch.arange(12, device=platform.device)), AttentionOptions(0.3, window)
    inputs = [torch.randn(n, 2, size).to(platform.device).requires_grad_() for n, size in ((9, 32), (12, 32), (12, 16))]
    distance = (torch.arange(3, 12)[:, None] - torch.arange(12)).to(platform.device)
    scores = torch.einsum("qhd,khd->hqk", *inputs[:2]) * 0.3
    scores = scores.masked_fill((distance < 0) | (distance >= (window or 99)), -torch.inf)
    # One more key, which another rank holds: its score is 1, and so is its value.
    scores = torch.cat([scores, torch.ones_like(scores[..., :1])], -1)
    whole = torch.einsum("hqk,khd->qhd", scores.softmax(-1), torch.cat([inputs[2], torch.ones_like(inputs[2][:1])]))
    grad, cast = torch.randn_like(whole), [x.detach().to(dtype) for x in inputs]
    normalizer = platform.partial_attention(*cast, spans, options)[1]
    merged = whole.detach().to(dtype), scores.detach().logsumexp(-1).T, grad.to(dtype)
    actual = normalizer, *(x.float() for x in platform.partial_attention_gradients(*cast, spans, options, *merged))
    expected = scores[..., :-1].logsumexp(-1).T, *torch.autograd.grad(whole, inputs, grad)
    tolerance = 1e-4 if dtype == torch.float32 else 0.08
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    assert "failed their check" not in caplog.text


def test_the_newest_flash_library_that_is_installed_comes_first(monkeypatch):
    calls = []

    def function(query, key, value, **options):
        calls.append(options)
        return value[: len(query)], None

    for module in ("flash_attn", "flash_attn_interface"):
        monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(flash_attn_varlen_func=function))
    monkeypatch.setitem(sys.modules, "flash_attn.cute", None)
    names, kernels = zip(*flash.kernels(), strict=True)
    assert names == ("FlashAttention 3", "FlashAttention 2", "torch's flash attention")
    inputs = torch.zeros(3, 2, 8), torch.zeros(5, 2, 8), torch.zeros(5, 2, 4)
    output = kernels[0](*inputs, Spans([2, 1], [2, 3], torch.arange(5)), AttentionOptions(0.5, window=4))
    assert output.shape == (3, 2, 4)
    assert (calls[0]["cu_seqlens_q"].tolist(), calls[0]["cu_seqlens_k"].tolist()) == ([0, 2, 3], [0, 2, 5])
    assert (calls[0]["max_seqlen_q"], calls[0]["max_seqlen_k"], calls[0]["window_size"]) == (2, 3, (3, 0))


def test_the_calls_of_torchs_flash_kernel_fit_its_schema():
    """On tensors with no data, which runs anywhere."""
    query, key = (torch.empty(n, 2, 32, dtype=torch.bfloat16, device="meta") for n in (3, 5))
    arguments = query, key, key, Spans([2, 1], [2, 3], torch.arange(5, device="meta")), AttentionOptions(0.5, 4)
    output, normalizer = flash.forward(*arguments)
    gradients = flash.backward(*arguments, output, normalizer, output)
    assert [x.shape for x in (output, *gradients)] == [query.shape, query.shape, key.shape, key.shape]


def test_a_prompt_is_computed_once_per_group(platform, model_path):
    network, seen = Network(ModelSource(model_path()), "lm", platform), []
    network.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel()))
    network(Batch.of([[5] * 20] * 4, [[first, 7, 8] for first in range(6, 10)]))
    assert seen == [20 + 4 * 2]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_any_beginning_that_sequences_share_is_computed_once(platform, model_path, family):
    """A system prompt, a later turn of an episode, answers that begin alike, and the same answer twice."""
    system = list(range(5, 15))
    prompts = [[*system, 20], [*system, 21], [*system, 21], [*system, 21], [*system, 21, 6, 7, 22], [9]]
    responses = [[6, 7], [6, 7, 8], [6, 9, 8], [6, 9, 8], [5, 6], [5]]
    network, seen, model = Network(ModelSource(model_path(family)), "lm", platform), [], oracle.load(model_path(family))
    network.hollow(torch.float32, trains=True, device=platform.device)
    network.model.load_state_dict(model.state_dict())
    network.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel()))
    actual = network(Batch.of(prompts, responses))["log_probs"].cpu()
    expected = torch.cat([oracle.log_probs(model, *both) for both in zip(prompts, responses, strict=True)])
    assert seen == [10 + 2 + 3 + 1 + 2 + 1]
    found = [each.cpu() for each in gradients(actual, list(network.model.parameters()))]
    wanted = list(gradients(expected, list(model.parameters())))
    torch.testing.assert_close((actual, found), (expected, wanted), atol=1e-4, rtol=1e-4)


def test_a_model_that_packing_would_get_wrong_takes_plain_rows(platform, model_path, monkeypatch):
    monkeypatch.setattr(LogitTransform, "of", lambda config: LogitTransform())  # As if its scaling were unknown.
    network = Network(ModelSource(model_path("granite")), "lm", platform)
    assert "differ from its own" in network.obstacle
    model = oracle.load(model_path("granite"))
    network.hollow(torch.float32, trains=False, device=platform.device)
    network.model.load_state_dict(model.state_dict())
    actual = network(Batch.of([[5, 6]], [[7, 8]]))["log_probs"]
    torch.testing.assert_close(actual.cpu(), oracle.log_probs(model, [5, 6], [7, 8]))


def test_a_model_of_any_size_is_probed_without_its_weights(platform, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "vocab_size": 1000}
    transformers.LlamaConfig(num_hidden_layers=3, **sizes).save_pretrained(tmp_path)
    network = Network(ModelSource(str(tmp_path)), "lm", platform)
    held = sum(parameter.untyped_storage().nbytes() for parameter in network.parameters())
    assert network.packs and held < sum(parameter.numel() for parameter in network.parameters()) / 100


@pytest.mark.parametrize("form", ["shards", "no prefix", "pickle", "other names"])
def test_weights_load_from_any_form_and_export_in_pieces(model_path, tmp_path, monkeypatch, caplog, form):
    caplog.set_level("INFO")
    model = oracle.load(model_path("gpt2" if form == "no prefix" else "qwen3_moe"))
    if form == "other names":
        shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 9}
        model = transformers.MixtralForCausalLM(transformers.MixtralConfig(num_attention_heads=8, **shape))
    if form == "pickle":
        model.config.save_pretrained(tmp_path)
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    else:
        (model.base_model if form == "no prefix" else model).save_pretrained(tmp_path, max_shard_size="20KB")
    source = ModelSource(str(tmp_path))
    skeleton = source.skeleton()
    monkeypatch.setattr(weight_files, "EXPORT_FILE_BYTES", 3000)
    stream = weight_files.WeightFiles(source, "lm", skeleton).read(weight_shapes(skeleton))
    weight_files.export(
        skeleton, weight_files.for_export(skeleton, stream, torch.float32), torch.float32, tmp_path / "export"
    )
    torch.testing.assert_close(oracle.load(tmp_path / "export").state_dict(), model.state_dict(), atol=0, rtol=0)
    assert len(list((tmp_path / "export").glob("model-*.safetensors"))) > 2
    assert ("loads all of it" in caplog.text) == (form in ("pickle", "other names"))


def test_a_wrong_or_incomplete_model_names_its_key(tmp_path, model_path):
    with pytest.raises(ConfigError, match=r"critic\.model\.path=.*cannot load its config"):
        ModelSource(str(tmp_path / "nothing"), "critic.model.path").config()
    model = oracle.load(model_path("qwen3"))
    model.save_pretrained(tmp_path, state_dict={k: v for k, v in model.state_dict().items() if k != "lm_head.weight"})
    source = ModelSource(str(tmp_path))
    with pytest.raises(ConfigError, match=r"lacks 1 weights, such as lm_head\.weight"):
        next(weight_files.WeightFiles(source, "lm", source.skeleton()).read(["model.norm.weight"]))
