"""Whole runs on the built-in engine: it prefills no token twice in a step, and a step reuses nothing from before it."""

import sys
from dataclasses import replace
from itertools import groupby

import pytest
import torch

from tests.support import oracle, tiny
from tests.support.episodes import TEMPLATE
from tests.support.matrices import more
from tests.support.runs import WORDS, row, write_lines
from tests.support.saved_runs import same_weights
from tests.support.scripted import call

PREFILL = "rollout/prefill_tokens"
# With the template's tokens, a prompt and a reply each have 20.
PROMPTS = ["cats and dog", "hens and yak", "ants and emu", "owls and elk"]
TOOL = 'async def look():\n    return "nothing was found"\n'  # Async, so that no thread decides what is batched.


@pytest.fixture(scope="module")
def tool_calling_model(tmp_path_factory):
    """A random model whose every turn is a call, then random letters, and then EOS."""
    path = tiny.save_model(
        tmp_path_factory.mktemp("calls"), "llama", template=TEMPLATE, words=[call("look")], tie_word_embeddings=False
    )
    model, opens_turn, call_id = oracle.load(path), tiny.SPECIAL.index("<bot>"), tiny.VOCABULARY
    embedding, head = model.get_input_embeddings().weight.data, model.get_output_embeddings().weight.data
    # Two features say whether a turn has just opened. The other thirty still depend on the whole context.
    embedding[:, :2], head[:, :2] = torch.tensor([0.0, 30.0]), 0
    embedding[opens_turn, :2] = torch.tensor([30.0, 0.0])
    head[call_id, :2] = torch.tensor([10.0, -10.0])
    head[: len(tiny.SPECIAL), 1] = -10
    head[tiny.EOS, 1] = 0.7
    model.save_pretrained(path)
    return path


@pytest.fixture
def episodes(run, tool_calling_model, tmp_path):
    """Give the run that model, and return the settings of its episodes."""
    run.model, data = tool_calling_model, write_lines(tmp_path / "prompts.jsonl", map(row, PROMPTS))
    (tool := tmp_path / "tool.py").write_text(TOOL)
    settings = [f"data.train_files={data}", "data.train_batch_size=2", "rollout.n=2", "data.max_response_length=900"]
    return [*settings, f"rollout.multi_turn.tools={tool}:look"]


def reply_lengths(sample):
    return [len(list(tokens)) for is_sampled, tokens in groupby(sample["response_mask"]) if not is_sampled]


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param([], id="local"),
        more(["rollout.name=hf", f"rollout.python={sys.executable}"], id="hf-process"),
        more(["trainer.launcher=ray", "trainer.n_gpus_per_node=2"], id="two-replicas"),
    ],
)
def test_episodes_of_twenty_turns_prefill_little_more_than_their_prompts_and_replies(run, episodes, settings):
    samples = run.train(*episodes, "rollout.multi_turn.max_assistant_turns=20", *settings).samples(1)
    assert [(len(sample["prompt_ids"]), reply_lengths(sample)) for sample in samples] == [(20, [20] * 19)] * 4
    needed = 2 * 20 + 4 * 19 * 20  # A group's prompt counts once.
    assert 0.9 * needed <= run.metrics[1][PREFILL] <= 1.1 * needed

    model = oracle.load(run.model)
    for sample in samples:
        expected = oracle.log_probs(model, sample["prompt_ids"], sample["response_ids"]).detach()
        found, mask = torch.tensor(sample["rollout_log_probs"]), torch.tensor(sample["response_mask"])
        torch.testing.assert_close(found, expected * mask, atol=1e-4, rtol=0)


def test_a_resumed_run_of_episodes_has_the_same_bits_though_validation_saw_the_same_prompts(run, episodes, tmp_path):
    settings = [*episodes, "rollout.multi_turn.max_assistant_turns=3", f"data.val_files={tmp_path / 'prompts.jsonl'}"]
    settings += ["trainer.test_freq=1", "trainer.val_before_train=false"]
    unbroken = replace(run, directory=tmp_path / "unbroken").train(*settings, "trainer.total_training_steps=2")
    run.train(*settings).train(*settings, "trainer.total_training_steps=2")
    assert run.samples(2) == unbroken.samples(2) and run.metrics[2]["actor/grad_norm"] > 0
    assert run.metrics[2][PREFILL] == unbroken.metrics[2][PREFILL] > 0
    assert same_weights(run.directory / "final_model", unbroken.directory / "final_model")


@pytest.mark.parametrize("frees_engine", ["false", more("true")])
@pytest.mark.parametrize("policies", [1, more(2)])
def test_each_step_starts_with_an_empty_cache_even_if_the_weights_are_the_same(run, policies, frees_engine):
    def flow(job):
        others = [job.model("other", train=job.config.actor)] if policies > 1 else []
        rollouts = list(map(job.rollout, [job.actor(), *others]))
        rollouts[0].generate(WORDS[:1])
        for _ in job.steps():
            for rollout in rollouts:
                rollout.generate(WORDS[:1], n=3)

    settings = [f"data.val_files={run.directory / 'data.jsonl'}", "trainer.test_freq=1", "trainer.save_freq=-1"]
    run.train(*settings, "trainer.total_training_steps=2", f"rollout.free_cache_engine={frees_engine}", dataflow=flow)
    prompt_tokens = len(run.samples(1)[0]["prompt_ids"])
    assert [line.get(PREFILL) for line in run.metrics.values()] == [None, *[policies * prompt_tokens] * 2]


def test_the_groups_that_a_filter_drops_are_counted(run, tmp_path):
    data = write_lines(tmp_path / "prompts.jsonl", map(row, PROMPTS))

    def flow(job):
        for _ in job.steps(job.rollout(job.actor()).sample().filter(lambda group: group["group"][0] >= 2)):
            pass

    run.train(f"data.train_files={data}", "data.train_batch_size=2", "trainer.save_freq=-1", dataflow=flow)
    assert run.metrics[1]["training/groups_rejected"] == 2
    assert 4 * len(PROMPTS[0]) < run.metrics[1][PREFILL] <= 4 * len(run.samples(1)[0]["prompt_ids"])
