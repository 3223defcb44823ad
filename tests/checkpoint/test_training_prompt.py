"""What a card shows of the training prompts: all that they share, and nothing of a row's own."""

import json
import subprocess

import pytest

from tests.support.cards import TEMPLATE, find_code, run_snippet
from tests.support.runs import row, write_lines
from verl_like import load_config
from verl_like.checkpoint.lineage import Lineage, Stage
from verl_like.checkpoint.lineage_inputs import record_training
from verl_like.checkpoint.model_card import render_model_card
from verl_like.sampling.inputs import read_inputs

STAGE = Stage(
    role="actor", start=None, algorithms=[("grpo", 1)], steps=1, data=[], settings={}, validation_data=[], scores={}
)
NAMES = [first + second for first in "abcdefgh" for second in "ijklm"]


def says(role, content):
    return {"role": role, "content": content}


@pytest.fixture
def survey(run, model_path, tmp_path):
    """A function from prompts to the card of a run on them, and that run's inputs."""

    def build(prompts, *settings, **columns):
        data = write_lines(tmp_path / "rows.jsonl", [row("", prompt=prompt, **columns) for prompt in prompts])
        run.model = model_path(template=TEMPLATE)
        limits = ["data.train_batch_size=1", "data.max_prompt_length=2000"]
        config = load_config(run.overrides(f"data.train_files={data}", *limits, *settings))
        recorded = record_training(config, inputs := read_inputs(config), [])
        lineage = Lineage(name="model", stages=[STAGE], prompt=recorded["training_prompt"])
        return render_model_card(lineage, None), inputs

    return build


def assert_gives_the_first_rows_tokens(card, inputs, question):
    variables = run_snippet(inputs.source.path, card, question=question)
    assert variables["inputs"]["input_ids"].tolist() == [list(inputs.order.prompts[0].token_ids)]
    return variables


@pytest.mark.parametrize(
    "prompts",
    [
        [[says("system", "About Private Person."), says("user", "Private question.")]] * 40,
        [[says("user", f"Private record.\nAsk {name}\nPrivate end.")] for name in NAMES[:20]],
        [[says("user", "Private turn"), says("assistant", "Private reply"), says("user", name)] for name in NAMES[:5]],
        [[says("user", "Private document. " * 60 + name)] for name in NAMES],
        [[says("system", "Private record"), says("user", name)] for name in NAMES[:3]],
    ],
)
def test_a_document_and_what_few_questions_share_are_withheld(survey, prompts):
    card, _ = survey(prompts)
    assert "Private" not in card and "more in common than is shown" in card


def test_what_the_config_gives_is_shown_even_for_one_row(survey):
    card, inputs = survey(["private question"], "data.system_prompt=be kind", "data.instruction=be brief")
    assert "private question" not in card
    assert_gives_the_first_rows_tokens(card, inputs, "private question")


def test_a_prompt_from_the_environment_is_withheld(survey, monkeypatch):
    monkeypatch.setenv("MY_PROMPT", "the private rules")
    card, _ = survey(NAMES, "data.system_prompt=${oc.env:MY_PROMPT}", "+data.apply_chat_template_kwargs.api_key=k3y-77")
    assert "private rules" not in card and "k3y" not in card and "more in common than is shown" in card
    assert "private rules" not in survey(NAMES, "rollout.stop=['${oc.env:MY_PROMPT}']")[0]


def test_fixed_turns_and_whole_sentences_around_many_questions_are_shown(survey):
    shots = [says("system", "be kind"), says("user", "two"), says("assistant", "four")]
    prompts = [[*shots, says("user", f"Solve this.\nWhat is {name}? Think first.")] for name in NAMES]
    card, inputs = survey(prompts, chat_template_kwargs={"mood": "calm"})
    assert_gives_the_first_rows_tokens(card, inputs, f"What is {NAMES[0]}?")
    assert "not shown" not in card and "What is" not in card


def test_a_prefilled_reply_is_continued(survey):
    prompts = [[says("user", name), says("assistant", "it is")] for name in NAMES]
    card, inputs = survey(prompts, "+data.apply_chat_template_kwargs.continue_final_message=true")
    assert_gives_the_first_rows_tokens(card, inputs, NAMES[0])


def test_several_system_prompts_are_said_to_be_so(survey):
    card, _ = survey([[says("system", f"Private {index % 2}"), says("user", name)] for index, name in enumerate(NAMES)])
    assert "several system prompts" in card and "Private" not in card


def test_a_prompt_stays_text_in_python_and_in_the_shell(survey):
    text = "Say \"\"\" ''' \\ {x} $(echo no) `echo no`\n```\nEOF\n```python\nraise SystemExit\r\u2028\u202e é 🙂 ````"
    card, inputs = survey([[says("system", text), says("user", name)] for name in NAMES])
    assert card.count("```") == 4
    assert assert_gives_the_first_rows_tokens(card, inputs, NAMES[0])["messages"][0]["content"] == text
    script = "verl-like() { :; }; curl() { cat; }\n" + find_code(card, "bash")
    body = json.loads(subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout)
    assert body["messages"] == [says("system", text), says("user", "Your text here")]


def test_a_built_in_scorer_is_named_by_its_data_source(run, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", [row(name, data_source="final_answer") for name in NAMES])
    config = load_config(run.overrides(f"data.train_files={data}", "reward.custom_reward_function.path=null"))
    assert record_training(config, read_inputs(config), [])["reward_names"] == "the built-in scorer for final_answer"
