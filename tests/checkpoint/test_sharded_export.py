"""Many ranks write one Hugging Face model in the background, and do the work on its files that grows with it."""

import asyncio
import json
import os
import signal
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

from tests.support import oracle, parity
from tests.support.matrices import more
from tests.support.megatron_models import save_variant
from tests.support.sharded_exports import SMALL_FILE_BYTES, SmallExportFiles
from verl_like import load_config
from verl_like.checkpoint import manifest
from verl_like.checkpoint.export import export_role
from verl_like.cluster import Pool, WorkerGroup
from verl_like.config.roles import actor as actor_role
from verl_like.config.sections.training import OptimConfig
from verl_like.errors import WorkerLost
from verl_like.models.loading import ModelSource
from verl_like.models.weights.names import HubNameConverter, weight_shapes
from verl_like.models.weights.shares import plan_shares
from verl_like.platforms import get_platform
from verl_like.roles import Model
from verl_like.roles.specs import engine_spec
from verl_like.tracking.metrics import StepMetrics
from verl_like.training import digests
from verl_like.training.file_workers import THIS_PROCESS
from verl_like.training.staging import StagedCopies

NAMES = (f"role_{number}" for number in count())
MEGATRON = {"strategy": "megatron"}
TENSOR, PIPELINE = MEGATRON | {"tensor_model_parallel_size": 2}, MEGATRON | {"pipeline_model_parallel_size": 2}
EXPERTS = {"expert_parallel_size": 2}


def load_weights(directory):
    """Read every file of a model, and check that its index is true and that no weight is there twice."""
    files = {file.name: safetensors.torch.load_file(file) for file in directory.glob("*.safetensors")}
    weights = {name: tensor for tensors in files.values() for name, tensor in tensors.items()}
    assert len(weights) == sum(map(len, files.values()))
    if len(files) > 1:
        assert json.loads((directory / "model.safetensors.index.json").read_text()) == {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in weights.values())},
            "weight_map": {name: file for file, tensors in files.items() for name in tensors},
        }
        assert set(files) == {f"model-{each + 1:05}-of-{len(files):05}.safetensors" for each in range(len(files))}
    return weights


def assert_same_weights(one, other):
    torch.testing.assert_close(load_weights(one), load_weights(other), atol=0, rtol=0)


@pytest.mark.parametrize(("max_writers", "num_writers"), [(1, 1), (8, 8), (1024, 51)])
def test_shares_are_disjoint_balanced_and_not_tiny(max_writers, num_writers):
    with torch.device("meta"):
        skeleton = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=32))  # 7B.
    shapes = weight_shapes(skeleton)
    shares = plan_shares(shapes, HubNameConverter(skeleton), torch.bfloat16, max_writers)
    assert [name for share in shares for bucket in share for name in bucket] == list(shapes)
    bucket_bytes = [[sum(2 * shapes[name].numel() for name in bucket) for bucket in share] for share in shares]
    share_bytes = list(map(sum, bucket_bytes))
    assert len(shares) == num_writers and max(chain(*bucket_bytes)) <= 2**28
    assert min(share_bytes) > 2**27 and max(share_bytes) - min(share_bytes) < 2**28


def test_a_staged_copy_is_found_only_for_the_same_bytes():
    flat, copies = torch.arange(24.0), StagedCopies()
    copies.add(source := flat[4:16].view(3, 4), -source)
    copies.add(flat[16:], flat[16:].bfloat16())
    assert torch.equal(copies.find(source[1:]), -source[1:])
    others = flat[:6], flat[12:18], flat[16:], source.T, source[:, :2], source.view(torch.int32), source.clone()
    assert [copies.find(other) for other in others] == [None] * len(others)


@contextmanager
def start_ranks(size):
    with asyncio.Runner() as runner, Pool(get_platform("cpu"), runner.get_loop(), size) as pool:
        yield pool, WorkerGroup(pool, "files", SmallExportFiles)


@pytest.fixture(scope="module")
def ranks():
    with start_ranks(2) as started:
        yield started


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", EXPERTS),
        more("llama", {}),
        more("gpt2", {"fsdp_size": 1}),
        more("nemotron_h", {}),
        more("olmo_hybrid", {}),
        more("deepseek_v3", {}),
        more("gpt_oss", EXPERTS),
        more("qwen3_5_moe", {}),
        more("qwen2", TENSOR),
        more("llama", PIPELINE),
        more("mixtral", MEGATRON),
        more("deepseek_v3", TENSOR | EXPERTS),
        more("gpt_oss", MEGATRON | EXPERTS),
        more("qwen3_5_moe", TENSOR | {"expert_tensor_parallel_size": 2}),
    ],
)
def test_every_rank_writes_a_part_of_the_files_that_transformers_wrote(ranks, model_path, tmp_path, family, settings):
    path = save_variant(tmp_path / "model", family) if family == "qwen3_5_moe" else model_path(family)
    assert_exports_its_model(*ranks, path, tmp_path, settings)


@pytest.fixture(scope="module")
def four_ranks():
    with start_ranks(4) as started:
        yield started


@pytest.mark.cluster
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param("deepseek_v3", EXPERTS, id="sharded experts"),
        pytest.param("afmoe", EXPERTS | {"fsdp_size": 2}, id="hsdp"),
        pytest.param("qwen3_moe", TENSOR | PIPELINE | EXPERTS, id="tensor x pipeline x experts"),
    ],
)
def test_four_ranks_write_in_any_layout(four_ranks, model_path, tmp_path, family, settings):
    assert_exports_its_model(*four_ranks, model_path(family), tmp_path, settings)


def assert_exports_its_model(pool, files, path, tmp_path, settings):
    actor = parity.build(pool, path, next(NAMES), **settings)
    for name, write in (("saved", actor.checkpointer.save), ("exported", actor.checkpointer.export)):
        files.take_written()
        write(tmp_path / name)
        assert_same_weights(tmp_path / name / "huggingface", Path(path))
        assert all(files.take_written())
    actor.workers.remove_workers()


@pytest.mark.cluster
@pytest.mark.parametrize("settings", [{}, more(TENSOR), more({"head": "value"})])
def test_the_ranks_checksum_copy_and_cast_their_files(ranks, model_path, tmp_path, monkeypatch, settings):
    pool, files = ranks
    actor = parity.build(pool, model_path("qwen3_moe"), next(NAMES), dtype="bfloat16", lr=1.0, **settings)
    if "head" not in settings:
        actor.update(parity.ragged_batch(2), parity.grpo_loss())
    actor.checkpointer.save(role_dir := tmp_path / "actor", wait=False)
    from_workers = actor.checkpointer.wait_for_save()
    assert set(from_workers) == {*role_dir.rglob("*.safetensors"), *role_dir.rglob("*.distcp")}
    read_here, digest_file = [], digests.digest_file
    monkeypatch.setattr(digests, "digest_file", lambda file, size: read_here.append(file) or digest_file(file, size))
    recorded = manifest.build_manifest(role_dir, from_workers)
    assert len(read_here) == len(recorded) - len(from_workers) and not manifest.find_corrupt_file(role_dir, recorded)

    config, workers = load_config(["model.path=unread", "data.train_files=unread"]), actor.checkpointer.file_workers
    monkeypatch.setattr("verl_like.models.weights.writer.MAX_EXPORT_FILE_BYTES", SMALL_FILE_BYTES)
    for dtype in (None, "float32", "float16"):
        config.export.dtype = dtype
        export_role(role_dir, tmp_path / f"here_{dtype}", config, [], THIS_PROCESS)
        files.take_written()
        with monkeypatch.context() as patch:
            patch.delattr("shutil.copyfile")
            patch.delattr(safetensors.torch, "save_file")
            export_role(role_dir, tmp_path / str(dtype), config, [], workers)
        assert not dtype or all(files.take_written())
        assert_same_weights(tmp_path / str(dtype), tmp_path / f"here_{dtype}")
    rounded, float32 = load_weights(role_dir / "huggingface"), load_weights(tmp_path / "float32")
    assert all(torch.equal(float32[name].bfloat16(), rounded[name]) for name in rounded)

    next(iter(from_workers)).unlink()
    with pytest.raises(OSError, match="Every node must share the run directory"):
        manifest.build_manifest(role_dir, from_workers)
    actor.workers.remove_workers()


@pytest.mark.cluster
@pytest.mark.exhaustive
@pytest.mark.parametrize("settings", [[], ["model.dtype=bfloat16"], ["model.quantization=nf4"]])
def test_the_ranks_merge_an_adapter_as_one_rank_does(ranks, local_pool, run, model_path, tmp_path, settings):
    """In bfloat16 the base comes from the model's float32 files, and otherwise from the ranks' shards."""
    pool, files = ranks
    run.model = model_path("qwen3_moe")
    config = load_config(run.overrides("model.lora_rank=4", *settings))
    roles = []
    for where in (local_pool, pool):
        spec = engine_spec(config, actor_role(), ModelSource(run.model), world_size=where.size, longest_sequence=64)
        roles.append(Model.start(next(NAMES), where, spec, config=config.actor, total_steps=9, metrics=StepMetrics()))
    alone, spread = roles
    alone.update(parity.ragged_batch(2), parity.grpo_loss())
    spread.checkpointer.load(tmp_path / "alone", alone.checkpointer.save(tmp_path / "alone"))
    files.take_written()
    spread.checkpointer.save(tmp_path / "spread")
    assert all(files.take_written())
    for folder in ("huggingface", "lora_adapter"):
        assert_same_weights(tmp_path / "spread" / folder, tmp_path / "alone" / folder)
    spread.workers.remove_workers()


@pytest.mark.cluster
def test_a_save_is_of_its_moment_and_names_a_rank_that_fails_is_late_or_dies(ranks, model_path, tmp_path):
    """The last test of these ranks, since it kills one."""
    pool, files = ranks
    actor = parity.build(pool, model_path(), next(NAMES), optim=OptimConfig(lr=1e-2))
    checkpointer = actor.checkpointer
    for rank in (0, 1):
        files.disturb(rank, "full disk")
        with pytest.raises(OSError, match=f"No space left on device, on rank {rank}"):
            checkpointer.save(tmp_path / f"full_{rank}")
        assert not (tmp_path / f"full_{rank}/huggingface/config.json").exists()
    files.disturb(1, "no room")
    checkpointer.save(tmp_path / "blocking")
    assert_same_weights(tmp_path / "blocking/huggingface", Path(model_path()))

    files.disturb(1, "stall")  # In its first file, so most weights are gathered only after the update.
    checkpointer.save(tmp_path / "stalled", wait=False)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(checkpointer.wait_for_save, cancelled := Future())
        actor.update(parity.ragged_batch(2), parity.grpo_loss())
        assert not waiting.done()
        cancelled.cancel()
        with pytest.raises(OSError, match="did not finish writing"):
            waiting.result()
    pool.set_call_timeout(0.2)
    with pytest.raises(OSError, match=r"did not finish writing: no answer from rank .*1 within 0\.2 s"):
        checkpointer.wait_for_save()
    pool.set_call_timeout(600)
    files.disturb(1, None)
    checkpointer.wait_for_save()
    torch.testing.assert_close(
        oracle.load(tmp_path / "stalled/huggingface").state_dict(),
        oracle.load(model_path()).state_dict(),
        atol=0,
        rtol=0,
    )

    files.disturb(1, "stall")
    checkpointer.save(tmp_path / "killed", wait=False)
    os.kill(files.process_id()[1], signal.SIGKILL)
    with pytest.raises(WorkerLost, match="rank 1 is gone"):
        checkpointer.wait_for_save()
