"""The keys of the roles on a training backend: parallel dims, the optimizer, and the actor's and critic's losses."""

from dataclasses import dataclass, field, fields
from typing import Any

from verl_like.config.keys import AUTO, key, section
from verl_like.config.sections.model import RoleModelConfig

AGGREGATIONS = ("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
KL_ESTIMATORS = tuple(
    name + suffix for suffix in ("", "+") for name in ("kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3")
)
POLICY_LOSSES = ("vanilla", "gspo", "geo_mean", "cispo", "sapo", "gpg")


@dataclass
class OptimConfig:
    """A trained role's `optim` section: the optimizer and its learning rate schedule."""

    lr: float = key(1e-6, "The learning rate.", at_least=0)
    optimizer: str = key(
        "adamw",
        "The optimizer, in any letter case. With muon, Muon trains the hidden matrices and AdamW the rest.",
        choices=("adamw", "muon"),
    )
    betas: list[float] = key([0.9, 0.999], "AdamW's beta1 and beta2.")
    eps: float = key(1e-8, "AdamW's epsilon.", above=0)
    weight_decay: float = key(0.01, "The decoupled weight decay.", at_least=0)
    clip_grad: float = key(1.0, "Clip the global gradient norm to this value.", above=0)
    lr_scheduler_type: str = key(
        "constant", "The learning rate schedule after warm-up.", choices=("constant", "cosine", "linear")
    )
    lr_warmup_steps: int | None = key(
        -1, "Steps of linear learning rate warm-up; -1 uses lr_warmup_steps_ratio.", at_least=-1
    )
    lr_warmup_steps_ratio: float = key(
        0.0, "The length of the learning rate warm-up, as a fraction of all steps.", at_least=0, at_most=1
    )
    min_lr_ratio: float = key(
        0.0, "The final learning rate of a cosine or linear schedule, as a fraction of lr.", at_least=0, at_most=1
    )
    muon_momentum: float = key(0.95, "The decay of Muon's moving average of gradients.", at_least=0, at_most=0.9999)
    muon_nesterov: bool = key(False, "Use Nesterov momentum in Muon.")
    muon_num_ns_steps: int = key(5, "The number of Muon's Newton-Schulz iterations.", at_least=1, at_most=100)
    muon_coefficient_type: str = key(
        "quintic", "The coefficients of the Newton-Schulz iterations.", choices=("simple", "quintic", "polar_express")
    )
    muon_scale_mode: str = key(
        "spectral",
        "How Muon's update is scaled by a matrix's shape; spectral gives it an RMS of lr.",
        choices=("spectral", "shape_scaling", "unit_rms_norm"),
    )
    muon_extra_scale_factor: float = key(1.0, "A factor on Muon's update, and not on AdamW's.", above=0)
    muon_match_adamw_update_rms: bool = key(
        False, "Scale Muon's update by sqrt((1 - beta1) / (1 + beta1)), so that AdamW's learning rate suits it."
    )

    def __post_init__(self) -> None:
        self.optimizer = self.optimizer.lower()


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
    use_torch_compile: bool | str = key(
        AUTO, "Compile FSDP's decoder layers with torch.compile; auto does on a GPU.", choices=(AUTO, True, False)
    )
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


def section_following_actor(section_type: type, *extra_keys: str) -> Any:
    """Declare a role's section whose backend, parallel dims and `extra_keys` default to the actor's."""

    def interpolations(prefix: str, names: list[str]) -> dict[str, Any]:
        return {name: f"${{{prefix}.{name}}}" for name in names}

    shared_keys = ["strategy", "fsdp_size", "context_parallel_size", "context_parallel_mode", "expert_parallel_size"]
    shared_keys += ["use_torch_compile"]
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
class RouterReplayConfig:
    """The `actor.router_replay` section: routing replay, for a mixture of experts."""

    mode: str = key(
        AUTO,
        "R3 trains on the experts that the engine chose; auto is R3 if rollout.enable_rollout_routing_replay is set.",
        choices=(AUTO, "disabled", "R3"),
    )


@dataclass
class ActorConfig(TrainedRoleConfig):
    """The `actor` section: how the policy is trained, and the terms of its loss."""

    policy_loss: PolicyLossConfig = section(PolicyLossConfig)
    router_replay: RouterReplayConfig = section(RouterReplayConfig)
    loss_agg_mode: str = key(
        AUTO,
        "How token losses are aggregated; auto is token-mean, or seq-mean-token-mean for gspo, geo_mean and sapo.",
        choices=(AUTO, *AGGREGATIONS),
    )
    loss_scale_factor: float | None = key(
        None, "The constant divisor of seq-mean-token-sum-norm; null is data.max_response_length.", above=0
    )
    mask_truncated_completions: bool = key(
        False, "Leave out of the actor's loss each sample that a length limit cut off. It still counts in its group."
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
class CustomRoleConfig(TrainedRoleConfig):
    """The keys that `roles.NAME` may have. One that is not given keeps the value that the dataflow chose."""

    model: RoleModelConfig = section(RoleModelConfig)
    n_gpus_per_node: int = key(
        0, "Ranks on each node of the role's own pool; 0 colocates the role with the actor.", at_least=0
    )
    nnodes: int = key(1, "The number of nodes in the role's own pool.", at_least=1)
