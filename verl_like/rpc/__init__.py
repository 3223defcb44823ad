"""Calls to others: HTTP with retries, and child processes with their request multiplexer."""
