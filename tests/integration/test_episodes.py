"""Training on episodes of several turns: tools, environments and graphs."""

import json
import re
from collections import Counter
from itertools import compress, product
from operator import not_

import jinja2
import pytest
import torch

from tests.support import engines, oracle, tiny
from tests.support.episodes import CALLS, LONG, TEMPLATE
from tests.support.matrices import only
from tests.support.runs import KEEP_GRADIENT, row, write_lines
from tests.support.scripted import AGENTS, call, play, replies, said, tools
from verl_like import ConfigError, UserError
from verl_like.cli import main
from verl_like.sampling.prompt_order import PromptOrder


@pytest.fixture
def run(run, model_path):
    run.model = model_path(template=TEMPLATE, words=CALLS)
    return run


def environment(name, **settings):
    entry = {"weight": settings.pop("weight")} if "weight" in settings else {}
    entry |= {"class_name": f"{AGENTS}:Countdown"} | {f"config.{key}": value for key, value in settings.items()}
    return [f"+rollout.agent.environments.{name}.{key}={value}" for key, value in entry.items()]


def assert_has_the_plain_gradient(run, samples, temperature=1.5):
    model, terms = oracle.load(run.model), []
    for sample in samples:
        mask = torch.tensor(sample["response_mask"], dtype=torch.bool)
        log_probs = oracle.log_probs(model, sample["prompt_ids"], sample["response_ids"], temperature)
        torch.testing.assert_close(
            torch.tensor(sample["rollout_log_probs"]), log_probs.detach() * mask, atol=1e-3, rtol=0
        )
        terms.append(-(torch.tensor(sample["advantages"]) * log_probs)[mask])
    expected = oracle.gradient(model, oracle.aggregate(terms, "token-mean"))
    oracle.assert_same_gradient(oracle.saved_gradient(run.role(1), expected), expected)


@pytest.mark.parametrize("case", [engines.case(name, more=name != "hf") for name in ("hf", *engines.REAL)])
def test_a_tool_episode_has_the_gradient_of_plain_transformers(run, model_path, case):
    run.model = run.model if case == ("hf",) else model_path(template=TEMPLATE, words=CALLS, **engines.WIDE)
    samples = run.train(tools("echo"), *LONG, "rollout.n=12", *KEEP_GRADIENT, *engines.settings(*case)).samples(1)
    assert_has_the_plain_gradient(run, samples)
    tokenizer, answered = tiny.tokenizer(), [sample for sample in samples if 0 in sample["response_mask"]]
    assert len(answered) > 3 and run.metrics[1]["num_turns/max"] > 1 and run.metrics[1]["tools/calls"] >= len(answered)
    for sample in answered:
        between = [token for token, own in zip(sample["response_ids"], sample["response_mask"], strict=True) if not own]
        assert tokenizer.decode(between).startswith("<user>") and tokenizer.decode(between).endswith("</s><bot>")
        assert tokenizer.decode(sample["prompt_ids"]).startswith("<s>echo") and sample["response_mask"][-1]


OWN_CALLS = {
    "glm": "<tool_call>{{ f.name }}{% for k, v in f.arguments.items() %}<arg_key>{{ k }}</arg_key>"
    "<arg_value>{{ v if v is string else v | tojson }}</arg_value>{% endfor %}</tool_call>",
    "gemma4": '<|tool_call>call:{{ f.name }}{{ "{" }}text:<|"|>{{ f.arguments.text }}<|"|>}<tool_call|>',
    "gpt-oss": "<|channel|>commentary to=functions.{{ f.name }}<|message|>{{ f.arguments | tojson }}<|end|>",
}


@pytest.mark.parametrize(("form", "is_set"), only([("glm", False)], [("glm", False), *product(OWN_CALLS, [True])]))
def test_a_run_executes_calls_in_the_models_own_format(run, model_path, form, is_set):
    calls = "{% for c in m.tool_calls %}{% set f = c.function %}" + OWN_CALLS[form] + "{% endfor %}</s>"
    template = TEMPLATE if is_set else TEMPLATE.replace("</s>", calls)
    write = jinja2.Template(OWN_CALLS[form]).render
    words = tuple(write(f={"name": "echo", "arguments": {"text": word}}) for word in ("cat", "hen", "ox", "yak"))
    run.model = model_path(template=template, words=words)
    settings = [f"rollout.multi_turn.format={form}"] * is_set
    samples = run.train(tools("echo"), *LONG, "rollout.multi_turn.max_parallel_calls=99", *settings).samples(1)
    decode = tiny.tokenizer().decode
    read = [decode(list(compress(each["response_ids"], map(not_, each["response_mask"])))) for each in samples]
    assert run.metrics[1]["tools/calls"] > 0 == run.metrics[1]["tools/bad_calls"] + run.metrics[1]["tools/errors"]
    assert all(re.fullmatch("((<user>(cat|hen|ox|yak)</s>)+<bot>)*", text) for text in read) and any(read)


@pytest.mark.parametrize(
    "preset", only(["ppo", "remax", "gspo", "spin"], ["ppo", "remax", "dapo", "gspo", "spin", "prime", "sppo"])
)
def test_every_dataflow_trains_on_episodes_with_branches(run, preset):
    graph = f"+rollout.agent.graphs.twice={AGENTS}:second_thoughts"
    run.train(f"algorithm={preset}", graph, *LONG, "data.max_prompt_length=40", "custom_reward_function.name=coin")
    assert run.metrics[1]["actor/grad_norm"] > 0 and any(sample["branch"] for sample in run.samples(1))


def test_rows_choose_their_agent_and_length_counts_the_schemas(run, tmp_path, caplog):
    rows = [
        row("abcdefgh", agent_name="tool_agent"),
        row("abcdefgh"),
        *(row(word, agent_name="tool_agent") for word in "abc"),
    ]
    data = [f"data.train_files={write_lines(tmp_path / 'd.jsonl', rows)}", "data.filter_overlong_prompts=true"]
    run.train(tools("echo"), "rollout.agent.default_agent_loop=single_turn_agent", "data.max_prompt_length=12", *data)
    assert {sample["input"] for sample in run.samples(1)} == {"abcdefgh", "echoa", "echob", "echoc"}
    assert "Dropped 1 of 5" in caplog.text
    with pytest.raises(UserError, match=r"row 0.*its agent is tool_agent: it has no tools"):
        run.train(*data)


def test_environments_mix_by_weight_with_their_own_metrics_and_logs(run):
    mix = [*environment("short", turns=1, weight=3), *environment("long", turns=3, weight=1)]
    samples = run.train(
        *mix, *LONG, *KEEP_GRADIENT, "data.train_files=null", "custom_reward_function.path=null"
    ).samples(1)
    metrics = run.metrics[1]
    assert (metrics["env/short/episodes"], metrics["env/long/episodes"], metrics["env/short/turns"]) == (12, 4, 1)
    assert metrics["env/long/turns"] > 2 and metrics["env/long/length"] > 0
    assert metrics["critic/score/mean"] == pytest.approx(
        (3 * metrics["env/short/reward"] + metrics["env/long/reward"]) / 4
    )
    assert {"val-core/short/acc/mean@1", "val-core/long/acc/mean@1"} <= run.metrics[0].keys()
    assert (run.directory / "environment_logs/short.log").read_text().count("heard train") == 12
    assert_has_the_plain_gradient(run, samples)


def test_each_share_goes_through_its_own_rows_evenly():
    shares = [(0.5, [0, 1]), (0.2, [2, 3, 4]), (0, [5]), (0.3, [6])]
    draws = PromptOrder(list("abcdefg"), 2, None, 0, shares).entries(0, 300)
    assert Counter(draw.prompt for draw in draws) == {"a": 75, "b": 75, "c": 20, "d": 20, "e": 20, "g": 90}
    assert len({(draw.epoch, draw.index) for draw in draws}) == 300
    assert PromptOrder(list("abcdefg"), 2, None, 0, shares).entries(171, 5) == draws[171:176]


@pytest.mark.cluster
@pytest.mark.parametrize("fault", ["die once", "die", "raise", "hang"])
def test_an_environments_fault_costs_only_its_own_episodes(run, tmp_path, caplog, fault):
    settings = environment("faulty", tasks=4, fault=fault, flag=tmp_path / "flag")
    settings += [
        "data.train_files=null",
        "trainer.val_before_train=false",
        "rollout.n=2",
        "rollout.multi_turn.tool_timeout=3",
    ]
    samples = run.train(*settings, *LONG).samples(1)
    assert [sample["input"] for sample in samples if not sample["scored"]] == ["train a"] * 2 * (fault != "die once")
    assert (run.metrics[1]["recovery/environment_restarts"] > 0) == (fault != "raise")
    assert fault != "raise" or ("agents.py" in caplog.text and "ZeroDivisionError" in caplog.text)


def test_verls_interactions_are_environments(tmp_path):
    entry = {"class_name": f"{AGENTS}:RetryInteraction", "config": {"word": "no"}}
    (tmp_path / "i.yaml").write_text(json.dumps({"interaction": [entry]}))
    settings = [f"rollout.multi_turn.interaction_config_path={tmp_path / 'i.yaml'}", tools("echo")]
    script, about = (
        ["a", call("echo", text="hi"), "b", "never"],
        {"interaction_kwargs": {"name": "retry", "secret": "b"}},
    )
    [episode] = play(tmp_path, [script], *settings, extra_info=about)
    assert replies(episode) == ["no", "hi"] and episode.rewards["environment"] == 2 + 4


def test_a_real_graph_gives_the_tokens_of_the_built_in_loop(tmp_path):
    script = ["<think>hm</think> so " + call("echo", text="ab", times=2), call("echo", text="c"), "done"]
    [ours] = play(tmp_path, [script], tools("echo"))
    [graphs] = play(tmp_path, [script], f"+rollout.agent.graphs.react={AGENTS}:react")
    assert [branch.trajectory for branch in graphs.trainable_branches] == [ours.last_branch.trajectory] and replies(
        graphs
    ) == ["abab", "c"]
    [cut] = play(
        tmp_path, [script], f"+rollout.agent.graphs.react={AGENTS}:react", "rollout.multi_turn.max_assistant_turns=2"
    )
    assert (cut.turns, cut.failure) == (2, None)


def test_a_history_that_is_rewritten_branches_and_each_token_is_trained_once(tmp_path):
    [episode] = play(
        tmp_path,
        [["<think>x</think>one", "two", "three", "four"]],
        f"+rollout.agent.graphs.twice={AGENTS}:second_thoughts",
    )
    fresh, first, second = episode.trainable_branches
    trained = [said(episode, branch, True).split("<|im_end|>")[:-1] for branch in (first, second, fresh)]
    assert trained == [["<think>x</think>one", "two"], ["three"], ["four"]] and episode.text == "four"
    assert second.prompt_ids == first.prompt_ids != fresh.prompt_ids
    assert said(episode, second, False).startswith("<think>x</think>one<|im_end|>\n<|im_start|>user\nhow")


def test_branches_share_their_episodes_reward_and_count_once_in_the_baseline(run):
    graph = f"+rollout.agent.graphs.twice={AGENTS}:second_thoughts"
    samples = run.train(
        graph, *LONG, *KEEP_GRADIENT, "data.max_prompt_length=40", "data.max_response_length=16"
    ).samples(1)
    assert_has_the_plain_gradient(run, samples)
    assert len({sum(s["branch"] == number for s in samples) for number in range(3)}) > 1  # Some have more than others.
    for sample in samples:
        scores = torch.tensor([s["score"] for s in samples if s["group"] == sample["group"] and not s["branch"]])
        assert len(scores) == 4 and sample["advantages"][-1] == pytest.approx(
            ((sample["score"] - scores.mean()) / (scores.std() + 1e-6)).item(), abs=1e-4
        )


def test_a_graph_that_raises_shows_its_line(run, capsys):
    with pytest.raises(SystemExit) as stopped:
        main(arguments=run.overrides(f"+rollout.agent.graphs.bad={AGENTS}:broken_graph", "trainer.max_restarts=0"))
    assert stopped.value.code == 2 and 'agents.py", line' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["rollout.agent.default_agent_loop=tool_agnet"], "Did you mean tool_agent"),
        (environment("a", turn=1), r"environments\.a\.config does not fit Countdown"),
        ([*environment("a"), "+rollout.agent.environments.a.wieght=2"], "wieght: Extra inputs"),
        ([f"+rollout.agent.environments.a={AGENTS}:echo"], "has no step method"),
        (
            [f"+rollout.agent.graphs.a={AGENTS}:react", "rollout.agent.default_agent_loop=single_turn_agent"],
            "No row has",
        ),
    ],
)
def test_agents_that_cannot_work_are_named(run, settings, message):
    with pytest.raises(ConfigError, match=message):
        run.train(*settings)
