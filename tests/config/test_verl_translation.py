"""verl's keys whose meaning depends on other keys give the config that their native spelling gives."""

import re

import pytest

from tests.support.matrices import more
from verl_like import ConfigError, load_config
from verl_like.config.files.saved import as_yaml

ACTOR = "actor_rollout_ref.actor."
ROLLOUT = "actor_rollout_ref.rollout."
LOSS = "distillation.distillation_loss."
DISTILL = "distillation.enabled=True distillation.teacher_models.teacher_model.model_path=big"
NATIVE_DISTILL = "algorithm.dataflow=distill algorithm.adv_estimator=grpo teacher.path=big"
GRPO = "algorithm.adv_estimator=grpo rollout.n=4"
POLICY_GRADIENT = f"{LOSS}loss_mode=k1 {LOSS}use_policy_gradient=True"


@pytest.mark.parametrize(
    ("verl", "native"),
    [
        ("model_engine=megatron", "actor.strategy=megatron"),
        ("actor.strategy=fsdp2 model_engine=dp", "actor.strategy=fsdp2"),
        (
            f"model_engine=veomni {ACTOR}veomni.fsdp_size=16 {ACTOR}veomni.ulysses_parallel_size=2 "
            f"{ACTOR}veomni.expert_parallel_size=8 actor_rollout_ref.ref.veomni.param_offload=True",
            "actor.fsdp_size=16 actor.context_parallel_size=2 actor.expert_parallel_size=8 ref.param_offload=true",
        ),
        (
            f"model_engine=torchtitan {ACTOR}strategy=torchtitan {ACTOR}torchtitan.data_parallel_shard_size=2 "
            f"{ACTOR}torchtitan.tensor_parallel_size=2 {ACTOR}torchtitan.context_parallel_size=3 "
            f"{ACTOR}optim.decay_type=linear {ACTOR}optim.min_lr_factor=1.0",
            "actor.fsdp_size=12 actor.context_parallel_size=3 actor.context_parallel_mode=ring "
            "actor.optim.min_lr_ratio=1",
        ),
        more(
            f"{ACTOR}torchtitan.data_parallel_replicate_size=4 trainer.n_gpus_per_node=8 trainer.nnodes=2",
            "actor.fsdp_size=4 trainer.n_gpus_per_node=8 trainer.nnodes=2",
        ),
        (
            f"actor@actor_rollout_ref.actor=mlite_actor hydra.searchpath=[pkg://mlite] {ACTOR}engine.pp=8 "
            f"{ACTOR}engine.ep=4 {ACTOR}engine.cp=2",
            "actor.strategy=megatron actor.megatron.pipeline_model_parallel_size=8 actor.expert_parallel_size=4 "
            "actor.context_parallel_size=2",
        ),
        (
            "algorithm=sft engine=megatron optim=megatron engine.tensor_model_parallel_size=2 optim.lr=4e-5 "
            "optim.min_lr=1e-5 optim.lr_decay_style=cosine",
            "algorithm=sft actor.strategy=megatron actor.megatron.tensor_model_parallel_size=2 actor.optim.lr=4e-5 "
            "actor.optim.min_lr_ratio=0.25 actor.optim.lr_scheduler_type=cosine",
        ),
        more(f"{ACTOR}optim.min_lr=1e-7 {ACTOR}optim.lr_decay_steps=100", ""),
        (f"{ROLLOUT}nnodes=0 {ROLLOUT}n_gpus_per_node=8 actor_rollout_ref.hybrid_engine=False", ""),
        (
            f"trainer.v1.trainer_mode=separate_async trainer.v1.separate_async.num_warmup_batches=1.5 "
            f"{ROLLOUT}nnodes=1 trainer.n_gpus_per_node=4",
            "rollout.max_staleness=2 rollout.n_gpus_per_node=4 trainer.n_gpus_per_node=4",
        ),
        more("trainer.v1.trainer_mode=colocate_async", "rollout.max_staleness=1"),
        more("trainer.v1.trainer_mode=colocate_async trainer.v1.sampler.max_off_policy_threshold=0", ""),
        (f"{ROLLOUT}seed=3 actor_rollout_ref.nccl_timeout=600", "trainer.seed=3"),
        more(f"data.seed=5 {ROLLOUT}seed=3 nccl_timeout=7200", "trainer.seed=5 trainer.worker_timeout=7200"),
        ("model.lora.rank=8", "model.lora_rank=8 model.lora_alpha=32 model.lora_init=xavier"),
        ("model.mtp.enable=True model.mtp.enable_rollout=True +model.override_config={attn_implementation:sdpa}", ""),
        more(f"{GRPO} critic.enable=False model.path=mine model.tokenizer_path=mine", f"{GRPO} model.path=mine"),
        (
            f"{ACTOR}ppo_micro_batch_size=4 {ACTOR}ppo_mini_batch_size=${{{ACTOR}ppo_micro_batch_size}}",
            "actor.ppo_mini_batch_size=4",
        ),
        (f"{DISTILL} {LOSS}loss_mode=forward_kl_topk distillation.enabled=False", ""),
        (
            f"{DISTILL} {GRPO} {LOSS}distillation_loss_coef=0.5",
            f"{NATIVE_DISTILL} rollout.n=4 algorithm.distill.kl_type=k3 algorithm.distill.use_policy_gradient=false "
            "algorithm.distill.reward_coef=1 algorithm.distill.teacher_coef=0.5",
        ),
        (
            f"{DISTILL} {POLICY_GRADIENT} {LOSS}use_task_rewards=False {LOSS}distillation_loss_coef=0.5 "
            f"{LOSS}loss_max_clamp=10.0 {LOSS}log_prob_min_clamp=-10.0 {LOSS}topk=64 {LOSS}clip_ratio_high=0.3 "
            f"{ACTOR}use_kl_loss=True {ACTOR}clip_ratio_low=0.1 +distillation.teacher_models.gsm8k.model_path=big",
            f"{NATIVE_DISTILL} algorithm.distill.max_divergence=10 actor.clip_ratio_high=0.3",
        ),
        (
            f"{DISTILL} {LOSS}loss_mode=forward_kl_topk {LOSS}topk=null {LOSS}use_task_rewards=False",
            f"{NATIVE_DISTILL} algorithm.distill.over=vocabulary algorithm.distill.beta=0",
        ),
        (
            f"{DISTILL} {LOSS}loss_mode=forward_kl_topk {LOSS}log_prob_min_clamp=-10.0 {LOSS}use_task_rewards=False",
            f"{NATIVE_DISTILL} algorithm.distill.over=vocabulary algorithm.distill.beta=0 algorithm.distill.top_k=32 "
            "algorithm.distill.min_log_prob=-10",
        ),
    ],
)
def test_verls_spelling_means_the_native_one(verl, native):
    assert load_config(verl.split()) == load_config(native.split())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model_engine=veomny", "Did you mean veomni?"),
        ("trainer.v1.trainer_mode=async", "is not one of sync, colocate_async"),
        ("critic.enable=False", "critic.enable=false leaves algorithm.adv_estimator=gae no values"),
        ("model.path=one model.tokenizer_path=other", "model.tokenizer_path=other differs from model.path"),
        ("model.mtp.enable_rollout=True model.mtp.enable_train=True", "missing: Multi-token prediction"),
        (f"{ACTOR}checkpoint.load_contents=[model]", "missing: Loading part of a checkpoint"),
        (f"{ACTOR}optim.optimizer=SGD", "is not one of adamw, muon"),
        (f"model_engine=megatron {ACTOR}optim.optimizer=muon", "optimizer=muon runs on FSDP only"),
        (f"model_engine=megatron {ACTOR}megatron.dtype=float16", "float16 runs on FSDP only"),
        ("distillation.enabled=maybe", "must be true or false"),
        ("distillation.enabled=True", "needs distillation.teacher_models.teacher_model.model_path"),
        (
            f"{DISTILL} +distillation.teacher_models.a.model_path=one +distillation.teacher_models.b.model_path=two",
            "name several teachers",
        ),
        (f"{DISTILL} {LOSS}loss_mode=forward_kl_topk {LOSS}use_policy_gradient=True", "is no advantage"),
        (f"{DISTILL} {LOSS}loss_mode=k4", "loss_mode=k4 is not one of"),
        (f"{DISTILL} {GRPO} {LOSS}loss_mode=k1", "does not depend on the teacher"),
        (f"{DISTILL} {ROLLOUT}temperature=0.7", "verl's teacher would stay at temperature 1"),
        (f"{DISTILL} {GRPO} {POLICY_GRADIENT} {ACTOR}clip_ratio=0.3", "differs from actor.clip_ratio_low=0.3"),
        (f"{DISTILL} {GRPO} {POLICY_GRADIENT} {ACTOR}policy_loss.loss_mode=gspo", "with the policy loss gspo"),
    ],
)
def test_what_cannot_be_translated_is_refused_by_name(overrides, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load_config(overrides.split())


def test_an_engine_whose_schedule_decays_in_verl_says_that_it_does_not_here(caplog):
    load_config(["model_engine=veomni", "actor.optim.lr_scheduler_type=cosine"])
    assert not caplog.messages
    load_config(["model_engine=veomni"])
    assert "verl's would have a cosine decay" in caplog.text


def test_the_command_line_overrides_what_a_file_translates_to(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "defaults:\n  - ppo_trainer\n  - override model_engine: megatron\n  - _self_\n"
        "actor_rollout_ref: {rollout: {nnodes: 0}}\n"
        "distillation:\n  enabled: true\n  distillation_loss: {use_task_rewards: false}\n"
        "  teacher_models: {teacher_model: {model_path: big}}\n"
    )
    config = load_config(["teacher.path=bigger", "rollout.n_gpus_per_node=2"], str(tmp_path / "mine.yaml"))
    assert (config.actor.strategy, config.teacher.path, config.rollout.n_gpus_per_node) == ("megatron", "bigger", 2)
    assert load_config(["model_engine=dp"], "ppo_megatron_trainer").critic.strategy == "fsdp"


def test_a_saved_config_keeps_what_verls_keys_were_translated_to(tmp_path):
    config = load_config(f"{DISTILL} {GRPO} model.lora.rank=8 trainer.v1.trainer_mode=colocate_async".split())
    (tmp_path / "config.yaml").write_text(as_yaml(config))
    assert load_config([], str(tmp_path / "config.yaml")) == config
