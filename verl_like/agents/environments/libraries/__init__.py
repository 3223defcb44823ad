"""Environments of the libraries verifiers and openenv, each of which runs in an interpreter of its own."""
