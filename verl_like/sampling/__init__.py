"""The run's inputs, and the streams that turn them into batches: scored rollouts or supervised data."""
