"""Runs a rollout engine in a subprocess of its worker, and so, if need be, in another Python environment."""
