"""Quantized linear layers: NF4 for QLoRA's frozen base, and FP8 for generation."""
