"""`verl-like serve`, through OpenAI's own client, and as a trainer's remote rollout."""

import asyncio
import json
import os
import pickle
import secrets
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx2
import psutil
import pytest
import safetensors.torch
import torch

from tests.support import call_templates, engines, oracle, scripted, tiny
from tests.support.matrices import more
from tests.support.servers import ServerProcess, dns_server
from tests.support.staleness import STAGGERED, assert_drawn_by_their_versions, assert_each_prompt_once_an_epoch
from tests.support.weight_sync import TWO_STEPS, assert_follows_the_update
from verl_like import UserError
from verl_like.chat.template import ChatTemplate
from verl_like.chat.wire import chat_completions
from verl_like.chat.wire.anthropic import MessagesBody, decode_request
from verl_like.cli.commands import run_host, run_serve
from verl_like.errors import ConfigError, RequestError
from verl_like.fleet.remote.server_calls import ServerCalls
from verl_like.rollout.requests import Generation, SamplingParams
from verl_like.rollout.transports.delta import compute_checksum, encode_delta
from verl_like.serving.chat import ServedChat

openai = pytest.importorskip("openai")
pytest.importorskip("dns")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # Its completions are, by OpenAI.

TOKEN = secrets.token_hex(8)  # Not a literal, since a run keeps a copy of the file that has its dataflow.
AUTHORIZED = {"Authorization": f"Bearer {TOKEN}"}
BFLOAT16 = ["model.dtype=bfloat16", "data.max_prompt_length=32", "actor.optim.lr=3e-5", "trainer.save_freq=1"]
QUESTION = [{"role": "user", "content": "a cat"}]


@pytest.fixture(scope="module")
def started(tmp_path_factory, model_path):
    settings = ["serve.model_name=tiny", "serve.max_length=300", "serve.max_request_megabytes=0.01"]
    directory = tmp_path_factory.mktemp("serve")
    with ServerProcess(model_path(), directory / "log", *settings, token=TOKEN, record_to=directory) as served:
        yield served


@pytest.fixture
def server(started, model_path, monkeypatch):
    """The shared server, reset to the model's own weights, whatever the last test sent."""
    monkeypatch.setenv("VERL_LIKE_TOKEN", TOKEN)
    assert send(started, Path(model_path(), "model.safetensors").read_bytes()).status_code == 200
    return started


def send(server, content, **settings):
    response = httpx2.put(f"{server.url}/v1/weights/an-update/0", content=content, headers=AUTHORIZED)
    if response.status_code != 200:
        return response
    return httpx2.post(f"{server.url}/v1/weights/an-update", json=settings, headers=AUTHORIZED)


def get_status(server):
    return httpx2.get(f"{server.url}/v1/weights", headers=AUTHORIZED).json()


def assert_engine_has(server, version, weights):
    """The engine computes in float32, which holds every bfloat16 exactly."""
    loaded = safetensors.torch.load_file(server.record_to / f"{version}.safetensors")
    assert loaded.keys() == weights.keys()
    for name, tensor in weights.items():
        assert torch.equal(loaded[name].view(torch.int32), tensor.float().view(torch.int32)), name


def read_export(run, step):
    return safetensors.torch.load_file(run.role(step) / "huggingface/model.safetensors")


def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=TOKEN, max_retries=0)


def remote(*urls):
    return ["rollout.name=remote", f"rollout.remote.urls={json.dumps(urls)}", "rollout.remote.check_interval=0.1"]


def test_openais_client_gets_what_transformers_would(server, model_path):
    model, tokenizer, api = oracle.load(model_path()), tiny.tokenizer(), client(server)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    greedy = model.generate(**prompt, max_new_tokens=12, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    text, request = tokenizer.decode(greedy, skip_special_tokens=True), {"messages": QUESTION, "temperature": 0}
    reply = api.chat.completions.create(model="tiny", max_tokens=12, **request)
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == (text, len(greedy))
    chunks = api.chat.completions.create(model="tiny", max_tokens=12, stream=True, stop=[text[-2:]], **request)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text.partition(text[-2:])[0]

    request = {"model": "tiny", "prompt": ["an ox", "yak"], "n": 2, "seed": 3, "logprobs": 0, "echo": True}
    choices = api.completions.create(**request).choices
    for choice, given in zip(choices, ("an ox", "an ox", "yak", "yak"), strict=True):
        ids = [*tokenizer.encode(given), *choice.token_ids]
        expected = oracle.log_probs(model, ids[:1], ids[1:]).tolist()
        assert choice.text.startswith(given) and choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)
    texts = [choice.text for choice in choices]
    assert len(set(texts)) == 4 and [choice.text for choice in api.completions.create(**request).choices] == texts
    assert [each.id for each in api.models.list()] == ["tiny"] and httpx2.get(f"{server.url}/health").is_success


def test_the_three_chat_apis_give_one_answer(server):
    anthropic = pytest.importorskip("anthropic")
    api, other = client(server), anthropic.Anthropic(base_url=server.url, api_key=TOKEN, max_retries=0)
    greedy = {"model": "tiny", "extra_body": {"temperature": 0}}
    chat = api.chat.completions.create(messages=QUESTION, max_tokens=6, **greedy)
    response = api.responses.create(input=QUESTION, max_output_tokens=6, **greedy)
    message = other.messages.create(messages=QUESTION, max_tokens=6, **greedy)
    text = chat.choices[0].message.content
    assert response.output_text == message.content[0].text == text != ""
    assert other.messages.count_tokens(model="tiny", messages=QUESTION).input_tokens == chat.usage.prompt_tokens

    stopped = other.messages.create(messages=QUESTION, max_tokens=6, stop_sequences=[text[0]], **greedy)
    assert (stopped.content[0].text, stopped.stop_sequence) == ("", text[0]) and stopped.usage.output_tokens < 6

    history = [*QUESTION, {"role": "assistant", "content": text}, *QUESTION]
    chat = api.chat.completions.create(messages=history, max_tokens=6, **greedy)
    response = api.responses.create(input=QUESTION, previous_response_id=response.id, max_output_tokens=6, **greedy)
    assert response.output_text == chat.choices[0].message.content
    assert response.usage.input_tokens == chat.usage.prompt_tokens

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
    for fields, cause in (
        ({"max_tokens": 299}, "prompt is too long.*serve.max_length"),
        ({"tool_choice": {"type": "any"}}, "set tool_choice to auto"),
        ({"messages": [{"role": "user", "content": [image]}]}, "text alone"),
    ):
        with pytest.raises(anthropic.BadRequestError, match=cause):
            other.messages.create(**{"model": "tiny", "messages": QUESTION, "max_tokens": 1} | fields)


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"prompt": "a", "max_tokens": 299}, 400, "serve.max_length"),
        ({"prompt": [1, 32]}, 400, "from 0 to 31"),
        ({"prompt": []}, 400, "needs a token"),
        ({"prompt": "a", "frequency_penalty": 1}, 400, "frequency_penalty"),
        ({"prompt": "a", "temperature": 1e-40}, 400, "temperature"),
        ({"prompt": "a", "n": 10**9}, 400, "serve.max_pending"),
        ({"prompt": "a", "model": "other"}, 404, "is tiny"),
        ({"prompt": "a" * 20_000}, 413, "serve.max_request_megabytes"),
        ([], 400, "JSON object"),
    ],
)
def test_a_bad_request_is_told_why(started, body, status, message):
    content = iter([json.dumps(body).encode()])  # With no length given ahead.
    response = httpx2.post(f"{started.url}/v1/completions", content=content, headers=AUTHORIZED)
    assert (response.status_code, message in response.json()["error"]["message"]) == (status, True), response.text


def test_it_needs_its_token_and_will_not_leave_loopback_without_one(started, model_path, monkeypatch, capsys):
    assert started.url.startswith("http://127.0.0.1:")
    for headers in ({}, {"Authorization": "Bearer another"}):
        for method, path in (("GET", "models"), ("POST", "chat/completions"), ("PUT", "weights/a/0")):
            assert httpx2.request(method, f"{started.url}/v1/{path}", headers=headers).status_code == 401
    monkeypatch.delenv("VERL_LIKE_TOKEN", raising=False)
    for setting, message in (
        ("serve.host=0.0.0.0", "needs a token"),
        (f"serve.port={started.url.split(':')[2]}", "in use"),
    ):
        with pytest.raises(SystemExit, match="2"):
            run_serve([f"model.path={model_path()}", setting])
        assert message in capsys.readouterr().err


def test_only_whole_weights_in_safetensors_are_taken_and_a_response_continues_across_an_update(
    server, model_path, tmp_path
):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    def is_sampled_by(path):
        [choice] = client(server).completions.create(model="tiny", prompt=[1, 9], logprobs=0, seed=0).choices
        expected = oracle.log_probs(oracle.load(path), [1, 9], choice.token_ids).tolist()
        return choice.logprobs.token_logprobs == pytest.approx(expected, abs=1e-4)

    weights = safetensors.torch.load_file(Path(other := model_path(seed=1), "model.safetensors"))
    for content, status, message in (
        (pickle.dumps(Trap()), 400, "not a safetensors file"),
        (safetensors.torch.save(dict(list(weights.items())[1:])), 400, "No weights came for"),
        (safetensors.torch.save({name: value[:3] for name, value in weights.items()}), 400, "no place for"),
        (bytes(2**25), 413, "the model in float32"),
    ):
        response = send(server, content)
        assert response.status_code == status and message in response.text
    assert is_sampled_by(model_path()) and not (tmp_path / "sprung").exists()
    with ThreadPoolExecutor(1) as thread:
        long = thread.submit(client(server).completions.create, model="tiny", prompt="a", n=64, max_tokens=290)
        while not httpx2.get(f"{server.url}/v1/weights", headers=AUTHORIZED).json()["pending"] and not long.done():
            pass
        assert send(server, safetensors.torch.save(weights), version=7).json()["version"] == 7
    assert all(each.token_ids[-1] == tiny.EOS or len(each.token_ids) == 290 for each in long.result().choices)
    assert is_sampled_by(other) and not is_sampled_by(model_path())


def test_a_delta_loads_only_on_its_base_and_with_every_checksum_right(server, model_path):
    base = safetensors.torch.load_file(Path(model_path(), "model.safetensors"))
    assert send(server, safetensors.torch.save(base), owner="me", version=1).is_success
    weights = {name: tensor.clone() for name, tensor in base.items()}
    weights[name := "model.embed_tokens.weight"][3, :2] = torch.tensor([-0.0, 5])
    weights["model.norm.weight"] += 1
    delta = {name: encode_delta(base[name], weights[name]) for name in base} | {
        "model.norm.weight": weights["model.norm.weight"]
    }
    checksums = {name: compute_checksum(tensor) for name, tensor in weights.items()}

    def send_delta(tensors=delta, metadata=checksums, **settings):
        settings = {"owner": "me", "version": 2, "base": {"owner": "me", "version": 1}} | settings
        return send(server, safetensors.torch.save(tensors, metadata), **settings)

    for response, status, message in (
        (send_delta(base={"owner": "me", "version": 0}), 409, "other weights than the delta's base"),
        (send_delta(base={"owner": "you", "version": 1}), 409, "other weights than the delta's base"),
        (send_delta(base=None), 400, "no place for"),
        (send_delta(metadata=None), 400, "has no checksum for"),
        (send_delta(delta | {name: encode_delta(base[name], base[name])}), 400, f"{name} does not match its checksum"),
        (send_delta(delta | {"model.norm.weight": base["model.norm.weight"]}), 400, "does not match its checksum"),
        (send_delta(delta | {name: delta[name][:-1]}), 400, f"The delta of {name} is malformed: it ends before"),
        (send_delta({name: delta[name]}), 400, "No weights came for"),
        (send_delta({name: delta[name]}, num_parts=2), 503, "1 of 2 parts"),
    ):
        assert response.status_code == status and message in response.text, response.text
    assert get_status(server)["version"] == 1
    assert send_delta().json()["version"] == 2
    assert_engine_has(server, 2, weights)


def test_a_chain_of_deltas_gives_the_trainers_bits_and_a_server_off_the_chain_gets_whole_weights(
    server, run, model_path, caplog
):
    from verl_like.dataflows import ppo

    other = Path(model_path(seed=1), "model.safetensors").read_bytes()

    def flow(job):
        steps = job.steps

        def eventful(stream):
            for batch in steps(stream):
                if job.step == 3:  # As if it had restarted.
                    send(server, other)
                if job.step == 4:  # Other bits under the same name, which only the checksums can tell.
                    send(server, other, owner=get_status(server)["owner"], version=3)
                yield batch

        job.steps = eventful
        ppo(job)

    settings = ["trainer.total_training_steps=6", "rollout.update_weights_bucket_megabytes=0.01"]
    run.train(*remote(server.url), *BFLOAT16, *settings, dataflow=flow)
    for version in (1, 2, 4, 5):  # The record of 3 was overwritten above.
        assert_engine_has(server, version, read_export(run, version))
    assert not torch.equal(*(read_export(run, step)["model.embed_tokens.weight"] for step in (1, 2)))
    assert [line["rollout/weight_upload/whole"] for line in run.metrics.values()] == [1, 0, 0, 1, 1, 0]
    assert all(0 < run.metrics[step]["rollout/weight_upload/share"] < 0.5 for step in (2, 3, 6))
    assert caplog.text.count("gets whole weights, since") == 1


def test_a_server_that_knows_no_deltas_gets_whole_weights(server, run, monkeypatch):
    from verl_like.fleet.remote.server_client import ServerClient

    async def older_info(client, info=ServerClient.info):
        return {name: value for name, value in (await info(client)).items() if name != "delta_format"}

    monkeypatch.setattr(ServerClient, "info", older_info)
    run.train(*remote(server.url), *BFLOAT16, "trainer.total_training_steps=2")
    assert [line["rollout/weight_upload/share"] for line in run.metrics.values()] == [1, 1]
    assert_engine_has(server, 1, read_export(run, 1))


@pytest.mark.cluster
def test_every_rank_uploads_even_while_it_computes_and_the_driver_sends_no_weights(server, run, tmp_path, monkeypatch):
    from verl_like.algorithms import ClippedPolicy, group_normalized

    sent, tasks, send_request = [], [], httpx2.AsyncClient.send
    busy, served = tmp_path / "busy", tmp_path / "served"
    busy.mkdir()

    async def watched(client, request, **options):
        sent.append((request.method, int(request.headers.get("Content-Length", 0))))
        return await send_request(client, request, **options)

    class Waiting(ClippedPolicy):
        def __call__(self, *given):
            (busy / str(os.getpid())).touch()
            deadline = time.monotonic() + 120
            while not served.exists():
                assert time.monotonic() < deadline, "The server got no weights while the ranks computed."
                time.sleep(0.01)
            return super().__call__(*given)

    async def replace_the_weights_and_generate(rollout):
        while len(list(busy.iterdir())) < 2:
            await asyncio.sleep(0.01)
        send(server, Path(run.model, "model.safetensors").read_bytes())
        [[generate]] = rollout.route([1], [params := SamplingParams(max_tokens=1)])
        await generate([1], params)
        served.touch()

    async def start(coroutine):
        tasks.append(asyncio.create_task(coroutine))

    def flow(job):
        actor = job.actor()
        stream = job.rollout(actor).sample(n=4)
        for batch in job.steps(stream):
            batch["advantages"] = group_normalized(batch)
            if job.step == 2:
                actor.workers.pool.run(start(replace_the_weights_and_generate(stream.episode_runner.rollout)))
            actor.update(batch, Waiting(0.2) if job.step == 2 else ClippedPolicy(0.2))
            assert len(list((run.directory / "weights_in_transit").iterdir())) in range(2, 5)

    monkeypatch.setattr(httpx2.AsyncClient, "send", watched)
    settings = ["trainer.launcher=ray", "trainer.n_gpus_per_node=2", "trainer.total_training_steps=4"]
    run.train(*remote(server.url), *BFLOAT16, *settings, dataflow=flow)
    for version in (1, 2, 3):
        assert_engine_has(server, version, read_export(run, version))
    assert [line["rollout/weight_upload/whole"] for line in run.metrics.values()] == [1, 1, 0, 0]
    assert {method for method, _ in sent} == {"GET", "POST"} and max(size for _, size in sent) < 2000
    assert not any(TOKEN.encode() in file.read_bytes() for file in run.directory.rglob("*") if file.is_file())


@pytest.mark.cluster
@pytest.mark.exhaustive
def test_a_rank_that_is_lost_during_an_upload_restarts_the_run(server, run, monkeypatch):
    from verl_like.fleet.remote.weight_sync import RemoteWeightSync

    killed = []

    async def kill_at_the_first_delta(sync, upload, original=RemoteWeightSync.upload):
        if upload.is_delta and not killed:
            killed.extend(each for each in psutil.Process().children(recursive=True) if "ray::_Rank" in each.name())
            killed[0].kill()
        return await original(sync, upload)

    monkeypatch.setattr(RemoteWeightSync, "upload", kill_at_the_first_delta)
    run.train(*remote(server.url), *BFLOAT16, "trainer.launcher=ray", "trainer.total_training_steps=3")
    assert run.metrics[3]["recovery/restarts"] == 1 and run.metrics[3]["rollout/weight_upload/whole"] == 0


@pytest.mark.exhaustive
def test_hosted_lora_runs_take_turns_on_it_and_get_what_they_would_alone(server, run, tmp_path):
    pytest.importorskip("peft")
    settings = [*remote(server.url), "data.max_prompt_length=32", "trainer.total_training_steps=3"]
    for rank in (2, 4):
        (tmp_path / f"runs/{rank}").mkdir(parents=True)
        (tmp_path / f"runs/{rank}/run.yaml").write_text(f"model.lora_rank: {rank}")
    hosted = [f"host.directory={tmp_path / 'runs'}", "host.stay=false", "trainer.rollout_data_dir=null"]
    run_host(run.overrides(*settings, *hosted))
    run.train(*settings, "model.lora_rank=2")
    assert 0 < run.metrics[3]["rollout/weight_upload/share"] < 1  # LoRA leaves the embeddings as they are.
    torch.testing.assert_close(
        *(
            safetensors.torch.load_file(directory / "final_model/lora_adapter/adapter_model.safetensors")
            for directory in (run.directory, tmp_path / "runs/2")
        ),
        atol=1e-4,
        rtol=0,
    )
    assert (tmp_path / "runs/4/final_model").exists() and not list(tmp_path.rglob("weights_in_transit"))


def test_a_group_in_one_call_gets_what_its_requests_would_alone(server):
    def post(**fields):
        return httpx2.post(f"{server.url}/v1/generate", json=body | fields, headers=AUTHORIZED)

    def by_index(response):
        return sorted(map(json.loads, response.text.splitlines()), key=lambda line: line["index"])

    loaded = get_status(server)
    body = {"owner": loaded["owner"], "version": loaded["version"], "prompt_ids": [1, 9], "max_tokens": 12}
    together = [line["reply"]["token_ids"] for line in by_index(post(seeds=[5, 6, 7]))]
    assert together == [post(seed=seed).json()["token_ids"] for seed in (5, 6, 7)] and together[0] != together[1]
    assert [line["status"] for line in by_index(post(seeds=[1, 2], owner="another"))] == [409, 409]
    assert post(seeds=[1] * 257).status_code == post(seeds=[1, 2], prompt_ids=[99]).status_code == 400


def test_a_run_trains_through_it_within_the_limits_on_rate_and_concurrency(server, run, monkeypatch):
    from verl_like.fleet.remote.server_client import ServerClient

    generate, begun, out = ServerClient.generate, [], set()

    async def watched(*given):
        out.add(id(given))
        begun.append((time.monotonic(), len(out)))
        try:
            return await generate(*given)
        finally:
            out.remove(id(given))

    monkeypatch.setattr(ServerClient, "generate", watched)
    limits = ["rollout.remote.max_concurrent=2", "rollout.remote.max_rate=200", "data.max_response_length=40"]
    assert_follows_the_update(
        run.train(*remote(server.url), *TWO_STEPS, *limits, "rollout.update_weights_bucket_megabytes=0.02")
    )
    assert max(count for _, count in begun) == 2 and begun[15][0] - begun[0][0] > 14 / 200
    assert not (run.directory / "weights_in_transit").exists()


@pytest.mark.cluster
def test_with_no_token_only_its_owners_trainer_replaces_the_weights(run, tmp_path, monkeypatch):
    monkeypatch.delenv("VERL_LIKE_TOKEN", raising=False)
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    with ServerProcess(run.model, tmp_path / "log") as served:
        request = {"model": run.model, "prompt": "a", "max_tokens": 1}
        assert httpx2.post(f"{served.url}/v1/completions", json=request).status_code == 200
        for method, path in (("PUT", "a/0"), ("POST", "a")):
            assert httpx2.request(method, f"{served.url}/v1/weights/{path}", json={}).status_code == 401
        [file] = (path for path in home.rglob("*") if path.parent.name == "tokens")
        assert file.stat().st_mode & 0o077 == 0 and file.read_text() not in served.log.read_text()
        assert_follows_the_update(run.train(*remote(served.url.replace("127.0.0.1", "localhost")), *TWO_STEPS))
        monkeypatch.setenv("HOME", str(tmp_path / "another user"))
        with pytest.raises(UserError, match="no server of yours"):
            run.train(*remote(served.url), "trainer.resume_mode=disable")
    assert not file.exists()


def test_a_server_that_cannot_serve_the_run_says_why(server, run, model_path, monkeypatch):
    for settings, message in (
        (["data.max_response_length=400"], "Set serve.max_length=417"),
        ([f"model.path={model_path('qwen2')}"], "has no place for"),
        (["+model.override_config.rms_norm_eps=0.5"], "disagrees with the actor"),
        (["rollout.remote.api_key_env=UNSET_TOKEN"], "answered 401"),
    ):
        with pytest.raises(UserError, match=f"No server of rollout.remote can be used.*{message}"):
            run.train(*remote(server.url), *settings)


def test_it_serves_as_the_teacher_in_distillation(server, run, monkeypatch):
    endpoint = [f"url={server.url}/v1", "model=tiny", "api_key_env=VERL_LIKE_TOKEN"]
    run.train("algorithm=distill", *(f"teacher.endpoint.{each}" for each in endpoint))
    for sample in run.samples(1):
        assert sample["teacher_log_probs"] == pytest.approx(sample["rollout_log_probs"], abs=1e-4)


@pytest.mark.cluster
def test_servers_come_and_go_by_dns_name_and_no_sample_is_lost(run, tmp_path, caplog, monkeypatch):
    with socket.create_server(("127.0.0.2", 0)) as free:
        port = free.getsockname()[1]
    listed, killed = ["127.0.0.2"], []

    def kill_when_busy(candidates):
        """Kill the first that is sent a sample. It is frozen at once, or it could answer before it dies."""
        generate, by_url = ServerCalls.generate, {each.url: each for each in candidates}

        async def freeze_and_generate(calls, server, version, prompt_ids, params):
            is_sample = len(prompt_ids) > 1  # A request that only times a server has one token, and is no failover.
            if is_sample and not killed and (victim := by_url.get(server.client.url)):
                victim.process.send_signal(signal.SIGSTOP)
                threading.Timer(0.05, victim.process.kill).start()
                killed.append(victim)
            return await generate(calls, server, version, prompt_ids, params)

        monkeypatch.setattr(ServerCalls, "generate", freeze_and_generate)

    def bring_back_when_missed():
        while "no server to generate" not in caplog.text:
            time.sleep(0.05)
        listed.append("127.0.0.4")

    def flow(job):
        from verl_like.dataflows import ppo

        steps = job.steps

        def eventful(stream):
            for batch in steps(stream):
                if job.step == 1:
                    listed.extend(["127.0.0.3", "127.0.0.4"])
                if job.step == 3:
                    kill_when_busy(servers[:2])
                if job.step == 6:
                    listed.clear()
                    threading.Thread(target=bring_back_when_missed, daemon=True).start()
                yield batch

        job.steps = eventful
        ppo(job)

    with ExitStack() as stack:
        servers = [
            stack.enter_context(
                ServerProcess(run.model, tmp_path / f"{at}.log", f"serve.host=127.0.0.{at}", f"serve.port={port}")
            )
            for at in (2, 3, 4)
        ]
        for headers in ({"Origin": "http://page.example"}, {"Host": "page.example"}):
            assert {httpx2.get(f"{each.url}/v1/models", headers=headers).status_code for each in servers} == {403}
        pool = [f"dns_name=engines.test:{port}", f"nameserver={stack.enter_context(dns_server(listed))}"]
        settings = ["rollout.name=remote", *(f"rollout.remote.{each}" for each in (*pool, "check_interval=0.05"))]
        settings += ["rollout.max_staleness=1", "trainer.total_training_steps=9", "data.max_response_length=60"]
        run.train(*STAGGERED, *settings, dataflow=flow)
        survivor = next(each for each in servers if each not in killed)
        assert httpx2.get(f"{survivor.url}/v1/weights").json()["version"] >= 3
    assert_each_prompt_once_an_epoch(run, 1, steps=9)
    assert_drawn_by_their_versions(run)
    counts = [line["rollout/servers"] for line in run.metrics.values()]
    assert killed and sum(line["rollout/failovers"] for line in run.metrics.values()) > 0
    assert (max(counts), counts[-1]) == (3, 1) and "no server to generate" in caplog.text


@pytest.mark.parametrize("case", [engines.case(name, more=True) for name in engines.REAL])
def test_any_engine_is_served(run, model_path, tmp_path, case):
    run.model = model_path("qwen3", **engines.WIDE)
    with ServerProcess(run.model, tmp_path / "log", *engines.settings(case[0]), "serve.max_length=64") as served:
        assert client(served).chat.completions.create(model=run.model, messages=QUESTION).usage.completion_tokens > 0
        assert_follows_the_update(run.train(*remote(served.url), *TWO_STEPS))


def test_harmless_fields_are_taken_and_other_routes_are_explained(server):
    api, request = client(server), {"model": "tiny", "messages": QUESTION, "max_tokens": 4}
    greedy = api.chat.completions.create(temperature=0, **request).choices[0].message.content
    harmless = {"store": True, "metadata": {"a": "b"}, "service_tier": "auto", "prompt_cache_key": "k"}
    harmless |= {"safety_identifier": "s", "parallel_tool_calls": False, "reasoning_effort": "low", "top_p": 0}
    more = {"chat_template_kwargs": {"enable_thinking": False}}
    assert api.chat.completions.create(**request, **harmless, extra_body=more).choices[0].message.content == greedy
    with pytest.raises(openai.BadRequestError, match="cannot set chat_template"):
        api.chat.completions.create(**request, extra_body={"chat_template_kwargs": {"chat_template": "{{ 1 }}"}})
    assert api.models.retrieve("tiny").id == "tiny"
    with pytest.raises(openai.NotFoundError, match=r"no route POST embeddings.*chat/completions"):
        api.embeddings.create(model="tiny", input="a")


@pytest.mark.parametrize("length", [0, 3])
def test_completions_have_the_top_log_probs_that_harnesses_index(server, model_path, length):
    request = {"model": "tiny", "prompt": "an ox", "echo": True, "logprobs": 1, "max_tokens": length, "seed": 0}
    [choice], tokenizer = client(server).completions.create(**request).choices, tiny.tokenizer()
    ids, found = [*tokenizer.encode("an ox"), *choice.token_ids], choice.logprobs
    best = oracle.logits(oracle.load(model_path()), ids[:1], ids[1:]).log_softmax(-1).max(-1)
    assert len(choice.token_ids) == length and found.top_logprobs[0] is None and found.text_offset[:3] == [0, 3, 4]
    assert [max(top, key=top.get) for top in found.top_logprobs[1:]] == tokenizer.convert_ids_to_tokens(best.indices)
    assert [max(top.values()) for top in found.top_logprobs[1:]] == pytest.approx(best.values.tolist(), abs=1e-4)
    assert [
        top[token] for top, token in zip(found.top_logprobs[1:], found.tokens[1:], strict=True)
    ] == found.token_logprobs[1:]


class ScriptedModel:
    """A stand-in for ServedModel that always gives one response, over a vocabulary of bytes."""

    name, max_length, tool_call_format = "tiny", 9999, "auto"

    def __init__(self, response, template=None):
        source = scripted.CHATML.replace("in messages", "in messages if m.role in ['system', 'user']")
        self.template, self.prompts = template or ChatTemplate(scripted.byte_tokenizer(source), {}), []
        self._ids, self.stop_ids = self.template.tokenizer.encode(response), self.template.stop_ids
        self.check_request = self.check_name = lambda *_: None
        self.admit, self.stop_strings = lambda _: ExitStack(), ()

    async def check_constraint(self, constraint):
        pass

    async def generate(self, prompt_ids, params):
        self.prompts.append(self.template.decode_prompt(prompt_ids))
        return Generation(self._ids, [-1.0] * len(self._ids), "stop" if self._ids[-1] in self.stop_ids else "length", 0)

    def chat(self, **request):
        body = chat_completions.ChatCompletionBody(**{"messages": QUESTION} | request)
        reply = asyncio.run(ServedChat(self).complete(chat_completions.decode_request(body)))
        return chat_completions.encode_reply(reply)["choices"][0]


def test_a_developers_message_is_a_system_message_and_bytes_are_a_tokens_own():
    model = ScriptedModel("é€ a")
    reply = model.chat(messages=[{"role": "developer", "content": "Be brief."}, *QUESTION], logprobs=True)
    assert model.prompts[0].startswith("system\nBe brief.")
    assert bytes(byte for each in reply["logprobs"]["content"] for byte in each["bytes"]) == "é€ a".encode()


def test_a_prefill_is_left_open_for_the_model():
    model = ScriptedModel(" 4.<|im_end|>", ChatTemplate(scripted.byte_tokenizer(), {}))
    request = decode_request(MessagesBody(messages=[*QUESTION, {"role": "assistant", "content": "It is"}]))
    assert asyncio.run(ServedChat(model).complete(request)).choices[0].message["content"] == " 4."
    assert model.prompts[0].endswith("assistant\nIt is")


def test_without_parallel_calls_only_the_first_is_kept():
    model, tools = (
        ScriptedModel(scripted.call("a") + scripted.call("b")),
        [{"function": {"name": name}} for name in "ab"],
    )
    for parallel, names in ((True, ["a", "b"]), (False, ["a"])):
        calls = model.chat(tools=tools, parallel_tool_calls=parallel)["message"]["tool_calls"]
        assert [each["function"]["name"] for each in calls] == names


@pytest.mark.parametrize("name", ["gptoss", "mistral_list", "kimi", more("glm4_7"), more("gemma4"), more("deepseekv3")])
def test_a_call_in_the_models_own_format_is_served_and_can_be_sent_back(name):
    tools, arguments = [call_templates.schema("look_up", text="string", count="integer")], {"text": "7", "count": 7}
    rendered = call_templates.Oracle(name, tools)
    turn = rendered.turn([("look_up", arguments)], reasoning_content="Hmm.", thinking="Hmm.")
    model = ScriptedModel("".join(rendered.generate(turn)), rendered.template)
    choice = model.chat(tools=tools)
    [call] = choice["message"]["tool_calls"]
    assert choice["finish_reason"] == "tool_calls" and call["function"]["name"] == "look_up"
    assert json.loads(call["function"]["arguments"]) == arguments
    reply = {"role": "tool", "tool_call_id": call["id"], "content": "Found."}
    model.chat(tools=tools, messages=[*QUESTION, choice["message"], reply])
    assert model.prompts[1].count("look_up") > model.prompts[0].count("look_up") and "Found." in model.prompts[1]


def test_a_served_answer_keeps_its_reasoning_apart():
    harmony = "<|channel|>analysis<|message|>3?<|end|><|start|>assistant<|channel|>final<|message|>So 4. Bye.<|return|>"
    model = ScriptedModel(harmony, call_templates.load("gptoss")[0])
    assert model.chat(stop=" Bye")["message"] == {"role": "assistant", "content": "So 4.", "reasoning_content": "3?"}
    model = ScriptedModel("<think>3?</think>So 4.<|im_end|>", call_templates.load("qwen3")[0])
    assert model.chat()["message"] == {"role": "assistant", "content": "<think>3?</think>So 4."}


def test_harmonys_reasoning_text_and_call_can_be_sent_back_together():
    messages = ["analysis<|message|>Hmm.", "commentary<|message|>Looking.", "commentary to=functions.f<|message|>{}"]
    response = "<|channel|>" + "<|end|><|start|>assistant<|channel|>".join(messages) + "<|call|>"
    model, tools = ScriptedModel(response, call_templates.load("gptoss")[0]), [call_templates.schema("f")]
    message = model.chat(tools=tools)["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hmm.", "Looking.")
    model.chat(tools=tools, messages=[*QUESTION, message, {"role": "tool", "content": "Found."}])
    assert "Hmm.\nLooking." in model.prompts[1]


def test_tools_are_refused_under_a_template_whose_calls_cannot_be_read():
    model = ScriptedModel("Hi.", call_templates.from_source(call_templates.UNREADABLE))
    assert model.chat()["message"]["content"] == "Hi."
    with pytest.raises(ConfigError, match="finds no format that reads the tool calls"):
        model.chat(tools=[call_templates.schema("look_up")])


@pytest.mark.cluster
def test_clients_that_disconnect_are_cancelled_and_large_bad_requests_are_refused(model_path, tmp_path):
    def pending():
        return httpx2.get(f"{served.url}/v1/weights").json()["pending"]

    model = model_path(eos_token_id=0, max_position_embeddings=50_000)
    with (
        ServerProcess(model, tmp_path / "log", "serve.max_length=50000", "rollout.max_num_seqs=8") as served,
        ExitStack() as stack,
    ):
        body = json.dumps({"prompt": "a", "n": 256, "max_tokens": 40_000, "temperature": 0}).encode()
        head = f"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n\r\n"
        for _ in range(16):
            link = stack.enter_context(socket.create_connection(("127.0.0.1", int(served.url.rpartition(":")[2]))))
            link.sendall(head.encode() + body)
        while pending() < 2048:
            time.sleep(0.05)
        stack.close()
        # The engine would take hours over what was asked of it.
        assert httpx2.post(f"{served.url}/v1/completions", json={"prompt": "a", "max_tokens": 1}, timeout=30).is_success
        assert pending() == 0

        nested = json.loads("[" * 900 + "]" * 900)
        for route, bad in (
            ("completions", {"prompt": [1.5] * 500_000}),
            ("chat/completions", {"messages": [{"role": "user", "content": "a", "name": nested}]}),
        ):
            assert httpx2.post(f"{served.url}/v1/{route}", json=bad, timeout=30).status_code == 400
        peak_kib = int(Path(f"/proc/{served.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0])
        assert peak_kib < 1.5 * 2**20
    assert served.process.returncode == 143 and "Traceback" not in served.log.read_text()


def test_a_constrained_reply_is_all_text_even_if_it_looks_like_a_call():
    rendered = call_templates.Oracle("mistral_list", [call_templates.schema("look_up")])
    text = json.dumps({"note": "</think> " + scripted.call("a")})
    model = ScriptedModel(text, rendered.template)
    assert model.chat(response_format={"type": "json_object"})["message"] == {"role": "assistant", "content": text}


def test_a_constraint_is_refused_where_the_template_has_the_model_reason_first():
    opening = "assistant\n{% if enable_thinking is not false %}<think>\n{% endif %}{% endif %}"
    source = scripted.CHATML.replace("assistant\n{% endif %}", opening)
    thinking, as_json = ScriptedModel("{}", ChatTemplate(scripted.byte_tokenizer(source), {})), {"type": "json_object"}
    for model in (thinking, ScriptedModel("{}", call_templates.Oracle("gptoss", []).template)):
        with pytest.raises(RequestError, match="has the model reason first"):
            model.chat(response_format=as_json)
    reply = thinking.chat(response_format=as_json, chat_template_kwargs={"enable_thinking": False})
    assert reply["message"]["content"] == "{}"
