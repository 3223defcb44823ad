"""What each of verl's keys means here: renamed, without effect, or unsupported. docs/migrating.md is made from this."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from verl_like.errors import ConfigError

PREFIX = "actor_rollout_ref."
_VERLS_PACKAGES = ("verl.", "recipe.")

# A key, or a whole section, after PREFIX is dropped.
RENAMED = {
    "actor.dpo_beta": "algorithm.dpo_beta",
    "actor.fsdp_config.mixed_precision.param_dtype": "model.dtype",
    "actor.sppo_eta": "algorithm.sppo_eta",
    "algorithm.loss_agg_mode": "actor.loss_agg_mode",
    "algorithm.reward_dpo_coef": "algorithm.prime.process_coef",
    "algorithm.reward_gt_coef": "algorithm.prime.outcome_coef",
    "critic.model.trust_remote_code": "model.trust_remote_code",
    "custom_reward_function": "reward.custom_reward_function",
    "data.accuracy_lower_bound": "algorithm.prime.accuracy_lower_bound",
    "data.accuracy_upper_bound": "algorithm.prime.accuracy_upper_bound",
    "data.multiturn.messages_key": "data.messages_key",
    "data.n_samples": "eval.n",
    "data.output_path": "eval.output",
    "data.path": "eval.files",
    "data.seed": "trainer.seed",
    "data.trust_remote_code": "model.trust_remote_code",
    "global_profiler.steps": "trainer.profile_steps",
    "model.lora.adapter_path": "model.lora_adapter_path",
    "model.lora.alpha": "model.lora_alpha",
    "model.lora.lora_A_init_method": "model.lora_init",
    "model.lora.merge": "rollout.merge_lora",
    "model.lora.rank": "model.lora_rank",
    "model.partial_pretrain": "model.path",
    "model.strategy": "actor.strategy",
    "model.torch_dtype": "model.dtype",
    "nccl_timeout": "trainer.worker_timeout",
    "optim.lr_scheduler": "actor.optim.lr_scheduler_type",
    "optim.warmup_steps_ratio": "actor.optim.lr_warmup_steps_ratio",
    "optim": "actor.optim",
    "ref.log_prob_max_token_len_per_gpu": "ref.ppo_max_token_len_per_gpu",
    "reward.reward_kwargs.overlong_buffer_cfg": "reward.overlong_buffer",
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
    "reward_model.reward_kwargs.overlong_buffer_cfg": "reward.overlong_buffer",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "rollout.checkpoint_engine.update_weights_bucket_megabytes": "rollout.update_weights_bucket_megabytes",
    "rollout.dtype": "model.dtype",
    "trainer.max_ckpt_to_keep": "trainer.max_actor_ckpt_to_keep",
    "trainer.ppo_epochs": "actor.ppo_epochs",
    "trainer.ppo_mini_batch_size": "actor.ppo_mini_batch_size",
    "trainer.ref_update_freq": "algorithm.ref_update_freq",
    "trainer.train_batch_size": "data.train_batch_size",
    "ulysses_sequence_parallel_size": "actor.context_parallel_size",
}
# After the name of any of these roles.
ROLES = ("actor", "ref", "critic")
RENAMED_IN_A_ROLE = {
    "grad_clip": "optim.clip_grad",
    "optim.lr_decay_style": "optim.lr_scheduler_type",
    "optim.warmup_style": "optim.lr_scheduler_type",
    "megatron.context_parallel_size": "context_parallel_size",
    "megatron.expert_model_parallel_size": "expert_parallel_size",
    "ulysses_sequence_parallel_size": "context_parallel_size",
    "fsdp_config.ulysses_sequence_parallel_size": "context_parallel_size",
    **{
        f"{section}.{leaf}": leaf
        for section in ("fsdp_config", "model.fsdp_config", "fsdp", "megatron")
        for leaf in ("param_offload", "optimizer_offload", "fsdp_size")
    },
}
_ALL_RENAMED = RENAMED | {f"{role}.{old}": f"{role}.{new}" for role in ROLES for old, new in RENAMED_IN_A_ROLE.items()}

# Other spellings of a key's values.
VALUES = {
    "actor.loss_agg_mode": {"token": "token-mean", "seq": "seq-mean-token-mean"},
    "model.dtype": {"bf16": "bfloat16", "fp32": "float32"},
}

# They repeat another key, and must agree with it.
ECHOES = {
    "reward.reward_kwargs.max_resp_len": "data.max_response_length",
    "rollout.prompt_length": "data.max_prompt_length",
    "rollout.response_length": "data.max_response_length",
}

_LAYERS = "*.megatron.override_transformer_config."
NO_EFFECT = {
    "Micro-batches are cut by a token budget, and never change the gradient": (
        *("*micro_batch_size", "*micro_batch_size_per_gpu", "*use_dynamic_bsz"),
        *("critic.forward_max_token_len_per_gpu", "rollout.log_prob_max_token_len_per_gpu"),
        "data.val_batch_size",
    ),
    "Mini-batches take whole groups in the order of the prompts; workers are always balanced": (
        "trainer.balance_batch",
    ),
    "Packing, shared prompts and the chunked head are always on": (
        *("*use_remove_padding", "actor.use_prefix_grouper", "model.use_fused_kernels", "model.fused_kernel_options.*"),
        *("*.entropy_checkpointing", "*.entropy_from_logits_with_chunking", "rollout.calculate_log_probs"),
    ),
    "They change only speed or memory": (
        *("*.use_torch_compile", "model.use_liger", "model.use_shm", "*model.enable_activation_offload"),
        *("critic.model.enable_gradient_checkpointing", "*.fsdp*.forward_prefetch", "*.fsdp*.use_orig_params"),
        *("*.fsdp*.reshard_after_forward", "*.fsdp*.offload_policy", "*.fsdp*.wrap_policy.*", "*.fsdp*.strategy"),
        *("ref.optimizer_offload", "*.megatron.grad_offload", "*.megatron.use_distributed_optimizer"),
        *("*.optim.override_optimizer_config.*offload*", "*.optim.override_optimizer_config.overlap_*"),
        *("data.dataloader_num_workers", "data.filter_overlong_prompts_workers", "trainer.use_legacy_worker_impl"),
        *(_LAYERS + leaf for leaf in ("attention_backend", "apply_rope_fusion", "masked_softmax_fusion")),
        *(_LAYERS + leaf for leaf in ("gradient_accumulation_fusion", "persist_layer_norm")),
    ),
    "Layers are dealt out over the stages automatically": (_LAYERS + "account_for_*", _LAYERS + "num_layers_in_*"),
    "Master weights, gradients' sums and the optimizer's state are always float32": (
        *("*.fsdp*.model_dtype", "*.fsdp*.mixed_precision.reduce_dtype", "*.fsdp*.mixed_precision.buffer_dtype"),
        "*.optim.override_optimizer_config.use_precision_aware_optimizer",
    ),
    "Megatron needs no bridge, and draws nothing: there is no dropout, and a new head starts at 0": (
        *("*.megatron.use_mbridge", "*.megatron.vanilla_mbridge", "*.megatron.seed"),
    ),
    "The engine is set up for you; `rollout.engine_kwargs` reaches its own options": (
        *("rollout.enable_chunked_prefill", "rollout.enable_prefix_caching", "rollout.enforce_eager", "rollout.mode"),
        *("rollout.layered_summon", "rollout.load_format", "rollout.max_num_batched_tokens"),
        *("rollout.multi_stage_wake_up", "rollout.skip_tokenizer_init", "rollout.data_parallel_size"),
        *("rollout.expert_parallel_size", "rollout.engine_kwargs.vllm.disable_mm_preprocessor_cache"),
    ),
    "The reward model runs on the actor's workers, and generates nothing": (
        *("*reward_model.rollout.*", "reward_model.use_reward_loop", "reward_model.model.input_tokenizer"),
    ),
    "Episodes are coroutines of the driver, and keep the ids that were sampled": (
        *("rollout.agent.num_workers", "rollout.multi_turn.tokenization_sanity_check_mode"),
    ),
    "A checkpoint always holds every role, whole, and its Hugging Face export": (
        *("*.checkpoint.save_contents", "*.checkpoint.async_save"),
    ),
    "Traces come from `trainer.profile_steps`, and Prometheus reads `trainer.monitor`": (
        *("global_profiler.*", "*.profiler.*", "rollout.trace.*", "rollout.prometheus.*", "rollout.disable_log_stats"),
        "reward.overlong_buffer.log",
    ),
    "A row's columns show whether it is a whole conversation": ("data.multiturn.enable",),
    "verl 0.9.1 does not read them either": ("rollout.over_sample_rate", "data.oversample_factor"),
    "They belong to verl's own code": ("*._target_", "data.return_raw_chat", "data.return_multi_modal_inputs"),
}


@dataclass(frozen=True)
class Missing:
    """A feature that is not here. Its switches load at the values that leave it off, and then its details do too."""

    feature: str
    switches: dict[str, tuple[Any, ...]]
    details: tuple[str, ...] = ()


_OFF, _UNSET, _ZERO = (False, None), (None,), (0, None)
_CORRECTION = "algorithm.rollout_correction."
UNSUPPORTED = (
    Missing("Other kinds of adapter, and their dropout", {"model.lora.type": ("lora",), "model.lora.dropout": _ZERO}),
    Missing("Video", {"data.video_key": ("videos",)}),
    Missing(
        "Training on a conversation that is rendered anew", {"rollout.multi_turn.use_inference_chat_template": _OFF}
    ),
    Missing(
        "verl's agent loop classes (write an environment or a graph)", {"rollout.agent.agent_loop_config_path": _UNSET}
    ),
    Missing(
        "Other reward managers, and the built-in scoring of code",
        {"reward.reward_manager.name": ("naive", "dapo", "prime", None), "reward*.sandbox_fusion.url": _UNSET},
        ("reward*.sandbox_fusion.*",),
    ),
    Missing("Rejection sampling", {_CORRECTION + "rollout_rs": _UNSET}, (_CORRECTION + "rollout_rs_threshold",)),
    Missing(
        "A dataset or sampler class of your own (prepare the rows as a file)",
        {"data.custom_cls.path": _UNSET, "data.sampler.class_path": _UNSET, "data.reward_fn_key": ("data_source",)},
        ("data.custom_cls.name", "data.sampler.class_name"),
    ),
    Missing(
        "Load balancing for routers, which would depend on the micro-batches",
        {_LAYERS + "moe_router_load_balancing_type": ("none",)},
        (_LAYERS + "moe_aux_loss_coeff",),
    ),
    Missing("An engine apart, by this key (set `rollout.n_gpus_per_node`)", {"hybrid_engine": (True,)}),
    Missing(
        "Shuffling mini-batches, or training on greedy samples",
        {"actor.shuffle": _OFF, "critic.shuffle": _OFF, "rollout.do_sample": (True,)},
    ),
    Missing("HDFS", {"trainer.default_hdfs_dir": _UNSET}),
    Missing("TensorRT-LLM", {}, ("rollout.engine_kwargs.trtllm.*",)),
    Missing("Multi-token prediction", {"model.mtp.enable": _OFF, "model.mtp.enable_train": _OFF}, ("model.mtp.*",)),
    Missing(
        "Router replay",
        {"actor.*router_replay.mode": ("disabled", None), "rollout.enable_rollout_routing_replay": _OFF},
    ),
    Missing("PF-PPO", {"algorithm.use_pf_ppo": _OFF}, ("algorithm.pf_ppo.*",)),
    Missing("The optimal token baseline", {"actor.calculate_sum_pi_squared": _OFF}),
)


def native_name(name: str) -> str:
    name = name.removeprefix(PREFIX)
    for old, new in _ALL_RENAMED.items():
        if name == old or name.startswith(old + "."):
            return new + name.removeprefix(old)
    return name


def implied_by(written: str) -> list[tuple[str, Any]]:
    """verl has two sections for LoRA, whose defaults differ."""
    defaults: list[tuple[str, Any]] = [("model.lora_alpha", 32), ("model.lora_init", "xavier")]
    return defaults if written.removeprefix(PREFIX) == "model.lora.rank" else []


def native_value(name: str, value: Any) -> Any:
    return VALUES.get(name, {}).get(value, value) if isinstance(value, str) else value


def has_no_effect(written: str, name: str, value: Any, inside: str = "") -> bool:
    """Whether a key that is not in the schema can be passed over. One that asks for a missing feature raises.

    `inside` is the open dictionary that holds it, if one does. There only a pattern that names the dictionary counts.
    """

    def matches(pattern: str) -> bool:
        return fnmatchcase(name, pattern) and (not inside or f".{inside.split('.')[-2]}." in pattern)

    if matches("*._target_") and not str(value).startswith(_VERLS_PACKAGES):
        raise ConfigError(f"{written}={value} names a class of your own for verl to build. That is not supported.")
    for missing in UNSUPPORTED:
        for pattern, harmless in missing.switches.items():
            if matches(pattern):
                if value in harmless:
                    return True
                raise ConfigError(
                    f"{written}={value} is not supported, since this is missing: {missing.feature}. "
                    f"Remove it, or set it to {spelled(harmless[0])}."
                )
    groups = (*NO_EFFECT.values(), *(missing.details for missing in UNSUPPORTED))
    return any(matches(pattern) for patterns in groups for pattern in patterns)


def spelled(value: Any) -> str:
    """As it is typed in an override."""
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
