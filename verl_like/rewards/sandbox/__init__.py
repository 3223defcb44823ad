"""Sandboxes for the policy's code: bubblewrap on this machine, or a SandboxFusion service. Nothing runs without one."""

from verl_like.rewards.sandbox.base import Limits, RunResult, Sandbox, SandboxError
from verl_like.rewards.sandbox.bubblewrap import BubblewrapSandbox, check_bubblewrap
from verl_like.rewards.sandbox.fusion import FusionSandbox

__all__ = ["Limits", "RunResult", "Sandbox", "SandboxError", "open_sandbox"]


def open_sandbox(
    url: str | None = None, max_concurrent: int | None = None, url_key: str = "reward.sandbox_fusion.url"
) -> Sandbox:
    """Return the SandboxFusion service at `url`, or else the local sandbox.

    If the local one cannot run here, raise a ConfigError that says what to install or enable, and offers `url_key`.
    """
    if url:
        return FusionSandbox(url, max_concurrent)
    check_bubblewrap(url_key)
    return BubblewrapSandbox(max_concurrent)
