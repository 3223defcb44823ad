"""Where rows come from: a file, a folder of splits, or a dataset on the Hugging Face Hub."""

from verl_like.data.sources.source import Source, open_source, open_training_data

__all__ = ["Source", "open_source", "open_training_data"]
