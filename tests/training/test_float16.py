"""Float16: loss scaling, matmuls on a CPU, and exports."""

import asyncio
import json
import math

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.support import oracle, parity, tiny
from tests.support.matrices import more
from verl_like.cluster import Pool
from verl_like.compat.torch import intercept_operators
from verl_like.errors import WorkerError
from verl_like.platforms import get_platform
from verl_like.platforms.cpu import float16, kernels
from verl_like.training import loss_scaling
from verl_like.training.dcp_reader import DcpReader

TOLERANCE = 0.01  # Bfloat16's is ten times this.


@pytest.mark.contract
@pytest.mark.parametrize(
    ("family", "factor"),
    [
        more("llama", 1e-4),
        ("llama", 300),
        *(more(name, 1) for name in ("gemma2", "qwen3_moe", "gpt2", "mamba", "gpt_oss", "qwen3_5_text", "nemotron_h")),
    ],
)
def test_tiny_and_overflowing_gradients_are_those_of_float32(local_pool, model_path, tmp_path, family, factor):
    batch, path = parity.ragged_batch(2), model_path(family)
    actor = parity.build(local_pool, path, dtype="float16", ppo_max_token_len_per_gpu=60)
    expected = parity.hf_gradient(path, batch)
    metrics = actor.update(batch, factor * parity.grpo_loss())
    assert metrics["grad_norm"] == pytest.approx(factor * oracle.norm(expected), rel=TOLERANCE)
    assert metrics["skipped_steps"] == 0 and metrics["loss_scale"] == 2**16 / 4 ** metrics["overflow_retries"]
    assert factor == 1 or bool(metrics["overflow_retries"]) == (factor > 1)
    actor.checkpointer.save(tmp_path)
    actual = {name: grad / factor for name, grad in oracle.saved_gradient(tmp_path, expected).items()}
    # Transformers' own float16 gradient of this tiny Qwen3.5 is off by 3%.
    oracle.assert_same_gradient(actual, expected, 0.04 if family == "qwen3_5_text" else TOLERANCE)


@pytest.fixture
def scaled():
    """A float32 weight of 1, its LossScaler, and a function that adds the gradient of `function(weight.half())`."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    scaler = loss_scaling.LossScaler(model, torch.device("cpu"))

    def add_gradient(function):
        scaler.run(lambda backward: backward(function(model.weight.half().float()).sum()))
        return model.weight.grad.item()

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield scaler, add_gradient
    dist.destroy_process_group()


def test_a_retry_keeps_the_gradient_that_was_there_and_the_scale_grows_again(scaled):
    scaler, add_gradient = scaled
    assert add_gradient(lambda weight: weight / 4) == 0.25
    assert add_gradient(lambda weight: weight * 8) == 8.25
    assert scaler.take_metrics() == {"loss_scale": 2**12, "overflow_retries": 2}
    for _ in range(99):
        assert scaler.take_metrics() == {"loss_scale": 2**12, "overflow_retries": 0}
        add_gradient(lambda weight: weight)
    assert scaler.take_metrics()["loss_scale"] == 2**13


@pytest.mark.parametrize(("function", "retries"), [(lambda x: x * math.nan, 0), (lambda x: (x - 1).sqrt(), 12)])
def test_a_gradient_that_no_scale_mends_leaves_the_scale_alone(scaled, function, retries):
    scaler, add_gradient = scaled
    assert not math.isfinite(add_gradient(function))
    assert scaler.take_metrics() == {"loss_scale": 2**16, "overflow_retries": retries}


def test_emulated_matmuls_run_in_float32_in_both_passes():
    inputs, weight = (torch.randn(2, 16, 16, dtype=torch.float16, requires_grad=True) for _ in range(2))
    matmul_dtypes = []

    def record(operator, args, kwargs):
        if operator.overloadpacket.__name__.endswith("mm"):
            matmul_dtypes.append(args[0].dtype)
        return operator(*args, **kwargs)

    offsets = torch.tensor([8, 16], dtype=torch.int32)
    with intercept_operators(record), float16.upcast_matmuls():
        outputs = [
            inputs @ weight,
            F.linear(inputs, weight[0], weight[1, 0]),
            F.grouped_mm(inputs[0], weight, offs=offsets),
        ]
        sum(each.square().sum() for each in outputs).backward()
    assert matmul_dtypes == [torch.float32] * 9
    assert torch.equal(outputs[0], (inputs.float() @ weight.float()).half())


def test_the_cpus_fused_kernels_pass_their_check():
    assert kernels.load_library(torch.float16).error == kernels.load_library(torch.float32).error


def test_the_cpus_linear_layers_round_only_their_result():
    cpu, generator = get_platform("cpu"), torch.Generator().manual_seed(0)
    inputs, weight = (torch.randn(rows, 37, generator=generator).half() for rows in (5, 70))
    expected = F.linear(inputs.double(), weight.double()).half()
    for linear in (lambda rows: cpu.kernels.linear(rows, weight), cpu.prepack_linear(weight, None)):
        if linear:
            torch.testing.assert_close(linear(inputs), expected)


@pytest.mark.exhaustive
def test_the_engine_is_closer_to_the_trainer_than_in_bfloat16(run):
    def mismatch(dtype):
        run.train(f"model.dtype={dtype}", "trainer.resume_mode=disable", "trainer.final_model=false")
        return run.metrics[1]["training/rollout_probs_diff_mean"]

    assert mismatch("float16") < mismatch("bfloat16") / 4


@pytest.mark.exhaustive
@pytest.mark.parametrize(("trained", "exported"), [("float16", None), ("float16", "bfloat16"), ("bfloat16", "float16")])
def test_an_export_rounds_the_master_weights_once(run, trained, exported):
    run.train(f"model.dtype={trained}", f"export.dtype={exported or 'null'}", "trainer.save_freq=1")
    dtype, final = exported or trained, run.directory / "final_model"
    assert json.loads((final / "config.json").read_text())["dtype"] == dtype
    name = "model.layers.0.mlp.up_proj.weight"
    master = DcpReader(run.role(1) / "state").read(f"model.{name}")
    assert master.dtype == torch.float32
    assert torch.equal(safetensors.torch.load_file(final / "model.safetensors")[name], master.to(getattr(torch, dtype)))


@pytest.mark.exhaustive
def test_a_run_may_change_its_dtype_when_it_resumes(run):
    for step, dtype in enumerate(("bfloat16", "float16", "float32"), 1):
        run.train(f"model.dtype={dtype}", f"trainer.total_training_steps={step}", "trainer.save_freq=1")
    assert ["actor/loss_scale" in metrics for metrics in run.metrics.values()] == [False, True, False]


@pytest.mark.exhaustive
def test_activations_beyond_its_range_name_the_dtype(run, tmp_path):
    model, run.model = oracle.load(run.model), tiny.save_model(tmp_path / "large", "llama")
    for weight in model.model.layers[0].mlp.parameters():
        weight.data *= 100
    model.save_pretrained(run.model)
    with pytest.raises(WorkerError, match=r"float16.*model\.dtype=bfloat16"):
        run.train("model.dtype=float16")


@pytest.mark.exhaustive
@pytest.mark.cluster
def test_an_overflow_on_one_rank_lowers_the_scale_of_all_and_it_is_saved(platform, model_path, tmp_path):
    batch, path = parity.ragged_batch(3), model_path("qwen3_moe")
    batch["advantages"][5] = 1e4
    with asyncio.Runner() as runner, Pool(platform, runner.get_loop(), 2) as pool:
        actor = parity.build(pool, path, dtype="float16", ppo_max_token_len_per_gpu=40)
        initial = actor.checkpointer.save(tmp_path / "initial")
        metrics = actor.update(batch.select_columns(batch.names), parity.grpo_loss())
        assert metrics["overflow_retries"] > 0
        assert metrics["grad_norm"] == pytest.approx(oracle.norm(parity.hf_gradient(path, batch)), rel=TOLERANCE)
        lowered = actor.checkpointer.save(tmp_path / "lowered")
        for name, state, scale in (("initial", initial, 2**16), ("lowered", lowered, metrics["loss_scale"])):
            actor.checkpointer.load(tmp_path / name, state)
            assert [rank["loss_scale"] for rank in actor.workers.take_loss_scale_metrics()] == [scale, scale]
