"""The config schema. `sections/` declares every key, with its default, help and valid range.

A default that changes the mathematics is verl 0.9.1's; one that changes only speed is `auto`.
"""

from dataclasses import InitVar, dataclass
from typing import Any

from verl_like.config.keys import AUTO, MAX_TOKENS, key, section
from verl_like.config.sections.agents import SINGLE_TURN
from verl_like.config.sections.algorithm import AlgorithmConfig
from verl_like.config.sections.commands import DoctorConfig, ExportConfig, HostConfig, PlanConfig
from verl_like.config.sections.data import DataConfig, is_supervised
from verl_like.config.sections.distillation import TeacherConfig
from verl_like.config.sections.evaluation import EvalConfig
from verl_like.config.sections.inference import ServeConfig
from verl_like.config.sections.model import ModelConfig
from verl_like.config.sections.rewards import RewardConfig
from verl_like.config.sections.rollout import RolloutConfig
from verl_like.config.sections.trainer import TrainerConfig
from verl_like.config.sections.training import ActorConfig, CriticConfig, FrozenRoleConfig, section_following_actor


@dataclass
class Config:
    """The whole config of a run, by section. Build one with `load_config`."""

    data: DataConfig = section(DataConfig)
    model: ModelConfig = section(ModelConfig)
    actor: ActorConfig = section(ActorConfig)
    ref: FrozenRoleConfig = section_following_actor(FrozenRoleConfig, "ppo_max_token_len_per_gpu")
    critic: CriticConfig = section_following_actor(CriticConfig, "freeze_vision_tower")
    teacher: TeacherConfig = section_following_actor(TeacherConfig)
    roles: dict[str, Any] = key(
        {}, "Overrides for the roles that a dataflow names with job.model, as in +roles.proposer.optim.lr=1e-5."
    )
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


def has_agents(config: Config) -> bool:
    """Whether an episode may have several turns."""
    rollout = config.rollout
    uses_tools = rollout.multi_turn.enable and rollout.agent.default_agent_loop != SINGLE_TURN
    has_default_agent = rollout.agent.default_agent_loop not in (AUTO, SINGLE_TURN)
    has_custom_agent = rollout.agent.environments or rollout.agent.graphs or rollout.agent.programs
    return bool(uses_tools or has_default_agent or has_custom_agent)


def max_rollout_length(config: Config, prompt_length: int) -> int:
    """The maximum number of tokens in a prompt of `prompt_length` plus its response."""
    return min(prompt_length + config.data.max_response_length, config.rollout.max_model_len or 2 * MAX_TOKENS)


def uses_rollout(config: Config) -> bool:
    """Whether training generates: for its batches, or on supervised data for samples at each validation."""
    return scores_samples(config) or config.trainer.val_samples.enable


def scores_samples(config: Config) -> bool:
    """Whether training scores responses that it samples: always in RL, and on supervised data if it validates so."""
    return not is_supervised(config.data) or bool(config.trainer.val_samples.score)
