"""The degrees of parallelism of a role, validated against its model before any weight is loaded."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from verl_like.config.sections.training import FrozenRoleConfig, MegatronConfig, TrainedRoleConfig
from verl_like.errors import ConfigError
from verl_like.parallel.megatron_support import has_expert_biases, megatron_unsupported_reason


class _Divisibility(NamedTuple):
    """A rule that the product of some parallel sizes must divide a number."""

    sizes: dict[str, int]  # By config key.
    total: int
    description: str  # Of `total`, for the error message.


@dataclass(frozen=True, kw_only=True)
class ParallelDims:
    """How one role's model is parallelized over its ranks, on which backend, and what it offloads to the host.

    The world size is dp x cp x tp x pp. FSDP's mesh (dp_replicate x dp_shard) spans every rank, CP ranks included.
    Expert parallelism adds no ranks either: it regroups the same ones for the MoE layers.
    """

    role: str = "actor"  # The role's section of the config, for error messages.
    backend: str = "fsdp"
    world_size: int = 1
    dp_shard: int = 1  # The FSDP ranks over which one replica is sharded. Fewer than all of them is HSDP.
    cp: int = 1  # The context-parallel size.
    cp_mode: str = "ulysses"  # Or "ring".
    ep: int = 1  # The expert-parallel size.
    param_offload: bool = False
    optimizer_offload: bool = False
    megatron: MegatronConfig = field(default_factory=MegatronConfig)

    @classmethod
    def from_config(cls, role: str, config: FrozenRoleConfig, world_size: int) -> Self:
        """Read the dims from a role's section of the config. Under FSDP its Megatron settings are ignored."""
        is_megatron = config.strategy == "megatron"
        return cls(
            role=role,
            backend="megatron" if is_megatron else "fsdp",
            world_size=world_size,
            dp_shard=min(config.fsdp_size, world_size) if config.fsdp_size > 0 else world_size,
            cp=config.context_parallel_size,
            cp_mode=config.context_parallel_mode,
            ep=config.expert_parallel_size,
            param_offload=config.param_offload,
            optimizer_offload=isinstance(config, TrainedRoleConfig) and config.optimizer_offload,
            megatron=_resolve_checkpoint_path(role, config.megatron) if is_megatron else MegatronConfig(),
        )

    @property
    def tp(self) -> int:
        """The tensor-parallel size."""
        return self.megatron.tensor_model_parallel_size

    @property
    def pp(self) -> int:
        """The pipeline-parallel size."""
        return self.megatron.pipeline_model_parallel_size

    @property
    def vpp(self) -> int:
        """The virtual pipeline size: the number of model chunks on each pipeline rank."""
        return self.megatron.virtual_pipeline_model_parallel_size or 1

    @property
    def etp(self) -> int:
        """The tensor-parallel size inside the experts, which defaults to that of the dense layers."""
        return self.megatron.expert_tensor_parallel_size or self.tp

    @property
    def dp(self) -> int:
        """The data-parallel size: the number of groups of ranks that take different samples."""
        return self.world_size // (self.tp * self.pp * self.cp)

    @property
    def dp_replicate(self) -> int:
        """The number of replicas of the FSDP-sharded model, which is above 1 under HSDP."""
        return self.world_size // self.dp_shard

    @property
    def has_router_loss(self) -> bool:
        """Whether the MoE routers add a z-loss to the gradient."""
        return bool(self.megatron.override_transformer_config.get("moe_z_loss_coeff"))

    @property
    def recomputes_moe_alone(self) -> bool:
        """Whether Megatron recomputes an MoE block outside its layer, where the router cannot tell its micro-batch."""
        return "moe" in (self.megatron.override_transformer_config.get("recompute_modules") or ())

    def resolve_recompute(self, gradient_checkpointing: bool | str) -> bool | str:
        """Return `model.enable_gradient_checkpointing`, unless Megatron's `recompute_granularity` overrides it."""
        overrides = self.megatron.override_transformer_config
        if "recompute_granularity" in overrides:
            return overrides["recompute_granularity"] == "full"
        return gradient_checkpointing

    def layers_per_stage(self, num_layers: int) -> list[int]:
        """Return the number of layers in each of the pp x vpp pipeline stages, in the order of the forward pass.

        The first and last stages get the fewest, since they also hold the embeddings and the LM head.
        """
        num_stages = self.pp * self.vpp
        base, remainder = divmod(num_layers, num_stages)
        return [base + 1 if 0 < stage <= remainder else base for stage in range(num_stages)]

    def check(self, hf_config: Any) -> None:
        """Raise a ConfigError that names the keys to change if a Transformers model cannot be parallelized this way."""
        text_config = hf_config.get_text_config()
        if self.ep > 1 and not get_num_experts(text_config):
            raise ConfigError(f"{self.role}.expert_parallel_size={self.ep}, but the model has no experts. Remove it.")
        if self.backend == "megatron":
            self._check_megatron(hf_config)
        for rule in self._divisibility_rules(text_config):
            if rule.total % math.prod(rule.sizes.values()):
                factors = " x ".join(f"{key}={size}" for key, size in rule.sizes.items() if size > 1)
                raise ConfigError(f"{factors} must divide {rule.description}. `verl-like plan` suggests a layout.")

    def _divisibility_rules(self, text_config: Any) -> Iterator[_Divisibility]:
        role = self.role
        tp = {f"{role}.megatron.tensor_model_parallel_size": self.tp}
        pp = {f"{role}.megatron.pipeline_model_parallel_size": self.pp}
        etp = {f"{role}.megatron.expert_tensor_parallel_size": self.etp}
        cp = {f"{role}.context_parallel_size": self.cp}
        ep = {f"{role}.expert_parallel_size": self.ep}
        workers = f"the {self.world_size} workers"
        num_heads = getattr(text_config, "num_attention_heads", 1)
        num_experts = get_num_experts(text_config)

        yield _Divisibility(ep, num_experts, f"the model's {num_experts} experts")
        if self.cp_mode == "ulysses" and hasattr(text_config, "num_attention_heads"):
            remedy = f"{role}.context_parallel_mode=ring has no such limit"
            yield _Divisibility(tp | cp, num_heads, f"the model's {num_heads} attention heads ({remedy})")
        if self.backend == "fsdp":
            yield _Divisibility(cp, self.world_size, workers)
            yield _Divisibility({f"{role}.fsdp_size": self.dp_shard}, self.world_size, workers)
            yield _Divisibility(ep, self.dp_shard, f"the {self.dp_shard} workers that shard one replica")
            if self.ep > 1:  # The rest of the shard group splits the rows of down_proj and gate_up_proj.
                expert_shards = {f"{role}.fsdp_size / {role}.expert_parallel_size": self.dp_shard // self.ep}
                intermediate_size = getattr(text_config, "moe_intermediate_size", text_config.intermediate_size)
                for rows in (text_config.hidden_size, intermediate_size):
                    yield _Divisibility(expert_shards, rows, f"an expert's {rows} rows")
        else:
            num_kv_heads = get_num_kv_heads(text_config)
            yield _Divisibility(tp, num_kv_heads, f"the model's {num_kv_heads} KV heads")
            for sizes, name in (
                (tp, "intermediate_size"),
                (tp, "shared_expert_intermediate_size"),
                (tp, "linear_num_key_heads"),
                (etp, "moe_intermediate_size"),
            ):
                if size := getattr(text_config, name, None):
                    yield _Divisibility(sizes, size, f"the model's {name}, {size}")
            yield _Divisibility(tp | pp | cp, self.world_size, workers)
            yield _Divisibility(etp | ep | pp, self.world_size, workers)

    def _check_megatron(self, hf_config: Any) -> None:
        key, text_config = f"{self.role}.megatron", hf_config.get_text_config()
        if reason := megatron_unsupported_reason(hf_config):
            raise ConfigError(f"{self.role}.strategy=megatron cannot run this model: {reason}. Use fsdp.")
        if self.has_router_loss and self.recomputes_moe_alone:
            raise ConfigError(
                f"{key}: moe_z_loss_coeff needs whole layers recomputed. Take moe from recompute_modules."
            )
        if self.vpp > 1 and self.pp == 1:
            raise ConfigError(f"{key}.virtual_pipeline_model_parallel_size needs pipeline_model_parallel_size above 1.")
        num_stages, num_layers = self.pp * self.vpp, text_config.num_hidden_layers
        if num_stages > num_layers:
            raise ConfigError(
                f"{key}.pipeline_model_parallel_size gives {num_stages} stages for {num_layers} layers. Lower it."
            )
        if self.tp > 1 and get_num_experts(text_config) and not self.megatron.sequence_parallel:
            raise ConfigError(f"{key}.sequence_parallel must stay true for experts under tensor parallelism.")
        if self.etp > 1 and has_expert_biases(text_config):
            raise ConfigError(
                f"{key}.expert_tensor_parallel_size must be 1, since Megatron cannot split experts that have biases. "
                f"Raise {self.role}.expert_parallel_size in its place."
            )

    def check_lora(self, adapts_experts: bool) -> None:
        """Refuse expert parallelism for a LoRA adapter that targets the experts."""
        if adapts_experts and self.ep > 1:
            raise ConfigError(
                f"{self.role}.expert_parallel_size must be 1 where LoRA adapts the experts. Remove it, or set "
                "model.target_modules=[q_proj,k_proj,v_proj,o_proj]."
            )

    def check_packing(self, unsupported_reason: str | None) -> None:
        """Refuse context parallelism for a model that does not support sequence packing."""
        if unsupported_reason and self.cp > 1:
            raise ConfigError(f"{self.role}.context_parallel_size must be 1 for this model: {unsupported_reason}.")


def get_num_kv_heads(text_config: Any) -> int:
    """Return the number of KV heads, which without GQA is the number of attention heads."""
    return getattr(text_config, "num_key_value_heads", None) or getattr(text_config, "num_attention_heads", 1)


def get_num_experts(hf_config: Any) -> int:
    """Return the number of routed experts in each MoE layer, or 0 for a dense model."""
    names = ("num_local_experts", "num_experts", "n_routed_experts")
    return next((count for name in names if (count := getattr(hf_config, name, None))), 0)


def _resolve_checkpoint_path(role: str, settings: MegatronConfig) -> MegatronConfig:
    """Check `dist_checkpointing_path` and make it absolute, since other nodes have other working directories."""
    if not settings.use_dist_checkpointing:
        return settings
    path = Path(settings.dist_checkpointing_path or "").expanduser().absolute()
    if not (settings.dist_checkpointing_path and (path / ".metadata").is_file()):
        raise ConfigError(
            f"{role}.megatron.dist_checkpointing_path={settings.dist_checkpointing_path} is no distributed checkpoint. "
            f"Name one, or start from model.path with {role}.megatron.use_dist_checkpointing=false."
        )
    return replace(settings, dist_checkpointing_path=str(path))
