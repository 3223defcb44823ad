"""Every key. A default that changes the mathematics is verl 0.9.1's; one that changes only speed is `auto`."""

from dataclasses import InitVar, dataclass, field, fields
from typing import Any

from verl_like.config.algorithms import ALGORITHMS, GROUP_ESTIMATORS
from verl_like.config.keys import AUTO, MOST_SAMPLES, MOST_TOKENS, key, section
from verl_like.config.sections.episodes import AgentConfig, MultiTurnConfig, RewardMixConfig
from verl_like.config.sections.serving import HostConfig, RemoteConfig, ServeConfig, SpeculationConfig
from verl_like.config.sections.stages import (
    DistillConfig,
    DPOConfig,
    EvalConfig,
    ExportConfig,
    KTOConfig,
    RMConfig,
    TeacherEndpoint,
    ValidationSamplesConfig,
)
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
    train_files: Any = key(None, "A Parquet, JSON or JSON Lines file, or a list of them.")
    val_files: Any = key(None, "Held-out files, likewise.")
    kind: str = key(AUTO, "What a row holds; auto is what the algorithm trains on.", choices=(AUTO, *DATA_KINDS))
    prompt_key: str = key("prompt", "The column that holds the prompt.")
    response_key: str | None = key(None, "The one with a given answer or demonstration, if it has no usual name.")
    prompt_dict_keys: list[str] | None = key(None, "Where the prompt lies inside its column.")
    response_dict_keys: list[str] | None = key(None, "Likewise for the answer.")
    messages_key: str = key("messages", "The column that holds a whole conversation.")
    image_key: str = key("images", "The column that holds its images.")
    train_batch_size: int = key(1024, "Prompts in a step.", at_least=1)
    gen_batch_size: int | None = key(None, "Prompts in each of a filter's max_num_gen_batches.", at_least=1)
    max_prompt_length: int = key(512, "Tokens in a prompt, template included.", at_least=1, at_most=MOST_TOKENS)
    max_response_length: int = key(512, "Tokens in a response.", at_least=1, at_most=MOST_TOKENS)
    max_length: int = key(
        1024, "Tokens in a prompt with its given answer or demonstration.", at_least=2, at_most=MOST_TOKENS
    )
    filter_overlong_prompts: bool = key(False, "Drop rows whose prompt is too long.")
    truncation: str = key("error", "Or else, what to cut from them.", choices=("error", "left", "right", "middle"))
    shuffle: bool = key(True, "Take the rows in a new order each epoch.")
    val_max_samples: int = key(-1, "Validate on a fixed random subset of this size; -1 is all.", at_least=-1)
    apply_chat_template_kwargs: dict[str, Any] = key({}, "Passed to the chat template.")
    mm_processor_kwargs: dict[str, Any] = key({}, "Passed to the model's image processor.")


def is_supervised(data: DataConfig) -> bool:
    """Whether the rows hold the responses to train on. Otherwise the policy samples them."""
    return data.kind in SUPERVISED_KINDS


@dataclass
class LoraKeys:
    lora_rank: int = key(0, "Train a LoRA adapter of this rank; 0 trains every weight.", at_least=0)
    lora_alpha: float = key(16.0, "The adapter is scaled by alpha / rank.", above=0)
    target_modules: Any = key("all-linear", "What it adapts: all-linear, a list of names, or a pattern.")
    exclude_modules: Any = key(None, "What it leaves out: a list of names, or a pattern.")
    lora_init: str = key("kaiming", "How A is drawn: PEFT's way, or Xavier's normal.", choices=("kaiming", "xavier"))
    lora_adapter_path: str | None = key(None, "A PEFT adapter to start from. Its own settings replace those above.")


def has_lora(keys: LoraKeys) -> bool:
    return bool(keys.lora_rank or keys.lora_adapter_path)


@dataclass
class ModelConfig(LoraKeys):
    path: str | None = key(None, "A Hugging Face model: its name on the Hub, or a directory.")
    revision: str | None = key(None, "On the Hub, its commit, tag or branch; null is the latest.")
    dtype: str = key(AUTO, "Of compute, generation and exports.", choices=(AUTO, "bfloat16", "float32"))
    enable_gradient_checkpointing: bool | str = key(AUTO, "Recompute activations.", choices=(AUTO, True, False))
    custom_chat_template: str | None = key(None, "A Jinja chat template, or the path of one.")
    override_config: dict[str, Any] = key({}, "Replaces entries of the model's config.json.")
    trust_remote_code: bool = key(False, "Run the model repository's own code.")


@dataclass
class OptimConfig:
    lr: float = key(1e-6, "AdamW's learning rate.", at_least=0)
    betas: list[float] = key([0.9, 0.999], "AdamW's two decay rates.")
    eps: float = key(1e-8, "AdamW's epsilon.", above=0)
    weight_decay: float = key(0.01, "AdamW's weight decay.", at_least=0)
    clip_grad: float = key(1.0, "The largest gradient norm.", above=0)
    lr_scheduler_type: str = key("constant", "The schedule after warm-up.", choices=("constant", "cosine"))
    lr_warmup_steps: int | None = key(-1, "Steps of linear warm-up; -1 leaves it to the ratio.", at_least=-1)
    lr_warmup_steps_ratio: float = key(0.0, "Warm-up as a share of all steps.", at_least=0, at_most=1)
    min_lr_ratio: float = key(0.0, "Where the cosine ends, as a share of lr.", at_least=0, at_most=1)


@dataclass
class MegatronConfig:
    tensor_model_parallel_size: int = key(1, "Workers that split each matrix.", at_least=1)
    sequence_parallel: bool = key(True, "They split the tokens between the matrices too.")
    pipeline_model_parallel_size: int = key(1, "Stages. They need not divide the layers.", at_least=1)
    virtual_pipeline_model_parallel_size: int | None = key(None, "Runs of layers on each stage.", at_least=1)
    expert_tensor_parallel_size: int | None = key(1, "Workers that split each expert; null is the first.", at_least=1)
    transformer_engine: bool | str = key(AUTO, "Use its layers; auto if it imports.", choices=(AUTO, True, False))
    fp8: str | None = key(None, "Its format for matrix products in FP8.", choices=("e4m3", "hybrid"))
    override_transformer_config: dict[str, Any] = key({}, "Passed to Megatron's TransformerConfig.")
    use_dist_checkpointing: bool | None = key(None, "Start from dist_checkpointing_path; null, if that is set.")
    dist_checkpointing_path: str | None = key(None, "A distributed checkpoint of Megatron's, with this role's weights.")


@dataclass
class FrozenConfig:
    """A model that is only run."""

    strategy: str = key("fsdp", "The backend. fsdp means FSDP2.", choices=("fsdp", "fsdp2", "megatron"))
    ppo_max_token_len_per_gpu: int | str = key(AUTO, "A worker's tokens in a micro-batch.", choices=(AUTO,), at_least=1)
    fsdp_size: int = key(-1, "FSDP: workers that hold one copy between them; -1 is all.", at_least=-1)
    context_parallel_size: int = key(1, "Workers that split a micro-batch's tokens.", at_least=1)
    context_parallel_mode: str = key("ulysses", "How they attend.", choices=("ulysses", "ring"))
    expert_parallel_size: int = key(1, "Workers that split a layer's experts.", at_least=1)
    param_offload: bool = key(False, "The weights wait on the host while another role has the device.")
    megatron: MegatronConfig = section(MegatronConfig)


@dataclass
class TrainedConfig(FrozenConfig):
    """A model that is updated."""

    optim: OptimConfig = section(OptimConfig)
    optimizer_offload: bool = key(False, "The optimizer's state lives on the host.")
    freeze_vision_tower: bool = key(False, "Train a vision-language model without its image encoder.")
    ppo_mini_batch_size: int = key(256, "Prompts in an optimizer step, up to the whole batch.", at_least=1)
    ppo_epochs: int = key(1, "Passes over each batch.", at_least=1)


def _beside_the_actor(kind: type, *more: str) -> Any:
    """A role whose backend and layout are the actor's, unless they are set."""

    def following(prefix: str, names: list[str]) -> dict[str, Any]:
        return {name: f"${{{prefix}.{name}}}" for name in names}

    shared = ["strategy", "fsdp_size", "context_parallel_size", "context_parallel_mode", "expert_parallel_size", *more]
    own = ("override_transformer_config", "use_dist_checkpointing", "dist_checkpointing_path")
    megatron = [entry.name for entry in fields(MegatronConfig) if entry.name not in own]
    return field(
        default_factory=lambda: kind(
            **following("actor", shared), megatron=MegatronConfig(**following("actor.megatron", megatron))
        )
    )


@dataclass
class PolicyLossConfig:
    loss_mode: str = key("vanilla", "The policy loss.", choices=POLICY_LOSSES, importable=True)
    kwargs: dict[str, Any] = key({}, "Passed to a loss of your own.")


@dataclass
class ActorConfig(TrainedConfig):
    policy_loss: PolicyLossConfig = section(PolicyLossConfig)
    loss_agg_mode: str = key(AUTO, "token-mean, unless the loss is per sequence.", choices=(AUTO, *AGGREGATIONS))
    loss_scale_factor: float | None = key(None, "The divisor of -sum-norm; null is max_response_length.", above=0)
    clip_ratio: float = key(0.2, "How far the ratio may move from 1.", at_least=0)
    clip_ratio_low: float = key("${.clip_ratio}", "Downwards.", at_least=0)
    clip_ratio_high: float = key("${.clip_ratio}", "Upwards.", at_least=0)
    clip_ratio_c: float = key(3.0, "Dual clip: the largest ratio under a negative advantage.", above=1)
    tau_pos: float = key(1.0, "SAPO's gate temperature for positive advantages.", above=0)
    tau_neg: float = key(1.05, "And for negative ones.", above=0)
    entropy_coeff: float = key(0.0, "The weight of the entropy bonus.")
    use_kl_loss: bool = key(False, "Add the KL to the reference to the loss.")
    kl_loss_coef: float = key(0.001, "Its weight.", at_least=0)
    kl_loss_type: str = key("low_var_kl", "Its estimator.", choices=KL_ESTIMATORS)


@dataclass
class RoleModelConfig(LoraKeys):
    path: str | None = key(None, "Where this role starts from; null is model.path.")


@dataclass
class CriticConfig(TrainedConfig):
    model: RoleModelConfig = section(RoleModelConfig)
    optim: OptimConfig = section(OptimConfig, lr=1e-5)
    ppo_mini_batch_size: int = key("${actor.ppo_mini_batch_size}", "Prompts in an optimizer step.", at_least=1)
    ppo_epochs: int = key("${actor.ppo_epochs}", "Passes over each batch.", at_least=1)
    loss_agg_mode: str = key("${actor.loss_agg_mode}", "As the actor's.", choices=(AUTO, *AGGREGATIONS))
    cliprange_value: float = key(0.5, "How far a value may move from its old estimate.", at_least=0)
    n_gpus_per_node: int = key(0, "Workers in a pool of its own; 0 shares the actor's.", at_least=0)
    nnodes: int = key(1, "Nodes in that pool.", at_least=1)


@dataclass
class TeacherConfig(FrozenConfig):
    path: str | None = key(None, "The model to distil; null is the actor as it started.")
    endpoint: TeacherEndpoint = section(TeacherEndpoint)


@dataclass
class ValidationSamplingConfig:
    n: int = key(1, "Samples of each held-out prompt.", at_least=1, at_most=MOST_SAMPLES)
    do_sample: bool | None = key(None, "False decodes greedily; null samples if another of these keys asks for it.")
    temperature: float | None = key(None, "With do_sample; null is rollout.temperature.", at_least=0)
    top_p: float = key(1.0, "With do_sample.", above=0, at_most=1)
    top_k: int = key(-1, "With do_sample.", at_least=-1)


@dataclass
class EngineOptions:
    vllm: dict[str, Any] = key({}, "Passed to vLLM's AsyncEngineArgs.")
    sglang: dict[str, Any] = key({}, "Passed to SGLang's ServerArgs.")


@dataclass
class RolloutConfig:
    name: str = key(AUTO, "The generation engine.", choices=(AUTO, "hf", "vllm", "sglang", "remote"))
    python: str | None = key(None, "The interpreter of the engine's own environment; null is the trainer's.")
    n: int = key(1, "Samples of each prompt.", at_least=1, at_most=MOST_SAMPLES)
    temperature: float = key(1.0, "Of training samples; where a schedule starts.", above=0)
    temperature_schedule: str = key(
        AUTO, "How it moves; auto is linear, given an end.", choices=(AUTO, "constant", "linear", "cosine")
    )
    final_temperature: float | None = key(None, "Where a schedule ends, at the last step.", above=0)
    top_p: float = key(1.0, "Sample from the likeliest tokens that hold this mass.", above=0, at_most=1)
    top_k: int = key(-1, "Sample from this many tokens; -1 or 0 is all.", at_least=-1)
    stop_token_ids: list[int] = key([], "Ids that end a response, beside the model's own.")
    ignore_eos: bool = key(False, "Leave the model's own out.")
    max_model_len: int | None = key(
        None, "Tokens in a prompt with its response; null is no further limit.", at_least=3, at_most=MOST_TOKENS
    )
    max_num_seqs: int = key(256, "Sequences that a replica decodes at once.", at_least=1, at_most=MOST_SAMPLES)
    gpu_memory_utilization: float | int | str = key(
        AUTO, "The engine's share of a device: 0.5, or 0.8 in a pool of its own.", choices=(AUTO,), above=0, at_most=1
    )
    per_request_seed: bool = key(True, "False lets SGLang use its faster sampler, whose samples do not repeat.")
    tensor_model_parallel_size: int = key(1, "Devices that share one replica of vLLM or SGLang.", at_least=1)
    n_gpus_per_node: int = key(0, "Workers in a pool of its own; 0 shares the actor's.", at_least=0)
    nnodes: int = key(1, "Nodes in that pool.", at_least=1)
    free_cache_engine: bool = key(True, "On a shared pool, the engine gives up its memory while others work.")
    weight_transport: str = key("broadcast", "How weights reach a pool of its own.", choices=("broadcast", "files"))
    update_weights_bucket_megabytes: float = key(256.0, "Weights move in buckets of this size.", above=0)
    merge_lora: bool = key(False, "Send merged weights even to an engine that could load the adapter.")
    probe_tolerance: float | str = key(AUTO, "How far engine and trainer may differ.", choices=(AUTO,), above=0)
    max_staleness: int = key(0, "Updates by which generation may run ahead of training; 0 takes turns.", at_least=0)
    correct_staleness: bool = key(True, "Weigh the loss of a stale token by its probability now over that then.")
    speculation: SpeculationConfig = section(SpeculationConfig)
    remote: RemoteConfig = section(RemoteConfig)
    multi_turn: MultiTurnConfig = section(MultiTurnConfig)
    agent: AgentConfig = section(AgentConfig)
    engine_kwargs: EngineOptions = section(EngineOptions)
    val_kwargs: ValidationSamplingConfig = section(ValidationSamplingConfig)


@dataclass
class KLControlConfig:
    type: str = key("fixed", "How the weight of the KL in the reward moves.", choices=("fixed", "adaptive"))
    kl_coef: float = key(0.001, "Its first value.", at_least=0)
    target_kl: float = key(0.1, "What adaptive control aims at.", above=0)
    horizon: int = key(10000, "Samples over which it adapts.", at_least=1)


@dataclass
class FilterGroupsConfig:
    enable: bool = key(False, "Dynamic sampling: replace groups whose samples all agree.")
    metric: str = key("acc", "What must differ.", choices=("acc", "score", "seq_reward", "seq_final_reward"))
    max_num_gen_batches: int = key(0, "Batches that any filter may draw for a step; 0 or -1 is no limit.", at_least=-1)


@dataclass
class RolloutCorrectionConfig:
    rollout_is: str | None = key(None, "Weigh the loss by trainer / engine probability.", choices=("token", "sequence"))
    rollout_is_threshold: str = key("2.0", "HIGH truncates the weights; LOW_HIGH masks those outside the range.")
    rollout_is_batch_normalize: bool = key(False, "Divide the weights by their mean.")
    bypass_mode: bool = key(False, "Compare with the engine's log-probs, in place of the trainer's old ones.")
    loss_type: str = key("ppo_clip", "The policy loss under bypass_mode.", choices=("ppo_clip", "reinforce"))


@dataclass
class PrimeConfig(TrainedConfig):
    """PRIME's implicit process reward model, and how its rewards are used."""

    model: RoleModelConfig = section(RoleModelConfig)
    optim: OptimConfig = section(OptimConfig, clip_grad=10.0, weight_decay=0.0)
    ppo_mini_batch_size: int = key("${actor.ppo_mini_batch_size}", "Prompts in an optimizer step.", at_least=1)
    beta: float = key(0.05, "Scales the log-ratio to the reference into a reward.", above=0)
    process_coef: float = key(5.0, "The weight of process rewards.", at_least=0)
    outcome_coef: float = key(5.0, "The weight of outcome rewards.", at_least=0)
    accuracy_lower_bound: float = key(0.2, "Keep groups whose mean accuracy is at least this.")
    accuracy_upper_bound: float = key(0.8, "And at most this.")


@dataclass
class AlgorithmConfig:
    name: str | None = key(None, "The preset; algorithm=NAME sets it.")
    dataflow: str = key("ppo", "The function that runs the job.", choices=tuple(ALGORITHMS), importable=True)
    dataflow_kwargs: dict[str, Any] = key({}, "Passed to a dataflow of your own.")
    adv_estimator: str = key("gae", "The advantage estimator.", choices=ESTIMATORS, importable=True)
    adv_kwargs: dict[str, Any] = key({}, "Passed to an estimator of your own.")
    norm_adv_by_std_in_grpo: bool = key(True, "Divide by the group's deviation.")
    gamma: float = key(1.0, "The discount.", at_least=0, at_most=1)
    lam: float = key(1.0, "GAE's lambda.", at_least=0, at_most=1)
    use_kl_in_reward: bool = key(False, "Take the KL to the reference from each token's reward.")
    kl_penalty: str = key("kl", "Its estimator.", choices=KL_ESTIMATORS)
    kl_ctrl: KLControlConfig = section(KLControlConfig)
    filter_groups: FilterGroupsConfig = section(FilterGroupsConfig)
    rollout_correction: RolloutCorrectionConfig = section(RolloutCorrectionConfig)
    dpo_beta: float = key(0.1, "DPO's beta, in dpo and spin.", above=0)
    ref_update_freq: int = key(10, "SPIN: steps between refreshes of the reference; -1 is never.", at_least=-1)
    sppo_eta: float = key(1.0, "SPPO: scales the target, and sharpens the soft mean.", above=0)
    prime: PrimeConfig = _beside_the_actor(PrimeConfig)
    dpo: DPOConfig = section(DPOConfig)
    kto: KTOConfig = section(KTOConfig)
    rm: RMConfig = section(RMConfig)
    distill: DistillConfig = section(DistillConfig)


@dataclass
class CustomRewardConfig:
    path: str | None = key(None, "A Python file with your reward function; null uses the built-in scorers.")
    name: str = key("compute_score", "The function in it.")
    reward_kwargs: dict[str, Any] = key({}, "Passed to it.")


@dataclass
class OverlongConfig:
    enable: bool = key(False, "DAPO's penalty for responses near the length limit.")
    len: int | None = key(None, "Tokens over which it grows; null is a fifth of the limit.", at_least=1)
    penalty_factor: float = key(1.0, "Its size at the limit.", at_least=0)


@dataclass
class RewardConfig(RewardMixConfig):
    custom_reward_function: CustomRewardConfig = section(CustomRewardConfig)
    required: bool | str = key(
        AUTO, "Refuse a row that nothing scores; auto, if rewards train.", choices=(AUTO, True, False)
    )
    overlong_buffer: OverlongConfig = section(OverlongConfig)
    num_workers: int | str = key(
        AUTO, "Scoring processes; 0 scores in the driver.", choices=(AUTO,), at_least=0, at_most=1024
    )
    timeout: float = key(300.0, "Seconds for one score.", above=0)
    max_failure_share: float = key(0.5, "Stop when more of a batch than this has no score.", at_least=0, at_most=1)


@dataclass
class MonitorConfig:
    port: int | None = key(None, "Serve /metrics, /healthz and /readyz here; 0 is any.", at_least=0, at_most=65535)
    host: str = key("127.0.0.1", "The address to listen on. It asks for no token.")
    stall_timeout: float = key(1800.0, "Seconds without a step ending, after which the probes fail.", above=0)


@dataclass
class TrainerConfig:
    project_name: str = key("verl_examples", "Names the run directory.")
    experiment_name: str = key("gsm8k", "Likewise.")
    default_local_dir: str = key("checkpoints/${.project_name}/${.experiment_name}", "The run directory.")
    total_epochs: int | None = key(None, "Null is 30, or 4 on given answers, or what the steps need.", at_least=1)
    total_training_steps: int | None = key(None, "Steps; null is what the epochs hold.", at_least=1)
    critic_warmup: int = key(0, "The first step at which the actor is updated.", at_least=0)
    seed: int = key(0, "Of the data order and the samples.", at_least=0)
    launcher: str = key("ray", "local runs one worker inside this process.", choices=("ray", "local"))
    device: str = key(
        AUTO, "The workers' platform.", choices=(AUTO, "cpu", "cuda", "rocm", "npu", *find_vendor_platforms())
    )
    nnodes: int = key(1, "Nodes.", at_least=1)
    n_gpus_per_node: int | str = key(AUTO, "Workers on a node: every GPU, or 1.", choices=(AUTO,), at_least=1)
    worker_timeout: float = key(3600.0, "Seconds that a worker may take to answer a call.", above=0)
    heartbeat_timeout: float = key(60.0, "Seconds that a worker may show no sign of life.", above=0)
    max_restarts: int = key(3, "Tries in a row after a lost worker, engine or batch.", at_least=0)
    retry_backoff: float = key(1.0, "Seconds before a useless batch is drawn again; it doubles.", at_least=0)
    logger: Any = key(["console"], "Beside metrics.jsonl: any of console, tensorboard, wandb and mlflow.")
    log_format: str = key("text", "Of the console. json writes one object a line.", choices=("text", "json"))
    monitor: MonitorConfig = section(MonitorConfig)
    val_before_train: bool = key(True, "Validate as step 0.")
    val_only: bool = key(False, "Validate, and stop.")
    test_freq: int | None = key(None, "Validate every so many steps, beside the last; -1 is neither.", at_least=-1)
    best_metric: str | None = key(None, "What best_model is best by; null is val-core's mean, or validation/loss.")
    log_val_generations: int = key(0, "Held-out answers to show at the end, before and after.", at_least=0)
    val_samples: ValidationSamplesConfig = section(ValidationSamplesConfig)
    rollout_data_dir: str | None = key(None, "Write each step's samples here.")
    profile_steps: list[int] | None = key(None, "Write a trace of the driver and all workers for each of these steps.")
    save_freq: int | None = key(None, "Steps between saves; null is ten minutes, -1 is never.", at_least=-1)
    max_actor_ckpt_to_keep: int | None = key(
        None, "Keep the last so many checkpoints; null is all, but two of those saved by the clock.", at_least=1
    )
    max_critic_ckpt_to_keep: int | None = key(None, "Or so many, if that is more: one holds every role.", at_least=1)
    keep_every: int | None = key(None, "Beside those, keep the steps that are multiples of this.", at_least=1)
    keep_best: bool = key(True, "Write best_model, and keep the checkpoint with the best held-out score.")
    final_model: bool = key(True, "A finished run leaves the actor in final_model.")
    resume_mode: str = key(AUTO, "auto takes the last checkpoint.", choices=(AUTO, "disable", "resume_path"))
    resume_from_path: str | None = key(None, "A global_step_N directory to go on from.")


@dataclass
class PlanConfig:
    device_memory_gb: float | None = key(None, "verl-like plan: GiB on each device; null is this machine's.", above=0)
    host_memory_gb: float | None = key(None, "GiB on each node; null is this machine's, if its device is.", above=0)


@dataclass
class DoctorConfig:
    output: str | None = key(None, "verl-like doctor: a JSON file for the result of each check.")


@dataclass
class Config:
    data: DataConfig = section(DataConfig)
    model: ModelConfig = section(ModelConfig)
    actor: ActorConfig = section(ActorConfig)
    ref: FrozenConfig = _beside_the_actor(FrozenConfig, "ppo_max_token_len_per_gpu")
    critic: CriticConfig = _beside_the_actor(CriticConfig, "freeze_vision_tower")
    teacher: TeacherConfig = _beside_the_actor(TeacherConfig)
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
    # No key: where each value came from, as a `provenance.Provenance`. As an InitVar, `replace` keeps it.
    provenance: InitVar[Any] = None

    def __post_init__(self, provenance: Any) -> None:
        vars(self)["provenance"] = provenance


def max_rollout_length(config: Config, prompt_length: int) -> int:
    """Tokens in such a prompt with its response."""
    return min(prompt_length + config.data.max_response_length, config.rollout.max_model_len or 2 * MOST_TOKENS)


def uses_rollout(config: Config) -> bool:
    """Whether training generates: for its batches, or on supervised data for samples at each validation."""
    return not is_supervised(config.data) or config.trainer.val_samples.enable
