"""A stream's saved state: its position in the data, and its count of draws."""

import json

from tests.support.runs import WORDS
from verl_like.algorithms import ClippedPolicy, group_normalized
from verl_like.checkpoint.migrations import move_stream
from verl_like.sampling.prompt_order import PromptOrder
from verl_like.sampling.state import StreamState


def saved_streams(run, step):
    streams = json.loads((run.directory / f"global_step_{step}/job.json").read_text())["streams"]
    return {name: (state["position"], state["num_draws"]) for name, state in streams.items()}


def test_only_a_commit_moves_a_stream():
    order = PromptOrder(list("abcdef"), 2, epochs=2, seed=0)
    state, restored = StreamState("actor", order), StreamState("actor", order)
    draws = state.peek(12)
    state.consume(5)
    assert state.peek(3, skip=1) == draws[1:4] and state.state_dict()["position"] == 0
    state.commit()
    restored.load_state_dict(json.loads(json.dumps(state.state_dict())))
    assert restored.peek(99) == draws[5:] and [draw.number for draw in draws] == list(range(12))


def test_draws_that_were_used_out_of_order_are_saved_and_follow_a_change_of_the_order():
    order = PromptOrder(list("abcdef"), 2, epochs=2, seed=None)
    state = StreamState("actor", order)
    draws = state.peek(12)
    state.consume_draws([draws[0], draws[2], draws[5]])
    state.commit()

    def resume(order, remap_position):
        saved, restored = json.loads(json.dumps(state.state_dict())), StreamState("actor", order)
        move_stream(saved, remap_position)
        restored.load_state_dict(saved)
        return restored

    same = resume(order, lambda position: position)
    assert same.peek(99) == [draws[1], *draws[3:5], *draws[6:]] and same.peek(2, skip=2) == [draws[4], draws[6]]
    assert (same.num_left, same.left_in_epoch, same.epochs_done) == (9, 3, 0.5)
    shorter = resume(order.with_full_batches(4), lambda position: position // 6 * 4 + min(position % 6, 4))
    afresh = resume(order, lambda _: 0)
    for restored, prompts in ((shorter, "bdabcd"), (afresh, "abcdefabcdef")):
        assert "".join(draw.prompt for draw in restored.peek(99)) == prompts and restored.peek(1)[0].number > 5


def test_no_two_draws_share_a_seed_even_of_one_prompt():
    order = PromptOrder(list("ab"), 2, epochs=3, seed=None)
    first, second, afresh = (StreamState(name, order) for name in ("actor", "other", "actor"))
    afresh.load_state_dict(first.state_dict() | {"position": 0, "num_draws": 6})
    assert len({draw.seed_key for state in (first, second, afresh) for draw in state.peek(6)}) == 18


def test_each_policy_has_its_own_place_in_the_data_across_a_resume(run):
    def two_phases(job):
        actor, other = job.actor(), job.model("other", train=job.config.critic)
        for policy, last_step in ((actor, 2), (other, 4)):
            for batch in job.steps(job.rollout(policy).sample()) if job.step <= last_step else ():
                batch["advantages"] = group_normalized(batch)
                policy.update(batch, ClippedPolicy())
                if job.step == 2:
                    break

    run.train("trainer.total_training_steps=3", "data.shuffle=false", dataflow=two_phases)
    assert saved_streams(run, 3) == {"actor": (8, 8), "other": (4, 4)}
    run.train("trainer.total_training_steps=4", "data.shuffle=false", dataflow=two_phases)
    assert saved_streams(run, 4) == {"actor": (8, 8), "other": (8, 8)}
    assert all(word in sample["input"] for word, sample in zip(WORDS[4:8], run.samples(4)[::4], strict=True))
