"""The scheduler and the state manager, with no model: a slot holds the very tokens that its state would depend on."""

import pytest

from tests.rollout.test_block_manager import Simulation, run_random_requests
from tests.support.matrices import only
from verl_like.rollout.hf.recurrent.state_manager import NUM_RESERVED_SLOTS, ZERO_SLOT, count_running_slots


class StateSimulation(Simulation):
    """Also checks that every chunk goes on from the state of its own sequence."""

    def __init__(self, max_state_slots=200, **limits):
        super().__init__(max_state_slots=max_state_slots, **limits)
        self.states = {ZERO_SLOT: ()}
        schedule = self.scheduler.schedule
        self.scheduler.schedule = lambda: self.advance_states(schedule())

    def advance_states(self, batch):
        if batch:
            states = batch.states
            assert len(set(states.slots)) == len(states.slots) and states.num_slots <= self.config.max_state_slots
            assert all(NUM_RESERVED_SLOTS <= slot < states.num_slots for slot in (*states.slots, *states.copies))
            self.states |= {target: self.states.get(source) for target, source in states.copies.items()}
            for chunk, slot in zip(batch.chunks, states.slots, strict=True):
                assert self.states[slot] == chunk.request.all_token_ids[: chunk.start]
                self.states[slot] += tuple(chunk.token_ids)
        return batch

    def check_blocks(self):
        super().check_blocks()
        manager = self.scheduler._states
        slots = [*manager.slots.values(), *manager._free_slots, *(each.slot for each in manager._snapshots.values())]
        assert sorted(slots) == list(range(NUM_RESERVED_SLOTS, manager.num_slots))


def count_prefilled(requests):
    return sum(request.num_prefilled_tokens for request in requests)


@pytest.mark.parametrize("seed", only([1], list(range(80))))
def test_every_chunk_goes_on_from_its_own_state_and_no_slot_is_lost(seed):
    limits = [
        {"max_blocks": 36, "max_prefill_tokens": 7},
        {"max_state_slots": 12},
        {"max_state_slots": 10, "max_blocks": 50},
        {"max_num_seqs": 30, "max_prefill_tokens": 200},
    ]
    simulation = StateSimulation(vocabulary=2, **limits[seed % 4])
    requests = run_random_requests(simulation, seed)
    assert all(each.result.cancelled() or len(each.token_ids) == each.params.max_tokens for each in requests)
    assert simulation.manager.num_used_blocks == 1 and not simulation.scheduler._states.slots


@pytest.mark.parametrize("max_state_slots", [6, 200])
def test_a_groups_prompt_is_prefilled_once_though_groups_start_alike(max_state_slots):
    simulation = StateSimulation(
        max_state_slots, max_num_seqs=count_running_slots(max_state_slots), max_prefill_tokens=1000
    )
    prompts = [(*range(40), *[100 + group] * 20) for group in range(4)]
    requests = [simulation.add(prompt, 5, seed) for prompt in prompts for seed in range(8)]
    simulation.run()
    if max_state_slots == 200:
        assert count_prefilled(requests) == 4 * 60 and len(simulation.batches) == 1 + 5
    else:  # A sample that joins later runs the last token again.
        assert 4 * 60 < count_prefilled(requests) <= 4 * (60 + 7)


def test_a_long_system_prompt_is_prefilled_twice_however_many_share_it():
    simulation = StateSimulation(max_prefill_tokens=1000)
    requests = [simulation.add((*range(96), *[100 + index] * 10), 3) for index in range(8)]
    simulation.run()
    assert count_prefilled(requests) == 2 * 96 + 8 * 10


def test_a_preempted_request_goes_on_from_its_snapshot():
    simulation = StateSimulation(max_blocks=20)
    requests = [simulation.add([index] * 40, 30, index) for index in range(2)]
    for _ in range(10):
        simulation.step()
    simulation.scheduler._preempt_newest()
    simulation.run()
    assert [request.num_prefilled_tokens for request in requests] == [40, 41]


def test_single_turns_take_few_slots_and_episodes_keep_theirs_in_a_small_budget():
    simulation = StateSimulation(max_state_slots=160, max_num_seqs=2)
    for index in range(100):
        simulation.add([index] * 5, 2)
    simulation.run()
    assert simulation.scheduler._states.num_slots == NUM_RESERVED_SLOTS + 2 + 1 + 160 // 16

    simulation = StateSimulation(max_state_slots=NUM_RESERVED_SLOTS + 8, max_num_seqs=4)
    prompts = [(index,) * 20 for index in range(4)]
    for turn in range(6):
        requests = [simulation.add(prompt, 4, turn) for prompt in prompts]
        simulation.run()
        assert count_prefilled(requests) == 4 * (1 + 9 if turn else 20)
        prompts = [(*request.all_token_ids, *[7] * 9) for request in requests]


def test_after_a_reset_the_batches_are_those_of_a_new_scheduler():
    used, new = StateSimulation(vocabulary=2), StateSimulation(vocabulary=2)
    run_random_requests(used, 0, num_events=20)
    used.scheduler.reset_prefix_cache()
    used.batches.clear()
    for simulation in (used, new):
        run_random_requests(simulation, 0, num_events=20)
    assert used.batches == new.batches
