"""The adapter for flash-linear-attention, on stand-ins that have the signatures and layouts of its release 0.6."""

import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from tests.models.test_recurrences import CPU, apply_formula, build_case, build_tree, run_with_gradients
from tests.support.matrices import more
from verl_like.batch import Batch
from verl_like.models.packing import PrefixTree
from verl_like.models.recurrent import kernel_check, waves
from verl_like.models.recurrent.metadata import ScanMetadata
from verl_like.platforms import flash_linear_attention

OPERATORS = {"delta_rule": "gated_delta_rule", "channel_delta_rule": "kda", "ssd": "simple_gla"}
KINDS = ["delta_rule", more("channel_delta_rule"), more("ssd")]


class StandIn:
    """One of fla's operators, a token at a time. `fault` names a way in which it goes wrong."""

    def __init__(self, operator, fault):
        self.operator, self.fault, self.calls = operator, fault, []

    def chunk(self, q, k, v, g, beta=None, *, initial_state=None, cu_seqlens=None, cu_seqlens_cpu=None, **options):
        assert len(q) == 1 and cu_seqlens.dtype == torch.int64 and torch.equal(cu_seqlens, cu_seqlens_cpu)
        assert cu_seqlens[-1] == q.shape[1] and (initial_state is None or len(initial_state) == len(cu_seqlens) - 1)
        if self.fault == "raises":
            raise RuntimeError("out of resource: shared memory")
        if self.fault == "no gradient of the state" and initial_state is not None:
            initial_state = initial_state.detach()
        self.calls.append(cu_seqlens.diff().tolist())
        results = []
        for row, (start, stop) in enumerate(pairwise(cu_seqlens.tolist())):
            parts = [None if each is None else each[:, start:stop] for each in (q, k, v, g, beta)]
            state = None if initial_state is None else initial_state[row, None]
            results.append(self._run(*parts, initial_state=state, **options))
        return torch.cat([output for output, _ in results], 1), torch.cat([state for _, state in results])

    def fused_recurrent(self, q, k, v, g, beta=None, **options):
        self.calls.append("step")
        if self.fault == "step forgets the state":
            options["initial_state"] = None
        return self._run(q, k, v, g, beta, **options)

    def _run(self, q, k, v, g, beta, initial_state, output_final_state, scale=None, use_qk_l2norm_in_kernel=False):
        assert q.dtype == k.dtype == v.dtype != torch.float32 and q.shape[:3] == k.shape[:3] == v.shape[:3]
        assert (beta is None) == (self.operator == "simple_gla") and g.ndim == 3 + (self.operator == "kda")
        assert output_final_state and (initial_state is None or initial_state.dtype == torch.float32)
        dtype, (q, k, v) = v.dtype, (each.float() for each in (q, k, v))
        if use_qk_l2norm_in_kernel:
            q, k = F.normalize(q, dim=-1), F.normalize(k, dim=-1)
        state = torch.zeros(len(q), *k.shape[2:], v.shape[3]) if initial_state is None else initial_state
        outputs = []
        for t in range(q.shape[1]):
            state, write = state * g[:, t].exp().view(*state.shape[:2], -1, 1), v[:, t]
            if beta is not None:
                write = beta[:, t, :, None] * (write - (k[:, t, :, :, None] * state).sum(2))
            state = state + k[:, t, :, :, None] * write[:, :, None]
            outputs.append((q[:, t, :, :, None] * state).sum(2) * (scale or q.shape[3] ** -0.5))
        return torch.stack(outputs, 1).to(dtype), state


@pytest.fixture
def install(monkeypatch):
    """Make the CPU count as a GPU, and return a function that installs a stand-in."""
    monkeypatch.setattr(flash_linear_attention, "_DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(kernel_check, "_selected", {})
    kernel_check._warn_once.cache_clear()

    def install(kind, fault=None):
        stand_in = StandIn(operator := OPERATORS[kind], fault)
        functions = {f"chunk_{operator}": stand_in.chunk, f"fused_recurrent_{operator}": stand_in.fused_recurrent}
        monkeypatch.setitem(sys.modules, f"fla.ops.{operator}", SimpleNamespace(**functions))
        return stand_in

    return install


def build_half_case(kind, num_tokens):
    """As a mixer has them in float16: the decay, and Mamba's value, are in float32."""
    recurrence, inputs, _, formula = build_case(kind, num_tokens)
    in_float32 = (0, 3) if kind == "ssd" else (3,)
    return recurrence, [each if index in in_float32 else each.half() for index, each in enumerate(inputs)], formula


def assert_matches_formula(kind, metadata):
    recurrence, inputs, formula = build_half_case(kind, metadata.num_tokens)
    expected = run_with_gradients(lambda rows: apply_formula(formula, [x.float() for x in rows], metadata), inputs, [])
    actual = run_with_gradients(lambda rows: recurrence.scan(rows, metadata)[0], inputs, [])
    for one, other in zip(actual, expected, strict=True):
        assert (one.float() - other.float()).norm() < 2e-3 * other.float().norm()


@pytest.mark.parametrize("kind", KINDS)
def test_the_kernel_scans_a_prefix_tree_in_waves(install, kind, monkeypatch, caplog):
    monkeypatch.setattr(waves, "_CHUNK_SIZE", 8)
    stand_in, metadata = install(kind), build_tree()
    assert_matches_formula(kind, metadata)
    assert len(stand_in.calls) == 2 + len(metadata.plan(waves._plan_waves).waves) > 2 + 3 and not caplog.text


def test_responses_that_begin_alike_take_no_more_waves():
    responses = [[2] * length + [3] * 200 for length in range(16)]
    metadata = ScanMetadata(PrefixTree(Batch.from_token_ids([[1] * 130] * 16, responses)).segments, CPU)
    prompt, leaves = metadata.plan(waves._plan_waves).waves
    assert prompt.host_cu_seqlens.tolist() == [0, 128] and leaves.parents.tolist() == [1] * 17


@pytest.mark.parametrize(
    ("kind", "fault"),
    [("delta_rule", None), more("channel_delta_rule", None), more("ssd", None), ("ssd", "step forgets the state")],
)
@torch.inference_mode()
def test_the_kernel_prefills_and_decodes_unless_its_step_is_wrong(install, kind, fault, caplog):
    stand_in, metadata = install(kind, fault), ScanMetadata.from_lengths([6, 4], CPU)
    recurrence, inputs, formula = build_half_case(kind, metadata.num_tokens)
    expected = apply_formula(formula, [each.float() for each in inputs], metadata)
    prefill, states = recurrence.scan(
        [each[[0, 1, 2, 3, 6, 7]] for each in inputs],
        ScanMetadata.from_lengths([4, 2], CPU),
        recurrence.new_states(inputs, 2),
    )
    steps = [recurrence.step([each[rows] for each in inputs], states) for rows in ([4, 8], [5, 9])]
    actual = torch.cat([prefill, *steps]).float()
    torch.testing.assert_close(actual, expected[[0, 1, 2, 3, 6, 7, 4, 8, 5, 9]], atol=2e-2, rtol=2e-3)
    assert stand_in.calls[2:] == ([] if fault else [[4, 2], "step", "step"])
    assert ("failed its check" in caplog.text) == bool(fault)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("raises", "shared memory"), ("no gradient of the state", "off by"), ("absent", "pip install")],
)
def test_a_kernel_that_fails_its_check_is_not_used(install, fault, message, caplog):
    if fault != "absent":
        install("delta_rule", fault)
    for _ in range(2):
        assert_matches_formula("delta_rule", ScanMetadata.from_lengths([9, 3], CPU))
    assert caplog.text.count(message) == 1 and list(kernel_check._selected.values()) == [None]


def test_float32_never_takes_the_kernel(install):
    stand_in, (recurrence, inputs, _, _) = install("delta_rule"), build_case("delta_rule", 5)
    recurrence.scan(inputs, ScanMetadata.from_lengths([5], CPU))
    assert not stand_in.calls
