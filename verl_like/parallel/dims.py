"""How a role's model is dealt out over its ranks, checked against the model before any weight loads."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from verl_like.config.schema import FrozenConfig, MegatronConfig, TrainedConfig
from verl_like.errors import ConfigError

MEGATRON_FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3")


@dataclass(frozen=True)
class Layout:
    role: str = "actor"  # Its section of the config.
    backend: str = "fsdp"
    ranks: int = 1
    shards: int = 1  # FSDP: the ranks that hold one copy of the model between them.
    context: int = 1
    context_mode: str = "ulysses"
    experts: int = 1
    param_offload: bool = False
    optimizer_offload: bool = False
    megatron: MegatronConfig = field(default_factory=MegatronConfig)

    @classmethod
    def of(cls, role: str, config: FrozenConfig, ranks: int) -> "Layout":
        is_megatron = config.strategy == "megatron"
        return cls(
            role,
            "megatron" if is_megatron else "fsdp",
            ranks,
            min(config.fsdp_size, ranks) if config.fsdp_size > 0 else ranks,
            config.context_parallel_size,
            config.context_parallel_mode,
            config.expert_parallel_size,
            config.param_offload,
            isinstance(config, TrainedConfig) and config.optimizer_offload,
            _with_its_checkpoint(role, config.megatron) if is_megatron else MegatronConfig(),
        )

    @property
    def tensor(self) -> int:
        return self.megatron.tensor_model_parallel_size

    @property
    def stages(self) -> int:
        return self.megatron.pipeline_model_parallel_size

    @property
    def virtual_stages(self) -> int:
        return self.megatron.virtual_pipeline_model_parallel_size or 1

    @property
    def expert_tensor(self) -> int:
        return self.megatron.expert_tensor_parallel_size or self.tensor

    @property
    def has_router_loss(self) -> bool:
        return bool(self.megatron.override_transformer_config.get("moe_z_loss_coeff"))

    def recompute(self, asked: bool | str) -> bool | str:
        """`model.enable_gradient_checkpointing`, unless Megatron's own setting for it is overridden."""
        overrides = self.megatron.override_transformer_config
        return overrides["recompute_granularity"] == "full" if "recompute_granularity" in overrides else asked

    @property
    def data(self) -> int:
        """Groups of ranks that take different samples."""
        return self.ranks // (self.tensor * self.stages * self.context)

    def layers_by_stage(self, layers: int) -> list[int]:
        """In the order that a token meets them. The first and last get fewest: they have the embeddings and head."""
        parts = self.stages * self.virtual_stages
        even, extra = divmod(layers, parts)
        return [even + (0 < part <= extra) for part in range(parts)]

    def check(self, model: Any) -> None:
        """`model` is a Transformers config."""
        text, role = model.get_text_config(), self.role
        heads, experts = getattr(text, "num_attention_heads", 1), expert_count(text)
        context, tensor = f"{role}.context_parallel_size", f"{role}.megatron.tensor_model_parallel_size"
        workers, per_expert = f"the {self.ranks} workers", f"{role}.expert_parallel_size"
        if self.experts > 1 and not experts:
            raise ConfigError(f"{per_expert}={self.experts}, but the model has no experts. Remove it.")
        rules = [({per_expert: self.experts}, experts, f"the model's {experts} experts")]
        if self.context_mode == "ulysses":
            remedy = f"attention heads ({role}.context_parallel_mode=ring has no such limit)"
            rules.append(({tensor: self.tensor, context: self.context}, heads, f"the model's {heads} {remedy}"))
        if self.backend == "fsdp":
            rules.append(({context: self.context}, self.ranks, workers))
            rules.append(({f"{role}.fsdp_size": self.shards}, self.ranks, workers))
            rules.append(({per_expert: self.experts}, self.shards, f"the {self.shards} workers that share a copy"))
            if self.experts > 1 and (rows := self.shards // self.experts):
                for width in (text.hidden_size, 2 * getattr(text, "moe_intermediate_size", text.intermediate_size)):
                    rules.append(({f"{role}.fsdp_size / {per_expert}": rows}, width, f"an expert's {width} rows"))
        else:
            self._check_megatron(text)
            key_heads = getattr(text, "num_key_value_heads", None) or heads
            stages = {f"{role}.megatron.pipeline_model_parallel_size": self.stages}
            rules.append(({tensor: self.tensor}, key_heads, f"the model's {key_heads} key heads"))
            rules.append(({tensor: self.tensor}, text.intermediate_size, f"its {text.intermediate_size} inner units"))
            rules.append(({tensor: self.tensor, **stages, context: self.context}, self.ranks, workers))
            by_expert = {f"{role}.megatron.expert_tensor_parallel_size": self.expert_tensor, per_expert: self.experts}
            rules.append((by_expert | stages, self.ranks, workers))
        for sizes, whole, what in rules:
            product, named = 1, [f"{key}={size}" for key, size in sizes.items() if size > 1]
            for size in sizes.values():
                product *= size
            if whole % product:
                raise ConfigError(f"{' x '.join(named)} must divide {what}. `verl-like plan` suggests a layout.")

    def _check_megatron(self, text: Any) -> None:
        key, layers = f"{self.role}.megatron", text.num_hidden_layers
        lacks = {
            f"it is a {text.model_type}, not one of {', '.join(MEGATRON_FAMILIES)}": text.model_type
            not in MEGATRON_FAMILIES,
            "it has biases outside its queries, keys and values": getattr(text, "attention_bias", False)
            or getattr(text, "mlp_bias", False),
            "its activation is not SiLU": getattr(text, "hidden_act", None) != "silu",
            "its router or rotary layout differs from DeepSeek-V3's": text.model_type == "deepseek_v3"
            and not (
                text.norm_topk_prob
                and text.rope_interleave
                and (text.n_group == 1 or text.num_experts_per_tok // text.topk_group == 2)
            ),
        }
        if reason := next((reason for reason, holds in lacks.items() if holds), None):
            raise ConfigError(f"{self.role}.strategy=megatron cannot run this model: {reason}. Use fsdp.")
        if self.has_router_loss and "moe" in (self.megatron.override_transformer_config.get("recompute_modules") or ()):
            raise ConfigError(
                f"{key}: moe_z_loss_coeff needs whole layers recomputed. Take moe from recompute_modules."
            )
        if self.virtual_stages > 1 and self.stages == 1:
            raise ConfigError(f"{key}.virtual_pipeline_model_parallel_size needs pipeline_model_parallel_size above 1.")
        if (parts := self.stages * self.virtual_stages) > layers:
            raise ConfigError(f"{key}.pipeline_model_parallel_size gives {parts} stages for {layers} layers. Lower it.")
        if self.tensor > 1 and expert_count(text) and not self.megatron.sequence_parallel:
            raise ConfigError(f"{key}.sequence_parallel must stay true for experts under tensor parallelism.")

    def check_lora(self, adapts_experts: bool) -> None:
        if adapts_experts and self.experts > 1:
            raise ConfigError(
                f"{self.role}.expert_parallel_size must be 1 where LoRA adapts the experts. Remove it, or set "
                "model.target_modules=[q_proj,k_proj,v_proj,o_proj]."
            )

    def check_packing(self, obstacle: str | None) -> None:
        if obstacle and self.context > 1:
            raise ConfigError(f"{self.role}.context_parallel_size must be 1 for this model: {obstacle}.")


def expert_count(config: Any) -> int:
    names = ("num_local_experts", "num_experts", "n_routed_experts")
    return next((count for name in names if (count := getattr(config, name, None))), 0)


def _with_its_checkpoint(role: str, settings: MegatronConfig) -> MegatronConfig:
    """Its path is made absolute, since a worker on another node has another working directory."""
    if not settings.use_dist_checkpointing:
        return settings
    path = Path(settings.dist_checkpointing_path or "").expanduser().absolute()
    if not (settings.dist_checkpointing_path and (path / ".metadata").is_file()):
        raise ConfigError(
            f"{role}.megatron.dist_checkpointing_path={settings.dist_checkpointing_path} is no distributed checkpoint. "
            f"Name one, or start from model.path with {role}.megatron.use_dist_checkpointing=false."
        )
    return replace(settings, dist_checkpointing_path=str(path))
