"""Hugging Face models for training: loading, sequence packing, the chunked LM head, LoRA, vision, CP and EP."""
