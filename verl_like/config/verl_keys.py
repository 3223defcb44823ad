"""Maps verl's config keys to ours: renamed, ignored or unsupported. docs/migrating.md is generated from this."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from verl_like.config.keys import format_value
from verl_like.errors import ConfigError

PREFIX = "actor_rollout_ref."
_VERL_PACKAGES = ("verl.", "recipe.")

# From verl's name of a key or a whole section, without PREFIX, to the native name.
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
# Renames that apply inside the section of each of these roles.
VERL_ROLES = ("actor", "ref", "critic")
RENAMED_IN_ROLE = {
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
_ALL_RENAMED = RENAMED | {
    f"{role}.{old}": f"{role}.{new}" for role in VERL_ROLES for old, new in RENAMED_IN_ROLE.items()
}

# For each key, verl's spellings of its values.
RENAMED_VALUES = {
    "actor.loss_agg_mode": {"token": "token-mean", "seq": "seq-mean-token-mean"},
    "model.dtype": {"bf16": "bfloat16", "fp32": "float32"},
}

# verl's keys that repeat another key, and must agree with it.
DUPLICATES = {
    "reward.reward_kwargs.max_resp_len": "data.max_response_length",
    "rollout.prompt_length": "data.max_prompt_length",
    "rollout.response_length": "data.max_response_length",
}

_TRANSFORMER_CONFIG = "*.megatron.override_transformer_config."
# Patterns of the keys that are accepted and ignored, by the reason why.
NO_EFFECT = {
    "Micro-batching is always dynamic, by a token budget, and never changes the gradient": (
        *("*micro_batch_size", "*micro_batch_size_per_gpu", "*use_dynamic_bsz"),
        *("critic.forward_max_token_len_per_gpu", "rollout.log_prob_max_token_len_per_gpu"),
        "data.val_batch_size",
    ),
    "Tokens are always balanced across DP ranks, and mini-batches take whole groups in prompt order": (
        "trainer.balance_batch",
    ),
    "Sequence packing, prefix sharing and the chunked LM head are always on": (
        *("*use_remove_padding", "actor.use_prefix_grouper", "model.use_fused_kernels", "model.fused_kernel_options.*"),
        *("*.entropy_checkpointing", "*.entropy_from_logits_with_chunking", "rollout.calculate_log_probs"),
    ),
    "These keys tune only speed or memory, and never the result": (
        *("*.use_torch_compile", "model.use_liger", "model.use_shm", "*model.enable_activation_offload"),
        *("critic.model.enable_gradient_checkpointing", "*.fsdp*.forward_prefetch", "*.fsdp*.use_orig_params"),
        *("*.fsdp*.reshard_after_forward", "*.fsdp*.offload_policy", "*.fsdp*.wrap_policy.*", "*.fsdp*.strategy"),
        *("ref.optimizer_offload", "*.megatron.grad_offload", "*.megatron.use_distributed_optimizer"),
        *("*.optim.override_optimizer_config.*offload*", "*.optim.override_optimizer_config.overlap_*"),
        *("data.dataloader_num_workers", "data.filter_overlong_prompts_workers", "trainer.use_legacy_worker_impl"),
        *(_TRANSFORMER_CONFIG + leaf for leaf in ("attention_backend", "apply_rope_fusion", "masked_softmax_fusion")),
        *(_TRANSFORMER_CONFIG + leaf for leaf in ("gradient_accumulation_fusion", "persist_layer_norm")),
    ),
    "Layers are assigned to pipeline stages automatically": (
        _TRANSFORMER_CONFIG + "account_for_*",
        _TRANSFORMER_CONFIG + "num_layers_in_*",
    ),
    "Master weights, gradient reduction and optimizer state are always float32": (
        *("*.fsdp*.model_dtype", "*.fsdp*.mixed_precision.reduce_dtype", "*.fsdp*.mixed_precision.buffer_dtype"),
        "*.optim.override_optimizer_config.use_precision_aware_optimizer",
    ),
    "Megatron needs no weight bridge, and no seed: dropout is off, and a new head is initialized to 0": (
        *("*.megatron.use_mbridge", "*.megatron.vanilla_mbridge", "*.megatron.seed"),
    ),
    "The inference engine is configured automatically; `rollout.engine_kwargs` sets its own options": (
        *("rollout.enable_chunked_prefill", "rollout.enable_prefix_caching", "rollout.enforce_eager", "rollout.mode"),
        *("rollout.layered_summon", "rollout.load_format", "rollout.max_num_batched_tokens"),
        *("rollout.multi_stage_wake_up", "rollout.skip_tokenizer_init", "rollout.data_parallel_size"),
        *("rollout.expert_parallel_size", "rollout.engine_kwargs.vllm.disable_mm_preprocessor_cache"),
    ),
    "The reward model is colocated with the actor, and needs no inference engine": (
        *("*reward_model.rollout.*", "reward_model.use_reward_loop", "reward_model.model.input_tokenizer"),
    ),
    "Episodes run as coroutines in the driver, and keep the sampled token ids with no re-tokenization": (
        *("rollout.agent.num_workers", "rollout.multi_turn.tokenization_sanity_check_mode"),
    ),
    "A checkpoint always holds the full state of every role, and its Hugging Face export": (
        *("*.checkpoint.save_contents", "*.checkpoint.async_save"),
    ),
    "Profiling is set by `trainer.profile_steps`, and Prometheus metrics by `trainer.monitor`": (
        *("global_profiler.*", "*.profiler.*", "rollout.trace.*", "rollout.prometheus.*", "rollout.disable_log_stats"),
        "reward.overlong_buffer.log",
    ),
    "Multi-turn SFT data is detected from a row's columns": ("data.multiturn.enable",),
    "verl 0.9.1 does not read these keys either": ("rollout.over_sample_rate", "data.oversample_factor"),
    "These keys configure verl's internals": ("*._target_", "data.return_raw_chat", "data.return_multi_modal_inputs"),
}


@dataclass(frozen=True)
class Unsupported:
    """A feature of verl's that is not implemented. Its keys load only while they leave it off."""

    feature: str
    switches: dict[str, tuple[Any, ...]]  # For each key pattern that turns it on, the values that leave it off.
    details: tuple[str, ...] = ()  # Patterns of the keys that only tune it, which are ignored.


_OFF, _UNSET, _ZERO = (False, None), (None,), (0, None)
_CORRECTION = "algorithm.rollout_correction."
UNSUPPORTED = (
    Unsupported(
        "Adapters other than LoRA, and LoRA dropout", {"model.lora.type": ("lora",), "model.lora.dropout": _ZERO}
    ),
    Unsupported("Video inputs", {"data.video_key": ("videos",)}),
    Unsupported("Training on a re-rendered conversation", {"rollout.multi_turn.use_inference_chat_template": _OFF}),
    Unsupported(
        "verl's agent loop classes (write an environment or a graph)", {"rollout.agent.agent_loop_config_path": _UNSET}
    ),
    Unsupported(
        "Other reward managers, and the built-in code scorer",
        {"reward.reward_manager.name": ("naive", "dapo", "prime", None), "reward*.sandbox_fusion.url": _UNSET},
        ("reward*.sandbox_fusion.*",),
    ),
    Unsupported("Rejection sampling", {_CORRECTION + "rollout_rs": _UNSET}, (_CORRECTION + "rollout_rs_threshold",)),
    Unsupported(
        "Custom dataset and sampler classes (prepare the rows as a file)",
        {"data.custom_cls.path": _UNSET, "data.sampler.class_path": _UNSET, "data.reward_fn_key": ("data_source",)},
        ("data.custom_cls.name", "data.sampler.class_name"),
    ),
    Unsupported(
        "The MoE load-balancing loss, which would depend on micro-batching",
        {_TRANSFORMER_CONFIG + "moe_router_load_balancing_type": ("none",)},
        (_TRANSFORMER_CONFIG + "moe_aux_loss_coeff",),
    ),
    Unsupported("Disaggregated rollout by this key (set `rollout.n_gpus_per_node`)", {"hybrid_engine": (True,)}),
    Unsupported(
        "Shuffling mini-batches, or training on greedy samples",
        {"actor.shuffle": _OFF, "critic.shuffle": _OFF, "rollout.do_sample": (True,)},
    ),
    Unsupported("HDFS", {"trainer.default_hdfs_dir": _UNSET}),
    Unsupported("TensorRT-LLM", {}, ("rollout.engine_kwargs.trtllm.*",)),
    Unsupported("Multi-token prediction", {"model.mtp.enable": _OFF, "model.mtp.enable_train": _OFF}, ("model.mtp.*",)),
    Unsupported(
        "Router replay",
        {"actor.*router_replay.mode": ("disabled", None), "rollout.enable_rollout_routing_replay": _OFF},
    ),
    Unsupported("PF-PPO", {"algorithm.use_pf_ppo": _OFF}, ("algorithm.pf_ppo.*",)),
    Unsupported("The optimal token baseline", {"actor.calculate_sum_pi_squared": _OFF}),
)


def native_name(name: str) -> str:
    """Translate a dotted key from verl's spelling to the schema's. Any other key is returned unchanged."""
    name = name.removeprefix(PREFIX)
    for old, new in _ALL_RENAMED.items():
        if name == old or name.startswith(old + "."):
            return new + name.removeprefix(old)
    return name


def implied_defaults(written: str) -> list[tuple[str, Any]]:
    """Return the defaults that setting this key brings. verl has two LoRA sections, whose defaults differ."""
    defaults: list[tuple[str, Any]] = [("model.lora_alpha", 32), ("model.lora_init", "xavier")]
    return defaults if written.removeprefix(PREFIX) == "model.lora.rank" else []


def native_value(name: str, value: Any) -> Any:
    """Translate a value of the key `name` from verl's spelling to the schema's."""
    return RENAMED_VALUES.get(name, {}).get(value, value) if isinstance(value, str) else value


def has_no_effect(written: str, name: str, value: Any, open_dict: str = "") -> bool:
    """Whether a key that is not in the schema can be ignored. Raise ConfigError if it turns on an unsupported feature.

    `written` is the user's spelling of the key, and `name` the native one. `open_dict` is the prefix of the open
    dictionary that holds the key, if any. Inside one, only a pattern that names the dictionary counts.
    """

    def matches(pattern: str) -> bool:
        return fnmatchcase(name, pattern) and (not open_dict or f".{open_dict.split('.')[-2]}." in pattern)

    if matches("*._target_") and not str(value).startswith(_VERL_PACKAGES):
        raise ConfigError(f"{written}={value} names a class of your own for verl to build. That is not supported.")
    for unsupported in UNSUPPORTED:
        for pattern, off_values in unsupported.switches.items():
            if matches(pattern):
                if value in off_values:
                    return True
                raise ConfigError(
                    f"{written}={value} is not supported, since this is missing: {unsupported.feature}. "
                    f"Remove it, or set it to {format_value(off_values[0])}."
                )
    ignored = (*NO_EFFECT.values(), *(unsupported.details for unsupported in UNSUPPORTED))
    return any(matches(pattern) for patterns in ignored for pattern in patterns)
