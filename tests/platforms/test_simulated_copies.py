"""How offloads and checkpoints reach the host, on the device of simulated_device.py: `make test-simulated`."""

import gc
import sys
import threading

import pytest
import torch

from tests.support import oracle, parity
from verl_like.training import checkpoint_writer

pytestmark = pytest.mark.simulated


@pytest.fixture
def device():
    return sys.modules["tests.support.simulated_device"]


def test_offloads_queue_their_copies_and_wait_once(local_pool, model_path, monkeypatch, device):
    actor = parity.build(local_pool, model_path(), param_offload=True, optimizer_offload=True)
    is_queued, copy = [], torch.UntypedStorage.copy_

    def record(target, source, non_blocking=False):
        is_queued.append(non_blocking)
        return copy(target, source)

    monkeypatch.setattr(torch.UntypedStorage, "copy_", record)
    worker = local_pool._ranks._rank._workers["actor"]
    with device.counting() as counts:
        worker.release_device()
        worker.acquire_device()
    assert counts.syncs.total() == 1
    with device.counting() as counts:
        actor.workers.step(0.0)
    assert counts.syncs.total() == 2  # For the gradient's norm, and for the moments.
    assert len(is_queued) == 6 * len(list(worker.engine._model.parameters())) and all(is_queued)


def test_a_save_waits_once_and_reuses_its_pinned_memory(local_pool, model_path, tmp_path, device):
    gc.collect()  # The roles of earlier tests.
    before = set(device.pinned)
    actor, regions = parity.build(local_pool, model_path(num_hidden_layers=4)), []
    for name in ("first", "second"):
        with device.counting() as counts:
            actor.checkpointer.save(tmp_path / name)
        assert counts.syncs.total() == 1
        regions.append({start: size for start, size in device.pinned.items() if start not in before})
    staged_bytes = 12 * actor.workers.info()[0].parameters  # The export is made from the state's copy.
    assert regions[0] == regions[1] and staged_bytes <= sum(regions[0].values()) < 1.25 * staged_bytes
    other = parity.build(local_pool, model_path(num_hidden_layers=4), "other")
    other.checkpointer.save(tmp_path / "other")
    assert device.pinned.keys() - before == regions[0].keys()
    exported, original = oracle.load(tmp_path / "other/huggingface"), oracle.load(model_path(num_hidden_layers=4))
    torch.testing.assert_close(exported.state_dict(), original.state_dict(), atol=0, rtol=0)


def test_a_save_leaves_alone_the_memory_that_an_earlier_one_is_writing(local_pool, platform, tmp_path):
    writer, may_write, written = checkpoint_writer.CheckpointWriter(platform), threading.Event(), []

    class SlowAdapter:
        def write(self, weights, directory):
            may_write.wait()
            written.append(weights["weight"].tolist())

    for value in (1.0, 2.0):
        staged = {"weight": writer.stage(torch.full([2], value, device=platform.device))}
        writer.write_adapter(SlowAdapter(), staged, tmp_path)
        saving = writer.finish(with_digests=False)
    may_write.set()
    assert saving.result().error is None and written == [[1, 1], [2, 2]]
    writer.close()
