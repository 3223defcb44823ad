"""Where rows come from: a file, a folder of splits, a dataset on the Hugging Face Hub, or a generator."""

from verl_like.data.sources.source import Source, open_source, open_sources, open_training_data

__all__ = ["Source", "open_source", "open_sources", "open_training_data"]
