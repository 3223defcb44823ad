"""The contract of a RolloutEngine: on the built-in engine, in the worker and in a subprocess, vLLM and SGLang."""

import asyncio
import shutil
from contextlib import closing
from dataclasses import replace
from ipaddress import ip_address

import psutil
import pytest
import torch

from tests.support import engines, oracle, tiny
from tests.support.generation import PROMPTS, REQUESTS, find_stop_length
from verl_like import UserError
from verl_like.config.sections.inference import RemoteConfig
from verl_like.fleet.remote.fleet import RemoteFleet
from verl_like.models.loading import ModelSource
from verl_like.models.weights.names import weight_views
from verl_like.platforms.network import find_free_port
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.hf import HFEngine
from verl_like.rollout.process.engine import SubprocessEngine
from verl_like.rollout.process.replica_placement import ReplicaNode, ReplicaPlacement
from verl_like.rollout.requests import SamplingParams

pytestmark = pytest.mark.contract

LONG_PROMPT = tuple(range(5, 30)) * 12  # Fills whole blocks of any engine's prefix cache.
# Its last tokens have several characters, of several bytes each.
TOKENIZER = tiny.tokenizer(letters=[*tiny.LETTERS[:-8], *(f"é{number}語" for number in range(8))])


class Harness:
    """An engine, its event loop, and the model whose weights it should have."""

    def __init__(self, engine, run, path, precision):
        self.engine, self.run, self._path = engine, run, path
        # These models are wider than the others, and round less.
        self.tolerance, self.slack = (0.1, 0.1) if precision.rounding else (1e-4, 0)

    def load(self, seed=0, version=0):
        self.model = oracle.load(self._path(seed))
        self.run(self.engine.load_weights(weight_views(self.model).items(), version))
        self.run(self.engine.wake())

    def generate(self, requests=REQUESTS):
        async def together():
            return await asyncio.gather(*(self.engine.generate(*request) for request in requests))

        return self.run(together())

    def check(self, results, requests=REQUESTS):
        for (prompt, params), result in zip(requests, results, strict=True):
            expected = oracle.log_probs(self.model, prompt, result.token_ids, params.temperature or 1)
            assert result.log_probs == pytest.approx(expected.tolist(), abs=self.tolerance)
        return results


@pytest.fixture(
    scope="module",
    params=[
        engines.case("hf", "llama"),
        engines.case("hf-process", "qwen3"),
        engines.case("vllm", "llama", more=True),  # Which vLLM runs through Transformers' classes,
        engines.case("vllm", "qwen3"),  # and through its own.
        engines.case("sglang", "llama", more=True),
        engines.case("sglang", "qwen3"),
    ],
)
def started(request, platform, model_path, precision, tmp_path_factory):
    name, family = request.param

    def path(seed):
        return model_path(family, seed=seed, **engines.WIDE)

    directory = shutil.copytree(path(0), tmp_path_factory.mktemp(name) / "model")
    TOKENIZER.save_pretrained(directory)
    spec = RolloutSpec(ModelSource(str(directory)), precision.dtype, 16, 0.3, max_model_len=2000, bucket_bytes=2**17)
    with asyncio.Runner() as runner:
        if name == "hf":
            engine = HFEngine(spec, platform)
        else:
            spec = replace(spec, engine=name.removesuffix("-process"), python=engines.python(name))
            engine = SubprocessEngine(spec, platform, ReplicaPlacement([ReplicaNode([platform.visible_device()])]))
        with closing(engine):
            if name != "hf":
                runner.run(engine.start())
            yield Harness(engine, runner.run, path, precision)


@pytest.fixture
def harness(started):
    started.load()
    return started


def test_log_probs_are_those_of_transformers(harness):
    harness.check(harness.generate())
    expected = oracle.log_probs(harness.model, PROMPTS[2][:1], PROMPTS[2][1:]).tolist()
    assert harness.run(harness.engine.score(PROMPTS[2])) == pytest.approx(expected, abs=harness.tolerance)


def test_the_top1_tokens_are_those_of_transformers(harness):
    expected = oracle.logits(harness.model, PROMPTS[2][:1], PROMPTS[2][1:]).log_softmax(-1)
    tokens, log_probs = zip(*harness.run(harness.engine.score_top1(PROMPTS[2])), strict=True)
    assert log_probs == pytest.approx(expected.amax(-1).tolist(), abs=harness.tolerance)
    assert (expected.amax(-1) - expected[range(len(tokens)), tokens]).max() <= harness.slack


def test_requests_that_are_cancelled_free_their_slots(harness):
    async def after_cancelling():
        endless = [harness.engine.generate(PROMPTS[0], SamplingParams(1900, seed=seed)) for seed in range(400)]
        tasks = list(map(asyncio.create_task, endless))
        await asyncio.sleep(1)
        for task in tasks:
            task.cancel()
        return await asyncio.wait_for(harness.engine.generate(*REQUESTS[0]), 60)  # They would take many minutes.

    harness.check([harness.run(after_cancelling())], REQUESTS[:1])


def test_nothing_listens_beyond_loopback(harness):
    family = psutil.Process().children(recursive=True)
    addresses = [link.laddr.ip for each in family for link in each.net_connections() if link.status == "LISTEN"]
    assert [ip for ip in addresses if not ip_address(ip.removeprefix("::ffff:")).is_loopback] == []


@pytest.mark.parametrize("case", [engines.case("vllm"), engines.case("sglang", more=True)])
def test_a_replica_that_spans_nodes_listens_only_on_the_clusters_address(case, platform, model_path):
    """Two nodes on one machine, at an address that is neither a wildcard nor the usual one."""
    [name], source = case, ModelSource(model_path("qwen3", **engines.WIDE))
    spec = RolloutSpec(source, "float32", 16, 0.3, max_model_len=100, engine=name, python=engines.python(name))
    nodes = [ReplicaNode([platform.visible_device()], address="127.0.0.2", port=find_free_port()) for _ in range(2)]
    halves = [
        SubprocessEngine(replace(spec, tp_size=2), platform, ReplicaPlacement(nodes, tp_rank=rank)) for rank in range(2)
    ]

    async def start():
        await asyncio.gather(*(half.start() for half in halves))

    with asyncio.Runner() as runner, closing(halves[0]), closing(halves[1]):
        runner.run(start())
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        listening = {link.laddr for each in family for link in each.net_connections() if link.status == "LISTEN"}
    assert [each for each in listening if not ip_address(each.ip.removeprefix("::ffff:")).is_loopback] == []
    assert ("127.0.0.2", nodes[0].port) in listening


def test_greedy_is_transformers_greedy_beside_sampled_requests(harness):
    requests = [(PROMPTS[0], SamplingParams(20, temperature=0)), *REQUESTS[:3]]
    result = harness.check(harness.generate(requests), requests)[0]
    logits = oracle.logits(harness.model, PROMPTS[0], result.token_ids)
    assert (logits.amax(-1) - logits[range(20), result.token_ids]).max() <= harness.slack


@pytest.mark.parametrize("limit", [{"top_k": 3}, {"top_p": 0.3}])
def test_top_k_and_top_p_limit_the_tokens_and_leave_their_log_probs(harness, limit):
    requests = [(PROMPTS[0], SamplingParams(12, 0.8, seed=seed, **limit)) for seed in range(8)]
    results = harness.check(harness.generate(requests), requests)
    assert len({tuple(result.token_ids) for result in results}) > 1
    for result in results:
        probs = (oracle.logits(harness.model, PROMPTS[0], result.token_ids) / 0.8).softmax(-1)
        likelier = probs > (1 + harness.slack) * probs.gather(1, torch.tensor(result.token_ids)[:, None])
        assert likelier.sum(1).max() < limit.get("top_k", 999)
        assert (probs * likelier).sum(1).max() < limit.get("top_p", 1)


def test_tokens_are_drawn_in_their_proportions(harness):
    results = harness.generate(
        [(PROMPTS[0], SamplingParams(1, 0.5).with_derived_seed(number)) for number in range(300)]
    )
    log_probs = (oracle.logits(harness.model, PROMPTS[0], [0])[0] / 0.5).log_softmax(-1)
    mean = (log_probs.exp() * log_probs).sum()
    deviation = ((log_probs.exp() * (log_probs - mean) ** 2).sum() / len(results)).sqrt()
    assert abs(log_probs[[result.token_ids[0] for result in results]].mean() - mean) < 4 * deviation


def test_the_requests_stop_ids_end_a_response_and_no_others(harness):
    stops = frozenset(range(10, 16))
    results = harness.generate([(PROMPTS[0], SamplingParams(60, 2.0, stop_ids=stops, seed=seed)) for seed in range(48)])
    ends = {result.token_ids[-1] for result in results if result.finish_reason == "stop"}
    assert len(ends) > 1 and ends <= stops and not any(stops & set(result.token_ids[:-1]) for result in results)
    assert all(len(result.token_ids) == 60 for result in results if result.finish_reason != "stop")
    assert any(harness.model.config.eos_token_id in result.token_ids[:-1] for result in results)
    [endless] = harness.generate([(PROMPTS[0], SamplingParams(40, 2.0))])
    assert (len(endless.token_ids), endless.finish_reason) == (40, "length")


def test_a_response_ends_with_the_token_that_completes_its_first_stop_string(harness):
    if harness.slack:
        pytest.skip("in bfloat16 a row's rounding depends on its batch")
    plain = [(PROMPTS[0], SamplingParams(60, 2.0, seed=seed)) for seed in range(6)]
    requests, expected = [], []
    for (prompt, params), whole in zip(plain, harness.generate(plain), strict=True):
        text, prompt_end = TOKENIZER.decode(whole.token_ids), TOKENIZER.decode(prompt[-3:])
        for stops in (
            [text[2:7]],  # Across tokens.
            ["é", ""],  # Inside a token.
            ["<bot>", "<user>", "</s>", text[-3:]],  # Special tokens, and the first of several.
            [prompt_end, prompt_end + text[:1]],  # The prompt is not searched.
            [text],
        ):
            length = find_stop_length(TOKENIZER, whole.token_ids, stops)
            for max_tokens in {60, length or 60}:  # It may come with the last token that is allowed.
                requests.append((prompt, replace(params, stop=tuple(stops), max_tokens=max_tokens)))
                expected.append((whole.token_ids[:length], "stop" if length else "length"))
    results = harness.check(harness.generate(requests), requests)
    assert [(result.token_ids, result.finish_reason) for result in results] == expected
    last_ids = {token_ids[-1] for token_ids, reason in expected if reason == "stop"}
    assert min(last_ids) < len(tiny.SPECIAL) and max(last_ids) >= tiny.VOCABULARY - 8


def test_the_engine_does_not_run_on_after_a_stop_string(harness, monkeypatch):
    sampled = []
    if isinstance(harness.engine, SubprocessEngine):  # It cuts off what its process sampled before the abort.
        call = harness.engine._call

        async def record(*arguments):
            sampled.append(await call(*arguments))
            return sampled[-1]

        monkeypatch.setattr(harness.engine, "_call", record)
    results = harness.generate([(PROMPTS[0], SamplingParams(1900, 2.0, stop=("語",), seed=seed)) for seed in range(4)])
    assert {result.finish_reason for result in results} == {"stop"}
    assert max(len(each.token_ids) for each in [*results, *sampled]) < 600


def test_a_stop_string_may_span_the_parts_of_a_partial_rollout(harness):
    fleet, gate = RemoteFleet(RemoteConfig(), harness.engine._spec), asyncio.Event()  # Any fleet joins the parts.
    gate.set()

    async def generate_part(context, params):
        """Sample as if a weight sync came after every four tokens."""
        part = await harness.engine.generate(context, replace(params, max_tokens=4))
        reason = "abort" if part.finish_reason == "length" else part.finish_reason
        return replace(part, finish_reason=reason, version=(len(context) - len(PROMPTS[0])) // 4)

    params = SamplingParams(60, 2.0)
    whole = harness.run(fleet.generate(gate, generate_part, PROMPTS[0], params))
    stops = (TOKENIZER.decode(whole.token_ids[1:42]),)
    length = find_stop_length(TOKENIZER, whole.token_ids, stops)
    result = harness.run(fleet.generate(gate, generate_part, PROMPTS[0], replace(params, stop=stops)))
    assert (result.token_ids, result.finish_reason) == (whole.token_ids[:length], "stop")
    assert result.versions == [position // 4 for position in range(length)] and length > 8


def test_a_sample_depends_on_its_seed_and_not_on_its_batch(harness):
    if harness.slack:
        pytest.skip("in bfloat16 a row's rounding depends on its batch")
    together = [result.token_ids for result in harness.generate()]
    assert len({tuple(ids) for ids in together}) == len(together)
    assert [result.token_ids for result in harness.generate(REQUESTS[::-2])] == together[::-2]


def test_continuous_batching_admits_requests_while_others_run(harness):
    async def staggered():
        tasks = []
        for request in REQUESTS:
            tasks.append(asyncio.create_task(harness.engine.generate(*request)))
            await asyncio.sleep(0.004)
        return await asyncio.gather(*tasks)

    harness.check(harness.run(staggered()))


@pytest.mark.parametrize("sleeps", [False, True])
def test_new_weights_reset_the_prefix_cache(harness, sleeps):
    requests = [(LONG_PROMPT, SamplingParams(4)), *REQUESTS]
    harness.generate(requests)
    if sleeps:
        harness.run(harness.engine.sleep())
        with pytest.raises(RuntimeError, match="has no weights"):
            harness.generate()
    harness.load(seed=1, version=7)
    assert {result.version for result in harness.check(harness.generate(requests), requests)} == {7}


def test_a_missing_misshapen_or_unknown_tensor_is_an_error_and_the_next_update_mends_it(harness):
    weights, name = weight_views(harness.model), "model.layers.1.self_attn.k_proj.weight"
    for faulty, message in (
        ({key: value for key, value in weights.items() if key != name}, f"no weights came for {name}"),
        (weights | {name: weights[name][:1]}, f"no place for {name}"),
        (weights | {"extra": weights[name]}, "no place for extra"),
    ):
        with pytest.raises(ValueError, match=message):
            harness.run(harness.engine.load_weights(faulty.items(), 8))
        with pytest.raises(RuntimeError, match="has no weights"):
            harness.generate()
    harness.load(seed=1)
    harness.check(harness.generate())


@pytest.mark.parametrize("how", ["abort", "sleep"])
def test_aborted_requests_return_their_tokens_so_far(harness, how):
    requests = [(PROMPTS[0], SamplingParams(1900, seed=seed)) for seed in range(20)]  # More than run at once.

    async def interrupted():
        # vLLM reads requests on a pool of threads, so they reach it in no fixed order. Only one that follows several
        # others, and leaves itself a free slot, is sure to end after some of those have tokens.
        tasks = [asyncio.create_task(harness.engine.generate(*request)) for request in requests[:12]]
        await asyncio.create_task(harness.engine.generate(PROMPTS[0], SamplingParams(6)))
        tasks += [asyncio.create_task(harness.engine.generate(*request)) for request in requests[12:]]
        await asyncio.sleep(0.05)  # For these to join the engine's queue. Any that are late must be aborted too.
        await getattr(harness.engine, how)()
        return await asyncio.gather(*tasks)

    results = harness.check(harness.run(interrupted()), requests)
    assert {result.finish_reason for result in results} == {"abort"}
    assert 0 < max(len(result.token_ids) for result in results) < 1900


def test_a_prompt_that_the_model_cannot_read_is_refused(harness):
    for prompt in ((), (5, 10**6)):
        with pytest.raises(UserError, match="at least one token, and ids below"):
            harness.generate([(prompt, SamplingParams(2))])
