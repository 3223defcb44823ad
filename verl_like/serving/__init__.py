"""`verl-like serve`: a model behind HTTP, for OpenAI's clients and for a trainer's elastic pool."""

from verl_like.serving.server import serve

__all__ = ["serve"]
