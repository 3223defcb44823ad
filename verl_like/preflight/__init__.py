"""What is tried before a run: `verl-like doctor`."""
