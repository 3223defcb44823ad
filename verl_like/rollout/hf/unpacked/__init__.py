"""Batched decoding for a model that cannot be packed, through its own forward pass and Transformers' own cache.

Nothing here knows a kind of layer. `cache_layout` finds out which axes of a cache are the batch and the sequence, the
`decoders` join and split caches along them, and the `probe` picks the fastest decoder that gives the model's results.
"""
