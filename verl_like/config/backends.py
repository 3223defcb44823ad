"""The settings that only the FSDP backend implements: float16 and Muon."""

from operator import attrgetter

from verl_like.config.keys import iter_keys
from verl_like.config.schema import Config
from verl_like.config.sections.training import OptimConfig
from verl_like.errors import ConfigError


def check_backends(config: Config) -> None:
    """Check each role that has a section of its own. One that a dataflow names is checked when it is built."""
    for name, value, _ in iter_keys(config):
        if name.endswith(".strategy") and value == "megatron":
            section = name.removesuffix(".strategy")
            check_megatron_settings(section, config.model.dtype, getattr(attrgetter(section)(config), "optim", None))


def check_megatron_settings(section: str, dtype: str, optim: OptimConfig | None) -> None:
    """Refuse what a role on Megatron cannot do. `section` is the role's in the config."""
    remedy = f"Remove it, or set {section}.strategy=fsdp."
    if dtype == "float16":
        raise ConfigError(f"model.dtype=float16 runs on FSDP only, and {section}.strategy is megatron. {remedy}")
    if optim and optim.optimizer == "muon":
        raise ConfigError(f"{section}.optim.optimizer=muon runs on FSDP only, and not on Megatron. {remedy}")
