"""Stop strings beside speculative decoding, routing replay and remote servers. The contract suite has the rest."""

import asyncio
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from tests.support import engines, oracle, routing, tiny
from tests.support.generation import PROMPTS, find_stop_length, generate
from tests.support.servers import ServerProcess
from verl_like.config.sections.inference import SpeculationConfig
from verl_like.fleet.base import WeightVersion
from verl_like.fleet.remote.server_client import ServerClient
from verl_like.models.loading import ModelSource
from verl_like.models.weights.names import weight_views
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.process.engine import SubprocessEngine
from verl_like.rollout.process.replica_placement import ReplicaNode, ReplicaPlacement
from verl_like.rollout.requests import SamplingParams

PROMPT, PARAMS = PROMPTS[0], SamplingParams(40, 2.0, seed=3)
TOKENIZER = tiny.tokenizer()


def stopping_within(token_ids, end):
    """Return parameters whose stop string is the text of the first `end` tokens, less the first token."""
    stop = TOKENIZER.decode(token_ids[1:end])
    assert find_stop_length(TOKENIZER, token_ids, [stop]) == end
    return replace(PARAMS, stop=(stop,))


@pytest.mark.contract
def test_a_stop_string_ends_a_response_at_any_place_in_a_draft(engine):
    drafting = engine(speculation=SpeculationConfig(True, 4, 0.0))
    [whole], ends = generate(drafting, [(PROMPT, PARAMS)]), range(8, 14)
    hinted = [replace(stopping_within(whole.token_ids, end), hints=(tuple(whole.token_ids),)) for end in ends]
    for end, result in zip(ends, generate(drafting, [(PROMPT, params) for params in hinted]), strict=True):
        assert (result.token_ids, result.finish_reason) == (whole.token_ids[:end], "stop")
        assert result.log_probs == pytest.approx(whole.log_probs[:end], abs=1e-4)
        assert end / 2 < result.accepted < end


@pytest.mark.cluster
@pytest.mark.parametrize("case", [engines.case(name, more=True) for name in ("hf", "sglang")])
def test_the_routed_experts_end_with_the_response(case, platform, model_path):
    """vLLM's model runner for CPUs returns no experts."""
    [name], path = case, model_path("qwen3_moe", moe_intermediate_size=64, **engines.WIDE)
    spec = RolloutSpec(ModelSource(path), "float32", 16, 0.3, name, engines.python(name), returns_routed_experts=True)
    engine = SubprocessEngine(spec, platform, ReplicaPlacement([ReplicaNode([platform.visible_device()])]))
    model = oracle.load(path)

    async def sample():
        await engine.start()
        await engine.load_weights(weight_views(model).items(), 0)
        whole = await engine.generate(PROMPT, PARAMS)
        for end in (8, 20, 40):
            params = replace(stopping_within(whole.token_ids, end), routed_experts_start=0)
            result = await engine.generate(PROMPT, params)
            assert (result.token_ids, result.finish_reason) == (whole.token_ids[:end], "stop")
            expected = routing.own_experts(model, [*PROMPT, *result.token_ids[:-1]])
            np.testing.assert_array_equal(np.concatenate(result.routed_experts), expected)

    with asyncio.Runner() as runner, closing(engine):
        runner.run(sample())


@pytest.mark.cluster
@pytest.mark.exhaustive
def test_a_remote_server_stops_also_at_a_string_that_began_before_its_request(model_path, tmp_path):
    async def sample(url):
        client, version = ServerClient(url, "", 60), WeightVersion("", 0)
        whole = await client.generate(version, PROMPT, PARAMS)
        result = await client.generate(version, PROMPT, stopping_within(whole.token_ids, 9))
        assert (result.token_ids, result.finish_reason) == (whole.token_ids[:9], "stop")
        across = replace(PARAMS, stop=(TOKENIZER.decode([*PROMPT[-3:], *whole.token_ids[:4]]),))
        for resumed_tokens, length in ((3, 4), (2, 40)):
            result = await client.generate(version, PROMPT, replace(across, resumed_tokens=resumed_tokens))
            assert result.token_ids == whole.token_ids[:length]
        await client.close()

    with ServerProcess(model_path(), tmp_path / "log") as server:
        asyncio.run(sample(server.url))
