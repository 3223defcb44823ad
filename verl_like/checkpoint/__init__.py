"""Checkpointing: the run directory, saving and resuming, retention, the best model, and export to Hugging Face."""
