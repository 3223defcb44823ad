"""verl's keys and values that have another name here, and its keys that repeat another."""

from typing import Any

from verl_like.config.verl_keys.patterns import ROLES, expand, iter_sections

PREFIX = "actor_rollout_ref."
PREFIXED = ("model.", "actor.", "ref.", "rollout.", "hybrid_engine", "nccl_timeout")  # What verl keeps under PREFIX.

# From verl's name of a key or a whole section, without PREFIX, to the native name.
RENAMED = {
    "actor.dpo_beta": "algorithm.dpo_beta",
    "actor.{fsdp_config,megatron,torchtitan,engine}.dtype": "model.dtype",
    "actor.fsdp_config.mixed_precision.param_dtype": "model.dtype",
    "actor.{megatron,veomni,engine}.router_replay.mode": "actor.router_replay.mode",
    "actor.policy_loss.tau_neg": "actor.tau_neg",
    "actor.policy_loss.tau_pos": "actor.tau_pos",
    "actor.sppo_eta": "algorithm.sppo_eta",
    "algorithm.loss_agg_mode": "actor.loss_agg_mode",
    "algorithm.reward_dpo_coef": "algorithm.prime.process_coef",
    "algorithm.reward_gt_coef": "algorithm.prime.outcome_coef",
    "{critic.model,data,reward_model.model}.trust_remote_code": "model.trust_remote_code",
    "custom_reward_function": "reward.custom_reward_function",
    "data.accuracy_lower_bound": "algorithm.prime.accuracy_lower_bound",
    "data.accuracy_upper_bound": "algorithm.prime.accuracy_upper_bound",
    "data.multiturn.messages_key": "data.messages_key",
    "data.n_samples": "eval.n",
    "data.output_path": "eval.output",
    "data.path": "eval.files",
    "data.seed": "trainer.seed",
    "engine": "actor.engine",
    "global_profiler.steps": "trainer.profile_steps",
    "model.lora.merge": "rollout.merge_lora",
    "model.partial_pretrain": "model.path",
    "model.strategy": "actor.strategy",
    "model.torch_dtype": "model.dtype",
    "optim": "actor.optim",
    "ref.log_prob_max_token_len_per_gpu": "ref.ppo_max_token_len_per_gpu",
    "{reward,reward_model}.reward_kwargs.overlong_buffer_cfg": "reward.overlong_buffer",
    "reward_model.enable": "reward.reward_model.enable",
    "reward_model.model.beta_train": "algorithm.prime.beta",
    "reward_model.max_length": "reward.reward_model.max_length",
    "reward_model.model.fsdp_config.param_offload": "reward.reward_model.param_offload",
    "reward_model.model.path": "reward.reward_model.model_path",
    "reward_model.model.optim.grad_clip": "algorithm.prime.optim.clip_grad",
    "reward_model.model.optim.lr": "algorithm.prime.optim.lr",
    "reward_model.num_workers": "reward.num_workers",
    "reward_model.overlong_buffer": "reward.overlong_buffer",
    "reward_model.reward_kwargs.max_resp_len": "reward.reward_kwargs.max_resp_len",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "rollout.checkpoint_engine.update_weights_bucket_megabytes": "rollout.update_weights_bucket_megabytes",
    "rollout.dtype": "model.dtype",
    "{sandbox_fusion,reward_model.sandbox_fusion}": "reward.sandbox_fusion",
    "trainer.max_ckpt_to_keep": "trainer.max_actor_ckpt_to_keep",
    "trainer.ppo_epochs": "actor.ppo_epochs",
    "trainer.ppo_mini_batch_size": "actor.ppo_mini_batch_size",
    "trainer.ref_update_freq": "algorithm.ref_update_freq",
    "trainer.train_batch_size": "data.train_batch_size",
    "ulysses_sequence_parallel_size": "actor.context_parallel_size",
}
_ENGINES = "{fsdp_config,model.fsdp_config,fsdp,megatron,veomni,torchtitan,engine}"
# Renames that apply inside the section of each role.
RENAMED_IN_ROLE = {
    "grad_clip": "optim.clip_grad",
    "optim.{lr_decay_style,warmup_style,lr_scheduler,decay_type}": "optim.lr_scheduler_type",
    "optim.min_lr_factor": "optim.min_lr_ratio",
    "optim.name": "optim.optimizer",
    "optim.override_optimizer_config.{eps,adam_eps}": "optim.eps",
    "optim.warmup_steps_ratio": "optim.lr_warmup_steps_ratio",
    "ulysses_sequence_parallel_size": "context_parallel_size",
    "{fsdp_config,fsdp,engine}.ulysses_sequence_parallel_size": "context_parallel_size",
    "{veomni,engine}.ulysses_parallel_size": "context_parallel_size",
    "{megatron,megatron.override_transformer_config,torchtitan,engine}.context_parallel_size": "context_parallel_size",
    "engine.cp": "context_parallel_size",
    "{megatron,engine}.expert_model_parallel_size": "expert_parallel_size",
    "{veomni,torchtitan,engine}.expert_parallel_size": "expert_parallel_size",
    "engine.ep": "expert_parallel_size",
    f"{_ENGINES}.fsdp_size": "fsdp_size",
    f"{_ENGINES}.param_offload": "param_offload",
    f"{_ENGINES}.optimizer_offload": "optimizer_offload",
    "engine.{tp,tensor_model_parallel_size}": "megatron.tensor_model_parallel_size",
    "engine.{pp,pipeline_model_parallel_size}": "megatron.pipeline_model_parallel_size",
    "engine.{vpp,virtual_pipeline_model_parallel_size}": "megatron.virtual_pipeline_model_parallel_size",
    "engine.{etp,expert_tensor_parallel_size}": "megatron.expert_tensor_parallel_size",
    "{engine,megatron.override_transformer_config}.sequence_parallel": "megatron.sequence_parallel",
    "engine.override_transformer_config": "megatron.override_transformer_config",
    "engine.use_dist_checkpointing": "megatron.use_dist_checkpointing",
    "engine.dist_checkpointing_path": "megatron.dist_checkpointing_path",
}
# Renames that apply inside the actor's and the critic's `model`.
RENAMED_IN_MODEL = {
    "lora.adapter_path": "lora_adapter_path",
    "lora.alpha": "lora_alpha",
    "lora.lora_A_init_method": "lora_init",
    "lora.rank": "lora_rank",
}
_NATIVE_NAMES = {old: new for pattern, new in RENAMED.items() for old in expand(pattern)} | {
    f"{section}.{old}": f"{section}.{new}"
    for sections, renames in ((ROLES, RENAMED_IN_ROLE), (expand("MODEL"), RENAMED_IN_MODEL))
    for pattern, new in renames.items()
    for old in expand(pattern)
    for section in sections
}

STRATEGIES = {
    **dict.fromkeys(("dp", "fsdp_turbo", "veomni", "torchtitan"), "fsdp"),
    **dict.fromkeys(("mindspeed", "mlite"), "megatron"),
}
_ADAMW_NAMES = ("AdamW", "adam", "_AdamW", "AdamW8bit", "AdamW4bit", "AdamWFp8", "PagedAdamW", "PagedAdamW8bit")
# For each key, verl's spellings of its values.
RENAMED_VALUES = {
    "ROLE.strategy": STRATEGIES,
    "{actor,critic}.optim.optimizer": dict.fromkeys(_ADAMW_NAMES, "adamw"),
    "actor.loss_agg_mode": {"token": "token-mean", "seq": "seq-mean-token-mean"},
    "algorithm.adv_estimator": {"grpo_vectorized": "grpo", "rloo_vectorized": "rloo"},
    "algorithm.filter_groups.metric": {"reward": "seq_reward"},
    "model.dtype": {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"},
}
_NATIVE_VALUES = {name: values for pattern, values in RENAMED_VALUES.items() for name in expand(pattern)}

# verl's keys that repeat another key, and must agree with it.
DUPLICATES = {
    **dict.fromkeys(expand("ROLE.rollout_n"), "rollout.n"),
    **dict.fromkeys(expand("MODEL.tokenizer_path", "model.hf_config_path", "data.tokenizer"), "model.path"),
    "critic.loss_scale_factor": "actor.loss_scale_factor",
    "critic.model.hf_config_path": "critic.model.path",
    "data.tool_config_path": "rollout.multi_turn.tool_config_path",
    "reward.reward_kwargs.max_resp_len": "data.max_response_length",
    "rollout.prompt_length": "data.max_prompt_length",
    "rollout.response_length": "data.max_response_length",
}


def renamed_names() -> list[str]:
    """List verl's names of the renamed keys and sections."""
    return list(_NATIVE_NAMES)


def native_name(name: str) -> str:
    """Translate a dotted key from verl's spelling to the schema's. Any other key is returned unchanged."""
    name = name.removeprefix(PREFIX)
    # A key in a renamed section may be renamed again: optim.lr_decay_style is actor.optim.lr_scheduler_type.
    while old := next((section for section in iter_sections(name) if section in _NATIVE_NAMES), None):
        name = _NATIVE_NAMES[old] + name.removeprefix(old)
    return name


def native_value(name: str, value: Any) -> Any:
    """Translate a value of the key `name` from verl's spelling to the schema's."""
    return _NATIVE_VALUES.get(name, {}).get(value, value) if isinstance(value, str) else value
