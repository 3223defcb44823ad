"""ParallelDims, and collectives with autograd."""
