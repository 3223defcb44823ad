"""On-policy distillation against its formulas on full logits, and against TRL's divergence."""

import pytest
import torch

from tests.support import formulas, oracle, tiny
from tests.support.matrices import only
from tests.support.runs import KEEP_GRADIENT, WORDS, write_lines
from tests.support.servers import json_server
from verl_like import UserError
from verl_like.roles import Model

pytestmark = pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")


def train_distillation(run, algorithm, *more):
    """Train on rows that no reward function could score."""
    rows = [{"prompt": word, "solution": word[::-1]} for word in WORDS[:4]]
    file = write_lines(run.directory.with_name("rows.jsonl"), rows)
    files = [f"data.train_files={file}", f"data.val_files={file}", "reward.custom_reward_function.path=null"]
    return run.train(f"algorithm={algorithm}", *files, "rollout.n=2", "trainer.test_freq=1", *KEEP_GRADIENT, *more)


def assert_has_trls_divergence(run, step, student, teacher, beta, temperature=1.0):
    trainer = pytest.importorskip("trl.experimental.gkd").GKDTrainer
    student, teacher, samples = oracle.load(student), oracle.load(teacher), run.samples(step)
    student_outputs = torch.cat([oracle.logits(student, each["prompt_ids"], each["response_ids"]) for each in samples])
    teacher_outputs = torch.cat(
        [
            oracle.logits(teacher, each.get("teacher_prompt_ids", each["prompt_ids"]), each["response_ids"])
            for each in samples
        ]
    )
    vocab_size = min(student_outputs.shape[1], teacher_outputs.shape[1])
    loss = trainer.generalized_jsd_loss(
        student_outputs[:, :vocab_size], teacher_outputs.detach()[:, :vocab_size], beta=beta, temperature=temperature
    )
    assert run.metrics[step]["train/divergence"] == pytest.approx(loss.item(), abs=1e-4)
    return oracle.gradient(student, loss)


@pytest.mark.contract
@pytest.mark.parametrize(("student", "beta"), [("gemma2", 0.0), ("gemma2", 0.3), ("llama", 1.0), ("minimax", 0.5)])
def test_the_divergence_is_trls_under_soft_capping_in_any_split(run, model_path, monkeypatch, platform, student, beta):
    monkeypatch.setattr("verl_like.models.lm_head.divergence._MIN_CHUNK_TOKENS", 3)
    monkeypatch.setattr(type(platform), "lm_head_chunk_numel", 1)
    run.model, teacher = model_path(student), model_path("gemma2", seed=1, hidden_size=48, vocab_size=40)
    overrides = [f"teacher.path={teacher}", "algorithm.distill.over=vocabulary", f"algorithm.distill.beta={beta}"]
    train_distillation(run, "distill", *overrides, "rollout.temperature=0.8", "actor.ppo_max_token_len_per_gpu=24")
    gradient = assert_has_trls_divergence(run, 1, run.model, teacher, beta, 0.8)
    oracle.assert_same_gradient(oracle.saved_gradient(run.role(1), gradient), gradient)
    assert run.metrics[1]["validation/divergence"] > 0 and not any("val-core" in name for name in run.metrics[1])


@pytest.mark.cluster
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "layout",
    [
        ["actor.strategy=megatron", "actor.megatron.tensor_model_parallel_size=2"],
        ["actor.context_parallel_size=2"],
    ],
)
def test_the_divergence_with_a_vocab_parallel_head_or_with_context_parallelism(run, model_path, layout):
    run.model, teacher = model_path("qwen2"), model_path("llama3", seed=1)
    overrides = [f"teacher.path={teacher}", "algorithm.distill.over=vocabulary", "algorithm.distill.beta=0.3"]
    train_distillation(run, "distill", *overrides, *layout, "trainer.launcher=ray", "trainer.n_gpus_per_node=2")
    gradient = assert_has_trls_divergence(run, 1, run.model, teacher, 0.3)
    assert run.metrics[1]["actor/grad_norm"] == pytest.approx(oracle.norm(gradient), rel=1e-3)


@pytest.mark.parametrize("more", [[], ["model.lora_rank=4"], ["algorithm.distill.refresh_freq=2"]])
def test_in_self_distillation_only_the_teacher_sees_the_demonstration(run, more):
    wording = "algorithm.distill.demonstration_template='{question} like {demonstration}'"
    train_distillation(run, "opsd", wording, "trainer.total_training_steps=2", "trainer.save_freq=1", *more)
    for sample in run.samples(2):
        shown = tiny.tokenizer().decode(sample["teacher_prompt_ids"], skip_special_tokens=True)
        assert sample["input"] in WORDS and shown == f"{sample['input']} like {sample['input'][::-1]}"
    student = run.role(1) / "huggingface"
    assert_has_trls_divergence(run, 2, student, student if "refresh" in str(more) else run.model, 0.5)


def test_sampled_tokens_are_pushed_towards_the_teacher_beside_the_reward(run, model_path):
    teacher = model_path("llama", seed=1)
    overrides = ["algorithm.distill.teacher_coef=0.3", "algorithm.distill.reward_coef=2", "rollout.n=4"]
    run.train("algorithm=distill", f"teacher.path={teacher}", "rollout.temperature=0.8", *overrides)
    samples = run.samples(1)
    student_outputs, teacher_outputs = (formulas.log_probs(oracle.load(path), samples) for path in (run.model, teacher))
    for sample, mine, theirs in zip(samples, student_outputs, teacher_outputs, strict=True):
        group = torch.tensor([other["score"] for other in samples if other["group"] == sample["group"]])
        expected = 0.3 * (theirs - mine) + 2 * (sample["score"] - group.mean()) / (group.std() + 1e-6)
        assert sample["advantages"] == pytest.approx(expected.tolist(), abs=1e-3)


def verls_distillation(teacher, **loss):
    return [
        "distillation.enabled=True",
        f"distillation.teacher_models.teacher_model.model_path={teacher}",
        *(f"distillation.distillation_loss.{name}={value}" for name, value in loss.items()),
    ]


def test_verls_policy_gradient_on_a_clamped_kl(run, model_path):
    teacher = model_path("llama", seed=1)
    loss = {"loss_mode": "k1", "use_policy_gradient": True, "use_task_rewards": False, "loss_max_clamp": 0.3}
    run.train(*verls_distillation(teacher, **loss))
    samples = run.samples(1)
    mine, theirs = (torch.cat(formulas.log_probs(oracle.load(path), samples)) for path in (run.model, teacher))
    assert (theirs - mine).min() < -0.3 and (theirs - mine).max() > 0.3
    advantages = [advantage for sample in samples for advantage in sample["advantages"]]
    assert advantages == pytest.approx((theirs - mine).clamp(-0.3, 0.3).tolist(), abs=1e-3)


@pytest.mark.parametrize("mode", only(["k3"], ["k3", "forward_kl_topk"]))
def test_verls_backpropagated_divergence_beside_the_reward(run, model_path, mode):
    teacher, limit = model_path("llama", seed=1), 1.0
    loss = {"loss_mode": mode, "topk": "null", "distillation_loss_coef": 0.7, "loss_max_clamp": limit}
    run.train(*verls_distillation(teacher, **loss), *KEEP_GRADIENT)
    samples, student = run.samples(1), oracle.load(run.model)
    mine, theirs = (
        torch.cat([oracle.logits(model, each["prompt_ids"], each["response_ids"]) for each in samples]).log_softmax(1)
        for model in (student, oracle.load(teacher))
    )
    tokens = torch.tensor([token for sample in samples for token in sample["response_ids"]])[:, None]
    log_probs, log_ratio = mine.gather(1, tokens)[:, 0], (theirs.detach() - mine).gather(1, tokens)[:, 0]
    forward_kl = (theirs.exp().detach() * (theirs.detach() - mine)).sum(1)
    divergence = log_ratio.exp() - log_ratio - 1 if mode == "k3" else forward_kl
    advantages = torch.tensor([advantage for sample in samples for advantage in sample["advantages"]])
    assert divergence.min() < limit < divergence.max() and advantages.any()
    gradient = oracle.gradient(student, (0.7 * divergence.clamp(max=limit) - advantages * log_probs).mean())
    oracle.assert_same_gradient(oracle.saved_gradient(run.role(1), gradient), gradient)


VOCAB_PARALLEL = ["actor.strategy=megatron", "actor.megatron.tensor_model_parallel_size=2"]
VOCAB_PARALLEL += ["trainer.launcher=ray", "trainer.n_gpus_per_node=2"]


@pytest.mark.parametrize(
    "layout", [[], pytest.param(VOCAB_PARALLEL, marks=[pytest.mark.cluster, pytest.mark.exhaustive], id="megatron")]
)
def test_verls_forward_kl_over_the_teachers_top_k(run, model_path, layout):
    run.model, teacher, floor = model_path("llama3"), model_path("llama3", seed=1), -6.0
    loss = {"loss_mode": "forward_kl_topk", "topk": 5, "log_prob_min_clamp": floor, "use_task_rewards": False}
    run.train(*verls_distillation(teacher, **loss), *KEEP_GRADIENT, *layout)
    samples, student = run.samples(1), oracle.load(run.model)
    mine, theirs = (
        torch.cat([oracle.logits(model, each["prompt_ids"], each["response_ids"]) for each in samples]).log_softmax(1)
        for model in (student, oracle.load(teacher))
    )
    theirs, likeliest = theirs.detach().topk(5)
    mine = mine.gather(1, likeliest)
    assert mine.min() < floor < mine.max()
    mine, theirs = mine.clamp_min(floor), theirs.clamp_min(floor)
    divergence = (theirs.exp() * (theirs - mine)).sum(1).clamp_min(0).mean()
    assert run.metrics[1]["train/divergence"] == pytest.approx(divergence.item(), abs=1e-4)
    gradient = oracle.gradient(student, divergence)
    assert run.metrics[1]["actor/grad_norm"] == pytest.approx(oracle.norm(gradient), rel=1e-3)
    if not layout:
        oracle.assert_same_gradient(oracle.saved_gradient(run.role(1), gradient), gradient)


def build_echo_handler(path, shift=0):
    """Return a completions handler that echoes the prompt with its log-probs. `shift` fakes another vocabulary."""
    model = oracle.load(path)

    def answer(request):
        ids = request.body["prompt"]
        values = [None, *oracle.log_probs(model, ids[:1], ids[1:]).tolist(), -1.0]
        text = tiny.tokenizer().decode([token + shift for token in ids])
        return 200, {}, {"choices": [{"text": text, "logprobs": {"token_logprobs": values}}]}

    return answer


def remote_teacher(server):
    return [f"teacher.endpoint.url={server.url}/v1", "teacher.endpoint.model=m", "teacher.endpoint.max_retries=1"]


def test_a_remote_teacher_gives_the_same_log_probs(run, model_path):
    with json_server(build_echo_handler(teacher := model_path("llama", seed=1))) as server:
        train_distillation(run, "distill", *remote_teacher(server))
    for sample, expected in zip(
        samples := run.samples(1), formulas.log_probs(oracle.load(teacher), samples), strict=True
    ):
        assert sample["teacher_log_probs"] == pytest.approx(expected.tolist(), abs=1e-5)
    assert {request.path for request in server.requests} == {"/v1/completions"}
    assert run.metrics[1]["actor/grad_norm"] > 0


def test_an_unusable_teacher_is_refused_before_any_model_loads(run, model_path, monkeypatch):
    monkeypatch.setattr(Model, "start", lambda *_, **__: pytest.fail("a model was loaded"))
    for algorithm in ("distill", "opsd"):
        with pytest.raises(UserError, match=r"teacher.path=.* another vocabulary"):
            train_distillation(run, algorithm, f"teacher.path={model_path('llama', words=('more',))}")
    for answer, message in (
        (build_echo_handler(run.model, shift=-1), "another vocabulary"),
        (lambda _: (200, {}, {"choices": [{"text": "a"}]}), "must support echo"),
        (lambda _: (404, {}, "no such model"), "did not answer.*404"),
    ):
        with json_server(answer) as server, pytest.raises(UserError, match=message):
            train_distillation(run, "distill", *remote_teacher(server))
    for more, message in (
        ([], "needs teacher.path"),
        ([*remote_teacher(server), "rollout.temperature=0.5"], "temperature 1"),
    ):
        with pytest.raises(UserError, match=message):
            train_distillation(run, "distill", *more)
