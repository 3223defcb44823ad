"""A hosted endpoint as a row of `verl-like eval`, against a scripted server and against `verl-like serve`."""

import pytest
import torch

from tests.support import judges
from tests.support.faults import refusal
from tests.support.runs import REWARDS, WORDS, read_lines, row, write_lines
from tests.support.servers import ServerProcess, json_server
from verl_like.cli.commands import run_eval

KEY = "sk-hosted-0123456789"
PROBE = "Say hello."


def reply(text, finish_reason="stop"):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    return 200, {}, {"choices": [choice], "usage": {"completion_tokens": 7}}


def question(request):
    return request.body["messages"][-1]["content"]


def arguments(url, tmp_path, rows, *more):
    files = [f"eval.files={write_lines(tmp_path / 'rows.jsonl', rows)}", f"eval.output={tmp_path / 'out'}"]
    entry = [f"+eval.models.hosted.{each}" for each in (f"url={url}/v1", "model=big", "max_retries=0")]
    return [*files, *entry, "trainer.launcher=local", "eval.n=2", *more]


def read_samples(tmp_path, label="hosted"):
    return [line["samples"] for line in read_lines(tmp_path / "out" / f"{label}.jsonl")]


def test_an_endpoint_needs_no_weights_and_its_failures_are_counted_and_its_key_is_not_kept(
    tmp_path, monkeypatch, capsys
):
    answers = {
        "right": reply("é \U0001f600 , so\nAnswer: 4"),
        "cut": reply([{"type": "thinking", "thinking": []}, {"type": "text", "text": "Answer: 4"}], "length"),
        PROBE: reply("Hello."),
        "echo": reply(f"{KEY}\nAnswer: 4"),
        "down": (500, {}, f"no such key: {KEY}"),
        "garbled": (200, {}, {"choices": []}),
        "filtered": reply(None, "content_filter"),
    }
    rows = [row(text, data_source="math_dapo", reward_model={"ground_truth": "4"}) for text in answers if text != PROBE]
    monkeypatch.setenv("HOSTED_KEY", KEY)
    settings = ["+eval.models.hosted.api_key_env=HOSTED_KEY", "+eval.models.hosted.request={seed:null,user:me}"]
    settings += ['eval.json_schema=\'{"type": "object"}\'', "rollout.min_p=0.5", "data.max_response_length=9"]
    with json_server(lambda request: answers[question(request)]) as server:
        run_eval(arguments(server.url, tmp_path, rows, *settings))
    sent = next(request for request in server.requests if question(request) == "right")
    assert (sent.path, sent.headers["Authorization"]) == ("/v1/chat/completions", f"Bearer {KEY}")
    assert sent.body.pop("response_format")["json_schema"]["schema"] == {"type": "object"}
    expected = {"model": "big", "max_tokens": 9, "temperature": 1, "min_p": 0.5, "user": "me"}
    assert sent.body == expected | {"messages": rows[0]["prompt"]} and len(server.requests) == 1 + 2 * len(rows)

    [record], samples = read_lines(tmp_path / "out/results.jsonl"), read_samples(tmp_path)
    summary = record["sources"]["math_dapo"]
    assert samples[0][0]["output"] == "é \U0001f600 , so\nAnswer: 4" and "answered 500" in samples[3][0]["failure"]
    assert (summary["failures"], summary["truncated"], summary["length"]) == (6, 1 / 6, 7)
    # This scorer gives a wrong answer -1, and a failure must not beat that.
    assert (summary["metrics"]["mean@2"]["value"], summary["keys"]["score"]["value"]) == (0.5, 0)
    assert record["reward"] == {"built_in": {"math_dapo": "score_dapo"}} and record["weights"] == []
    printed = capsys.readouterr().out
    assert "hosted: 6 responses FAILED" in printed
    assert KEY not in printed + "".join(file.read_text() for file in (tmp_path / "out").rglob("*") if file.is_file())


def test_what_an_endpoint_cannot_do_is_refused(tmp_path, capsys):
    (tmp_path / "reward.py").write_text("def compute_score(completion_ids):\n    return [0] * len(completion_ids)\n")
    with json_server(lambda request: reply("a") if question(request) == PROBE else (503, {}, "busy")) as server:

        def refuse(*more):
            settings = [f"custom_reward_function.path={REWARDS}", *more]
            return refusal(run_eval, arguments(server.url, tmp_path, [row("cat")], *settings), capsys)

        assert "has the agent tool_agent" in refuse("rollout.multi_turn.tools=[calculator]")
        assert "takes completion_ids" in refuse(f"custom_reward_function.path={tmp_path / 'reward.py'}")
        assert "holds no API key" in refuse("+eval.models.hosted.api_key_env=NOT_SET_ANYWHERE")
        assert KEY not in refuse(f"+eval.models.hosted.api_key={KEY}") + refuse(
            f"+eval.models.hosted.api_key_env={KEY}"
        )
        assert "eval.models.hosted.timeout" in refuse("+eval.models.hosted.timeout=soon")
        assert not server.requests
        assert "failed on 2 of 2" in refuse() and "Authorization" not in server.requests[0].headers
    with json_server(lambda _: (401, {}, "who?")) as server:
        assert "failed a first request" in refuse() and len(server.requests) == 1


def test_functions_of_trls_kind_the_judge_and_a_reward_model_score_an_endpoint(tmp_path):
    (tmp_path / "reward.py").write_text(
        "def compute_score(completions, bonus, **_):\n"
        "    return [len(each[0]['content']) + more for each, more in zip(completions, bonus)]\n"
    )
    (tmp_path / "rubric.yaml").write_text(judges.RUBRIC)
    classifier, tokenizer = judges.save_classifier(tmp_path / "classifier", "llama", 1)
    settings = [f"custom_reward_function.path={tmp_path / 'reward.py'}", "model.dtype=float32", "rollout.stop=[END]"]
    settings += [f"reward.reward_model.model_path={tmp_path / 'classifier'}", "reward.judge.model=grader"]
    with json_server(lambda _: reply("ab c")) as server, json_server(judges.verdict) as judge:
        settings += [f"reward.judge.url={judge.url}", f"reward.judge.rubric={tmp_path / 'rubric.yaml'}"]
        run_eval(arguments(server.url, tmp_path, [row("cat", bonus=10)], *settings))
    [[sample, _]], [record] = read_samples(tmp_path), read_lines(tmp_path / "out/results.jsonl")
    messages = [*row("cat")["prompt"], {"role": "assistant", "content": "ab c"}]
    with torch.no_grad():
        value = classifier(**tokenizer.apply_chat_template(messages, return_tensors="pt")).logits.item()
    assert (sample["rule"], sample["model"]) == pytest.approx((14, value), abs=1e-4)
    assert judges.answer_in(judge.requests[-1]) == "ab c" and sample["judge"] > 0
    assert len({request.body["seed"] for request in server.requests[1:]}) == 2 and server.requests[1].body["stop"] == [
        "END"
    ]
    assert record["reward"]["judge"]["model"] == "grader" and record["reward"]["reward_model"].endswith("/classifier")


@pytest.mark.cluster
def test_a_served_model_scores_as_its_own_weights_do(model_path, tmp_path):
    settings = [f"+eval.models.local={model_path()}", "eval.against=local", "eval.temperature=0", "model.dtype=float32"]
    settings += [f"custom_reward_function.path={REWARDS}", "data.max_response_length=8", "eval.max_drop=0"]
    settings += [f"+eval.models.hosted.model={model_path()}", "eval.regex='[a-m]{2,5}'"]
    with ServerProcess(model_path(), tmp_path / "serve.log") as server:
        run_eval(arguments(server.url, tmp_path, map(row, WORDS), *settings))
    hosted, local = ([each[0]["output"] for each in read_samples(tmp_path, label)] for label in ("hosted", "local"))
    assert hosted == local and len(set(local)) > 1
    assert read_lines(tmp_path / "out/results.jsonl")[1]["difference"]["letters"]["metrics"]["mean@2"]["value"] == 0
