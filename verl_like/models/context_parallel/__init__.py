"""Context parallelism over a packed batch: Ulysses and ring attention."""
