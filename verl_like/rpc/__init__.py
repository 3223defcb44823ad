"""Calls to other processes: HTTP with retries, and child processes with their request multiplexer."""
