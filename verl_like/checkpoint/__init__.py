"""The run directory, checkpoints, manifests and export."""
