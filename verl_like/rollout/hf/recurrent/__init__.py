"""The recurrent state of a hybrid model's sequences, which the engine keeps beside the paged KV cache.

The `state_manager` decides which slot holds what, as the block manager does for blocks. The `state_cache` has the
tensors, and the `metadata` runs a pass's recurrent layers on them.
"""
