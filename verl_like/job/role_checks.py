"""What can be known to be wrong with a role before its model loads. A run and `verl-like check` both use this."""

import logging
from collections.abc import Iterable

from verl_like.config import Config
from verl_like.config.roles import HeadType, Role
from verl_like.config.sections.agents import SINGLE_TURN
from verl_like.config.sections.model import has_lora
from verl_like.config.sections.training import TrainedRoleConfig
from verl_like.errors import ConfigError, UserError, did_you_mean
from verl_like.models.inspection import check_local_weights, check_source
from verl_like.models.loading import ModelSource
from verl_like.models.rope import describe_rope_switch
from verl_like.roles.specs import initial_policy_of, is_lora_base, lora_settings, role_settings, settings_key
from verl_like.sampling.inputs import Inputs

logger = logging.getLogger(__name__)


def check_role(config: Config, role: Role, source: ModelSource, inputs: Inputs, *, is_resumed: bool = False) -> None:
    """Raise ConfigError if a role's files cannot give the right model, or its schedule does not fit the run."""
    settings = role_settings(config, role)
    is_megatron = settings.strategy == "megatron"
    if is_megatron and has_lora(lora_settings(config, role)):
        raise ConfigError(
            f"LoRA runs on FSDP only, and the {role.name} is on Megatron. Set +roles.{role.name}.model.lora_rank=0, "
            f"or +roles.{role.name}.strategy=fsdp."
        )
    # With tools a run may have no image after all, so there the backend refuses the first one.
    if is_megatron and source.images and inputs.agents.used <= {SINGLE_TURN}:
        raise ConfigError(
            f"Megatron trains on text alone, and the data has images. Set {settings_key(config, role)}.strategy=fsdp."
        )
    if not (is_resumed and source.path == inputs.source.path):  # A resume has checked that it is the same model.
        own_adapter = lora_settings(config, initial_policy_of(role) or role).lora_adapter_path
        check_source(source, role.head, own_adapter or config.model.lora_adapter_path)
    if not (is_megatron and settings.megatron.use_dist_checkpointing):
        check_local_weights(source, role.head)
    if role.head != "score" and source.path != inputs.source.path:
        _check_positions(source, inputs.longest_sequence)
    reason = describe_rope_switch(source.config(), inputs.longest_sequence)
    if reason and (is_megatron or settings.context_parallel_size > 1):
        raise ConfigError(
            f"The {role.name} cannot run on Megatron or with context parallelism: {reason}, and the longest here has "
            f"{inputs.longest_sequence}. Use plain fsdp, or lower the limits on length."
        )
    if isinstance(settings, TrainedRoleConfig) and not config.trainer.val_only:
        _check_warmup(config, role, settings.optim.lr_warmup_steps or 0, inputs.total_steps, is_resumed)


def check_roles_are_used(config: Config, declared: Iterable[Role]) -> None:
    """Refuse a `roles.NAME` that would have no effect on a dataflow with these roles."""
    custom = {role.name: role for role in declared if role.is_custom}
    for name in config.roles:
        if name not in custom:
            known = f"It asks job.model for {', '.join(custom)}." if custom else "It never calls job.model."
            raise ConfigError(
                f"roles.{name} is set, and the dataflow asks for no such role before job.steps. {known}"
                f"{did_you_mean(name, custom)} Rename or remove those keys."
            )
        if is_lora_base(config, custom[name]):
            raise ConfigError(f"The {name} is a LoRA base, on its policy's own workers. Remove roles.{name}.")


def check_can_generate(name: str, head: HeadType) -> None:
    """Refuse to sample from a role that has no LM head."""
    if head != "lm":
        raise UserError(
            f"The {name} has a {head} head, so it cannot generate. Give job.rollout a role with the head lm."
        )


def _check_positions(source: ModelSource, longest: int) -> None:
    """Refuse a model with learned position embeddings that has too few of them."""
    if (limit := source.max_positions()) and longest > limit and not source.has_rope():
        raise ConfigError(
            f"{source.key}={source.path} has {limit} positions, and the longest sequence here has {longest} tokens. "
            "Lower data.max_prompt_length or data.max_response_length."
        )


def _check_warmup(config: Config, role: Role, warmup_steps: int, total_steps: int, is_resumed: bool) -> None:
    """Refuse a warm-up that outlasts the data. A length that the user chose may be a trial, or a first part."""
    if warmup_steps < max(total_steps, 1):
        return
    key = f"{settings_key(config, role)}.optim.lr_warmup_steps"
    problem = f"{key}={warmup_steps}, and the run has {total_steps} steps, so it ends before its full learning rate."
    if not (config.trainer.total_training_steps or is_resumed):
        raise ConfigError(f"{problem} Lower it, set {key}_ratio in its place, or raise trainer.total_epochs.")
    logger.warning(problem)
