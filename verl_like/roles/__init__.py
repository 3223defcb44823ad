"""What a dataflow holds, on the controller, and the workers behind it."""

from verl_like.roles.model import Model, Prepare
from verl_like.roles.rollout import Rollout

__all__ = ["Model", "Prepare", "Rollout"]
