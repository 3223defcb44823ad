"""Whole steps through the CUDA platform, on the device of simulated_device.py: `make test-simulated`."""

import asyncio
import gc
import json
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.support import formulas, oracle, parity
from tests.support.allocations import HostAllocations
from verl_like import Batch
from verl_like.algorithms import ClippedPolicy
from verl_like.cli.commands import run_doctor
from verl_like.compat.torch import set_allocator_settings
from verl_like.config.sections.training import OptimConfig
from verl_like.models.loading import ModelSource
from verl_like.models.weights.names import weight_views
from verl_like.models.wrapper import HFModelWrapper
from verl_like.platforms import allocator, flash
from verl_like.platforms.attention import AttentionOptions, VarlenMetadata, blocked_attention
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.hf import HFEngine
from verl_like.rollout.requests import SamplingParams
from verl_like.training import checkpoint_writer

pytestmark = pytest.mark.simulated

SHORT = ["data.train_batch_size=2", "data.max_response_length=4", "rollout.n=3", "rollout.ignore_eos=true"]
OFFLOADS = [f"{role}.{what}_offload=true" for role in ("actor", "critic") for what in ("param", "optimizer")]


@pytest.fixture
def device():
    gc.collect()  # The roles of earlier tests.
    return sys.modules["tests.support.simulated_device"]


@pytest.fixture
def build(local_pool):
    return partial(parity.build, local_pool)


def small_batch(sequences=2):
    batch = Batch.from_token_ids([[5, 6, 7]] * sequences, [[8 + number, 9, 10, 11] for number in range(sequences)])
    batch["advantages"] = torch.linspace(-1, 1, sequences)
    return batch


def test_a_tensor_on_the_wrong_device_fails(build, model_path):
    class OnTheHost(ClippedPolicy):
        def __call__(self, outputs, batch):
            return super().__call__({name: each * torch.ones(len(each)) for name, each in outputs.items()}, batch)

    with pytest.raises(RuntimeError, match="same device, but found sim:0 and cpu"):
        build(model_path()).update(small_batch(), OnTheHost())


def test_ppo_in_bfloat16_with_offloads_resumes_as_it_would_have_gone_on(run, model_path, caplog, device):
    run.model = model_path("qwen3")
    settings = [*SHORT, *OFFLOADS, "algorithm=ppo", "actor.use_kl_loss=true", "ref.param_offload=true"]
    settings += ["model.dtype=auto", "rollout.top_k=20", "trainer.total_training_steps=2"]
    with device.counting() as counts:
        unbroken = replace(run, directory=run.directory / "unbroken").train(*settings, "trainer.save_freq=1")
    run.train(*settings, "trainer.resume_mode=resume_path", f"trainer.resume_from_path={unbroken.role(1).parent}")
    for role in ("actor", "critic"):
        torch.testing.assert_close(
            *(oracle.stored_tensors(each.role(2, role)) for each in (run, unbroken)), atol=0, rtol=0
        )
    assert list(run.metrics) == [2] and run.metrics[2]["actor/grad_norm"] > 0
    assert counts.launches["_flash_attention_backward"] and counts.launches["_fused_adamw_"]
    assert "failed their check" not in caplog.text and "padded batches" not in caplog.text


@pytest.mark.parametrize(
    ("family", "setting"), [("qwen3_moe", "model.enable_gradient_checkpointing=true"), ("gemma2", "model.lora_rank=4")]
)
def test_rollouts_use_the_updated_weights(run, model_path, family, setting):
    run.model = model_path(family)
    run.train(*SHORT, setting, "trainer.total_training_steps=2", "trainer.save_freq=1")
    drawn = torch.tensor([value for sample in run.samples(2) for value in sample["rollout_log_probs"]])
    old, new = (
        torch.cat(formulas.log_probs(oracle.load(path), run.samples(2)))
        for path in (run.model, run.role(1) / "huggingface")
    )
    assert (drawn - new).abs().max() < 1e-4 < (drawn - old).abs().max() / 10


def test_doctor_passes(tmp_path):
    run_doctor(["trainer.launcher=local", f"trainer.default_local_dir={tmp_path}", f"doctor.output={tmp_path}/out"])
    checks = {check["name"]: check for check in json.loads((tmp_path / "out").read_text())["checks"]}
    assert "Simulated H100" in checks["workers"]["detail"] and "kernel (torch's flash attention)" in checks


def test_host_syncs_do_not_grow_with_the_layers_and_launches_stay_few(build, model_path, device):
    def of_an_update(layers):
        actor = build(model_path("qwen3", num_hidden_layers=layers), dtype="bfloat16")
        actor.update(small_batch(), ClippedPolicy())  # The kernels' checks.
        with device.counting() as counts:
            actor.update(small_batch(), ClippedPolicy())
        return counts

    shallow, deep = of_an_update(1), of_an_update(3)
    assert deep.syncs == shallow.syncs and 0 < deep.syncs.total() <= 4
    assert 0 < (deep.launches.total() - shallow.launches.total()) / 2 <= 300


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_a_decode_pass_with_a_paged_kernel_never_waits_and_so_can_be_captured(
    platform, model_path, monkeypatch, device, family
):
    syncs = []

    def capture(function, dry_run):
        with device.counting() as counts:
            function()
        syncs.append(dict(counts.syncs))
        return function

    monkeypatch.setattr(platform, "create_graph_pool", lambda: SimpleNamespace(capture=capture))
    monkeypatch.setattr(platform.kernels, "paged_attention", lambda query, *_: torch.zeros_like(query))
    engine = HFEngine(RolloutSpec(ModelSource(model_path(family)), "bfloat16"), platform)
    asyncio.run(engine.load_weights(weight_views(oracle.load(model_path(family))).items(), 0))
    asyncio.run(engine.generate([5, 6, 7], SamplingParams(3)))
    assert syncs == [{}]


def test_an_offloaded_optimizer_never_comes_back_whole(build, model_path, tmp_path, monkeypatch, device):
    actor = build(model_path(num_hidden_layers=4), optim=OptimConfig(lr=1e-2), optimizer_offload=True)
    actor.update(small_batch(), ClippedPolicy())
    weights, held = 4 * actor.workers.info()[0].parameters, device.allocated()
    monkeypatch.setattr(checkpoint_writer.host_memory, "available", lambda: 0)
    monkeypatch.setattr("verl_like.training.dcp_writer.MAX_STATE_FILE_BYTES", 2**13)
    monkeypatch.setattr("verl_like.models.weights.writer.MAX_EXPORT_FILE_BYTES", 2**13)
    with device.counting(memory=True) as counts, HostAllocations() as host:
        actor.checkpointer.load(tmp_path, actor.checkpointer.save(tmp_path))
    assert counts.peak_bytes - held < weights / 4 and host.peak < weights / 2
    assert all(tensor.any() for name, tensor in oracle.stored_tensors(tmp_path).items() if "exp_avg" in name)


def test_offloads_pin_what_they_need_once_and_give_it_back(build, model_path, device):
    held = device.allocated()
    # Its matrices are just above a power of two in size.
    actor = build(model_path(intermediate_size=65), param_offload=True, optimizer_offload=True)
    parameters, regions = actor.workers.info()[0].parameters, []
    other = build(model_path(), "other")
    for _ in range(2):
        actor.update(small_batch(), ClippedPolicy())
        other.log_probs(small_batch())
        regions.append(dict(device.pinned))
    assert regions[0] == regions[1] and 12 * parameters <= sum(regions[0].values()) < 12.2 * parameters
    other.workers.remove_workers()
    assert device.allocated() - held < parameters / 10
    actor.workers.remove_workers()
    assert not device.pinned


def test_memory_that_cannot_be_pinned_still_serves(build, model_path, platform, monkeypatch, caplog):
    runtime = platform.device_module.cudart()
    runtime.cudaHostRegister = lambda *_: 2
    monkeypatch.setattr(platform.device_module, "cudart", lambda: runtime)
    assert build(model_path(), optimizer_offload=True).update(small_batch(), ClippedPolicy())["grad_norm"] > 0
    assert caplog.text.count("could not be pinned (CUDA error 2)") == 1


def test_the_packing_probe_never_rounds_to_tf32(platform, model_path, monkeypatch, device):
    """A deep mixture of experts would fail it."""
    rounded, as_tf32 = [], device._as_tf32
    monkeypatch.setattr(device, "_as_tf32", lambda matrix: rounded.append(matrix) or as_tf32(matrix))
    one = torch.full([1, 1], 1 + 2**-12, device=platform.device)
    torch.set_float32_matmul_precision("high")
    try:
        assert (
            HFModelWrapper(ModelSource(model_path("qwen3_moe")), "lm", platform).packing_unsupported_reason is None
            and not rounded
        )
        assert (one @ one).item() == 1  # It is on again.
    finally:
        torch.set_float32_matmul_precision("highest")


def test_the_gradients_of_a_shared_prompts_keys_are_summed_in_float32(platform):
    """Each of many responses adds 1 to the shared value's gradient. In bfloat16, 256 + 1 is 256."""
    responses, key = 600, torch.ones(1, 1, 8, dtype=torch.bfloat16, device=platform.device, requires_grad=True)
    varlen = VarlenMetadata(
        [1] * responses, [1] * responses, torch.zeros(responses, dtype=torch.long, device=platform.device)
    )
    for attend in (dict(flash.find_kernels())["torch's flash attention"], blocked_attention):
        output = attend(key.detach().expand(responses, 1, 8), key.detach(), key, varlen, AttentionOptions(1.0))
        assert torch.autograd.grad(output.sum(), key)[0].flatten().tolist() == [responses] * 8


@pytest.mark.parametrize(
    ("given", "in_training"),
    [
        ("", "expandable_segments:True"),
        ("expandable_segments:True,max_split_size_mb:128", "max_split_size_mb:128,expandable_segments:True"),
        ("expandable_segments:False", "expandable_segments:False"),
    ],
)
def test_segments_expand_in_training_and_never_in_a_shared_buffer(platform, monkeypatch, given, in_training):
    set_allocator_settings(given)
    seen, empty = [], torch.empty
    monkeypatch.setattr(
        torch, "empty", lambda *size, **how: seen.append(allocator.read_settings()) or empty(*size, **how)
    )
    monkeypatch.setattr(torch.UntypedStorage, "_share_cuda_", lambda _: (0, "the handle"))
    platform.prepare_worker(1)
    platform.create_shared_buffer(8)
    assert seen == [in_training.replace("True", "False")] and allocator.read_settings() == in_training


def test_a_shared_buffer_is_opened_on_the_gpu_that_it_is_on(platform, monkeypatch):
    """Whichever is current in the engine's thread."""
    receiver, opened = type(platform)(), []
    monkeypatch.setattr(platform.device_module, "device_count", lambda: 4)
    monkeypatch.setattr(
        torch.UntypedStorage, "_new_shared_cuda", lambda *call: opened.append(call) or torch.UntypedStorage(8)
    )
    receiver.open_shared_buffer(("GPU-2", ("the handle",)))
    assert opened == [(2, "the handle")] and receiver.device.index == 2
    with pytest.raises(RuntimeError, match="GPU-7 is not among"):
        receiver.open_shared_buffer(("GPU-7", ()))
