"""What an earlier release stored goes on in this one."""

import json
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import oracle
from verl_like import load_config, train


@pytest.mark.parametrize("backend", ["fsdp", "megatron"])
def test_a_run_of_format_1_ends_as_it_did_then(format_1, monkeypatch, caplog, backend):
    """From its own config.yaml, on one worker where it had two."""
    if backend == "megatron":
        pytest.importorskip("megatron.core")
    monkeypatch.chdir(format_1)
    layout = ["actor.megatron.tensor_model_parallel_size=1", "actor.expert_parallel_size=1"]
    alone = ["trainer.launcher=local", "trainer.n_gpus_per_node=1", "actor.optimizer_offload=true", *layout]
    with caplog.at_level("INFO"):
        train(load_config(alone, f"{backend}/config.yaml"))
    assert "Resuming from" in caplog.text
    ended, then = (oracle.load(path).state_dict() for path in (f"{backend}/final_model", f"{backend}_at_step_3"))
    torch.testing.assert_close(ended, then, atol=2e-5, rtol=0)
    versions = [json.loads((format_1 / backend / f"global_step_{step}/job.json").read_text()) for step in (2, 3)]
    assert [state["format_version"] for state in versions] == [1, 2]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.data())
def test_megatrons_flat_range_is_a_few_boxes(shape, data):
    pytest.importorskip("megatron.core")
    from verl_like.training.megatron.optimizer_state import boxes

    start, stop = sorted(data.draw(st.integers(0, math.prod(shape))) for _ in range(2))
    whole, found = torch.arange(math.prod(shape)).view(shape), list(boxes(shape, start, stop))
    pieces = [whole[tuple(slice(at, at + size) for at, size in zip(*box, strict=True))] for box in found]
    assert [tuple(piece.shape) for piece in pieces] == [size for _, size in found] and len(found) < 2 * len(shape)
    assert [entry for piece in pieces for entry in piece.flatten().tolist()] == list(range(start, stop))
