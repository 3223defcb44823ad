"""Responses that keep their special tokens: what the scorers, the judge and the reward model make of them."""

import pytest
import torch

from tests.support import templates, tiny
from tests.support.judges import RUBRIC, answer_in, drop_control_tokens, save_classifier, verdict
from tests.support.matrices import only
from tests.support.servers import json_server
from verl_like.chat.dialect import REASONING_FIELDS
from verl_like.rewards import compute_score
from verl_like.rewards.scorers import extract_final_answer

FAMILIES = ("gemma4", "gptoss", "inkling", "mistral_large_4", "muse_glimmer", "qwen3")
HARMONY = {"<|channel|>analysis<|message|>": "<think>", "<|channel|>final<|message|>": "</think>"}


@pytest.mark.skipif(not templates.NAMES, reason="TRL is not installed")
@pytest.mark.parametrize("name", only([name for name in FAMILIES if name in templates.NAMES], templates.NAMES))
def test_the_answer_is_what_follows_the_reasoning_as_each_template_writes_it(name):
    template = templates.template(name, enable_thinking=True)
    question = [{"role": "user", "content": "How many?"}]
    turn = {"role": "assistant", "content": "Answer: 72"} | dict.fromkeys(REASONING_FIELDS, r"Maybe \boxed{5}. #### 5")
    prompt, whole = template.apply(question), template.apply([*question, turn], add_generation_prompt=False)
    response = template.decode(template.tokenizer.encode(whole.removeprefix(prompt), add_special_tokens=False))
    assert [compute_score("final_answer", response, truth) for truth in (72, 5)] == [1, 0]
    assert [compute_score("math_dapo", response, truth)["acc"] for truth in (72, 5)] == [1, 0]
    assert compute_score("gsm8k", response, 5) == compute_score("lighteval/MATH", response, 5) == 0
    assert extract_final_answer(response, 72) == "72"


def test_reasoning_that_is_cut_off_holds_no_final_answer_but_for_the_sources_of_verl():
    for opening in ("<think>", "[THINK]", "<|channel|>analysis<|message|>", "<|channel>thought\n"):
        response = opening + r"Maybe \boxed{5}, but"
        assert compute_score("final_answer", response, 5) == 0 and extract_final_answer(response, 5) is None
        assert compute_score("lighteval/MATH", response, 5) == 1


def test_a_judge_and_a_reward_model_read_think_tags_and_no_control_token(run, tmp_path):
    opening, closing = HARMONY
    run.model = tiny.save_model(tmp_path / "policy", "llama", words=(*HARMONY, "<|start|>"))
    (policy_tokenizer := tiny.tokenizer()).add_tokens([*HARMONY, "<|start|>"], special_tokens=True)
    policy_tokenizer.save_pretrained(run.model)
    model, tokenizer = save_classifier(tmp_path / "model", "llama", 1)
    tokenizer.add_tokens(list(HARMONY.values()), special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "rubric.yaml").write_text(RUBRIC)
    settings = [f"reward.reward_model.model_path={tmp_path / 'model'}", "reward.style=model+judge", "rollout.n=16"]
    with json_server(verdict) as server:
        judge = [f"rubric={tmp_path / 'rubric.yaml'}", f"url={server.url}/v1", "model=m"]
        samples = run.train(*settings, "rollout.temperature=5", *(f"reward.judge.{each}" for each in judge)).samples(1)
    judged = set(map(answer_in, server.requests))
    assert any("<|start|>" in sample["output"] for sample in samples) and not any("<|" in text for text in judged)

    def is_well_formed(text):
        return text.count(opening) == 1 and text.count(closing) == text.partition(opening)[2].count(closing) <= 1

    assert any(closing in sample["output"] for sample in samples if is_well_formed(sample["output"]))
    for sample in (sample for sample in samples if is_well_formed(sample["output"])):
        text = sample["output"].replace(opening, "<think>").replace(closing, "</think>").replace("<|start|>", "")
        text = drop_control_tokens(text)
        messages = [{"role": "user", "content": sample["input"]}, {"role": "assistant", "content": text}]
        logits = model(torch.tensor([tokenizer.apply_chat_template(messages)["input_ids"]])).logits
        assert text in judged and sample["model"] == pytest.approx(logits.item(), abs=1e-4)
