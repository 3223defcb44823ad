"""Prefix-tree sequence packing, and the probe that decides whether a model can use it."""

import pytest
import torch
import transformers

from tests.support import oracle
from tests.support.gradients import gradients
from verl_like import Batch
from verl_like.models.lm_head.chunked import LogitTransform
from verl_like.models.loading import ModelSource
from verl_like.models.wrapper import HFModelWrapper

pytestmark = pytest.mark.contract


def test_a_prompt_is_computed_once_per_group(platform, model_path):
    wrapper, num_tokens = HFModelWrapper(ModelSource(model_path()), "lm", platform), []
    wrapper.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: num_tokens.append(ids[0].numel()))
    wrapper(Batch.from_token_ids([[5] * 20] * 4, [[first, 7, 8] for first in range(6, 10)]))
    assert num_tokens == [20 + 4 * 2]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_any_shared_prefix_is_computed_once(platform, model_path, family):
    """A system prompt, a later turn of an episode, responses that begin alike, and the same response twice."""
    system = list(range(5, 15))
    prompts = [[*system, 20], [*system, 21], [*system, 21], [*system, 21], [*system, 21, 6, 7, 22], [9]]
    responses = [[6, 7], [6, 7, 8], [6, 9, 8], [6, 9, 8], [5, 6], [5]]
    wrapper, num_tokens, model = (
        HFModelWrapper(ModelSource(model_path(family)), "lm", platform),
        [],
        oracle.load(model_path(family)),
    )
    wrapper.init_empty_weights(torch.float32, trainable=True, device=platform.device)
    wrapper.model.load_state_dict(model.state_dict())
    wrapper.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: num_tokens.append(ids[0].numel()))
    actual = wrapper(Batch.from_token_ids(prompts, responses))["log_probs"].cpu()
    expected = torch.cat([oracle.log_probs(model, *both) for both in zip(prompts, responses, strict=True)])
    assert num_tokens == [10 + 2 + 3 + 1 + 2 + 1]
    actual_grads = [each.cpu() for each in gradients(actual, list(wrapper.model.parameters()))]
    expected_grads = list(gradients(expected, list(model.parameters())))
    torch.testing.assert_close((actual, actual_grads), (expected, expected_grads), atol=1e-4, rtol=1e-4)


def test_a_model_that_packing_would_get_wrong_runs_on_padded_batches(platform, model_path, monkeypatch):
    monkeypatch.setattr(
        LogitTransform, "from_config", lambda config: LogitTransform()
    )  # As if its scaling were unknown.
    wrapper = HFModelWrapper(ModelSource(model_path("granite")), "lm", platform)
    assert "differ from its own" in wrapper.packing_unsupported_reason
    model = oracle.load(model_path("granite"))
    wrapper.init_empty_weights(torch.float32, trainable=False, device=platform.device)
    wrapper.model.load_state_dict(model.state_dict())
    actual = wrapper(Batch.from_token_ids([[5, 6]], [[7, 8]]))["log_probs"]
    torch.testing.assert_close(actual.cpu(), oracle.log_probs(model, [5, 6], [7, 8]))


def test_a_model_of_any_size_is_probed_without_its_weights(platform, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "vocab_size": 1000}
    transformers.LlamaConfig(num_hidden_layers=3, **sizes).save_pretrained(tmp_path)
    wrapper = HFModelWrapper(ModelSource(str(tmp_path)), "lm", platform)
    held = sum(parameter.untyped_storage().nbytes() for parameter in wrapper.parameters())
    assert wrapper.uses_packing and held < sum(parameter.numel() for parameter in wrapper.parameters()) / 100


def test_a_model_with_an_unknown_mixer_is_never_packed(platform, model_path):
    wrapper = HFModelWrapper(ModelSource(model_path("minimax")), "lm", platform)
    assert not wrapper.uses_packing and "LightningAttention mixes tokens" in wrapper.packing_unsupported_reason
