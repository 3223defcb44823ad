"""Loading a vendor's platform, and the short list of what it may override. docs/platforms.md documents the list."""

from importlib.metadata import EntryPoint

from verl_like.errors import ConfigError, describe_error
from verl_like.platforms.base import Platform

VENDOR_ATTRIBUTES = (
    "name",
    "device_type",
    "collective_backend",
    "visible_devices_variable",
    "ray_resource",
    "peak_tflops",
    "has_fused_adamw",
    "builds",
    "worker_environment",
    "megatron_environment",
)
VENDOR_METHODS = (
    "device_count",
    "prepare_worker",
    "has_bfloat16",
    "memory",
    "peak_memory",
    "attention_kernels",
    "process_group",
    "running_megatron",
    "engine_setup",
    "prepare_engine_process",
)


def load_vendor_platform(entry_point: EntryPoint) -> Platform:
    """Build the platform that an entry point names. It is refused if it overrides anything outside the lists."""
    origin = f"The platform {entry_point.name}, from {entry_point.value},"
    try:
        platform = entry_point.load()()
    except Exception as error:
        raise ConfigError(f"{origin} does not load: {describe_error(error)}") from error
    if not isinstance(platform, Platform):
        raise ConfigError(f"{origin} is not a platform. Subclass verl_like.platforms.Accelerator.")
    if forbidden := _find_forbidden_overrides(platform):
        raise ConfigError(
            f"{origin} overrides {', '.join(forbidden)}. A vendor's platform subclasses Accelerator, and may set only "
            f"{', '.join(VENDOR_ATTRIBUTES)}, and override only {', '.join(VENDOR_METHODS)}. "
            "Upgrade its package, or remove the other overrides."
        )
    platform.name = entry_point.name
    return platform


def _find_forbidden_overrides(platform: Platform) -> list[str]:
    """The built-in classes' names that the vendor's classes, mixins or instance redefine, and the lists leave out."""
    built_in_names: set[str] = set()
    vendor_names = set(vars(platform))
    for cls in type(platform).__mro__:
        if cls.__module__.startswith(f"{__package__}."):
            built_in_names.update(vars(cls))
        else:
            vendor_names.update(vars(cls))
    overridden = (vendor_names & built_in_names) - {*VENDOR_ATTRIBUTES, *VENDOR_METHODS}
    return sorted(name for name in overridden if not name.startswith(("__", "_abc_")))  # Every ABC has those.
