"""The command line. This is the only package that prints an error and exits."""

from verl_like.cli.commands import command, main

__all__ = ["command", "main"]
