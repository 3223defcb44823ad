"""The config schema: every key, with its default, help and valid range. `sections/` holds some of its parts.

A default that changes the mathematics is verl 0.9.1's; one that changes only speed is `auto`.
"""

from dataclasses import InitVar, dataclass, field, fields
from typing import Any

from verl_like.config.algorithms import ALGORITHMS, GROUP_ESTIMATORS
from verl_like.config.keys import AUTO, MAX_SAMPLES, MAX_TOKENS, key, section
from verl_like.config.presets import DEFAULT_DATAFLOW
from verl_like.config.sections.agents import AgentConfig, MultiTurnConfig
from verl_like.config.sections.commands import DoctorConfig, EvalConfig, ExportConfig, HostConfig, PlanConfig
from verl_like.config.sections.distillation import DistillConfig, TeacherEndpointConfig
from verl_like.config.sections.inference import RemoteConfig, ServeConfig, SpeculationConfig
from verl_like.config.sections.rewards import RewardConfig
from verl_like.config.sections.supervised import DPOConfig, KTOConfig, RMConfig, ValidationSamplesConfig
from verl_like.plugins import find_vendor_platforms

AGGREGATIONS = ("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
KL_ESTIMATORS = tuple(
    name + suffix for suffix in ("", "+") for name in ("kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3")
)
ESTIMATORS = ("gae", "reinforce_plus_plus", "remax", *GROUP_ESTIMATORS)
POLICY_LOSSES = ("vanilla", "gspo", "geo_mean", "cispo", "sapo", "gpg")
SUPERVISED_KINDS = ("completions", "pairs", "labels")
DATA_KINDS = ("prompts", "demonstrations", *SUPERVISED_KINDS)


@dataclass
class DataConfig:
    """The `data` section: the dataset files, their columns, the batch size and the length limits."""

    train_files: Any = key(None, "The training data: a Parquet, JSON or JSON Lines file, or a list of them.")
    val_files: Any = key(None, "The validation data: a Parquet, JSON or JSON Lines file, or a list of them.")
    kind: str = key(
        AUTO,
        "What a row of the dataset holds; auto is the kind that the algorithm trains on.",
        choices=(AUTO, *DATA_KINDS),
    )
    prompt_key: str = key("prompt", "The column that holds the prompt.")
    response_key: str | None = key(
        None, "The column with the supervised response or the demonstration, if its name is not a usual one."
    )
    prompt_dict_keys: list[str] | None = key(
        None, "The path of nested keys that leads to the prompt inside its column."
    )
    response_dict_keys: list[str] | None = key(
        None, "The path of nested keys that leads to the response inside its column."
    )
    messages_key: str = key("messages", "The column that holds a whole conversation.")
    image_key: str = key("images", "The column that holds a row's images.")
    train_batch_size: int = key(1024, "The number of prompts in a training step.", at_least=1)
    gen_batch_size: int | None = key(
        None,
        "Prompts in each of the max_num_gen_batches that a group filter may draw; null is train_batch_size.",
        at_least=1,
    )
    max_prompt_length: int = key(
        512, "The maximum number of tokens in a prompt, chat template included.", at_least=1, at_most=MAX_TOKENS
    )
    max_response_length: int = key(512, "The maximum number of tokens in a response.", at_least=1, at_most=MAX_TOKENS)
    max_length: int = key(
        1024,
        "The maximum number of tokens in a prompt plus its supervised response or demonstration.",
        at_least=2,
        at_most=MAX_TOKENS,
    )
    filter_overlong_prompts: bool = key(False, "Drop the rows whose prompt is over the length limit.")
    truncation: str = key(
        "error",
        "Which part to cut from an overlong row that is not dropped; error refuses the row.",
        choices=("error", "left", "right", "middle"),
    )
    shuffle: bool = key(True, "Shuffle the training rows at each epoch.")
    val_max_samples: int = key(-1, "Validate on a fixed random subset of this many rows; -1 is all rows.", at_least=-1)
    apply_chat_template_kwargs: dict[str, Any] = key({}, "Keyword arguments for the chat template.")
    mm_processor_kwargs: dict[str, Any] = key({}, "Keyword arguments for the model's image processor.")


def is_supervised(data: DataConfig) -> bool:
    """Whether the rows hold the responses to train on. Otherwise the policy samples them."""
    return data.kind in SUPERVISED_KINDS


@dataclass
class LoraSettings:
    """The LoRA keys, which every trained role's `model` section has."""

    lora_rank: int = key(0, "Train a LoRA adapter of this rank; 0 is full fine-tuning.", at_least=0)
    lora_alpha: float = key(16.0, "LoRA's alpha. The adapter's output is scaled by alpha / rank.", above=0)
    target_modules: Any = key("all-linear", "The modules that LoRA adapts: all-linear, a list of names, or a pattern.")
    exclude_modules: Any = key(None, "The modules that LoRA leaves out: a list of names, or a pattern.")
    lora_init: str = key(
        "kaiming",
        "How LoRA's A matrix is initialized: kaiming, as in PEFT, or Xavier normal.",
        choices=("kaiming", "xavier"),
    )
    lora_adapter_path: str | None = key(
        None, "A PEFT adapter to start from. Its own settings replace the other LoRA keys."
    )


def has_lora(keys: LoraSettings) -> bool:
    """Whether a role trains a LoRA adapter, new or loaded."""
    return bool(keys.lora_rank or keys.lora_adapter_path)


@dataclass
class ModelConfig(LoraSettings):
    """The `model` section: the Hugging Face model that the actor starts from."""

    path: str | None = key(None, "The Hugging Face model: its name on the Hub, or a directory.")
    revision: str | None = key(None, "The model's commit, tag or branch on the Hub; null is the latest.")
    dtype: str = key(
        AUTO, "The dtype of forward and backward passes, generation and exports.", choices=(AUTO, "bfloat16", "float32")
    )
    enable_gradient_checkpointing: bool | str = key(
        AUTO, "Use activation recomputation (gradient checkpointing) to save memory.", choices=(AUTO, True, False)
    )
    custom_chat_template: str | None = key(None, "A Jinja chat template, or the path of one.")
    override_config: dict[str, Any] = key({}, "Entries that replace those of the model's config.json.")
    trust_remote_code: bool = key(False, "Allow the model repository's own Python code to run.")


@dataclass
class OptimConfig:
    """A trained role's `optim` section: AdamW and its learning rate schedule."""

    lr: float = key(1e-6, "AdamW's learning rate.", at_least=0)
    betas: list[float] = key([0.9, 0.999], "AdamW's beta1 and beta2.")
    eps: float = key(1e-8, "AdamW's epsilon.", above=0)
    weight_decay: float = key(0.01, "AdamW's weight decay.", at_least=0)
    clip_grad: float = key(1.0, "Clip the global gradient norm to this value.", above=0)
    lr_scheduler_type: str = key(
        "constant", "The learning rate schedule after warm-up.", choices=("constant", "cosine")
    )
    lr_warmup_steps: int | None = key(
        -1, "Steps of linear learning rate warm-up; -1 uses lr_warmup_steps_ratio.", at_least=-1
    )
    lr_warmup_steps_ratio: float = key(
        0.0, "The length of the learning rate warm-up, as a fraction of all steps.", at_least=0, at_most=1
    )
    min_lr_ratio: float = key(
        0.0, "The final learning rate of the cosine schedule, as a fraction of lr.", at_least=0, at_most=1
    )


@dataclass
class MegatronConfig:
    """A role's `megatron` section, which applies under `strategy=megatron`."""

    tensor_model_parallel_size: int = key(
        1, "The tensor-parallel (TP) size: ranks that split each weight matrix.", at_least=1
    )
    sequence_parallel: bool = key(True, "Use sequence parallelism: TP ranks also split the tokens between the GEMMs.")
    pipeline_model_parallel_size: int = key(
        1, "The number of pipeline-parallel (PP) stages. It need not divide the number of layers.", at_least=1
    )
    virtual_pipeline_model_parallel_size: int | None = key(
        None, "Virtual stages on each PP rank, for the interleaved pipeline schedule.", at_least=1
    )
    expert_tensor_parallel_size: int | None = key(
        1, "The TP size inside each MoE expert; null is tensor_model_parallel_size.", at_least=1
    )
    transformer_engine: bool | str = key(
        AUTO, "Use Transformer Engine's layers; auto does if it can be imported.", choices=(AUTO, True, False)
    )
    fp8: str | None = key(
        None, "The FP8 format of Transformer Engine's GEMMs; null turns FP8 off.", choices=("e4m3", "hybrid")
    )
    override_transformer_config: dict[str, Any] = key({}, "Keyword arguments for Megatron's TransformerConfig.")
    use_dist_checkpointing: bool | None = key(
        None, "Load the initial weights from dist_checkpointing_path; null does if that is set."
    )
    dist_checkpointing_path: str | None = key(
        None, "A Megatron distributed checkpoint that holds this role's initial weights."
    )


@dataclass
class FrozenRoleConfig:
    """The backend and parallel dims of a role. A frozen role, which runs only forward passes, has no other keys."""

    strategy: str = key(
        "fsdp", "The training backend. Both fsdp and fsdp2 mean FSDP2.", choices=("fsdp", "fsdp2", "megatron")
    )
    ppo_max_token_len_per_gpu: int | str = key(
        AUTO, "The token budget of a micro-batch on one rank.", choices=(AUTO,), at_least=1
    )
    fsdp_size: int = key(
        -1, "Ranks that FSDP shards one copy of the model over; -1 is all, and fewer gives HSDP.", at_least=-1
    )
    context_parallel_size: int = key(
        1, "The context-parallel (CP) size: ranks that split the tokens of a micro-batch.", at_least=1
    )
    context_parallel_mode: str = key(
        "ulysses", "How CP computes attention: Ulysses all-to-all, or ring attention.", choices=("ulysses", "ring")
    )
    expert_parallel_size: int = key(
        1, "The expert-parallel (EP) size: ranks that split the experts of each MoE layer.", at_least=1
    )
    param_offload: bool = key(False, "Offload the parameters to CPU memory while another role uses the device.")
    megatron: MegatronConfig = section(MegatronConfig)


@dataclass
class TrainedRoleConfig(FrozenRoleConfig):
    """The keys of a role that is trained: those of a frozen role, the optimizer and mini-batching."""

    optim: OptimConfig = section(OptimConfig)
    optimizer_offload: bool = key(False, "Keep the optimizer state in CPU memory.")
    freeze_vision_tower: bool = key(False, "Freeze the vision encoder of a vision-language model.")
    ppo_mini_batch_size: int = key(
        256, "Prompts in a mini-batch, which is one optimizer step. It is capped at the batch size.", at_least=1
    )
    ppo_epochs: int = key(1, "The number of optimization passes over each batch.", at_least=1)


def _section_following_actor(section_type: type, *extra_keys: str) -> Any:
    """Declare a role's section whose backend, parallel dims and `extra_keys` default to the actor's."""

    def interpolations(prefix: str, names: list[str]) -> dict[str, Any]:
        return {name: f"${{{prefix}.{name}}}" for name in names}

    shared_keys = ["strategy", "fsdp_size", "context_parallel_size", "context_parallel_mode", "expert_parallel_size"]
    per_role_keys = ("override_transformer_config", "use_dist_checkpointing", "dist_checkpointing_path")
    megatron_keys = [entry.name for entry in fields(MegatronConfig) if entry.name not in per_role_keys]
    return field(
        default_factory=lambda: section_type(
            **interpolations("actor", [*shared_keys, *extra_keys]),
            megatron=MegatronConfig(**interpolations("actor.megatron", megatron_keys)),
        )
    )


@dataclass
class PolicyLossConfig:
    """The `actor.policy_loss` section: which policy loss the actor trains with."""

    loss_mode: str = key(
        "vanilla", "The policy loss; vanilla is PPO's clipped surrogate.", choices=POLICY_LOSSES, importable=True
    )
    kwargs: dict[str, Any] = key({}, "Keyword arguments for a custom policy loss.")


@dataclass
class ActorConfig(TrainedRoleConfig):
    """The `actor` section: how the policy is trained, and the terms of its loss."""

    policy_loss: PolicyLossConfig = section(PolicyLossConfig)
    loss_agg_mode: str = key(
        AUTO,
        "How token losses are aggregated; auto is token-mean, or seq-mean-token-mean for gspo, geo_mean and sapo.",
        choices=(AUTO, *AGGREGATIONS),
    )
    loss_scale_factor: float | None = key(
        None, "The constant divisor of seq-mean-token-sum-norm; null is data.max_response_length.", above=0
    )
    clip_ratio: float = key(0.2, "PPO's clip range: how far the importance ratio may move from 1.", at_least=0)
    clip_ratio_low: float = key(
        "${.clip_ratio}", "The lower clip range: the importance ratio is clipped at 1 - clip_ratio_low.", at_least=0
    )
    clip_ratio_high: float = key(
        "${.clip_ratio}", "The upper clip range: the importance ratio is clipped at 1 + clip_ratio_high.", at_least=0
    )
    clip_ratio_c: float = key(
        3.0, "Dual-clip PPO's cap on the importance ratio where the advantage is negative.", above=1
    )
    tau_pos: float = key(1.0, "SAPO's gate temperature for positive advantages.", above=0)
    tau_neg: float = key(1.05, "SAPO's gate temperature for negative advantages.", above=0)
    entropy_coeff: float = key(0.0, "The coefficient of the entropy bonus.")
    use_kl_loss: bool = key(False, "Add the KL divergence from the reference policy to the loss.")
    kl_loss_coef: float = key(0.001, "The coefficient of the KL loss.", at_least=0)
    kl_loss_type: str = key("low_var_kl", "The KL estimator of the KL loss.", choices=KL_ESTIMATORS)


@dataclass
class RoleModelConfig(LoraSettings):
    """The `model` section of a trained role other than the actor."""

    path: str | None = key(None, "The Hugging Face model that this role starts from; null is model.path.")


@dataclass
class CriticConfig(TrainedRoleConfig):
    """The `critic` section: PPO's value model."""

    model: RoleModelConfig = section(RoleModelConfig)
    optim: OptimConfig = section(OptimConfig, lr=1e-5)
    ppo_mini_batch_size: int = key(
        "${actor.ppo_mini_batch_size}",
        "Prompts in a mini-batch of the critic, which is one optimizer step.",
        at_least=1,
    )
    ppo_epochs: int = key(
        "${actor.ppo_epochs}", "The number of the critic's optimization passes over each batch.", at_least=1
    )
    loss_agg_mode: str = key(
        "${actor.loss_agg_mode}",
        "How the token losses of the value loss are aggregated.",
        choices=(AUTO, *AGGREGATIONS),
    )
    cliprange_value: float = key(
        0.5, "The value loss's clip range: how far a value may move from its old estimate.", at_least=0
    )
    n_gpus_per_node: int = key(
        0, "Ranks on each node of the critic's own pool; 0 colocates the critic with the actor.", at_least=0
    )
    nnodes: int = key(1, "The number of nodes in the critic's own pool.", at_least=1)


@dataclass
class TeacherConfig(FrozenRoleConfig):
    """The `teacher` section: the distillation teacher, on this run's workers or behind an endpoint."""

    path: str | None = key(None, "The Hugging Face model to distill from; null is the actor's initial weights.")
    endpoint: TeacherEndpointConfig = section(TeacherEndpointConfig)


@dataclass
class ValidationSamplingConfig:
    """The `rollout.val_kwargs` section: sampling parameters for validation."""

    n: int = key(1, "The number of responses to each validation prompt.", at_least=1, at_most=MAX_SAMPLES)
    do_sample: bool | None = key(
        None, "Sample in validation, or if false decode greedily; null samples if another val_kwargs key asks for it."
    )
    temperature: float | None = key(
        None, "The sampling temperature in validation, with do_sample; null is rollout.temperature.", at_least=0
    )
    top_p: float = key(1.0, "The top-p (nucleus) threshold in validation, with do_sample.", above=0, at_most=1)
    top_k: int = key(-1, "The top-k limit in validation, with do_sample; -1 or 0 is no limit.", at_least=-1)


@dataclass
class EngineOptions:
    """The `rollout.engine_kwargs` section: options that go straight to an inference engine."""

    vllm: dict[str, Any] = key({}, "Keyword arguments for vLLM's AsyncEngineArgs.")
    sglang: dict[str, Any] = key({}, "Keyword arguments for SGLang's ServerArgs.")


@dataclass
class RolloutConfig:
    """The `rollout` section: the inference engine, sampling parameters, placement and weight sync."""

    name: str = key(
        AUTO, "The inference engine that generates rollouts.", choices=(AUTO, "hf", "vllm", "sglang", "remote")
    )
    python: str | None = key(None, "The Python interpreter of the engine's own environment; null is the trainer's.")
    n: int = key(1, "The number of responses sampled for each prompt: the group size.", at_least=1, at_most=MAX_SAMPLES)
    temperature: float = key(1.0, "The sampling temperature in training, or the first value of its schedule.", above=0)
    temperature_schedule: str = key(
        AUTO,
        "The schedule of the sampling temperature; auto is linear if final_temperature is set.",
        choices=(AUTO, "constant", "linear", "cosine"),
    )
    final_temperature: float | None = key(None, "The temperature that the schedule reaches at the last step.", above=0)
    top_p: float = key(
        1.0,
        "Top-p (nucleus) sampling: sample from the likeliest tokens that hold this much probability.",
        above=0,
        at_most=1,
    )
    top_k: int = key(
        -1, "Top-k sampling: sample from this many of the likeliest tokens; -1 or 0 is no limit.", at_least=-1
    )
    stop_token_ids: list[int] = key([], "Token ids that end a response, in addition to the model's EOS tokens.")
    ignore_eos: bool = key(False, "Keep generating past the model's EOS tokens.")
    max_model_len: int | None = key(
        None,
        "The maximum number of tokens in a prompt plus its response; null adds no limit to those of data.",
        at_least=3,
        at_most=MAX_TOKENS,
    )
    max_num_seqs: int = key(
        256, "The maximum number of sequences that one replica decodes at once.", at_least=1, at_most=MAX_SAMPLES
    )
    gpu_memory_utilization: float | int | str = key(
        AUTO,
        "The engine's fraction of device memory; auto is 0.5 if colocated, and 0.8 if disaggregated.",
        choices=(AUTO,),
        above=0,
        at_most=1,
    )
    per_request_seed: bool = key(
        True, "Seed each request. False lets SGLang use its faster sampler, which is not reproducible."
    )
    tensor_model_parallel_size: int = key(1, "The tensor-parallel (TP) size of one vLLM or SGLang replica.", at_least=1)
    n_gpus_per_node: int = key(
        0, "Devices on each node of a disaggregated rollout pool; 0 colocates the engine with the actor.", at_least=0
    )
    nnodes: int = key(1, "The number of nodes in the disaggregated rollout pool.", at_least=1)
    free_cache_engine: bool = key(
        True, "Put a colocated engine to sleep, freeing its device memory, while other roles work."
    )
    weight_transport: str = key(
        "broadcast", "How weight sync reaches a disaggregated rollout pool.", choices=("broadcast", "files")
    )
    update_weights_bucket_megabytes: float = key(
        256.0, "The size of the buckets in which weight sync sends tensors.", above=0
    )
    merge_lora: bool = key(
        False, "Merge LoRA into the base weights for weight sync, even if the engine could load the adapter."
    )
    probe_tolerance: float | str = key(
        AUTO,
        "The largest mean absolute gap between the engine's and the trainer's log-probs on a probe text.",
        choices=(AUTO,),
        above=0,
    )
    max_staleness: int = key(
        0,
        "Asynchronous off-policy RL: how many updates a rollout's weights may lag training by; 0 is synchronous.",
        at_least=0,
    )
    correct_staleness: bool = key(
        True, "Apply truncated importance sampling (TIS) to the loss of stale, off-policy tokens."
    )
    speculation: SpeculationConfig = section(SpeculationConfig)
    remote: RemoteConfig = section(RemoteConfig)
    multi_turn: MultiTurnConfig = section(MultiTurnConfig)
    agent: AgentConfig = section(AgentConfig)
    engine_kwargs: EngineOptions = section(EngineOptions)
    val_kwargs: ValidationSamplingConfig = section(ValidationSamplingConfig)


@dataclass
class KLControlConfig:
    """The `algorithm.kl_ctrl` section: the coefficient of the KL penalty in the reward."""

    type: str = key(
        "fixed",
        "The KL controller, which sets the coefficient of the KL penalty in the reward.",
        choices=("fixed", "adaptive"),
    )
    kl_coef: float = key(
        0.001, "The coefficient of the KL penalty in the reward, or its first value under adaptive control.", at_least=0
    )
    target_kl: float = key(0.1, "The KL divergence that the adaptive KL controller aims at.", above=0)
    horizon: int = key(10000, "The number of responses over which the adaptive KL controller adapts.", at_least=1)


@dataclass
class FilterGroupsConfig:
    """The `algorithm.filter_groups` section: DAPO's dynamic sampling."""

    enable: bool = key(
        False, "Use DAPO's dynamic sampling: replace the groups whose responses all have the same metric."
    )
    metric: str = key(
        "acc",
        "The value that must differ within a group for dynamic sampling to keep the group.",
        choices=("acc", "score", "seq_reward", "seq_final_reward"),
    )
    max_num_gen_batches: int = key(
        0, "The most generation batches that any group filter may draw for a step; 0 or -1 is no limit.", at_least=-1
    )


@dataclass
class RolloutCorrectionConfig:
    """The `algorithm.rollout_correction` section: corrections for the mismatch of engine and trainer."""

    rollout_is: str | None = key(
        None,
        "Truncated importance sampling (TIS): weight the loss by trainer / engine probability, at this level.",
        choices=("token", "sequence"),
    )
    rollout_is_threshold: str = key(
        "2.0", "The bounds on importance weights: HIGH truncates them; LOW_HIGH masks those outside the range."
    )
    rollout_is_batch_normalize: bool = key(False, "Divide the importance weights by their mean.")
    bypass_mode: bool = key(False, "Use the engine's log-probs as the old log-probs, in place of the trainer's.")
    loss_type: str = key("ppo_clip", "The policy loss under bypass_mode.", choices=("ppo_clip", "reinforce"))


@dataclass
class PrimeConfig(TrainedRoleConfig):
    """The `algorithm.prime` section: PRIME's implicit process reward model (PRM), and how its rewards are used."""

    model: RoleModelConfig = section(RoleModelConfig)
    optim: OptimConfig = section(OptimConfig, clip_grad=10.0, weight_decay=0.0)
    ppo_mini_batch_size: int = key(
        "${actor.ppo_mini_batch_size}",
        "Prompts in a mini-batch of the implicit PRM, which is one optimizer step.",
        at_least=1,
    )
    beta: float = key(0.05, "PRIME's beta, which scales the log-ratio to the reference into a process reward.", above=0)
    process_coef: float = key(5.0, "The coefficient of PRIME's process rewards.", at_least=0)
    outcome_coef: float = key(5.0, "The coefficient of PRIME's outcome rewards.", at_least=0)
    accuracy_lower_bound: float = key(0.2, "PRIME keeps the groups whose mean accuracy is at least this.")
    accuracy_upper_bound: float = key(0.8, "PRIME keeps the groups whose mean accuracy is at most this.")


@dataclass
class AlgorithmConfig:
    """The `algorithm` section: the dataflow, the advantage estimator, and each algorithm's own keys."""

    name: str | None = key(
        None, "The preset, which sets the keys that make an algorithm. algorithm=NAME is short for this key."
    )
    dataflow: str = key(
        DEFAULT_DATAFLOW,
        "The dataflow: the function that holds the algorithm's training loop.",
        choices=tuple(ALGORITHMS),
        importable=True,
    )
    dataflow_kwargs: dict[str, Any] = key({}, "Keyword arguments for a custom dataflow.")
    adv_estimator: str = key("gae", "The advantage estimator.", choices=ESTIMATORS, importable=True)
    adv_kwargs: dict[str, Any] = key({}, "Keyword arguments for a custom advantage estimator.")
    norm_adv_by_std_in_grpo: bool = key(
        True, "Divide GRPO's advantages by the group's standard deviation. Dr. GRPO turns this off."
    )
    gamma: float = key(1.0, "The discount factor.", at_least=0, at_most=1)
    lam: float = key(1.0, "GAE's lambda.", at_least=0, at_most=1)
    use_kl_in_reward: bool = key(False, "Subtract a KL penalty to the reference policy from each token's reward.")
    kl_penalty: str = key("kl", "The KL estimator of the KL penalty in the reward.", choices=KL_ESTIMATORS)
    kl_ctrl: KLControlConfig = section(KLControlConfig)
    filter_groups: FilterGroupsConfig = section(FilterGroupsConfig)
    rollout_correction: RolloutCorrectionConfig = section(RolloutCorrectionConfig)
    dpo_beta: float = key(0.1, "DPO's beta, for the dpo and spin algorithms.", above=0)
    ref_update_freq: int = key(
        10, "Steps between SPIN's copies of the actor into the reference; -1 is never.", at_least=-1
    )
    sppo_eta: float = key(
        1.0, "SPPO's eta, which scales the target log-ratio and sharpens the soft mean of the rewards.", above=0
    )
    prime: PrimeConfig = _section_following_actor(PrimeConfig)
    dpo: DPOConfig = section(DPOConfig)
    kto: KTOConfig = section(KTOConfig)
    rm: RMConfig = section(RMConfig)
    distill: DistillConfig = section(DistillConfig)


@dataclass
class MonitorConfig:
    """The `trainer.monitor` section: the HTTP server for Prometheus and health probes."""

    port: int | None = key(
        None,
        "Serve /metrics, /healthz and /readyz on this port; 0 takes a free one, and null serves nothing.",
        at_least=0,
        at_most=65535,
    )
    host: str = key("127.0.0.1", "The address that the monitor listens on. The monitor has no authentication.")
    stall_timeout: float = key(1800.0, "The health probes fail after this many seconds with no finished step.", above=0)


@dataclass
class TrainerConfig:
    """The `trainer` section: the run's length, devices, fault tolerance, logging, validation and checkpoints."""

    project_name: str = key("verl_examples", "The project's name, for the default run directory and the loggers.")
    experiment_name: str = key("gsm8k", "The experiment's name, for the default run directory and the loggers.")
    default_local_dir: str = key(
        "checkpoints/${.project_name}/${.experiment_name}",
        "The run directory, which holds the checkpoints, metrics and logs.",
    )
    total_epochs: int | None = key(
        None,
        "Epochs to train; null is what total_training_steps needs, or else 30, or 4 on supervised data.",
        at_least=1,
    )
    total_training_steps: int | None = key(None, "Steps to train; null is as many as total_epochs holds.", at_least=1)
    critic_warmup: int = key(
        0, "The first step at which the actor is updated. Earlier steps train only the critic.", at_least=0
    )
    seed: int = key(0, "The random seed of the data order and of sampling.", at_least=0)
    launcher: str = key(
        "ray",
        "How workers start: as Ray actors, or with local as one worker inside this process.",
        choices=("ray", "local"),
    )
    device: str = key(
        AUTO,
        "The hardware platform of the workers.",
        choices=(AUTO, "cpu", "cuda", "rocm", "npu", *find_vendor_platforms()),
    )
    nnodes: int = key(1, "The number of nodes in the trainer's pool.", at_least=1)
    n_gpus_per_node: int | str = key(
        AUTO,
        "Ranks on each node of the trainer's pool; auto is one for each GPU, or 1 on a CPU.",
        choices=(AUTO,),
        at_least=1,
    )
    worker_timeout: float = key(3600.0, "Seconds that a worker may take to finish one call.", above=0)
    heartbeat_timeout: float = key(60.0, "Seconds without a heartbeat after which a worker counts as lost.", above=0)
    max_restarts: int = key(3, "The most consecutive retries after a lost worker, engine or batch.", at_least=0)
    retry_backoff: float = key(
        1.0, "Seconds to wait before a failed batch is drawn again. The wait doubles with each retry.", at_least=0
    )
    logger: Any = key(
        ["console"], "The loggers, in addition to metrics.jsonl: any of console, tensorboard, wandb and mlflow."
    )
    log_format: str = key(
        "text", "The console's format; json writes one object on each line.", choices=("text", "json")
    )
    monitor: MonitorConfig = section(MonitorConfig)
    val_before_train: bool = key(True, "Validate before training, as step 0.")
    val_only: bool = key(False, "Validate once, and stop without training.")
    test_freq: int | None = key(
        None,
        "Steps between validations. The last step is validated too; null is only that, and -1 is not even that.",
        at_least=-1,
    )
    best_metric: str | None = key(
        None, "The metric that selects best_model; null is the mean of val-core, or validation/loss."
    )
    log_val_generations: int = key(
        0, "The number of validation responses to show at the end, from before and after training.", at_least=0
    )
    val_samples: ValidationSamplesConfig = section(ValidationSamplesConfig)
    rollout_data_dir: str | None = key(None, "A directory to write each step's rollouts to.")
    profile_steps: list[int] | None = key(
        None, "Profile these steps, and write a trace of the driver and all workers for each."
    )
    save_freq: int | None = key(
        None, "Steps between checkpoints; null saves every ten minutes, and -1 never saves.", at_least=-1
    )
    max_actor_ckpt_to_keep: int | None = key(
        None, "Keep this many of the latest checkpoints; null keeps all, but only two of the timed ones.", at_least=1
    )
    max_critic_ckpt_to_keep: int | None = key(
        None, "Raises max_actor_ckpt_to_keep if it is larger, since one checkpoint holds every role.", at_least=1
    )
    keep_every: int | None = key(None, "Also keep the checkpoints whose step is a multiple of this.", at_least=1)
    keep_best: bool = key(True, "Write best_model, and keep the checkpoint with the best validation score.")
    final_model: bool = key(True, "Export the actor to final_model when the run finishes.")
    resume_mode: str = key(
        AUTO,
        "Which checkpoint to resume from; auto takes the latest in the run directory.",
        choices=(AUTO, "disable", "resume_path"),
    )
    resume_from_path: str | None = key(None, "A global_step_N directory to resume from.")


@dataclass
class Config:
    """The whole config of a run, by section. Build one with `load_config`."""

    data: DataConfig = section(DataConfig)
    model: ModelConfig = section(ModelConfig)
    actor: ActorConfig = section(ActorConfig)
    ref: FrozenRoleConfig = _section_following_actor(FrozenRoleConfig, "ppo_max_token_len_per_gpu")
    critic: CriticConfig = _section_following_actor(CriticConfig, "freeze_vision_tower")
    teacher: TeacherConfig = _section_following_actor(TeacherConfig)
    rollout: RolloutConfig = section(RolloutConfig)
    algorithm: AlgorithmConfig = section(AlgorithmConfig)
    reward: RewardConfig = section(RewardConfig)
    trainer: TrainerConfig = section(TrainerConfig)
    plan: PlanConfig = section(PlanConfig)
    doctor: DoctorConfig = section(DoctorConfig)
    export: ExportConfig = section(ExportConfig)
    eval: EvalConfig = section(EvalConfig)
    serve: ServeConfig = section(ServeConfig)
    host: HostConfig = section(HostConfig)
    # Not a key: a `Provenance`, which says where each value came from. `dataclasses.replace` keeps an InitVar.
    provenance: InitVar[Any] = None

    def __post_init__(self, provenance: Any) -> None:
        vars(self)["provenance"] = provenance


def max_rollout_length(config: Config, prompt_length: int) -> int:
    """The maximum number of tokens in a prompt of `prompt_length` plus its response."""
    return min(prompt_length + config.data.max_response_length, config.rollout.max_model_len or 2 * MAX_TOKENS)


def uses_rollout(config: Config) -> bool:
    """Whether training generates: for its batches, or on supervised data for samples at each validation."""
    return not is_supervised(config.data) or config.trainer.val_samples.enable
