"""The transports of weight sync, which carry a stream of named tensors between processes in bounded buckets."""
