"""Several trained policies in one run: their gradients, engines and placement."""

import signal
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.support import adapters, engines, oracle, two_policies
from tests.support.lost_workers import kill_before_sync
from tests.support.matrices import more
from tests.support.runs import KEEP_GRADIENT
from tests.support.servers import ServerProcess, json_server
from tests.support.two_policies import KL_COEF, self_play
from verl_like import UserError
from verl_like.fleet import Fleet, ReplicaFleet
from verl_like.fleet.sharing import split_device_memory

ROLES = ("actor", "proposer")
TWO_STEPS = ["trainer.total_training_steps=2", "trainer.save_freq=1", "data.train_batch_size=2", "rollout.n=3"]
LORA = "model.lora_rank=4"
RAY = ["trainer.launcher=ray", "trainer.n_gpus_per_node=1"]
SMALLER = {"num_hidden_layers": 1}


def train_and_watch(run, *settings):
    """Train both policies, and return each one's batches."""
    batches = defaultdict(list)
    run.train(
        *TWO_STEPS, *settings, dataflow=partial(self_play, on_batch=lambda role, batch: batches[role].append(batch))
    )
    return batches


def log_probs(model, batch):
    responses = batch["response_ids"].split(batch.lengths.tolist())
    pairs = zip(batch["prompt_ids"], responses, strict=True)
    return torch.cat([oracle.log_probs(model, list(prompt), response.tolist()) for prompt, response in pairs])


def assert_sampled_by_own_weights(run, batches, bases, tolerance=1e-3):
    """Every token's log-prob is that of its own policy, at the version that it claims."""
    for role in ROLES:
        last = batches[role][-1]
        assert last["version"].max() > 0
        for batch in batches[role]:
            for version in batch["version"][batch.mask].unique().tolist():
                model = oracle.load(run.role(version, role) / "huggingface" if version else bases[role])
                tokens = batch.mask & (batch["version"] == version)
                assert (log_probs(model, batch) - batch["rollout_log_probs"])[tokens].abs().max() < tolerance
        alike = [other for other in ROLES if other != role and bases[other] == bases[role]]
        for wrong in (bases[role], *(run.role(int(last["version"].max()), other) / "huggingface" for other in alike)):
            assert (log_probs(oracle.load(wrong), last) - last["rollout_log_probs"]).abs().max() > 3 * tolerance


def assert_gradient_is_plain_transformers(run, role, batch, base):
    """The second step's, at which a LoRA adapter's A has one too, and the policy has left its reference."""
    if (adapter := run.role(1, role) / "lora_adapter").exists():
        model = adapters.load_adapted(base, adapter)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("lora_" in name)
    else:
        model = oracle.load(run.role(1, role) / "huggingface")
    own, initial = log_probs(model, batch), log_probs(oracle.load(base), batch).detach()
    terms = -batch["advantages"] * own + KL_COEF * (own - initial) ** 2 / 2
    gradient = oracle.gradient(model, terms[batch.mask].mean())
    expected = {name.removeprefix("base_model.model."): value for name, value in gradient.items()}
    oracle.assert_same_gradient(oracle.saved_gradient(run.role(2, role), expected), expected)


@pytest.fixture
def syncs(monkeypatch):
    """The fleet of each weight sync."""
    fleets, send = [], Fleet.send_weights
    monkeypatch.setattr(Fleet, "send_weights", lambda self, *given: fleets.append(self) or send(self, *given))
    return fleets


@pytest.mark.parametrize(
    ("settings", "proposer", "with_lora", "num_fleets"),
    [
        ([LORA], None, ROLES, 1),
        more([], {"family": "qwen3", **SMALLER}, (), 2),
        more([], None, (), 1),
        more([], {"seed": 1}, (), 1),
        more([LORA], {"seed": 1}, ROLES, 2),
        more(["+roles.proposer.model.lora_rank=2"], None, ["proposer"], 2),
        more([LORA, "+roles.proposer.model.lora_rank=0"], None, ["actor"], 2),
    ],
)
def test_each_policys_gradient_is_that_of_plain_transformers(
    run, model_path, syncs, settings, proposer, with_lora, num_fleets
):
    bases = {"actor": run.model, "proposer": model_path(**proposer) if proposer else run.model}
    path = [f"+roles.proposer.model.path={bases['proposer']}"] if proposer else []
    batches = train_and_watch(run, *KEEP_GRADIENT, *settings, *path, "+roles.proposer.optim.lr=0.02")
    for role, final in zip(ROLES, ("final_model", "final_proposer"), strict=True):
        assert_gradient_is_plain_transformers(run, role, batches[role][1], bases[role])
        assert (run.directory / final / "lora_adapter").exists() == (role in with_lora)
        ended, saved = oracle.load(run.directory / final), oracle.load(run.role(2, role) / "huggingface")
        torch.testing.assert_close(ended.state_dict(), saved.state_dict(), atol=0, rtol=0)
    assert_sampled_by_own_weights(run, batches, bases)
    assert (run.metrics[2]["actor/lr"], run.metrics[2]["proposer/lr"]) == (0.01, 0.02)
    assert len(syncs) == 4 and len(set(syncs)) == num_fleets  # One for each policy and step.


def test_two_lora_policies_have_adapters_of_their_own_on_one_base(run):
    def flow(job):
        models = job.actor(), job.model("proposer", train=job.config.actor)
        engines = [model.workers.pool._ranks._rank._workers[model.name].engine for model in models]
        for name, first in engines[0]._model.named_parameters():
            second = engines[1]._model.get_parameter(name)
            assert (first.data_ptr() == second.data_ptr()) == ("lora_" not in name)
            assert torch.equal(first, second) == ("lora_A" not in name)

    run.train(LORA, dataflow=flow)


@pytest.mark.parametrize("own_weights", [more(False), more(True)])
def test_a_policys_reference_has_the_adapter_that_it_started_from(run, tmp_path, own_weights):
    adapter = adapters.save_adapter(run.model, tmp_path / "adapter")

    def flow(job):
        proposer = job.model("proposer", train=job.config.actor)
        reference = job.reference(own_weights, of=proposer)
        for batch in job.steps(job.rollout(reference).sample()):  # A frozen role generates too.
            expected = log_probs(adapters.load_adapted(run.model, adapter), batch)
            for computed in (reference.log_probs(batch), proposer.log_probs(batch), batch["rollout_log_probs"]):
                assert (computed - expected)[batch.mask].abs().max() < 1e-4

    run.train(f"+roles.proposer.model.lora_adapter_path={adapter}", "trainer.save_freq=-1", dataflow=flow)


@pytest.mark.exhaustive
def test_engines_that_stay_awake_split_the_memory_and_get_each_version_once(run, model_path, syncs, monkeypatch):
    starts, start = Counter(), ReplicaFleet.start
    monkeypatch.setattr(
        ReplicaFleet, "start", lambda self: starts.update([self] * (not self._is_started)) or start(self)
    )

    def flow(job):
        first = job.rollout(job.actor())
        before = first.generate(["cat"], temperature=0)["output"]
        others = [job.rollout(job.model(name, model_path(**SMALLER))) for name in ("second", "third")]
        for _ in job.steps():
            assert first.generate(["cat"], temperature=0)["output"] == before
            assert len({other.generate(["cat"], temperature=0)["output"][0] for other in others}) == 1

    run.train(
        "trainer.total_training_steps=2", "trainer.save_freq=-1", "rollout.free_cache_engine=false", dataflow=flow
    )
    fractions = [fleet.spec.gpu_memory_utilization for fleet in starts]
    assert sum(fractions) == pytest.approx(0.5) and fractions[0] > fractions[1] == fractions[2]
    # Only the first had started before the others came.
    assert list(starts.values()) == list(Counter(syncs).values()) == [2, 1, 1]


def test_each_engine_gets_room_for_its_weights_and_an_equal_cache():
    assert split_device_memory(0.8, 80, [40, 4]) == pytest.approx([50 / 80, 14 / 80])
    assert split_device_memory(0.5, 80, [60, 20]) == pytest.approx([0.375, 0.125])


@pytest.mark.parametrize(
    "settings",
    [
        more(["rollout.max_staleness=1"]),
        more(["rollout.max_staleness=1", "rollout.free_cache_engine=false", LORA]),
    ],
)
def test_two_policies_in_flight_keep_their_own_weights_and_the_bound(run, settings):
    batches = train_and_watch(run, *settings, "trainer.total_training_steps=3")
    assert_sampled_by_own_weights(run, batches, dict.fromkeys(ROLES, run.model))
    assert max(line["proposer/training/staleness/max"] for line in run.metrics.values()) <= 1


@pytest.mark.cluster
@pytest.mark.parametrize(
    "settings",
    [
        ["rollout.n_gpus_per_node=1", "+roles.proposer.n_gpus_per_node=1", "rollout.weight_transport=files"],
        more(["+roles.proposer.n_gpus_per_node=1"]),
        more(["+roles.proposer.n_gpus_per_node=2", LORA]),
        more(["trainer.n_gpus_per_node=2", LORA]),
        more(["rollout.n_gpus_per_node=1", "rollout.max_staleness=1", "trainer.total_training_steps=3"]),
    ],
    ids=lambda settings: " ".join(settings),
)
def test_policies_apart(run, monkeypatch, settings):
    loses_a_worker = "rollout.n_gpus_per_node=1" in settings  # The one that has both policies' engines.
    kill_before_sync(monkeypatch, lambda number: loses_a_worker and number == 3)
    batches = train_and_watch(run, *KEEP_GRADIENT, *RAY, *settings)
    assert (run.metrics[2]["recovery/rollout_restarts"], run.metrics[2]["recovery/restarts"]) == (loses_a_worker, 0)
    assert_sampled_by_own_weights(run, batches, dict.fromkeys(ROLES, run.model))
    if "rollout.max_staleness=1" not in settings:  # That adds importance weights.
        for role in ROLES:
            assert_gradient_is_plain_transformers(run, role, batches[role][1], run.model)
    has_own_pool = any("roles.proposer.n_gpus" in setting for setting in settings)
    assert (run.directory / "logs/roles.proposer_0.log").exists() == has_own_pool
    assert not (run.directory / "weights_in_transit").exists()


@pytest.mark.cluster
@pytest.mark.parametrize(
    "settings",
    [
        more(["actor.strategy=megatron"]),
        more([LORA, "+roles.proposer.strategy=megatron", "+roles.proposer.model.lora_rank=0"]),
        more(
            [
                *(*RAY, "+roles.proposer.strategy=megatron", "+roles.proposer.n_gpus_per_node=2"),
                "+roles.proposer.megatron.tensor_model_parallel_size=2",
            ]
        ),
    ],
)
def test_policies_on_megatron(run, settings):
    batches = train_and_watch(run, *settings)
    assert_sampled_by_own_weights(run, batches, dict.fromkeys(ROLES, run.model))
    model, batch = oracle.load(run.model), batches["proposer"][0]
    gradient = oracle.gradient(model, (-batch["advantages"] * log_probs(model, batch))[batch.mask].mean())
    assert run.metrics[1]["proposer/grad_norm"] == pytest.approx(oracle.norm(gradient), rel=1e-3)
    oracle.load(run.directory / "final_proposer")


@pytest.mark.parametrize(
    "case",
    [
        *(
            engines.case(engine, layout, more=True)
            for engine in engines.REAL
            for layout in ("shared", "lora", "sizes", "apart")
        ),
    ],
)
def test_two_policies_on_an_engine(run, model_path, case):
    (engine, layout), run.model = case, model_path("qwen3", **engines.WIDE)
    other = model_path("llama", **engines.WIDE, **SMALLER) if layout == "sizes" else run.model
    settings = {
        "lora": [LORA],
        "sizes": [f"+roles.proposer.model.path={other}"],
        "apart": [*RAY, "rollout.n_gpus_per_node=1"],
    }
    batches = train_and_watch(run, *engines.settings(engine), *settings.get(layout, []), "rollout.max_num_seqs=16")
    assert_sampled_by_own_weights(run, batches, {"actor": run.model, "proposer": other})
    assert (run.directory / f"engine_logs/proposer/{engine}_0.log").exists() == (layout in ("sizes", "apart"))


@pytest.mark.cluster
@pytest.mark.parametrize("staleness", [more(0), more(1)])
def test_two_policies_take_turns_on_a_remote_server(run, tmp_path, staleness):
    with ServerProcess(run.model, tmp_path / "server.log") as server:
        settings = [f"rollout.max_staleness={staleness}", "trainer.total_training_steps=3"]
        batches = train_and_watch(run, f"rollout.remote.urls=[{server.url}]", *settings)
    assert_sampled_by_own_weights(run, batches, dict.fromkeys(ROLES, run.model))


@pytest.mark.cluster
@pytest.mark.parametrize("settings", [["+roles.proposer.model.lora_rank=2"], more([]), more([LORA])])
def test_a_killed_run_of_two_policies_resumes_to_the_same_bits(run, tmp_path, settings):
    settings = [
        *TWO_STEPS,
        "trainer.total_training_steps=4",
        f"algorithm.dataflow={two_policies.__file__}:self_play",
        *settings,
    ]
    killed = run.process(*settings, "+algorithm.dataflow_kwargs.kill_at=4")
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert run.role(2, "proposer").exists() and not (run.directory / "final_proposer").exists()
    resumed = run.train(*settings)
    whole = type(run)(tmp_path / "whole", run.model, run.device).train(*settings)
    for role in ROLES:
        states = (oracle.stored_tensors(each.role(4, role)) for each in (resumed, whole))
        torch.testing.assert_close(*states, atol=0, rtol=0)
    for file in ("final_model/model.safetensors", "final_proposer/model.safetensors", "samples/4.jsonl"):
        assert Path(resumed.directory, file).read_bytes() == Path(whole.directory, file).read_bytes()


def test_what_cannot_work_is_refused_by_name(run, model_path):
    def flow(job):
        actor, small = job.actor(), job.model("small", model_path(**SMALLER))
        with pytest.raises(UserError, match="The critic has a value head, so it cannot generate"):
            job.rollout(job.critic())
        with pytest.raises(UserError, match=r"one architecture and head, .* has no model\.layers\.1"):
            actor.copy_from(small)
        with pytest.raises(UserError, match=r"the short's path=.* has 8 positions"):
            job.model("short", model_path("gpt2", max_position_embeddings=8))
        job.rollout(actor)
        with pytest.raises(UserError, match=r"rollout\.remote hold one architecture, and the small's differs"):
            job.rollout(small)

    with json_server(lambda _: (500, {}, {})) as server:
        run.train(f"rollout.remote.urls=[{server.url}]", dataflow=flow)


@pytest.mark.cluster
@pytest.mark.exhaustive
def test_a_copy_between_pools_is_refused(run):
    with pytest.raises(UserError, match=r"The opponent can take weights from the actor only if they share a pool"):
        run.train(
            *RAY, "+roles.opponent.n_gpus_per_node=1", dataflow=lambda job: job.model("opponent").copy_from(job.actor())
        )
