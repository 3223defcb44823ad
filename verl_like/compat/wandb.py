"""The one internal setting of Weights & Biases that the logger needs. W&B marks those by the prefix `x_`."""

from typing import Any

from verl_like.compat.guard import IncompatibleLibrary


def build_settings_without_metadata(settings_class: Any, **settings: Any) -> Any:
    """Build a `wandb.Settings` under which a run uploads no metadata about its process.

    That metadata includes the command line, which may hold secrets, and no public setting turns it off.
    """
    if "x_disable_meta" not in getattr(settings_class, "model_fields", ()):
        raise IncompatibleLibrary(
            "This version of wandb has no Settings.x_disable_meta, which verl_like needs. Install 'wandb==0.32.*'."
        )
    return settings_class(x_disable_meta=True, **settings)
