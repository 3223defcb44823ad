"""The scheduler and the block manager, with no model: a slot holds the very tokens that its keys would depend on."""

import random
from concurrent.futures import Future

import pytest

from tests.support.matrices import only
from verl_like.config.sections.inference import SpeculationConfig
from verl_like.platforms.kernels import BLOCK_SIZE
from verl_like.rollout.hf.request import Request
from verl_like.rollout.hf.scheduler import Scheduler, SchedulerConfig
from verl_like.rollout.requests import SamplingParams


class Simulation:
    """Steps a scheduler, and checks that every token would attend to the keys of its own sequence."""

    def __init__(self, vocabulary=1000, **limits):
        defaults = {"max_num_seqs": 8, "max_prefill_tokens": 64, "max_blocks": 10**4, "enable_prefix_caching": True}
        self.config = SchedulerConfig(**defaults | limits)
        self.scheduler, self.vocabulary = Scheduler(self.config), vocabulary
        self.slots, self.batches = {}, []

    @property
    def manager(self):
        return self.scheduler._block_manager

    def add(self, prompt, max_tokens, seed=0):
        params = SamplingParams(max_tokens, seed=seed)
        self.scheduler.add(request := Request(prompt=tuple(prompt), params=params, result=Future(), weight_version=0))
        return request

    def run(self):
        while self.scheduler.has_requests():
            self.step()

    def step(self):
        if not (batch := self.scheduler.schedule()):
            return
        self.batches.append([(chunk.start, tuple(chunk.token_ids)) for chunk in batch.chunks])
        assert (
            sum(len(chunk.token_ids) for chunk in batch.chunks[batch.num_decodes :]) <= self.config.max_prefill_tokens
        )
        sequences = [(*chunk.request.all_token_ids[: chunk.start], *chunk.token_ids) for chunk in batch.chunks]
        tables = [batch.block_tables[chunk.row].tolist() for chunk in batch.chunks]

        def slot(table, position):
            return table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE

        writes = [
            (slot(table, position), ids[: position + 1])
            for chunk, ids, table in zip(batch.chunks, sequences, tables, strict=True)
            for position in range(chunk.start, chunk.stop)
        ]
        targets = [*(target for target, _ in writes), *batch.slot_copies]
        assert len(set(targets)) == len(targets)
        assert min(targets) >= BLOCK_SIZE and max(targets) < batch.num_blocks * BLOCK_SIZE
        self.slots.update(writes)
        self.slots.update({target: self.slots[source] for target, source in batch.slot_copies.items()})
        for ids, table in zip(sequences, tables, strict=True):
            assert all(self.slots[slot(table, position)] == ids[: position + 1] for position in range(len(ids)))

        rows, sampled = iter(batch.logit_indices), []
        for request, draft in zip(batch.requests, batch.drafts, strict=True):
            for count, uniform in enumerate(request.draw_uniforms(1 + len(draft))):
                assert writes[next(rows)][1] == (*request.all_token_ids, *draft[:count])
                sampled.append(int(uniform * self.vocabulary))
        self.scheduler.postprocess(batch, sampled, [0.0] * len(sampled))
        self.check_blocks()

    def check_blocks(self):
        manager = self.manager
        held = [block for allocation in self.scheduler._running.values() for block in allocation.blocks]
        assert manager._ref_counts == {0: 1} | {block: held.count(block) for block in held}
        states = [*manager._ref_counts, *manager._evictable, *manager._free_blocks]
        assert sorted(states) == list(range(manager.num_blocks)) and manager.num_blocks <= manager.max_blocks
        nodes, age = manager._tree.nodes, {block: index for index, block in enumerate(manager._evictable)}
        assert set(age) <= set(nodes) and not set(nodes) & set(manager._free_blocks)
        for block, node in nodes.items():
            assert node.parent < 0 or len(nodes[node.parent].token_ids) == BLOCK_SIZE
            assert node.parent not in age or age[block] < age[node.parent]  # A child is evicted first.


def run_random_requests(simulation, seed, num_events=120):
    """Groups, branches and next turns over few distinct tokens, with cancellations and resets. Returns the requests."""
    rng, requests = random.Random(seed), []
    for _ in range(num_events):
        if rng.random() < 0.4:
            earlier = rng.choice(requests[-12:]).all_token_ids[:90] if requests else ()
            prompt = earlier[: rng.choice([len(earlier), rng.randint(0, len(earlier))])]
            prompt += tuple(rng.choices(range(2), k=rng.choice([0, 1, 3, 16, 30]) or not prompt))
            requests += [
                simulation.add(prompt, rng.randint(1, 100), rng.randrange(3)) for _ in range(rng.randint(1, 3))
            ]
        elif requests and rng.random() < 0.1:
            rng.choice(requests).result.cancel()
        elif rng.random() < 0.02:
            simulation.scheduler.reset_prefix_cache()
        else:
            for _ in range(rng.choice([1, 12])):
                simulation.step()
    simulation.run()
    return requests


@pytest.mark.parametrize("seed", only([0, 1], list(range(60))))
def test_every_token_reads_its_own_keys_and_no_block_is_lost(seed):
    limits = [
        {"max_blocks": 36, "max_prefill_tokens": 7},
        {"max_blocks": 50, "speculation": SpeculationConfig(True, 4, 0.0)},
        {"max_num_seqs": 30, "max_prefill_tokens": 200},
    ]
    simulation = Simulation(vocabulary=2, **limits[seed % 3])
    requests = run_random_requests(simulation, seed)
    assert all(each.result.cancelled() or len(each.token_ids) == each.params.max_tokens for each in requests)
    assert simulation.manager.num_used_blocks == 1


def test_after_a_reset_the_batches_are_those_of_a_new_scheduler():
    new, used = Simulation(2, max_blocks=20), Simulation(2, max_blocks=20)
    used.add([0] * 500, 1)  # It exceeds the budget.
    used.run()
    used.scheduler.reset_prefix_cache()
    used.batches.clear()
    for simulation in (new, used):
        run_random_requests(simulation, 5, num_events=25)
    assert used.batches == new.batches


def test_a_common_prefix_is_prefilled_once_even_within_a_step():
    simulation, system = Simulation(max_prefill_tokens=1000), range(100, 137)
    questions = [[1, 2, 3], [1, 2, 4, 5], [1, 2, 4, 6], [7]]
    requests = [simulation.add([*system, *question], 2, seed) for question in questions for seed in range(2)]
    simulation.run()
    assert [each.num_prefilled_tokens for each in requests] == [40, 0, 2, 0, 1, 0, 1, 0]
    assert len(simulation.batches) == 2


def test_a_long_prompt_is_prefilled_in_chunks_beside_running_requests():
    simulation = Simulation(max_prefill_tokens=40)
    simulation.add([1], 9)
    simulation.step()
    simulation.add(range(100, 200), 1)
    simulation.run()
    assert [[len(ids) for _, ids in batch] for batch in simulation.batches[1:5]] == [[1, 40], [1, 40], [1, 20], [1]]


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    simulation = Simulation(max_blocks=10)

    def prefilled(first, length=64):
        request = simulation.add(range(first, first + length), 1)
        simulation.run()
        return request.num_prefilled_tokens

    assert [prefilled(100, 63), prefilled(100), prefilled(200)] == [63, 1, 64]
    assert prefilled(100, 65) == 1  # All nine blocks are now taken.
    assert [prefilled(300, 32), prefilled(100, 66), prefilled(200)] == [32, 1, 32]


def test_a_preempted_request_prefills_only_what_was_evicted():
    simulation = Simulation(max_blocks=20)
    first, second = simulation.add(range(100, 116), 160, 0), simulation.add(range(200, 216), 160, 1)
    simulation.run()
    # Each had nine blocks when the first took the last. It then evicted one, and the second lost those 16 tokens.
    assert (first.num_prefilled_tokens, second.num_prefilled_tokens) == (16, 16 + 17)


def test_single_turns_take_little_of_the_budget_and_episodes_what_they_need():
    single, episodes = Simulation(max_blocks=320, max_num_seqs=2), Simulation(max_blocks=320, max_num_seqs=2)
    for index in range(60):
        single.add([index] * 40, 8)
    single.run()
    assert single.manager.num_blocks <= 1 + 2 * 3 + 320 // 16

    requests = [episodes.add([index] * 20, 8) for index in range(10)]
    for _ in range(8):
        episodes.run()
        requests = [episodes.add([*each.all_token_ids, *[5] * 20], 8) for each in requests]
    episodes.run()
    assert {each.num_prefilled_tokens for each in requests} == {21}
    assert episodes.manager.num_blocks == 1 + 10 * 16  # A turn takes over the last one's partly filled block.
