"""verl's features that are not implemented, and the keys and values that ask for them."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Unsupported:
    """A feature of verl's that is not implemented. Its keys load only while they leave it off."""

    feature: str
    # For each pattern of keys that turn it on, the values that leave it off.
    switches: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    details: tuple[str, ...] = ()  # Patterns of the keys that only tune it, which are ignored.
    choices: dict[str, tuple[str, ...]] = field(default_factory=dict)  # The values of native keys that turn it on.
    instead: str = ""  # A sentence on what comes nearest here.

    @property
    def advice(self) -> str:
        """`instead` as plain text, to append to an error message."""
        return f" {self.instead.replace('`', '')}".rstrip()


_OFF, _UNSET, _ZERO = (False, None), (None,), (0, None)
_FULL_STATE = ["model", "optimizer", "extra"]
_QAT = "{actor,rollout,FSDP,MEGATRON}.qat"

UNSUPPORTED = (
    # Algorithms.
    Unsupported(
        "GDPO", details=("algorithm.gdpo_reward_{keys,weights}",), choices={"algorithm.adv_estimator": ("gdpo",)}
    ),
    Unsupported("MaxRL", choices={"algorithm.adv_estimator": ("maxrl",)}),
    Unsupported(
        "The optimal token baseline",
        details=("actor.calculate_sum_pi_squared",),
        choices={"algorithm.adv_estimator": ("optimal_token_baseline", "tir_optimal_token_baseline")},
        instead="`algorithm=opo` has an optimal baseline for each response.",
    ),
    Unsupported(
        "The DPPO, DRO, Clip-Cov and KL-Cov losses",
        details=("actor.policy_loss.{dro_beta,clip_cov_ratio,clip_cov_lb,clip_cov_ub,kl_cov_ratio,ppo_kl_coef}",),
        choices={"actor.policy_loss.loss_mode": ("dppo_tv", "dppo_kl", "dro", "clip_cov", "kl_cov")},
        instead="`actor.policy_loss.loss_mode=path/file.py:name` takes a loss of your own.",
    ),
    Unsupported("PF-PPO", {"algorithm.use_pf_ppo": _OFF}, ("algorithm.pf_ppo.{reweight_method,weight_pow}",)),
    Unsupported("Shuffling mini-batches", {"{actor,critic}.shuffle": _OFF}, ("{actor,critic}.data_loader_seed",)),
    # Optimizers.
    Unsupported(
        "Optimizers other than AdamW and Muon",
        {
            "ROLE.optim.optimizer_impl": ("torch.optim", "torchao.optim", "bitsandbytes.optim"),
            "ROLE.optim.override_optimizer_config.*": _UNSET,
        },
    ),
    Unsupported(
        "Other learning rate schedules",
        {
            "ROLE.optim.{lr_warmup_init,lr_start}": _ZERO,
            "ROLE.optim.lr_decay_steps": _UNSET,
            "ROLE.optim.lr_decay_ratio": (1.0,),
            "ROLE.optim.num_cycles": (0.5,),
            "ROLE.optim.zero_indexed_step": (True,),
            "ROLE.optim.use_checkpoint_opt_param_scheduler": _OFF,
        },
        ("ROLE.optim.lr_wsd_decay_{style,steps}",),
        {"{actor,critic}.optim.lr_scheduler_type": ("sqrt", "inverse-square-root", "WSD")},
        instead="After a linear warm-up, the rate is constant, or follows a line or half a cosine to the last step.",
    ),
    # Models.
    Unsupported(
        "Adapters other than LoRA, and LoRA dropout",
        {"MODEL.lora.type": ("lora",), "MODEL.lora.dropout": _ZERO, "MODEL.lora.lora_B_init_method": ("zero",)},
        ("MODEL.lora.{dropout_position,freeze_language_model,freeze_vision_model,freeze_vision_projection}",),
    ),
    Unsupported(
        "LoRA targets by Megatron's names",
        {
            "MODEL.lora.target_modules": (["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"],),
            "MODEL.lora.exclude_modules": ([], None),
        },
        instead="`model.target_modules` and `model.exclude_modules` take Transformers' names.",
    ),
    Unsupported(
        "Multi-token prediction",
        {"MODEL.mtp.{enable,enable_train}": _OFF},
        ("MODEL.mtp.{detach_encoder,mtp_loss_scaling_factor}",),
    ),
    Unsupported(
        "Router replay other than the actor's R3",
        {"{ref,critic}.{router_replay,megatron.router_replay,veomni.router_replay}.mode": ("disabled", None)},
        ("{ROLE,MEGATRON,VEOMNI}.router_replay.{record_file,replay_file}",),
        {"actor.router_replay.mode": ("R2",)},
        instead="`actor.router_replay.mode=R3` replays the engine's experts.",
    ),
    Unsupported(
        "MoE load balancing, which would depend on micro-batching",
        {"TRANSFORMER.moe_router_load_balancing_type": ("none",), "TRANSFORMER.moe_router_bias_update_rate": _ZERO},
        ("TRANSFORMER.moe_aux_loss_coeff",),
    ),
    Unsupported(
        "Training the indexer of sparse attention",
        {"TRANSFORMER.dsa_indexer_loss_coeff": _ZERO},
        ("TRANSFORMER.dsa_indexer_use_sparse_loss",),
    ),
    Unsupported(
        "Changing the architecture by this key",
        {
            "TRANSFORMER.swiglu": (True,),
            "MEGATRON.override_mcore_model_config.*": _UNSET,
            "critic.model.override_config.*": _UNSET,
        },
        instead="`model.override_config` changes the config of `model.path`.",
    ),
    Unsupported(
        "Importing a library that registers a model",
        {"{MODEL,reward_model.model}.external_lib": _UNSET},
        instead="`model.trust_remote_code` runs the code in a model's own directory.",
    ),
    Unsupported(
        "Quantization-aware training",
        {f"{_QAT}.enable": _OFF, "rollout.qat": _UNSET, "VEOMNI.qat_implementation": ("none", None)},
        (_QAT + ".{mode,group_size,ignore_patterns,activation_observer,quantization_config_path}",),
    ),
    # Rollouts.
    Unsupported(
        "Quantizing rollouts by a file",
        {"rollout.quantization_config_file": _UNSET},
        instead="`rollout.quantization=fp8` needs no file.",
    ),
    Unsupported("TensorRT-LLM", details=("rollout.engine_kwargs.trtllm.*",), choices={"rollout.name": ("trtllm",)}),
    Unsupported("Training on greedy samples", {"rollout.do_sample": (True,)}),
    Unsupported(
        "Penalties in sampling",
        {"rollout.{presence_penalty,frequency_penalty}": _ZERO, "rollout.repetition_penalty": (1.0, None)},
        instead="`rollout.top_p`, `rollout.top_k` and `rollout.min_p` are the limits here.",
    ),
    Unsupported("Rollout log-probs without the temperature", {"rollout.logprobs_mode": ("processed_logprobs", None)}),
    Unsupported(
        "Training again on saved rollouts",
        {"skip.{rollout,rollout_tq,async_rollout}.enable": _OFF},
        ("skip.{rollout,rollout_tq,async_rollout}.{action,dump_dir,steps}",),
    ),
    Unsupported(
        "The keys of verl's fully asynchronous trainer",
        {"async_training.*": _UNSET},
        instead="`rollout.max_staleness` makes any run asynchronous.",
    ),
    # Agents and rewards.
    Unsupported("Training on a re-rendered conversation", {"rollout.multi_turn.use_inference_chat_template": _OFF}),
    Unsupported(
        "verl's agent loop and server classes",
        {"rollout.agent.{agent_loop_config_path,custom_async_server.path}": _UNSET},
        ("rollout.agent.custom_async_server.name",),
        instead=(
            "`rollout.agent.programs`, `rollout.agent.environments` and `rollout.agent.graphs` take agents of your own."
        ),
    ),
    Unsupported(
        "verl's function_tool decorator",
        {"{rollout.multi_turn,data}.function_tool_path": _UNSET},
        instead="`rollout.multi_turn.tools=path/file.py:function` takes a plain function.",
    ),
    Unsupported(
        "Other reward managers",
        {
            "reward.reward_manager.name": ("naive", "dapo", "prime", "remote", None),
            "{reward.reward_manager.source,reward_model.reward_loop_source}": ("register", None),
        },
        ("reward.reward_manager.module.{path,name}", "reward_model.reward_loop_{module_path,class_name}"),
        instead="`reward.custom_reward_function.path` takes a reward function of your own.",
    ),
    # Data and checkpoints.
    Unsupported("Video and audio inputs", {"data.video_key": ("videos", None), "data.audio_key": ("audios", None)}),
    Unsupported(
        "Custom datasets, subsets and other names for these columns",
        {
            "data.custom_cls.path": _UNSET,
            "data.train_max_samples": (-1, None),
            "data.reward_fn_key": ("data_source",),
            "data.tools_key": ("tools",),
            "data.enable_thinking_key": ("enable_thinking",),
        },
        ("data.custom_cls.name",),
        instead="Save the rows that you want as a file, for `data.train_files`.",
    ),
    Unsupported(
        "A default for thinking by this key",
        {"data.enable_thinking_default": ("none", None)},
        instead="`data.apply_chat_template_kwargs.enable_thinking` sets it.",
    ),
    Unsupported(
        "Prompt samplers",
        {
            "{data.sampler.class_path,trainer.v1.sampler.custom_sampler.path}": _UNSET,
            "trainer.v1.sampler.sync_refill_failed_groups": _OFF,
        },
        ("data.sampler.class_name", "trainer.v1.sampler.{custom_sampler.name,sampler_kwargs.*}"),
    ),
    Unsupported(
        "Loading part of a checkpoint, or one in another layout",
        {
            "{checkpoint,ROLE.checkpoint}.load_contents": (_FULL_STATE, [*_FULL_STATE, "hf_model"], None),
            "MEGATRON.dist_checkpointing_prefix": (None, ""),
            "VEOMNI.load_checkpoint_path": _UNSET,
        },
        instead="To take the weights alone, set `model.path` to a checkpoint's Hugging Face export.",
    ),
    Unsupported("HDFS, and checkpoint callbacks", {"trainer.{default_hdfs_dir,checkpoint_callback_class}": _UNSET}),
)
