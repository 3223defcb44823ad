"""The Megatron-Core backend.

Import its modules inside `Platform.running_megatron`. Only `mapping` and `checkpoint_reader` need no Megatron.
"""
