"""How many workers a config gives each pool, and what runs on them."""

from verl_like.config import Config
from verl_like.config.keys import AUTO
from verl_like.config.sections.training import FrozenRoleConfig
from verl_like.platforms import Platform


def pool_shape(config: Config, pool: str, platform: Platform) -> tuple[int, int]:
    """A pool's number of nodes, and of workers on each. A role with no pool of its own has the trainer's."""
    section = getattr(config, pool)
    if not section.n_gpus_per_node:
        return pool_shape(config, "trainer", platform)
    if section.n_gpus_per_node != AUTO:
        return section.nnodes, section.n_gpus_per_node
    return section.nnodes, 1 if config.trainer.launcher == "local" else max(platform.device_count(), 1)


def world_size(config: Config, pool: str, platform: Platform) -> int:
    """A pool's number of workers."""
    nodes, per_node = pool_shape(config, pool, platform)
    return nodes * per_node


def runs_megatron(config: Config, pool: str) -> bool:
    """Whether the config gives the Megatron backend to any role on this pool."""
    roles: dict[str, list[FrozenRoleConfig]] = {
        "trainer": [config.actor, config.ref, config.teacher, config.algorithm.prime],
        "critic": [],
    }
    roles["critic" if config.critic.n_gpus_per_node else "trainer"].append(config.critic)
    return any(role.strategy == "megatron" for role in roles.get(pool, ()))
