"""Constrained decoding, min-p and the run's stop strings in `verl-like serve`, through the APIs' own clients."""

import re
from typing import Literal

import httpx2
import pytest
from pydantic import BaseModel, Field

from tests.support import constraints
from tests.support.constraints import CHOICE, ORDER, REGEX, SCHEMA, fits
from tests.support.runs import row, write_lines
from tests.support.servers import ServerProcess
from verl_like import UserError
from verl_like.chat.constraints import build_constraint, request_fields
from verl_like.sampling.validation import sample_validation

openai = pytest.importorskip("openai")
pytestmark = [pytest.mark.cluster, pytest.mark.filterwarnings("ignore:deprecated")]

TOKEN = "a-token-of-this-test"
QUESTION = {"model": "tiny", "messages": [{"role": "user", "content": "a cat"}]}


class Line(BaseModel):
    item: Literal["mug", "café"]
    count: int = Field(ge=1, le=9)


class Order(BaseModel):
    lines: list[Line] = Field(min_length=1, max_length=2)
    is_gift: bool | None


@pytest.fixture(scope="module")
def server(tmp_path_factory, model_path):
    directory = tmp_path_factory.mktemp("serve")
    path = constraints.save_model(model_path, directory / "model")
    settings = ["serve.model_name=tiny", "serve.max_length=300", 'rollout.stop=["e","\\""]']
    with ServerProcess(path, directory / "log", *settings, token=TOKEN) as served:
        served.model = path
        yield served


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=TOKEN, max_retries=0) as client:
        yield client


def test_each_api_parses_into_a_pydantic_model(server, client):
    completion = client.chat.completions.parse(**QUESTION, response_format=Order, n=4, seed=0)
    assert [type(choice.message.parsed) for choice in completion.choices] == [Order] * 4
    response = client.responses.parse(model="tiny", input="a cat", text_format=Order)
    assert isinstance(response.output_parsed, Order) and response.text.format.type == "json_schema"
    with client.chat.completions.stream(**QUESTION, response_format=Order) as stream:
        assert isinstance(stream.get_final_completion().choices[0].message.parsed, Order)


def test_anthropics_api_takes_a_schema_too(server):
    anthropic = pytest.importorskip("anthropic")
    with anthropic.Anthropic(base_url=server.url, api_key=TOKEN) as client:
        output_config = {"format": {"type": "json_schema", "schema": ORDER}}
        reply = client.messages.create(**QUESTION, max_tokens=250, output_config=output_config)
    assert reply.stop_reason == "end_turn" and fits(SCHEMA, reply.content[0].text)


@pytest.mark.parametrize("constraint", [SCHEMA, REGEX, CHOICE], ids=lambda each: each.kind)
def test_completions_and_chat_completions_fit(client, constraint):
    options = {"n": 12, "seed": 0, "max_tokens": 250, "extra_body": request_fields(constraint)}
    texts = [choice.message.content for choice in client.chat.completions.create(**QUESTION, **options).choices]
    texts += [choice.text for choice in client.completions.create(model="tiny", prompt="a", **options).choices]
    assert [text for text in texts if not fits(constraint, text)] == []


def test_json_object_is_any_object(client):
    choices = client.chat.completions.create(
        **QUESTION, response_format={"type": "json_object"}, n=32, seed=0, max_tokens=30
    ).choices
    assert all(choice.message.content.startswith("{") for choice in choices)
    finished = [choice.message.content for choice in choices if choice.finish_reason == "stop"]
    assert finished and all(fits(build_constraint("json_schema", {"type": "object"}), text) for text in finished)


def test_a_bad_constraint_is_a_400_that_names_the_cause(client):
    def schema(value):
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": value}}}

    for fields, cause in (
        (schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema({"type": "array", "minItems": 10**9}), "too complex"),
        ({"structured_outputs": {"regex": "(?=a)b"}}, "look-around"),
        (schema(ORDER) | {"tools": [{"function": {"name": "f"}}]}, "with tools is not supported"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause):
            client.chat.completions.create(**QUESTION, extra_body=fields)
    assert client.chat.completions.create(**QUESTION, max_tokens=1).choices


def test_min_p_of_1_leaves_the_likeliest_token(client):
    def sample(**options):
        choices = client.chat.completions.create(**QUESTION, n=4, max_tokens=4, seed=0, **options).choices
        return {tuple(choice.token_ids) for choice in choices}

    assert sample(extra_body={"min_p": 1}) == sample(temperature=0) != sample()


def test_the_stop_strings_of_the_servers_config_end_a_reply(client):
    choices = client.completions.create(model="tiny", prompt="a", n=16, seed=0, max_tokens=100).choices
    tokenizer = constraints.byte_level_tokenizer()
    assert not any(set('e"') & set(tokenizer.decode(choice.token_ids[:-1])) for choice in choices)
    assert sum(bool(set('e"') & set(choice.text)) for choice in choices) > 8


def test_a_trainer_validates_on_the_server_under_a_constraint(server, run, monkeypatch):
    monkeypatch.setenv("VERL_LIKE_TOKEN", TOKEN)
    run.directory.mkdir()
    run.model, data = server.model, write_lines(run.directory / "val.jsonl", map(row, ["a", "b", "c"]))
    settings = ["rollout.name=remote", f"rollout.remote.urls={server.url}", f"data.val_files={data}"]
    settings += ["trainer.val_only=true", "data.max_prompt_length=32"]
    outputs = []

    def flow(job):
        rollout = job.rollout(job.actor())
        outputs.extend(sample_validation(job.config, rollout.episode_runner, job.val_prompts)[0]["output"])

    run.train(*settings, "rollout.val_kwargs.regex=[xq]{3}7", "rollout.val_kwargs.min_p=0.1", dataflow=flow)
    assert len(outputs) == 3 and all(re.fullmatch("[xq]{3}7", text) for text in outputs)

    seven = constraints.byte_level_tokenizer().convert_tokens_to_ids("7")
    with pytest.raises(UserError, match="none of the model's tokens continues"):
        run.train(*settings, "rollout.val_kwargs.regex=[xq]7", f"rollout.stop_token_ids=[{seven}]", dataflow=flow)
    assert httpx2.get(f"{server.url}/health").status_code == 200
