"""`verl-like serve`: an inference server, with an OpenAI-compatible API and routes for remote rollout."""

from verl_like.serving.server import serve

__all__ = ["serve"]
