"""Stop strings, min-p and constraints in a run: in training, validation, `rollout.generate` and multi-turn episodes."""

import re

import pytest

from tests.support import oracle, scripted, tiny
from tests.support.runs import row, write_lines
from verl_like import ConfigError, load_config
from verl_like.sampling.inputs import read_inputs
from verl_like.sampling.validation import sample_validation

STOPS = "rollout.stop=[a,c,d,f,g]"


def with_validation(run, **columns):
    run.directory.mkdir(exist_ok=True)
    return f"data.val_files={write_lines(run.directory / 'val.jsonl', (row(text, **columns) for text in 'bcd'))}"


def assert_end_at_a_stop_string(texts):
    assert not any(re.search("[acdfg].", text) for text in texts)
    assert sum(bool(re.search("[acdfg]$", text)) for text in texts) > len(texts) / 3


def test_training_stops_at_a_string_keeps_to_min_p_and_is_never_constrained(run):
    run.train(STOPS, "rollout.min_p=0.2", with_validation(run), "rollout.val_kwargs.choice=[xx]")
    samples, model = run.samples(1), oracle.load(run.model)
    assert_end_at_a_stop_string([sample["output"] for sample in samples])
    for sample in samples:
        log_probs = oracle.logits(model, sample["prompt_ids"], sample["response_ids"]).log_softmax(-1)
        sampled = log_probs[range(len(log_probs)), sample["response_ids"]]
        assert (sampled - log_probs.amax(-1)).exp().min() >= 0.2 - 1e-4
        assert sample["rollout_log_probs"] == pytest.approx(sampled.tolist(), abs=1e-4)


@pytest.mark.parametrize("regex", [None, "[acb]{4}"])
def test_validation_has_the_stop_strings_or_else_its_constraint(run, regex):
    validated, generated = [], []

    def flow(job):
        rollout = job.rollout(job.actor())
        validated.extend(sample_validation(job.config, rollout.episode_runner, job.val_prompts)[0]["output"])
        generated.extend(rollout.generate(["b", "c"], n=8)["output"])

    constraint = f"rollout.val_kwargs.regex={regex or 'null'}"
    run.train(STOPS, with_validation(run), "rollout.val_kwargs.n=8", constraint, dataflow=flow)
    assert_end_at_a_stop_string(generated)
    if regex:
        assert len(set(validated)) > 8 and all(re.fullmatch(regex, text) for text in validated)
    else:
        assert_end_at_a_stop_string(validated)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("rollout.val_kwargs.regex=(", "(?s)rollout.val_kwargs.regex: .*unclosed group"),
        ("rollout.ignore_eos=true", "Remove it, or rollout.ignore_eos"),
        (scripted.tools("echo"), r"val\.jsonl.* has the agent tool_agent"),
        ("model.custom_chat_template=thinking.jinja", "has the model reason"),
    ],
    ids=["malformed", "ignore_eos", "agent", "reasoning"],
)
def test_a_constraint_that_cannot_hold_is_refused_before_any_model_loads(run, setting, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "thinking.jinja").write_text(tiny.TEMPLATE.replace("<bot>", "<bot><think>"))
    with pytest.raises(ConfigError, match=cause):
        read_inputs(load_config(run.overrides(with_validation(run), "rollout.val_kwargs.regex=a", setting)))


def test_a_turn_that_a_stop_string_ends_is_closed_before_the_reply(tmp_path):
    """The next turn's context is then what it would be had the model closed the turn itself."""
    call, tools = scripted.call("echo", text="hi"), scripted.tools("echo")
    [closed] = scripted.play(tmp_path, [[call, "3"]], tools)
    [stopped] = scripted.play(tmp_path, [[(call, ""), "3"]], tools, 'rollout.stop=["</tool_call>"]')
    assert stopped.contexts == closed.contexts and len(closed.contexts) == 2
    assert scripted.said(stopped, stopped.last_branch, by_the_model=True) == f"{call}3<|im_end|>"
