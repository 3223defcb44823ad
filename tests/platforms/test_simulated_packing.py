"""Host syncs and copies of shared keys in the trainer's micro-batches, on the simulated device."""

import sys
from itertools import product

import pytest
import torch

from tests.support import parity
from tests.support.gradients import gradients
from tests.support.matrices import more
from verl_like import Batch
from verl_like.algorithms import DPO, GSPO, ClippedValue, CrossEntropy, RolloutCorrection
from verl_like.algorithms.loss import Objective
from verl_like.compat.flash_attn import TorchFlash
from verl_like.models.packing import PackedBatch
from verl_like.platforms.attention import AttentionOptions, blocked_attention
from verl_like.platforms.transfer import download, upload
from verl_like.training.fsdp import FSDPEngine

pytestmark = pytest.mark.simulated

LOSSES = {
    "grpo": parity.grpo_loss(),
    "gspo": GSPO(correction=RolloutCorrection(level="sequence")),
    "critic": ClippedValue(),
    "sft": CrossEntropy(),
    "dpo": DPO(),
}


@pytest.fixture
def device():
    return sys.modules["tests.support.simulated_device"]


def pairs_of_responses(prompts):
    rows = range(2 * prompts)
    batch = Batch.from_token_ids([[3 + row // 2] * 20 for row in rows], [[3 + row, 9, 10] for row in rows])
    batch["pair"], batch["chosen"] = [7 * (row // 2) for row in rows], [True, False] * prompts
    batch["advantages"], batch["temperature"] = torch.linspace(-1, 1, len(batch)), [0.7] * len(batch)
    for name in ("ref_log_probs", "rollout_log_probs", "values", "returns"):
        batch[name] = torch.linspace(-3, -1, batch.token_count)
    return batch


@pytest.mark.parametrize(
    ("family", "dtype", "losses"),
    [
        ("qwen3", "bfloat16", ["grpo", "gspo", "sft", "dpo"]),
        ("qwen3", "bfloat16", ["critic"]),
        ("gemma2", "float32", ["grpo"]),
        more("deepseek_v3", "bfloat16", ["grpo"]),
        *(more(name, "float32", ["grpo"]) for name in ("mamba", "qwen3_5_text", "bamba")),
    ],
)
def test_the_host_waits_only_after_the_last_micro_batch(
    local_pool, model_path, monkeypatch, device, family, dtype, losses
):
    head = "value" if losses == ["critic"] else "lm"
    role = parity.build(local_pool, model_path(family), head=head, dtype=dtype, ppo_max_token_len_per_gpu=48)
    seen = []

    def watch(name):
        original = getattr(FSDPEngine, name)

        def run(engine, micro_batches, *others):
            results = original(engine, micro_batches, *others)
            seen.append((len(micro_batches), dict(counts.syncs)))
            return results

        monkeypatch.setattr(FSDPEngine, name, run)

    role.runner.forward(pairs_of_responses(1))  # The kernels' checks.
    role.update(pairs_of_responses(1), LOSSES[losses[0]])
    watch("forward")
    watch("forward_backward")
    for objective in (None, *(Objective(LOSSES[name].parts()) for name in losses)):
        runs = [role.runner.forward, role.runner.forward_backward] if objective else [role.runner.forward]
        for prompts, run in product((1, 3), runs):
            batch = pairs_of_responses(prompts)
            if objective:
                objective.add_token_weights(batch)
            with device.counting() as counts:
                run(batch, objective)
            assert seen.pop() == (prompts, {}) and counts.syncs.total() == 1


def test_tensors_go_up_in_one_copy_and_come_back_the_same(platform, device):
    tensors = [torch.tensor([True, False, True]), torch.randn(3, 2).T, torch.zeros(0), torch.arange(5), torch.randn(2)]
    with device.counting() as counts:
        uploaded = upload(tensors, platform.device)
    assert counts.launches["copy_"] == 1 and not counts.syncs
    assert all(each.device == platform.device and each.data_ptr() % 16 == 0 for each in uploaded)
    torch.testing.assert_close(download(uploaded), tensors, atol=0, rtol=0)


def test_the_memory_of_attention_has_no_copy_of_a_prompts_keys_for_each_response(platform, device, caplog):
    responses = [[number, 3, 4] for number in range(16)]
    packed = PackedBatch(Batch.from_token_ids([[1] * 200] * 16, responses), platform, platform.device)
    torch.manual_seed(0)
    inputs = [torch.randn(232, 2, 16).to(platform.device, torch.bfloat16).requires_grad_() for _ in range(3)]
    packed.attend(*inputs, options := AttentionOptions(0.25))  # The kernel's check.
    held = device.allocated()
    with device.counting(memory=True) as counts:
        actual = packed.attend(*inputs, options)
        actual_grads = gradients(actual, inputs)
    one_copy_for_each_response = 2 * 16 * inputs[1][:200].nbytes
    assert counts.peak_bytes - held < one_copy_for_each_response * 0.6
    assert counts.launches["_flash_attention_forward"] == counts.launches["_flash_attention_backward"] == 2
    assert not counts.launches["index_select"] and "failed their check" not in caplog.text
    expected = blocked_attention(*(each.float() for each in inputs), packed._varlen_metadata, options)
    pairs = (actual.float(), actual_grads), (expected, gradients(expected, inputs))
    torch.testing.assert_close(*pairs, atol=0.03, rtol=0.03)


def test_the_gradient_with_a_system_prompt_is_that_of_transformers(local_pool, model_path, tmp_path, device):
    batch, path = parity.ragged_batch(3), model_path("qwen3")
    batch["prompt_ids"] = [(*range(3, 23), *ids, *range(3, 19)) for ids in batch["prompt_ids"]]
    actor = parity.build(local_pool, path, dtype="bfloat16")
    parity.assert_gradient(parity.hf_gradient(path, batch), actor, batch, parity.grpo_loss(), tmp_path, 0.1)
    with device.counting() as counts:
        actor.log_probs(batch)
    assert counts.launches["_flash_attention_forward"] == 3 * actor.spec.source.config().num_hidden_layers


def test_a_kernel_that_fails_in_a_shared_pass_falls_back_to_copies(platform, monkeypatch, caplog, device):
    forward = TorchFlash.forward
    monkeypatch.setattr(TorchFlash, "forward", lambda *given: forward(*given) if given[-1].causal else 1 / 0)
    monkeypatch.setattr(platform, "_selected_kernels", {})
    packed = PackedBatch(pairs_of_responses(1), platform, platform.device)
    heads = torch.ones(len(packed.token_ids), 2, 16, dtype=torch.bfloat16, device=platform.device)
    packed.attend(heads, heads, heads, AttentionOptions(0.25))
    with device.counting() as counts:
        packed.attend(heads, heads, heads, AttentionOptions(0.25))
    assert counts.launches["_flash_attention_forward"] == 1
    assert "torch's flash attention (ZeroDivisionError" in caplog.text
