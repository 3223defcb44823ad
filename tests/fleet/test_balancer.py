"""The remote fleet and its load balancer, on a virtual clock, against servers that only take their time."""

import asyncio
import random
import selectors
from collections import Counter, defaultdict
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from benchmarks.routing import Cost, SimulatedEngine, find_best_split
from verl_like.config.sections.inference import RemoteConfig
from verl_like.fleet import balancer, replicas
from verl_like.fleet.balancer import Backend, LoadBalancer
from verl_like.fleet.base import WeightVersion
from verl_like.fleet.probe import WeightProbe
from verl_like.fleet.remote import server_pool
from verl_like.fleet.remote.fleet import RemoteFleet
from verl_like.fleet.replicas import ReplicaFleet
from verl_like.rollout.requests import Generation, SamplingParams
from verl_like.rpc.http import ServiceError

PARAMS = SamplingParams(256, stop_ids=frozenset({0}))
PROBE = WeightProbe(token_ids=[1, 2], expected=[0.0], role="actor", dtype="float32")
LATENCY, BATCH_LIMIT, THROUGHPUT = Cost(1, 0, 256), Cost(1, 0, 16), Cost(0, 1, 256)


class VirtualClock(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout):
        assert timeout is not None and self.now < 1e6, "The requests never end."
        self.now += timeout
        return []


def run(work):
    clock = VirtualClock()
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(clock)) as runner:
        runner.get_loop().time = lambda: clock.now
        return runner.run(work)


class FakeServer:
    """Stands in for a ServerClient. A request's seed is the length of its response."""

    def __init__(self, url, cost):
        self.url, self.cost, self.engine = url, cost, SimulatedEngine(cost)
        self.load_seconds, self.refusal = 0, None
        self.prompts, self.num_calls, self.in_flight, self.most_in_flight = [], 0, 0, 0

    async def info(self):
        return {"max_length": 999, "max_num_seqs": self.cost.max_num_seqs}

    async def generate(self, version, prompt_ids, params):
        return await self._sample(version, prompt_ids, params.seed, params.max_tokens)

    async def generate_group(self, version, prompt_ids, params, seeds, on_reply):
        async def reply(index, seed):
            on_reply(index, await self._sample(version, prompt_ids, seed, params.max_tokens))

        self.num_calls += any(seeds)
        await asyncio.gather(*(reply(index, seed) for index, seed in enumerate(seeds)))

    async def _sample(self, version, prompt_ids, seed, max_tokens):
        if self.refusal:
            raise ServiceError("refused", self.refusal)
        length = seed or max_tokens  # The fleet's timings have seed 0.
        self.prompts += prompt_ids[:1] if seed else ()
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            await self.engine.decode(length)
        finally:
            self.in_flight -= 1
        return Generation([1] * length, [0.0] * length, "stop", version.version)

    async def close(self):
        pass


class Pool:
    """A real RemoteFleet on fake servers."""

    def __init__(self, monkeypatch, costs, **settings):
        async def load(_, server, *__):
            await asyncio.sleep(server.client.load_seconds)
            return {"probe": [], "dtype": "float32"}

        by_url = {f"http://{index}": FakeServer(f"http://{index}", cost) for index, cost in enumerate(costs)}
        monkeypatch.setattr(server_pool, "ServerClient", lambda url, *_: by_url[url])
        monkeypatch.setattr(server_pool.ServerPool, "_load", load)
        self.servers, self.gate, self.version = list(by_url.values()), asyncio.Event(), 0
        config = RemoteConfig(urls=list(by_url), check_interval=1000, **settings)
        self.fleet = RemoteFleet(config, SimpleNamespace(max_model_len=999))

    async def step(self, groups, num_turns=1):
        """Sync the weights, sample groups of these lengths, and return the seconds that it took."""

        async def run_episode(generate, prompt_ids, length):
            for _ in range(num_turns):
                generation = await generate(prompt_ids, SamplingParams(256, stop_ids=PARAMS.stop_ids, seed=length))
                assert (len(generation.token_ids), generation.version) == (length, self.version)
                prompt_ids = (*prompt_ids, *generation.token_ids)

        loop, fleet = asyncio.get_running_loop(), self.fleet
        started, self.version = loop.time(), self.version + 1
        await fleet.pause()
        await fleet.verify_weights(WeightVersion("run", self.version), PROBE)
        await fleet.resume(self.gate)
        routes, episodes = fleet.route(self.gate, [1] * len(groups), [PARAMS] * len(groups[0])), []
        for number, (route, lengths) in enumerate(zip(routes, groups, strict=True)):
            episodes += map(run_episode, route, [(number,)] * len(route), lengths)
        await asyncio.gather(*episodes)
        return loop.time() - started


def draw_groups(num_groups, seed=0, shortest=1):
    generator = random.Random(seed)
    return [[generator.randint(shortest, 256) for _ in range(8)] for _ in range(num_groups)]


@pytest.mark.parametrize("shortest", [1, 256])
@pytest.mark.parametrize("cost", [LATENCY, BATCH_LIMIT, THROUGHPUT], ids=["latency", "batch limit", "throughput"])
def test_one_slow_server_of_four_costs_little_over_a_perfect_split_from_the_first_step(monkeypatch, cost, shortest):
    costs = [cost.scaled(3), cost, cost, cost]

    async def train():
        pool = Pool(monkeypatch, costs)
        for step in range(3):
            groups = draw_groups(40, step, shortest)
            assert await pool.step(groups) <= 1.25 * find_best_split(costs, groups)
        return pool.servers[0].prompts

    assert bool(run(train())) == (cost is not LATENCY)  # Where it can help, the slow server has a share.


def test_a_server_that_changes_its_speed_is_found_out(monkeypatch):
    async def train():
        pool, groups = Pool(monkeypatch, [LATENCY] * 4), draw_groups(12, shortest=256)
        changing, seconds, shares = pool.servers[0], [], []
        for slowdown in (1, 3, 3, 1, 1):
            changing.engine, changing.prompts = SimulatedEngine(LATENCY.scaled(slowdown)), []
            seconds.append(await pool.step(groups))
            shares.append(len(changing.prompts))
        assert shares == [24, 24, 0, 0, 24] and seconds[2] < 1.25 * 256

    run(train())


def test_a_server_whose_first_batch_was_slow_is_not_starved(monkeypatch):
    generate_group = FakeServer.generate_group

    async def compile_first(server, *given):
        await asyncio.sleep(0 if server.prompts else 200)
        await generate_group(server, *given)

    async def train():
        pool = Pool(monkeypatch, [LATENCY] * 2)
        await pool.step(draw_groups(64))
        assert min(server.most_in_flight for server in pool.servers) > 200

    monkeypatch.setattr(FakeServer, "generate_group", compile_first)
    run(train())


def test_a_group_and_its_turns_keep_to_one_server_within_its_limit_and_begin_in_one_call(monkeypatch):
    async def train():
        pool, servers_of = Pool(monkeypatch, [LATENCY] * 3, max_concurrent=32), defaultdict(set)
        await pool.step(draw_groups(30))
        assert sum(server.num_calls for server in pool.servers) == 30
        for server in pool.servers:
            server.prompts.clear()
        await pool.step(draw_groups(30), num_turns=3)
        for server in pool.servers:
            for prompt in server.prompts:
                servers_of[prompt].add(server.url)
        assert Counter(map(len, servers_of.values())) == {1: 30}
        assert [server.most_in_flight for server in pool.servers] == [32] * 3

    run(train())


def test_a_lone_group_is_spread_over_the_servers(monkeypatch):
    async def train():
        pool = Pool(monkeypatch, [THROUGHPUT] * 4)
        await pool.step(draw_groups(1))
        assert [len(server.prompts) for server in pool.servers] == [2] * 4

    run(train())


@pytest.mark.parametrize(("load_seconds", "share"), [(10, 24), (10**5, 0)])
def test_groups_are_kept_for_a_server_that_is_loading_its_weights_but_not_for_long(monkeypatch, load_seconds, share):
    async def train():
        pool = Pool(monkeypatch, [LATENCY] * 4)
        pool.servers[0].load_seconds = load_seconds
        assert await pool.step(draw_groups(12, shortest=256)) < 1.5 * 256
        assert len(pool.servers[0].prompts) == share

    run(train())


@pytest.mark.parametrize("status", [429, 503])
def test_the_groups_of_a_server_that_is_full_or_failing_go_to_the_others(monkeypatch, status):
    async def train():
        pool = Pool(monkeypatch, [BATCH_LIMIT] * 2)
        await pool.step(draw_groups(8))
        pool.servers[0].refusal, pool.servers[1].prompts = status, []
        await pool.step(draw_groups(8))
        assert len(pool.servers[1].prompts) == 64 and pool.fleet.take_metrics()["rollout/failovers"] > 0

    run(train())


def test_cancelled_requests_leave_the_servers_and_the_queue(monkeypatch):
    async def train():
        pool, groups = Pool(monkeypatch, [BATCH_LIMIT] * 2), draw_groups(12, shortest=256)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pool.step(groups), 100)
        await asyncio.sleep(300)
        assert [(server.in_flight, len(server.prompts)) for server in pool.servers] == [(0, 16)] * 2
        assert await pool.step(groups) < 3.1 * 256

    run(train())


@pytest.mark.parametrize(
    ("is_builtin", "is_asynchronous", "is_fixed"), [(True, False, True), (True, True, False), (False, False, False)]
)
def test_only_a_reproducible_run_keeps_to_a_fixed_route(monkeypatch, is_builtin, is_asynchronous, is_fixed):
    shares = [0, 0]

    def create_replica(_, rank):
        async def generate(prompt_ids, params, priority=0):
            shares[rank] += 1
            await asyncio.sleep(3 if rank else 1)
            return Generation([1], [0.0], "stop", 0)

        return SimpleNamespace(generate=generate)

    async def sample():
        spec = SimpleNamespace(tp_size=1, max_num_seqs=8, is_builtin=is_builtin)
        fleet, gate = ReplicaFleet("rollout", Mock(size=2), spec), asyncio.Event()
        gate.set()
        routes = fleet.route(gate, [1] * 40, [PARAMS] * 2, is_asynchronous)
        await asyncio.gather(*(generate((1,), PARAMS) for route in routes for generate in route))

    monkeypatch.setattr(replicas, "WorkerGroup", lambda pool, *_, **__: Mock(pool=pool, device_memory=lambda: [1]))
    monkeypatch.setattr(replicas, "Replica", create_replica)
    run(sample())
    assert shares == ([40, 40] if is_fixed else [60, 20])


def test_planning_takes_a_few_forecasts_for_each_request_however_many_replicas_there_are(monkeypatch):
    async def generate(_, params):
        await asyncio.sleep(params.seed)
        return Generation([1] * params.seed, [], "stop", 0)

    async def sample():
        routes = LoadBalancer(Backend(generate, 8) for _ in range(128)).route(512, [PARAMS] * 8, 128)
        pairs = (pair for each in zip(routes, draw_groups(512), strict=True) for pair in zip(*each, strict=True))
        await asyncio.gather(*(attempt((), SamplingParams(256, seed=length)) for attempt, length in pairs))

    seconds_for, calls = balancer.Forecast.seconds_for, []
    monkeypatch.setattr(balancer.Forecast, "seconds_for", lambda *given: calls.append(0) or seconds_for(*given))
    run(sample())
    assert 512 < len(calls) < 3 * 4096
