"""Training runs in which weights go from the trainer to an engine at every step."""

import asyncio
import os
import subprocess
import time
from contextlib import suppress
from itertools import product
from pathlib import Path

import psutil
import pytest

from tests.support import engines, oracle
from tests.support.runs import ROOT
from tests.support.weight_sync import TWO_STEPS, assert_follows_the_update, engine_processes
from verl_like import ConfigError, UserError
from verl_like.algorithms import ClippedPolicy, group_normalized
from verl_like.cli import main
from verl_like.errors import EngineLost, WorkerError
from verl_like.fleet.routing import least_loaded
from verl_like.platforms import get_platform
from verl_like.platforms.engines import EngineRequirements
from verl_like.rollout.process.handle import EngineProcessHandle
from verl_like.rollout.requests import SamplingParams
from verl_like.training.fsdp import FSDPEngine

SMALL_BUCKETS = "rollout.update_weights_bucket_megabytes=0.125"


def layouts(engine):
    """Each family at each size and in each place. CI takes one."""
    in_ci = [("llama", 2, "colocated") if engine == "vllm" else ("qwen3", 1, "apart")]
    for layout in product(("llama", "qwen3"), (1, 2), ("colocated", "apart")):
        yield engines.case(engine, *layout, more=layout not in in_ci)


@pytest.mark.parametrize(
    "layout",
    [
        engines.case("hf", "llama", 1, "apart", more=True),
        engines.case("hf", "qwen3", 1, "files", more=True),
        *layouts("vllm"),
        *layouts("sglang"),
    ],
)
@pytest.mark.cluster
def test_samples_follow_two_workers_update(run, model_path, layout):
    engine, family, size, place = layout
    run.model = model_path(family, **engines.WIDE)  # Llama's embeddings are tied, and Qwen3's are not.
    settings = [*engines.settings(engine), f"rollout.tensor_model_parallel_size={size}", SMALL_BUCKETS, *TWO_STEPS]
    settings += [f"rollout.n_gpus_per_node={size}"] * (place != "colocated")
    settings += ["rollout.weight_transport=files"] * (place == "files")
    run.train(*settings, "trainer.launcher=ray", "trainer.n_gpus_per_node=2")
    assert_follows_the_update(run)
    assert not (run.directory / "weights_in_transit").exists()


@pytest.mark.parametrize(
    "case",
    [
        engines.case("hf", "qwen3_moe", "tensor"),
        engines.case("hf", "qwen2", "tensor", more=True),
        engines.case("hf", "deepseek_v3", "pipeline", more=True),
        engines.case("vllm", "qwen3_moe", "tensor", more=True),
        engines.case("vllm", "qwen2", "pipeline", more=True),
        engines.case("sglang", "qwen2", "tensor", more=True),
        engines.case("sglang", "qwen3", "pipeline", more=True),
    ],
)
@pytest.mark.cluster
def test_samples_follow_megatrons_update(run, model_path, case):
    engine, family, split = case
    run.model = model_path(family, **{} if engine == "hf" else engines.WIDE | {"moe_intermediate_size": 64})
    settings = ["actor.strategy=megatron", f"actor.megatron.{split}_model_parallel_size=2", SMALL_BUCKETS, *TWO_STEPS]
    # With ours, also a critic and a reference, in layouts of their own.
    if engine == "hf" and family == "qwen3_moe":
        settings += [
            "algorithm=ppo",
            "actor.use_kl_loss=true",
            "critic.optim.lr=1e-2",
            "ref.megatron.tensor_model_parallel_size=1",
        ]
        settings += ["critic.megatron.tensor_model_parallel_size=1", "critic.megatron.pipeline_model_parallel_size=2"]
    run.train(*engines.settings(engine), *settings, "trainer.launcher=ray", "trainer.n_gpus_per_node=2")
    assert_follows_the_update(run)
    if "algorithm=ppo" in settings:
        critic = oracle.load_critic(run.role(1, "critic") / "huggingface")
        for sample in run.samples(2):
            expected = oracle.logits(critic, sample["prompt_ids"], sample["response_ids"])[:, 0]
            assert expected.any() and sample["values"] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("case", [engines.case(engine, more=True) for engine in engines.REAL])
def test_an_engine_in_the_trainers_own_environment_and_in_bfloat16(run, model_path, case):
    run.model = model_path("qwen3", **engines.WIDE)
    command = run.command(f"rollout.name={case[0]}", "model.dtype=bfloat16", *TWO_STEPS)
    subprocess.run([engines.python(case[0]), *command[1:]], check=True, cwd=run.directory)
    assert_follows_the_update(run, tolerance=0.3)


@pytest.mark.parametrize(
    "case",
    [
        engines.case("hf", "server"),
        engines.case("vllm", "EngineCore", more=True),
        engines.case("sglang", "scheduler", more=True),
        engines.case("sglang", "detokenizer", more=True),
        *(engines.case(engine, "server", more=True) for engine in engines.REAL),
    ],
)
@pytest.mark.cluster
def test_a_killed_engine_is_an_error_within_a_minute_and_leaves_no_process(run, model_path, case):
    (engine, victim), seen = case, {}
    run.model = model_path("qwen3", **engines.WIDE)

    def flow(job):
        actor = job.actor()
        for batch in job.steps(job.rollout(actor).sample()):
            batch["advantages"] = group_normalized(batch)
            actor.update(batch, ClippedPolicy())
            if not seen:
                seen.update(processes=engine_processes(), at=time.monotonic())
                next(process for process in seen["processes"] if victim in " ".join(process.cmdline())).kill()

    with pytest.raises(WorkerError, match=rf"(?s)The {engine} engine (has ended|failed).*engine_logs/{engine}_0.log"):
        run.train(
            f"rollout.name={engine}",
            f"rollout.python={engines.python(engine)}",
            *TWO_STEPS,
            "trainer.max_restarts=0",
            dataflow=flow,
        )
    assert time.monotonic() - seen["at"] < 60
    left = psutil.wait_procs(seen["processes"], timeout=5)[1]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)


def test_the_trainers_cache_is_free_before_the_engine_is_told_to_wake(run, platform, monkeypatch):
    calls, call, forward, setup = [], EngineProcessHandle.call, FSDPEngine.forward, platform.engine_setup
    monkeypatch.setattr(platform, "release_memory", lambda: calls.append("free"))
    monkeypatch.setattr(FSDPEngine, "forward", lambda *given: calls.append("compute") or forward(*given))
    monkeypatch.setattr(EngineProcessHandle, "call", lambda self, *given: calls.append(given[0]) or call(self, *given))
    monkeypatch.setattr(platform, "free_memory", lambda: platform.memory() // 4)
    monkeypatch.setattr(platform, "engine_setup", lambda name, needs: calls.append(needs) or setup(name, needs))
    run.train("rollout.name=hf", f"rollout.python={engines.python('hf')}", *TWO_STEPS)
    assert {tuple(calls[at - 2 : at]) for at, name in enumerate(calls) if name == "load_weights"} == {
        ("compute", "free")
    }
    assert [each.free_memory_fraction for each in calls if isinstance(each, EngineRequirements)] == [
        pytest.approx(0.25)
    ]


def test_a_dead_engines_log_is_read_once_for_all_its_requests(tmp_path, monkeypatch):
    (program := tmp_path / "python").write_text("#!/bin/sh\necho 'RuntimeError: the root' && sleep 0.2\n")
    program.chmod(0o755)
    opened, open_file = [], Path.open

    async def requests():
        child = EngineProcessHandle("vllm", str(program), {}, tmp_path, tmp_path / "log")
        await child._client.connect(child.close)
        monkeypatch.setattr(Path, "open", lambda path, *how: opened.append(path) or open_file(path, *how))
        return await asyncio.gather(*(child.call("generate") for _ in range(200)), return_exceptions=True)

    errors = asyncio.run(requests())
    assert all(isinstance(error, EngineLost) and "RuntimeError: the root" in str(error) for error in errors)
    assert opened.count(tmp_path / "log") == 1


@pytest.mark.parametrize("case", [engines.case("sglang", more=True)])
def test_without_seeds_sglang_draws_other_samples_each_time(run, model_path, case):
    run.model, drawn = model_path("qwen3", **engines.WIDE), []
    for _ in range(2):
        run.train(*engines.settings(*case), "rollout.per_request_seed=false", "trainer.resume_mode=disable")
        drawn.append([sample["response_ids"] for sample in run.samples(1)])
    assert drawn[0] != drawn[1]


@pytest.mark.cluster
def test_an_engine_ends_with_a_killed_run(run):
    driver = psutil.Popen(run.command("rollout.name=hf", f"rollout.python={engines.python('hf')}"))
    children = []
    while not children:
        assert driver.poll() is None
        time.sleep(0.05)
        with suppress(psutil.NoSuchProcess):  # Some libraries run a program as they are imported.
            children = [each for each in driver.children() if "process.server" in " ".join(each.cmdline())]
    scratch = children[0].cmdline()[-1]
    driver.kill()
    driver.wait()
    left = psutil.wait_procs(children, timeout=30)[1]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left) and not os.path.exists(scratch)


@pytest.mark.parametrize("case", [engines.case(engine, more=engine == "vllm") for engine in engines.REAL])
def test_an_option_that_the_engine_lacks_is_named(run, model_path, case):
    [engine], run.model = case, model_path("qwen3", **engines.WIDE)
    with pytest.raises(ConfigError, match=rf"(?s)no_such_option.*rollout.engine_kwargs.{engine}"):
        run.train(*engines.settings(engine), f"+rollout.engine_kwargs.{engine}.no_such_option=1")


@pytest.mark.parametrize("case", [engines.case(engine) for engine in engines.REAL])
def test_the_calls_for_a_gpu_fit_the_engine(model_path, case):
    [engine] = case
    environment = get_platform("cpu").engine_setup(engine, EngineRequirements(["0"], 0.5, True, 1, 1, 1, 1)).environment
    command = [engines.python(engine), "-P", ROOT / "tests/support/gpu_calls.py", engine, model_path()]
    check = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert check.returncode == 0, check.stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["rollout.name=vllm"], "has no vllm. Run scripts/install_engine.sh vllm"),
        (["rollout.name=sglang", "rollout.python=/no/python"], "rollout.python=/no/python is not a program"),
        (["rollout.name=sglang", "rollout.python=/bin/false"], "does not run as Python"),
        (["rollout.name=vllm", "rollout.python={fake}", "rollout.tensor_model_parallel_size=3"], "Choose from 1, 2, 4"),
        (["rollout.name=vllm", "rollout.python={fake}", "rollout.tensor_model_parallel_size=2"], "the 1 worker"),
        (["rollout.name=vllm", "rollout.python={fake}", "rollout.temperature=0.005"], "Change rollout.temperature"),
        (["rollout.name=vllm", "rollout.python={fake}", "eval.temperature=3"], "Change eval.temperature"),
        (
            ["rollout.name=sglang", "rollout.python={fake}", "+rollout.engine_kwargs.sglang.quantization=fp8"],
            "use vLLM",
        ),
    ],
)
def test_an_engine_that_cannot_work_is_refused_before_any_model_loads(run, capsys, settings, message, says_installed):
    with pytest.raises(SystemExit) as stopped:
        main(arguments=run.overrides(*(setting.format(fake=says_installed) for setting in settings)))
    output = capsys.readouterr()
    assert stopped.value.code == 2 and message in output.err and "Loading" not in output.out + output.err


@pytest.fixture
def says_installed(tmp_path):
    (tmp_path / "python").write_text("#!/bin/sh\necho sglang vllm\n")
    (tmp_path / "python").chmod(0o755)
    return tmp_path / "python"


def test_auto_takes_an_installed_engine_on_an_accelerator_and_says_which(run, says_installed, caplog):
    from verl_like import load_config
    from verl_like.models.loading import ModelSource
    from verl_like.rollout.selection import build_rollout_spec

    def chosen(platform, *settings):
        config = load_config(run.overrides(*settings))
        with caplog.at_level("INFO"):
            engine = build_rollout_spec(config, ModelSource(run.model), get_platform(platform), (1, 1), 64).engine
        assert f"auto takes {engine}" in caplog.messages[-1]
        return engine

    beside = f"rollout.python={says_installed}"
    assert [chosen("cuda", beside), chosen("cuda"), chosen("cpu", beside)] == ["vllm", "hf", "hf"]


def test_an_engine_that_disagrees_with_the_trainer_stops_the_run(run, monkeypatch):
    weights, first = FSDPEngine.weights, {}

    def one_goes_stale(self, *part):
        for name, tensor in weights(self, *part):
            yield name, first.setdefault(name, tensor.clone()) if "layers.0.mlp.up" in name else tensor

    monkeypatch.setattr(FSDPEngine, "weights", one_goes_stale)
    with pytest.raises(WorkerError, match="replica 0 of the hf engine disagrees with the actor"):
        run.train(*TWO_STEPS)


def test_an_engine_that_keeps_its_memory_is_sent_each_version_once(run, monkeypatch):
    weights, calls = FSDPEngine.weights, []
    monkeypatch.setattr(FSDPEngine, "weights", lambda self, *part: calls.append(1) or weights(self, *part))

    def flow(job):
        actor = job.actor()
        for batch in job.steps(job.rollout(actor).sample()):
            actor.log_probs(batch)

    for frees, expected in (("true", 3), ("false", 1)):
        calls.clear()
        settings = [f"rollout.free_cache_engine={frees}", "trainer.total_training_steps=2", "trainer.save_freq=-1"]
        run.train(*settings, "trainer.final_model=false", dataflow=flow)
        assert len(calls) == expected


def test_a_group_stays_on_the_replica_with_the_least_to_do():
    samples = [SamplingParams(10)] * 4
    assert least_loaded(3, [500, 5, 5, 5, 5], samples) == [[replica] * 4 for replica in (0, 1, 2, 1, 2)]
    assert least_loaded(3, [5], samples) == [[0, 0, 1, 1]]


def test_an_option_that_training_depends_on_cannot_be_changed():
    from verl_like.rollout.process.protocol import LaunchConfig

    launch = LaunchConfig(
        engine="vllm",
        platform="cpu",
        model="model",
        trust_remote_code=False,
        dtype="float32",
        max_num_seqs=1,
        gpu_memory_utilization=0.5,
        max_model_len=8,
        weight_sockets=[],
        engine_kwargs={"dtype": "half", "seed": 1},
    )
    assert launch.merge_arguments({"model": "model"}, {"seed": 0}) == {"model": "model", "dtype": "half", "seed": 1}
    with pytest.raises(UserError, match=r"rollout\.engine_kwargs\.vllm\.dtype must stay float32"):
        launch.merge_arguments({"dtype": "float32"}, {})
