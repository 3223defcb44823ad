"""The roles that a dataflow holds on the controller, Model and Rollout, and the worker behind a Model."""

from verl_like.roles.mini_batches import Prepare
from verl_like.roles.model import Model
from verl_like.roles.rollout import Rollout

__all__ = ["Model", "Prepare", "Rollout"]
