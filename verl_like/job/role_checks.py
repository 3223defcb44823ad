"""What can be known to be wrong with a role before its model loads. A run and `verl-like check` both use this."""

import logging

from verl_like.config import Config
from verl_like.config.roles import Role
from verl_like.config.sections.training import TrainedRoleConfig
from verl_like.errors import ConfigError
from verl_like.models.inspection import check_local_weights, check_source
from verl_like.models.loading import ModelSource
from verl_like.models.rope import describe_rope_switch
from verl_like.roles.specs import role_settings
from verl_like.sampling.inputs import Inputs

logger = logging.getLogger(__name__)


def check_role(config: Config, role: Role, source: ModelSource, inputs: Inputs, *, is_resumed: bool = False) -> None:
    """Raise ConfigError if a role's files cannot give the right model, or its schedule does not fit the run."""
    settings = role_settings(config, role)
    is_megatron = settings.strategy == "megatron"
    if not (is_resumed and source.path == inputs.source.path):  # A resume has checked that it is the same model.
        check_source(source, role.head, config.model.lora_adapter_path)
    if not (is_megatron and settings.megatron.use_dist_checkpointing):
        check_local_weights(source, role.head)
    reason = describe_rope_switch(source.config(), inputs.longest_sequence)
    if reason and (is_megatron or settings.context_parallel_size > 1):
        raise ConfigError(
            f"The {role.name} cannot run on Megatron or with context parallelism: {reason}, and the longest here has "
            f"{inputs.longest_sequence}. Use plain fsdp, or lower the limits on length."
        )
    if isinstance(settings, TrainedRoleConfig) and not config.trainer.val_only:
        _check_warmup(config, role, settings.optim.lr_warmup_steps or 0, inputs.total_steps, is_resumed)


def _check_warmup(config: Config, role: Role, warmup_steps: int, total_steps: int, is_resumed: bool) -> None:
    """Refuse a warm-up that outlasts the data. A length that the user chose may be a trial, or a first part."""
    if warmup_steps < max(total_steps, 1):
        return
    key = f"{role.section}.optim.lr_warmup_steps"
    problem = f"{key}={warmup_steps}, and the run has {total_steps} steps, so it ends before its full learning rate."
    if not (config.trainer.total_training_steps or is_resumed):
        raise ConfigError(f"{problem} Lower it, set {key}_ratio in its place, or raise trainer.total_epochs.")
    logger.warning(problem)
