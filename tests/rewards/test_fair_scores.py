"""Only the model's own tokens and time count for or against it, and a failure is never a score."""

import asyncio
import itertools
import json
from types import SimpleNamespace

import pytest
import torch

from tests.support import formulas, oracle
from tests.support.episodes import STOPS, TEMPLATE
from tests.support.judges import RUBRIC, answer_in, drop_control_tokens, save_classifier, verdict
from tests.support.matrices import more
from tests.support.runs import KEEP_GRADIENT, WORDS, row, write_lines
from tests.support.scripted import AGENTS, call, play, tools
from tests.support.servers import json_server
from verl_like import ConfigError, load_config
from verl_like.data.location import RowLocation
from verl_like.data.rows import Row
from verl_like.evaluation import evaluate
from verl_like.evaluation.summary import summarize
from verl_like.rollout.hf import HFEngine

REPLY = "#### 72"
SAYS_THE_ANSWER = [tools("echo"), STOPS, "data.max_response_length=70", "rollout.temperature=3", "rollout.n=10"]


@pytest.fixture
def agent(run, model_path):
    """Its calls make the tool reply with the answer, which it is all but unable to spell itself."""
    calls = [call("echo", text=REPLY).replace("#", "\\u0023").replace("\n", " " * at) for at in range(12)]
    run.model = model_path(template=TEMPLATE, words=(*calls, "#", "7", "2"))
    return run


def with_replies(samples):
    found = [sample for sample in samples if REPLY in sample["output"]]
    assert len(found) > 5 and all(0 in sample["response_mask"] for sample in found)
    return found


def test_a_built_in_scorer_reads_no_reply_and_a_users_function_does(agent, tmp_path):
    rows = [row(word) | {"data_source": "gsm8k", "reward_model": {"ground_truth": "72"}} for word in WORDS]
    settings = [*SAYS_THE_ANSWER, f"data.train_files={write_lines(tmp_path / 'gsm8k.jsonl', rows)}"]
    agent.train(*settings, "reward.custom_reward_function.path=null")
    assert {sample["score"] for sample in with_replies(agent.samples(1))} == {0}
    agent.train(*settings, "custom_reward_function.name=echo", "trainer.resume_mode=disable")
    assert all(REPLY in sample["seen"][1] for sample in with_replies(agent.samples(1)))


def test_a_reply_is_no_part_of_the_judged_response_or_of_the_overlong_penalty(agent, tmp_path):
    (tmp_path / "rubric.yaml").write_text(RUBRIC)
    overlong = ["reward.overlong_buffer.enable=true", "reward.overlong_buffer.len=70", "reward.weights.judge=0"]
    with json_server(verdict) as server:
        judge = [f"rubric={tmp_path / 'rubric.yaml'}", f"url={server.url}/v1", "model=m"]
        agent.train(*SAYS_THE_ANSWER, *overlong, "reward.style=judge", *(f"reward.judge.{each}" for each in judge))
    assert not any(REPLY in answer_in(request) for request in server.requests)
    assert any(REPLY in request.body["messages"][1]["content"] for request in server.requests)
    for sample in with_replies(agent.samples(1)):
        assert sample["score"] == pytest.approx(-sum(sample["response_mask"]) / 70)


def test_a_file_of_tools_turns_them_on(agent, tmp_path):
    (file := tmp_path / "tools.yaml").write_text(json.dumps({"tools": [{"class_name": f"{AGENTS}:echo"}]}))
    settings = [*SAYS_THE_ANSWER[1:], f"rollout.multi_turn.tool_config_path={file}"]
    with_replies(agent.train(*settings).samples(1))
    agent.train(*settings, "rollout.multi_turn.enable=false", "trainer.resume_mode=disable")
    assert agent.metrics[1]["num_turns/max"] == 1


def test_the_engines_queue_is_not_the_episodes_time(agent, monkeypatch):

    generate = HFEngine.generate

    async def after_a_queue(*arguments):
        await asyncio.sleep(1.1)
        return await generate(*arguments)

    monkeypatch.setattr(HFEngine, "generate", after_a_queue)
    limits = ["rollout.multi_turn.episode_timeout=1", "rollout.multi_turn.max_assistant_turns=2"]
    metrics = agent.train(*SAYS_THE_ANSWER, *limits).metrics[1]
    assert metrics["episodes/timeouts"] == metrics["tools/timeouts"] == 0 and metrics["num_turns/max"] == 2


def test_a_stalled_controller_is_not_the_episodes_time(tmp_path):
    (file := tmp_path / "stalls.py").write_text(
        "import asyncio, time\n"
        "async def stalls():\n"
        "    asyncio.get_running_loop().call_soon(time.sleep, 1.2)\n"
        "    await asyncio.sleep(0.01)\n    await asyncio.sleep(0.01)\n    return 'in time'\n"
    )
    limits = [f"rollout.multi_turn.{name}=1" for name in ("tool_timeout", "episode_timeout")]
    [episode] = play(tmp_path, [[call("stalls"), "done"]], f"rollout.multi_turn.tools={file}:stalls", *limits)
    assert episode.turns == 2 and episode.last_branch.messages[2]["content"] == "in time"


# An environment's process is also charged for its waits for a core, so that case needs a machine that is not busy.
@pytest.mark.parametrize("agent", ["tool", more("environment")])
def test_other_episodes_compute_is_not_the_episodes_time(tmp_path, agent):
    (file := tmp_path / "busy.py").write_text(
        "import time\n"
        "def work():\n    while time.thread_time() < 0.1: pass\n    return 'done'\n"
        "class Game:\n    def step(self, answer): return work(), 1.0, answer == 'stop'\n"
    )
    setting = (
        f"rollout.multi_turn.tools={file}:work" if agent == "tool" else f"+rollout.agent.environments.game={file}:Game"
    )
    scripts = [[call("work"), "stop"]] * 12
    episodes = play(tmp_path, scripts, setting, "rollout.multi_turn.episode_timeout=0.6")
    assert {(each.turns, each.last_branch.messages[2]["content"]) for each in episodes} == {(2, "done")}
    [episode] = play(tmp_path, scripts[:1], setting, "rollout.multi_turn.episode_timeout=0.05")
    assert episode.turns == 1 and episode.counts["episodes/timeouts"] == 1


def test_a_tools_reward_that_is_missing_is_no_score_where_it_counts(agent, tmp_path):
    (tmp_path / "broken.py").write_text(
        "class Tool:\n    def __init__(self, config, tool_schema): pass\n"
        "    def execute(self, id, arguments): return 'ok', 1.0, {}\n"
        "    def calc_reward(self, id): raise OSError('the grader is down')\n"
    )
    schema = {"type": "function", "function": {"name": "echo", "parameters": {"type": "object", "properties": {}}}}
    entry = {"class_name": f"{tmp_path / 'broken.py'}:Tool", "tool_schema": schema}
    (file := tmp_path / "tools.yaml").write_text(json.dumps({"tools": [entry]}))
    settings = [*SAYS_THE_ANSWER[1:], f"rollout.multi_turn={{enable: true, tool_config_path: '{file}'}}"]
    assert all(sample["scored"] for sample in agent.train(*settings).samples(1))
    agent.train(*settings, "reward.weights.tools=1", "reward.max_failure_share=1", "trainer.resume_mode=disable")
    assert {sample["scored"] for sample in agent.samples(1) if sample["num_turns"] > 1} == {False}


def reward(directory, body):
    (directory / "reward.py").write_text(f"import zlib\n\ndef compute_score(solution_str, ground_truth):\n    {body}\n")
    return f"reward.custom_reward_function.path={directory / 'reward.py'}"


def test_remax_has_no_baseline_where_the_greedy_response_has_no_score(run, tmp_path):
    fails = reward(tmp_path, "return -1 / (zlib.crc32(solution_str.encode()) % 3 > 0) - len(solution_str) / 100")
    samples = run.train("algorithm=remax", "data.train_batch_size=12", fails).samples(1)
    without = [sample for sample in samples if sample["greedy_score"] == 0]
    assert any(sample["scored"] for sample in without) and not any(any(each["advantages"]) for each in without)
    assert any(any(sample["advantages"]) for sample in samples)


@pytest.mark.parametrize(("right", "mean"), [(1, 0.6), (0.5, 0.3), (-2, -2)])
def test_a_validation_response_that_breaks_the_scorer_counts_as_the_worst(run, tmp_path, right, mean):
    rows = [row(word) | {"reward_model": {"ground_truth": int(at < 6)}} for at, word in enumerate(WORDS[:10])]
    settings = [f"data.val_files={write_lines(tmp_path / 'val.jsonl', rows)}", "trainer.val_only=true"]
    settings += [reward(tmp_path, f"return {right} / int(ground_truth)"), f"eval.output={tmp_path / 'eval'}"]
    metrics = run.train(*settings).metrics[0]
    assert metrics["val-core/letters/acc/mean@1"] == pytest.approx(mean) and metrics["val-aux/reward_failures"] == 4
    [result] = evaluate(load_config(run.overrides(*settings, "eval.n=1")))
    assert result["sources"]["letters"]["metrics"]["mean@1"]["value"] == pytest.approx(mean)


def test_a_failure_is_no_better_than_a_wrong_answer_in_any_key(run, tmp_path):
    """No response is wrong here, so only the reward function can say that a wrong one scores -1."""
    rows = [row(word) | {"reward_model": {"ground_truth": int(at < 6)}} for at, word in enumerate(WORDS[:10])]
    (tmp_path / "reward.py").write_text(
        "def compute_score(solution_str, ground_truth):\n"
        "    is_right = bool(solution_str) / int(ground_truth)\n"
        "    return {'score': 2 * is_right - 1, 'is_right': is_right, 'format': 4 * is_right - 3}\n"
    )
    settings = [f"data.val_files={write_lines(tmp_path / 'val.jsonl', rows)}", "trainer.val_only=true"]
    settings += [f"reward.custom_reward_function.path={tmp_path / 'reward.py'}", f"eval.output={tmp_path / 'eval'}"]
    settings += ["rollout.ignore_eos=true"]
    metrics = run.train(*settings).metrics[0]
    means = [metrics[f"val-aux/letters/{name}/mean@1"] for name in ("is_right", "reward", "format")]
    assert means == pytest.approx([6 / 10, (6 - 4) / 10, (6 - 4 * 3) / 10])
    [result] = evaluate(load_config(run.overrides(*settings, "eval.n=2")))
    values = {name: metric["value"] for name, metric in result["sources"]["letters"]["metrics"].items()}
    assert values == pytest.approx(dict.fromkeys(("mean@2", "best@2", "majority@2"), (6 - 4) / 10))


def test_a_failure_never_wins_a_majority_vote_for_the_right_answer():
    def evaluated(samples):
        result = SimpleNamespace(row=Row(RowLocation("file", 0), "?", "quiz", "yes", {}), samples=samples)
        return [metric["value"] for metric in summarize([result], 0.95)["quiz"]["metrics"].values()]

    common = {"truncated": False, "length": 1}
    for answers in itertools.combinations_with_replacement(("yes", "no", "maybe"), 5):
        scored = [
            {"output": f"For reason {at}, {answer}", "pred": answer, "acc": int(answer == "yes"), "scored": True}
            | common
            for at, answer in enumerate(answers)
        ]
        unbroken = evaluated(scored)
        for start in range(4):
            failed = [{"output": each["output"], "acc": 0, "scored": False} | common for each in scored[start:][:2]]
            broken = evaluated([*scored[:start], *failed, *scored[start + 2 :]])
            assert all(after <= before + 1e-9 for after, before in zip(broken, unbroken, strict=True)), answers


@pytest.mark.parametrize(
    ("more", "is_sampled"), [("temperature=1", True), ("top_k=-1", True), ("do_sample=false", False)]
)
def test_several_validation_responses_are_sampled_unless_that_is_turned_off(run, tmp_path, more, is_sampled):
    records = reward(tmp_path, f"return print(repr(solution_str), file=open({str(tmp_path / 'seen')!r}, 'a')) or 0")
    settings = [f"data.val_files={write_lines(tmp_path / 'val.jsonl', [row('ox')])}", "trainer.val_only=true", records]
    run.train(*settings, "rollout.val_kwargs.n=8", f"rollout.val_kwargs.{more}")
    assert len(set((tmp_path / "seen").read_text().splitlines())) == (8 if is_sampled else 1)


def test_a_majority_vote_on_json_answers_is_on_whole_answers():

    def voted(truth, *answers):
        samples = [
            {"output": text, "acc": acc, "scored": True, "truncated": False, "length": 1} for text, acc in answers
        ]
        summary = summarize(
            [SimpleNamespace(row=Row(RowLocation("file", 0), "?", "orders", truth, {}), samples=samples)], 0.95
        )
        return summary["orders"]["metrics"][f"majority@{len(answers)}"]["value"]

    right = ['{"item": "mug", "count": 2}', 'Here:\n```json\n{"count":2,"item":"mug"}\n```']
    wrong = [json.dumps({"item": item, "count": 3}) for item in ("mug", "cup", "pen", "hat")]
    assert voted(right[0], *((text, 1) for text in right), *((text, 0) for text in wrong)) == 1
    assert voted("Route 66", ("Route 66", 1), ("route  66", 1), ("Gate 7", 0), ("Pier 7", 0), ("Bus 7", 0)) == 1
    assert voted("10", ("```\n[2, 8]\n```\n#### 10", 1), ("```\n[3, 7]\n```\n#### 10", 1), ("#### 9", 0)) == 1
    assert voted("0.5", (r"\boxed{\dfrac12}", 1), ("Answer: 0.50", 1), ("<think>3</think>4", 0), ("<think>4", 0)) == 1
    assert voted("Paris", ("So.\nAnswer: Paris.", 1), ("<answer>paris</answer>", 1), ("Answer: Rome", 0)) == 1
    assert voted("12", ("so 12", 1), ("it is 12.0", 1), ("13", 0)) == 1


@pytest.mark.parametrize("kind", ["regression", None])
def test_a_reward_model_with_several_outputs_is_refused_until_one_is_named(run, tmp_path, kind):
    model, tokenizer = save_classifier(tmp_path / "judge", "llama", 5)
    model.config.problem_type, model.config.id2label = kind, dict(enumerate(["helpful", "right", "c", "d", "wordy"]))
    model.config.save_pretrained(tmp_path / "judge")
    settings = ["reward_model.enable=true", f"reward_model.model.path={tmp_path / 'judge'}", "reward.style=model"]
    with pytest.raises(ConfigError, match=r"5 outputs: helpful, right, c, d, wordy.*reward\.reward_model\.output"):
        run.train(*settings)
    for sample in run.train(*settings, f"reward.reward_model.output={'right' if kind else 1}").samples(1):
        answer = drop_control_tokens(sample["output"])
        messages = [{"role": "user", "content": sample["input"]}, {"role": "assistant", "content": answer}]
        logits = model(torch.tensor([tokenizer.apply_chat_template(messages)["input_ids"]])).logits[0]
        assert sample["score"] == pytest.approx(logits[1].item(), abs=1e-4)


@pytest.mark.parametrize("anchor", ["inference_logprobs", "old_logprobs"])
def test_a_users_loss_is_corrected_for_staleness_exactly_once(run, tmp_path, anchor):
    (tmp_path / "loss.py").write_text(
        "from verl_like import LossOutputs\n\ndef loss(inputs):\n"
        f"    ratio = (inputs.trainer_logprobs - inputs.{anchor}).exp()\n"
        "    return LossOutputs(-ratio * inputs.advantages, {'engine': inputs.inference_logprobs})\n"
    )
    settings = ["rollout.max_staleness=1", "trainer.total_training_steps=2", "trainer.save_freq=1", *KEEP_GRADIENT]
    run.train(*settings, f"actor.policy_loss.loss_mode={tmp_path / 'loss.py'}:loss")
    model, samples, terms = oracle.load(run.role(1) / "huggingface"), run.samples(2), []
    for sample, own in zip(samples, formulas.log_probs(model, samples), strict=True):
        ratio = (own.detach() - torch.tensor(sample["rollout_log_probs"])).exp()
        terms.append(
            -(ratio.clamp(max=2) if anchor == "old_logprobs" else ratio) * torch.tensor(sample["advantages"]) * own
        )
    expected = oracle.gradient(model, oracle.aggregate(terms, "token-mean"))
    oracle.assert_same_gradient(oracle.saved_gradient(run.role(2), expected), expected)
