"""Checks, on a pool of Ray's workers, that hidden states and routed experts go round the driver and are then freed."""

import gc
import time
from contextlib import contextmanager
from unittest import mock

import numpy as np
import ray
import torch
from ray._private.internal_api import get_memory_info_reply, get_state_from_address

from tests.support import oracle, parity, routing
from verl_like.algorithms.distillation import Divergence
from verl_like.batch.routed_experts import ROUTED_EXPERTS, pack_routed_experts
from verl_like.cluster import WorkerGroup, rank_zero, relay
from verl_like.cluster.object_store import StoredBulk


class Recorder:
    """Stands in for a rollout worker, whose requests have finished with these experts."""

    def __init__(self, platform, requests):
        self._requests = requests

    @rank_zero
    def collect(self, rows, num_copies=1):
        """Return the records of some rows, as if the model had its layers `num_copies` times."""
        requests = [self._requests[row] for row in rows]
        parts, _ = requests[0]
        # Ray keeps a result of under 100 kB out of the object store.
        requests.append(([np.zeros((30_000, *parts[0].shape[1:]), np.uint8)], 30_000))
        tiled = [([np.tile(part, (1, num_copies, 1)) for part in parts], count) for parts, count in requests]
        return pack_routed_experts(tiled)[:-1]


def start_recorder(pool, batch):
    records = zip(batch[ROUTED_EXPERTS], batch.lengths.tolist(), strict=True)
    return WorkerGroup(pool, "recorder", Recorder, {row: each for row, each in enumerate(records) if each[0]})


def collect_records(recorder, batch, rows_by_call):
    """Return a copy of the batch whose records are the recorder's handles."""
    handles = {}
    for rows in rows_by_call:
        rows = [row for row in rows if batch[ROUTED_EXPERTS][row]]
        handles |= zip(rows, recorder.collect(rows), strict=True)
    copy = batch.select_columns(batch.names)
    copy[ROUTED_EXPERTS] = list(map(handles.get, range(len(batch))))
    return copy


@contextmanager
def watching_the_driver():
    """Yield a list of the bytes of each result that the driver gets. It may load nothing from the object store."""
    sizes, unpack = [], relay.unpack

    def counting_unpack(payload, *arguments):
        sizes.append(payload.size)
        return unpack(payload, *arguments)

    with mock.patch.object(relay, "unpack", counting_unpack), mock.patch.object(StoredBulk, "prefetch", None):
        yield sizes


def wait_for_store(is_expected):
    """Wait until the bytes in the object store are as expected, and return them."""
    state = get_state_from_address(ray.get_runtime_context().gcs_address)
    for _ in range(300):
        if is_expected(used := get_memory_info_reply(state).store_stats.object_store_bytes_used):
            return used
        time.sleep(0.1)
    raise AssertionError(f"The object store holds {used} bytes.")


@contextmanager
def leaving_the_store_empty():
    """The block's objects must be freed by their reference counts, with no help from the garbage collector."""
    gc.collect()
    gc.disable()
    try:
        yield
        wait_for_store(lambda used: used < 10_000)  # A pool keeps its routes there.
    finally:
        gc.enable()


def assert_hidden_states_go_round_the_driver(student, path, teachers, directory):
    """`teachers` are a narrow and a wide one, as (role, path). The student learns from the wide one."""
    batch, received = parity.ragged_batch(3), []
    with leaving_the_store_empty():
        for teacher, _ in teachers:
            with watching_the_driver() as sizes:
                batch["teacher_hidden"] = teacher.hidden_states(batch)
            received.append(sum(sizes))
        teacher, teacher_path = teachers[-1]
        model, teacher_model, terms = oracle.load(path), oracle.load(teacher_path), []
        hidden_bytes = 4 * batch.token_count * teacher_model.config.hidden_size
        assert received[0] == received[1] < hidden_bytes / 20
        wait_for_store(lambda used: used > hidden_bytes / 2)  # Ray keeps the smallest results out of the store.

        for row in (batch.select([index]) for index in range(len(batch))):
            sequence = row["prompt_ids"][0], row["response_ids"].tolist()
            own, target = (oracle.logits(each, *sequence) / parity.TEMPERATURE for each in (model, teacher_model))
            own, target = own.log_softmax(-1), target.detach().log_softmax(-1)
            terms.append((target.exp() * (target - own)).sum(-1)[row.mask])
        expected = oracle.gradient(model, torch.cat(terms).mean())
        student.distill_from(teacher, beta=0.0)
        with watching_the_driver():
            parity.assert_gradient(expected, student, batch, Divergence(), directory)
        del batch, row
        student.take_trained_batches()


def assert_routed_experts_go_round_the_driver(actor, path, directory):
    """Also check that the sequences whose records are lost, and only those, are routed by the actor."""
    batch = routing.build_batch(model := oracle.load(path))
    recorder, received = start_recorder(actor.workers.pool, batch), []
    with leaving_the_store_empty():
        for num_copies in (1, 20):
            with watching_the_driver() as sizes:
                records = recorder.collect([0, 1, 2, 3], num_copies)
            received.append(sum(sizes))
        wait_for_store(lambda used: used > 20 * 100_000)
        assert received[0] == received[1] < 2000
        del records

    with watching_the_driver():
        stored = collect_records(recorder, batch, [range(0, 12, 2), range(1, 12, 2)])
        recorder.remove_workers()
        parity.assert_gradient(routing.hf_gradient(model, batch), actor, stored, parity.grpo_loss(), directory)
        assert not actor.runner._recoveries.counts

        stored[ROUTED_EXPERTS][1][0].bulk.ref = ray.put(ray.exceptions.RayError())  # Fetching it raises.
        batch[ROUTED_EXPERTS][1::2] = [None] * 6
        parity.assert_gradient(routing.hf_gradient(model, batch), actor, stored, parity.grpo_loss(), directory)
        assert actor.runner._recoveries.counts == {"lost_routing": 1}
